"""An array of buffers behind one set of methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.items import item_spec_of
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.eviction import Predicate
from jaxreplay._buffers.replay import (
    SupportsUpdate,
    check_and_find,
    check_and_offer,
    check_and_pop,
    check_and_take,
    checked_engine,
    state_nbytes,
)
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.shaped import sample_shaped
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._wrappers.bucketed_engine import BucketedEngine, BucketedState


@named_scopes
@pytree_dataclass
@dataclass(frozen=True)
class Bucketed(SupportsUpdate):
    """`num_buckets` buffers like `buffer`, each with its own capacity, order and uniqueness.

    The methods are those of `Buffer`, with `bucket=` where they apply to one bucket. An id includes
    its bucket. Each call is mapped over all buckets with a mask, so it costs `num_buckets` times as
    much as on one buffer, and never copies a bucket.

    >>> pools = jxr.Bucketed(jxr.fifo(4), num_buckets=3)
    >>> state = pools.add(pools.init(0), jnp.array([10, 20, 21]), bucket=[1, 2, 2])
    >>> state, bucket, batch = pools.pop_ready(state, None, 2)
    >>> int(bucket), batch.data.tolist()
    (2, [20, 21])
    """

    buffer: Buffer
    num_buckets: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        checks.part("buffer", self.buffer, Buffer, "jxr.shuffle(1000)")
        max_buckets = checks.MAX_CAPACITY // self.buffer.capacity
        num_buckets = checks.whole_number("num_buckets", self.num_buckets, most=max_buckets)
        object.__setattr__(self, "num_buckets", num_buckets)

    @property
    def capacity(self) -> int:
        """The capacity of each bucket."""
        return self.buffer.capacity

    def init(self, example: PyTree) -> BucketedState:
        """Returns a state in which every bucket is empty."""
        return self._engine.init(item_spec_of(example), DeviceStorage.empty)

    def nbytes(self, example: PyTree) -> int:
        """Returns the size of `init(example)` in bytes."""
        return state_nbytes(self._engine, example)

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
        """Returns the state with each row in its `bucket`, a scalar or int32[batch].

        A row whose bucket is out of range is counted in `refused_invalid`.
        """
        rows = Rows(items, mask, priority, version, route=bucket)
        state, _ = check_and_offer(self._engine, state, rows, key)
        return state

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
        """Like `add`, but returns `(state, receipt)`."""
        rows = Rows(items, mask, priority, version, route=bucket)
        return check_and_offer(self._engine, state, rows, key)

    def sample(
        self,
        state: BucketedState,
        key: Array | None,
        n: int | tuple[int, ...],
        *,
        bucket: ArrayLike,
        replace: bool = True,
        by: Sampler | None = None,
        fields: Sequence[str] | None = None,
    ) -> Batch:
        """Returns a `Batch` of `n` rows from one bucket. `n` may be a tuple."""
        engine = checked_engine(self, state).select(bucket=bucket)
        engine = engine.for_sample(state, view=None, fields=fields)
        key = engine.check_draw(state, key, by)
        return sample_shaped(engine, state, key, by, shape=checks.sample_shape(n), replace=replace)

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
        """Calls `Buffer.pop` on one bucket. Returns `(state, batch)`, with `n` rows."""
        engine = checked_engine(self, state).select(bucket=bucket)
        return check_and_pop(engine, state, key, n, by, partial)

    def take(
        self,
        state: BucketedState,
        key: Array | None,
        n: int,
        *,
        bucket: ArrayLike,
        by: Sampler | None = None,
        partial: bool = True,
    ) -> tuple[BucketedState, Batch]:
        """Calls `Buffer.take` on one bucket. Returns `(state, batch)`, with `n` rows."""
        engine = checked_engine(self, state).select(bucket=bucket)
        return check_and_take(engine, state, key, n, by, partial)

    def pop_ready(
        self, state: BucketedState, key: Array | None, n: int
    ) -> tuple[BucketedState, Array, Batch]:
        """Pops `n` items from the lowest-numbered bucket that can supply `n`.

        Returns `(state, bucket, batch)`. If no bucket can, `bucket` is -1, all `n` rows are invalid
        and nothing is removed.
        """
        engine = checked_engine(self, state)
        n = checks.whole_number("n", n)
        return engine.pop_ready(state, engine.check_draw(state, key, None), n=n)

    def evict(
        self, state: BucketedState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> BucketedState:
        """Calls `Buffer.evict` on all buckets. Returns the new state."""
        engine = checked_engine(self, state)
        return engine.change(state, changes.evict(engine, state, which, mask))

    def set_version(self, state: BucketedState, version: ArrayLike) -> BucketedState:
        """Calls `Buffer.set_version` on all buckets. Returns the new state."""
        return checked_engine(self, state).change(state, changes.set_version(version))

    def find(
        self, state: BucketedState, items: PyTree = None, *, bucket: ArrayLike, keys: PyTree = None
    ) -> Batch:
        """Calls `Buffer.find` on one bucket. Returns a `Batch` with one row per query."""
        engine = checked_engine(self, state).select(bucket=bucket)
        return check_and_find(engine, state, items, keys)

    def contents(self, state: BucketedState, *, bucket: ArrayLike) -> Batch:
        """Returns a `Batch` of `capacity` rows: a bucket's items, oldest first, then padding."""
        return checked_engine(self, state).select(bucket=bucket).contents(state)

    def size(self, state: BucketedState, bucket: ArrayLike | None = None) -> Array:
        """Returns int32[]: the number of items in all buckets, or in one."""
        return checked_engine(self, state).select_or_all(bucket).size(state)

    def can_sample(
        self, state: BucketedState, n: ArrayLike = 1, *, bucket: ArrayLike | None = None
    ) -> Array:
        """Returns bool[]: `Buffer.can_sample` for the given bucket, or for any."""
        n = checks.per_row(n, np.int32, "n")
        return checked_engine(self, state).select_or_all(bucket).can_sample(state, n)

    def total_weight(self, state: BucketedState, *, bucket: ArrayLike) -> Array:
        """Returns float32[]: the sum of one bucket's weights."""
        return checked_engine(self, state).select(bucket=bucket).total_weight(state)

    def stats(self, state: BucketedState, bucket: ArrayLike | None = None) -> Stats:
        """Returns the `Stats` of all buckets together, or of one."""
        return checked_engine(self, state).select_or_all(bucket).stats(state)

    @property
    def _engine(self) -> BucketedEngine:
        return BucketedEngine(self.buffer._core, self.num_buckets)
