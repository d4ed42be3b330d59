"""The engine of `Buffer`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.cpu import in_blocks, pin
from jaxreplay._backend.indexing import put
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt, receipt_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import operation
from jaxreplay._buffers.insert import append, insert
from jaxreplay._buffers.rows import Rows, cast, first_rows
from jaxreplay._buffers.state import BufferState, Index
from jaxreplay._common.pytrees import STATIC, PyTree, is_traced, pytree_dataclass
from jaxreplay._index.hash_table import HashTable, heads_of
from jaxreplay._index.ring import Ring
from jaxreplay._index.tree import Draw
from jaxreplay._parts.duplicates import newcomers
from jaxreplay._parts.overflow import DropOldest, Overflow, Reject, placer
from jaxreplay._parts.part import Part, key_for, saved_form, traits
from jaxreplay._parts.samplers import Pool, Sampler
from jaxreplay._storage.storage import Maker, Storage


class Arrivals(NamedTuple):
    """Rows that passed every test that does not depend on the rows before them."""

    wanted: Array  # bool[n]
    priority: Array  # float32[n]
    version: Array  # int32[n]
    keys: PyTree | None  # each field [n, ...]
    heads: Array | None  # int32[n], in the hash table


@pytree_dataclass
@dataclass(frozen=True, repr=False)
class BufferCore(Core):
    overflow: Overflow
    unique: bool | Callable[[PyTree], PyTree] = field(metadata=STATIC)
    max_staleness: int | Array | None
    max_uses: int | Array | None

    kind = "Buffer"
    state_type = BufferState
    fixed = "capacity or parts"
    marks_of_rewrite: ClassVar[dict[str, int]] = {"rewrites": 1}  # For a journal.

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.sampler, self.overflow

    @property
    def by_age(self) -> bool:
        wishes = {traits(part).by_age for part in self.parts}
        return True in wishes and False not in wishes

    @property
    def keeps_uses(self) -> bool:
        return self.wears_out or super().keeps_uses

    @property
    def wears_out(self) -> bool:
        return self.max_uses is not None

    @property
    def adds_at_random(self) -> bool:
        return traits(self.overflow).random

    @property
    def limits(self) -> tuple[Any, ...]:
        return self.max_staleness, self.max_uses

    @property
    def rejects(self) -> bool:
        return isinstance(self.overflow, Reject)

    @property
    def compares_rows(self) -> bool:
        """Whether an add compares pairs of rows, and so goes through them in blocks."""
        return bool(self.unique) or traits(self.overflow).scored

    @property
    def can_stage_adds(self) -> bool:
        return not self.compares_rows

    def add_key(self, key: Array | None) -> Array | None:
        return key_for(self.overflow, key)

    def settings(self) -> dict[str, Any]:
        return (
            super().settings()
            | saved_form("overflow", self.overflow)
            | {
                "unique": "function" if callable(self.unique) else self.unique,
                "max_staleness": np.asarray(self.max_staleness).tolist(),
            }
            | ({} if self.max_uses is None else {"max_uses": np.asarray(self.max_uses).tolist()})
        )

    def misfit(self, state: BufferState) -> bool:
        kept = state.index.ring.by_age, state.index.hashes is not None, state.keys is not None
        return kept != (self.by_age, bool(self.unique), callable(self.unique))

    def check_draw(self, index: Index, by: Sampler | None) -> None:
        super().check_draw(index, by)
        if self.max_staleness is None or is_traced((self, index)):
            return
        with jax.ensure_compile_time_eval():
            stale = int(self._count_stale(index))
        if stale:
            raise ValueError(
                f"state was filled under a looser limit than max_staleness={self.max_staleness}, "
                f"and holds {stale} stale items. set_version(state, version) evicts them."
            )

    def check_rewrite(self) -> None:
        if self.unique:
            raise ValueError(
                "update_items could make duplicates, so a buffer with unique has none. "
                "Evict the item, and add its new form."
            )

    def lawful(self, index: Index, draw: Draw) -> Draw:
        if self.max_staleness is None:
            return draw
        stale = self.is_stale(index.table.read(draw.indices).version, index.version)
        return Draw.where(draw.valid & ~stale, draw.indices, draw.probability, self.capacity)

    def order(self, index: Index) -> Ring:
        return index.ring

    def plan(self, index: Index, draw: Draw, key: Array | None) -> Array:
        return draw.indices

    def read(self, state: BufferState, plan: Array) -> PyTree:
        return state.store.read(plan)

    def rows(
        self, state: BufferState, items: PyTree, **per_row: Any
    ) -> tuple[Rows, tuple[int, ...]]:
        items, lead = checks.item_rows(items, state.like)
        return self.per_row(items, lead, **per_row), lead

    def queries(
        self, state: BufferState, items: PyTree, keys: PyTree
    ) -> tuple[Any, tuple[int, ...]]:
        """Checks the arguments of `find`, and gives their leading shape."""
        if not self.unique:
            raise ValueError("find needs a buffer made with unique=True or unique=function.")
        if (items is None) == (keys is None):
            raise ValueError("find takes either items or keys=, and not both.")
        if keys is None:
            items, lead = checks.item_rows(items, state.like)
        else:
            keys, lead = checks.item_rows(keys, stored_keys(state).like, "keys")
        return (items, keys), lead

    # Operations.

    def init(self, spec: PyTree, empty: Maker) -> BufferState:
        n, keys = self.capacity, None
        if callable(self.unique):
            like = checks.item_spec(jax.eval_shape(self.unique, spec), "unique(example)")
            keys = empty(like, n)
        table, ring = self.empty_table(), Ring.empty(n, by_age=self.by_age)
        hashes = HashTable.empty(n) if self.unique else None
        index = Index(table, ring, jnp.zeros((), jnp.int32), hashes)
        return BufferState(empty(spec, n), keys, index)

    @operation()
    def offer(self, state: BufferState, rows: Rows, key: Any) -> tuple[BufferState, Receipt]:
        def admit(state: BufferState, block: Any, real: Any) -> tuple[BufferState, Receipt]:
            items, new = block
            found = lookup(state, new.keys, new.heads) if self.unique else None
            index, slot, receipt = self._admit(state.index, new, real, found, key)
            keys = state.keys and state.keys.write(slot, new.keys)
            return BufferState(state.store.write(slot, items), keys, index), receipt

        rows, fits, n = cast(rows, state.like)
        keys = self._keys(state, rows.items)
        index, new = self._screen(state.index, rows._replace(items=None), fits, keys)
        state = dataclasses.replace(state, index=index)
        if self.compares_rows:
            scan = None if state.store.traceable else state.store.scan
            state, receipt = in_blocks(admit, state, (rows.items, new), scan)
        else:
            state, receipt = admit(state, (rows.items, new), True)
        if rows.priority is not None:
            index = state.index.having(table=state.index.table.saw(new.priority, receipt.accepted))
            state = dataclasses.replace(state, index=index)
        return state, first_rows(receipt, n)

    @operation("n")
    def pop(
        self, state: BufferState, key: Any, by: Sampler | None, least: Any, *, n: int
    ) -> tuple[BufferState, Batch]:
        return self.withdraw(state, BufferCore._remove, key, by, least, n=n)

    @operation()
    def find(self, state: BufferState, items: PyTree, keys: PyTree) -> Batch:
        if keys is None:
            items, fits = checks.cast_rows(items, state.like)
            keys = self._keys(state, items)
        else:
            keys, fits = checks.cast_rows(keys, stored_keys(state).like)
        slot = jnp.where(fits, lookup(state, keys), self.capacity)
        return self.fetch(state, self.planned_at(state.index, slot))

    def _keys(self, state: BufferState, items: PyTree) -> PyTree | None:
        if callable(self.unique):
            return checks.cast_rows(jax.vmap(self.unique)(items), stored_keys(state).like)[0]
        return items if self.unique else None

    # Steps on the index.

    @compiled(donate="index")
    def _screen(
        self, index: Index, rows: Rows, fits: Array, keys: PyTree
    ) -> tuple[Index, Arrivals]:
        rows, good = self.vet(index, rows, fits)
        stale = self.is_stale(rows.version, index.version)
        table = index.table.tally(
            refused_invalid=count(rows.mask & ~good), refused_stale=count(rows.mask & good & stale)
        )
        heads = heads_of(keys, capacity=self.capacity) if self.unique else None
        new = Arrivals(rows.mask & good & ~stale, rows.priority, rows.version, keys, heads)
        return index.having(table=table), new

    @compiled(donate="index")
    def _admit(
        self, index: Index, rows: Arrivals, real: Array, found: Array | None, key: Any
    ) -> tuple[Index, Array, Receipt]:
        """Also the slot to which each row is to be written."""
        table = index.table
        ring = index.ring
        offered = rows.wanted & real
        if isinstance(self.overflow, DropOldest | Reject) and found is None:
            table, ring, new = append(
                table,
                self.specs,
                ring,
                offered,
                rows.priority,
                rows.version,
                overwrites=not self.rejects,
            )
        else:
            place = placer(self.overflow, table, ring, rows.priority, key)
            wanted = offered
            if found is not None:
                wanted = newcomers(rows.keys, found, self.capacity, offered, place)
            placement = place(wanted)
            free = self.capacity - ring.size
            table, new = insert(
                table, self.specs, free, wanted, placement, rows.priority, rows.version
            )
            table = table.tally(refused_duplicate=count(offered & ~wanted))
            ring = placement.ring
        if index.hashes is not None and rows.heads is not None:
            index = index.having(hashes=index.hashes.move(new.target, rows.heads))
        return index.having(table=table, ring=ring), new.target, receipt_of(new.accepted, new.ids)

    @compiled("n")
    def _remove(
        self, index: Index, key: Any, by: Sampler | None, least: Any, *, n: int
    ) -> tuple[Index, Batch]:
        pool = self.pool(index, by)
        drawn, table, cleared = pool.draw_distinct(key, n)
        batch, leaving = self.all_or_none(index, drawn, least, key)
        table = table.free(self.specs, drawn.indices, leaving, cleared).tally(popped=count(leaving))
        ring = pool.remove(index.ring, jnp.where(leaving, drawn.indices, self.capacity))
        return index.having(table=table, ring=ring), batch

    def retire(
        self, index: Index, pool: Pool, slot: Array, uses: Array, cleared: dict[str, Array]
    ) -> Index:
        if self.max_uses is None:
            return super().retire(index, pool, slot, uses, cleared)
        leaving = self.is_spent(uses)
        table = index.table.free(self.specs, slot, leaving, cleared).tally(popped=count(leaving))
        return index.having(table=table, ring=pool.remove_some(index.ring, slot, leaving))

    def finish_pop(self, index: Index, ids: Ids, by: Sampler | None) -> Index:
        """Removes the items that `preview` gave, as `pop` would have."""
        slot = pin(index.table.locate(ids))
        leaving = slot < self.capacity
        table = index.table.free(self.specs, slot, leaving, {}).tally(popped=count(leaving))
        return index.having(table=table, ring=self.pool(index, by).remove(index.ring, slot))

    @compiled()
    def _count_stale(self, index: Index) -> Array:
        def one(index: Index) -> Array:
            entries = index.table.read()
            return count(entries.stored & self.is_stale(entries.version, index.version))

        return jax.vmap(one)(index).sum() if index.version.ndim else one(index)

    def evict(self, index: Index, which: Ids | Array, mask: Any) -> Index:
        """Evicts by ids, or by a flag for each slot."""
        if isinstance(which, Ids):
            slot = jnp.where(mask, index.table.locate(which), self.capacity)
            leaving = put(jnp.zeros(self.capacity, bool), slot, True)
        else:
            leaving = which & mask
        ring = index.ring.sweep(leaving)
        table = index.table.sweep(self.specs, leaving).tally(evicted=index.ring.size - ring.size)
        return index.having(table=table, ring=ring)

    def set_version(self, index: Index, version: Array) -> Index:
        index = super().set_version(index, version)
        if self.max_staleness is None:
            return index
        return self.evict(index, self.is_stale(index.table.read().version, index.version), True)

    def enforce(self, index: Index, _: None = None) -> Index:
        """Evicts what a state holds only because its limits were looser."""
        entries = index.table.read()
        stale = self.is_stale(entries.version, index.version)
        return self.evict(index, stale | self.is_spent(entries.uses), True)

    def is_spent(self, uses: Any) -> Any:
        return self.max_uses is not None and uses >= jnp.maximum(self.max_uses, 1)

    def is_stale(self, version: Array, current: Array) -> Array:
        if self.max_staleness is None:
            return jnp.zeros(version.shape, bool)
        # The lag is exact as a uint32, where `current - max_staleness` could overflow.
        lag = (current - version).astype(jnp.uint32)
        return (version < current) & (lag > jnp.asarray(self.max_staleness).astype(jnp.uint32))


def stored_keys(state: BufferState) -> Storage:
    return state.keys or state.store


def lookup(state: BufferState, keys: PyTree, heads: Array | None = None) -> Array:
    """The slot that holds each key, or no slot."""
    hashes = state.index.hashes
    assert hashes is not None
    heads = heads_of(keys, capacity=hashes.capacity) if heads is None else heads
    return hashes.find(state.index.table, stored_keys(state), keys, heads)
