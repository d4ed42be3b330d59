"""An array of buffers behind one set of verbs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import _checks, _state
from jaxreplay._backend.indexing import iota, take
from jaxreplay._batch import Batch, Ids, Receipt
from jaxreplay._buffer import Buffer, Predicate
from jaxreplay._jax import PyTree, compiled, count, description
from jaxreplay._replay import Rows
from jaxreplay._samplers import Oldest, Sampler
from jaxreplay._state import BufferState
from jaxreplay._stats import Count, Stats, as_stats, zero_counts


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BucketedState:
    """All that a `Bucketed` holds. Its fields are private."""

    buckets: BufferState  # each leaf [num_buckets, ...]
    strays: Count  # rows that were refused for their bucket number

    def __repr__(self) -> str:
        return _state.describe(self, self.buckets.like, self.buckets)


class RoutedRows(NamedTuple):
    items: PyTree
    mask: Any
    priority: Any
    version: Any
    bucket: Any


@description("num_buckets")
@dataclass(frozen=True)
class Bucketed:
    """`num_buckets` buffers like `buffer`, each with its own capacity, order and uniqueness.

    The verbs are those of `Buffer`, with `bucket=` where they concern one bucket. An id knows its
    bucket. Every verb is mapped over all buckets with a mask, so it costs `num_buckets` times the
    buffer's own, and never copies a bucket.

    >>> pools = jxr.Bucketed(jxr.fifo(4), num_buckets=3)
    >>> state = pools.add(pools.init(0), jnp.array([10, 20, 21]), bucket=[1, 2, 2])
    >>> state, bucket, batch = pools.pop_ready(state, None, 2)
    >>> int(bucket), batch.data.tolist()
    (2, [20, 21])
    """

    buffer: Buffer
    num_buckets: int

    def __post_init__(self) -> None:
        _checks.part("buffer", self.buffer, Buffer, "jxr.shuffle(1000)")
        most = _checks.MAX_CAPACITY // self.buffer.capacity
        num_buckets = _checks.whole_number("num_buckets", self.num_buckets, most=most)
        object.__setattr__(self, "num_buckets", num_buckets)

    @property
    def capacity(self) -> int:
        """The capacity of each bucket."""
        return self.buffer.capacity

    def init(self, example: PyTree) -> BucketedState:
        """A state in which every bucket is empty."""
        buckets = jax.vmap(lambda: self.buffer.init(example), axis_size=self.num_buckets)()
        return BucketedState(buckets, Count.of(0))

    def nbytes(self, example: PyTree) -> int:
        """The bytes that `init(example)` would take."""
        return _state.nbytes(self, example)

    def add(
        self,
        state: BucketedState,
        items: PyTree,
        *,
        bucket: ArrayLike,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> BucketedState:
        """Adds each row to its bucket. One out of range is counted in `refused_invalid`."""
        return self.offer(
            state, items, bucket=bucket, mask=mask, priority=priority, version=version, key=key
        )[0]

    def offer(
        self,
        state: BucketedState,
        items: PyTree,
        *,
        bucket: ArrayLike,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[BucketedState, Receipt]:
        """`add`, with a receipt."""
        self._check(state)
        rows, _ = self._rows(
            state, items, bucket=bucket, mask=mask, priority=priority, version=version
        )
        return self._offer(state, rows, _checks.key_for(self.buffer.overflow, key))

    def sample(
        self,
        state: BucketedState,
        key: Array | None,
        n: int,
        *,
        bucket: ArrayLike,
        replace: bool = True,
        by: Sampler | None = None,
    ) -> Batch:
        """Draws `n` rows from one bucket."""
        self._check(state)
        key, n = self.buffer._draw_arguments(key, n, by)
        return self._sample(state, key, by, self._number(bucket), n=n, replace=replace)

    def pop(
        self,
        state: BucketedState,
        key: Array | None,
        n: int,
        *,
        bucket: ArrayLike,
        partial: bool = True,
        by: Sampler | None = None,
    ) -> tuple[BucketedState, Batch]:
        """Removes up to `n` items from one bucket. With `partial=False`, `n` or none."""
        self._check(state)
        key, n = self.buffer._draw_arguments(key, n, by)
        return self._pop(state, key, by, 0 if partial else n, self._number(bucket), n=n)

    def pop_ready(
        self, state: BucketedState, key: Array | None, n: int
    ) -> tuple[BucketedState, Array, Batch]:
        """Pops `n` items from the lowest-numbered bucket that can give `n`, and says which.

        If there is none, the bucket is -1, every row is invalid and nothing is removed.
        """
        self._check(state)
        key, n = self.buffer._draw_arguments(key, n, None)
        return self._pop_ready(state, key, n=n)

    def update_priorities(
        self,
        state: BucketedState,
        ids: Ids,
        priorities: ArrayLike,
        *,
        mask: ArrayLike | None = None,
    ) -> BucketedState:
        """Sets the priorities of the items that are still stored, in any buckets."""
        self._check(state)
        return self._update(state, *self._updates(ids, priorities, mask))

    def evict(
        self, state: BucketedState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> BucketedState:
        """Removes items from all buckets, by ids or by a predicate of one item."""
        self._check(state)
        return self._evict(state, *self._leavers(state, which, mask))

    def set_version(self, state: BucketedState, version: ArrayLike) -> BucketedState:
        """Sets the current policy version of all buckets, and evicts what is now stale."""
        self._check(state)
        return self._set_version(state, _checks.per_row(version, np.int32, "version"))

    def get(self, state: BucketedState, ids: Ids) -> Batch:
        """The items with these ids, from any buckets."""
        self._check(state)
        return self._get(state, _checks.ids(ids))

    def find(
        self, state: BucketedState, items: PyTree = None, *, bucket: ArrayLike, keys: PyTree = None
    ) -> Batch:
        """Looks items or keys up in one bucket."""
        self._check(state)
        (items, keys), _ = self._queries(state, items, keys)
        return self._find(state, items, keys, self._number(bucket))

    def contents(self, state: BucketedState, *, bucket: ArrayLike) -> Batch:
        """One bucket's items, oldest first, and then invalid rows."""
        return self.sample(state, None, self.capacity, bucket=bucket, by=Oldest())

    def size(self, state: BucketedState, bucket: ArrayLike | None = None) -> Array:
        """How many items are stored in all, or in one bucket."""
        self._check(state)
        if bucket is None:
            return count(state.buckets.ring.size)
        return take(state.buckets.ring.size, self._number(bucket))

    def can_sample(
        self, state: BucketedState, n: ArrayLike = 1, *, bucket: ArrayLike | None = None
    ) -> Array:
        """Whether some bucket, or the given one, holds `n` items and has something to draw."""
        self._check(state)
        ready = jax.vmap(lambda one: self.buffer.can_sample(one, n))(state.buckets)
        return ready.any() if bucket is None else take(ready, self._number(bucket))

    def total_weight(self, state: BucketedState, *, bucket: ArrayLike) -> Array:
        """The sum of one bucket's weights."""
        self._check(state)
        return take(jax.vmap(self.buffer.total_weight)(state.buckets), self._number(bucket))

    def stats(self, state: BucketedState, bucket: ArrayLike | None = None) -> Stats:
        """The counts of all buckets together, or of one."""
        self._check(state)
        return self._stats(state, None if bucket is None else self._number(bucket))

    @compiled()
    def _offer(
        self, state: BucketedState, rows: RoutedRows, key: Array | None
    ) -> tuple[BucketedState, Receipt]:
        def offer(one: BufferState, number: Array) -> tuple[BufferState, Receipt]:
            mine = Rows(rows.items, rows.mask & (bucket == number), rows.priority, rows.version)
            return self.buffer._offer(one, mine, _fold(key, number))

        bucket, fits = _checks.cast(rows.bucket, jnp.int32)
        bucket = jnp.where(fits, bucket, -1)
        buckets, receipts = self._each(offer, state)
        bucket = jnp.broadcast_to(bucket, receipts.accepted.shape[1:])
        strays = count(rows.mask & ((bucket < 0) | (bucket >= self.num_buckets)))
        return BucketedState(buckets, state.strays + strays), self._pick(receipts, bucket)

    @compiled("n", "replace")
    def _sample(
        self, state: BucketedState, key: Any, by: Any, bucket: Any, *, n: int, replace: bool
    ) -> Batch:
        batches = self._each(
            lambda one, _: self.buffer._sample(one, key, by, n=n, replace=replace), state
        )
        return self._pick(batches, bucket)

    @compiled("n")
    def _pop(
        self, state: BucketedState, key: Any, by: Any, least: Any, bucket: Any, *, n: int
    ) -> tuple[BucketedState, Batch]:
        def pop(one: BufferState, number: Array) -> tuple[BufferState, Batch]:
            return self.buffer._pop(one, key, by, jnp.where(number == bucket, least, n + 1), n=n)

        buckets, batches = self._each(pop, state)
        return dataclasses.replace(state, buckets=buckets), self._pick(batches, bucket)

    @compiled("n")
    def _pop_ready(
        self, state: BucketedState, key: Any, *, n: int
    ) -> tuple[BucketedState, Array, Batch]:
        # A trial draw, since items of weight 0 are held but cannot be given.
        trials = self._each(lambda one, _: self.buffer.sample(one, key, n, replace=False), state)
        ready = trials.valid.all(axis=1)
        bucket = jnp.where(ready.any(), ready.argmax(), -1).astype(jnp.int32)
        state, batch = self._pop(state, key, None, n, bucket, n=n)
        return state, bucket, batch

    @compiled()
    def _update(self, state: BucketedState, ids: Ids, priority: Any, mask: Any) -> BucketedState:
        buckets = self._each(
            lambda one, number: self.buffer._update(one, self._local(ids, number), priority, mask),
            state,
        )
        return dataclasses.replace(state, buckets=buckets)

    @compiled()
    def _evict(self, state: BucketedState, which: Ids | Array, mask: Any) -> BucketedState:
        def evict(one: BufferState, number: Array) -> BufferState:
            mine = self._local(which, number) if isinstance(which, Ids) else which[number]
            return self.buffer._evict(one, mine, mask)

        return dataclasses.replace(state, buckets=self._each(evict, state))

    @compiled()
    def _set_version(self, state: BucketedState, version: Any) -> BucketedState:
        buckets = self._each(lambda one, _: self.buffer._set_version(one, version), state)
        return dataclasses.replace(state, buckets=buckets)

    @compiled()
    def _get(self, state: BucketedState, ids: Ids) -> Batch:
        batches = self._each(lambda one, i: self.buffer._get(one, self._local(ids, i)), state)
        return self._pick(batches, ids.slot // self.capacity)

    @compiled()
    def _find(self, state: BucketedState, items: PyTree, keys: PyTree, bucket: Any) -> Batch:
        batches = self._each(lambda one, _: self.buffer._find(one, items, keys), state)
        return self._pick(batches, bucket)

    @compiled()
    def _stats(self, state: BucketedState, bucket: Any) -> Stats:
        counts = state.buckets.books.counts
        if bucket is not None:
            return as_stats(jax.tree.map(lambda half: take(half, bucket), counts))
        total, _ = jax.lax.scan(lambda total, one: (total + one, None), zero_counts(), counts)
        stats = as_stats(total)
        return dataclasses.replace(stats, refused_invalid=stats.refused_invalid + state.strays)

    def _each(self, fn: Callable[[BufferState, Array], Any], state: BucketedState) -> Any:
        return jax.vmap(fn)(state.buckets, iota(self.num_buckets))

    def _pick(self, results: Any, bucket: Array) -> Any:
        """From a batch or receipt per bucket, each row's own. Slots are numbered across buckets."""
        rows = iota(results.ids.slot.shape[1])
        bucket = jnp.broadcast_to(bucket, rows.shape)
        result = jax.tree.map(lambda field: take(field, (bucket, rows)), results)
        slot = result.ids.slot + bucket.astype(jnp.int32) * self.capacity
        return dataclasses.replace(result, ids=Ids(slot, result.ids.serial))

    def _local(self, ids: Ids, number: Array) -> Ids:
        """Ids as one bucket knows them: the slots of the others are out of its range."""
        return Ids(ids.slot - number * self.capacity, ids.serial)

    def _rows(
        self, state: BucketedState, items: PyTree, *, bucket: ArrayLike, **per_row: Any
    ) -> tuple[RoutedRows, tuple[int, ...]]:
        rows, lead = self.buffer._rows(state.buckets, items, **per_row)
        return RoutedRows(*rows, _checks.per_row(bucket, np.int32, "bucket", lead)), lead

    def _updates(self, ids: Ids, priorities: ArrayLike, mask: ArrayLike | None) -> Any:
        return self.buffer._updates(ids, priorities, mask)

    def _leavers(self, state: BucketedState, which: Ids | Predicate, mask: Any) -> Any:
        return self.buffer._leavers(state.buckets, which, mask)

    def _queries(self, state: BucketedState, items: PyTree, keys: PyTree) -> Any:
        return self.buffer._queries(state.buckets, items, keys)

    def _number(self, bucket: ArrayLike) -> Any:
        """A bucket to read. As a JAX value it may be out of range, and then reads as empty."""
        number = _checks.per_row(bucket, np.int32, "bucket")
        if not isinstance(number, Array) and not 0 <= number < self.num_buckets:
            raise ValueError(f"bucket is {number}, but must be from 0 to {self.num_buckets - 1}.")
        return number

    def _check(self, state: BucketedState, stack: tuple[int, ...] = ()) -> None:
        _checks.kind_of_state(state, BucketedState)
        self.buffer._check(state.buckets, (*stack, self.num_buckets))


def _fold(key: Array | None, number: Array) -> Array | None:
    return None if key is None else jax.random.fold_in(key, number)
