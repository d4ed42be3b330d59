"""The interfaces behind the public buffers.

Every method of a public class is a promise to users. So those classes only check their arguments,
and pass them on to an *engine*, which is also what wrappers, `Stateful` and saving work with.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar

import jax
from jax import Array

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.pytrees import PyTree, description
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.state import State
from jaxreplay._parts.part import key_for
from jaxreplay._parts.samplers import Sampler
from jaxreplay._storage.storage import Storage

if TYPE_CHECKING:
    from jaxreplay._buffers.core import Core

T = TypeVar("T")


class Rows(NamedTuple):
    """The checked arguments of an add. All but the items are scalars, or have one value per row."""

    items: PyTree
    mask: Any
    priority: Any  # None for the default, as is the version
    version: Any
    route: Any = None  # where a wrapper sends each row


@description("step", "scope")
@dataclass(frozen=True)
class Change:
    """A change to stored items, written once for one buffer. Any wrapper can carry it out.

    Each member runs `step(core, index, target, *values)` for a new index. If the `scope` is the
    table, the step may be given no other part of it. If it is the state, the step takes and gives
    a whole state.
    """

    step: Callable[..., Any]
    # Ids; or flags, which lead with the axes of a wrapper's members; or None, for everything.
    target: Ids | Array | None
    values: tuple[PyTree, ...] = ()  # scalars, or with ids also one per id
    scope: Literal["table", "index", "state"] = "index"

    def aimed_at(self, target: Ids | Array | None) -> "Change":
        return Change(self.step, target, self.values, self.scope)


class Router(abc.ABC):
    """Brings a change to the buffers that hold its items. A pytree of hyperparameters."""

    if TYPE_CHECKING:  # A field of some engines, and a property of others.

        @property
        def core(self) -> "Core":
            """The plain buffer within, which checks arguments."""

    @abc.abstractmethod
    def check(self, state: Any, stack: tuple[int, ...] = ()) -> None:
        """Raises unless `state` is of this buffer, or a stack of such states of this shape."""

    @abc.abstractmethod
    def change(self, state: Any, change: Change) -> Any: ...

    @abc.abstractmethod
    def size(self, state: Any) -> Array: ...

    @abc.abstractmethod
    def can_sample(self, state: Any, n: Any) -> Array: ...


class Engine(Router):
    """A core, or a stack of like ones. The methods are the public ones, on checked arguments."""

    @property
    def member_axis(self) -> dict[str, int]:
        """The name and length of the axis of members, if there is one."""
        return {}

    def members(self, state: Any) -> State:
        """The core's state, with that axis."""
        return state

    def each(self, fn: Callable[[Any], Array], state: Any) -> Array:
        """`fn` of each member's state, along that axis."""
        return jax.vmap(fn)(self.members(state)) if self.member_axis else fn(state)

    def core_as(self, kind: type[T], method: str) -> T:
        if not isinstance(self.core, kind):
            raise TypeError(f"A {self.core.kind} has no {method}.")
        return self.core

    def at(self, **where: Any) -> Self:
        """The engine that draws from one member, which keywords name."""
        if where:
            raise TypeError(f"unexpected keyword argument {min(where)!r}")
        return self

    @abc.abstractmethod
    def init(self, spec: PyTree, storage: type[Storage]) -> Any: ...

    @abc.abstractmethod
    def rows(self, state: Any, items: PyTree, **per_row: Any) -> tuple[Rows, tuple[int, ...]]:
        """Checks the arguments of an add. Also gives the shape along which they may be padded."""

    @abc.abstractmethod
    def offer(self, state: Any, rows: Rows, key: Any) -> tuple[Any, Receipt]: ...

    @abc.abstractmethod
    def sample(
        self, state: Any, key: Any, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch: ...

    def draw_key(self, state: Any, key: Array | None, by: Sampler | None) -> Array | None:
        """Checks a draw, and gives the key if it needs one."""
        if by is not None:
            checks.part("by", by, Sampler, "jxr.Highest()")
        self.core.check_draw(self.members(state).index, by)
        return key_for(by or self.core.sampler, key)

    @abc.abstractmethod
    def contents(self, state: Any) -> Batch: ...

    @abc.abstractmethod
    def get(self, state: Any, ids: Ids) -> Batch: ...

    @abc.abstractmethod
    def total_weight(self, state: Any) -> Array: ...

    @abc.abstractmethod
    def stats(self, state: Any) -> Stats: ...
