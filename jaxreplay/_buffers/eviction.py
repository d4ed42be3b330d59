"""Evicts a `Buffer`'s items: by their ids, by a flag for each slot, or by a user's predicate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import scatter_drop
from jaxreplay._base.batch import Ids
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import PyTree, flatten
from jaxreplay._index.ring import Ring
from jaxreplay._storage.storage import FieldNumbers, Storage

Predicate = Callable[[PyTree], ArrayLike]  # It is given one item.


def evict_ids(core: Core, index: Index[Ring], ids: Ids, mask: Array) -> Index[Ring]:
    """Returns the index without the items that have the unmasked ones of these ids."""
    slot = jnp.where(mask, index.table.locate(ids), core.no_slot)
    leaving = scatter_drop(jnp.zeros(core.capacity, bool), slot, True)
    return _evict(core, index, leaving)


def evict_marked(
    core: Core, index: Index[Ring], flags: Array, mask: Array | bool = True
) -> Index[Ring]:
    """Returns the index without the items that bool[capacity] marks, unless `mask` is false."""
    return _evict(core, index, flags & mask)


def _evict(core: Core, index: Index[Ring], leaving: Array) -> Index[Ring]:
    ring = index.ring.remove_marked(leaving)
    table = index.table.free_marked(core.tree_specs, leaving)
    table = table.increment(evicted=index.ring.size - ring.size)
    return index.replace(table=table, ring=ring)


def mark_items(predicate: Predicate, store: Storage) -> Array:
    """Returns bool[capacity]: the predicate's flag for every slot."""
    # Unpacking a field copies it, so those that the predicate does not read are left out.
    numbers = _fields_read_by(predicate, store.item_spec)
    specs, structure = flatten(store.item_spec)

    def flag_of(*fields: Array) -> Array:
        given = dict(zip(numbers, fields, strict=True))
        leaves = [given[i] if i in given else jnp.zeros_like(spec) for i, spec in enumerate(specs)]
        return jnp.asarray(predicate(structure.unflatten(leaves)))

    return store.map_rows(jax.vmap(flag_of) if numbers else flag_of, numbers)


def _fields_read_by(predicate: Predicate, item_spec: PyTree) -> FieldNumbers:
    """Returns the fields that a predicate uses. Raises unless it returns one bool."""
    # The lambda has it traced anew, since a cache would keep what the predicate closes over.
    traced, flag = jax.make_jaxpr(lambda item: predicate(item), return_shape=True)(item_spec)
    if not isinstance(flag, jax.ShapeDtypeStruct) or (flag.shape, flag.dtype) != ((), bool):
        result = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", flag)
        raise ValueError(f"The predicate must return one bool for an item, not {result}.")
    operands = [variable for equation in traced.eqns for variable in equation.invars]
    used = {id(variable) for variable in [*operands, *traced.jaxpr.outvars]}
    return tuple(number for number, field in enumerate(traced.jaxpr.invars) if id(field) in used)
