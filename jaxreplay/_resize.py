"""Carries a state's items over to another buffer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import _checks
from jaxreplay._backend.indexing import iota, put, take
from jaxreplay._batch import Receipt
from jaxreplay._bucketed import Bucketed, BucketedState
from jaxreplay._buffer import Buffer
from jaxreplay._cursor import Cursor
from jaxreplay._jax import PyTree, compiled, count
from jaxreplay._ledger import Plain, ledger_of, state_of
from jaxreplay._mesh import Shard
from jaxreplay._replay import Rows
from jaxreplay._sharded import Sharded
from jaxreplay._stats import tally
from jaxreplay._trajectory import TrajectoryBuffer


def resize(buffer: Any, state: PyTree, new_buffer: Any, *, key: Array | None = None) -> PyTree:
    """A state of `new_buffer` with the items of `state`, as far as its overflow rule keeps them.

    They are offered oldest first, with their priorities and versions. The counts carry on: an item
    that finds no room is `displaced`, and a duplicate or a stale one is `evicted`.
    An earlier id names its own item or nothing, so take new ones. `Reservoir` needs a `key`.

    The parts may differ too, but not the mesh, a view's sizes, or how many buckets or
    environments there are.

    >>> small, large = jxr.fifo(2), jxr.fifo(4)
    >>> state = jxr.resize(large, large.add(large.init(0), jnp.arange(3)), small)
    >>> small.contents(state).data.tolist(), int(small.stats(state).displaced)
    ([1, 2], 1)
    """
    if not isinstance(buffer, Plain | Bucketed | Sharded) or _shape(buffer) != _shape(new_buffer):
        raise ValueError(
            "resize takes two buffers of one kind, with the same buckets, environments, mesh and "
            f"sizes in their views, but got {buffer} and {new_buffer}."
        )
    buffer._check(state)
    inner = new_buffer.buffer if isinstance(new_buffer, Bucketed | Sharded) else new_buffer
    key = _checks.key_for(inner.overflow, key) if isinstance(inner, Buffer) else None
    if isinstance(buffer, Sharded):
        state, bad = _resize_shards(buffer, state, inner)
    elif isinstance(buffer, Bucketed):
        keys = None if key is None else jax.random.split(key, buffer.num_buckets)
        buckets, bad = jax.vmap(_resize, (None, 0, None, 0))(
            buffer.buffer, state.buckets, inner, keys
        )
        state = BucketedState(buckets, jax.tree.map(jnp.copy, state.strays))
    else:
        state, bad = _resize(buffer, state, new_buffer, key)
    if not isinstance(bad, jax.core.Tracer) and bad.any():
        raise ValueError(f"{bad.sum()} items have priorities that {inner.sampler} cannot take.")
    return state


def _shape(buffer: Any) -> Any:
    if isinstance(buffer, TrajectoryBuffer):
        return buffer.num_envs, buffer.view._reach
    if isinstance(buffer, Sharded):
        return buffer.mesh, buffer.axis, _shape(buffer.buffer)
    return type(buffer), getattr(buffer, "num_buckets", None)


@compiled()
def _resize_shards(old: Sharded, state: PyTree, new: Plain) -> tuple[PyTree, Array]:
    def one(shard: Shard, new: Plain) -> tuple[PyTree, Array]:
        moved, bad = _resize(shard.buffer, shard.state, new, None)
        return moved, bad[None]

    return old._change(one, state, new)


@compiled()
def _resize(old: Plain, state: Any, new: Any, key: Any) -> tuple[PyTree, Array]:
    """The new state, and how many priorities it could not take."""
    if isinstance(old, Buffer):
        batch = old.contents(state)
        items, slot = batch.data, batch.ids.slot
    else:
        slot = state.lanes.at(state.lanes.turns(state.lanes.length)).ravel()
        items = jax.vmap(lambda at: Cursor(state, at, at < old.capacity).steps())(slot)
    entries, before = state.books.read(slot), ledger_of(old, state)
    empty = dataclasses.replace(new.init(state.like), version=state.version)
    moved, receipt = new._offer(
        empty, Rows(items, entries.stored, entries.priority, entries.version), key
    )

    # What `add` cannot be told comes from the old ledger: serial numbers, and how far into its
    # episode each step is, which matters where the episode's start is gone.
    ledger, source = ledger_of(new, moved), _sources(moved, receipt, slot, old.capacity)
    for name in {"serial", "clock", "first"} & ledger.keys():
        ledger[name] = take(before[name], source)
    stats = new._stats(moved)
    bad, duplicate, stale = (
        refused.astype(jnp.int32)
        for refused in (stats.refused_invalid, stats.refused_duplicate, stats.refused_stale)
    )
    evicted = bad + duplicate + stale
    displaced = count(entries.stored) - moved.size - evicted
    ledger["counts"] = tally(state.books.counts, displaced=displaced, evicted=evicted)[:-1].words()
    ledger |= {name: before[name] for name in {"default_priority", "cuts"} & ledger.keys()}
    return state_of(new, ledger, moved.stores), bad


def _sources(moved: Any, receipt: Receipt, slot: Array, none: int) -> Array:
    """For each new slot, the old one whose item it holds."""
    target = moved.books.locate(receipt.ids)
    return put(jnp.full_like(iota(moved.books.capacity), none), target, slot, unique=True)
