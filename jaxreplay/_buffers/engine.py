"""The interfaces behind the public buffers.

Every method of a public class is a promise to users. So those classes only check their arguments,
and pass them on to an *engine*, which is also what wrappers, `Stateful` and saving work with.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import jax
import numpy as np
from jax import Array
from typing_extensions import Self

from jaxreplay._backend.jit import compiled, replicated
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import Index, State
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._parts.part import key_for
from jaxreplay._parts.samplers import Sampler
from jaxreplay._parts.views import View
from jaxreplay._storage.storage import Maker

if TYPE_CHECKING:
    from jaxreplay._buffers.core import Core

T = TypeVar("T")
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
            traceable = all(member.store.traceable for _, member in self.plain(state))
            return (whole if traceable else method)(self, state, *args, **options)

        return cast(F, run)

    return decorate


@pytree_dataclass
@dataclass(frozen=True)
class Change:
    """A change to stored items, written once for one buffer. Any wrapper can carry it out.

    Each member runs `step(core, index, target, *values)` for a new index. If the `scope` is the
    table, the step may be given no other part of it. If it is the state, the step takes and gives
    a whole state. If it is the wrapper, the step runs once, on the wrapper's engine and state.
    """

    step: Callable[..., Any] = field(metadata=STATIC)
    # Ids; or flags, which lead with the axes of a wrapper's members; or None, for everything.
    target: Ids | Array | None
    values: tuple[PyTree, ...] = ()  # scalars, or with ids also one per id
    scope: Literal["table", "index", "state", "wrapper"] = field(default="index", metadata=STATIC)

    def aimed_at(self, target: Ids | Array | None) -> "Change":
        return Change(self.step, target, self.values, self.scope)


class Router(abc.ABC):
    """Routes a change to the buffers that hold its items. A pytree of hyperparameters."""

    if TYPE_CHECKING:  # A field of some engines, and a property of others.

        @property
        def core(self) -> "Core":
            """The plain buffer within, which checks arguments."""

    @abc.abstractmethod
    def check(self, state: Any, stack: tuple[int, ...] = ()) -> None:
        """Raises unless `state` is of this buffer, or a stack of such states of this shape."""

    @abc.abstractmethod
    def plain(self, state: Any) -> list[tuple["Core", State]]:
        """Each plain buffer within, and its state or stack of them."""

    @abc.abstractmethod
    def through(self, view: View | None) -> Self:
        """The engine that shows its draws through another view, once that is checked."""

    @abc.abstractmethod
    def sources(self) -> list["Engine"]:
        """Returns an engine for each source of a mix. Any other buffer is its own only source."""

    @abc.abstractmethod
    def change(self, state: Any, change: Change) -> Any: ...

    @abc.abstractmethod
    def get(self, state: Any, ids: Ids, *, window: bool = False) -> Batch:
        """With `window`, the data are the ids of each window's steps, as `Offsets`."""

    @operation()
    def window_ids(self, state: Any, ids: Ids) -> Ids:
        batch = self.get(state, ids, window=True)
        return batch.data.from_ids(batch.ids)

    @abc.abstractmethod
    def size(self, state: Any) -> Array: ...

    @abc.abstractmethod
    def can_sample(self, state: Any, n: Any) -> Array: ...


