"""An array of buffers behind one set of methods."""

from dataclasses import dataclass

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.pytrees import PyTree, description
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.changes import Changeable, Predicate, checked, engine_of
from jaxreplay._buffers.replay import nbytes, offer
from jaxreplay._parts.samplers import Sampler
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._wrappers.buckets import BucketedState, Buckets


@named_scopes
@description("num_buckets")
@dataclass(frozen=True)
class Bucketed(Changeable):
    """`num_buckets` buffers like `buffer`, each with its own capacity, order and uniqueness.

    The methods are those of `Buffer`, with `bucket=` where they concern one bucket. An id knows its
    bucket. Each call is mapped over all buckets with a mask, so it costs `num_buckets` times the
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
        checks.part("buffer", self.buffer, Buffer, "jxr.shuffle(1000)")
        most = checks.MAX_CAPACITY // self.buffer.capacity
        num_buckets = checks.whole_number("num_buckets", self.num_buckets, most=most)
        object.__setattr__(self, "num_buckets", num_buckets)

    @property
    def capacity(self) -> int:
        """The capacity of each bucket."""
        return self.buffer.capacity

    def init(self, example: PyTree) -> BucketedState:
        """A state in which every bucket is empty."""
        return self._engine.init(checks.item_spec(example), DeviceStorage)

    def nbytes(self, example: PyTree) -> int:
        """The bytes that `init(example)` would take."""
        return nbytes(self, example)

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
        return offer(
            self, state, items, key, bucket=bucket, mask=mask, priority=priority, version=version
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
        return offer(
            self, state, items, key, bucket=bucket, mask=mask, priority=priority, version=version
        )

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
        one, n = checked(self, state).at(bucket=bucket), checks.whole_number("n", n)
        return one.sample(state, one.draw_key(state, key, by), by, n=n, replace=replace)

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
        one, n = checked(self, state).at(bucket=bucket), checks.whole_number("n", n)
        return one.pop(state, one.draw_key(state, key, by), by, 0 if partial else n, n=n)

    def pop_ready(
        self, state: BucketedState, key: Array | None, n: int
    ) -> tuple[BucketedState, Array, Batch]:
        """Pops `n` items from the lowest-numbered bucket that can give `n`, and says which.

        If there is none, the bucket is -1, every row is invalid and nothing is removed.
        """
        engine, n = checked(self, state), checks.whole_number("n", n)
        return engine.pop_ready(state, engine.draw_key(state, key, None), n=n)

    def evict(
        self, state: BucketedState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> BucketedState:
        """Removes items from all buckets, by ids or by a predicate of one item."""
        engine = checked(self, state)
        return engine.change(state, changes.evict(engine, state, which, mask))

    def set_version(self, state: BucketedState, version: ArrayLike) -> BucketedState:
        """Sets the current policy version of all buckets, and evicts what is now stale."""
        return checked(self, state).change(state, changes.set_version(version))

    def get(self, state: BucketedState, ids: Ids) -> Batch:
        """The items with these ids, from any buckets."""
        return checked(self, state).get(state, checks.ids(ids))

    def find(
        self, state: BucketedState, items: PyTree = None, *, bucket: ArrayLike, keys: PyTree = None
    ) -> Batch:
        """Looks items or keys up in one bucket."""
        one = checked(self, state).at(bucket=bucket)
        return one.find(state, *one.core.queries(state.buckets, items, keys)[0])

    def contents(self, state: BucketedState, *, bucket: ArrayLike) -> Batch:
        """One bucket's items, oldest first, and then invalid rows."""
        return checked(self, state).at(bucket=bucket).contents(state)

    def size(self, state: BucketedState, bucket: ArrayLike | None = None) -> Array:
        """How many items are stored in all, or in one bucket."""
        return checked(self, state).narrowed(bucket).size(state)

    def can_sample(
        self, state: BucketedState, n: ArrayLike = 1, *, bucket: ArrayLike | None = None
    ) -> Array:
        """Whether some bucket, or the given one, holds `n` items and has something to draw."""
        n = checks.per_row(n, np.int32, "n")
        return checked(self, state).narrowed(bucket).can_sample(state, n)

    def total_weight(self, state: BucketedState, *, bucket: ArrayLike) -> Array:
        """The sum of one bucket's weights."""
        return checked(self, state).at(bucket=bucket).total_weight(state)

    def stats(self, state: BucketedState, bucket: ArrayLike | None = None) -> Stats:
        """The counts of all buckets together, or of one."""
        return checked(self, state).narrowed(bucket).stats(state)

    @property
    def _engine(self) -> Buckets:
        return Buckets(engine_of(self.buffer), self.num_buckets)
