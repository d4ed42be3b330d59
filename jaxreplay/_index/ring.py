"""The order of the slots: which hold items, and which is filled next."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.cpu import pin_together
from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.numbers import count, ranks
from jaxreplay._backend.tiling import Tiling
from jaxreplay._common.pytrees import STATIC, register_dataclass


@register_dataclass
@dataclass(frozen=True)
class Ring:
    """Every slot number once. The `size` that come before the tail hold items.

    Items leave without their data moving: only their slot numbers do. A ring *by age* holds its
    items oldest first, so they leave cheaply at its ends, and at O(capacity) from its middle. Any
    other ring starts at index 0, and fills a gap with its last item, for which it must know each
    slot's place. A *place* counts from the first item.
    """

    slots: Array  # int32[capacity], tiled
    places: Array | None  # int32[capacity], the inverse of `slots`; None in a ring by age
    extent: Array  # int32[2]: the tail and the size, side by side so that one kernel moves both
    mixed: Array  # bool[]; until it is set, `slots` is 0, 1, 2...
    capacity: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def empty(cls, capacity: int, *, by_age: bool) -> "Ring":
        slots, places = (Tiling.of(capacity).tile(iota(capacity)) for _ in range(2))
        extent = jnp.zeros(2, jnp.int32)
        return cls(slots, None if by_age else places, extent, jnp.array(False), capacity)

    @classmethod
    def of(cls, order: Array, size: Array, *, by_age: bool) -> "Ring":
        """The ring with these slots at places 0, 1, 2..."""
        n, tile = len(order), Tiling.of(len(order)).tile
        place, head = iota(n), order[0] if by_age else jnp.zeros_like(size)
        slots = peek(order, (place - head) % n)
        places = None if by_age else tile(put(place, slots, place, unique=True))
        extent = jnp.stack([(head + size) % n, size])
        return cls(tile(slots), places, extent, (slots != place).any(), n)

    @property
    def size(self) -> Array:
        return self.extent[..., 1]

    @property
    def by_age(self) -> bool:
        return self.places is None

    def at(self, place: Array) -> Array:
        """The slots at the given places, each from 0 to `capacity`."""
        return self._look_up(self._wrap(self._head + place))

    def end(self, table: Any, n: int, *, newest: bool) -> Array | None:
        """The slots of the `n` oldest or newest items, if the ring is in order of age."""
        if not self.by_age:
            return None
        slot = self.at(self.size - 1 - iota(n) if newest else iota(n))
        return jnp.where(iota(n) < self.size, slot, self.capacity)

    def next(self, turn: Array) -> Array:
        """The slots that are filled next: the free ones, and then the first items'."""
        return self._look_up((self.extent[0] + turn) % self.capacity)

    def _look_up(self, index: Array) -> Array:
        # Most replay buffers never get a hole. They read one spot, and are spared a miss per row.
        slots = self._tiling.peek(self.slots, jnp.where(self.mixed, index, 0))
        return jnp.where(self.mixed, slots, index)

    def grow(self, n: Array) -> "Ring":
        """Takes the next `n` places into use. Beyond the capacity, these are the first ones."""
        tail, size = (self.extent + n) % self.capacity, jnp.minimum(self.extent + n, self.capacity)
        return dataclasses.replace(self, extent=jnp.where(iota(2) == 0, tail, size))

    def sweep(self, leaving: Array) -> "Ring":
        """Frees the slots marked in bool[capacity] and keeps the order, at O(capacity)."""
        place = iota(self.capacity)
        slots = self.at(place)
        stays = (place < self.size) & ~peek(leaving, slots)
        size, rank = count(stays), ranks(stays)
        slots = put(slots, jnp.where(stays, rank, size + place - rank), slots, unique=True)
        tile = self._tiling.tile
        places = None if self.by_age else tile(put(place, slots, place, unique=True))
        return self._from_start(tile(slots), places, size)

    def remove_ends(self, first: Array | int = 0, last: Array | int = 0) -> "Ring":
        tail = self._wrap(self.extent[0] + (self.capacity - last))
        return dataclasses.replace(self, extent=jnp.stack([tail, self.size - first - last]))

    def remove_near_end(self, slot: Array, leaving: Array, *, newest: bool) -> "Ring":
        """Frees some of the slots that `end` gave. They first move to the very end."""
        n, stays = count(leaving), ~leaving
        depth = jnp.where(leaving, ranks(leaving), n + ranks(stays))
        moves = (depth != iota(len(slot))) & (slot < self.capacity)
        index = self._wrap(self._head + (self.size - 1 - depth if newest else depth))
        slots = self._tiling.put(self.slots, jnp.where(moves, index, -1), slot, unique=True)
        ring = dataclasses.replace(self, slots=slots, mixed=self.mixed | moves.any())
        return ring.remove_ends(last=n) if newest else ring.remove_ends(first=n)

    def remove(self, slot: Array) -> "Ring":
        """Frees distinct slots that hold items. Rows that name no slot come last."""
        if self.places is None:
            return self.sweep(put(jnp.zeros(self.capacity, bool), slot, True, unique=True))
        none, row = self.capacity, iota(len(slot))
        leaving = slot < none
        size = self.size - count(leaving)

        # The last places are given up. Items that stay there trade places with those that leave
        # from further in, the k-th of the ones with the k-th of the others.
        place = self._tiling.peek(self.places, slot)
        stays = put(leaving, jnp.where(leaving, place - size, -1), False, unique=True)
        gap = leaving & (place < size)
        partner = put(row, jnp.where(stays, ranks(stays), -1), size + row, unique=True)
        partner = peek(partner, ranks(gap))
        moving = jnp.concatenate([slot, self._tiling.peek(self.slots, partner)])
        target = jnp.concatenate([partner, place])
        moving, target, swap = pin_together((moving, target, jnp.concatenate([gap, gap])))
        slots = self._tiling.put(self.slots, jnp.where(swap, target, none), moving, unique=True)
        places = self._tiling.put(self.places, jnp.where(swap, moving, none), target, unique=True)
        return self._from_start(slots, places, size)

    @property
    def _tiling(self) -> Tiling:
        return Tiling.of(self.capacity)

    @property
    def _head(self) -> Array:
        return self._wrap(self.extent[0] + (self.capacity - self.size))

    def _from_start(self, slots: Array, places: Array | None, size: Array) -> "Ring":
        return Ring(
            slots, places, jnp.stack([self._wrap(size), size]), jnp.array(True), self.capacity
        )

    def _wrap(self, index: Array) -> Array:
        return jnp.where(index < self.capacity, index, index - self.capacity)
