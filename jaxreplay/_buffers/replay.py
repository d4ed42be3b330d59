"""The public methods that `Buffer`, `TrajectoryBuffer` and `Sharded` share."""

import abc
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes
from jaxreplay._buffers.changes import checked
from jaxreplay._buffers.engine import Engine
from jaxreplay._parts.samplers import Sampler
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
        """An empty state for items like `example`: a pytree of arrays, scalars or their specs."""
        return self._engine.init(checks.item_spec(example), DeviceStorage)

    def nbytes(self, example: PyTree) -> int:
        """The bytes that `init(example)` would take. Nothing is allocated."""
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
        """Adds one item, or a batch with one leading axis, as if its rows came one at a time.

        A `Sharded` gives the i-th part of a batch, or of the environments, to shard i.

        Args:
            mask: Rows where it is false are not offered. Like the next two, a scalar or [batch].
            priority: Required where it is a score. Else it defaults to the largest ever added or
                updated, at least 1, so one outlier lifts all later items.
            version: Defaults to the current one.
            key: Needed by `Reservoir` alone.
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
        """`add`, with a receipt that says which rows were accepted, and gives their ids."""
        return offer(self, state, items, key, mask=mask, priority=priority, version=version)

    def sample(
        self,
        state: S,
        key: Array | None,
        n: int,
        *,
        replace: bool = True,
        by: Sampler | None = None,
    ) -> Batch:
        """Draws `n` rows, and changes nothing. Rows that cannot be filled are invalid.

        `by` draws with another sampler for this call, and may cost O(capacity). Ordered samplers
        give distinct items in order, and take `key=None`.
        """
        engine = checked(self, state)
        key, n = engine.draw_key(state, key, by), checks.whole_number("n", n)
        return engine.sample(state, key, by, n=n, replace=replace)

    def set_version(self, state: S, version: ArrayLike) -> S:
        """Sets the current policy version. With `max_staleness`, this evicts what is now stale."""
        return checked(self, state).change(state, changes.set_version(version))

    def get(self, state: S, ids: Ids) -> Batch:
        """The items with these ids. A row is invalid if its item has left."""
        return checked(self, state).get(state, checks.ids(ids))

    def contents(self, state: S) -> Batch:
        """`capacity` rows: the items, oldest first, then invalid rows. Of shards, each in turn."""
        return checked(self, state).contents(state)

    def size(self, state: S) -> Array:
        """How many items are stored."""
        return checked(self, state).size(state)

    def can_sample(self, state: S, n: ArrayLike = 1) -> Array:
        """Whether at least `n` items are stored, and something can be drawn."""
        return checked(self, state).can_sample(state, checks.per_row(n, np.int32, "n"))

    def total_weight(self, state: S) -> Array:
        """The sum of the sampler's weights. `Softmax` and the ordered samplers have none."""
        return checked(self, state).total_weight(state)

    def stats(self, state: S) -> Stats:
        """Counts of what became of every row."""
        return checked(self, state).stats(state)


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
