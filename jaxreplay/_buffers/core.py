"""What the engines of `Buffer` and `TrajectoryBuffer` share.

An operation is compiled steps on the index, which yield slots, between reads and writes of the
storage at those slots.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled, replicated
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.stats import Stats, as_stats
from jaxreplay._buffers.engine import Change, Engine, Rows
from jaxreplay._buffers.state import Index, State
from jaxreplay._index.table import Specs
from jaxreplay._index.tree import Draw
from jaxreplay._parts.part import Part, name_of, saved_form, traits, tree_specs
from jaxreplay._parts.samplers import Oldest, Order, Pool, Sampler, accepts, check_table

F = TypeVar("F", bound=Callable[..., Any])


def operation(*static: str) -> Callable[[F], F]:
    """Compiles a method that takes a state whole, if its storage can be traced."""

    def decorate(method: F) -> F:
        @compiled(*static)
        @functools.wraps(method)
        def whole(self: Any, state: Any, *args: Any, **options: Any) -> Any:
            return method(self, state, *replicated(args), **options)

        @functools.wraps(method)
        def run(self: Any, state: Any, *args: Any, **options: Any) -> Any:
            traceable = not isinstance(state, State) or state.store.traceable
            return (whole if traceable else method)(self, state, *args, **options)

        return cast(F, run)

    return decorate


@dataclass(frozen=True, repr=False)
class Core(Engine):
    """It has the fields of its public class."""

    capacity: int
    sampler: Sampler

    kind: ClassVar[str]  # The name of that class.
    state_type: ClassVar[Any]
    fixed: ClassVar[str]  # The settings that shape a state.

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in values.items()
            if value is not None and value is not False
        ]
        return f"{self.kind}({', '.join(shown)})"

    # What each kind of buffer supplies.

    @property
    @abc.abstractmethod
    def parts(self) -> tuple[Part, ...]:
        """`own_sampler`, and any part that takes a hand in an add."""

    @abc.abstractmethod
    def misfit(self, state: Any) -> bool:
        """Whether a state of this kind and capacity comes from a buffer with other settings."""

    @abc.abstractmethod
    def order(self, index: Index) -> Order:
        """The slots that can be drawn."""

    @abc.abstractmethod
    def plan(self, index: Index, draw: Draw, key: Array | None) -> PyTree:
        """The slots to read for a draw, given the key that made it."""

    @abc.abstractmethod
    def read(self, state: Any, plan: PyTree) -> PyTree: ...

    # Descriptions.

    @property
    def core(self) -> Self:
        return self

    @property
    def own_sampler(self) -> Sampler:
        """The one that really draws."""
        return self.sampler

    @property
    def specs(self) -> Specs:
        return tree_specs(self.capacity, *self.parts)

    @property
    def adds_at_random(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        """All that gives a state its meaning, as JSON. Functions cannot be compared."""
        return {"kind": self.kind, "capacity": self.capacity} | saved_form("sampler", self.sampler)

    # Checks on arguments.

    def check(self, state: Any, stack: tuple[int, ...] = ()) -> None:
        checks.kind_of_state(state, self.state_type)
        table = state.index.table
        if (shape := state.index.version.shape) != stack:
            raise ValueError(f"state is a stack of {shape} states. Use jax.vmap.")
        trees = {name_of(part) for part in self.parts if traits(part).indexed}
        if table.capacity != self.capacity or table.trees.keys() != trees or self.misfit(state):
            raise ValueError(
                f"state comes from a buffer of capacity {table.capacity} that differs in "
                f"{self.fixed} from {self}."
            )

    def check_draw(self, index: Index, by: Sampler | None) -> None:
        """Raises if it can tell, on the host, that a draw from this index would be wrong."""
        if by is None:
            check_table(self.sampler, index.table)

    def per_row(
        self,
        items: PyTree,
        lead: tuple[int, ...],
        *,
        mask: Any = None,
        priority: Any = None,
        version: Any = None,
        **unknown: Any,
    ) -> Rows:
        if unknown:
            raise TypeError(f"add takes mask, priority and version, but got {min(unknown)}=.")
        where = checks.mask(mask, lead)
        if priority is not None:
            priority = self.priorities(priority, "priority", lead, where)
        elif scored := [part for part in self.parts if traits(part).scored]:
            raise ValueError(f"{scored[-1]} goes by each item's score, so add needs priority=.")
        if version is not None:
            version = checks.per_row(version, np.int32, "version", lead)
        return Rows(items, where, priority, version)

    def priorities(self, value: Any, name: str, lead: tuple[int, ...], where: Any) -> Any:
        return checks.priorities(value, name, lead, where=where, signed=traits(self.sampler).signed)

    def add_key(self, key: Array | None) -> Array | None:
        return None

    # Operations.

    @operation("n", "replace")
    def sample(self, state: Any, key: Any, by: Sampler | None, *, n: int, replace: bool) -> Batch:
        return self.fetch(state, self._draw(state.index, key, by, n=n, replace=replace))

    @operation()
    def contents(self, state: Any) -> Batch:
        return self.fetch(state, self._list(state.index))

    @operation()
    def get(self, state: Any, ids: Ids) -> Batch:
        return self.fetch(state, self._locate(state.index, ids))

    @operation()
    def change(self, state: Any, change: Change) -> Any:
        if change.scope == "state":
            return change.step(self, state, change.target, *change.values)
        return dataclasses.replace(state, index=self.reindex(state.index, change))

    @operation()
    def size(self, state: Any) -> Array:
        return state.index.ring.size

    @operation()
    def can_sample(self, state: Any, n: Any) -> Array:
        return (state.index.ring.size >= n) & self.pool(state.index).can_draw()

    @operation()
    def total_weight(self, state: Any) -> Array:
        return self.pool(state.index).total()

    @operation()
    def stats(self, state: Any) -> Stats:
        return as_stats(state.index.table.counts)

    def fetch(self, state: Any, batch: Batch) -> Batch:
        """Reads the data of a batch that holds only its plan so far."""
        return dataclasses.replace(batch, data=self.read(state, batch.data))

    def cast(self, state: Any, rows: Rows) -> tuple[Rows, Array, int]:
        """The items along one axis and in the stored dtypes; which fit those; and how many.

        A single row comes back with a second that is masked out. XLA makes a scatter of one row a
        slice update, which it may repeat inside later reads, and so have to copy the array.
        """
        items, fits = checks.cast_rows(rows.items, state.like)
        if (n := len(fits)) == 1:
            items, fits = jax.tree.map(lambda field: jnp.concatenate([field, field]), (items, fits))
            rows = rows._replace(mask=jnp.ravel(rows.mask) & (iota(2) == 0))
        return rows._replace(items=items), fits, n

    # Steps on the index.

    @compiled()
    def reindex(self, index: Index, change: Change) -> Index:
        return change.step(self, index, change.target, *change.values)

    def vet(self, index: Index, rows: Rows, fits: Array) -> tuple[Rows, Array]:
        """One value per row, with the defaults; and which rows are good."""
        mask, priority, version = (
            jnp.broadcast_to(jnp.ravel(value), fits.shape)
            for value in (
                rows.mask,
                index.table.largest if rows.priority is None else rows.priority,
                index.version if rows.version is None else rows.version,
            )
        )
        priority = priority.astype(jnp.float32)
        version, good = checks.cast(version, jnp.int32)
        if rows.priority is not None or not traits(self.sampler).signed:  # The default is finite.
            good &= accepts(self.sampler, priority, self.capacity)
        return Rows(None, mask, priority, version), good & fits

    def set_version(self, index: Index, version: Array) -> Index:
        return index.having(version=version.astype(jnp.int32))

    def pool(self, index: Index, by: Sampler | None = None) -> Pool:
        sampler = by or self.own_sampler
        nodes = index.table.trees.get(name_of(sampler)) if by is None else None
        return Pool(sampler, index.table, self.order(index), nodes)

    def lawful(self, index: Index, draw: Draw) -> Draw:
        """The draw, less any rows that `check_draw` would have objected to."""
        return draw

    def planned(self, index: Index, draw: Draw, key: Array | None = None) -> Batch:
        return index.table.batch(draw, self.plan(index, draw, key))

    def planned_at(self, index: Index, slot: Array) -> Batch:
        return self.planned(index, Draw.where(index.table.read(slot).live, slot, 1, self.capacity))

    @compiled("n", "replace")
    def _draw(self, index: Index, key: Any, by: Sampler | None, *, n: int, replace: bool) -> Batch:
        pool = self.pool(index, by)
        draw = pool.draw(key, n) if replace else pool.draw_distinct(key, n)[0]
        return self.planned(index, self.lawful(index, draw), key)

    @compiled()
    def _list(self, index: Index) -> Batch:
        no_key: Any = None
        return self.planned(index, self.pool(index, Oldest()).draw(no_key, self.capacity))

    @compiled()
    def _locate(self, index: Index, ids: Ids) -> Batch:
        return self.planned_at(index, index.table.locate(ids))
