"""An index's contents as plain arrays, with no tree, hash table or packing.

Checkpoints, journals and `resize` all make their states from a snapshot, so the index can be
redesigned without touching any of them. docs/formats.md describes each array.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base.stats import Count
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.sequence_core import SequenceCore
from jaxreplay._buffers.state import Index
from jaxreplay._index.hash_table import HashTable, all_heads
from jaxreplay._index.record_rings import RecordRings
from jaxreplay._index.ring import Ring
from jaxreplay._index.step_rings import StepInfo, StepRings
from jaxreplay._index.table import Entries, SlotTable
from jaxreplay._parts.part import name_of, traits

Snapshot = dict[str, Array]

_STEP_INFO = ("obs_row", "clock", "first", "terminated", "truncated")


@compiled()
def snapshot_of(core: Core, index: Index) -> Snapshot:
    table, ring, entries = index.table, index.ring, index.table.read()
    snapshot = {
        "serial": entries.serial.words(),
        "priority": entries.priority,
        "version": entries.version,
        "default_priority": table.largest,
        "current_version": index.version,
        "counts": table.counts[:-1].words(),
    }
    # Not derived: a weight has the hyperparameters of the call that set it, and their rounding.
    if traits(core.sampler).saves_leaves and (name := name_of(core.sampler)) in table.trees:
        snapshot["weight"] = core.specs[name].tree.leaves(table.trees[name])
    if entries.uses is not None:
        snapshot["uses"] = jnp.where(entries.stored, entries.uses, 0)
    if isinstance(ring, RecordRings):
        extent = {"head": ring.head, "size": ring.sizes, "phase": ring.phase}
        return snapshot | extent | {"cut": ring.cuts()}
    if isinstance(ring, Ring):
        return snapshot | {"order": ring.at(iota(core.capacity))}
    snapshot |= dict(zip(_STEP_INFO, ring.read(), strict=True))
    return snapshot | {"head": ring.head, "size": ring.sizes, "cuts": table.counts[-1].words()}


@compiled()
def index_of(core: BufferCore | EnvCore, snapshot: Snapshot, heads: Array | None) -> Index:
    serial, free = Count.of_words(snapshot["serial"]), jnp.zeros(core.capacity, bool)
    uses = snapshot.get("uses", jnp.zeros(core.capacity, jnp.int32)) if core.keeps_uses else None
    entries, hashes = Entries(serial, snapshot["priority"], snapshot["version"], free, uses), None
    if isinstance(core, BufferCore):
        ring: Any = Ring.of(snapshot["order"], count(entries.stored), by_age=core.by_age)
        if heads is not None:
            hashes = HashTable.of(heads, entries.stored)
    else:
        extent = snapshot["head"], snapshot["size"]
        if isinstance(core, SequenceCore):
            ring = RecordRings.of(snapshot["cut"], *extent, snapshot["phase"], core.reach)
        else:
            info = StepInfo(*(snapshot[name] for name in _STEP_INFO))
            ring = StepRings.of(info, *extent, core.reach)
        drawable = ring.drawable(iota(core.capacity).reshape(core.num_envs, -1).T).T.ravel()
        entries = entries._replace(hidden=entries.stored & ~drawable)

    cuts = snapshot.get("cuts", jnp.zeros(2, jnp.uint32))
    counts = Count.of_words(jnp.vstack([snapshot["counts"], cuts]))
    table = SlotTable.empty(core.capacity, {}).rebuild(core.specs, entries)
    table = dataclasses.replace(table, largest=snapshot["default_priority"], counts=counts)
    if "weight" in snapshot:
        name = name_of(core.sampler)
        table = table.with_tree(name, core.specs[name].tree.build(snapshot["weight"]))
    return Index(table, ring, snapshot["current_version"], hashes)


def heads_for(core: Core, stores: dict[str, Any]) -> Array | None:
    """All that an index needs to know of the items."""
    unique = isinstance(core, BufferCore) and core.unique
    return all_heads(stores["keys"] or stores["store"]) if unique else None


def state_of(core: Any, snapshot: Snapshot, stores: dict[str, Any]) -> Any:
    """Outside `jit`, this copies no items."""
    return core.state_type(index=index_of(core, snapshot, heads_for(core, stores)), **stores)
