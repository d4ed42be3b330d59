"""The table of slots: the only code that keeps ids, liveness, priorities, counts and trees.

It does not know what the items are, nor which slot is filled next. Slot number `capacity` stands
for no slot: a write to it is dropped, and a read of it gives zeros.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import _stats
from jaxreplay._backend.cpu import settle
from jaxreplay._backend.indexing import iota, put_largest
from jaxreplay._backend.tiling import Tiling
from jaxreplay._batch import Batch, Ids
from jaxreplay._jax import PyTree, count
from jaxreplay._stats import Count
from jaxreplay._tree import Draw, Nodes, Tree

_PRIORITY = 2  # The column of a packed entry.


class Entries(NamedTuple):
    """What the table knows of some slots. A free slot's entry is all zeros."""

    serial: Count  # [n]; counts from 1, in order of arrival
    priority: Array  # float32[n]
    version: Array  # int32[n]
    hidden: Array  # bool[n]; stored, but not to be drawn now

    @property
    def stored(self) -> Array:
        return (self.serial.high | self.serial.low) != 0

    @property
    def live(self) -> Array:
        return self.stored & ~self.hidden

    def pack(self) -> Array:
        """int32[n, 4]. Side by side, a slot's values cost one cache miss instead of four."""
        high = self.serial.high | (self.hidden.astype(jnp.uint32) << 31)
        columns = (high, self.serial.low, sortable(self.priority), self.version)
        return jnp.stack([column.astype(jnp.int32) for column in columns], axis=-1)

    @classmethod
    def unpack(cls, packed: Array) -> "Entries":
        high, low, code, version = (packed[..., column] for column in range(4))
        serial = Count((high & 0x7FFFFFFF).astype(jnp.uint32), low.astype(jnp.uint32))
        return cls(serial, _unsort(code), version, hidden=high < 0)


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


class Index(Protocol):
    """A part that needs a tree over the slots. The table keeps that tree up to date."""

    def _tree(self, capacity: int) -> Tree: ...

    def _leaves(self, entries: Entries, slot: Array, capacity: int) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Books:
    """The state of a table."""

    entries: Array  # int32[capacity, 4], packed and tiled
    trees: dict[str, Nodes]  # derived from the entries
    largest: Array  # float32[]; the default priority
    counts: Count  # one for each field of Stats
    capacity: int = dataclasses.field(metadata={"static": True})

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.capacity, (4,))

    @property
    def added(self) -> Count:
        return _stats.as_stats(self.counts).added

    def tree(self, part: Any) -> Nodes | None:
        """The tree that is kept for a part, if any is."""
        return self.trees.get(type(part).__name__)

    def with_tree(self, part: Any, nodes: Nodes) -> "Books":
        return dataclasses.replace(self, trees=self.trees | {type(part).__name__: nodes})

    def read(self, slot: Array | None = None) -> Entries:
        """The entries of some slots, or of all."""
        if slot is None:
            return Entries.unpack(self.tiling.untile(self.entries))
        # Fetched in a loop that does nothing else, where a CPU overlaps the cache misses.
        packed = settle(self.tiling.peek(self.entries, slot))
        real = (slot >= 0) & (slot < self.capacity)
        return Entries.unpack(jnp.where(real[..., None], packed, 0))

    def locate(self, ids: Ids) -> Array:
        """The slot of each id's item, or no slot if it has left."""
        entries = self.read(ids.slot)
        return jnp.where(entries.stored & (entries.serial == ids.serial), ids.slot, self.capacity)

    def batch(self, draw: Draw, data: PyTree) -> Batch:
        entries = self.read(draw.indices)
        ids = Ids(draw.indices, entries.serial)
        return Batch(data, draw.valid, ids, draw.probability, entries.priority, entries.version)

    def tally(self, **amounts: ArrayLike) -> "Books":
        return dataclasses.replace(self, counts=_stats.tally(self.counts, **amounts))

    def saw(self, priority: Array, where: Array) -> "Books":
        """Raises the default priority to the largest of these."""
        # As integers: XLA hands a maximum of floats to a library, and so cuts a CPU loop in pieces.
        largest = _unsort(jnp.max(sortable(priority), where=where, initial=0))
        return dataclasses.replace(self, largest=jnp.maximum(self.largest, largest))


@dataclass(frozen=True)
class SlotTable:
    """Every change to the entries goes through here, so that the trees follow it."""

    capacity: int
    parts: tuple[Any, ...]

    @property
    def indexes(self) -> dict[str, Index]:
        return {type(part).__name__: part for part in self.parts if hasattr(part, "_leaves")}

    def keeps(self, books: Books) -> bool:
        """Whether these books have the trees that the parts need."""
        return books.trees.keys() == self.indexes.keys()

    def init(self) -> Books:
        return Books(
            entries=Tiling.of(self.capacity, (4,)).zeros(jnp.int32),
            trees={name: part._tree(self.capacity).empty() for name, part in self.indexes.items()},
            largest=jnp.ones((), jnp.float32),
            counts=_stats.zero_counts(),
            capacity=self.capacity,
        )

    def write(self, books: Books, slot: Array, entries: Entries) -> Books:
        """Replaces the entries of distinct slots."""
        packed = books.tiling.put(books.entries, slot, entries.pack(), unique=True)
        return self._index(books, packed, slot, entries, unique=True)

    def free(self, books: Books, slot: Array, leaving: Array) -> Books:
        """Frees distinct slots where `leaving`, and puts the others back into the trees."""
        kept = jnp.where(leaving[:, None], 0, books.tiling.take(books.entries, slot))
        return self.write(books, slot, Entries.unpack(kept))

    def sweep(self, books: Books, leaving: Array) -> Books:
        """Frees the slots marked in bool[capacity], at O(capacity)."""
        return self.rebuild(
            books, jnp.where(leaving[:, None], 0, books.tiling.untile(books.entries))
        )

    def rebuild(self, books: Books, packed: Array) -> Books:
        """Replaces all entries, at O(capacity)."""
        books = dataclasses.replace(books, entries=books.tiling.tile(packed))
        trees = {name: build_tree(part, books) for name, part in self.indexes.items()}
        return dataclasses.replace(books, trees=trees)

    def update(self, books: Books, ids: Ids, priority: Array, mask: Array, good: Array) -> Books:
        """Sets the `good` priorities of the items that are still stored, and counts the others."""
        slot = books.locate(ids)
        meant = mask & (slot < self.capacity)
        # Both ways of being no slot are in one array, so that the tests above run once.
        slot = settle(jnp.where(meant & good, slot, self.capacity + meant.astype(jnp.int32)))
        packed = put_largest(
            books.entries, books.tiling.element(slot, _PRIORITY), sortable(priority)
        )
        books = books.saw(priority, slot < self.capacity)
        books = books.tally(ignored_updates=count(slot > self.capacity))
        # Read back, so that rows with the same id agree on their leaf.
        return self._index(
            books, packed, slot, Entries.unpack(books.tiling.take(packed, slot)), unique=False
        )

    def _index(
        self, books: Books, packed: Array, slot: Array, entries: Entries, *, unique: bool
    ) -> Books:
        trees = {
            name: part._tree(self.capacity).write(
                books.trees[name], slot, part._leaves(entries, slot, self.capacity), unique=unique
            )
            for name, part in self.indexes.items()
        }
        return dataclasses.replace(books, entries=packed, trees=trees)


def build_tree(part: Index, books: Books) -> Nodes:
    """A part's tree from the entries alone, at O(capacity)."""
    leaves = part._leaves(books.read(), iota(books.capacity), books.capacity)
    return part._tree(books.capacity).build(leaves)
