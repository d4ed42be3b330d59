"""The verbs that `Buffer` and `TrajectoryBuffer` share: all that needs only the table of slots."""

import abc
import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import _checks, _state
from jaxreplay._backend.indexing import iota
from jaxreplay._batch import Batch, Ids
from jaxreplay._jax import PyTree, compiled
from jaxreplay._samplers import Oldest, Order, Pool, Sampler, Uniform
from jaxreplay._slots import SlotTable
from jaxreplay._state import BufferState, TrajectoryState
from jaxreplay._stats import Stats, as_stats
from jaxreplay._tree import Draw

State = TypeVar("State", BufferState, TrajectoryState)


class Rows(NamedTuple):
    """The checked arguments of an add. All but the items are scalars, or have a value a row."""

    items: PyTree
    mask: Any
    priority: Any  # None for the default, as is the version
    version: Any


@dataclass(frozen=True, repr=False)
class Replay(abc.ABC, Generic[State]):
    capacity: int
    _: KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)

    def __post_init__(self) -> None:
        capacity = _checks.whole_number("capacity", self.capacity, most=_checks.MAX_CAPACITY)
        object.__setattr__(self, "capacity", capacity)
        _checks.part("sampler", self.sampler, Sampler, "jxr.Uniform()")

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in values.items()
            if value is not None and value is not False
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def nbytes(self, example: PyTree) -> int:
        """The bytes that `init(example)` would take. Nothing is allocated."""
        return _state.nbytes(self, example)

    def sample(
        self,
        state: State,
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
        self._check(state)
        key, n = self._draw_arguments(key, n, by)
        return self._sample(state, key, by, n=n, replace=replace)

    def update_priorities(
        self, state: State, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> State:
        """Sets the priorities of the items that are still stored. Of repeats, the largest wins."""
        self._check(state)
        return self._update(state, *self._updates(ids, priorities, mask))

    def set_version(self, state: State, version: ArrayLike) -> State:
        """Sets the current policy version. With `max_staleness`, this evicts what is now stale."""
        self._check(state)
        return self._set_version(state, _checks.per_row(version, np.int32, "version"))

    def get(self, state: State, ids: Ids) -> Batch:
        """The items with these ids. A row is invalid if its item has left."""
        self._check(state)
        return self._get(state, _checks.ids(ids))

    def contents(self, state: State) -> Batch:
        """`capacity` rows: the stored items, oldest first, and then invalid rows."""
        return self.sample(state, None, self.capacity, by=Oldest())

    def size(self, state: State) -> Array:
        """How many items are stored."""
        self._check(state)
        return self._size(state)

    def can_sample(self, state: State, n: ArrayLike = 1) -> Array:
        """Whether at least `n` items are stored, and something can be drawn."""
        self._check(state)
        return self._can_sample(state, _checks.per_row(n, np.int32, "n"))

    def total_weight(self, state: State) -> Array:
        """The sum of the sampler's weights. `Softmax` and the ordered samplers have none."""
        self._check(state)
        return self._total_weight(state)

    def stats(self, state: State) -> Stats:
        """Counts of what became of every row."""
        self._check(state)
        return self._stats(state)

    # What each kind of buffer supplies.

    @property
    @abc.abstractmethod
    def _table(self) -> SlotTable: ...

    @abc.abstractmethod
    def _check(self, state: State) -> None:
        """Raises unless `state` is of this buffer."""

    @abc.abstractmethod
    def _order(self, state: State) -> Order:
        """The slots that can be drawn."""

    @abc.abstractmethod
    def _read(self, state: State, draw: Draw, key: Array | None) -> PyTree:
        """The data of a draw, given the key that made it."""

    @property
    def _sampler(self) -> Sampler:
        return self.sampler

    # Checks on arguments, which the wrappers use too.

    def _per_row(
        self, items: PyTree, lead: tuple[int, ...], mask: Any, priority: Any, version: Any
    ) -> Rows:
        where = _checks.mask(mask, lead)
        if priority is not None:
            priority = self._priorities(priority, "priority", lead, where)
        elif scored := [part for part in self._table.parts if part._scored]:
            raise ValueError(f"{scored[-1]} goes by each item's score, so add needs priority=.")
        if version is not None:
            version = _checks.per_row(version, np.int32, "version", lead)
        return Rows(items, where, priority, version)

    def _updates(
        self, ids: Ids, priorities: ArrayLike, mask: ArrayLike | None
    ) -> tuple[Ids, Any, Any]:
        ids = _checks.ids(ids)
        where = _checks.mask(mask, ids.slot.shape)
        return ids, self._priorities(priorities, "priorities", ids.slot.shape, where), where

    def _priorities(self, value: Any, name: str, lead: tuple[int, ...], where: Any) -> Any:
        return _checks.priorities(value, name, lead, where=where, signed=self.sampler._signed)

    def _draw_arguments(self, key: Array | None, n: int, by: Sampler | None) -> tuple[Any, int]:
        if by is not None:
            _checks.part("by", by, Sampler, "jxr.Highest()")
        return _checks.key_for(by or self.sampler, key), _checks.whole_number("n", n)

    # The compiled verbs, on checked arguments.

    def _vet(self, state: State, rows: Rows) -> tuple[Rows, Array, int]:
        """The rows along one axis, with defaults and stored dtypes; which are good; and how many.

        A single row comes back with a second that is masked out. XLA makes a scatter of one row a
        slice update, which it may repeat inside later reads, and so have to copy the array.
        """
        items, good = _checks.cast_rows(rows.items, state.like)
        mask, priority, version = (
            jnp.broadcast_to(jnp.ravel(value), good.shape)
            for value in (
                rows.mask,
                state.books.largest if rows.priority is None else rows.priority,
                state.version if rows.version is None else rows.version,
            )
        )
        priority = priority.astype(jnp.float32)
        version, fits = _checks.cast(version, jnp.int32)
        good &= fits
        if rows.priority is not None or not self.sampler._signed:  # The default is finite.
            good &= self.sampler._accepts(priority, self.capacity)
        rows = Rows(items, mask, priority, version)
        if len(good) != 1:
            return rows, good, len(good)
        rows, good = jax.tree.map(lambda field: jnp.concatenate([field, field]), (rows, good))
        return rows._replace(mask=rows.mask & (iota(2) == 0)), good, 1

    @compiled("n", "replace")
    def _sample(
        self, state: State, key: Any, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        sampler, pool = self._pool(state, by)
        draw = sampler._draw(pool, key, n) if replace else sampler._draw_distinct(pool, key, n)[0]
        return self._batch(state, draw, key)

    @compiled()
    def _update(self, state: State, ids: Ids, priority: Any, mask: Any) -> State:
        priority = jnp.broadcast_to(priority, ids.slot.shape).astype(jnp.float32)
        good = self.sampler._accepts(priority, self.capacity)
        books = self._table.update(state.books, ids, priority, mask, good)
        return dataclasses.replace(state, books=books)

    @compiled()
    def _set_version(self, state: State, version: Any) -> State:
        return dataclasses.replace(state, version=version.astype(jnp.int32))

    @compiled()
    def _get(self, state: State, ids: Ids) -> Batch:
        return self._batch_at(state, state.books.locate(ids))

    @compiled()
    def _size(self, state: State) -> Array:
        return state.size

    @compiled()
    def _can_sample(self, state: State, n: Any) -> Array:
        sampler, pool = self._pool(state, None)
        return (state.size >= n) & sampler._can_draw(pool)

    @compiled()
    def _total_weight(self, state: State) -> Array:
        sampler, pool = self._pool(state, None)
        return sampler._total(pool)

    @compiled()
    def _stats(self, state: State) -> Stats:
        return as_stats(state.books.counts)

    def _pool(self, state: State, by: Sampler | None) -> tuple[Sampler, Pool]:
        nodes = state.books.tree(self._sampler) if by is None else None
        return by or self._sampler, Pool(state.books, self._order(state), nodes)

    def _batch(self, state: State, draw: Draw, key: Array | None = None) -> Batch:
        return state.books.batch(draw, self._read(state, draw, key))

    def _batch_at(self, state: State, slot: Array) -> Batch:
        return self._batch(state, Draw.where(state.books.read(slot).live, slot, 1, self.capacity))
