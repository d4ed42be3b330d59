"""Operations: the methods that take a whole state, and run in one of three modes.

An operation is written once. It alternates between compiled work on the index, which gives slots,
and reads or writes of the storage at those slots. The state's storage decides how it runs:

| Mode     | The storage is                | The operation                                       |
|----------|-------------------------------|-----------------------------------------------------|
| Compiled | A `DeviceStorage`             | Is one program, with its reads and writes.          |
| Planned  | A stand-in for one on the     | Is one program that touches no item. A sample gives |
|          | host: `PlaceholderStorage` or | a `PlannedBatch`, and an add lists its writes. The  |
|          | `StagedStorage`               | host then reads or writes those rows.               |
| Stepwise | On the host: `ColumnStorage`  | Runs in Python. Each piece of work on the index is  |
|          | or `StackedStorage`           | a program, and the storage works between those.     |

The pure methods always run compiled. `Stateful` uses the other two for items on the host: planned
where it can, and stepwise where items must move midway, as in an add with `unique`.

This is why each method that works on the index has its own `@compiled`, and why those of an add
donate the index. Within a larger program, neither has any effect.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, cast

from jax import Array

from jaxreplay._backend.jit import compiled, replicated
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass

F = TypeVar("F", bound=Callable[..., Any])

Target = Ids | Array | None


class _CoreOrEngine(Protocol):
    def is_traceable(self, state: PyTree) -> bool: ...


def operation(*static: str) -> Callable[[F], F]:
    """Returns a decorator for a function of `(core or engine, state, ...)`.

    It compiles the function, with the named arguments static, unless it must run stepwise.
    """

    def decorate(method: F) -> F:
        @compiled(*static)
        @functools.wraps(method)
        def as_one_program(owner: _CoreOrEngine, state: PyTree, *args: Any, **options: Any) -> Any:
            return method(owner, state, *replicated(args), **options)

        @functools.wraps(method)
        def run(owner: _CoreOrEngine, state: PyTree, *args: Any, **options: Any) -> Any:
            if owner.is_traceable(state):
                return as_one_program(owner, state, *args, **options)
            return method(owner, state, *args, **options)

        return cast(F, run)

    return decorate


@pytree_dataclass
@dataclass(frozen=True)
class Change:
    """An operation that changes stored items, written for one buffer. Any wrapper can route it.

    Attributes:
        step: What each buffer runs. See `scope`.
        target: The items to change. These are ids; or a flag for each slot or environment, which
            leads with the axis of a wrapper's members; or None, for all of them.
        values: More arguments. Each is a scalar, or with ids may have one value for each.
        scope: For "index", `step(core, index, target, *values)` returns a new index. For "state",
            it takes and returns the core's whole state, since it moves items. For "wrapper", it
            runs only once, on the wrapper's engine and state.
    """

    step: Callable[..., PyTree] = field(metadata=STATIC)
    target: Target
    values: tuple[PyTree, ...] = ()
    scope: Literal["index", "state", "wrapper"] = field(default="index", metadata=STATIC)

    def with_target(self, target: Target) -> "Change":
        return Change(self.step, target, self.values, self.scope)


@pytree_dataclass
@dataclass(frozen=True)
class Query:
    """A question about the items with some ids, which a buffer answers from its index alone.

    Attributes:
        answer: `answer(core, index, ids, *values)` returns a batch with the answers as its data. A
            wrapper takes each row from the buffer in which that is valid.
        values: More arguments, each with a row for each id.
    """

    answer: Callable[..., Batch] = field(metadata=STATIC)
    values: tuple[Array, ...] = ()
