"""Overflow rules choose the slot for a row, and so which item a full buffer drops."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.cpu import pointer_jump
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, is_last_occurrence
from jaxreplay._backend.numbers import count, count_before
from jaxreplay._base import random
from jaxreplay._base.count import Count
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay._index.entries import Entries, priority_score
from jaxreplay._index.min_tree import INDEX_WORD, MinTree
from jaxreplay._index.ring import Ring
from jaxreplay._index.table import SlotTable, TreeSpec
from jaxreplay._parts.part import Part, Traits


class Placement(NamedTuple):
    """Where the rows of a batch go."""

    ring: Ring  # The ring with the rows in it.
    slot: Array  # int32[n]; where each row goes, if it is accepted.
    accepted: Array  # bool[n]
    stays: Array  # bool[n]; whether a row is accepted, and no later row of the batch displaces it.


# It places the rows that bool[n] marks, as if they came one at a time, and in free slots first.
Placer = Callable[[Array], Placement]

_CHOOSES_AMONG_ALL = Traits(
    by_age=False, why_unshardable="it chooses among all items, and a shard sees only its own"
)


@dataclass(frozen=True)
class Overflow(Part, abc.ABC):
    @abc.abstractmethod
    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array | None) -> Placer:
        """Returns what places a batch. Under `unique`, it is tried on several choices of rows."""


@pytree_dataclass
@dataclass(frozen=True)
class DropOldest(Overflow):
    """A full buffer overwrites its oldest item."""

    _traits = Traits(by_age=True)

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array | None) -> Placer:
        return functools.partial(replace_oldest, ring)


@pytree_dataclass
@dataclass(frozen=True)
class Reject(Overflow):
    """A full buffer refuses new rows."""

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array | None) -> Placer:
        return functools.partial(fill_free_slots, ring)


@pytree_dataclass
@dataclass(frozen=True)
class DropLowest(Overflow):
    """A full buffer replaces its item of lowest priority, if the new row's priority is higher.

    If several items tie for the lowest, the oldest is replaced.
    """

    _traits = _CHOOSES_AMONG_ALL._replace(scored=True, keeps_tree=True)

    def _tree_spec(self, capacity: int) -> TreeSpec:
        tree = MinTree(capacity)

        def leaves(entries: Entries, slot: Array) -> Array:
            serial = entries.serial
            words = (
                priority_score(entries.priority),
                serial.high,
                serial.low,
                slot.astype(jnp.uint32),
            )
            is_drawable = entries.drawable[:, None]
            return jnp.where(is_drawable, jnp.stack(words, axis=-1), tree.identity[None])

        return TreeSpec(tree, leaves)

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array | None) -> Placer:
        lowest = MinTree(ring.capacity).least(table.trees[self._name], len(priority))
        return functools.partial(_replace_lowest, ring, lowest, priority_score(priority))


@pytree_dataclass
@dataclass(frozen=True)
class Reservoir(Overflow):
    """The k-th row replaces a random item with probability `capacity / k`, or is refused.

    Every row seen is then equally likely to be stored (Algorithm R in Vitter 1985).
    """

    _traits = _CHOOSES_AMONG_ALL._replace(random=True)

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array | None) -> Placer:
        assert key is not None
        num_seen = table.counter("added") + table.counter("refused_full")
        return functools.partial(_reservoir, ring, num_seen, key)


def fill_free_slots(ring: Ring, wanted: Array) -> Placement:
    """Places rows in free slots while there are any, and refuses the rest."""
    rank = count_before(wanted)
    has_room = wanted & (rank < ring.capacity - ring.size)
    return Placement(
        ring.grow(count(has_room)), ring.next_slots(rank), accepted=has_room, stays=has_room
    )


def replace_oldest(ring: Ring, wanted: Array) -> Placement:
    """Places rows in free slots, and then in those of the oldest items."""
    rank = count_before(wanted)
    num_wanted = count(wanted)
    slot = ring.next_slots(rank)
    grown = ring.grow(num_wanted)
    is_among_last = num_wanted - rank <= ring.capacity
    return Placement(grown, slot, accepted=wanted, stays=wanted & is_among_last)


def _replace_lowest(ring: Ring, lowest: Array, row_score: Array, wanted: Array) -> Placement:
    """Places n rows, given the leaves of the n lowest items, since no other can be displaced.

    A row gets in if the free slots and the lower items together outnumber the earlier rows that
    are at least as high. It is always the lowest item that is displaced, and later arrivals are
    higher, so items leave in ascending order.
    """
    n = len(wanted)
    num_free = ring.capacity - ring.size
    item_slot = lowest[:, INDEX_WORD].astype(jnp.int32)
    item_score = lowest[:, 0]
    is_earlier = jnp.tri(n, k=-1, dtype=bool)

    num_lower_items = count(item_score[None] < row_score[:, None], axis=1)
    is_earlier_row = is_earlier & wanted[None]
    num_rows_as_high = count(is_earlier_row & (row_score[None] >= row_score[:, None]), axis=1)
    accepted = wanted & (num_rows_as_high < num_free + num_lower_items)
    ring, free_slot, has_free_slot, _ = fill_free_slots(ring, accepted)
    if n == 1:
        return Placement(ring, jnp.where(has_free_slot, free_slot, item_slot), accepted, accepted)

    # The candidates to leave are the items and then the rows, so that ties go to the oldest.
    candidate_score = jnp.concatenate([item_score, jnp.where(accepted, row_score, ~jnp.uint32(0))])
    lowest_first = jnp.argsort(candidate_score).astype(jnp.int32)
    displaced = gather_clip(lowest_first, count_before(accepted) - num_free)

    # A row that displaces an earlier row takes the slot which that one took.
    row_takes_slot_of = jnp.where(accepted & ~has_free_slot, displaced, n + iota(n))
    takes_slot_of = jnp.concatenate([iota(n), row_takes_slot_of])
    candidate_slot = jnp.concatenate([item_slot, free_slot])
    slot = gather_clip(candidate_slot, pointer_jump(takes_slot_of, n)[n:])
    is_displaced = (is_earlier.T & accepted[None] & (slot[None] == slot[:, None])).any(axis=1)
    return Placement(ring, slot, accepted, stays=accepted & ~is_displaced)


def _reservoir(ring: Ring, num_seen: Count, key: Array, wanted: Array) -> Placement:
    """Places rows by Algorithm R. The choice for a row depends on the key and its number alone.

    So it does not matter how the rows are batched, and one key may serve every add.
    """
    ring, free_slot, has_free_slot, _ = fill_free_slots(ring, wanted)
    number = num_seen + (count_before(wanted) + 1)
    coarse, fine, slot_high, slot_low = random.numbered_words(key, 4, number)
    fraction = (coarse + random.fractions(fine)) * 2.0**-32  # Two words keep tiny ones exact.
    replaces_item = wanted & (fraction * number.astype(jnp.float32) <= ring.capacity)
    accepted = has_free_slot | replaces_item
    random_slot = random.integers_from_words(slot_high, slot_low, ring.size)
    slot = jnp.where(has_free_slot, free_slot, random_slot)
    stays = accepted & is_last_occurrence(jnp.where(accepted, slot, NO_INDEX))
    return Placement(ring, slot, accepted, stays)
