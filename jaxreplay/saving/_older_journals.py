"""Journals of formats 1 and 2 count removals, but do not say which items left.

So those items come back, unless the buffer's own rules show that they cannot have stayed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._backend.indexing import NO_INDEX, iota
from jaxreplay._backend.jit import compiled
from jaxreplay._base.stats import STAT_NAMES
from jaxreplay._buffers.buffer_core import BufferCore, find_slots, stored_keys
from jaxreplay._buffers.eviction import evict_marked
from jaxreplay._buffers.state import BufferState, Index
from jaxreplay._index.hash_table import HASHING_GROWTH


def unnamed_removals(counts: np.ndarray, size: int) -> int:
    """Returns how many of the `size` items that a journal holds are counted as removed."""
    stats = dict(zip(STAT_NAMES, counts.tolist(), strict=True))
    return size - (stats["added"] - stats["displaced"] - stats["evicted"] - stats["popped"])


def without_removals(counts: np.ndarray, removals: int) -> np.ndarray:
    """Returns the counts, less this many pops and then evictions."""
    counts = counts.copy()
    popped = min(removals, counts[STAT_NAMES.index("popped")])
    counts[STAT_NAMES.index("popped")] -= popped
    counts[STAT_NAMES.index("evicted")] -= removals - popped
    return counts


@compiled()
def evict_impossible(core: BufferCore, state: BufferState) -> Index:
    """Evicts the items that came back, but are stale or have a newer duplicate."""
    entries = state.index.table.read()
    leaving = core.rules.is_stale(entries.version, state.index.version)
    if core.rules.unique:
        keys = stored_keys(state)
        # Equal keys all find the same slot, which identifies their group.
        found = keys.map_rows(
            lambda *rows: find_slots(state, rows), keys.all_fields, HASHING_GROWTH
        )
        group = jnp.where(entries.stored, found, NO_INDEX)
        by_age = (group, entries.serial.high, entries.serial.low, iota(core.capacity))
        group, _, _, slot = jax.lax.sort(by_age, num_keys=3)
        older_slot = slot[:-1]
        has_newer_duplicate = group[:-1] == group[1:]
        leaving = leaving.at[older_slot].max(has_newer_duplicate)
    return evict_marked(core, state.index, leaving)
