"""Overflow rules choose the slot for a row, and so which item a full buffer drops."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.cpu import chase
from jaxreplay._backend.indexing import iota, is_last, peek
from jaxreplay._backend.numbers import count, ranks
from jaxreplay._base import random
from jaxreplay._base.stats import Count, as_stats
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay._index.least import LeastTree
from jaxreplay._index.ring import Ring
from jaxreplay._index.table import Entries, SlotTable, TreeSpec, rank_of
from jaxreplay._parts.part import Part, Traits, name_of


class Placement(NamedTuple):
    ring: Ring  # after the rows are in
    slot: Array  # int32[n]; where each row goes, if it is accepted
    accepted: Array  # bool[n]
    stays: Array  # bool[n]; accepted, and not displaced by a later row of the batch


# Places the rows marked in bool[n] as if they came one at a time, in free slots first.
Placer = Callable[[Array], Placement]


@dataclass(frozen=True)
class Overflow(Part, abc.ABC):
    @abc.abstractmethod
    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array) -> Placer:
        """How a batch would be placed. It may be asked about several choices of rows."""


def placer(overflow: Overflow, table: SlotTable, ring: Ring, priority: Array, key: Array) -> Placer:
    return overflow._placer(table, ring, priority, key)


_AMONG_ALL = Traits(
    by_age=False, unshardable="it chooses among all items, and a shard sees only its own"
)


@pytree_dataclass
@dataclass(frozen=True)
class DropOldest(Overflow):
    """A full buffer overwrites its oldest item."""

    _traits = Traits(by_age=True)

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array) -> Placer:
        return functools.partial(wrap_around, ring)


@pytree_dataclass
@dataclass(frozen=True)
class Reject(Overflow):
    """A full buffer refuses new rows."""

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array) -> Placer:
        return functools.partial(fill, ring)


@pytree_dataclass
@dataclass(frozen=True)
class DropLowest(Overflow):
    """A full buffer replaces its item of lowest priority, if the new row's priority is higher.

    If several items tie for the lowest, the oldest is replaced.
    """

    _traits = _AMONG_ALL._replace(scored=True, indexed=True)

    def _spec(self, capacity: int) -> TreeSpec:
        def leaves(entries: Entries, slot: Array) -> Array:
            serial = entries.serial
            columns = [rank_of(entries.priority), serial.high, serial.low, slot.astype(jnp.uint32)]
            return jnp.where(entries.live[:, None], jnp.stack(columns, axis=-1), tree.blank[None])

        return TreeSpec(tree := LeastTree(capacity), leaves)

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array) -> Placer:
        lowest = LeastTree(ring.capacity).least(table.trees[name_of(self)], len(priority))
        return functools.partial(_outrank, ring, lowest, rank_of(priority))


@pytree_dataclass
@dataclass(frozen=True)
class Reservoir(Overflow):
    """The k-th row replaces a random item with probability `capacity / k`, or is refused.

    Every row seen is then equally likely to be stored (Algorithm R in Vitter 1985).
    """

    _traits = _AMONG_ALL._replace(random=True)

    def _placer(self, table: SlotTable, ring: Ring, priority: Array, key: Array) -> Placer:
        stats = as_stats(table.counts)
        return functools.partial(_reservoir, ring, stats.added + stats.refused_full, key)


def fill(ring: Ring, wanted: Array) -> Placement:
    """Places rows in free slots while there are any."""
    turn = ranks(wanted)
    fits = wanted & (turn < ring.capacity - ring.size)
    return Placement(ring.grow(count(fits)), ring.next(turn), fits, fits)


def wrap_around(ring: Ring, wanted: Array) -> Placement:
    """Places rows in free slots, and then in those of the oldest items."""
    rank, n = ranks(wanted), count(wanted)
    slot = ring.next(rank)
    return Placement(ring.grow(n), slot, wanted, wanted & (n - rank <= ring.capacity))


def _outrank(ring: Ring, lowest: Array, rank: Array, wanted: Array) -> Placement:
    """Places n rows, given the leaves of the n lowest items: no other can be displaced.

    A row gets in if fewer than `capacity` items and earlier rows rank as high. The lowest item
    is always the one displaced, and later arrivals are higher, so items leave in ascending order.
    """
    n, free, lowest_slot = len(wanted), ring.capacity - ring.size, lowest[:, 3].astype(jnp.int32)
    earlier = jnp.tri(n, k=-1, dtype=bool)
    below = count(lowest[None, :, 0] < rank[:, None], axis=1)
    ahead = count(earlier & wanted[None] & (rank[None] >= rank[:, None]), axis=1)
    accepted = wanted & (ahead < free + below)
    ring, slot, fits, _ = fill(ring, accepted)
    if n == 1:
        return Placement(ring, jnp.where(fits, slot, lowest_slot), accepted, accepted)

    # Items and then rows, so that ties go to the oldest.
    contenders = jnp.concatenate([lowest[:, 0], jnp.where(accepted, rank, ~jnp.uint32(0))])
    loser = peek(jnp.argsort(contenders).astype(jnp.int32), ranks(accepted) - free)
    # A row that displaces an earlier row takes the slot which that one took.
    heirs = jnp.concatenate([iota(n), jnp.where(accepted & ~fits, loser, n + iota(n))])
    slot = peek(jnp.concatenate([lowest_slot, slot]), chase(heirs, n)[n:])
    displaced = (earlier.T & accepted[None] & (slot[None] == slot[:, None])).any(axis=1)
    return Placement(ring, slot, accepted, accepted & ~displaced)


def _reservoir(ring: Ring, seen: Count, key: Array, wanted: Array) -> Placement:
    """Places rows by Algorithm R. The choice for a row depends on the key and its number alone.

    So it does not matter how the rows are batched, and one key may serve every add.
    """
    ring, slot, fits, _ = fill(ring, wanted)
    number = seen + (ranks(wanted) + 1)
    coarse, fine, slot_high, slot_low = random.numbered_words(key, 4, number)
    luck = (coarse + random.fractions(fine)) * 2.0**-32
    accepted = fits | (wanted & (luck * number.astype(jnp.float32) <= ring.capacity))
    slot = jnp.where(fits, slot, random.scaled(slot_high, slot_low, ring.size))
    return Placement(ring, slot, accepted, accepted & is_last(jnp.where(accepted, slot, -1)))
