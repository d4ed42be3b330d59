"""The compiled verbs of `Buffer`, on arguments that it has already checked."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _checks
from jaxreplay._backend.cpu import in_blocks
from jaxreplay._backend.indexing import put
from jaxreplay._batch import Batch, Ids, Receipt, receipt_of
from jaxreplay._jax import PyTree, compiled, count, ranks
from jaxreplay._overflow import DropOldest, Overflow, Reject
from jaxreplay._replay import Replay, Rows
from jaxreplay._ring import Ring
from jaxreplay._samplers import Newest, Oldest, Sampler
from jaxreplay._slots import Entries, SlotTable
from jaxreplay._state import BufferState
from jaxreplay._store import Store
from jaxreplay._tree import Draw
from jaxreplay._unique import Chains, newcomers


class Arrivals(NamedTuple):
    """Rows that passed every test that does not depend on the rows before them."""

    items: PyTree  # each field [n, ...]
    wanted: Array  # bool[n]
    priority: Array  # float32[n]
    version: Array  # int32[n]
    keys: PyTree | None
    heads: Array | None


@dataclass(frozen=True, repr=False)
class Core(Replay[BufferState]):
    _: KW_ONLY
    overflow: Overflow = DropOldest()  # noqa: RUF009 (parts are frozen)
    unique: bool | Callable[[PyTree], PyTree] = False
    max_staleness: int | Array | None = None

    @property
    def _table(self) -> SlotTable:
        return SlotTable(self.capacity, (self.sampler, self.overflow))

    @property
    def _by_age(self) -> bool:
        queue = isinstance(self.overflow, Reject) and isinstance(self.sampler, Oldest | Newest)
        return queue or isinstance(self.overflow, DropOldest)

    def _init(self, spec: PyTree) -> BufferState:
        keys = None
        if callable(self.unique):
            keys = _checks.item_spec(jax.eval_shape(self.unique, spec), "unique(example)")
        return BufferState(
            store=Store.empty(spec, self.capacity),
            books=self._table.init(),
            ring=Ring.empty(self.capacity, by_age=self._by_age),
            version=jnp.zeros((), jnp.int32),
            keys=None if keys is None else Store.empty(keys, self.capacity),
            chains=Chains.empty(self.capacity) if self.unique else None,
        )

    @compiled()
    def _offer(self, state: BufferState, rows: Rows, key: Any) -> tuple[BufferState, Receipt]:
        given = rows.priority is not None
        rows, good, n = self._vet(state, rows)
        items, _, priority, version = rows
        stale = self._is_stale(version, state.version)
        books = state.books.tally(
            refused_invalid=count(rows.mask & ~good), refused_stale=count(rows.mask & good & stale)
        )
        state = dataclasses.replace(state, books=books)

        keys = self._keys(state, items)
        heads = None if state.chains is None else state.chains.heads(keys)
        arrivals = Arrivals(items, rows.mask & good & ~stale, priority, version, keys, heads)

        def admit(state: BufferState, block: tuple[Arrivals, Array]) -> tuple[BufferState, Receipt]:
            rows, real = block
            return self._admit(state, rows._replace(wanted=rows.wanted & real), key)

        if self.unique or self.overflow._scored:
            state, receipt = in_blocks(admit, state, arrivals)
        else:
            state, receipt = self._admit(state, arrivals, key)
        if given:
            state = dataclasses.replace(state, books=state.books.saw(priority, receipt.accepted))
        return state, jax.tree.map(lambda field: field[:n], receipt)

    def _admit(self, state: BufferState, rows: Arrivals, key: Any) -> tuple[BufferState, Receipt]:
        books, chains, wanted = state.books, state.chains, rows.wanted
        place = self.overflow._placer(books, state.ring, rows.priority, key)
        if rows.heads is not None:
            found = self._lookup(state, rows.keys, rows.heads)
            wanted = newcomers(self._stored_keys(state), rows.keys, found, wanted, place)
        ring, slot, accepted, stays = place(wanted)
        serial = books.added + (ranks(accepted) + 1)
        target = jnp.where(stays, slot, self.capacity)
        entries = Entries(serial, rows.priority, rows.version, hidden=jnp.zeros_like(accepted))
        books = self._table.write(books, target, entries)
        books = books.tally(
            added=count(accepted),
            displaced=jnp.maximum(count(accepted) - (self.capacity - state.size), 0),
            refused_full=count(wanted & ~accepted),
            refused_duplicate=count(rows.wanted & ~wanted),
        )
        if chains is not None and rows.heads is not None:
            chains = chains.move(target, rows.heads)
        keys = None if state.keys is None else state.keys.write(target, rows.keys)
        store = state.store.write(target, rows.items)
        state = BufferState(store, books, ring, state.version, keys, chains)
        return state, receipt_of(accepted, Ids(slot, serial))

    @compiled("n")
    def _pop(
        self, state: BufferState, key: Any, by: Sampler | None, least: Any, *, n: int
    ) -> tuple[BufferState, Batch]:
        """Removes up to `n` items, or none if that would be fewer than `least`."""
        sampler, pool = self._pool(state, by)
        drawn, nodes = sampler._draw_distinct(pool, key, n)
        leaving = drawn.valid & (count(drawn.valid) >= least)
        draw = Draw.where(leaving, drawn.indices, drawn.probability, self.capacity)
        books = state.books if nodes is None else state.books.with_tree(sampler, nodes)
        batch = self._batch(state, draw)
        # The same flags, but made from what was read. XLA then knows that the reads come before
        # the writes below, and does not copy the entries or the ring to be safe.
        leaving = batch.ids.serial != 0
        books = self._table.free(books, drawn.indices, leaving).tally(popped=count(leaving))
        ring = sampler._remove(state.ring, jnp.where(leaving, draw.indices, self.capacity))
        return dataclasses.replace(state, books=books, ring=ring), batch

    @compiled()
    def _evict(self, state: BufferState, which: Ids | Array, mask: Any) -> BufferState:
        """Evicts by ids, or by a flag for each row of the store."""
        if isinstance(which, Ids):
            slot = jnp.where(mask, state.books.locate(which), self.capacity)
            leaving = put(jnp.zeros(self.capacity, bool), slot, True)
        else:
            leaving = which[: self.capacity] & mask
        ring = state.ring.sweep(leaving)
        books = self._table.sweep(state.books, leaving).tally(evicted=state.ring.size - ring.size)
        return dataclasses.replace(state, books=books, ring=ring)

    @compiled()
    def _set_version(self, state: BufferState, version: Any) -> BufferState:
        state = super()._set_version(state, version)
        if self.max_staleness is None:
            return state
        return self._evict(state, self._is_stale(state.books.read().version, state.version), True)

    @compiled()
    def _find(self, state: BufferState, items: PyTree, keys: PyTree) -> Batch:
        assert state.chains is not None
        if keys is None:
            items, fits = _checks.cast_rows(items, state.like)
            keys = self._keys(state, items)
        else:
            keys, fits = _checks.cast_rows(keys, self._stored_keys(state).like)
        slot = self._lookup(state, keys, state.chains.heads(keys))
        return self._batch_at(state, jnp.where(fits, slot, self.capacity))

    def _order(self, state: BufferState) -> Ring:
        return state.ring

    def _read(self, state: BufferState, draw: Draw, key: Array | None) -> PyTree:
        return state.store.read(draw.indices)

    def _is_stale(self, version: Array, current: Array) -> Array:
        if self.max_staleness is None:
            return jnp.zeros(version.shape, bool)
        # The lag is exact as a uint32, where `current - max_staleness` could overflow.
        lag = (current - version).astype(jnp.uint32)
        return (version < current) & (lag > jnp.asarray(self.max_staleness).astype(jnp.uint32))

    def _keys(self, state: BufferState, items: PyTree) -> PyTree | None:
        if callable(self.unique):
            return _checks.cast_rows(jax.vmap(self.unique)(items), self._stored_keys(state).like)[0]
        return items if self.unique else None

    def _stored_keys(self, state: BufferState) -> Store:
        return state.store if state.keys is None else state.keys

    def _lookup(self, state: BufferState, keys: PyTree, heads: Array) -> Array:
        assert state.chains is not None
        return state.chains.find(state.books, self._stored_keys(state), keys, heads)
