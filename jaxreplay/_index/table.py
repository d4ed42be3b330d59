"""The slot table: the only code that keeps ids, liveness, priorities, counts and trees.

It does not know what the items are, nor which slot is filled next. Slot number `capacity` stands
for no slot: a write to it is dropped, and a read of it gives zeros.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.cpu import pin, settle
from jaxreplay._backend.indexing import iota, put_largest
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.numbers import count
from jaxreplay._backend.rows import scatter_rows
from jaxreplay._backend.tiling import Tiling
from jaxreplay._base import stats
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._base.stats import Count
from jaxreplay._common.pytrees import STATIC, PyTree, register_dataclass
from jaxreplay._index.least import MOST_USES
from jaxreplay._index.tree import Draw, Nodes, Tree, after

_PRIORITY = 2  # The column of a packed entry.


class Entries(NamedTuple):
    """What the table knows of some slots. A free slot's entry is all zeros."""

    serial: Count  # [n]; counts from 1, in order of arrival
    priority: Array  # float32[n]
    version: Array  # int32[n]
    hidden: Array  # bool[n]; stored, but not to be drawn now
    uses: Array | None = None  # int32[n], if they are kept. Freeing a slot leaves them

    @property
    def stored(self) -> Array:
        return (self.serial.high | self.serial.low) != 0

    @property
    def live(self) -> Array:
        return self.stored & ~self.hidden

    def has(self, ids: Ids) -> Array:
        """Returns whether each of these entries is that of the id's item."""
        return self.stored & (self.serial == ids.serial)

    def pack(self) -> Array:
        """int32[n, 4]. Side by side, a slot's values cost one cache miss instead of four."""
        high = self.serial.high | (self.hidden.astype(jnp.uint32) << 31)
        columns = (high, self.serial.low, sortable(self.priority), self.version)
        return jnp.stack([column.astype(jnp.int32) for column in columns], axis=-1)

    @classmethod
    def unpack(cls, packed: Array, uses: Array | None) -> "Entries":
        high, low, code, version = (packed[..., column] for column in range(4))
        serial = Count((high & 0x7FFFFFFF).astype(jnp.uint32), low.astype(jnp.uint32))
        return cls(serial, _unsort(code), version, high < 0, uses)

    @classmethod
    def specs(cls, shape: tuple[int, ...]) -> "Entries":
        """Returns the shapes and dtypes of entries without uses, as a kernel gives them."""
        serial = Count(array_spec(shape, jnp.uint32), array_spec(shape, jnp.uint32))
        return cls(
            serial,
            array_spec(shape, jnp.float32),
            array_spec(shape, jnp.int32),
            array_spec(shape, bool),
        )


def sortable(priority: Array) -> Array:
    """float32 as int32, in the same order and with nothing lost."""
    return _keep_order(lax.bitcast_convert_type(priority, jnp.int32))


def rank_of(priority: Array) -> Array:
    """float32 as uint32 in the same order, with -0.0 equal to 0.0.

    Priorities are compared so, since a CPU and a TPU take a subnormal float for 0.
    """
    code = sortable(priority)
    return jnp.where(code == -1, 0, code).astype(jnp.uint32) ^ jnp.uint32(2**31)


def _unsort(code: Array) -> Array:
    return lax.bitcast_convert_type(_keep_order(code), jnp.float32)


def _keep_order(bits: Array) -> Array:
    # Negative floats count away from zero, and integers towards it. This is its own inverse.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


class TreeSpec(NamedTuple):
    """A tree over the slots that a part needs, and how the entries of slots become its leaves."""

    tree: Tree
    leaves: Callable[[Entries, Array], Array]
    by_uses: bool = False  # Whether the leaves follow those.

    def build(self, table: "SlotTable") -> Nodes:
        """The tree from the entries alone, at O(capacity)."""
        return self.tree.build(self.leaves(table.read(), iota(table.capacity)))


Specs = dict[str, TreeSpec]  # By the name of the part.


