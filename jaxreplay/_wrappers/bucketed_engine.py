"""The engine of `Bucketed`, which maps a core over a stack of states.

Every call runs on all buckets, and `_pick` then takes each row's result from its own bucket.
Picking a bucket first would copy it. Ids number the slots of all buckets consecutively.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.indexing import gather_fill, iota
from jaxreplay._backend.jit import compiled, vary
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, PlannedBatch, Receipt, shift_slots
from jaxreplay._base.checks import Shape, Values
from jaxreplay._base.count import Count
from jaxreplay._base.items import count_items
from jaxreplay._base.stats import Stats, as_stats, zero_counts
from jaxreplay._buffers import take_and_pop
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.operation import Change, Query, Target, operation
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import BufferState, Index, State, Stores, describe_state
from jaxreplay._buffers.take_and_pop import MinRows, Withdrawal
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass, register_dataclass
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._storage.stand_ins import StackedStorage
from jaxreplay._storage.storage import StorageFactory, is_storage

T = TypeVar("T")
Result = TypeVar("Result", Batch, Receipt)

NO_BUCKET = -1


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BucketedState:
    """The state of a `Bucketed`. Its fields are private."""

    buckets: BufferState  # Each leaf is [num_buckets, ...].
    strays: Count  # The rows that were refused for their bucket number.

    def __repr__(self) -> str:
        return describe_state(self, self.buckets.item_spec, self.buckets.index)


@pytree_dataclass
@dataclass(frozen=True)
class BucketedEngine(Engine[BucketedState]):
    core: BufferCore
    num_buckets: int = field(metadata=STATIC)
    # The bucket to read, or None for all. A JAX value may be out of range, and then reads as empty.
    bucket: Any = None

    route_keyword = "bucket"
    shared_arrays = ("strays",)

    # What lies within.

    def core_state(self, state: BucketedState) -> BufferState:
        return state.buckets

    @property
    def member_axis(self) -> dict[str, int]:
        return {"num_buckets": self.num_buckets}

    def map_members(self, fn: Callable[[State], Array], state: BucketedState) -> Array:
        return self._for_each_bucket(lambda member, _: fn(member), state)

    # Checking and narrowing a call.

    def check_state(self, state: BucketedState, stack_shape: Shape = ()) -> None:
        checks.kind_of_state(state, BucketedState)
        self.core.check_state(state.buckets, (*stack_shape, self.num_buckets))

    def check_rows(self, state: BucketedState, rows: Rows) -> tuple[Rows, Shape]:
        rows, batch_shape = self.core.check_rows(state.buckets, rows)
        bucket = checks.per_row(rows.route, np.int32, "bucket", batch_shape)
        return rows._replace(route=bucket), batch_shape

    def select(self, **where: Any) -> "BucketedEngine":
        if "bucket" not in where:
            raise TypeError("missing keyword argument 'bucket'")
        bucket = checks.per_row(where.pop("bucket"), np.int32, "bucket")
        if not isinstance(bucket, Array) and not 0 <= bucket < self.num_buckets:
            raise ValueError(f"bucket is {bucket}, but must be from 0 to {self.num_buckets - 1}.")
        super().select(**where)  # This refuses any other keyword.
        return BucketedEngine(self.core, self.num_buckets, bucket)

    def select_or_all(self, bucket: Any = None) -> "BucketedEngine":
        return self if bucket is None else self.select(bucket=bucket)

    # Operations.

    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> BucketedState:
        init_one = functools.partial(self.core.init, item_spec, make_storage)
        return BucketedState(jax.vmap(init_one, axis_size=self.num_buckets)(), strays=Count.of(0))

    @operation()
    def offer(
        self, state: BucketedState, rows: Rows, key: Array | None
    ) -> tuple[BucketedState, Receipt]:
        bucket, fits = checks.cast(rows.route, jnp.int32)
        bucket = jnp.where(fits, bucket, NO_BUCKET)

        def offer_own_rows(member: BufferState, number: Array) -> tuple[BufferState, Receipt]:
            own_rows = rows._replace(mask=rows.mask & (bucket == number), route=None)
            own_key = None if key is None else jax.random.fold_in(key, number)
            return self.core.offer(member, own_rows, own_key)

        buckets, receipts = self._for_each_bucket(offer_own_rows, state)
        row_bucket = jnp.broadcast_to(bucket, receipts.accepted.shape[1:])
        is_stray = rows.mask & ((row_bucket < 0) | (row_bucket >= self.num_buckets))
        state = BucketedState(buckets, state.strays + count(is_stray))
        return state, self._pick(receipts, row_bucket)

    @operation("n", "replace")
    def sample(
        self, state: BucketedState, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        def sample(member: BufferState, _: Array) -> Batch:
            return self.core.sample(member, key, by, n=n, replace=replace)

        return self._pick(self._for_each_bucket(sample, state), self.bucket)

    def sample_and_update_index(
        self,
        method: Withdrawal,
        state: BucketedState,
        key: Array | None,
        by: Sampler | None,
        min_rows: MinRows,
        *,
        n: int,
    ) -> tuple[BucketedState, Batch]:
        return self._withdraw(state, key, by, min_rows, method=method, n=n)

    @operation("method", "n")
    def _withdraw(
        self,
        state: BucketedState,
        key: Array | None,
        by: Sampler | None,
        min_rows: MinRows,
        *,
        method: Withdrawal,
        n: int,
    ) -> tuple[BucketedState, Batch]:
        def withdraw(member: BufferState, number: Array) -> tuple[State, Batch]:
            # No draw has n + 1 rows, so the other buckets give none.
            own_min_rows = jnp.where(number == self.bucket, min_rows, n + 1)
            return method(self.core, member, key, by, own_min_rows, n=n)

        buckets, batches = self._for_each_bucket(withdraw, state)
        return BucketedState(buckets, state.strays), self._pick(batches, self.bucket)

    @operation("n")
    def pop_ready(
        self, state: BucketedState, key: Array | None, *, n: int
    ) -> tuple[BucketedState, Array, Batch]:
        bucket = self.first_ready(state, key, n)
        engine = self.select(bucket=bucket)
        state, batch = engine.sample_and_update_index(take_and_pop.pop, state, key, None, n, n=n)
        return state, bucket, batch

    def first_ready(self, state: BucketedState, key: Array | None, n: int) -> Array:
        """Returns int32[]: the first bucket that can supply `n` distinct items, or `NO_BUCKET`."""

        def trial_sample(member: BufferState, _: Array) -> Batch:
            # The size would not tell, since items of weight 0 are stored but cannot be sampled.
            return self.core.sample(member, key, None, n=n, replace=False)

        is_ready = self._for_each_bucket(trial_sample, state).valid.all(axis=1)
        return jnp.where(is_ready.any(), is_ready.argmax(), NO_BUCKET).astype(jnp.int32)

    def fetch(self, state: BucketedState, planned: PlannedBatch) -> Batch:
        store = state.buckets.store
        assert isinstance(store, StackedStorage)
        # The plan has each row's slot within its bucket. The ids also tell which bucket that is.
        slot = np.asarray(planned.ids.slot)
        data = store.read_across(slot, np.asarray(planned.valid), self.core.fields)
        return dataclasses.replace(planned, data=data)

    @operation()
    def get(self, state: BucketedState, ids: Ids, query: Query | None = None) -> Batch:
        def get(member: BufferState, number: Array) -> Batch:
            return self.core.get(member, self._local_ids(ids, number), query)

        batches = self._for_each_bucket(get, state)
        return self._pick(batches, ids.slot // self.core.capacity)

    @operation()
    def find(self, state: BucketedState, items: PyTree, keys: PyTree) -> Batch:
        batches = self._for_each_bucket(
            lambda member, _: self.core.find(member, items, keys), state
        )
        return self._pick(batches, self.bucket)

    @operation()
    def change(self, state: BucketedState, change: Change) -> BucketedState:
        def change_one(member: BufferState, number: Array) -> BufferState:
            own_target = self._local_target(change.target, number)
            return self.core.change(member, change.with_target(own_target))

        return BucketedState(self._for_each_bucket(change_one, state), state.strays)

    @operation()
    def contents(self, state: BucketedState) -> Batch:
        return self._pick(jax.vmap(self.core.contents)(state.buckets), self.bucket)

    def size(self, state: BucketedState) -> Array:
        sizes = state.buckets.index.ring.size
        return count(sizes) if self.bucket is None else gather_fill(sizes, self.bucket)

    def can_sample(self, state: BucketedState, n: Values) -> Array:
        is_ready = self._for_each_bucket(lambda member, _: self.core.can_sample(member, n), state)
        return is_ready.any() if self.bucket is None else gather_fill(is_ready, self.bucket)

    def total_weight(self, state: BucketedState) -> Array:
        return gather_fill(jax.vmap(self.core.total_weight)(state.buckets), self.bucket)

    @operation()
    def stats(self, state: BucketedState) -> Stats:
        counts = state.buckets.index.table.counts
        if self.bucket is not None:
            return as_stats(jax.tree.map(lambda words: gather_fill(words, self.bucket), counts))
        zero = vary(zero_counts(), like=counts)
        total, _ = jax.lax.scan(lambda total, one: (total + one, None), zero, counts)
        stats = as_stats(total)
        return dataclasses.replace(stats, refused_invalid=stats.refused_invalid + state.strays)

    def _for_each_bucket(self, fn: Callable[[BufferState, Array], T], state: BucketedState) -> Any:
        """Returns `fn(member, number)` of all buckets, stacked. On the host, it loops in Python."""
        if state.buckets.store.traceable:
            return jax.vmap(fn)(state.buckets, iota(self.num_buckets))
        results = []
        numbers: Any = np.arange(self.num_buckets, dtype=np.int32)
        for number in numbers:
            member = jax.tree.map(functools.partial(_unstack_leaf, number), state.buckets)
            results.append(fn(member, number))
        return jax.tree.map(_stack_leaves, *results)

    def _pick(self, per_bucket: Result, bucket: Array) -> Result:
        """Returns each row from its bucket's batch or receipt. `bucket` may be one for all rows."""
        row = iota(per_bucket.ids.slot.shape[1])
        bucket = jnp.broadcast_to(bucket, row.shape)
        picked = jax.tree.map(lambda field: gather_fill(field, (bucket, row)), per_bucket)
        ids = shift_slots(picked.ids, bucket.astype(jnp.int32) * self.core.capacity)
        return dataclasses.replace(picked, ids=ids)

    def _local_ids(self, ids: Ids, number: Array) -> Ids:
        """Returns ids in one bucket's numbering, in which other buckets' slots are out of range."""
        return shift_slots(ids, -number * self.core.capacity)

    def _local_target(self, target: Target, number: Array) -> Target:
        if isinstance(target, Ids):
            return self._local_ids(target, number)
        return None if target is None else target[number]

    # For `Stateful`, saving and `resize`.

    @property
    def can_stage_adds(self) -> bool:
        return False

    def slots_needed(self, state: BucketedState, rows: Rows) -> np.ndarray:
        n = count_items(rows.items, state.buckets.item_spec)
        offered = np.broadcast_to(rows.mask, n)
        bucket = np.broadcast_to(rows.route, n)[offered]
        return (bucket[:, None] == np.arange(self.num_buckets)).sum(axis=0)

    def own_arrays(self, state: BucketedState) -> dict[str, Array]:
        return {"strays": state.strays.words()}

    def assemble(self, index: Index, stores: Stores, own_arrays: dict[str, Array]) -> BucketedState:
        buckets = BufferState(index=index, **stores)
        return BucketedState(buckets, Count.of_words(own_arrays["strays"]))

    def resized(
        self, state: BucketedState, new_core: Core, key: Array | None
    ) -> tuple[BucketedState, Array]:
        keys = None if key is None else jax.random.split(key, self.num_buckets)
        resize_all = jax.vmap(BufferCore.resized, in_axes=(None, 0, None, 0))
        assert isinstance(new_core, BufferCore)
        buckets, num_invalid = resize_all(self.core, state.buckets, new_core, keys)
        strays = jax.tree.map(jnp.copy, state.strays)  # Either state may be donated later.
        return BucketedState(buckets, strays), num_invalid


_compiled_gather = compiled()(gather_fill)
_compiled_stack = compiled()(jnp.stack)


def _unstack_leaf(number: int, leaf: Array | StackedStorage) -> object:
    if isinstance(leaf, StackedStorage):
        return leaf.members[number]
    return _compiled_gather(leaf, number)


def _stack_leaves(*leaves: Any) -> Array | StackedStorage:
    return StackedStorage(leaves) if is_storage(leaves[0]) else _compiled_stack(leaves)
