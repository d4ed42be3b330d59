"""The methods that change stored items. Each is written here, once, for every buffer and wrapper.

A public function checks the arguments, and returns a `Change` for an engine or `Stateful` to carry
out. The private function after it is that change's step, which each core runs.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.barriers import materialize_off_cpu, materialize_together
from jaxreplay._backend.indexing import is_last_occurrence
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids
from jaxreplay._base.items import checked_fields
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.eviction import Predicate, evict_ids, evict_marked, mark_items
from jaxreplay._buffers.operation import Change
from jaxreplay._buffers.rows import Rows, cast_rows
from jaxreplay._buffers.state import Index, State
from jaxreplay._common.pytrees import LeafPath, PyTree, leaf_paths


def update_priorities(
    engine: Router, ids: Ids, priorities: ArrayLike, mask: ArrayLike | None
) -> Change:
    ids = checks.ids_to_change(ids)
    shape = ids.shape
    mask = checks.mask(mask, shape)
    signed = engine.strictest_sampler._traits.signed
    priorities = checks.priorities(priorities, "priorities", shape, where=mask, signed=signed)
    return Change(_update_priorities, ids, (priorities, mask))


def _update_priorities(core: Core, index: Index, ids: Ids, priority: Array, mask: Array) -> Index:
    priority = jnp.broadcast_to(priority, ids.shape).astype(jnp.float32)
    ids, priority, mask = jax.tree.map(jnp.ravel, (ids, priority, mask))
    is_valid = core.sampler._accepts(priority, core.capacity)
    table = index.table.update_priorities(core.tree_specs, ids, priority, mask, is_valid)
    return index.replace(table=table)


def update_items(
    engine: Router, state: PyTree, ids: Ids, items: PyTree, mask: ArrayLike | None
) -> Change:
    ids = checks.ids_to_change(ids)
    shape = ids.shape
    # The fields must suit each source of a mix.
    for core, core_state in engine.leaf_buffers(state):
        if core.rules.unique:
            raise ValueError(
                "update_items could make duplicates, so a buffer with unique has none. "
                "Evict the item, and add its new form."
            )
        fields = checked_fields(items, core_state.store.item_spec, shape)
    if not fields:
        raise ValueError(f"items holds no field to write: it is {items!r}.")
    return Change(_update_items, ids, (fields, checks.mask(mask, shape)), scope="state")


def _update_items(
    core: Core, state: State, ids: Ids, fields: dict[LeafPath, Array], mask: Array
) -> State:
    paths = leaf_paths(state.store.item_spec)
    specs = jax.tree.leaves(state.store.item_spec)
    by_number = {paths.index(path): rows for path, rows in fields.items()}
    own_specs = {number: specs[number] for number in by_number}
    rows, fits = cast_rows(Rows(by_number, mask, priority=None, version=None), own_specs)
    index, slot = _slots_to_update(core, state.index, ids, rows.mask, fits)
    # The new rows may come from the store. A GPU would read them within the write, and copy it.
    new_fields = materialize_off_cpu(rows.items) if state.store.traceable else rows.items
    return state.replace(store=state.store.write_fields(slot, new_fields), index=index)


@compiled(donate="index")
def _slots_to_update(
    core: Core, index: Index, ids: Ids, mask: Array, fits: Array
) -> tuple[Index, Array]:
    """Returns the index with the update counted, and the slot to which each of its rows goes."""
    slot = index.table.locate(jax.tree.map(jnp.ravel, ids))
    is_stored = mask.ravel() & (slot < core.no_slot)
    slot = jnp.where(is_stored & fits, slot, core.no_slot)
    slot = jnp.where(is_last_occurrence(slot), slot, core.no_slot)
    slot, is_ignored = materialize_together((slot, is_stored & ~fits))
    if isinstance(core, BufferCore):  # Only that kind has a journal, which must learn of the call.
        table = index.table.increment(ignored_updates=count(is_ignored), rewrites=1)
    else:
        table = index.table.increment(ignored_updates=count(is_ignored))
    return index.replace(table=table.after_finding(slot)), slot


def reweigh() -> Change:
    return Change(_reweigh, None)


def _reweigh(core: Core, index: Index, _: None) -> Index:
    return index.replace(table=index.table.rebuild(core.tree_specs, index.table.read()))


def set_version(version: ArrayLike) -> Change:
    return Change(_set_version, None, (checks.per_row(version, np.int32, "version"),))


def _set_version(core: Core, index: Index, _: None, version: Array) -> Index:
    index = index.replace(version=version.astype(jnp.int32))
    if core.rules.max_staleness is None:
        return index
    is_stale = core.rules.is_stale(index.table.read().version, index.version)
    return evict_marked(core, index, is_stale)


def evict_expired() -> Change:
    """Returns the change that evicts what a state holds under a looser `Rules.expiry`."""
    return Change(_evict_expired, None)


def _evict_expired(core: Core, index: Index, _: None) -> Index:
    entries = index.table.read()
    is_stale = core.rules.is_stale(entries.version, index.version)
    return evict_marked(core, index, is_stale | core.rules.reached_max_uses(entries.uses))


def evict(engine: Router, state: PyTree, which: Ids | Predicate, mask: ArrayLike | None) -> Change:
    engine.require_core(BufferCore, "evict")
    if callable(which):
        [source] = engine.sources()
        flags = source.map_members(lambda member: mark_items(which, member.store), state)
        return Change(evict_marked, flags, (checks.mask(mask),))
    ids = checks.ids_to_change(which, any_shape=False)
    return Change(evict_ids, ids, (checks.mask(mask, ids.shape),))


def end_episodes(engine: Engine, mask: ArrayLike | None) -> Change:
    core = engine.require_core(EnvCore, "end_episodes")  # type: ignore[type-abstract]
    shape = (*engine.member_axis.values(), core.num_envs)
    flags: Any = checks.mask(mask, (math.prod(shape),))
    # A scalar is spread by `|`, which keeps it in NumPy or in JAX, as it came.
    flags = flags.reshape(shape) if flags.ndim else flags | np.zeros(shape, bool)
    return Change(type(core).end_episodes, flags)
