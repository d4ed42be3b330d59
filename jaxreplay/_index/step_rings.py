"""Where each environment's steps and observations lie, episode by episode.

An environment's `length` slots are used twice: as a ring of steps, and as a ring of observations.
Each step records the ring index of its observation, and its next observation follows that one. So
steps have no gaps between episodes, while observations have one more at each episode's end.

Here one environment has 6 slots. Steps a and b went from A to B to C, and ended an episode. Step d
began the next, and went from D to E:

    ring index     0  1  2  3  4  5
    observation    A  B  C  D  E
    step           a  b  d
    obs_index      0  1  3
    episode_step   0  1  0

The next step writes only its next observation, at 5. The one after it overwrites A, and a step
leaves when its observation is overwritten. So a leaves, although the ring of steps has room.

From oldest to newest, a ring's steps are: those that are *missing their history*, those that can
be drawn, and those that are *incomplete*, since they lack later steps. With a history of 2 frames
and 2-step returns, d is incomplete now, and b will be missing its history once a has left.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.barriers import materialize
from jaxreplay._backend.indexing import NO_INDEX, gather_clip
from jaxreplay._backend.numbers import count
from jaxreplay._backend.rows import RowPart, gather_parts
from jaxreplay._backend.tiling import Tiling
from jaxreplay._common.pytrees import register_dataclass
from jaxreplay._index.env_rings import (
    EnvRings,
    Listing,
    WindowSpec,
    broadcast_like,
    forward_fill,
    running_sum,
)

_PROBES = 8  # So many steps of each ring are quicker to read than to search.
_FEW_STEPS = 512  # So many steps are quicker to revise, changed or not, than to list.


class StepInfo(NamedTuple):
    """What is known of some steps beside their data."""

    obs_index: Array  # int32; the ring index of the step's observation.
    # int32; how many steps of its episode precede it, or with `WindowSpec.across`, of its
    # environment. Past the ring's length, it is right only modulo the period.
    episode_step: Array
    first: Array  # bool; whether it starts an episode.
    terminated: Array  # bool
    truncated: Array  # bool

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    def pack(self) -> Array:
        """Returns int32[..., 3], whose last column has a bit for each flag."""
        flags = self.first, self.terminated, self.truncated
        first, terminated, truncated = (flag.astype(jnp.int32) for flag in flags)
        bits = first + 2 * terminated + 4 * truncated
        return jnp.stack([self.obs_index, self.episode_step, bits], axis=-1)

    @classmethod
    def unpack(cls, packed: Array) -> "StepInfo":
        flags = (packed[..., 2] & bit != 0 for bit in (1, 2, 4))
        return cls(packed[..., 0], packed[..., 1], *flags)


class Ends(NamedTuple):
    """The info that an append needs from both ends of each ring."""

    newest: StepInfo  # [envs]
    oldest: StepInfo  # [2 * time, envs]; of the steps that it may displace.


class NewSteps(NamedTuple):
    """What an append must know of its steps. Each field is bool[time, envs]."""

    offered: Array  # Whether the mask lets the step through.
    accepted: Array  # Whether it is also valid.
    continues: Array  # Whether its `obs` equals the `next_obs` of the step offered before it.
    terminated: Array
    truncated: Array


class Appended(NamedTuple):
    """Where the steps of an append go, and what became of the old ones."""

    step_slot: Array  # int32[time, envs], or `no_slot`
    obs_slot: Array  # The same. Only the first step of an episode writes its own observation.
    next_obs_slot: Array  # The same.
    num_cuts: Array  # int32[]; how many open episodes were cut.
    num_gone: Array  # int32[envs]; how many old steps left.
    num_kept: Array  # int32[envs]; how many stayed.
    num_were_incomplete: Array  # int32[envs]; how many of the newest old steps were incomplete.


class Revisions(NamedTuple):
    """The old steps that an append has completed, or has left without their history."""

    total: Array  # int32[]; how many there are in all rings.
    # Maps their numbers from 0 to their slots, and to whether each can now be drawn.
    look_up: Callable[[Array], tuple[Array, Array]]


@register_dataclass
@dataclass(frozen=True)
class StepRings(EnvRings):
    info: Array  # int32[capacity, 3], packed and tiled.

    @classmethod
    def empty(cls, capacity: int, num_envs: int, window: WindowSpec) -> "StepRings":
        head = jnp.zeros(num_envs, jnp.int32)
        sizes = jnp.zeros(num_envs, jnp.int32)
        return cls.of(StepInfo.unpack(jnp.zeros((capacity, 3), jnp.int32)), head, sizes, window)

    @classmethod
    def of(cls, info: StepInfo, head: Array, sizes: Array, window: WindowSpec) -> "StepRings":
        """Returns the rings with this info in all their slots."""
        capacity = len(info.obs_index)
        packed = _info_tiling(capacity).tile(info.pack())
        return cls(jnp.stack([head, sizes]), window, capacity, capacity // len(sizes), packed)

    def read(self, slot: Array | None = None) -> StepInfo:
        """Returns the info of some slots, or of all."""
        tiling = _info_tiling(self.capacity)
        packed = tiling.untile(self.info) if slot is None else tiling.gather_fill(self.info, slot)
        return StepInfo.unpack(packed)

    def read_far_apart(self, slot: Array) -> StepInfo:
        """Does what `read` does, in a kernel that overlaps the cache misses of a batch's slots.

        For steps next to those that were just read, `read` is quicker.
        """
        whole_row = RowPart(start=0, shape=(3,))
        [packed] = gather_parts(_info_tiling(self.capacity), self.info, slot, [whole_row])
        is_in_range = (slot >= 0) & (slot < self.no_slot)
        return StepInfo.unpack(jnp.where(is_in_range[..., None], packed, 0))

    def read_newest(self) -> StepInfo:
        """Returns the info of each ring's newest step."""
        return self.read(self.slot_at(self.sizes - 1))

    # Which steps can be drawn.

    def num_incomplete(self, newest: StepInfo | None = None) -> Array:
        """Returns how many of each ring's newest steps lack later ones that they need."""
        after = self.window.after
        if_never_ended = self.sizes if after is None else jnp.minimum(self.sizes, after)
        if self.window.across or after == 0:
            return if_never_ended
        if newest is None:
            newest = self.read_newest()
        has_ended = newest.ended
        in_open_episode = jnp.minimum(newest.episode_step + 1, if_never_ended)
        return jnp.where(has_ended, 0, in_open_episode)

    def num_missing_history(self) -> Array:
        """Returns how many of each ring's oldest steps have lost earlier ones that they need."""
        # They come first, so a search finds them. Each round probes the range that is left.
        num_found = jnp.zeros_like(self.sizes)
        num_unsure = min(self.window.before, self.length)
        while num_unsure:
            stride = num_unsure // _PROBES + 1 if num_unsure > _PROBES else 1
            offset = num_found[None] + (self.first_offsets(num_unsure // stride) + 1) * stride - 1
            start_is_gone = self.read(self.slot_at(offset)).episode_step > offset
            is_missing_history = start_is_gone & (offset < self.window.before)
            num_found += stride * count(is_missing_history, axis=0)
            num_unsure = stride - 1
        return num_found

    def drawable_range(self) -> tuple[Array, Array]:
        """Returns the offset after each ring's last drawable step, and how many are drawable.

        At a period above 1, only some of the steps in this range can be drawn.
        """
        num_complete = self.sizes - self.num_incomplete()
        return num_complete, jnp.maximum(num_complete - self.num_missing_history(), 0)

    @property
    def listing(self) -> Listing:
        stop, size = self.drawable_range()
        return Listing(self.head + stop, size)

    def listed_slot(self, position: Array) -> Array:
        return position  # The drawable steps are consecutive, so they are their own listing.

    def is_drawable(self, slot: Array) -> Array:
        offset = self.offset_of(slot)
        is_complete = offset < broadcast_like(self.sizes - self.num_incomplete(), offset)
        has_history = offset >= broadcast_like(self.num_missing_history(), offset)
        return self._if_window_start(is_complete & has_history, slot)

    def _if_window_start(self, flags: Array, slot: Array) -> Array:
        """Returns flags that stay set only where the period lets a window start at the slot."""
        if self.window.period == 1:
            return flags
        return flags & (self.read(slot).episode_step % self.window.period == 0)

    # Appending.

    def read_ends(self, time: int) -> Ends:
        """Returns what an append of `time` steps must know.

        A step may write two observations, and so displace two old steps.
        """
        offset = jnp.concatenate([self.sizes[None] - 1, self.first_offsets(2 * time)])
        packed = _info_tiling(self.capacity).gather_fill(self.info, self.slot_at(offset))
        packed = materialize(packed)
        return Ends(newest=StepInfo.unpack(packed[0]), oldest=StepInfo.unpack(packed[1:]))

    def append(self, ends: Ends, steps: NewSteps) -> tuple["StepRings", Appended]:
        """Appends the accepted steps, and returns the rings and where everything goes.

        An open episode is cut if the next step that is offered is refused, or does not continue it.
        """
        length = self.length
        accepted = steps.accepted
        joins_episode, cuts_episode, is_cut = self._link_steps(ends.newest, steps)

        # Lay the observations end to end. A step that starts an episode writes two, any other one.
        obs_tail = jnp.where(self.sizes > 0, ends.newest.obs_index + 2, 0)
        obs_written = running_sum(jnp.where(accepted, 2 - joins_episode, 0))
        num_obs = obs_written[-1]
        obs_index = obs_tail[None] + obs_written[1:] - 2
        num_later_obs = num_obs[None] - obs_written[1:]

        # The ring keeps the last `length` observations, and a step stays if its own is among them.
        stays = accepted & (num_later_obs + 2 <= length)
        oldest_slot = self.slot_at(self.first_offsets(2 * len(accepted)))
        # This counts the observations from a step's own to the newest, and is from 1 to `length`.
        obs_from_tail = (obs_tail[None] - ends.oldest.obs_index - 1) % length + 1
        is_gone = (oldest_slot < self.no_slot) & (obs_from_tail + num_obs[None] > length)

        # Move the ends of the ring of steps.
        accepted_before = running_sum(accepted)
        num_staying = count(stays, axis=0)
        sizes = self.sizes + num_staying - count(is_gone, axis=0)
        num_accepted = accepted_before[-1]
        head = (self.head + self.sizes + num_accepted - sizes) % length
        extent = materialize(jnp.stack([head, sizes]))  # A GPU would recompute it for each use.
        head, sizes = extent
        # The slots follow from the new extent, so that the info is read before it is written.
        rank = accepted_before[:-1]
        slot = self.slot_of((head + sizes - num_accepted)[None] + rank, stays)

        # Write the new steps' info, and mark the newest old step as truncated if it was cut.
        is_first = accepted & ~joins_episode
        episode_step = self._count_episode_steps(ends.newest, is_first, rank)
        truncated = steps.truncated | is_cut[1:]
        info = StepInfo(obs_index % length, episode_step, is_first, steps.terminated, truncated)
        newest_stays = sizes > num_accepted
        cut_slot = self.slot_of(self.head + self.sizes - 1, is_cut[0] & newest_stays)
        cut_info = ends.newest._replace(truncated=is_cut[0])
        packed = _info_tiling(self.capacity).scatter_drop(
            self.info,
            jnp.concatenate([cut_slot[None], slot]),
            jnp.concatenate([cut_info.pack()[None], info.pack()]),
            unique=True,
        )

        appended = Appended(
            step_slot=slot,
            obs_slot=self.slot_of(obs_index, stays & is_first),
            next_obs_slot=self.slot_of(obs_index + 1, accepted & (num_later_obs < length)),
            num_cuts=count(cuts_episode),
            num_gone=count(is_gone, axis=0),
            num_kept=sizes - num_staying,
            num_were_incomplete=self.num_incomplete(ends.newest),
        )
        return dataclasses.replace(self, info=packed, extent=extent), appended

    def _link_steps(self, newest: StepInfo, steps: NewSteps) -> tuple[Array, Array, Array]:
        """Returns which steps join an open episode, which cut one, and which the next cuts off.

        The third result is bool[1 + time, envs]. It starts with the newest old step.
        """
        was_open = (self.sizes > 0) & ~newest.ended
        leaves_open = steps.accepted & ~steps.terminated & ~steps.truncated
        meets_open_episode = forward_fill(steps.offered, was_open, leaves_open)[:-1]
        joins_episode = steps.accepted & meets_open_episode & steps.continues
        cuts_episode = steps.offered & meets_open_episode & ~joins_episode
        # Going back in time, each step learns whether the next one that is offered cuts it off.
        is_cut = forward_fill(steps.offered[::-1], jnp.zeros_like(was_open), cuts_episode[::-1])
        return joins_episode, cuts_episode, is_cut[::-1]

    def _count_episode_steps(self, newest: StepInfo, is_first: Array, rank: Array) -> Array:
        """Returns each new step's `episode_step`. `rank` numbers the accepted steps from 0."""
        old_run_start = jnp.where(self.sizes > 0, -1 - newest.episode_step, 0)
        starts_run = is_first & (not self.window.across)
        run_start = forward_fill(starts_run, old_run_start, rank)[1:]
        episode_step = rank - run_start
        # In an endless run it would overflow, so past the ring's length it only cycles.
        period = self.window.period
        cycle_start = self.length + -self.length % period
        return jnp.where(
            episode_step < cycle_start, episode_step, cycle_start + episode_step % period
        )

    # Which old steps an append has changed.

    def has_long_windows(self, time: int) -> bool:
        """Returns whether it is less work to list the `revisions` than to revise all candidates."""
        if self.window.after is None:
            return True
        window_steps = self.window.before + self.window.after
        return window_steps > _PROBES * time and window_steps * self.num_envs > _FEW_STEPS

    def offsets_to_revise(self, time: int) -> Array:
        if self.has_long_windows(time):
            return self.first_offsets(2 * time)  # These may leave, and `revisions` has the rest.
        oldest = self.first_offsets(2 * time + self.window.before)
        newest = self.sizes[None] - 1 - self.first_offsets(self.window.after or 0)
        is_among_oldest = newest < len(oldest)
        return jnp.concatenate([oldest, jnp.where(is_among_oldest, NO_INDEX, newest)])

    def revisions(self, appended: Appended) -> Revisions:
        """Lists the old steps that the last append has completed, or left without their history.

        Each step is completed once and loses its history once. So over time, these are no more than
        twice the rows that were added.
        """
        num_missing_history = self.num_missing_history()
        num_complete = self.sizes - self.num_incomplete()

        # If the oldest run had lost its start before, its first steps lacked their history already.
        oldest = self.read(self.slot_at(jnp.zeros_like(num_missing_history)))
        start_was_gone = oldest.episode_step > appended.num_gone
        num_still_missing = jnp.maximum(self.window.before - appended.num_gone, 0)
        first_to_lose = jnp.where(start_was_gone, num_still_missing, 0)
        first_was_incomplete = appended.num_kept - appended.num_were_incomplete
        first_to_complete = jnp.maximum(first_was_incomplete, num_missing_history)

        # These are ranges of offsets: one in each ring that loses, and then one that is completed.
        start = jnp.concatenate([first_to_lose, first_to_complete])
        stop = jnp.stack([num_missing_history, num_complete])
        stop = jnp.minimum(stop, appended.num_kept[None]).ravel()
        range_ends = jnp.cumsum(jnp.maximum(stop - start, 0), dtype=jnp.int32)

        def look_up(number: Array) -> tuple[Array, Array]:
            range_number = jnp.searchsorted(range_ends, number, side="right").astype(jnp.int32)
            env = range_number % self.num_envs
            offset = number + gather_clip(stop - range_ends, range_number)
            slot = self.first_slot_of(env) + (gather_clip(self.head, env) + offset) % self.length
            slot = jnp.where(number < range_ends[-1], slot, self.no_slot)
            is_completed = range_number >= self.num_envs
            return slot, self._if_window_start(is_completed, slot)

        return Revisions(range_ends[-1], look_up)


def _info_tiling(capacity: int) -> Tiling:
    return Tiling.of(capacity, (3,))
