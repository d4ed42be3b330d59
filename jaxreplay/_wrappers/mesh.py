"""One shard's side of a sharded call: its state, its ids, and its exchange with the others."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxreplay._backend import versions
from jaxreplay._backend.collectives import at_once
from jaxreplay._backend.indexing import iota, peek
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._base.stats import Count
from jaxreplay._buffers.core import Core
from jaxreplay._common.pytrees import PyTree, register_dataclass
from jaxreplay._index.tree import Draw, SumTree


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class ShardedState:
    """The state of a `Sharded`. Its fields are private, and each is split over the mesh."""

    shards: Any  # a state, each leaf [num_shards, ...]
    # uint32[num_shards]; how often the items were resharded. That invalidates older ids.
    deal: Array

    def __repr__(self) -> str:
        if not getattr(self.deal, "is_fully_addressable", True):
            return "ShardedState(on several processes)"
        return f"ShardedState({self.shards})"


class Shard(NamedTuple):
    core: Core
    state: Any
    deal: Array  # uint32[]
    axis: str

    @property
    def number(self) -> Array:
        return lax.axis_index(self.axis)

    def publish(self, ids: Ids) -> Ids:
        """Returns global ids: slots are numbered across shards, and include `deal`."""
        named = ids.serial != 0
        slot = jnp.where(named, ids.slot + self.number * self.core.capacity, 0)
        high = jnp.where(named, ids.serial.high ^ (self.deal << 24), 0)
        return Ids(slot, Count(high, ids.serial.low))

    def localize(self, ids: Ids) -> Ids:
        """Returns local ids. The slots of other shards are out of this one's range."""
        serial = Count(ids.serial.high ^ (self.deal << 24), ids.serial.low)
        return Ids(ids.slot - self.number * self.core.capacity, serial)

    def deliver(self, batch: Batch) -> Batch:
        """This shard's part of a batch, each of whose rows is valid in one shard at most."""
        shards = lax.psum(1, self.axis)  # A Python number.

        def exchange(field: Array) -> Array:
            parts = field.reshape(shards, len(field) // shards, *field.shape[1:])
            return lax.all_to_all(parts, self.axis, 0, 0).reshape(field.shape)

        offers = at_once(exchange, dataclasses.replace(batch, ids=self.publish(batch.ids)))
        # Chosen and not summed, so that every bit arrives. Invalid rows are zeros in all offers.
        mine = len(offers.valid) // shards
        sender = jnp.argmax(offers.valid.reshape(shards, mine), axis=0).astype(jnp.int32)
        return jax.tree.map(lambda field: peek(field, sender * mine + iota(mine)), offers)

    def collect(self, rows: PyTree) -> PyTree:
        """The rows of all shards, in their order."""
        return at_once(lambda field: lax.all_gather(field, self.axis, tiled=True), rows)


def weigh_shards(totals: Array, key: Array, n: int) -> Draw:
    """`n` shards, each drawn in proportion to its total weight."""
    tree = SumTree(len(totals))
    return tree.draw(tree.build_scaled(totals), key, n)


def mapped(
    fn: Callable[..., Any],
    mesh: Mesh,
    specs: tuple[Any, ...],
    out_specs: Any,
    *,
    check: bool = True,
) -> Any:
    """`shard_map`, for arguments of any sharding, also on a mesh with explicit axes."""
    explicit = versions.explicit_axes(mesh)

    def place(value: PyTree, spec: Any) -> PyTree:
        if not explicit:
            return value
        spec = P(*(name if name in explicit else None for name in spec))
        return versions.reshard(value, jax.NamedSharding(mesh, spec))

    run = versions.shard_map(fn, mesh, specs, out_specs, check)
    return lambda *args: run(*map(place, args, specs))
