"""An engine stands between a public buffer and the cores that do its work.

Every method of a public class is a promise to users. So those classes only check their arguments,
and pass them on to an engine, which is also what `Stateful` and saving work with.

- `Engine` serves one core. For a plain buffer it only forwards, so read `core.py` next.
- A wrapper's engine is a subclass of it. That says where the core's state lies within its own, and
  overrides the methods that it does differently.
- `Router` is the part of `Engine` that also suits `Mixed`, whose cores differ from each other.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding
from typing_extensions import Self

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, PlannedBatch, Receipt
from jaxreplay._base.checks import Shape, Values
from jaxreplay._base.items import count_items
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core, Settings
from jaxreplay._buffers.operation import Change, Query
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import Index, State, Stores
from jaxreplay._buffers.take_and_pop import MinRows, Withdrawal
from jaxreplay._common.pytrees import FieldNames, PyTree, pytree_dataclass
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.view_base import View
from jaxreplay._storage.storage import StorageFactory

S = TypeVar("S")  # The state of the public buffer.
C = TypeVar("C")


class Router(abc.ABC, Generic[S]):
    """Routes each call to the plain buffers within. It is a pytree of their hyperparameters.

    A method that has the name of a public one does what that does, on checked arguments.
    """

    # What lies within.

    @abc.abstractmethod
    def leaf_buffers(self, state: S) -> list[tuple[Core, State]]:
        """Returns each core within, and its state or its stack of states."""

    @abc.abstractmethod
    def sources(self) -> list["Engine[S]"]:
        """Returns an engine for each source of a mix. Any other buffer is its own only source."""

    @abc.abstractmethod
    def split(self, value: PyTree, name: str) -> list[tuple["Engine", PyTree]]:
        """Returns each source as a buffer of its own, with its part of a state or an example."""

    @abc.abstractmethod
    def join(self, per_source: Sequence[PyTree]) -> PyTree:
        """Returns the sources' states or examples in the form that the public buffer takes."""

    @property
    @abc.abstractmethod
    def strictest_sampler(self) -> Sampler:
        """The sampler by which new priorities are checked."""

    @property
    def num_shards(self) -> int:
        """The number of devices over which a batch is split."""
        return 1

    def is_traceable(self, state: S) -> bool:
        """Returns whether an operation on this state can be one program."""
        return all(own.store.traceable for _, own in self.leaf_buffers(state))

    # Checking and narrowing a call.

    @abc.abstractmethod
    def check_state(self, state: S, stack_shape: Shape = ()) -> None:
        """Raises unless `state` is of this buffer, or is a stack of such states of this shape."""

    @abc.abstractmethod
    def check_draw(self, state: S, key: Array | None, by: Sampler | None) -> Array | None:
        """Raises if a draw would be wrong. Returns its key, or None if the sampler needs none."""

    @abc.abstractmethod
    def require_core(self, kind: type[C], method: str) -> C:
        """Returns the one core, or raises `TypeError` if it is of a kind that lacks the method."""

    @abc.abstractmethod
    def with_view(self, view: View | None, *, for_any_draw: bool = True) -> Self:
        """Returns the engine that shows its steps through another view, if one is given."""

    @abc.abstractmethod
    def with_fields(self, fields: FieldNames | None) -> Self:
        """Returns the engine that reads only these checked fields, if any are given."""

    def check_fields(self, state: S, fields: object) -> FieldNames | None:
        """Returns the `fields` of a call as a tuple. Raises for one that its batch lacks."""
        if fields is None:
            return None
        (core, core_state), *_ = self.leaf_buffers(state)  # All sources give rows of one form.
        return checks.field_names(fields, core.field_names(core_state))

    def for_sample(self, state: S, view: View | None, fields: object) -> Self:
        """Returns the engine for a `sample` with these arguments."""
        engine = self.with_view(view)
        return engine.with_fields(engine.check_fields(state, fields))

    def for_get(self, state: S, view: View | None, fields: object) -> Self:
        """Returns the engine for a `get`. With `fields`, its view may need any steps."""
        engine = self.with_view(view, for_any_draw=fields is None)
        return engine.with_fields(engine.check_fields(state, fields))

    @abc.abstractmethod
    def select(self, **where: Any) -> "Router[S]":
        """Returns the engine that reads one bucket or source, which a keyword names."""

    @abc.abstractmethod
    def select_or_all(self, *args: Any, **where: Any) -> "Router[S]":
        """Returns what `select` does, for a method that covers all buckets unless one is named."""

    # Operations.

    @abc.abstractmethod
    def sample(
        self, state: S, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch: ...

    @abc.abstractmethod
    def fetch(self, state: S, planned: PlannedBatch) -> Batch:
        """Returns a batch with its data, given what an operation gave in the planned mode."""

    @abc.abstractmethod
    def get(self, state: S, ids: Ids, query: Query | None = None) -> Batch:
        """Returns the items with these [n] ids, or the answers to a query about them."""

    @abc.abstractmethod
    def change(self, state: S, change: Change) -> S:
        """Returns the state after a change, in each buffer that holds some of its items."""

    @abc.abstractmethod
    def contents(self, state: S) -> Batch: ...

    @abc.abstractmethod
    def size(self, state: S) -> Array: ...

    @abc.abstractmethod
    def can_sample(self, state: S, n: Values) -> Array: ...

    @abc.abstractmethod
    def total_weight(self, state: S) -> Array: ...

    @abc.abstractmethod
    def stats(self, state: S) -> Stats: ...


@pytree_dataclass
@dataclass(frozen=True)
class Engine(Router[S]):
    """Serves one core. A wrapper's *members*, such as its buckets, all have that core."""

    core: Core

    # The argument of a wrapper's `add` that must be given, and that becomes `Rows.route`.
    route_keyword: ClassVar[str | None] = None
    shared_arrays: ClassVar[tuple[str, ...]] = ()  # Those `own_arrays` that no one member has.

    # What lies within.

    def core_state(self, state: S) -> State:
        """Returns the core's state. If there are members, each leaf leads with their axis."""
        return cast(State, state)

    def with_core_state(self, state: S, core_state: State) -> S:
        return cast(S, core_state)

    @property
    def member_axis(self) -> dict[str, int]:
        """The name and the length of the axis of members, if there is one."""
        return {}

    def map_members(self, fn: Callable[[State], Array], state: S) -> Array:
        """Returns `fn` of the core's state, or of each member's along their axis."""
        return fn(self.core_state(state))

    def item_spec(self, state: S) -> PyTree:
        """Returns the shape and dtype of each field of a row that is added."""
        return self.core_state(state).item_spec

    def leaf_buffers(self, state: S) -> list[tuple[Core, State]]:
        return [(self.core, self.core_state(state))]

    def sources(self) -> list["Engine[S]"]:
        return [self]

    def split(self, value: PyTree, name: str) -> list[tuple["Engine", PyTree]]:
        return [(self, value)]

    def join(self, per_source: Sequence[PyTree]) -> PyTree:
        return per_source[0]

    @property
    def strictest_sampler(self) -> Sampler:
        return self.core.sampler

    # Checking and narrowing a call.

    def check_state(self, state: S, stack_shape: Shape = ()) -> None:
        self.core.check_state(self.core_state(state), stack_shape)

    def check_rows(self, state: S, rows: Rows) -> tuple[Rows, Shape]:
        """Returns an add's checked arguments, and the shape along which `Stateful` may pad them."""
        return self.core.check_rows(self.core_state(state), rows)

    def check_queries(
        self, state: S, items: PyTree, keys: PyTree
    ) -> tuple[tuple[PyTree, PyTree], Shape]:
        """Returns the checked arguments of `find`, and their batch shape."""
        core_state: Any = self.core_state(state)
        return self.require_core(BufferCore, "find").check_queries(core_state, items, keys)

    def check_draw(self, state: S, key: Array | None, by: Sampler | None) -> Array | None:
        self.core.check_by(by)
        self.core.check_hyperparameters(self.core_state(state).index, by)
        sampler = by or self.core.sampler
        return sampler._checked_key(key)

    def require_core(self, kind: type[C], method: str) -> C:
        if not isinstance(self.core, kind):
            raise TypeError(f"A {self.core.kind} has no {method}.")
        return self.core

    def with_view(self, view: View | None, *, for_any_draw: bool = True) -> Self:
        if view is None:
            return self
        return dataclasses.replace(self, core=self.core.with_view(view, for_any_draw=for_any_draw))

    def with_fields(self, fields: FieldNames | None) -> Self:
        if fields is None:
            return self
        return dataclasses.replace(self, core=dataclasses.replace(self.core, fields=fields))

    def select(self, **where: Any) -> Self:
        if where:
            raise TypeError(f"unexpected keyword argument {min(where)!r}")
        return self

    def select_or_all(self, *args: Any, **where: Any) -> Self:
        if args:
            raise TypeError(f"A {self.core.kind} has no buckets, but got {args[0]!r}.")
        return self.select(**where)

    # Operations. Each runs the core's on the core's state.

    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> S:
        return self.core.init(item_spec, make_storage)

    def offer(self, state: S, rows: Rows, key: Array | None) -> tuple[S, Receipt]:
        core_state, receipt = self.core.offer(self.core_state(state), rows, key)
        return self.with_core_state(state, core_state), receipt

    def sample(
        self, state: S, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        return self.core.sample(self.core_state(state), key, by, n=n, replace=replace)

    def sample_and_update_index(
        self,
        method: Withdrawal,
        state: S,
        key: Array | None,
        by: Sampler | None,
        min_rows: MinRows,
        *,
        n: int,
    ) -> tuple[S, Batch]:
        """Runs `take`, `pop` or `preview` of `take_and_pop.py`."""
        core_state, batch = method(self.core, self.core_state(state), key, by, min_rows, n=n)
        return self.with_core_state(state, core_state), batch

    def fetch(self, state: S, planned: PlannedBatch) -> Batch:
        return self.core.fetch(self.core_state(state), planned)

    def get(self, state: S, ids: Ids, query: Query | None = None) -> Batch:
        return self.core.get(self.core_state(state), ids, query)

    def find(self, state: S, items: PyTree, keys: PyTree) -> Batch:
        core_state: Any = self.core_state(state)
        return self.require_core(BufferCore, "find").find(core_state, items, keys)

    def change(self, state: S, change: Change) -> S:
        return self.with_core_state(state, self.core.change(self.core_state(state), change))

    def contents(self, state: S) -> Batch:
        return self.core.contents(self.core_state(state))

    def size(self, state: S) -> Array:
        return self.core.size(self.core_state(state))

    def can_sample(self, state: S, n: Values) -> Array:
        return self.core.can_sample(self.core_state(state), n)

    def total_weight(self, state: S) -> Array:
        return self.core.total_weight(self.core_state(state))

    def stats(self, state: S) -> Stats:
        return self.core.stats(self.core_state(state))

    # For `Stateful`.

    @property
    def can_stage_adds(self) -> bool:
        """Whether an add can run in the planned mode."""
        return self.core.can_stage_adds

    def slots_needed(self, state: S, rows: Rows) -> np.ndarray:
        """Returns on the host how many slots checked rows would need, in each member."""
        num_rows = count_items(rows.items, self.item_spec(state))
        return np.broadcast_to(np.ravel(rows.mask), num_rows).sum()

    # For saving.

    def settings(self) -> Settings:
        """Returns the settings that a saved state depends on."""
        return self.core.settings() | self.member_axis

    def stores(self, state: S) -> Stores:
        """Returns all storages of a state, by their roles."""
        return self.core_state(state).stores

    def own_arrays(self, state: S) -> dict[str, Array]:
        """Returns what a checkpoint holds beside the storages and the core's snapshot."""
        return {}

    def member_array_specs(self) -> dict[str, ShapeDtypeStruct]:
        """Returns the shapes that one member has of `own_arrays`, apart from `shared_arrays`."""
        return {}

    def sharding(self, num_stack_axes: int) -> NamedSharding | None:
        """Returns how a stack of states is split over devices, or None if it is on one."""
        return None

    def assemble(self, index: Index, stores: Stores, own_arrays: dict[str, Array]) -> S:
        """Returns the state that is made of these."""
        return self.core.state_type(index=index, **stores)

    # For `resize`.

    @property
    def fixed_shape(self) -> tuple[object, ...]:
        """What `resize` cannot change."""
        return type(self), self.member_axis, self.core.fixed_shape

    def resized(self, state: S, new_core: Core, key: Array | None) -> tuple[S, Array]:
        """Returns a state for `new_core`, and how many priorities that could not take."""
        core_state, num_invalid = self.core.resized(self.core_state(state), new_core, key)
        return self.with_core_state(state, core_state), num_invalid
