"""Moves a state's items to another buffer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from jaxreplay._backend.indexing import iota, put, take
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base.stats import Stats, tally
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.sequence_core import SequenceCore
from jaxreplay._buffers.snapshot import snapshot_of, state_of
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._common.pytrees import PyTree, is_traced
from jaxreplay._parts.cursor import Cursor, Reads
from jaxreplay._parts.overflow import Reservoir
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._wrappers.buckets import BucketedState, Buckets
from jaxreplay._wrappers.episodes import deal
from jaxreplay._wrappers.groups import Groups
from jaxreplay._wrappers.mesh import Shard
from jaxreplay._wrappers.shards import Shards


def resize(buffer: Any, state: PyTree, new_buffer: Any, *, key: Array | None = None) -> PyTree:
    """Returns a state of `new_buffer` with the items of `state` that its overflow rule keeps.

    Items are added oldest first, with their priorities and versions. The counters continue: an item
    that finds no room counts as `displaced`, and a duplicate, stale or used-up one as `evicted`.
    Old ids may stop matching, but never match another item. `Reservoir` needs a `key`, and
    cannot grow once it has dropped a row.

    The sampler and overflow rule may differ too, but not the mesh, a view's sizes, or the number of
    buckets or size of groups. With another `num_envs`, open episodes are truncated, and each
    episode moves to one environment. A `SequenceBuffer` must keep its `num_envs`.

    >>> small, large = jxr.fifo(2), jxr.fifo(4)
    >>> state = jxr.resize(large, large.add(large.init(0), jnp.arange(3)), small)
    >>> small.contents(state).data.tolist(), int(small.stats(state).displaced)
    ([1, 2], 1)
    """
    old, new = engine_of(buffer), engine_of(new_buffer)
    if not (isinstance(old, Engine) and isinstance(new, Engine)) or _shape(old) != _shape(new):
        raise ValueError(
            "resize takes two buffers of one kind, with the same buckets, groups, mesh and "
            f"sizes in their views or sequences, but got {buffer} and {new_buffer}."
        )
    old.check(state)
    key = new.core.add_key(key)
    if _enlarges_reservoir(old.core, new.core):
        _refuse_lost_rows(buffer.stats(state))
    if isinstance(old, Shards):
        state, bad = _resize_shards(old, state, new.core)
    elif isinstance(old, Buckets):
        keys = None if key is None else jax.random.split(key, old.num_buckets)
        buckets, bad = jax.vmap(_resize, (None, 0, None, 0))(
            old.core, state.buckets, new.core, keys
        )
        state = BucketedState(buckets, jax.tree.map(jnp.copy, state.strays))
    elif isinstance(old, Groups):
        whole, bad = _resize(old.core, state.whole, new.core, key)
        rest = jax.tree.map(jnp.copy, dataclasses.replace(state, whole=None))
        state = dataclasses.replace(rest, whole=whole)
    else:
        state, bad = _resize(old.core, state, new.core, key)
    if not isinstance(bad, jax.core.Tracer) and bad.any():
        raise ValueError(f"{bad.sum()} items have priorities that {new.core.sampler} cannot take.")
    return state


def _enlarges_reservoir(old: Core, new: Core) -> bool:
    are_reservoirs = all(
        isinstance(core, BufferCore) and isinstance(core.overflow, Reservoir) for core in (old, new)
    )
    return are_reservoirs and new.capacity > old.capacity


def _refuse_lost_rows(stats: Stats) -> None:
    """Raises if a reservoir has dropped rows, to which the new slots would owe an equal chance."""
    has_dropped = stats.displaced + stats.refused_full > 0
    if not is_traced(has_dropped) and has_dropped:
        raise ValueError(
            "A reservoir that has dropped rows cannot grow: the next rows would fill the new "
            "slots, and its sample would no longer be uniform. To start a new stream with its "
            "items, add contents(state).trim().data to an empty state of the larger one."
        )


def _shape(engine: Engine) -> Any:
    core, mesh = engine.core, (engine.mesh, engine.axis) if isinstance(engine, Shards) else None
    return (
        engine.member_axis,
        mesh,
        isinstance(engine, Groups) and (engine.group_size, engine.max_open),
        core.kind,
        isinstance(core, EnvCore) and core.reach,
        isinstance(core, SequenceCore) and core.num_envs,  # It has no episodes to move.
    )


@compiled()
def _resize_shards(old: Shards, state: PyTree, new: Core) -> tuple[PyTree, Array]:
    def one(shard: Shard, new: Core) -> tuple[PyTree, Array]:
        moved, bad = _resize(shard.core, shard.state, new, None)
        return moved, bad[None]

    return old.run(one, state, (new, P()))


@compiled()
def _resize(old: Core, state: Any, new: Core, key: Any) -> tuple[PyTree, Array]:
    """The new state, and how many priorities it could not take."""
    table, ring = state.index.table, state.index.ring
    cut, dealt = jnp.zeros((), jnp.int32), False
    if isinstance(old, TrajectoryCore) and isinstance(new, TrajectoryCore):
        slot = ring.at(ring.turns(ring.length))
        if dealt := old.num_envs != new.num_envs:
            slot, cut = deal(state.index, slot, new), count((ring.sizes > 0) & ~ring.newest.ended)
            ring = old.end_episodes(state.index, jnp.ones(old.num_envs, bool)).ring
        slot = slot.ravel()
        reads: Reads = jax.vmap(lambda at: Cursor(ring, at, at < old.capacity).steps())(slot)
        items = reads.from_storage(state.store, state.obs).steps()
    elif isinstance(old, SequenceCore):
        slot = ring.at(ring.turns(ring.length)).ravel()
        items = state.store.read(slot)
    else:
        batch = old.contents(state)
        items, slot = batch.data, batch.ids.slot
    entries, before = table.read(slot), snapshot_of(old, state.index)
    empty = new.init(state.like, DeviceStorage.empty)
    empty = dataclasses.replace(empty, index=empty.index.having(version=state.index.version))
    spent = entries.stored & (
        isinstance(new, BufferCore) and old.keeps_uses and new.is_spent(entries.uses)
    )
    rows = Rows(items, entries.stored & ~spent, entries.priority, entries.version)
    if isinstance(new, SequenceCore):  # The stored priorities are already those of the windows.
        new = dataclasses.replace(new, priority_from="first")
    moved, receipt = new.offer(empty, rows, key)

    # What `add` cannot be told comes from the old snapshot: serial numbers, uses, cuts, and how
    # far into its episode each step is, which matters where the episode's start is gone.
    snapshot, target = snapshot_of(new, moved.index), moved.index.table.locate(receipt.ids)
    source = put(jnp.full_like(iota(new.capacity), old.capacity), target, slot, unique=True)
    # Across episodes, the clock counts an environment's steps, and so does not move with them.
    anew = {"clock"} if dealt and ring.reach.across else set()
    carried = {"serial", "uses", "clock", "first", "cut"} - anew
    for name in carried & before.keys() & snapshot.keys():
        snapshot[name] = take(before[name], source)
    if isinstance(new, SequenceCore):
        snapshot["phase"] = (ring.phase + ring.sizes - snapshot["size"]) % new.period
    snapshot.pop("weight", None)  # The values above can change which steps can be sampled.
    stats = new.stats(moved)
    bad, duplicate, stale = (
        refused.astype(jnp.int32)
        for refused in (stats.refused_invalid, stats.refused_duplicate, stats.refused_stale)
    )
    evicted = bad + duplicate + stale + count(spent)
    displaced = old.size(state) - new.size(moved) - evicted
    counts = tally(table.counts, displaced=displaced, evicted=evicted, cuts=cut)
    kept = {
        "counts": counts[:-1].words(),
        "cuts": counts[-1].words(),
        "default_priority": table.largest,
    }
    snapshot |= {name: kept[name] for name in kept.keys() & snapshot.keys()}
    return state_of(new, snapshot, moved.stores), bad
