"""The slot table: the only code that keeps ids, priorities, versions, uses, counters and trees.

It does not know what the items are, nor which slot is filled next. A write to `no_slot` is dropped,
and a read of it gives zeros.

An array that is called *tiled* has the stated shape only logically. `tiling.py` lays it out.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.barriers import (
    materialize,
    materialize_off_cpu,
    materialize_on_cpu,
    true_after,
)
from jaxreplay._backend.indexing import iota, scatter_largest
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.kernels import run_kernel
from jaxreplay._backend.numbers import count
from jaxreplay._backend.rows import scatter_rows
from jaxreplay._backend.tiling import Tiling
from jaxreplay._base import stats
from jaxreplay._base.batch import Ids
from jaxreplay._base.count import Count
from jaxreplay._common.pytrees import STATIC, register_dataclass
from jaxreplay._index.entries import MAX_USES, PRIORITY_COLUMN, Entries, from_sortable, to_sortable
from jaxreplay._index.tree import Nodes, Tree


class TreeSpec(NamedTuple):
    """A tree over the slots that a part needs, and how the entries of slots become its leaves."""

    tree: Tree
    leaves: Callable[[Entries, Array], Array]  # It is given the entries and their slots.
    by_uses: bool = False  # Whether the leaves depend on uses, so that `take` must update them.

    def build(self, table: "SlotTable") -> Nodes:
        """Returns the tree, built from the table's entries alone, at O(capacity)."""
        return self.tree.build(self.leaves(table.read(), iota(table.capacity)))


# Both are by the name of the part whose tree it is.
TreeSpecs = dict[str, TreeSpec]
Leaves = dict[str, Array]  # The leaves of some slots.


