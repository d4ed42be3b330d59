"""Journals of formats 1 and 2 count removals, but do not say which items left.

So those items come back, unless the buffer's own rules show that they cannot have stayed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled
from jaxreplay._base.stats import NAMES
from jaxreplay._buffers.buffer_core import BufferCore, lookup, stored_keys
from jaxreplay._buffers.state import BufferState, Index


def unnamed_removals(counts: np.ndarray, size: int) -> int:
    """Returns how many of the `size` items that a journal holds are counted as removed."""
    stats = dict(zip(NAMES, counts.tolist(), strict=True))
    return size - (stats["added"] - stats["displaced"] - stats["evicted"] - stats["popped"])


def without_removals(counts: np.ndarray, removals: int) -> np.ndarray:
    """Returns the counts, less this many pops and then evictions."""
    counts = counts.copy()
    popped = min(removals, counts[NAMES.index("popped")])
    counts[NAMES.index("popped")] -= popped
    counts[NAMES.index("evicted")] -= removals - popped
    return counts


@compiled()
def evict_impossible(core: BufferCore, state: BufferState) -> Index:
    """Evicts the items that came back, but are stale or have a newer duplicate."""
    entries = state.index.table.read()
    leaving = core.is_stale(entries.version, state.index.version)
    if core.unique:
        keys = stored_keys(state)
        # Equal keys all find the same slot, which identifies their group.
        found = keys.for_all(lambda *rows: lookup(state, rows), keys.numbers, 16)
        group = jnp.where(entries.stored, found, -1)
        by_age = (group, entries.serial.high, entries.serial.low, iota(core.capacity))
        group, _, _, slot = jax.lax.sort(by_age, num_keys=3)
        leaving = leaving.at[slot[:-1]].max(group[:-1] == group[1:])
    return core.evict(state.index, leaving, True)
