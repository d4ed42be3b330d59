"""The engine of `Bucketed`, which maps a core over a stack of states."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.indexing import iota, take
from jaxreplay._backend.jit import compiled, vary
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt, shifted
from jaxreplay._base.stats import Count, Stats, as_stats, zero_counts
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.engine import Change, Engine, operation
from jaxreplay._buffers.rows import Rows, count_rows
from jaxreplay._buffers.state import BufferState, Index, describe
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass, register_dataclass
from jaxreplay._storage.stand_ins import Stack
from jaxreplay._storage.storage import Maker, is_storage


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BucketedState:
    """The state of a `Bucketed`. Its fields are private."""

    buckets: BufferState  # each leaf [num_buckets, ...]
    strays: Count  # rows that were refused for their bucket number

    def __repr__(self) -> str:
        return describe(self, self.buckets.like, self.buckets.index)


@pytree_dataclass
@dataclass(frozen=True)
class Buckets(Engine):
    core: BufferCore
    num_buckets: int = field(metadata=STATIC)
    # The one to read, or None for all. As a JAX value it may be out of range, and reads as empty.
    bucket: Any = None

    @property
    def member_axis(self) -> dict[str, int]:
        return {"num_buckets": self.num_buckets}

    def members(self, state: BucketedState) -> BufferState:
        return state.buckets

    def own_arrays(self, state: BucketedState) -> dict[str, Array]:
        return {"strays": state.strays.words()}

    def assemble(self, index: Index, stores: dict[str, Any], arrays: Any) -> BucketedState:
        return BucketedState(BufferState(index=index, **stores), Count.of_words(arrays["strays"]))

    def each(self, fn: Callable[[Any], Array], state: BucketedState) -> Array:
        return self._each(lambda one, _: fn(one), state)

    def fetch(self, state: BucketedState, batch: Batch) -> Batch:
        store = state.buckets.store
        assert isinstance(store, Stack)
        data = store.read_across(np.asarray(batch.ids.slot), np.asarray(batch.valid))
        return dataclasses.replace(batch, data=data)

    def demand(self, state: BucketedState, rows: Rows) -> np.ndarray:
        n = count_rows(rows.items, state.buckets.like)
        bucket = np.broadcast_to(rows.route, n)[np.broadcast_to(rows.mask, n)]
        return (bucket[:, None] == np.arange(self.num_buckets)).sum(axis=0)

    def at(self, **where: Any) -> "Buckets":
        if "bucket" not in where:
            raise TypeError("missing keyword argument 'bucket'")
        number = checks.per_row(where.pop("bucket"), np.int32, "bucket")
        if not isinstance(number, Array) and not 0 <= number < self.num_buckets:
            raise ValueError(f"bucket is {number}, but must be from 0 to {self.num_buckets - 1}.")
        return Buckets(self.core.at(**where), self.num_buckets, number)

    def narrowed(self, bucket: Any = None) -> "Buckets":
        return self if bucket is None else self.at(bucket=bucket)

    def check(self, state: BucketedState, stack: tuple[int, ...] = ()) -> None:
        checks.kind_of_state(state, BucketedState)
        self.core.check(state.buckets, (*stack, self.num_buckets))

    def rows(
        self, state: BucketedState, items: PyTree, **per_row: Any
    ) -> tuple[Rows, tuple[int, ...]]:
        if "bucket" not in per_row:
            raise TypeError("missing keyword argument 'bucket'")
        bucket = per_row.pop("bucket")
        rows, lead = self.core.rows(state.buckets, items, **per_row)
        return rows._replace(route=checks.per_row(bucket, np.int32, "bucket", lead)), lead

    def init(self, spec: PyTree, empty: Maker) -> BucketedState:
        buckets = jax.vmap(lambda: self.core.init(spec, empty), axis_size=self.num_buckets)()
        return BucketedState(buckets, Count.of(0))

    @operation()
    def offer(self, state: BucketedState, rows: Rows, key: Any) -> tuple[BucketedState, Receipt]:
        def offer(one: BufferState, number: Array) -> tuple[BufferState, Receipt]:
            mine = rows._replace(mask=rows.mask & (bucket == number), route=None)
            return self.core.offer(
                one, mine, None if key is None else jax.random.fold_in(key, number)
            )

        bucket, fits = checks.cast(rows.route, jnp.int32)
        bucket = jnp.where(fits, bucket, -1)
        buckets, receipts = self._each(offer, state)
        bucket = jnp.broadcast_to(bucket, receipts.accepted.shape[1:])
        strays = count(rows.mask & ((bucket < 0) | (bucket >= self.num_buckets)))
        return BucketedState(buckets, state.strays + strays), self._pick(receipts, bucket)

    @operation()
    def change(self, state: BucketedState, change: Change) -> BucketedState:
        def one(member: BufferState, number: Array) -> BufferState:
            return self.core.change(member, change.aimed_at(self._local(change.target, number)))

        return dataclasses.replace(state, buckets=self._each(one, state))

    @operation("n", "replace")
    def sample(self, state: BucketedState, key: Any, by: Any, *, n: int, replace: bool) -> Batch:
        batches = self._each(
            lambda one, _: self.core.sample(one, key, by, n=n, replace=replace), state
        )
        return self._pick(batches, self.bucket)

    @operation("n")
    def pop(self, state: BucketedState, key: Any, by: Any, least: Any, *, n: int) -> Any:
        return self._withdraw(self.core.pop, state, key, by, least, n)

    @operation("n")
    def take(self, state: BucketedState, key: Any, by: Any, least: Any, *, n: int) -> Any:
        return self._withdraw(self.core.take, state, key, by, least, n)

    @operation("n")
    def preview(self, state: BucketedState, key: Any, by: Any, least: Any, *, n: int) -> Any:
        return self._withdraw(self.core.preview, state, key, by, least, n)

    @operation("n")
    def pop_ready(
        self, state: BucketedState, key: Any, *, n: int
    ) -> tuple[BucketedState, Array, Batch]:
        bucket = self.first_ready(state, key, n)
        state, batch = self.at(bucket=bucket).pop(state, key, None, n, n=n)
        return state, bucket, batch

    def first_ready(self, state: BucketedState, key: Any, n: int) -> Array:
        """Returns int32[]: the first bucket that can supply `n` distinct items, or -1."""
        # A trial draw, since items of weight 0 are stored but cannot be sampled.
        trials = self._each(
            lambda one, _: self.core.sample(one, key, None, n=n, replace=False), state
        )
        ready = trials.valid.all(axis=1)
        return jnp.where(ready.any(), ready.argmax(), -1).astype(jnp.int32)

    @operation()
    def contents(self, state: BucketedState) -> Batch:
        return self._pick(jax.vmap(self.core.contents)(state.buckets), self.bucket)

    @operation("window")
    def get(self, state: BucketedState, ids: Ids, *, window: bool = False) -> Batch:
        batches = self._each(
            lambda one, i: self.core.get(one, self._local(ids, i), window=window), state
        )
        return self._pick(batches, ids.slot // self.core.capacity)

    @operation()
    def find(self, state: BucketedState, items: PyTree, keys: PyTree) -> Batch:
        batches = self._each(lambda one, _: self.core.find(one, items, keys), state)
        return self._pick(batches, self.bucket)

    def size(self, state: BucketedState) -> Array:
        sizes = state.buckets.index.ring.size
        return count(sizes) if self.bucket is None else take(sizes, self.bucket)

    def can_sample(self, state: BucketedState, n: Any) -> Array:
        ready = self._each(lambda one, _: self.core.can_sample(one, n), state)
        return ready.any() if self.bucket is None else take(ready, self.bucket)

    def total_weight(self, state: BucketedState) -> Array:
        return take(jax.vmap(self.core.total_weight)(state.buckets), self.bucket)

    @operation()
    def stats(self, state: BucketedState) -> Stats:
        counts = state.buckets.index.table.counts
        if self.bucket is not None:
            return as_stats(jax.tree.map(lambda half: take(half, self.bucket), counts))
        zero = vary(zero_counts(), like=counts)
        total, _ = jax.lax.scan(lambda total, one: (total + one, None), zero, counts)
        stats = as_stats(total)
        return dataclasses.replace(stats, refused_invalid=stats.refused_invalid + state.strays)

    def _withdraw(
        self, draw: Callable[..., Any], state: BucketedState, key: Any, by: Any, least: Any, n: int
    ) -> tuple[BucketedState, Batch]:
        def one(member: BufferState, number: Array) -> tuple[BufferState, Batch]:
            return draw(member, key, by, jnp.where(number == self.bucket, least, n + 1), n=n)

        buckets, batches = self._each(one, state)
        return dataclasses.replace(state, buckets=buckets), self._pick(batches, self.bucket)

    def _each(self, fn: Callable[[BufferState, Array], Any], state: BucketedState) -> Any:
        if state.buckets.store.traceable:
            return jax.vmap(fn)(state.buckets, iota(self.num_buckets))
        numbers: Any = np.arange(self.num_buckets, dtype=np.int32)
        results = [fn(jax.tree.map(partial(_member, i), state.buckets), i) for i in numbers]
        return jax.tree.map(
            lambda *each: Stack(each) if is_storage(each[0]) else _stack(each), *results
        )

    def _pick(self, results: Any, bucket: Array) -> Any:
        """From a batch or receipt per bucket, each row's own. Slots are numbered across buckets."""
        rows = iota(results.ids.slot.shape[1])
        bucket = jnp.broadcast_to(bucket, rows.shape)
        result = jax.tree.map(lambda field: take(field, (bucket, rows)), results)
        ids = shifted(result.ids, bucket.astype(jnp.int32) * self.core.capacity)
        return dataclasses.replace(result, ids=ids)

    def _local(self, target: Any, number: Array) -> Any:
        """Ids or flags in one bucket's numbering. Other buckets' slots are out of range."""
        if isinstance(target, Ids):
            return shifted(target, -number * self.core.capacity)
        return None if target is None else target[number]


def _member(number: Any, leaf: Any) -> Any:
    return leaf.members[number] if isinstance(leaf, Stack) else _take(leaf, number)


_take, _stack = compiled()(take), compiled()(jnp.stack)
