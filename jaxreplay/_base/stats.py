"""A buffer's counters: as users read them, and as a state keeps them."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._base.count import Count
from jaxreplay._common.pytrees import register_dataclass


@register_dataclass
@dataclass(frozen=True)
class Stats:
    """A buffer's counters. Each is a 64-bit scalar, and `int(count)` reads it.

    Rows offered = `added` + all `refused_*`, and `added` = size + `displaced` + `evicted` +
    `popped`. `displaced` counts items that were overwritten to make room. `ignored_updates` counts
    updates to stored items that had an invalid priority or field.
    """

    added: Count
    displaced: Count
    evicted: Count
    popped: Count
    refused_full: Count
    refused_duplicate: Count
    refused_stale: Count
    refused_invalid: Count
    ignored_updates: Count


@register_dataclass
@dataclass(frozen=True)
class TrajectoryStats(Stats):
    """`Stats`, where a row is a step."""

    cuts: Count  # The open episodes that were cut, and marked as truncated.


@register_dataclass
@dataclass(frozen=True)
class GroupedStats(Stats):
    """`Stats` in units of groups, and counts of the rows that are in no finished group."""

    open_rows: Count  # The rows of unfinished groups.
    dropped_rows: Count  # The rows of dropped groups, and stale rows that met a fresh group.
    invalid_rows: Count  # The rows that were refused for a bad value.


STAT_NAMES = tuple(field.name for field in dataclasses.fields(Stats))  # Files keep this order.

# A state keeps these counters in one vector, so that one write updates them all. Only a trajectory
# buffer counts `cuts`. Only a `Buffer` counts `rewrites`: the calls of `update_items`, by which a
# journal knows that stored items may have changed.
OWN_COUNTERS = "cuts", "rewrites"
_COUNTERS = (*STAT_NAMES, *OWN_COUNTERS)


def counter_index(name: str) -> int:
    """Returns where a counter lies in a state's vector."""
    return _COUNTERS.index(name)


def zero_counts() -> Count:
    """Returns the vector of counters of a new state."""
    return Count(jnp.zeros(len(_COUNTERS), jnp.uint32), jnp.zeros(len(_COUNTERS), jnp.uint32))


def increment(counts: Count, **amounts: ArrayLike) -> Count:
    """Returns a vector of counters with an amount added to each named one."""
    index = np.arange(len(_COUNTERS))
    vectors = (jnp.where(index == counter_index(name), n, 0) for name, n in amounts.items())
    return counts + sum(vectors)


def as_stats(counts: Count) -> Stats:
    """Returns those of a vector's counters that every buffer has."""
    return Stats(*(counts[counter_index(name)] for name in STAT_NAMES))
