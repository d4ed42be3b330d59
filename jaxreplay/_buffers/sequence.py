"""`SequenceBuffer`: any records in time order, sampled as windows."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import numpy as np
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._buffers import changes
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.replay import (
    SupportsEnv,
    SupportsTake,
    SupportsWindows,
    check_capacity_and_sampler,
    checked_engine,
)
from jaxreplay._buffers.sequence_core import SequenceCore
from jaxreplay._buffers.state import SequenceState
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.samplers import Uniform


@named_scopes
@pytree_dataclass
@dataclass(frozen=True, repr=False)
class SequenceBuffer(SupportsEnv[SequenceState], SupportsTake[SequenceState], SupportsWindows):
    """Stores any pytrees from `num_envs` environments in time order.

    `add` takes fields of shape [num_envs, ...] or [time, num_envs, ...]. `sample` returns fields of
    shape [n, length, ...]: consecutive records of one environment. A window has the id of its first
    record. Records are removed only by being overwritten.

    It does not look inside a record, so a window may span episodes. It never spans a cut, which
    `end_episodes` makes, as does a record that is refused.

    Args:
        capacity: Each environment keeps its last `capacity // num_envs` records.
        length: The number of records in a window.
        period: Windows start at every period-th record, counted from an environment's first.
        sampler: How windows are chosen.
        priority_from: A new window gets the priority with which its "first" record was added, or
            its "last". The last suits a priority that is known only once the window is complete.

    >>> buffer = jxr.SequenceBuffer(5, length=3, period=2)
    >>> state = buffer.add(buffer.init(0), jnp.arange(7)[:, None])
    >>> buffer.contents(state).trim().data.tolist()
    [[2, 3, 4], [4, 5, 6]]
    """

    capacity: int = field(metadata=STATIC)
    _: KW_ONLY
    length: int = field(metadata=STATIC)
    period: int = field(default=1, metadata=STATIC)
    num_envs: int = field(default=1, metadata=STATIC)
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)
    priority_from: Literal["first", "last"] = field(default="first", metadata=STATIC)

    def __post_init__(self) -> None:
        capacity = check_capacity_and_sampler(self.capacity, self.sampler)
        length = checks.whole_number("length", self.length)
        period = checks.whole_number("period", self.period, most=checks.MAX_CAPACITY // 4)
        num_envs = checks.whole_number("num_envs", self.num_envs)
        checks.choice("priority_from", self.priority_from, "first", "last")
        if capacity < num_envs * length:
            raise ValueError(
                f"capacity is {capacity}, but num_envs={num_envs} needs at least "
                f"{num_envs * length} for a window of length {length} in each."
            )
        capacity -= capacity % num_envs
        vars(self).update(capacity=capacity, length=length, period=period, num_envs=num_envs)

    def end_episodes(self, state: SequenceState, mask: ArrayLike | None = None) -> SequenceState:
        """Returns the state with the streams cut. `mask`, bool[num_envs], picks some of them.

        Call it wherever the next record does not follow the last, as after a restart.
        """
        engine = checked_engine(self, state)
        return engine.change(state, changes.end_episodes(engine, mask))

    def records(self, state: SequenceState, env: ArrayLike, step: ArrayLike) -> PyTree:
        """Returns stored records by position, whether or not they are part of a window.

        `step` counts from 0 at the oldest stored record of environment `env`. The two broadcast
        against each other, and each field leads with their shape. A missing record is zeros.

        >>> buffer = jxr.SequenceBuffer(3, length=2)
        >>> state = buffer.add(buffer.init(0), jnp.arange(1, 6)[:, None])
        >>> buffer.records(state, 0, jnp.arange(4)).tolist()
        [3, 4, 5, 0]
        """
        env = checks.typed(env, np.dtype(np.int32), "env")
        step = checks.typed(step, np.dtype(np.int32), "step")
        core = self._core
        core.check_state(state)
        return core.records(state, env, step)

    @property
    def _core(self) -> SequenceCore:
        return SequenceCore(
            self.capacity, self.sampler, self.num_envs, self.length, self.period, self.priority_from
        )

    @property
    def _engine(self) -> Engine[SequenceState]:
        return Engine(self._core)
