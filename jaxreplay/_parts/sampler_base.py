"""What a sampler must do, and what it draws from. `samplers.py` has the samplers themselves."""

import abc
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import NO_INDEX, scatter_drop
from jaxreplay._backend.jit import max_over_instances
from jaxreplay._backend.numbers import count_before
from jaxreplay._backend.versions import fori_loop
from jaxreplay._index.draw import Draw
from jaxreplay._index.ring import Ring
from jaxreplay._index.table import Leaves, SlotTable
from jaxreplay._index.tree import Nodes
from jaxreplay._parts.part import Part


class Order(Protocol):
    """Numbers the drawable slots from 0 to `size - 1`. A `Buffer`'s order is its ring."""

    @property
    def no_slot(self) -> int: ...

    @property
    def size(self) -> Array: ...

    def slot_at(self, number: Array, /) -> Array:
        """Returns the slots with these numbers."""

    def end_slots(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        """Returns the `n` oldest or newest slots, then `no_slot`; or None if that takes a sort."""


class Pool(NamedTuple):
    """All that a sampler draws from."""

    table: SlotTable
    order: Order
    nodes: Nodes | None  # The sampler's tree, if the table keeps one for it.


class DistinctDraw(NamedTuple):
    """A draw without replacement. It clears each drawn leaf of a tree, so that none comes twice."""

    draw: Draw  # Its valid rows come first.
    table: SlotTable  # The table with those leaves cleared.
    cleared: Leaves  # The leaves as they were. It is empty unless the table keeps the tree.


@dataclass(frozen=True)
class Sampler(Part, abc.ABC):
    """Chooses the slots of a batch. `key` is None for a sampler that is not random."""

    @abc.abstractmethod
    def _draw_distinct(self, pool: Pool, key: Array | None, n: int) -> DistinctDraw:
        """Draws up to `n` distinct slots."""

    def _draw(self, pool: Pool, key: Array | None, n: int) -> Draw:
        """Draws `n` slots, with replacement if the sampler is random."""
        return self._draw_distinct(pool, key, n).draw

    def _can_draw(self, pool: Pool) -> Array:
        """Returns whether a draw would have a valid row."""
        return pool.order.size > 0

    def _total_weight(self, pool: Pool) -> Array:
        raise ValueError(f"{self} has no total weight.")

    def _accepts(self, priority: Array, capacity: int) -> Array:
        """Returns which priorities a buffer with this sampler may hold."""
        return jnp.isfinite(priority)

    def _check(self, table: SlotTable) -> None:
        """Raises if it can tell, on the host, that a draw from this table would be wrong."""
        return

    def _weighs_every_item(self) -> bool:
        """Returns whether an item can be drawn whatever its priority. It cannot be traced."""
        return True

    # The sampler knows where in the ring its draws lie, and so how to remove them cheaply.

    def _remove_all(self, ring: Ring, slot: Array) -> Ring:
        """Returns the ring without the slots of a distinct draw."""
        return ring.remove(slot)

    def _remove_some(self, ring: Ring, slot: Array, leaving: Array) -> Ring:
        """Returns the ring without those slots of a distinct draw that are `leaving`."""
        row = jnp.where(leaving, count_before(leaving), NO_INDEX)
        leaving_first = scatter_drop(jnp.full_like(slot, ring.no_slot), row, slot, unique=True)
        if not ring.by_age:
            return ring.remove(leaving_first)
        # That costs O(capacity) here, so it is skipped if no item leaves. A branch would copy the
        # ring, and a loop of one round or none does not.
        rounds = max_over_instances(leaving.astype(jnp.int32))
        return fori_loop(rounds, lambda _, ring: ring.remove(leaving_first), ring)
