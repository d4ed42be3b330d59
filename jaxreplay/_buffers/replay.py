"""The public methods that the buffers share with each other, and with most wrappers.

Each one checks its arguments in Python, and then calls the buffer's *engine* (`engine.py`). That
passes the call on to the *core* (`core.py`), which does the work.
"""

import abc
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.items import item_spec_of
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes, queries, take_and_pop
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.eviction import Predicate
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.shaped import sample_shaped
from jaxreplay._common.pytrees import PyTree
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.view_base import View
from jaxreplay._storage.device import DeviceStorage

S = TypeVar("S")
E = TypeVar("E", bound=Router, covariant=True)


@named_scopes
class SupportsUpdate(abc.ABC):
    """The public methods that every buffer and wrapper has."""

    @property
    @abc.abstractmethod
    def _engine(self) -> Router: ...

    def get(
        self,
        state: PyTree,
        ids: Ids,
        *,
        view: View | None = None,
        fields: Sequence[str] | None = None,
    ) -> Batch:
        """Returns a `Batch` whose fields lead with the shape of `ids`, which may be any.

        A row is invalid if its item was removed, or if it is a step that cannot be sampled now.
        With `fields`, as in `sample`, a step is valid wherever those fields are stored, and `view`
        may need more steps than the buffer's own.
        """
        engine = checked_engine(self, state).for_get(state, view, fields)
        return queries.get(engine, state, checks.ids(ids))

    def update_priorities(
        self, state: S, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> S:
        """Returns the state with new priorities. Ids of items that were removed are ignored.

        `ids` may have any shape, and `priorities` and `mask` are scalars or have that shape. If an
        id repeats, the largest priority wins.
        """
        engine = checked_engine(self, state)
        return engine.change(state, changes.update_priorities(engine, ids, priorities, mask))

    def update_items(
        self, state: S, ids: Ids, items: PyTree, *, mask: ArrayLike | None = None
    ) -> S:
        """Returns the state with fields of stored items overwritten.

        Priorities, versions and ages do not change. Ids of removed items are ignored, and if an id
        repeats, the last row wins. A buffer with `unique` does not support this.

        Args:
            ids: Any shape, such as [n], or [n, time] from `window_ids`.
            items: Each field starts with that shape. Fields that are omitted or None keep their
                values. In a `Step`, only `action`, `reward` and `extras` can be written.
            mask: A scalar, or one flag per id.

        >>> buffer = jxr.fifo(4)
        >>> state, receipt = buffer.offer(buffer.init({"a": 0, "b": 0}), {"a": [1, 2], "b": [3, 4]})
        >>> state = buffer.update_items(state, receipt.ids, {"b": [30, 40]})
        >>> {name: rows.tolist() for name, rows in buffer.get(state, receipt.ids).data.items()}
        {'a': [1, 2], 'b': [30, 40]}
        """
        engine = checked_engine(self, state)
        return engine.change(state, changes.update_items(engine, state, ids, items, mask))

    def reweigh(self, state: S) -> S:
        """Returns the state with weights for this buffer's `alpha` or `temperature`. O(capacity).

        >>> old, new = jxr.prioritized(4, alpha=1, epsilon=0), jxr.prioritized(4, 0.5, 0)
        >>> state = old.add(old.init(0), jnp.arange(2), priority=[9, 16])
        >>> float(new.total_weight(state)), float(new.total_weight(new.reweigh(state)))
        (25.0, 7.0)
        """
        return checked_engine(self, state).change(state, changes.reweigh())


AnyBuffer = SupportsUpdate  # The type of an argument that may be any buffer or wrapper.


@named_scopes
class SupportsWindows(SupportsUpdate):
    """The public method of the buffers that can sample windows."""

    def window_ids(self, state: PyTree, ids: Ids, *, view: View | None = None) -> Ids:
        """Returns `Ids` of shape [n, time]: every step of these windows, burn-in included.

        Padding has null ids, as does a whole window that can no longer be sampled. If you sampled
        with `view=`, pass the same view.
        """
        engine = checked_engine(self, state).with_view(view)
        return queries.window_ids(engine, state, checks.ids(ids))


@named_scopes
class SupportsEpisodes(SupportsWindows):
    """The public methods of a `TrajectoryBuffer`, and of the wrappers that may hold one."""

    def steps_left(self, state: PyTree, ids: Ids) -> Array:
        """Returns int32 in the shape of `ids`: how many later steps of the episode are stored.

        It is 0 for a null id, and for that of a step which was overwritten.
        """
        return queries.steps_left(checked_engine(self, state), state, checks.ids(ids))

    def shift(self, state: PyTree, ids: Ids, offset: ArrayLike) -> Ids:
        """Returns the ids of the steps `offset` later in the same episode, or earlier if negative.

        `offset` is a scalar, or has the shape of `ids` and any further axes. Where no such step is
        stored, the id is null.

        >>> buffer = jxr.TrajectoryBuffer(10)
        >>> state = buffer.init(jxr.Step(0, 0, 0.0, 0, False, False))
        >>> state, first = buffer.offer(state, jxr.Step(7, 0, 0.0, 8, False, False))
        >>> state = buffer.add(state, jxr.Step(8, 0, 0.0, 9, False, True))
        >>> later = buffer.get(state, buffer.shift(state, first.ids, [[0, 1, 2]]), fields=["obs"])
        >>> later.data.obs.tolist(), later.valid.tolist()
        ([[7, 8, 0]], [[True, True, False]])
        """
        ids = checks.ids(ids)
        offset = queries.checked_offset(ids, offset)
        return queries.shift(checked_engine(self, state), state, ids, offset)


@named_scopes
class Replay(SupportsUpdate, Generic[S]):
    """`init`, `add`, `sample` and the other methods that every plain buffer has."""

    @property
    @abc.abstractmethod
    def _engine(self) -> Engine[S]: ...

    def __repr__(self) -> str:
        core = self._engine.core
        return repr(core).replace(core.kind, type(self).__name__, 1)

    def init(self, example: PyTree) -> S:
        """Returns an empty state for items like `example`, a pytree with no batch axis."""
        return self._engine.init(item_spec_of(example), DeviceStorage.empty)

    def nbytes(self, example: PyTree) -> int:
        """Returns the size of `init(example)` in bytes, without allocating it."""
        return state_nbytes(self._engine, example)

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

        A bad Python or NumPy value, such as a NaN priority, raises. If it is a JAX value, its row
        is refused instead: see `offer` and `stats`.

        Args:
            items: One item, or fields of shape [batch, ...].
            mask: Rows where it is false are skipped. `mask`, `priority` and `version` are scalars
                or have one value per row.
            priority: Required with `DropLowest`, `Softmax`, `Highest` and `Lowest`. Otherwise it
                defaults to the largest priority ever stored, and at least 1.
            version: The policy version. Defaults to a `Rollout`'s `generation_step`, and for any
                other item to the current version.
            key: Only `Reservoir` needs it.
        """
        state, _ = check_and_offer(self._engine, state, Rows(items, mask, priority, version), key)
        return state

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
        return check_and_offer(self._engine, state, Rows(items, mask, priority, version), key)

    def sample(
        self,
        state: S,
        key: Array | None,
        n: int | tuple[int, ...],
        *,
        replace: bool = True,
        by: Sampler | None = None,
        view: View | None = None,
        fields: Sequence[str] | None = None,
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
            fields: The top-level fields of `data` to read, such as `["obs"]`. The others are None.
        """
        engine = checked_engine(self, state).for_sample(state, view, fields)
        key = engine.check_draw(state, key, by)
        return sample_shaped(engine, state, key, by, shape=checks.sample_shape(n), replace=replace)

    def set_version(self, state: S, version: ArrayLike) -> S:
        """Returns the state with a new current policy version, and with stale items evicted."""
        return checked_engine(self, state).change(state, changes.set_version(version))

    def contents(self, state: S) -> Batch:
        """Returns a `Batch` of `capacity` rows: the items, oldest first, then invalid rows."""
        return checked_engine(self, state).contents(state)

    def size(self, state: S) -> Array:
        """Returns int32[]: the number of stored items."""
        return checked_engine(self, state).size(state)

    def can_sample(self, state: S, n: ArrayLike = 1) -> Array:
        """Returns bool[]: whether at least `n` items are stored, and one can be sampled."""
        return checked_engine(self, state).can_sample(state, checks.per_row(n, np.int32, "n"))

    def total_weight(self, state: S) -> Array:
        """Returns float32[]: the sum of the weights. Raises for `Softmax` and ordered samplers."""
        return checked_engine(self, state).total_weight(state)

    def stats(self, state: S) -> Stats:
        """Returns `Stats`: how many rows were added, refused and removed."""
        return checked_engine(self, state).stats(state)


@named_scopes
class SupportsEnv(Replay[S]):
    """The `add` and `offer` of the buffers in which each environment has a stream of its own."""

    def add(
        self,
        state: S,
        items: PyTree,
        *,
        env: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> S:
        """Returns the state with items added, of shape [num_envs, ...] or [time, num_envs, ...].

        A `Sharded` splits the environments, or the rows of a `Buffer`, evenly over its shards. The
        other arguments are those of `Buffer.add`.

        Args:
            env: One environment, to which alone the items go. They are then one item, or [time,
                ...]. It may also be one environment for each of [n, ...] items.
        """
        rows = Rows(items, mask, priority, version, route=env)
        state, _ = check_and_offer(self._engine, state, rows, key)
        return state

    def offer(
        self,
        state: S,
        items: PyTree,
        *,
        env: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[S, Receipt]:
        """Like `add`, but returns `(state, receipt)`. The `Receipt` has each row's outcome."""
        rows = Rows(items, mask, priority, version, route=env)
        return check_and_offer(self._engine, state, rows, key)


@named_scopes
class SupportsTake(Replay[S]):
    """The method of the buffers that can count each item's uses."""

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
        engine = checked_engine(self, state).with_view(view)
        return check_and_take(engine, state, key, n, by, partial)


@named_scopes
class SupportsPop(SupportsTake[S]):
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
        return check_and_pop(checked_engine(self, state), state, key, n, by, partial)

    def evict(self, state: S, which: Ids | Predicate, *, mask: ArrayLike | None = None) -> S:
        """Returns the state without the items with ids `which`, or where `which(item)` is true.

        `mask` is a scalar, or one flag per id. This costs O(capacity).
        """
        engine = checked_engine(self, state)
        return engine.change(state, changes.evict(engine, state, which, mask))

    def find(self, state: S, items: PyTree = None, *, keys: PyTree = None) -> Batch:
        """Returns a `Batch` with one row per query: its stored duplicate, or an invalid row.

        This needs `unique`. Query by `items`, or by `keys`, which are results of that function.
        """
        return check_and_find(checked_engine(self, state), state, items, keys)


# Helpers of the methods above. `Bucketed`, whose signatures differ, calls them too.


class _HasEngine(Protocol[E]):
    @property
    def _engine(self) -> E: ...


def checked_engine(buffer: _HasEngine[E], state: PyTree) -> E:
    """Returns the buffer's engine, after checking that the state belongs to it."""
    engine = buffer._engine
    engine.check_state(state)
    return engine


def check_and_offer(
    engine: Engine[S], state: S, rows: Rows, key: Array | None
) -> tuple[S, Receipt]:
    engine.check_state(state)
    rows, _ = engine.check_rows(state, rows)
    key = engine.core.rules.overflow._checked_key(key)
    return engine.offer(state, rows, key)


def check_and_take(
    engine: Engine[S], state: S, key: Array | None, n: int, by: Sampler | None, partial: bool
) -> tuple[S, Batch]:
    engine.core.check_counts_uses("take")
    key = engine.check_draw(state, key, by)
    n = checks.whole_number("n", n)
    min_rows = 0 if partial else n
    return engine.sample_and_update_index(take_and_pop.take, state, key, by, min_rows, n=n)


def check_and_pop(
    engine: Engine[S], state: S, key: Array | None, n: int, by: Sampler | None, partial: bool
) -> tuple[S, Batch]:
    n = checks.whole_number("n", n)
    key = engine.check_draw(state, key, by)
    min_rows = 0 if partial else n
    return engine.sample_and_update_index(take_and_pop.pop, state, key, by, min_rows, n=n)


def check_and_find(engine: Engine[S], state: S, items: PyTree, keys: PyTree) -> Batch:
    (items, keys), _ = engine.check_queries(state, items, keys)
    return engine.find(state, items, keys)


def state_nbytes(engine: Engine, example: PyTree) -> int:
    """Returns the size of an empty state in bytes, without allocating it."""
    item_spec = item_spec_of(example)
    state = jax.eval_shape(lambda: engine.init(item_spec, DeviceStorage.empty))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def check_capacity_and_sampler(capacity: int, sampler: Sampler) -> int:
    """Checks two arguments that every plain buffer has, and returns the capacity as an int."""
    capacity = checks.whole_number("capacity", capacity, most=checks.MAX_CAPACITY)
    checks.part("sampler", sampler, Sampler, "jxr.Uniform()")
    return capacity
