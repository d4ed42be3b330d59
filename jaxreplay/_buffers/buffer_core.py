"""The core of `Buffer`, whose items are independent of each other.

`offer` is the way of an add:

1. `cast_rows` brings the items into the stored dtypes.
2. `_filter_rows` refuses the invalid and the stale rows.
3. `_insert` refuses duplicates, has the overflow rule choose slots, and enters those in the index.
4. The storage writes the items to those slots.

With `unique` or `DropLowest`, 3 and 4 run for one block of rows after the other. A block is one row
on a CPU, and up to 512 on an accelerator or with the items on the host.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.cpu import scan_in_blocks
from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base.batch import Batch, Receipt, make_receipt
from jaxreplay._base.checks import Shape
from jaxreplay._base.items import cast_items, checked_items, count_items, item_spec_of
from jaxreplay._buffers.core import Core, Settings
from jaxreplay._buffers.insert import Inserted, NewEntries, insert_at_tail, insert_placed
from jaxreplay._buffers.moving import move_items
from jaxreplay._buffers.operation import operation
from jaxreplay._buffers.rows import Rows, cast_rows, check_per_row, drop_padding, validate_rows
from jaxreplay._buffers.snapshot import state_of
from jaxreplay._buffers.state import BufferState, Index, Snapshot
from jaxreplay._common.pytrees import PyTree, pytree_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._index.entries import Entries
from jaxreplay._index.hash_table import HashTable, heads_of
from jaxreplay._index.ring import Ring
from jaxreplay._parts.duplicates import non_duplicates
from jaxreplay._parts.overflow import DropOldest, Reject
from jaxreplay._storage.storage import Storage, StorageFactory


class Candidates(NamedTuple):
    """The rows of an add, after every test that does not depend on the rows before them."""

    entries: NewEntries
    unique_keys: PyTree | None  # [n, ...]; under `unique`, what tells duplicates apart.
    heads: Array | None  # int32[n]; under `unique`, each key's list in the hash table.


@pytree_dataclass
@dataclass(frozen=True, repr=False)
class BufferCore(Core[BufferState]):
    kind = "Buffer"
    state_type = BufferState
    state_depends_on = "capacity or parts"

    # Adding.

    def check_rows(self, state: BufferState, rows: Rows) -> tuple[Rows, Shape]:
        items, batch_shape = checked_items(rows.items, state.item_spec)
        rows = rows._replace(items=items)
        return check_per_row(rows, batch_shape, self.sampler, self.rules.overflow), batch_shape

    @operation()
    def offer(
        self, state: BufferState, rows: Rows, key: Array | None
    ) -> tuple[BufferState, Receipt]:
        num_rows = count_items(rows.items, state.item_spec)
        rows, fits = cast_rows(rows, state.item_spec)
        unique_keys = self._keys_of(state, rows.items)
        index, candidates = self._filter_rows(state.index, rows.without_items(), fits, unique_keys)
        state = state.replace(index=index)

        def store_block(
            state: BufferState, block: tuple[PyTree, Candidates], is_real: Array | bool
        ) -> tuple[BufferState, Receipt]:
            items, candidates = block
            return self._store(state, items, candidates, is_real, key)

        if self._compares_rows:
            scan = None if state.store.traceable else state.store.scan  # None is `lax.scan`.
            state, receipt = scan_in_blocks(store_block, state, (rows.items, candidates), scan)
        else:
            state, receipt = store_block(state, (rows.items, candidates), is_real=True)

        if rows.priority is not None:
            priority = candidates.entries.priority
            table = state.index.table.update_max_priority(priority, receipt.accepted)
            state = state.replace(index=state.index.replace(table=table))
        return state, drop_padding(receipt, num_rows)

    @compiled(donate="index")
    def _filter_rows(
        self, index: Index[Ring], rows: Rows, fits: Array, unique_keys: PyTree | None
    ) -> tuple[Index[Ring], Candidates]:
        """Counts the invalid and the stale rows. Returns all rows, with those not `wanted`."""
        validated = validate_rows(self.sampler, index, rows, fits)
        is_stale = self.rules.is_stale(validated.version, index.version)
        table = index.table.increment(
            refused_invalid=validated.num_invalid,
            refused_stale=count(validated.usable & is_stale),
        )
        heads = None if unique_keys is None else heads_of(unique_keys, capacity=self.capacity)
        entries = NewEntries(validated.usable & ~is_stale, validated.priority, validated.version)
        return index.replace(table=table), Candidates(entries, unique_keys, heads)

    def _store(
        self,
        state: BufferState,
        items: PyTree,
        candidates: Candidates,
        is_real: Array | bool,
        key: Array | None,
    ) -> tuple[BufferState, Receipt]:
        """Inserts candidates in the index, and writes their items. Padding is not `is_real`."""
        found = None
        if self.rules.unique:
            found = find_slots(state, candidates.unique_keys, candidates.heads)
        index, slot, receipt = self._insert(state.index, candidates, is_real, found, key)
        keys = None if state.keys is None else state.keys.write(slot, candidates.unique_keys)
        return BufferState(state.store.write(slot, items), keys, index), receipt

    @compiled(donate="index")
    def _insert(
        self,
        index: Index[Ring],
        candidates: Candidates,
        is_real: Array | bool,
        found: Array | None,
        key: Array | None,
    ) -> tuple[Index[Ring], Array, Receipt]:
        """Returns the index with the rows in it, the slot to write each to, and their receipt.

        Args:
            found: Under `unique`, the slot that already holds each row's key, or `no_slot`.
        """
        rows = candidates.entries._replace(wanted=candidates.entries.wanted & is_real)
        if isinstance(self.rules.overflow, DropOldest | Reject) and not self.rules.unique:
            overwrites = not self.rules.rejects
            table, ring, inserted = insert_at_tail(
                index.table, self.tree_specs, index.ring, rows, overwrites=overwrites
            )
            index = index.replace(table=table, ring=ring)
        else:
            index, inserted = self._place_and_insert(
                index, rows, candidates.unique_keys, found, key
            )
        if index.hashes is not None and candidates.heads is not None:
            index = index.replace(hashes=index.hashes.move(inserted.target, candidates.heads))
        return index, inserted.target, make_receipt(inserted.accepted, inserted.ids)

    def _place_and_insert(
        self,
        index: Index[Ring],
        rows: NewEntries,
        unique_keys: PyTree | None,
        found: Array | None,
        key: Array | None,
    ) -> tuple[Index[Ring], Inserted]:
        """Inserts rows under any overflow rule, and refuses the duplicates among them."""
        place = self.rules.overflow._placer(index.table, index.ring, rows.priority, key)
        is_new = rows.wanted
        if found is not None:
            is_new = non_duplicates(unique_keys, found, self.no_slot, rows.wanted, place)
        placement = place(is_new)
        num_free = self.capacity - index.ring.size
        new_rows = rows._replace(wanted=is_new)
        table, inserted = insert_placed(index.table, self.tree_specs, new_rows, placement, num_free)
        table = table.increment(refused_duplicate=count(rows.wanted & ~is_new))
        return index.replace(table=table, ring=placement.ring), inserted

    @property
    def _compares_rows(self) -> bool:
        """Whether an add compares all pairs of its rows, and so goes through them in blocks."""
        return bool(self.rules.unique) or self.rules.overflow._traits.scored

    @property
    def can_stage_adds(self) -> bool:
        return not self._compares_rows

    # Reading.

    def order(self, index: Index[Ring]) -> Ring:
        return index.ring

    def slots_to_fetch(self, index: Index[Ring], draw: Draw, key: Array | None) -> Array:
        return draw.indices

    def read(self, state: BufferState, slots: Array) -> PyTree:
        return state.store.read(slots, self.fields)

    def check_queries(
        self, state: BufferState, items: PyTree, keys: PyTree
    ) -> tuple[tuple[PyTree, PyTree], Shape]:
        """Returns the checked arguments of `find`, and their batch shape."""
        if not self.rules.unique:
            raise ValueError("find needs a buffer made with unique=True or unique=function.")
        if (items is None) == (keys is None):
            raise ValueError("find takes either items or keys=, and not both.")
        if keys is None:
            items, batch_shape = checked_items(items, state.item_spec)
        else:
            keys, batch_shape = checked_items(keys, stored_keys(state).item_spec, "keys")
        return (items, keys), batch_shape

    @operation()
    def find(self, state: BufferState, items: PyTree, keys: PyTree) -> Batch:
        if keys is None:
            items, fits = cast_items(items, state.item_spec)
            keys = self._keys_of(state, items)
        else:
            keys, fits = cast_items(keys, stored_keys(state).item_spec)
        slot = jnp.where(fits, find_slots(state, keys), self.no_slot)
        return self.fetch(state, self.plan_batch_at(state.index, slot))

    def _keys_of(self, state: BufferState, items: PyTree) -> PyTree | None:
        """Returns what tells a batch's duplicates apart, or None if the buffer keeps those."""
        unique = self.rules.unique
        if not callable(unique):
            return items if unique else None
        keys, _ = cast_items(jax.vmap(unique)(items), stored_keys(state).item_spec)
        return keys

    # The state.

    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> BufferState:
        unique = self.rules.unique
        keys = None
        if callable(unique):
            key_spec = item_spec_of(jax.eval_shape(unique, item_spec), "unique(example)")
            keys = make_storage(key_spec, self.capacity)
        table = self.empty_table()
        ring = Ring.empty(self.capacity, by_age=self._is_ring_by_age)
        hashes = HashTable.empty(self.capacity) if unique else None
        index = Index(table, ring, version=jnp.zeros((), jnp.int32), hashes=hashes)
        return BufferState(make_storage(item_spec, self.capacity), keys, index)

    def state_mismatch(self, state: BufferState) -> bool:
        return (
            state.index.ring.by_age != self._is_ring_by_age
            or (state.index.hashes is not None) != bool(self.rules.unique)
            or (state.keys is not None) != callable(self.rules.unique)
        )

    @property
    def _is_ring_by_age(self) -> bool:
        """Whether one part wants the ring in order of age, and the other does not break that."""
        wishes = {part._traits.by_age for part in self.parts}
        return True in wishes and False not in wishes

    # Describing, saving and resizing.

    def arguments(self) -> dict[str, object]:
        return {"capacity": self.capacity, "sampler": self.sampler} | vars(self.rules)

    def settings(self) -> Settings:
        rules = self.rules
        settings = super().settings() | rules.overflow._saved_form("overflow")
        settings["unique"] = "function" if callable(rules.unique) else rules.unique
        settings["max_staleness"] = np.asarray(rules.max_staleness).tolist()
        if rules.max_uses is not None:
            settings["max_uses"] = np.asarray(rules.max_uses).tolist()
        return settings

    def ring_snapshot(self, index: Index[Ring]) -> Snapshot:
        return {"order": index.ring.slot_at(iota(self.capacity))}

    def restore_ring(self, snapshot: Snapshot, entries: Entries) -> tuple[Ring, Entries]:
        ring = Ring.of(snapshot["order"], count(entries.stored), by_age=self._is_ring_by_age)
        return ring, entries

    @compiled()
    def resized(
        self, state: BufferState, new: "BufferCore", key: Array | None
    ) -> tuple[BufferState, Array]:
        oldest_first = self.contents(state)
        moved = move_items(self, state, new, oldest_first.data, oldest_first.ids.slot, key)
        return state_of(new, moved.snapshot, moved.stores), moved.num_invalid


def stored_keys(state: BufferState) -> Storage:
    """Returns the storage of the keys. With `unique=True`, the items are their own keys."""
    return state.store if state.keys is None else state.keys


def find_slots(state: BufferState, keys: PyTree, heads: Array | None = None) -> Array:
    """Returns the slot that holds each key, or `no_slot`. `heads` saves hashing them again."""
    hashes = state.index.hashes
    assert hashes is not None
    if heads is None:
        heads = heads_of(keys, capacity=hashes.capacity)
    return hashes.find(state.index.table, stored_keys(state), keys, heads)