@register_dataclass
@dataclass(frozen=True)
class SlotTable:
    """Every method that changes entries takes the `TreeSpecs`, and keeps the trees in step."""

    entries: Array  # int32[capacity, 4], packed and tiled.
    trees: dict[str, Nodes]  # They are derived from the entries.
    max_priority: Array  # float32[]; the largest ever stored, and at least 1. It is the default.
    counts: Count  # The vector of counters of `stats.py`.
    capacity: int = dataclasses.field(metadata=STATIC)
    uses: Array | None = None  # int32[capacity], tiled.

    @classmethod
    def empty(cls, capacity: int, specs: TreeSpecs, *, counts_uses: bool = False) -> "SlotTable":
        entries = _entry_tiling(capacity).zeros(jnp.int32)
        trees = {name: spec.tree.empty() for name, spec in specs.items()}
        uses = Tiling.of(capacity).zeros(jnp.int32) if counts_uses else None
        max_priority = jnp.ones((), jnp.float32)
        return cls(entries, trees, max_priority, stats.zero_counts(), capacity, uses)

    # Reading.

    @property
    def no_slot(self) -> int:
        return self.capacity

    def counter(self, name: str) -> Count:
        """Returns one of the counters. "added" is also the serial number of the newest item."""
        return self.counts[stats.counter_index(name)]

    def read(self, slot: Array | None = None) -> Entries:
        """Returns the entries of some slots, or of all."""
        if slot is None:
            packed = _entry_tiling(self.capacity).untile(self.entries)
            return Entries.unpack(packed, self._read_uses(None))
        [entries] = run_kernel(
            "read_entries",
            functools.partial(_read_entries, self.capacity),
            sizes=[self.capacity],
            inputs=[self.entries, slot.astype(jnp.int32)],
            results=[Entries.specs(slot.shape)],
            is_lookup=True,
        )
        return entries._replace(uses=self._read_uses(slot))

    def locate(self, ids: Ids) -> Array:
        """Returns the slot of each id's item, or `no_slot` if the item has left."""
        return jnp.where(self.read(ids.slot).matches(ids), ids.slot, self.no_slot)

    def after_one_more_use(
        self, specs: TreeSpecs, slot: Array, is_used: Array
    ) -> tuple[Array, Leaves]:
        """Returns the uses that some slots would then have, and the leaves that depend on those."""
        entries = self.read(slot)
        assert entries.uses is not None
        uses = jnp.minimum(entries.uses + is_used, MAX_USES)
        entries = entries._replace(uses=uses)
        leaves = {name: spec.leaves(entries, slot) for name, spec in specs.items() if spec.by_uses}
        return uses, leaves

    def true_after_writes(self) -> Array:
        """Returns True, in a way that makes XLA finish the writes of the entries and the trees."""
        is_done = true_after(self.entries[0, :1])
        for nodes in self.trees.values():
            is_done &= true_after(nodes.root)
        return is_done

    # Changes that leave the entries alone.

    def increment(self, **amounts: ArrayLike) -> "SlotTable":
        """Returns the table with an amount added to each named counter."""
        return dataclasses.replace(self, counts=stats.increment(self.counts, **amounts))

    @compiled(donate="self")
    def update_max_priority(self, priority: Array, where: Array) -> "SlotTable":
        """Returns the table whose `max_priority` is at least each of the marked priorities."""
        return dataclasses.replace(self, max_priority=_max_with(self.max_priority, priority, where))

    def with_tree(self, name: str, nodes: Nodes) -> "SlotTable":
        return dataclasses.replace(self, trees=self.trees | {name: nodes})

    def with_uses(self, slot: Array, uses: Array) -> "SlotTable":
        """Returns the table with new uses in distinct slots. The caller must write their leaves."""
        assert self.uses is not None
        all_uses = Tiling.of(self.capacity).scatter_drop(self.uses, slot, uses, unique=True)
        return dataclasses.replace(self, uses=all_uses)

    def with_leaves(self, specs: TreeSpecs, slot: Array, leaves: Leaves) -> "SlotTable":
        """Returns the table with new leaves at distinct slots, in the trees that `leaves` names."""
        written = {
            name: specs[name].tree.write(self.trees[name], slot, own_leaves, unique=True)
            for name, own_leaves in leaves.items()
        }
        return dataclasses.replace(self, trees=self.trees | written)

    def after_finding(self, slot: Array) -> "SlotTable":
        """Returns an equal table that depends on `slot`, through a scatter that is all dropped.

        XLA then orders the read that found the slots before later writes, and need not copy
        `entries`. Two rows are enough, and XLA would make a scatter of one a slice update.
        """
        return self._erase(self.no_slot + slot[:2])

    # Changes to the entries.

    def write(self, specs: TreeSpecs, slot: Array, entries: Entries) -> "SlotTable":
        """Returns the table with new entries in distinct slots. Their uses are 0 by default."""
        table = self._write_packed(slot, entries.pack())
        return table.write_uses_and_leaves(specs, slot, entries)

    def write_uses_and_leaves(self, specs: TreeSpecs, slot: Array, entries: Entries) -> "SlotTable":
        """Does the second half of `write`, once the packed entries are in their slots."""
        if self.uses is None:
            return self._update_trees(specs, slot, entries, unique=True)
        uses = jnp.zeros_like(slot) if entries.uses is None else entries.uses
        table = self.with_uses(slot, uses)
        return table._update_trees(specs, slot, entries._replace(uses=uses), unique=True)

    def update_priorities(
        self, specs: TreeSpecs, ids: Ids, priority: Array, mask: Array, is_valid: Array
    ) -> "SlotTable":
        """Sets the valid priorities of the items that are still stored, and counts the invalid."""
        packed, max_priority, counts, slot, entries = run_kernel(
            "set_priorities",
            functools.partial(_set_priorities, self.capacity),
            sizes=[self.capacity, stats.counter_index("ignored_updates")],
            updated=[self.entries, self.max_priority, self.counts],
            inputs=[ids, lax.stop_gradient(priority), mask, is_valid],
            results=[ids.slot, Entries.specs(ids.slot.shape)],
        )
        table = dataclasses.replace(self, entries=packed, max_priority=max_priority, counts=counts)
        entries = entries._replace(uses=self._read_uses(slot))
        return table._update_trees(specs, slot, entries, unique=False)

    def free(self, specs: TreeSpecs, slot: Array, leaving: Array, staying: Leaves) -> "SlotTable":
        """Returns the table with those of some distinct slots freed that are `leaving`.

        In the trees that `staying` names, the other slots get these leaves in the same write.
        """
        freed = jnp.where(leaving, slot, self.no_slot)
        trees = {}
        for name, spec in specs.items():
            tree = spec.tree
            if name in staying:
                target = slot
                leaves = staying[name]
            else:
                target = freed
                leaves = jnp.zeros((len(slot), *tree.identity.shape), tree.identity.dtype)
            leaves = tree.cleared(leaves, leaving)
            trees[name] = tree.write(self.trees[name], target, leaves, unique=True)
        return dataclasses.replace(self._erase(freed), trees=trees)

    def free_marked(self, specs: TreeSpecs, leaving: Array) -> "SlotTable":
        """Returns the table with the slots freed that bool[capacity] marks, at O(capacity)."""
        tiling = _entry_tiling(self.capacity)
        packed = jnp.where(leaving[:, None], 0, tiling.untile(self.entries))
        trees = {name: spec.tree.without(self.trees[name], leaving) for name, spec in specs.items()}
        return dataclasses.replace(self, entries=tiling.tile(packed), trees=trees)

    def rebuild(self, specs: TreeSpecs, entries: Entries) -> "SlotTable":
        """Returns the table with all entries replaced and its trees built anew, at O(capacity)."""
        uses = None if entries.uses is None else Tiling.of(self.capacity).tile(entries.uses)
        packed = _entry_tiling(self.capacity).tile(entries.pack())
        table = dataclasses.replace(self, entries=packed, uses=uses)
        trees = {name: spec.build(table) for name, spec in specs.items()}
        return dataclasses.replace(table, trees=trees)

    def _erase(self, slot: Array) -> "SlotTable":
        return self._write_packed(slot, jnp.zeros((len(slot), 4), jnp.int32))

    def _write_packed(self, slot: Array, packed: Array) -> "SlotTable":
        for nodes in self.trees.values():  # Their last writes may have read the entries.
            slot = jnp.where(true_after(nodes.root), slot, self.no_slot)
        tiling = _entry_tiling(self.capacity)
        entries = scatter_rows(tiling, self.entries, slot, packed, stop=self.capacity)
        return dataclasses.replace(self, entries=entries)

    def _read_uses(self, slot: Array | None) -> Array | None:
        if self.uses is None:
            return None
        tiling = Tiling.of(self.capacity)
        if slot is None:
            return tiling.untile(self.uses)
        return materialize(tiling.gather_fill(self.uses, slot))

    def _update_trees(
        self, specs: TreeSpecs, slot: Array, entries: Entries, *, unique: bool
    ) -> "SlotTable":
        trees = {}
        for name, spec in specs.items():
            leaves = spec.leaves(entries, slot)
            trees[name] = spec.tree.write(self.trees[name], slot, leaves, unique=unique)
        return dataclasses.replace(self, trees=trees)


