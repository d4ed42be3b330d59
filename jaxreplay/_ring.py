"""The order of the slots: which hold items, and which is filled next."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._jax import count, iota, peek, put, ranks

_CACHED = 2**16  # A smaller ring is cheaper to read than to branch around.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ring:
    """Every slot number once. Counting from `head`, the first `size` places hold items.

    Items leave without their data moving: only their slot numbers do. A ring *by age* holds its
    items oldest first, so they leave cheaply at its ends, and at O(capacity) from its middle. Any
    other ring fills a gap with its last item, for which it must know each slot's place.
    """

    slots: Array  # int32[capacity]
    places: Array | None  # int32[capacity], the inverse of `slots`; None in a ring by age
    head: Array  # int32[]; moves only in a ring by age
    size: Array  # int32[]
    mixed: Array  # bool[]; until it is set, `slots` is 0, 1, 2...

    @classmethod
    def empty(cls, capacity: int, *, by_age: bool) -> "Ring":
        places = None if by_age else iota(capacity)
        head, size = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return cls(iota(capacity), places, head, size, jnp.array(False))

    @classmethod
    def of(cls, order: Array, size: Array, *, by_age: bool) -> "Ring":
        """The ring with these slots at places 0, 1, 2..."""
        place = iota(len(order))
        head = order[0] if by_age else jnp.zeros_like(size)
        slots = peek(order, (place - head) % len(order))
        places = None if by_age else put(place, slots, place)
        return cls(slots, places, head, size, (slots != place).any())

    @property
    def by_age(self) -> bool:
        return self.places is None

    @property
    def capacity(self) -> int:
        return len(self.slots)

    def at(self, place: Array) -> Array:
        """The slots at the given places, each from 0 to `capacity`."""
        index = self._wrap(self.head + place)

        # Most replay buffers never get a hole, and are spared a cache miss a row. A CPU branches.
        # On other devices a branch is dear, and under `vmap` there is none: they read one spot.
        def look_up() -> Array:
            return jnp.where(self.mixed, peek(self.slots, jnp.where(self.mixed, index, 0)), index)

        def branch() -> Array:
            return lax.cond(self.mixed, look_up, lambda: index)

        if not self.by_age or self.capacity < _CACHED:
            return look_up()
        return lax.platform_dependent(cpu=branch, default=look_up)

    def grow(self, n: Array) -> "Ring":
        """Takes the next `n` places into use. Beyond the capacity, these are the first ones."""
        over = jnp.maximum(n - (self.capacity - self.size), 0)
        head = self._wrap(self.head + over % self.capacity)
        return dataclasses.replace(self, head=head, size=self.size + n - over)

    def sweep(self, leaving: Array) -> "Ring":
        """Frees the slots marked in bool[capacity] and keeps the order, at O(capacity)."""
        place = iota(self.capacity)
        slots = self.at(place)
        stays = (place < self.size) & ~peek(leaving, slots)
        size, rank = count(stays), ranks(stays)
        slots = put(slots, jnp.where(stays, rank, size + place - rank), slots)
        places = None if self.by_age else put(place, slots, place)
        return Ring(slots, places, jnp.zeros_like(self.head), size, jnp.array(True))

    def remove_ends(self, first: Array | int = 0, last: Array | int = 0) -> "Ring":
        head = self._wrap(self.head + first)
        return dataclasses.replace(self, head=head, size=self.size - first - last)

    def remove(self, slot: Array) -> "Ring":
        """Frees distinct slots that hold items. Rows that name no slot come last."""
        if self.places is None:
            return self.sweep(put(jnp.zeros(self.capacity, bool), slot, True))
        none, row = self.capacity, iota(len(slot))
        leaving = slot < none
        size = self.size - count(leaving)

        # The last places are given up. Items that stay there trade places with those that leave
        # from further in, the k-th of the ones with the k-th of the others.
        place = peek(self.places, slot)
        stays = put(leaving, jnp.where(leaving, place - size, -1), False)
        gap = leaving & (place < size)
        partner = peek(put(row, jnp.where(stays, ranks(stays), -1), size + row), ranks(gap))
        moving = jnp.concatenate([slot, peek(self.slots, partner)])
        target = jnp.concatenate([partner, place])
        swap = jnp.concatenate([gap, gap])
        slots = put(self.slots, jnp.where(swap, target, none), moving)
        places = put(self.places, jnp.where(swap, moving, none), target)
        return Ring(slots, places, self.head, size, jnp.array(True))

    def _wrap(self, index: Array) -> Array:
        return jnp.where(index < self.capacity, index, index - self.capacity)