@register_dataclass
@dataclass(frozen=True)
class SlotTable:
    """Every change to the entries goes through here, with the specs, so that the trees follow."""

    entries: Array  # int32[capacity, 4], packed and tiled
    trees: dict[str, Nodes]  # derived from the entries
    largest: Array  # float32[]; the default priority
    counts: Count  # one for each field of Stats
    capacity: int = dataclasses.field(metadata=STATIC)
    uses: Array | None = None  # int32[capacity], tiled

    @classmethod
    def empty(cls, capacity: int, specs: Specs, *, uses: bool = False) -> "SlotTable":
        entries = Tiling.of(capacity, (4,)).zeros(jnp.int32)
        trees = {name: spec.tree.empty() for name, spec in specs.items()}
        used = Tiling.of(capacity).zeros(jnp.int32) if uses else None
        return cls(entries, trees, jnp.ones((), jnp.float32), stats.zero_counts(), capacity, used)

    @property
    def added(self) -> Count:
        return stats.as_stats(self.counts).added

    def read(self, slot: Array | None = None) -> Entries:
        """The entries of some slots, or of all."""
        if slot is None:
            return Entries.unpack(self._tiling.untile(self.entries), self._uses(slot))
        [entries] = run_kernel(
            "read_entries",
            functools.partial(_read_entries, self.capacity),
            sizes=[self.capacity],
            inputs=[self.entries, slot.astype(jnp.int32)],
            results=[Entries.specs(slot.shape)],
        )
        return entries._replace(uses=self._uses(slot))

    def locate(self, ids: Ids) -> Array:
        """The slot of each id's item, or no slot if it has left."""
        return jnp.where(self.read(ids.slot).has(ids), ids.slot, self.capacity)

    def batch(self, draw: Draw, data: PyTree) -> Batch:
        entries = self.read(draw.indices)
        ids = Ids(draw.indices, entries.serial)
        return Batch(data, draw.valid, ids, draw.probability, entries.priority, entries.version)

    def tally(self, **amounts: ArrayLike) -> "SlotTable":
        return dataclasses.replace(self, counts=stats.tally(self.counts, **amounts))

    @compiled(donate="self")
    def saw(self, priority: Array, where: Array) -> "SlotTable":
        """Raises the default priority to the largest of these."""
        return dataclasses.replace(self, largest=_raised(self.largest, priority, where))

    def with_tree(self, name: str, nodes: Nodes) -> "SlotTable":
        return dataclasses.replace(self, trees=self.trees | {name: nodes})

    def write(self, specs: Specs, slot: Array, entries: Entries) -> "SlotTable":
        """Replaces the entries of distinct slots. By default their items are unused."""
        table = dataclasses.replace(self, entries=self._put(slot, entries.pack()))
        return table.follow(specs, slot, entries)

    def follow(self, specs: Specs, slot: Array, entries: Entries) -> "SlotTable":
        """Finishes a `write`: sets the uses and the leaves of slots that now have these entries."""
        if self.uses is None:
            return self._write_leaves(specs, slot, entries, unique=True)
        uses = jnp.zeros_like(slot) if entries.uses is None else entries.uses
        table = self.with_uses(slot, uses)
        return table._write_leaves(specs, slot, entries._replace(uses=uses), unique=True)

    def used(self, specs: Specs, slot: Array, times: Array) -> tuple[Array, dict[str, Array]]:
        """The uses that some slots would then have, and their leaves in the trees that follow."""
        entries = self.read(slot)
        assert entries.uses is not None
        entries = entries._replace(uses=(uses := jnp.minimum(entries.uses + times, MOST_USES)))
        return uses, {
            name: spec.leaves(entries, slot) for name, spec in specs.items() if spec.by_uses
        }

    def with_uses(self, slot: Array, uses: Array) -> "SlotTable":
        """Sets those of distinct slots. `free` then writes their leaves."""
        assert self.uses is not None
        tiling = Tiling.of(self.capacity)
        return dataclasses.replace(self, uses=tiling.put(self.uses, slot, uses, unique=True))

    def free(
        self, specs: Specs, slot: Array, leaving: Array, cleared: dict[str, Array]
    ) -> "SlotTable":
        """Frees distinct slots where `leaving`. The others get back what a draw `cleared`."""
        freed, trees = jnp.where(leaving, slot, self.capacity), {}
        for name, (tree, *_) in specs.items():
            old = cleared.get(name, jnp.zeros((len(slot), *tree.blank.shape), tree.blank.dtype))
            at = slot if name in cleared else freed
            trees[name] = tree.write(self.trees[name], at, tree.blanked(old, leaving), unique=True)
        return dataclasses.replace(self._erase(freed), trees=trees)

    def restore(self, specs: Specs, slot: Array, cleared: dict[str, Array]) -> "SlotTable":
        """Returns the table with the leaves that a distinct draw `cleared` put back."""
        restored = {
            name: specs[name].tree.write(self.trees[name], slot, leaves, unique=True)
            for name, leaves in cleared.items()
        }
        return dataclasses.replace(self, trees=self.trees | restored)

    def after(self, slot: Array) -> "SlotTable":
        """The same table, by a write of nothing that waits for these slots to be found.

        Later writes then wait for that read too. Otherwise XLA would copy the entries for it.
        """
        return self._erase(self.capacity + slot[:2])

    def sweep(self, specs: Specs, leaving: Array) -> "SlotTable":
        """Frees the slots marked in bool[capacity], at O(capacity)."""
        packed = jnp.where(leaving[:, None], 0, self._tiling.untile(self.entries))
        trees = {name: spec.tree.without(self.trees[name], leaving) for name, spec in specs.items()}
        return dataclasses.replace(self, entries=self._tiling.tile(packed), trees=trees)

    def rebuild(self, specs: Specs, entries: Entries) -> "SlotTable":
        """Replaces all entries, and builds the trees from them, at O(capacity)."""
        uses = None if entries.uses is None else Tiling.of(self.capacity).tile(entries.uses)
        table = dataclasses.replace(self, entries=self._tiling.tile(entries.pack()), uses=uses)
        trees = {name: spec.build(table) for name, spec in specs.items()}
        return dataclasses.replace(table, trees=trees)

    def update(
        self, specs: Specs, ids: Ids, priority: Array, mask: Array, good: Array
    ) -> "SlotTable":
        """Sets the `good` priorities of the items that are still stored, and counts the others."""
        packed, largest, counts, slot, entries = run_kernel(
            "set_priorities",
            functools.partial(_set_priorities, self.capacity),
            sizes=[self.capacity, *stats.places("ignored_updates")],
            updated=[self.entries, self.largest, self.counts],
            inputs=[ids, lax.stop_gradient(priority), mask, good],
            results=[ids.slot, Entries.specs(ids.slot.shape)],
        )
        table = dataclasses.replace(self, entries=packed, largest=largest, counts=counts)
        return table._write_leaves(
            specs, slot, entries._replace(uses=self._uses(slot)), unique=False
        )

    @property
    def _tiling(self) -> Tiling:
        return Tiling.of(self.capacity, (4,))

    def _erase(self, slot: Array) -> "SlotTable":
        zeros = jnp.zeros((len(slot), 4), jnp.int32)
        return dataclasses.replace(self, entries=self._put(slot, zeros))

    def _put(self, slot: Array, packed: Array) -> Array:
        for nodes in self.trees.values():  # Their last writes may have read the entries.
            slot = jnp.where(after(nodes.root), slot, self.capacity)
        return scatter_rows(self._tiling, self.entries, slot, packed, stop=self.capacity)

    def _uses(self, slot: Array | None) -> Array | None:
        if self.uses is None:
            return None
        tiling = Tiling.of(self.capacity)
        return tiling.untile(self.uses) if slot is None else pin(tiling.take(self.uses, slot))

    def _write_leaves(
        self, specs: Specs, slot: Array, entries: Entries, *, unique: bool
    ) -> "SlotTable":
        trees = {
            name: spec.tree.write(self.trees[name], slot, spec.leaves(entries, slot), unique=unique)
            for name, spec in specs.items()
        }
        return dataclasses.replace(self, trees=trees)