def _entry_tiling(capacity: int) -> Tiling:
    return Tiling.of(capacity, (4,))


def _max_with(max_priority: Array, priority: Array, where: Array) -> Array:
    # These are compared as integers. XLA hands a maximum of floats to a library, and so cuts a
    # CPU loop in pieces.
    largest = jnp.max(to_sortable(priority), where=where, initial=0)
    return jnp.maximum(max_priority, from_sortable(largest))


# The references of the kernels in `native/table.cc`.


def _read_entries(capacity: int, packed: Array, slot: Array) -> list[Entries]:
    # They are fetched in a loop that does nothing else, where a CPU overlaps the cache misses.
    rows = materialize_on_cpu(_entry_tiling(capacity).gather_clip(packed, slot))
    is_in_range = (slot >= 0) & (slot < capacity)
    return [Entries.unpack(jnp.where(is_in_range[..., None], rows, 0))]


def _set_priorities(
    capacity: int,
    packed: Array,
    max_priority: Array,
    counts: Count,
    ids: Ids,
    priority: Array,
    mask: Array,
    is_valid: Array,
) -> tuple[Array, Array, Count, Array, Entries]:
    tiling = _entry_tiling(capacity)
    [old] = _read_entries(capacity, packed, ids.slot)
    is_stored = mask & old.matches(ids)
    # A skipped row gets `capacity`, and an invalid one `capacity + 1`. One array then tells all
    # three cases apart, so that the tests above run once.
    is_updated = is_stored & is_valid
    slot = materialize(jnp.where(is_updated, ids.slot, capacity + is_stored.astype(jnp.int32)))
    priority = materialize_off_cpu(priority)  # It may come from the entries, through a `get`.
    elements = tiling.element_index(slot, PRIORITY_COLUMN)
    packed = scatter_largest(packed, elements, to_sortable(priority))
    max_priority = _max_with(max_priority, priority, slot < capacity)
    counts = stats.increment(counts, ignored_updates=count(slot > capacity))
    # The entries are read back, so that rows with the same id agree on their leaf.
    entries = Entries.unpack(tiling.gather_fill(packed, slot))
    return packed, max_priority, counts, slot, entries
