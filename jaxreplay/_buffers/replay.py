"""The public methods that the buffers share with each other, and with most wrappers."""

import abc
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes, shaped
from jaxreplay._buffers.changes import Changeable, Predicate, checked
from jaxreplay._buffers.engine import Engine
from jaxreplay._common.pytrees import PyTree
from jaxreplay._parts.samplers import Sampler
from jaxreplay._parts.views import View
from jaxreplay._storage.device import DeviceStorage

S = TypeVar("S")


@named_scopes
class Replay(Generic[S]):
    @property
    @abc.abstractmethod
    def _engine(self) -> Engine: ...

    def __repr__(self) -> str:
        return repr(self._engine).replace(self._engine.core.kind, type(self).__name__, 1)

    def init(self, example: PyTree) -> S:
        """Returns an empty state for items like `example`, a pytree with no batch axis."""
        return self._engine.init(checks.item_spec(example), DeviceStorage.empty)

    def nbytes(self, example: PyTree) -> int:
        """Returns the size of `init(example)` in bytes, without allocating it."""
        return nbytes(self, example)

    def add(
        self,
        state: S,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> S:
        """Returns the state with one item or a batch added, as if its rows came one at a time.

        Args:
            items: One item, or fields of shape [batch, ...]. A `SequenceBuffer` takes [num_envs,
                ...] or [time, num_envs, ...]. A `Sharded` splits the batch or the environments
                evenly over its shards.
            mask: Rows where it is false are skipped. `mask`, `priority` and `version` are scalars
                or have one value per row.
            priority: Required with `DropLowest`, `Softmax`, `Highest` and `Lowest`. Otherwise it
                defaults to the largest priority seen so far, and at least 1.
            version: The policy version. Defaults to a `Rollout`'s `generation_step`, and for any
                other item to the current version.
            key: Only `Reservoir` needs it.
        """
        return offer(self, state, items, key, mask=mask, priority=priority, version=version)[0]

    def offer(
        self,
        state: S,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[S, Receipt]:
        """Like `add`, but returns `(state, receipt)`. The `Receipt` has each row's outcome."""
        return offer(self, state, items, key, mask=mask, priority=priority, version=version)

    def sample(
        self,
        state: S,
        key: Array | None,
        n: int | tuple[int, ...],
        *,
        replace: bool = True,
        by: Sampler | None = None,
        view: View | None = None,
    ) -> Batch:
        """Returns a `Batch` whose fields are [n, ...]. Rows that cannot be filled are invalid.

        Args:
            key: May be None for `Oldest`, `Newest`, `Highest` and `Lowest`, which return distinct
                items in order.
            n: The number of rows, or a shape such as `(20, 256)` for twenty batches of 256. Fields
                then lead with that shape, and each slice along its last axis is a batch of its own.
            by: Another sampler, for this call only. It may cost O(capacity).
            view: Another view of a trajectory buffer, for this call only. It must not need more
                steps before or after the sampled one than the buffer's own view.
        """
        engine = checked(self, state).through(view)
        key = engine.draw_key(state, key, by)
        return shaped.sample(engine, state, key, by, shape=checks.batch_shape(n), replace=replace)

    def set_version(self, state: S, version: ArrayLike) -> S:
        """Returns the state with a new current policy version, and with stale items evicted."""
        return checked(self, state).change(state, changes.set_version(version))

    def get(self, state: S, ids: Ids, *, view: View | None = None) -> Batch:
        """Returns a `Batch` with one row per id. A row is invalid if its item was removed."""
        return checked(self, state).through(view).get(state, checks.ids(ids))

    def contents(self, state: S) -> Batch:
        """Returns a `Batch` of `capacity` rows: the items, oldest first, then invalid rows."""
        return checked(self, state).contents(state)

    def size(self, state: S) -> Array:
        """Returns int32[]: the number of stored items."""
        return checked(self, state).size(state)

    def can_sample(self, state: S, n: ArrayLike = 1) -> Array:
        """Returns bool[]: whether at least `n` items are stored, and one can be sampled."""
        return checked(self, state).can_sample(state, checks.per_row(n, np.int32, "n"))

    def total_weight(self, state: S) -> Array:
        """Returns float32[]: the sum of the weights. Raises for `Softmax` and ordered samplers."""
        return checked(self, state).total_weight(state)

    def stats(self, state: S) -> Stats:
        """Returns `Stats`: how many rows were added, refused and removed."""
        return checked(self, state).stats(state)


@named_scopes
class Taking(Replay[S]):
    def take(
        self,
        state: S,
        key: Array | None,
        n: int,
        *,
        by: Sampler | None = None,
        partial: bool = True,
        view: View | None = None,
    ) -> tuple[S, Batch]:
        """Samples up to `n` distinct items, and counts one use of each.

        Returns `(state, batch)`, with `n` rows of which the unfilled are invalid. With
        `partial=False`, it takes `n` items or none. It needs `sampler=LeastUsed()` or `max_uses`.
        An item is removed on its `max_uses`-th use, and counted as `popped`.
        """
        return take(checked(self, state).through(view), state, key, n, by, partial)


@named_scopes
class Removing(Taking[S], Changeable):
    """The methods of a `Buffer` that trajectory and sequence buffers lack."""

    def pop(
        self,
        state: S,
        key: Array | None,
        n: int,
        *,
        partial: bool = True,
        by: Sampler | None = None,
    ) -> tuple[S, Batch]:
        """Samples up to `n` distinct items, and removes them.

        Returns `(state, batch)`, with `n` rows of which the unfilled are invalid. With
        `partial=False`, it removes `n` items or none.
        """
        return pop(checked(self, state), state, key, n, by, partial)

    def evict(self, state: S, which: Ids | Predicate, *, mask: ArrayLike | None = None) -> S:
        """Returns the state without the items with ids `which`, or where `which(item)` is true.

        `mask` is a scalar, or one flag per id. This costs O(capacity).
        """
        engine = checked(self, state)
        return engine.change(state, changes.evict(engine, state, which, mask))

    def find(self, state: S, items: PyTree = None, *, keys: PyTree = None) -> Batch:
        """Returns a `Batch` with one row per query: its stored duplicate, or an invalid row.

        This needs `unique`. Query by `items`, or by `keys`, which are results of that function.
        """
        engine = checked(self, state)
        return engine.find(state, *changes.queries(engine, state, items, keys)[0])


def pop(engine: Engine, state: Any, key: Any, n: int, by: Sampler | None, partial: bool) -> Any:
    n = checks.whole_number("n", n)
    return engine.pop(state, engine.draw_key(state, key, by), by, 0 if partial else n, n=n)


def take(engine: Engine, state: Any, key: Any, n: int, by: Sampler | None, partial: bool) -> Any:
    engine.core.check_uses("take")
    key, n = engine.draw_key(state, key, by), checks.whole_number("n", n)
    return engine.take(state, key, by, 0 if partial else n, n=n)


def offer(buffer: Any, state: Any, items: PyTree, key: Any, **per_row: Any) -> Any:
    engine = checked(buffer, state)
    return engine.offer(state, engine.rows(state, items, **per_row)[0], engine.core.add_key(key))


def nbytes(buffer: Any, example: PyTree) -> int:
    state = jax.eval_shape(buffer.init, checks.item_spec(example))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def check_common(buffer: Any) -> None:
    """Checks the `capacity` and `sampler` of a new buffer."""
    capacity = checks.whole_number("capacity", buffer.capacity, most=checks.MAX_CAPACITY)
    object.__setattr__(buffer, "capacity", capacity)
    checks.part("sampler", buffer.sampler, Sampler, "jxr.Uniform()")
