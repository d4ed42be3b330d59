"""The ring: the order of a `Buffer`'s slots, which says which hold items and which is filled next.

`slots` lists every slot once. The `size` slots before the *tail* hold items, and the others are
free. Items leave without their data moving, since only their slot numbers do. A *ring index* is a
position in `slots`, and an *offset* counts from the first item.

A ring *by age* holds its items oldest first. They leave cheaply at its ends, and at O(capacity)
from its middle. With a capacity of 5:

                         slots        tail  size  items by offset
    add a, b, c, d       0 1 2 3 4    4     4     a b c d, in slots 0 1 2 3
    pop the oldest two   0 1 2 3 4    4     2     c d, in slots 2 3
    add e, f, g          0 1 2 3 4    2     5     c d e f g, in slots 2 3 4 0 1
    evict d              2 4 0 1 3    4     4     c e f g, in slots 2 4 0 1

Any other ring starts at ring index 0, and fills a gap with its last item. For that, it keeps the
offset of each slot:

    add a, b, c, d       0 1 2 3 4    4     4     a b c d, in slots 0 1 2 3
    pop b                0 3 2 1 4    3     3     a d c, in slots 0 3 2
"""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.barriers import materialize_together
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, scatter_drop
from jaxreplay._backend.numbers import count, count_before
from jaxreplay._backend.tiling import Tiling
from jaxreplay._common.pytrees import STATIC, register_dataclass
from jaxreplay._index.table import SlotTable

_TAIL = 0
_SIZE = 1


