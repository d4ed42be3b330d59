"""`Buffer`: a store of independent items.

A *row* is what is offered to `add`. Once it is stored, it is an *item*, and lies in a numbered
*slot*. `add` and `sample` are in `replay.Replay`, and `BufferCore` does their work.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from jax import Array

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.replay import SupportsPop, check_capacity_and_sampler
from jaxreplay._buffers.rules import Rules
from jaxreplay._buffers.state import BufferState
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._parts.overflow import DropOldest, Overflow, Reservoir
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.samplers import Uniform


@named_scopes
@pytree_dataclass
@dataclass(frozen=True, repr=False)
class Buffer(SupportsPop[BufferState]):
    """A buffer of up to `capacity` items. It holds only settings: its pure methods take a state.

    Args:
        capacity: The maximum number of items.
        sampler: How `sample`, `take` and `pop` choose items.
        overflow: What happens when a row is added to a full buffer.
        unique: If true, bitwise duplicates are refused. If a function of one item, items with equal
            results count as duplicates.
        max_staleness: An item with `version < current - max_staleness` is refused, or is evicted
            once it becomes that stale.
        max_uses: An item is removed once `take` has returned it this many times.

    >>> buffer = jxr.Buffer(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> buffer.contents(state).data.tolist()
    [2, 3, 4]
    """

    capacity: int = field(metadata=STATIC)
    _: KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)
    overflow: Overflow = DropOldest()  # noqa: RUF009
    unique: bool | Callable[[PyTree], PyTree] = field(default=False, metadata=STATIC)
    max_staleness: int | Array | None = None
    max_uses: int | Array | None = None

    def __post_init__(self) -> None:
        vars(self).update(capacity=check_capacity_and_sampler(self.capacity, self.sampler))
        checks.part("overflow", self.overflow, Overflow, "jxr.DropOldest()")
        if not (isinstance(self.unique, bool) or callable(self.unique)):
            raise ValueError(
                f"unique must be True, False or a function of one item, but is {self.unique!r}."
            )
        if self.max_staleness is not None:
            checks.typed(self.max_staleness, np.dtype(np.int32), "max_staleness")
            checks.hyperparameter("max_staleness", self.max_staleness)
        if self.max_uses is not None:
            vars(self).update(max_uses=checks.whole_hyperparameter("max_uses", self.max_uses, 1))
        if isinstance(self.overflow, Reservoir) and (self.unique or self.max_staleness is not None):
            raise ValueError(
                "Reservoir() gives every row the same chance of being kept, which "
                f"{'unique' if self.unique else 'max_staleness'} would undo. Use one or the other."
            )

    @property
    def _core(self) -> BufferCore:
        rules = Rules(self.overflow, self.unique, self.max_staleness, self.max_uses)
        return BufferCore(self.capacity, self.sampler, rules=rules)

    @property
    def _engine(self) -> Engine[BufferState]:
        return Engine(self._core)