class Engine(Router):
    """A core, or a stack of equal cores. The methods are the public ones, on checked arguments."""

    @property
    def member_axis(self) -> dict[str, int]:
        """The name and length of the axis of members, if there is one."""
        return {}

    def members(self, state: Any) -> State:
        """The core's state, with that axis."""
        return state

    def plain(self, state: Any) -> list[tuple["Core", State]]:
        return [(self.core, self.members(state))]

    def sources(self) -> list["Engine"]:
        return [self]

    @property
    def can_stage_adds(self) -> bool:
        """Whether an add writes outside any loop, and reads only at the core's `slots_to_read`."""
        return False

    def item_spec(self, state: Any) -> PyTree:
        """Returns the shape and dtype of each field of a row that is added."""
        return self.members(state).like

    def through(self, view: View | None) -> Self:
        wrapper: Any = self
        return self if view is None else dataclasses.replace(wrapper, core=self.core.through(view))

    def settings(self) -> dict[str, Any]:
        """The settings that a state depends on, as JSON. Functions cannot be compared."""
        return self.core.settings() | self.member_axis

    def stores(self, state: Any) -> dict[str, Any]:
        """Each storage by its role. One that is not needed is None."""
        return self.members(state).stores

    def own_arrays(self, state: Any) -> dict[str, Array]:
        """What a checkpoint holds beside the storages and the core's snapshot."""
        return {}

    def assemble(self, index: Index, stores: dict[str, Any], arrays: Any) -> Any:
        """Builds a state from its index, storages and own arrays."""
        return self.core.state_type(index=index, **stores)

    def each(self, fn: Callable[[Any], Array], state: Any) -> Array:
        """`fn` of each member's state, along that axis."""
        return (jax.vmap(fn) if self.member_axis else fn)(self.members(state))

    def fetch(self, state: Any, batch: Batch) -> Batch:
        """Reads the data of a batch that holds only its plan so far."""
        return self.core.fetch(self.members(state), batch)

    def demand(self, state: Any, rows: Rows) -> np.ndarray:
        """On the host: how many slots these rows would need in each member."""
        raise NotImplementedError

    def core_as(self, kind: type[T], method: str) -> T:
        if not isinstance(self.core, kind):
            raise TypeError(f"A {self.core.kind} has no {method}.")
        return self.core

    def at(self, **where: Any) -> Self:
        """The engine that draws from one member, which keywords name."""
        if where:
            raise TypeError(f"unexpected keyword argument {min(where)!r}")
        return self

    def narrowed(self, *members: Any, **where: Any) -> Self:
        """Like `at`, for a method that covers all members unless one is named."""
        if members:
            raise TypeError(f"A {self.core.kind} has no buckets, but got {members[0]!r}.")
        return self.at(**where)

    @abc.abstractmethod
    def init(self, spec: PyTree, empty: Maker) -> Any: ...

    @abc.abstractmethod
    def rows(self, state: Any, items: PyTree, **per_row: Any) -> tuple[Rows, tuple[int, ...]]:
        """Checks the arguments of an add. Also returns the shape along which to pad them."""

    @abc.abstractmethod
    def offer(self, state: Any, rows: Rows, key: Any) -> tuple[Any, Receipt]: ...

    @abc.abstractmethod
    def sample(
        self, state: Any, key: Any, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch: ...

    def take(self, state: Any, key: Any, by: Sampler | None, least: Any, *, n: int) -> Any:
        """Counts a use of up to `n` items, or of none if that would be fewer than `least`."""
        raise NotImplementedError

    def pop(self, state: Any, key: Any, by: Sampler | None, least: Any, *, n: int) -> Any:
        """Removes up to `n` items, or none if that would be fewer than `least`."""
        raise NotImplementedError

    def preview(self, state: Any, key: Any, by: Sampler | None, least: Any, *, n: int) -> Any:
        """Returns an equal state, and the batch that `take` or `pop` would give.

        A distinct draw clears leaves of the tree as it goes. This puts them back, so that a donated
        state needs no copy of the tree.
        """
        raise NotImplementedError

    def find(self, state: Any, items: PyTree, keys: PyTree) -> Batch:
        raise NotImplementedError

    def draw_key(self, state: Any, key: Array | None, by: Sampler | None) -> Array | None:
        """Checks a draw, and returns the key if it needs one."""
        self.core.check_by(by)
        self.core.check_draw(self.members(state).index, by)
        return key_for(by or self.core.sampler, key)

    @abc.abstractmethod
    def contents(self, state: Any) -> Batch: ...

    @abc.abstractmethod
    def total_weight(self, state: Any) -> Array: ...

    @abc.abstractmethod
    def stats(self, state: Any) -> Stats: ...
