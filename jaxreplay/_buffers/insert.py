"""Enters the rows of an add in a `Buffer`'s slot table and ring."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.numbers import count, count_before
from jaxreplay._base.batch import Ids
from jaxreplay._base.count import Count
from jaxreplay._base.stats import counter_index
from jaxreplay._index.entries import Entries
from jaxreplay._index.ring import Ring
from jaxreplay._index.table import SlotTable, TreeSpecs
from jaxreplay._index.tree import Nodes
from jaxreplay._parts.overflow import Placement, fill_free_slots, replace_oldest


class NewEntries(NamedTuple):
    """What the slot table needs to know of the rows of an add."""

    wanted: Array  # bool[n]; whether a row is to be stored, if there is room.
    priority: Array  # float32[n]
    version: Array  # int32[n]


class Inserted(NamedTuple):
    """What became of each row."""

    accepted: Array  # bool[n]
    ids: Ids  # [n]; arbitrary for a row that was not accepted.
    target: Array  # int32[n]; the slot to write the row to, or `no_slot`.


def insert_placed(
    table: SlotTable, specs: TreeSpecs, rows: NewEntries, placement: Placement, num_free: Array
) -> tuple[SlotTable, Inserted]:
    """Numbers, writes and counts rows that were placed in a buffer with `num_free` free slots."""
    accepted = placement.accepted
    serial = table.counter("added") + (count_before(accepted) + 1)
    target = jnp.where(placement.stays, placement.slot, table.no_slot)
    entries = Entries(serial, rows.priority, rows.version, hidden=jnp.zeros_like(accepted))
    table = table.write(specs, target, entries)
    table = table.increment(
        added=count(accepted),
        displaced=jnp.maximum(count(accepted) - num_free, 0),
        refused_full=count(rows.wanted & ~accepted),
    )
    return table, Inserted(accepted, Ids(placement.slot, serial), target)


def insert_at_tail(
    table: SlotTable, specs: TreeSpecs, ring: Ring, rows: NewEntries, *, overwrites: bool
) -> tuple[SlotTable, Ring, Inserted]:
    """Places rows at the ring's tail and inserts them, which on a CPU is one native kernel.

    A full ring refuses them, or drops its oldest items if it `overwrites`. `_insert_at_tail_in_jax`
    shows what the kernel does.
    """
    shape = rows.wanted.shape
    slots = array_spec(shape, jnp.int32)
    words = array_spec(shape, jnp.uint32)
    counters = [counter_index(name) for name in ("added", "displaced", "refused_full")]
    # These only order the write after the trees' last one, so that XLA need not copy the entries.
    tree_tops = {name: Nodes((), nodes.crown) for name, nodes in table.trees.items()}
    packed, counts, extent, inserted = run_kernel(
        "append",
        functools.partial(_insert_at_tail_in_jax, ring.capacity, overwrites),
        sizes=[ring.capacity, overwrites, *counters],
        updated=[table.entries, table.counts, ring.extent],
        inputs=[ring.slots, ring.is_permuted, rows, tree_tops],
        results=[Inserted(array_spec(shape, bool), Ids(slots, Count(words, words)), slots)],
    )
    table = dataclasses.replace(table, entries=packed, counts=counts)
    # The kernel writes no uses and no trees.
    hidden = jnp.zeros_like(rows.wanted)
    entries = Entries(inserted.ids.serial, rows.priority, rows.version, hidden)
    table = table.write_uses_and_leaves(specs, inserted.target, entries)
    return table, dataclasses.replace(ring, extent=extent), inserted


def _insert_at_tail_in_jax(
    capacity: int,
    overwrites: bool,
    packed: Array,
    counts: Count,
    extent: Array,
    slots: Array,
    is_permuted: Array,
    rows: NewEntries,
    tree_tops: dict[str, Nodes],
) -> tuple[Array, Count, Array, Inserted]:
    # This table has only what the kernel is given. With no specs, it leaves the trees alone.
    unused_max_priority = jnp.float32(1)
    table = SlotTable(packed, tree_tops, unused_max_priority, counts, capacity)
    ring = Ring(slots, None, extent, is_permuted, capacity)
    place = replace_oldest if overwrites else fill_free_slots
    placement = place(ring, rows.wanted)
    table, inserted = insert_placed(table, {}, rows, placement, num_free=capacity - ring.size)
    return table.entries, table.counts, placement.ring.extent, inserted