# What the kernels of `native/table.cc` do, in JAX.


def _read_entries(capacity: int, packed: Array, slot: Array) -> list[Entries]:
    # Fetched in a loop that does nothing else, where a CPU overlaps the cache misses.
    rows = settle(Tiling.of(capacity, (4,)).peek(packed, slot))
    real = (slot >= 0) & (slot < capacity)
    return [Entries.unpack(jnp.where(real[..., None], rows, 0), None)]


def _set_priorities(
    capacity: int,
    packed: Array,
    largest: Array,
    counts: Count,
    ids: Ids,
    priority: Array,
    mask: Array,
    good: Array,
) -> tuple[Array, Array, Count, Array, Entries]:
    tiling = Tiling.of(capacity, (4,))
    [old] = _read_entries(capacity, packed, ids.slot)
    meant = mask & old.has(ids)
    # Both ways of being no slot are in one array, so that the tests above run once.
    slot = pin(jnp.where(meant & good, ids.slot, capacity + meant.astype(jnp.int32)))
    packed = put_largest(packed, tiling.element(slot, _PRIORITY), sortable(priority))
    largest = _raised(largest, priority, slot < capacity)
    counts = stats.tally(counts, ignored_updates=count(slot > capacity))
    # Read back, so that rows with the same id agree on their leaf.
    return packed, largest, counts, slot, Entries.unpack(tiling.take(packed, slot), None)


def _raised(largest: Array, priority: Array, where: Array) -> Array:
    # As integers: XLA hands a maximum of floats to a library, and so cuts a CPU loop in pieces.
    return jnp.maximum(largest, _unsort(jnp.max(sortable(priority), where=where, initial=0)))
