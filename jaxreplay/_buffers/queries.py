"""The methods that look items up by id. Each is written here, once, for every buffer and wrapper.

`get` reads the items. The others ask only the index, through a `Query`, which an engine routes as
it does a `get`. The private function after each is that query's answer, which each core gives.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.barriers import materialize_off_cpu, materialize_on_cpu
from jaxreplay._backend.jit import replicated
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, RelativeIds
from jaxreplay._base.checks import Values
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Router
from jaxreplay._buffers.operation import Query, operation
from jaxreplay._buffers.state import Index
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index import episode_ends
from jaxreplay._index.step_rings import StepRings


@operation()
def get(engine: Router, state: PyTree, ids: Ids, query: Query | None = None) -> Batch:
    """Returns a batch whose fields lead with the shape of the ids.

    An engine takes ids along one axis, which its shards must be able to split evenly.
    """
    shape = ids.shape
    num_ids = math.prod(shape)
    num_null_ids = -num_ids % engine.num_shards

    def flattened(values: Array) -> Array:
        rows = values.reshape(num_ids, *values.shape[len(shape) :])
        if num_null_ids == 0:
            return rows
        return jnp.pad(rows, [(0, num_null_ids)] + [(0, 0)] * (rows.ndim - 1))

    batch = engine.get(state, *jax.tree.map(flattened, (ids, query)))
    first_axis_stays_split = num_ids > 1 and shape[0] % engine.num_shards == 0
    if not first_axis_stays_split:
        batch = jax.tree.map(lambda rows: rows[:num_ids], replicated(batch))
    return jax.tree.map(lambda rows: rows.reshape((*shape, *rows.shape[1:])), batch)


@operation()
def window_ids(engine: Router, state: PyTree, ids: Ids) -> Ids:
    batch = get(engine, state, ids, Query(_window_ids))
    return batch.data.absolute(batch.ids)


def _window_ids(core: Core, index: Index, ids: Ids) -> Batch:
    planned: Batch = core.plan_batch_at(index, index.table.locate(ids))
    slot = core.window_slots(planned.data.slots)
    step_ids = Ids(slot, index.table.read(slot).serial)
    batch = dataclasses.replace(planned, data=RelativeIds.between(planned.ids, step_ids))
    return materialize_off_cpu(batch)


@operation()
def steps_left(engine: Router, state: PyTree, ids: Ids) -> Array:
    _require_episodes(engine, "steps_left")
    return get(engine, state, ids, Query(_steps_left)).data


def _steps_left(core: Core, index: Index[StepRings], ids: Ids) -> Batch:
    slot = index.table.locate(ids)
    return _answered(ids, slot < core.no_slot, episode_ends.steps_left(index.ring, slot))


def checked_offset(ids: Ids, offset: ArrayLike) -> Values:
    """Returns the `offset` of a `shift` of these ids as an array."""
    array = checks.typed(offset, np.dtype(np.int32), "offset")
    if array.ndim and array.shape[: len(ids.shape)] != ids.shape:
        raise ValueError(
            f"offset has shape {array.shape}, but must be a scalar, or start with the shape of "
            f"the ids, {ids.shape}."
        )
    return array


@operation()
def shift(engine: Router, state: PyTree, ids: Ids, offset: Values) -> Ids:
    _require_episodes(engine, "shift")
    offset = jnp.broadcast_to(offset, offset.shape or ids.shape)
    batch = get(engine, state, ids, Query(_shift, (offset,)))
    return batch.data.absolute(batch.ids)


def _shift(core: Core, index: Index[StepRings], ids: Ids, offset: Array) -> Batch:
    rings = index.ring
    slot = index.table.locate(ids)
    start = jnp.expand_dims(slot, range(1, offset.ndim))
    # A CPU would otherwise compute the caller's offsets anew for each use.
    offset, fits = checks.cast(materialize_on_cpu(offset), jnp.int32)
    exists = fits & episode_ends.is_in_episode(rings, start, offset)
    new_slot = jnp.where(exists, rings.in_ring_of(start, start + offset), core.no_slot)
    shifted = Ids(new_slot, index.table.read(new_slot).serial)
    batch = _answered(ids, slot < core.no_slot, RelativeIds.between(ids, shifted))
    return materialize_off_cpu(batch)


def _answered(ids: Ids, is_stored: Array, answers: PyTree) -> Batch:
    """Returns a batch with only what an engine needs to route the answers of stored items."""
    return Batch(answers, is_stored, ids, None, None, None)  # type: ignore[arg-type]


def _require_episodes(engine: Router, method: str) -> None:
    for source in engine.sources():
        source.require_core(TrajectoryCore, method)
