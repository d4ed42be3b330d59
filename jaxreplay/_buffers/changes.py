"""The methods that change stored items. Each is written here, once, for every buffer and wrapper.

A function checks the arguments and gives a `Change`, which an engine or `Stateful` carries out.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids
from jaxreplay._base.pytrees import PyTree
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Engine, Router
from jaxreplay._buffers.state import Index
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._parts.samplers import accepts
from jaxreplay._storage.storage import Storage

S = TypeVar("S")
E = TypeVar("E", bound=Router, covariant=True)
Predicate = Callable[[PyTree], ArrayLike]


class Public(Protocol[E]):
    @property
    def _engine(self) -> E: ...


@named_scopes
class Changeable(abc.ABC):
    """The public methods that every buffer and wrapper has."""

    @property
    @abc.abstractmethod
    def _engine(self) -> Router: ...

    def update_priorities(
        self, state: S, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> S:
        """Sets the priorities of the items that are still stored. Of repeats, the largest wins."""
        engine = checked(self, state)
        return engine.change(state, update_priorities(engine.core, ids, priorities, mask))

    def reweigh(self, state: S) -> S:
        """Recomputes every weight for this buffer's `alpha` or `temperature`, at O(capacity).

        >>> old, new = jxr.prioritized(4, alpha=1, epsilon=0), jxr.prioritized(4, 0.5, 0)
        >>> state = old.add(old.init(0), jnp.arange(2), priority=[9, 16])
        >>> float(new.total_weight(state)), float(new.total_weight(new.reweigh(state)))
        (25.0, 7.0)
        """
        return checked(self, state).change(state, REWEIGH)


def engine_of(buffer: Any) -> Any:
    """The engine of a public buffer or wrapper, or None of anything else."""
    return buffer._engine if isinstance(buffer, Changeable) else None


def checked(buffer: Public[E], state: Any) -> E:
    """The engine, once it has found that the state is its own."""
    engine = buffer._engine
    engine.check(state)
    return engine


def update_priorities(core: Core, ids: Ids, priorities: ArrayLike, mask: Any) -> Change:
    ids = checks.ids(ids)
    where = checks.mask(mask, ids.slot.shape)
    priorities = core.priorities(priorities, "priorities", ids.slot.shape, where)
    return Change(_update_priorities, ids, (priorities, where), "table")


def _update_priorities(core: Core, index: Index, ids: Ids, priority: Array, mask: Array) -> Index:
    priority = jnp.broadcast_to(priority, ids.slot.shape).astype(jnp.float32)
    good = accepts(core.sampler, priority, core.capacity)
    return index.having(table=index.table.update(core.specs, ids, priority, mask, good))


def _reweigh(core: Core, index: Index, _: None) -> Index:
    return index.having(table=index.table.rebuild(core.specs, index.table.read()))


REWEIGH = Change(_reweigh, None, (), "table")


def set_version(version: ArrayLike) -> Change:
    return Change(_set_version, None, (checks.per_row(version, np.int32, "version"),))


def _set_version(core: Core, index: Index, _: None, version: Array) -> Index:
    return core.set_version(index, version)


def end_episodes(engine: Engine, mask: Any) -> Change:
    envs = engine.core_as(TrajectoryCore, "end_episodes").num_envs
    shape = (*engine.member_axis.values(), envs)
    flags: Any = checks.mask(mask, (math.prod(shape),))
    flags = flags.reshape(shape) if flags.ndim else flags | np.zeros(shape, bool)
    return Change(TrajectoryCore.end_episodes, flags)


def evict(engine: Engine, state: Any, which: Ids | Predicate, mask: Any) -> Change:
    engine.core_as(BufferCore, "evict")
    if callable(which):
        flags = engine.each(lambda member: _apply(which, member.store), state)
        return Change(BufferCore.evict, flags, (checks.mask(mask),))
    ids = checks.ids(which)
    return Change(BufferCore.evict, ids, (checks.mask(mask, ids.slot.shape),))


def _apply(predicate: Predicate, store: Storage) -> Array:
    """The predicate's flag for every slot."""
    # Traced anew, outside our `jit`: a cache would keep what the predicate closes over.
    traced, flag = jax.make_jaxpr(lambda item: predicate(item), return_shape=True)(store.like)
    if not isinstance(flag, jax.ShapeDtypeStruct) or (flag.shape, flag.dtype) != ((), bool):
        result = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", flag)
        raise ValueError(f"The predicate must return one bool for an item, not {result}.")
    # Unpacking a field copies it, so those that the predicate does not read are left out.
    uses = [*traced.jaxpr.outvars, *(var for step in traced.eqns for var in step.invars)]
    read = tuple(i for i, var in enumerate(traced.jaxpr.invars) if any(var is use for use in uses))

    def flag_of(*fields: Array) -> Array:
        given = dict(zip(read, fields, strict=True))
        return jax.extend.core.jaxpr_as_fun(traced)(*map(given.get, range(len(traced.in_avals))))[0]

    return store.for_all(jax.vmap(flag_of) if read else flag_of, read)
