"""Where each environment's steps and observations lie, and which steps can be drawn.

An environment has `length` slots, used twice: as a ring of steps, and as a ring of observations.
Each step records the place of its observation, and its next observation follows that.
So steps have no gaps between episodes, while observations have one more at each episode's end.
A step leaves when its observation is overwritten.

A step's *turn* counts from 0 at the oldest of its ring. Arrays end in an axis of environments.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.cpu import pin, settle
from jaxreplay._backend.indexing import iota, peek
from jaxreplay._backend.tiling import Tiling


@dataclass(frozen=True)
class Reach:
    """What a view needs around a step to draw it. A *run* is an episode, or all if `across`."""

    before: int = 0  # earlier steps, as far as the run has them
    after: int | None = 0  # later steps, unless the run ends first; None for all of the run
    period: int = 1  # only every period-th step of a run is drawn
    across: bool = False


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


class Arrival(NamedTuple):
    """Where the steps of an append go. Each slot is int32[time, envs], or no slot."""

    step: Array
    obs: Array
    next_obs: Array
    cuts: Array  # int32[]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EnvRings:
    info: Array  # int32[capacity, 3], packed and tiled
    extent: Array  # int32[2, envs]: `head` and `sizes`, together so that one kernel moves both
    reach: Reach = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, capacity: int, envs: int, reach: Reach) -> "EnvRings":
        head, size = jnp.zeros(envs, jnp.int32), jnp.zeros(envs, jnp.int32)
        return cls.of(StepInfo.unpack(jnp.zeros((capacity, 3), jnp.int32)), head, size, reach)

    @classmethod
    def of(cls, info: StepInfo, head: Array, size: Array, reach: Reach) -> "EnvRings":
        capacity = len(info.row)
        return cls(
            Tiling.of(capacity, (3,)).tile(info.pack()), jnp.stack([head, size]), reach, capacity
        )

    @property
    def num_envs(self) -> int:
        return self.extent.shape[-1]

    @property
    def head(self) -> Array:
        """The place of each ring's oldest step."""
        return self.extent[..., 0, :]

    @property
    def sizes(self) -> Array:
        """How many steps each ring holds."""
        return self.extent[..., 1, :]

    @property
    def size(self) -> Array:
        return self.sizes.sum(-1, dtype=self.extent.dtype)

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.capacity, (3,))

    @property
    def length(self) -> int:
        return self.capacity // self.num_envs

    def slot(self, place: Array, where: Array | bool = True) -> Array:
        """The slots of places in each ring. Places wrap around."""
        start = along(iota(self.num_envs) * self.length, place)
        return jnp.where(where, start + place % self.length, self.capacity)

    def at(self, turn: Array) -> Array:
        """The slots of steps, or no slot where a ring has no such step."""
        return self.slot(
            along(self.head, turn) + turn, (turn >= 0) & (turn < along(self.sizes, turn))
        )

    def turns(self, n: int) -> Array:
        """int32[n, envs]: 0 to n - 1, but no more than a ring can hold."""
        n = min(n, self.length)
        return jnp.broadcast_to(iota(n)[:, None], (n, self.num_envs))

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
        most = self.sizes if self.reach.after is None else jnp.minimum(self.sizes, self.reach.after)
        if self.reach.across or self.reach.after == 0:
            return most
        return jnp.where(self.newest.ended, 0, jnp.minimum(self.newest.clock + 1, most))

    @property
    def orphans(self) -> Array:
        """How many of the oldest steps have lost the earlier ones that they need."""
        turn = self.turns(self.reach.before)
        return jnp.sum(self.read(self.at(turn)).clock > turn, axis=0, dtype=jnp.int32)

    def turn_of(self, slot: Array) -> Array:
        """The turns of each ring's slots. A free slot's is `sizes` or more."""
        return (slot - along(self.head, slot)) % self.length

    def drawable(self, slot: Array) -> Array:
        turn = self.turn_of(slot)
        ready = (turn >= along(self.orphans, turn)) & (
            turn < along(self.sizes - self.waiting, turn)
        )
        return ready if self.reach.period == 1 else ready & self._on_beat(self.read(slot).clock)

    def append(
        self,
        edges: tuple[StepInfo, StepInfo],
        offered: Array,
        good: Array,
        same: Array,
        terminated: Array,
        truncated: Array,
    ) -> tuple["EnvRings", Arrival]:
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
        size = self.sizes + jnp.sum(stays, 0, jnp.int32) - jnp.sum(gone, 0, jnp.int32)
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
            cuts=jnp.sum(breaks, dtype=jnp.int32),
        )
        return dataclasses.replace(self, info=packed, extent=extent), arrival

    def _on_beat(self, clock: Array) -> Array:
        return clock % self.reach.period == 0

    def _bounded(self, clock: Array) -> Array:
        """Keeps the clock of an endless run from overflowing."""
        period = self.reach.period
        top = self.length + -self.length % period
        return jnp.where(clock < top, clock, top + clock % period)


@dataclass(frozen=True)
class Spans:
    """The steps that can be drawn, at a period of 1: an unbroken span of each ring."""

    rings: EnvRings
    by_age = False

    @property
    def capacity(self) -> int:
        return self.rings.capacity

    @property
    def size(self) -> Array:
        return jnp.sum(self._sizes, dtype=jnp.int32)

    def at(self, place: Array) -> Array:
        rings, ends = self.rings, jnp.cumsum(self._sizes, dtype=jnp.int32)
        method = "compare_all" if len(ends) <= 128 else "scan"
        env = jnp.searchsorted(ends[:-1], place, side="right", method=method).astype(jnp.int32)
        shift = rings.head + rings.sizes - rings.waiting - ends
        return settle(env * rings.length + (place + peek(shift, env)) % rings.length)

    @property
    def _sizes(self) -> Array:
        return jnp.maximum(self.rings.sizes - self.rings.waiting - self.rings.orphans, 0)


def along(per_env: Array, like: Array) -> Array:
    return jnp.broadcast_to(per_env, like.shape)


def running_sum(values: Array) -> Array:
    """int32[time + 1, envs]: the sum before each time, and after the last."""
    values = values.astype(jnp.int32)
    sums = values if len(values) == 1 else jnp.cumsum(values, axis=0, dtype=jnp.int32)
    return jnp.pad(sums, ((1, 0), (0, 0)))


def carry(flags: Array, start: Array, values: Array) -> Array:
    """[time + 1, envs, ...]: `start`, and after each time, the latest value that had a flag."""
    if len(flags) == 1:  # The usual case, with no gather.
        flag = jnp.expand_dims(flags[0], range(1, start.ndim))
        return jnp.stack([start, jnp.where(flag, values[0], start)])
    time = jnp.where(flags, iota(len(flags))[:, None] + 1, 0)
    latest = lax.cummax(jnp.pad(time, ((1, 0), (0, 0))))
    return peek(jnp.concatenate([start[None], values]), (latest, iota(len(start))[None]))
