"""Each environment's latest records, where its stream was cut, and which windows are whole.

A *run* is the records between two cuts. No window spans a cut, so the records that start one lie
unevenly. But they become drawable in order of time, and they leave in that order. So each
environment lists them in a second ring, from which a uniform draw picks at O(1).

With windows of 2, and a cut after record c:

    record   a  b  c  d  e
    clock    0  1  2  0  1
    starts   a  b  d
"""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.cpu import pin
from jaxreplay._backend.indexing import put, take
from jaxreplay._backend.numbers import count
from jaxreplay._backend.tiling import Tiling
from jaxreplay._common.pytrees import register_dataclass
from jaxreplay._index.env_rings import EnvRings, Listing, Reach, along, carry, running_sum

# The rows of `extent` after `head` and `sizes`.
_PHASE = 2  # How many records have left each ring, modulo the period.
_NEXT_CLOCK = 3  # The clock that the next record will get.
_STARTS_TAIL = 4  # The place in `starts` after the newest window.
_NUM_WINDOWS = 5


@register_dataclass
@dataclass(frozen=True)
class RecordRings(EnvRings):
    # int32[capacity], tiled: the earlier records of each one's run, up to a window's length.
    clock: Array
    starts: Array  # int32[capacity], tiled: the slots at which whole windows start.

    @classmethod
    def empty(cls, capacity: int, envs: int, reach: Reach) -> "RecordRings":
        extent = jnp.zeros((_NUM_WINDOWS + 1, envs), jnp.int32)
        tiling = Tiling.of(capacity)
        return cls(extent, reach, capacity, tiling.zeros(jnp.int32), tiling.zeros(jnp.int32))

    @classmethod
    def of(cls, cut: Array, head: Array, size: Array, phase: Array, reach: Reach) -> "RecordRings":
        """Returns the rings whose streams were cut after the records marked in bool[capacity]."""
        zeros = jnp.zeros_like(size)
        rings = dataclasses.replace(
            cls.empty(len(cut), len(size), reach),
            extent=jnp.stack([head, size, phase, zeros, zeros, zeros]),
        )
        turn = rings.turns(rings.length)
        slot = rings.at(turn)
        run_start = carry(take(cut, slot), zeros, turn + 1)
        clock = jnp.minimum(turn - run_start[:-1], rings._window)
        next_clock = jnp.minimum(size - run_start[-1], rings._window)
        rings = dataclasses.replace(rings, clock=rings._tiling.put(rings.clock, slot, clock))

        is_start = (slot < rings.capacity) & rings.drawable(slot)
        number = running_sum(is_start)
        starts = rings._tiling.put(rings.starts, rings.slot(number[:-1], is_start), slot)
        windows = number[-1]
        extent = jnp.stack([head, size, phase, next_clock, windows % rings.length, windows])
        return dataclasses.replace(rings, extent=extent, starts=starts)

    @property
    def phase(self) -> Array:
        return self.extent[..., _PHASE, :]

    @property
    def listing(self) -> Listing:
        return Listing(self.extent[..., _STARTS_TAIL, :], self.extent[..., _NUM_WINDOWS, :])

    def listed(self, entry: Array) -> Array:
        return self._tiling.peek(self.starts, entry)

    def cuts(self) -> Array:
        """Returns bool[capacity]: whether the stream was cut after each slot's record."""
        turn = self.turns(self.length)
        is_newest = turn == along(self.sizes - 1, turn)
        next_clock = along(self.extent[_NEXT_CLOCK], turn)
        following_clock = jnp.where(is_newest, next_clock, self._clock_at(turn + 1))
        return put(jnp.zeros(self.capacity, bool), self.at(turn), following_clock == 0, unique=True)

    def drawable(self, slot: Array) -> Array:
        first = self.turn_of(slot)
        last = first + self._window - 1
        is_whole = (last < along(self.sizes, last)) & (self._clock_at(last) >= self._window - 1)
        return is_whole & self._is_window_start(first)

    def unsettled(self, time: int) -> Array:
        first_waiting = self.sizes - (self._window - 1)
        return first_waiting[None] + self.turns(min(time, self._window - 1))

    def cut(self, mask: Array) -> "RecordRings":
        """Returns the rings with the streams of the environments in bool[envs] cut."""
        next_clock = jnp.where(mask, 0, self.extent[_NEXT_CLOCK])
        return dataclasses.replace(self, extent=self.extent.at[_NEXT_CLOCK].set(next_clock))

    def append(self, offered: Array, good: Array) -> tuple["RecordRings", Array]:
        """Appends the `good` ones of the `offered` records, and returns the rings and their slots.

        Both flags are bool[time, envs]. A record that is offered and not good cuts its stream.
        """
        length = self.length
        rank = running_sum(good)
        added = rank[-1]
        size = jnp.minimum(self.sizes + added, length)
        gone = self.sizes + added - size
        head = (self.head + gone) % length
        phase = (self.phase + gone) % self.reach.period

        run_start = carry(offered & ~good, -self.extent[_NEXT_CLOCK], rank[:-1])
        clock = jnp.minimum(rank - run_start, self._window)

        # Each new record may complete the window that starts at this turn of the old ring.
        first = (self.sizes - (self._window - 1))[None] + rank[:-1]
        is_whole = good & (clock[:-1] >= self._window - 1)
        completes = is_whole & (first >= gone[None]) & self._is_window_start(first)
        number = running_sum(completes)
        oldest = self.turns(len(good))
        leaving = (oldest < jnp.minimum(gone, self.sizes)[None]) & self.drawable(self.at(oldest))
        tail, windows = self.listing
        tail = (tail + number[-1]) % length
        windows = windows + number[-1] - count(leaving, axis=0)

        # The slots follow from the pinned values, so that the clocks are read before the write.
        extent = pin(jnp.stack([head, size, phase, clock[-1], tail, windows]))
        rings = dataclasses.replace(self, extent=extent)
        place = (rings.head + rings.sizes - added)[None] + rank[:-1]
        slot = rings.slot(place, good & (added[None] - rank[:-1] <= length))
        entry = rings.slot((rings.listing.stop - number[-1])[None] + number[:-1], completes)
        start_slot = rings.slot(place - (self._window - 1))
        rings = dataclasses.replace(
            rings,
            clock=self._tiling.put(self.clock, slot, clock[:-1], unique=True),
            starts=self._tiling.put(self.starts, entry, start_slot, unique=True),
        )
        return rings, slot

    @property
    def _window(self) -> int:
        """The number of records in a window."""
        return (self.reach.after or 0) + 1

    @property
    def _tiling(self) -> Tiling:
        return Tiling.of(self.capacity)

    def _clock_at(self, turn: Array) -> Array:
        return self._tiling.take(self.clock, self.at(turn))

    def _is_window_start(self, turn: Array) -> Array:
        return (turn + along(self.phase, turn)) % self.reach.period == 0
