"""A snapshot is an index as plain arrays, with no tree, hash table or packing.

Checkpoints, journals and `resize` all make their states from a snapshot, so the index can be
redesigned without touching any of them. This file handles the slot table, and each kind of core
handles its rings. docs/formats.md describes each array.
"""

import dataclasses
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.jit import compiled
from jaxreplay._base.count import Count
from jaxreplay._base.stats import OWN_COUNTERS, STAT_NAMES
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.state import Index, Snapshot, State, Stores
from jaxreplay._index.entries import Entries
from jaxreplay._index.hash_table import HashTable, all_heads
from jaxreplay._index.table import SlotTable

S = TypeVar("S", bound=State)


@compiled()
def snapshot_of(core: Core, index: Index) -> Snapshot:
    table = index.table
    entries = table.read()
    snapshot = {
        "serial": entries.serial.words(),
        "priority": entries.priority,
        "version": entries.version,
        "default_priority": table.max_priority,
        "current_version": index.version,
        "counts": table.counts[: len(STAT_NAMES)].words(),
    }
    # A weight cannot be derived: it has the hyperparameters of the call that set it.
    name = core.sampler._name
    if core.sampler._traits.saves_leaves and name in table.trees:
        snapshot["weight"] = core.tree_specs[name].tree.leaves(table.trees[name])
    if entries.uses is not None:
        snapshot["uses"] = jnp.where(entries.stored, entries.uses, 0)
    return snapshot | core.ring_snapshot(index)


@compiled()
def index_of(core: Core, snapshot: Snapshot, heads: Array | None) -> Index:
    """Returns the index that a snapshot describes. `heads` comes from `heads_of_stored_keys`."""
    serial = Count.of_words(snapshot["serial"])
    hidden = jnp.zeros(core.capacity, bool)
    uses = None
    if core.counts_uses:
        uses = snapshot.get("uses", jnp.zeros(core.capacity, jnp.int32))
    entries = Entries(serial, snapshot["priority"], snapshot["version"], hidden, uses)
    ring, entries = core.restore_ring(snapshot, entries)
    hashes = None if heads is None else HashTable.of(heads, entries.stored)

    zero = jnp.zeros(2, jnp.uint32)
    own_counters = [snapshot.get(name, zero) for name in OWN_COUNTERS]
    counts = Count.of_words(jnp.vstack([snapshot["counts"], *own_counters]))
    table = SlotTable.empty(core.capacity, {}).rebuild(core.tree_specs, entries)
    table = dataclasses.replace(table, max_priority=snapshot["default_priority"], counts=counts)
    if "weight" in snapshot:
        name = core.sampler._name
        table = table.with_tree(name, core.tree_specs[name].tree.build(snapshot["weight"]))
    return Index(table, ring, snapshot["current_version"], hashes)


def heads_of_stored_keys(core: Core, stores: Stores) -> Array | None:
    """Returns all that an index needs to know of the items: their hashes, under `unique`."""
    if not core.rules.unique:
        return None
    return all_heads(stores["keys"] or stores["store"])


def state_of(core: Core[S], snapshot: Snapshot, stores: Stores) -> S:
    """Returns the state with a snapshot and these storages. Outside `jit`, it copies no items."""
    index = index_of(core, snapshot, heads_of_stored_keys(core, stores))
    return core.state_type(index=index, **stores)
