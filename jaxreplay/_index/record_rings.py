"""Each environment's latest records, where its stream was cut, and which windows are complete.

A *run* is the records between two cuts. No window spans a cut, so the records that start one lie
unevenly. But they become drawable in order of time, and they leave in that order. So each
environment lists them in a second ring, from which a uniform draw picks at O(1).

With windows of 2, and a cut after record c:

    record     a  b  c  d  e
    run_step   0  1  2  0  1
    starts     a  b  d
"""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.barriers import materialize
from jaxreplay._backend.indexing import gather_fill, scatter_drop
from jaxreplay._backend.numbers import count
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

# The rows of `extent` after `head` and `sizes`.
_PHASE = 2  # How many records have left each ring, modulo the period.
_NEXT_RUN_STEP = 3  # The `run_step` that the next record will get.
_STARTS_TAIL = 4  # The ring index in `starts` after the newest window.
_NUM_WINDOWS = 5


@register_dataclass
@dataclass(frozen=True)
class RecordRings(EnvRings):
    # int32[capacity], tiled: how many records of its run precede each, up to a window's length.
    run_step: Array
    starts: Array  # int32[capacity], tiled: the slots at which complete windows start.

    @classmethod
    def empty(cls, capacity: int, num_envs: int, window: WindowSpec) -> "RecordRings":
        extent = jnp.zeros((_NUM_WINDOWS + 1, num_envs), jnp.int32)
        tiling = Tiling.of(capacity)
        run_step = tiling.zeros(jnp.int32)
        starts = tiling.zeros(jnp.int32)
        return cls(extent, window, capacity, capacity // num_envs, run_step, starts)

    @classmethod
    def of(
        cls, cut: Array, head: Array, sizes: Array, phase: Array, window: WindowSpec
    ) -> "RecordRings":
        """Returns the rings whose streams were cut after the records marked in bool[capacity]."""
        zeros = jnp.zeros_like(sizes)
        rings = cls.empty(len(cut), len(sizes), window)
        rings = dataclasses.replace(
            rings, extent=jnp.stack([head, sizes, phase, zeros, zeros, zeros])
        )
        tiling = rings._tiling

        # Count each record from the start of its run.
        offset = rings.first_offsets(rings.length)
        slot = rings.slot_at(offset)
        run_start = forward_fill(gather_fill(cut, slot), zeros, offset + 1)
        run_step = jnp.minimum(offset - run_start[:-1], rings._window_length)
        next_run_step = jnp.minimum(sizes - run_start[-1], rings._window_length)
        rings = dataclasses.replace(
            rings, run_step=tiling.scatter_drop(rings.run_step, slot, run_step)
        )

        # List the records that start a complete window.
        is_start = (slot < rings.no_slot) & rings.is_drawable(slot)
        starts_before = running_sum(is_start)
        position = rings.slot_of(starts_before[:-1], is_start)
        starts = tiling.scatter_drop(rings.starts, position, slot)
        num_windows = starts_before[-1]
        starts_tail = num_windows % rings.length
        extent = jnp.stack([head, sizes, phase, next_run_step, starts_tail, num_windows])
        return dataclasses.replace(rings, extent=extent, starts=starts)

    @property
    def phase(self) -> Array:
        return self.extent[..., _PHASE, :]

    @property
    def listing(self) -> Listing:
        return Listing(self.extent[..., _STARTS_TAIL, :], self.extent[..., _NUM_WINDOWS, :])

    def listed_slot(self, position: Array) -> Array:
        return self._tiling.gather_clip(self.starts, position)

    def is_drawable(self, slot: Array) -> Array:
        first = self.offset_of(slot)
        last = first + self._window_length - 1
        is_stored = last < broadcast_like(self.sizes, last)
        is_one_run = self._run_step_at(last) >= self._window_length - 1
        return is_stored & is_one_run & self._is_window_start(first)

    def has_window(self, slot: Array) -> Array:
        """Returns whether a whole window is stored from each slot on, whatever the period is.

        The slots may be of any environments.
        """
        lookahead = self._window_length - 1
        last_slot = self.in_ring_of(slot, slot + lookahead)
        is_one_run = self._tiling.gather_fill(self.run_step, last_slot) >= lookahead
        return self.is_stored(slot, lookahead) & is_one_run

    def offsets_to_revise(self, time: int) -> Array:
        first_incomplete = self.sizes - (self._window_length - 1)
        return first_incomplete[None] + self.first_offsets(min(time, self._window_length - 1))

    def cuts(self) -> Array:
        """Returns bool[capacity]: whether the stream was cut after each slot's record."""
        offset = self.first_offsets(self.length)
        is_newest = offset == broadcast_like(self.sizes - 1, offset)
        after_newest = broadcast_like(self.extent[_NEXT_RUN_STEP], offset)
        next_run_step = jnp.where(is_newest, after_newest, self._run_step_at(offset + 1))
        no_cuts = jnp.zeros(self.capacity, bool)
        return scatter_drop(no_cuts, self.slot_at(offset), next_run_step == 0, unique=True)

    def cut(self, mask: Array) -> "RecordRings":
        """Returns the rings with the streams of the environments in bool[envs] cut."""
        next_run_step = jnp.where(mask, 0, self.extent[_NEXT_RUN_STEP])
        return dataclasses.replace(self, extent=self.extent.at[_NEXT_RUN_STEP].set(next_run_step))

    def append(self, offered: Array, accepted: Array) -> tuple["RecordRings", Array]:
        """Appends the `accepted` records, and returns the rings and the records' slots.

        Both flags are bool[time, envs]. A record that is offered and not accepted cuts its stream.
        """
        length = self.length
        lookahead = self._window_length - 1  # The records of a window after its first.

        # The oldest records make room.
        accepted_before = running_sum(accepted)
        num_added = accepted_before[-1]
        sizes = jnp.minimum(self.sizes + num_added, length)
        num_gone = self.sizes + num_added - sizes
        head = (self.head + num_gone) % length
        phase = (self.phase + num_gone) % self.window.period

        # Count the new records, and the one that will come next, from the start of their runs.
        is_cut = offered & ~accepted
        old_run_start = -self.extent[_NEXT_RUN_STEP]
        rank = accepted_before[:-1]
        run_start = forward_fill(is_cut, old_run_start, rank)
        run_step = jnp.minimum(accepted_before - run_start, self._window_length)

        # Each new record may complete the window that starts at this offset of the old ring.
        start = (self.sizes - lookahead)[None] + rank
        is_one_run = accepted & (run_step[:-1] >= lookahead)
        completes = is_one_run & (start >= num_gone[None]) & self._is_window_start(start)
        completed_before = running_sum(completes)
        num_completed = completed_before[-1]

        # A window leaves the listing with its first record.
        oldest = self.first_offsets(len(accepted))
        is_gone = oldest < jnp.minimum(num_gone, self.sizes)[None]
        leaves_listing = is_gone & self.is_drawable(self.slot_at(oldest))
        listing = self.listing
        starts_tail = (listing.stop + num_completed) % length
        num_windows = listing.size + num_completed - count(leaves_listing, axis=0)

        # The slots follow from the new extent, so that `run_step` is read before it is written.
        extent = jnp.stack([head, sizes, phase, run_step[-1], starts_tail, num_windows])
        rings = dataclasses.replace(self, extent=materialize(extent))
        ring_index = (rings.head + rings.sizes - num_added)[None] + rank
        stays = accepted & (num_added[None] - rank <= length)
        slot = rings.slot_of(ring_index, stays)
        first_new_position = rings.listing.stop - num_completed
        position = rings.slot_of(first_new_position[None] + completed_before[:-1], completes)
        start_slot = rings.slot_of(ring_index - lookahead)
        rings = dataclasses.replace(
            rings,
            run_step=self._tiling.scatter_drop(self.run_step, slot, run_step[:-1], unique=True),
            starts=self._tiling.scatter_drop(self.starts, position, start_slot, unique=True),
        )
        return rings, slot

    @property
    def _window_length(self) -> int:
        return (self.window.after or 0) + 1

    @property
    def _tiling(self) -> Tiling:
        return Tiling.of(self.capacity)

    def _run_step_at(self, offset: Array) -> Array:
        return self._tiling.gather_fill(self.run_step, self.slot_at(offset))

    def _is_window_start(self, offset: Array) -> Array:
        """Returns whether the period lets a window start at each offset."""
        return (offset + broadcast_like(self.phase, offset)) % self.window.period == 0
