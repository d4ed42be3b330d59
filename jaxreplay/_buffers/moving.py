"""Moves a state's items to a core with other settings. Each kind of core builds `resized` on it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import gather_fill, iota, scatter_drop
from jaxreplay._backend.numbers import count
from jaxreplay._base.stats import STAT_NAMES, increment
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.snapshot import snapshot_of
from jaxreplay._buffers.state import Snapshot, State, Stores
from jaxreplay._common.pytrees import PyTree
from jaxreplay._storage.device import DeviceStorage


class Moved(NamedTuple):
    """The parts of the new state. Its core may amend the snapshot before it builds that."""

    snapshot: Snapshot
    stores: Stores
    num_invalid: Array  # int32[]; how many priorities the new sampler could not take.


def move_items(
    old: Core,
    state: State,
    new: Core,
    items: PyTree,
    old_slot: Array,
    key: Array | None,
    carried: tuple[str, ...] = (),
) -> Moved:
    """Adds a state's items to an empty state of `new`, and carries over what `add` cannot be told.

    Args:
        items: The items in the order in which they are to be added.
        old_slot: The slot of each, or `no_slot` for a row that is only padding.
        carried: The snapshot's arrays that move with each item, beside its serial and its uses.
    """
    old_table = state.index.table
    entries = old_table.read(old_slot)
    old_snapshot = snapshot_of(old, state.index)

    empty = new.init(state.item_spec, DeviceStorage.empty)
    empty = empty.replace(index=empty.index.replace(version=state.index.version))
    is_used_up = entries.stored & new.rules.reached_max_uses(entries.uses)
    rows = Rows(items, entries.stored & ~is_used_up, entries.priority, entries.version)
    filled, receipt = new.offer(empty, rows, key)

    snapshot = snapshot_of(new, filled.index)
    new_slot = filled.index.table.locate(receipt.ids)
    came_from = jnp.full_like(iota(new.capacity), old.no_slot)
    came_from = scatter_drop(came_from, new_slot, old_slot, unique=True)
    for name in ("serial", "uses", *carried):
        if name in old_snapshot and name in snapshot:
            snapshot[name] = gather_fill(old_snapshot[name], came_from)
    snapshot.pop("weight", None)  # Those arrays can change which steps can be sampled.

    # The counters go on from the old ones. To them, a row that was refused is an item that left.
    stats = new.stats(filled)
    num_invalid = stats.refused_invalid.astype(jnp.int32)
    num_duplicates = stats.refused_duplicate.astype(jnp.int32)
    num_stale = stats.refused_stale.astype(jnp.int32)
    evicted = num_invalid + num_duplicates + num_stale + count(is_used_up)
    displaced = old.size(state) - new.size(filled) - evicted
    counts = increment(old_table.counts, displaced=displaced, evicted=evicted)
    snapshot["counts"] = counts[: len(STAT_NAMES)].words()
    snapshot["default_priority"] = old_table.max_priority
    return Moved(snapshot, filled.stores, num_invalid)
