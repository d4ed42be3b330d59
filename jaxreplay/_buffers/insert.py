"""Enters the rows of an add in a `Buffer`'s slot table and ring."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.numbers import count, ranks
from jaxreplay._base import stats
from jaxreplay._base.batch import Ids
from jaxreplay._base.stats import Count
from jaxreplay._index.ring import Ring
from jaxreplay._index.table import Entries, SlotTable, Specs
from jaxreplay._index.tree import Nodes
from jaxreplay._parts.overflow import Placement, fill, wrap_around


class Inserted(NamedTuple):
    """What became of each row."""

    accepted: Array  # bool[n]
    ids: Ids  # [n]; arbitrary for a row that was not accepted
    target: Array  # int32[n]; the slot to write the row to, or no slot


def insert(
    table: SlotTable,
    specs: Specs,
    free: Array,
    wanted: Array,
    placement: Placement,
    priority: Array,
    version: Array,
) -> tuple[SlotTable, Inserted]:
    """Numbers, writes and counts the `wanted` rows as they were placed, with `free` slots left."""
    accepted = placement.accepted
    serial = table.added + (ranks(accepted) + 1)
    target = jnp.where(placement.stays, placement.slot, table.capacity)
    entries = Entries(serial, priority, version, hidden=jnp.zeros_like(accepted))
    table = table.write(specs, target, entries).tally(
        added=count(accepted),
        displaced=jnp.maximum(count(accepted) - free, 0),
        refused_full=count(wanted & ~accepted),
    )
    return table, Inserted(accepted, Ids(placement.slot, serial), target)


def append(
    table: SlotTable,
    specs: Specs,
    ring: Ring,
    wanted: Array,
    priority: Array,
    version: Array,
    *,
    overwrites: bool,
) -> tuple[SlotTable, Ring, Inserted]:
    """Places rows at the ring's tail and inserts them, in one kernel.

    A full ring refuses them, or drops its oldest items if it `overwrites`.
    """
    slots, words = array_spec(wanted.shape, jnp.int32), array_spec(wanted.shape, jnp.uint32)
    tops = {name: Nodes((), nodes.crown) for name, nodes in table.trees.items()}
    packed, counts, extent, inserted = run_kernel(
        "append",
        functools.partial(_append_in_jax, ring.capacity, overwrites),
        sizes=[ring.capacity, overwrites, *stats.places("added", "displaced", "refused_full")],
        updated=[table.entries, table.counts, ring.extent],
        inputs=[ring.slots, ring.mixed, wanted, priority, version, tops],
        results=[Inserted(array_spec(wanted.shape, bool), Ids(slots, Count(words, words)), slots)],
    )
    entries = Entries(inserted.ids.serial, priority, version, hidden=jnp.zeros_like(wanted))
    table = dataclasses.replace(table, entries=packed, counts=counts)
    table = table.follow(specs, inserted.target, entries)
    return table, dataclasses.replace(ring, extent=extent), inserted


def _append_in_jax(
    capacity: int,
    overwrites: bool,
    packed: Array,
    counts: Count,
    extent: Array,
    slots: Array,
    mixed: Array,
    wanted: Array,
    priority: Array,
    version: Array,
    tops: dict[str, Nodes],
) -> tuple[Array, Count, Array, Inserted]:
    """The write to the entries waits for the `tops` of the trees, which the kernel need not do."""
    table = SlotTable(packed, tops, jnp.float32(1), counts, capacity)
    ring = Ring(slots, None, extent, mixed, capacity)
    placement = (wrap_around if overwrites else fill)(ring, wanted)
    table, inserted = insert(table, {}, capacity - ring.size, wanted, placement, priority, version)
    return table.entries, table.counts, placement.ring.extent, inserted
