"""The one `Buffer`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._base.pytrees import PyTree, description
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.changes import Changeable, Predicate, checked
from jaxreplay._buffers.replay import Replay, check_common
from jaxreplay._buffers.state import BufferState
from jaxreplay._parts.overflow import DropOldest, Overflow, Reservoir
from jaxreplay._parts.samplers import Sampler, Uniform


@named_scopes
@description("capacity", "unique")
@dataclass(frozen=True, repr=False)
class Buffer(Replay[BufferState], Changeable):
    """Holds up to `capacity` items. A frozen description, whose pure methods take a state.

    Args:
        capacity: The most items that it holds.
        sampler: Who is drawn by `sample` and `pop`.
        overflow: Who leaves when it is full.
        unique: If true, no two items have the same bits. If a function of one item, no two have
            the same result.
        max_staleness: If given, an item with `version < current - max_staleness` is refused, and
            is evicted once it becomes so.

    >>> buffer = jxr.Buffer(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> buffer.contents(state).data.tolist()
    [2, 3, 4]
    """

    capacity: int
    _: KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)
    overflow: Overflow = DropOldest()  # noqa: RUF009
    unique: bool | Callable[[PyTree], PyTree] = False
    max_staleness: int | Array | None = None

    def __post_init__(self) -> None:
        check_common(self)
        checks.part("overflow", self.overflow, Overflow, "jxr.DropOldest()")
        if not (isinstance(self.unique, bool) or callable(self.unique)):
            raise ValueError(
                f"unique must be True, False or a function of one item, but is {self.unique!r}."
            )
        if self.max_staleness is not None:
            checks.typed(self.max_staleness, np.dtype(np.int32), "max_staleness")
            checks.hyperparameter("max_staleness", self.max_staleness)
        if isinstance(self.overflow, Reservoir) and (self.unique or self.max_staleness is not None):
            raise ValueError(
                "Reservoir() gives every row the same chance to be kept, which "
                f"{'unique' if self.unique else 'max_staleness'} would undo. Use one or the other."
            )

    def pop(
        self,
        state: BufferState,
        key: Array | None,
        n: int,
        *,
        partial: bool = True,
        by: Sampler | None = None,
    ) -> tuple[BufferState, Batch]:
        """Draws up to `n` distinct items and removes them. With `partial=False`, `n` or none."""
        core, n = checked(self, state), checks.whole_number("n", n)
        return core.pop(state, core.draw_key(state, key, by), by, 0 if partial else n, n=n)

    def evict(
        self, state: BufferState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> BufferState:
        """Removes the items with the given ids, or those for which `which(item)` is true.

        `mask` is a scalar, or with ids one flag per row. This costs O(capacity).
        """
        core = checked(self, state)
        return core.change(state, changes.evict(core, state, which, mask))

    def find(self, state: BufferState, items: PyTree = None, *, keys: PyTree = None) -> Batch:
        """The stored item that duplicates each of `items`, or that has each of `keys`.

        This needs `unique`, and `keys` are results of its function.
        """
        core = checked(self, state)
        return core.find(state, *core.queries(state, items, keys)[0])

    @property
    def _engine(self) -> BufferCore:
        return BufferCore(
            self.capacity, self.sampler, self.overflow, self.unique, self.max_staleness
        )
