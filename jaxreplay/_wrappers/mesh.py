"""One shard's side of a sharded call: its state, its ids, and its exchange with the others."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxreplay._backend import versions
from jaxreplay._backend.collectives import in_one_collective
from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.count import Count
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import State
from jaxreplay._common.pytrees import PyTree, register_dataclass

_GENERATION_SHIFT = 24  # An id has the generation in the top 8 bits of its serial number.


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class ShardedState:
    """The state of a `Sharded`. Its fields are private, and each is split over the mesh."""

    shards: State  # Each leaf is [num_shards, ...].
    # uint32[num_shards]; how often the items were resharded. Each time voids the older ids.
    generation: Array

    def __repr__(self) -> str:
        if not getattr(self.generation, "is_fully_addressable", True):
            return "ShardedState(on several processes)"
        return f"ShardedState({self.shards})"


class Shard(NamedTuple):
    """What one device has of a sharded buffer, within `shard_map`."""

    core: Core
    state: State
    generation: Array  # uint32[]
    axis: str

    @property
    def number(self) -> Array:
        return lax.axis_index(self.axis)

    def global_ids(self, ids: Ids) -> Ids:
        """Returns the ids that users see, whose slots are numbered across all shards."""
        is_real = ids.serial != 0
        slot = jnp.where(is_real, ids.slot + self.number * self.core.capacity, 0)
        high = jnp.where(is_real, ids.serial.high ^ (self.generation << _GENERATION_SHIFT), 0)
        return Ids(slot, Count(high, ids.serial.low))

    def local_ids(self, ids: Ids) -> Ids:
        """Returns ids in this shard's numbering, in which other shards' slots are out of range."""
        serial = Count(ids.serial.high ^ (self.generation << _GENERATION_SHIFT), ids.serial.low)
        return Ids(ids.slot - self.number * self.core.capacity, serial)

    def offer(self, rows: Rows) -> tuple[State, Receipt]:
        """Returns this shard's state with rows added, and their receipt with global ids."""
        if rows.priority is None:  # The default is the largest that any shard has seen.
            rows = rows._replace(priority=lax.pmax(self.state.index.table.max_priority, self.axis))
        state, receipt = self.core.offer(self.state, rows, None)
        return state, Receipt(receipt.accepted, self.global_ids(receipt.ids))

    def exchange(self, batch: Batch) -> Batch:
        """Returns this shard's part of a batch, whose rows are each valid in one shard at most."""
        num_shards = lax.psum(1, self.axis)  # This is a Python number.

        def all_to_all(field: Array) -> Array:
            parts = field.reshape(num_shards, len(field) // num_shards, *field.shape[1:])
            return lax.all_to_all(parts, self.axis, 0, 0).reshape(field.shape)

        # Each shard receives every shard's version of its own rows.
        batch = dataclasses.replace(batch, ids=self.global_ids(batch.ids))
        received = in_one_collective(all_to_all, batch)
        # The valid version is chosen and not summed, so that every bit arrives. If none is valid,
        # all are zeros.
        num_own = len(received.valid) // num_shards
        sender = jnp.argmax(received.valid.reshape(num_shards, num_own), axis=0).astype(jnp.int32)
        row = sender * num_own + iota(num_own)
        return jax.tree.map(lambda field: gather_clip(field, row), received)

    def all_gather(self, rows: PyTree) -> PyTree:
        """Returns the rows of all shards, in their order."""
        return in_one_collective(lambda field: lax.all_gather(field, self.axis, tiled=True), rows)


def map_over_mesh(
    fn: Callable[..., PyTree],
    mesh: Any,  # A `Mesh`, or an abstract one.
    in_specs: tuple[P, ...],
    out_specs: PyTree,
    *,
    check: bool = True,
) -> Callable[..., PyTree]:
    """Returns `shard_map` of a function, for arguments of any sharding, also on explicit axes."""
    explicit_axes = versions.explicit_axes(mesh)
    mapped = versions.shard_map(fn, mesh, in_specs, out_specs, check)

    def place(value: PyTree, spec: P) -> PyTree:
        if not explicit_axes:
            return value
        explicit_spec = P(*(name if name in explicit_axes else None for name in spec))
        return versions.reshard(value, jax.NamedSharding(mesh, explicit_spec))

    return lambda *args: mapped(*map(place, args, in_specs))
