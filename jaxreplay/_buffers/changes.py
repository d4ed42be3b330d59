"""The methods that change stored items. Each is written here, once, for every buffer and wrapper.

A function checks the arguments and returns a `Change`, which an engine or `Stateful` carries out.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Engine, Router
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import PyTree, flatten
from jaxreplay._parts.part import traits
from jaxreplay._parts.samplers import Sampler, Uniform, accepts
from jaxreplay._parts.views import View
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
        """Returns the state with new priorities. Ids of items that were removed are ignored.

        `ids` may have any shape, and `priorities` and `mask` are scalars or have that shape. If an
        id repeats, the largest priority wins.
        """
        engine = checked(self, state)
        return engine.change(state, update_priorities(engine.core, ids, priorities, mask))

    def update_items(
        self, state: S, ids: Ids, items: PyTree, *, mask: ArrayLike | None = None
    ) -> S:
        """Returns the state with fields of stored items overwritten.

        Priorities, versions and ages do not change. Ids of removed items are ignored, and if an id
        repeats, the last row wins. A buffer with `unique` does not support this.

        Args:
            ids: Any shape, such as [n], or [n, time] from `window_ids`.
            items: Each field starts with that shape. Fields that are omitted or None keep their
                values. In a `Step`, only `action`, `reward` and `extras` can be written.
            mask: A scalar, or one flag per id.

        >>> buffer = jxr.fifo(4)
        >>> state, receipt = buffer.offer(buffer.init({"a": 0, "b": 0}), {"a": [1, 2], "b": [3, 4]})
        >>> state = buffer.update_items(state, receipt.ids, {"b": [30, 40]})
        >>> {name: rows.tolist() for name, rows in buffer.get(state, receipt.ids).data.items()}
        {'a': [1, 2], 'b': [30, 40]}
        """
        engine = checked(self, state)
        return engine.change(state, update_items(engine, state, ids, items, mask))

    def reweigh(self, state: S) -> S:
        """Returns the state with weights for this buffer's `alpha` or `temperature`. O(capacity).

        >>> old, new = jxr.prioritized(4, alpha=1, epsilon=0), jxr.prioritized(4, 0.5, 0)
        >>> state = old.add(old.init(0), jnp.arange(2), priority=[9, 16])
        >>> float(new.total_weight(state)), float(new.total_weight(new.reweigh(state)))
        (25.0, 7.0)
        """
        return checked(self, state).change(state, REWEIGH)


@named_scopes
class Windowed(Changeable):
    """The public method of the buffers that can sample windows."""

    def window_ids(self, state: Any, ids: Ids, *, view: View | None = None) -> Ids:
        """Returns `Ids` of shape [n, time]: every step of these windows, burn-in included.

        Padding has null ids, as does a whole window that can no longer be sampled. If you sampled
        with `view=`, pass the same view.
        """
        return checked(self, state).through(view).window_ids(state, checks.ids(ids))


def engine_of(buffer: Any) -> Any:
    """The engine of a public buffer or wrapper, or None for anything else."""
    return buffer._engine if isinstance(buffer, Changeable) else None


def checked(buffer: Public[E], state: Any) -> E:
    """Returns the buffer's engine, after checking that the state belongs to it."""
    engine = buffer._engine
    engine.check(state)
    return engine


def update_priorities(core: Core, ids: Ids, priorities: ArrayLike, mask: Any) -> Change:
    ids = checks.ids(ids, any_shape=True)
    where = checks.mask(mask, ids.slot.shape)
    priorities = core.priorities(priorities, "priorities", ids.slot.shape, where)
    return Change(_update_priorities, ids, (priorities, where), "table")


def _update_priorities(core: Core, index: Index, ids: Ids, priority: Array, mask: Array) -> Index:
    priority = jnp.broadcast_to(priority, ids.slot.shape).astype(jnp.float32)
    ids, priority, mask = jax.tree.map(jnp.ravel, (ids, priority, mask))
    good = accepts(core.sampler, priority, core.capacity)
    return index.having(table=index.table.update(core.specs, ids, priority, mask, good))


def update_items(engine: Router, state: Any, ids: Ids, items: PyTree, mask: Any) -> Change:
    ids = checks.ids(ids, any_shape=True)
    for core, member in engine.plain(state):
        core.check_rewrite()
        fields = checks.some_fields(items, member.store.like, ids.slot.shape)
    if not fields:
        raise ValueError(f"items holds no field to write: it is {items!r}.")
    return Change(Core.rewrite, ids, (fields, checks.mask(mask, ids.slot.shape)), "state")


def _reweigh(core: Core, index: Index, _: None) -> Index:
    return index.having(table=index.table.rebuild(core.specs, index.table.read()))


REWEIGH = Change(_reweigh, None, (), "table")


ENFORCE = Change(BufferCore.enforce, None)


def finish_draw(ids: Ids, by: Sampler | None, *, pops: bool) -> Change:
    """Returns what a `pop` or `take` does to the items that a `preview` of it gave."""
    if by is not None and traits(by).random:
        by = Uniform()  # All random samplers free slots alike, and this one holds no numbers.
    return Change(BufferCore.finish_pop if pops else Core.finish_take, ids, (by,))


def set_version(version: ArrayLike) -> Change:
    return Change(_set_version, None, (checks.per_row(version, np.int32, "version"),))


def _set_version(core: Core, index: Index, _: None, version: Array) -> Index:
    return core.set_version(index, version)


def end_episodes(engine: Engine, mask: Any) -> Change:
    core = engine.core_as(EnvCore, "end_episodes")  # type: ignore[type-abstract]
    shape = (*engine.member_axis.values(), core.num_envs)
    flags: Any = checks.mask(mask, (math.prod(shape),))
    flags = flags.reshape(shape) if flags.ndim else flags | np.zeros(shape, bool)
    return Change(type(core).end_episodes, flags)


def evict(engine: Engine, state: Any, which: Ids | Predicate, mask: Any) -> Change:
    engine.core_as(BufferCore, "evict")
    if callable(which):
        flags = engine.each(lambda member: _apply(which, member.store), state)
        return Change(BufferCore.evict, flags, (checks.mask(mask),))
    ids = checks.ids(which)
    return Change(BufferCore.evict, ids, (checks.mask(mask, ids.slot.shape),))


def queries(engine: Engine, state: Any, items: PyTree, keys: PyTree) -> Any:
    core = engine.core_as(BufferCore, "find")
    members: Any = engine.members(state)
    return core.queries(members, items, keys)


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
        specs, structure = flatten(store.like)
        given = dict(zip(read, fields, strict=True))
        leaves = [given[i] if i in given else jnp.zeros_like(spec) for i, spec in enumerate(specs)]
        return jnp.asarray(predicate(structure.unflatten(leaves)))

    return store.for_all(jax.vmap(flag_of) if read else flag_of, read)