@register_dataclass
@dataclass(frozen=True)
class Ring:
    slots: Array  # int32[capacity], tiled.
    offsets: Array | None  # int32[capacity], tiled: the inverse of `slots`. None in a ring by age.
    extent: Array  # int32[2]: the tail and the size, side by side so that one write moves both.
    is_permuted: Array  # bool[]; until it is set, `slots` is 0, 1, 2 and so on.
    capacity: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def empty(cls, capacity: int, *, by_age: bool) -> "Ring":
        tiling = Tiling.of(capacity)
        slots = tiling.tile(iota(capacity))
        offsets = None if by_age else tiling.tile(iota(capacity))
        extent = jnp.zeros(2, jnp.int32)
        return cls(slots, offsets, extent, jnp.array(False), capacity)

    @classmethod
    def of(cls, order: Array, size: Array, *, by_age: bool) -> "Ring":
        """Returns the ring that has the slots of `order` at offsets 0, 1, 2 and so on."""
        capacity = len(order)
        tiling = Tiling.of(capacity)
        ring_index = iota(capacity)
        # If the slots were only rotated, this head leaves them unpermuted.
        head = order[0] if by_age else jnp.zeros_like(size)
        slots = gather_clip(order, (ring_index - head) % capacity)
        offsets = None if by_age else tiling.tile(_inverse(slots, ring_index))
        extent = jnp.stack([(head + size) % capacity, size])
        return cls(tiling.tile(slots), offsets, extent, (slots != ring_index).any(), capacity)

    @property
    def size(self) -> Array:
        return self.extent[..., _SIZE]

    @property
    def by_age(self) -> bool:
        return self.offsets is None

    @property
    def no_slot(self) -> int:
        return self.capacity

    def slot_at(self, offset: Array) -> Array:
        """Returns the slots at these offsets, each from 0 to `capacity`."""
        return self._look_up(self._wrap(self._head + offset))

    def end_slots(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        """Returns the slots of the `n` oldest or newest items, or None if the ring cannot tell."""
        if not self.by_age:
            return None
        offset = self.size - 1 - iota(n) if newest else iota(n)
        slot = self.slot_at(offset)
        return jnp.where(iota(n) < self.size, slot, self.no_slot)

    def next_slots(self, rank: Array) -> Array:
        """Returns the slot for the rank-th row to come: a free one, and after those an item's."""
        return self._look_up((self.extent[_TAIL] + rank) % self.capacity)

    def grow(self, n: Array) -> "Ring":
        """Returns the ring after `n` rows have taken their `next_slots`."""
        # Both are computed for the whole extent, so that XLA fuses them.
        wrapped = (self.extent + n) % self.capacity
        capped = jnp.minimum(self.extent + n, self.capacity)
        return dataclasses.replace(self, extent=jnp.where(iota(2) == _TAIL, wrapped, capped))

    def remove_ends(self, oldest: Array | int = 0, newest: Array | int = 0) -> "Ring":
        """Returns a ring by age without so many of its oldest and its newest items."""
        tail = self._wrap(self.extent[_TAIL] + (self.capacity - newest))
        return dataclasses.replace(self, extent=jnp.stack([tail, self.size - oldest - newest]))

    def remove_near_end(self, slot: Array, leaving: Array, *, newest: bool) -> "Ring":
        """Returns a ring by age without those of its `end_slots` that are `leaving`.

        Those first move to the very end, and the others keep their order.
        """
        num_leaving = count(leaving)
        staying = ~leaving
        # A depth counts from the end at which they leave.
        depth = jnp.where(leaving, count_before(leaving), num_leaving + count_before(staying))
        moves = (depth != iota(len(slot))) & (slot < self.no_slot)
        ring_index = self._wrap(self._head + (self.size - 1 - depth if newest else depth))
        target = jnp.where(moves, ring_index, NO_INDEX)
        slots = self._tiling.scatter_drop(self.slots, target, slot, unique=True)
        ring = dataclasses.replace(self, slots=slots, is_permuted=self.is_permuted | moves.any())
        if newest:
            return ring.remove_ends(newest=num_leaving)
        return ring.remove_ends(oldest=num_leaving)

    def remove_marked(self, leaving: Array) -> "Ring":
        """Returns the ring without the slots that bool[capacity] marks, in order. O(capacity)."""
        offset = iota(self.capacity)
        slots = self.slot_at(offset)
        staying = (offset < self.size) & ~gather_clip(leaving, slots)
        size = count(staying)
        staying_before = count_before(staying)
        new_offset = jnp.where(staying, staying_before, size + offset - staying_before)
        slots = scatter_drop(slots, new_offset, slots, unique=True)
        offsets = None if self.by_age else self._tiling.tile(_inverse(slots, offset))
        return self._starting_at_zero(self._tiling.tile(slots), offsets, size)

    def remove(self, slot: Array) -> "Ring":
        """Returns the ring without the items in distinct slots. Any `no_slot` must come last."""
        if self.offsets is None:
            leaving = scatter_drop(jnp.zeros(self.capacity, bool), slot, True, unique=True)
            return self.remove_marked(leaving)
        tiling = self._tiling
        row = iota(len(slot))
        leaving = slot < self.no_slot
        size = self.size - count(leaving)

        # The offsets from `size` on are given up. An item that leaves from below those makes a gap.
        offset = tiling.gather_clip(self.offsets, slot)
        offset_past_size = jnp.where(leaving, offset - size, NO_INDEX)
        # Whether offset `size + i` is given up, but holds an item that stays.
        must_move = scatter_drop(leaving, offset_past_size, False, unique=True)
        is_gap = leaving & (offset < size)

        # The k-th item that must move trades offsets with the k-th gap.
        mover_rank = jnp.where(must_move, count_before(must_move), NO_INDEX)
        mover_offsets = scatter_drop(row, mover_rank, size + row, unique=True)
        partner_offset = gather_clip(mover_offsets, count_before(is_gap))
        moved_slot = jnp.concatenate([slot, tiling.gather_clip(self.slots, partner_offset)])
        new_offset = jnp.concatenate([partner_offset, offset])
        moves = jnp.concatenate([is_gap, is_gap])
        moved_slot, new_offset, moves = materialize_together((moved_slot, new_offset, moves))

        target = jnp.where(moves, new_offset, self.capacity)
        slots = tiling.scatter_drop(self.slots, target, moved_slot, unique=True)
        target = jnp.where(moves, moved_slot, self.no_slot)
        offsets = tiling.scatter_drop(self.offsets, target, new_offset, unique=True)
        return self._starting_at_zero(slots, offsets, size)

    @property
    def _tiling(self) -> Tiling:
        return Tiling.of(self.capacity)

    @property
    def _head(self) -> Array:
        """The ring index of the first item."""
        return self._wrap(self.extent[_TAIL] + (self.capacity - self.size))

    def _look_up(self, ring_index: Array) -> Array:
        # Most replay buffers are never permuted. They read one spot, and so spare a miss per row.
        slots = self._tiling.gather_clip(self.slots, jnp.where(self.is_permuted, ring_index, 0))
        return jnp.where(self.is_permuted, slots, ring_index)

    def _starting_at_zero(self, slots: Array, offsets: Array | None, size: Array) -> "Ring":
        extent = jnp.stack([self._wrap(size), size])
        return Ring(slots, offsets, extent, jnp.array(True), self.capacity)

    def _wrap(self, ring_index: Array) -> Array:
        """Returns `ring_index % capacity` for one below twice the capacity, without a division."""
        return jnp.where(ring_index < self.capacity, ring_index, ring_index - self.capacity)


def _inverse(slots: Array, positions: Array) -> Array:
    """Returns the position of each slot in a permutation. `positions` is 0, 1, 2 and so on."""
    return scatter_drop(positions, slots, positions, unique=True)
