"""Where each environment's steps and observations lie, episode by episode.

An environment has `length` slots, used twice: as a ring of steps, and as a ring of observations.
Each step records the place of its observation, and its next observation follows that.
So steps have no gaps between episodes, while observations have one more at each episode's end.
A step leaves when its observation is overwritten.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.cpu import pin
from jaxreplay._backend.indexing import peek
from jaxreplay._backend.numbers import count
from jaxreplay._backend.tiling import Tiling
from jaxreplay._common.pytrees import register_dataclass
from jaxreplay._index.env_rings import EnvRings, Listing, Reach, along, carry, running_sum

_PROBES = 8  # Steps of each ring that are quicker to read than to search.
_FEW = 512  # Steps that are quicker to revise, changed or not, than to list.


class StepInfo(NamedTuple):
    """What is known of some steps beside their data."""

    row: Array  # int32; the place of its observation in the ring
    clock: Array  # int32; earlier steps in its run. Past the ring's length, only mod the period
    first: Array  # bool; whether it starts an episode
    terminated: Array  # bool
    truncated: Array  # bool

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    def pack(self) -> Array:
        first, terminated, truncated = (flag.astype(jnp.int32) for flag in self[2:])
        return jnp.stack([self.row, self.clock, first + 2 * terminated + 4 * truncated], axis=-1)

    @classmethod
    def unpack(cls, packed: Array) -> "StepInfo":
        flags = (packed[..., 2] & bit != 0 for bit in (1, 2, 4))
        return cls(packed[..., 0], packed[..., 1], *flags)


class Span(NamedTuple):
    """Of each ring, `steps` consecutive steps. The next would be at turn `stop`."""

    stop: Array
    steps: Array


class Arrival(NamedTuple):
    """Where the steps of an append go. Each slot is int32[time, envs], or no slot."""

    step: Array
    obs: Array
    next_obs: Array
    cuts: Array  # int32[]
    gone: Array  # int32[envs]; how many old steps left
    kept: Array  # int32[envs]; how many stayed
    waited: Array  # int32[envs]; how many of the newest old ones were waiting


@register_dataclass
@dataclass(frozen=True)
class StepRings(EnvRings):
    info: Array  # int32[capacity, 3], packed and tiled

    @classmethod
    def empty(cls, capacity: int, envs: int, reach: Reach) -> "StepRings":
        head, size = jnp.zeros(envs, jnp.int32), jnp.zeros(envs, jnp.int32)
        return cls.of(StepInfo.unpack(jnp.zeros((capacity, 3), jnp.int32)), head, size, reach)

    @classmethod
    def of(cls, info: StepInfo, head: Array, size: Array, reach: Reach) -> "StepRings":
        capacity = len(info.row)
        packed = Tiling.of(capacity, (3,)).tile(info.pack())
        return cls(jnp.stack([head, size]), reach, capacity, packed)

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.capacity, (3,))

    def read(self, slot: Array | None = None) -> StepInfo:
        """The info of some slots, or of all."""
        if slot is None:
            return StepInfo.unpack(self.tiling.untile(self.info))
        return StepInfo.unpack(self.tiling.take(self.info, slot))

    @property
    def newest(self) -> StepInfo:
        return self.read(self.at(self.sizes - 1))

    def edges(self, time: int) -> tuple[StepInfo, StepInfo]:
        """The info that an append needs: of the newest step, and of those that it may displace."""
        turn = jnp.concatenate([self.sizes[None] - 1, self.turns(2 * time)])
        packed = pin(self.tiling.take(self.info, self.at(turn)))
        return StepInfo.unpack(packed[0]), StepInfo.unpack(packed[1:])

    @property
    def waiting(self) -> Array:
        """How many of the newest steps wait for later ones."""
        return self._waiting(lambda: self.newest)

    @property
    def orphans(self) -> Array:
        """How many of the oldest steps have lost the earlier ones that they need."""
        found, unsure = jnp.zeros_like(self.sizes), min(self.reach.before, self.length)
        while unsure:  # They come first, so a search finds them.
            gap = unsure // _PROBES + 1 if unsure > _PROBES else 1
            turn = found[None] + (self.turns(unsure // gap) + 1) * gap - 1
            lost = (self.read(self.at(turn)).clock > turn) & (turn < self.reach.before)
            found, unsure = found + gap * count(lost, axis=0), gap - 1
        return found

    @property
    def span(self) -> Span:
        """The steps that can be drawn. At a period above 1, only some of these can."""
        stop = self.sizes - self.waiting
        return Span(stop, jnp.maximum(stop - self.orphans, 0))

    @property
    def listing(self) -> Listing:
        stop, steps = self.span
        return Listing(self.head + stop, steps)

    def listed(self, entry: Array) -> Array:
        return entry

    def unsettled(self, time: int) -> Array:
        if self.has_long_windows(time):
            return self.turns(2 * time)
        oldest = self.turns(2 * time + self.reach.before)
        newest = self.sizes[None] - 1 - self.turns(self.reach.after or 0)
        return jnp.concatenate([oldest, jnp.where(newest < len(oldest), -1, newest)])

    def has_long_windows(self, time: int) -> bool:
        """If so, `unsettled` leaves out the steps that `changes` lists."""
        if self.reach.after is None:
            return True
        window = self.reach.before + self.reach.after
        return window > _PROBES * time and window * self.num_envs > _FEW

    def changes(self, arrival: Arrival) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
        """How many old steps the last append orphaned or ripened, in all rings.

        Also a function from their numbers to their slots, and whether those can be drawn. Each step
        ripens once and is orphaned once, so over time these are no more than twice the rows added.
        """
        orphans, ready = self.orphans, self.sizes - self.waiting
        # If the oldest run had lost its start before, its first steps were orphans already.
        known = self.read(self.at(jnp.zeros_like(orphans))).clock > arrival.gone
        lost = jnp.where(known, jnp.maximum(self.reach.before - arrival.gone, 0), 0)
        start = jnp.concatenate([lost, jnp.maximum(arrival.kept - arrival.waited, orphans)])
        stop = jnp.minimum(jnp.stack([orphans, ready]), arrival.kept[None]).ravel()
        ends = jnp.cumsum(jnp.maximum(stop - start, 0), dtype=jnp.int32)

        def listed(number: Array) -> tuple[Array, Array]:
            part = jnp.searchsorted(ends, number, side="right").astype(jnp.int32)
            env, turn = part % self.num_envs, number + peek(stop - ends, part)
            slot = env * self.length + (peek(self.head, env) + turn) % self.length
            slot = jnp.where(number < ends[-1], slot, self.capacity)
            return slot, self._if_on_beat(part >= self.num_envs, slot)

        return ends[-1], listed

    def drawable(self, slot: Array) -> Array:
        turn = self.turn_of(slot)
        ready = turn < along(self.sizes - self.waiting, turn)
        return self._if_on_beat(ready & (turn >= along(self.orphans, turn)), slot)

    def append(
        self,
        edges: tuple[StepInfo, StepInfo],
        offered: Array,
        good: Array,
        same: Array,
        terminated: Array,
        truncated: Array,
    ) -> tuple["StepRings", Arrival]:
        """Appends the `good` ones of the `offered` steps. Each flag is bool[time, envs].

        `same` is whether a step's observation is the next one of the step offered before it. If it
        is not, or the step is not good, an open episode is cut.
        """
        (newest, doomed), length = edges, self.length
        was_open = (self.sizes > 0) & ~newest.ended
        is_open = good & ~terminated & ~truncated
        follows = carry(offered, was_open, is_open)[:-1]
        joins = good & follows & same
        breaks = offered & follows & ~joins
        cut = carry(offered[::-1], jnp.zeros_like(was_open), breaks[::-1])[::-1]

        # Observations are counted from the newest one back, and the ring keeps `length` of them.
        end = jnp.where(self.sizes > 0, newest.row + 2, 0)
        written = running_sum(jnp.where(good, 2 - joins, 0))
        total, row = written[-1], end[None] + written[1:] - 2
        later = total[None] - written[1:]
        stays = good & (later + 2 <= length)
        oldest = self.at(self.turns(2 * len(good)))
        depth = (end[None] - doomed.row - 1) % length + 1
        gone = (oldest < self.capacity) & (depth + total[None] > length)

        rank = running_sum(good)
        size = self.sizes + count(stays, axis=0) - count(gone, axis=0)
        head = (self.head + self.sizes + rank[-1] - size) % length
        # Pinned, or a GPU would compute these anew for each later use.
        head, size = extent = pin(jnp.stack([head, size]))
        # From the new head, so that the write depends on the read of the oldest info.
        slot = self.slot((head + size - rank[-1])[None] + rank[:-1], stays)

        first = good & ~joins
        run_start = jnp.where(self.sizes > 0, -1 - newest.clock, 0)
        run_start = carry(first & (not self.reach.across), run_start, rank[:-1])[1:]
        clock = self._bounded(rank[:-1] - run_start)
        info = StepInfo(row % length, clock, first, terminated, truncated | cut[1:])
        amended = self.slot(self.head + self.sizes - 1, cut[0] & (size > rank[-1]))
        packed = self.tiling.put(
            self.info,
            jnp.concatenate([amended[None], slot]),
            jnp.concatenate([newest._replace(truncated=cut[0]).pack()[None], info.pack()]),
            unique=True,
        )
        arrival = Arrival(
            step=slot,
            obs=self.slot(row, stays & first),
            next_obs=self.slot(row + 1, good & (later < length)),
            cuts=count(breaks),
            gone=count(gone, axis=0),
            kept=size - count(stays, axis=0),
            waited=self._waiting(lambda: newest),
        )
        return dataclasses.replace(self, info=packed, extent=extent), arrival

    def _waiting(self, newest: Callable[[], StepInfo]) -> Array:
        most = self.sizes if self.reach.after is None else jnp.minimum(self.sizes, self.reach.after)
        if self.reach.across or self.reach.after == 0:
            return most
        return jnp.where((last := newest()).ended, 0, jnp.minimum(last.clock + 1, most))

    def _if_on_beat(self, ready: Array, slot: Array) -> Array:
        period = self.reach.period
        return ready if period == 1 else ready & (self.read(slot).clock % period == 0)

    def _bounded(self, clock: Array) -> Array:
        """Keeps the clock of an endless run from overflowing."""
        period = self.reach.period
        top = self.length + -self.length % period
        return jnp.where(clock < top, clock, top + clock % period)
