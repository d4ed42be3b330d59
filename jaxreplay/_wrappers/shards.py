"""The engine of `Sharded`, which runs a core on each device."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Engine
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import Index, State
from jaxreplay._common.pytrees import STATIC, PyTree, flatten, pytree_dataclass
from jaxreplay._index.tree import Draw
from jaxreplay._parts.part import traits
from jaxreplay._storage.storage import Maker
from jaxreplay._wrappers.mesh import Shard, ShardedState, mapped, weigh_shards


@pytree_dataclass
@dataclass(frozen=True)
class Shards(Engine):
    core: Core
    mesh: Mesh = field(metadata=STATIC)
    axis: str = field(metadata=STATIC)

    @property
    def num_shards(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def member_axis(self) -> dict[str, int]:
        return {"num_shards": self.num_shards}

    def members(self, state: ShardedState) -> State:
        return state.shards

    def each(self, fn: Callable[[Any], Array], state: ShardedState) -> Array:
        # Not by `vmap`, under which a tiled store cannot be reshaped on a mesh with explicit axes.
        split = P(self.axis)
        run = mapped(jax.vmap(fn), self.mesh, (split,), split, check=False)
        return jax.jit(run)(state.shards)

    def check(self, state: ShardedState, stack: tuple[int, ...] = ()) -> None:
        checks.kind_of_state(state, ShardedState)
        if (shards := state.deal.shape[-1]) != self.num_shards:
            raise ValueError(f"state has {shards} shards, but this buffer has {self.num_shards}.")
        self.core.check(state.shards, (*stack, self.num_shards))

    def check_split(self, name: str, n: int) -> None:
        if n % self.num_shards:
            raise ValueError(
                f"{name} is {n}, but must be a multiple of {self.num_shards}, the number of shards."
            )

    def own_arrays(self, state: ShardedState) -> dict[str, Array]:
        return {"deal": state.deal}

    def assemble(self, index: Index, stores: dict[str, Any], arrays: Any) -> ShardedState:
        return ShardedState(super().assemble(index, stores, {}), arrays["deal"])

    def rows(self, state: ShardedState, items: PyTree, **per_row: Any) -> Any:
        return self.core.rows(state.shards, items, **per_row)

    def init(self, spec: PyTree, empty: Maker) -> ShardedState:
        fields, structure = flatten(spec)
        return self._init(structure=structure, fields=tuple(fields), empty=empty)

    @compiled("structure", "fields", "empty")
    def _init(self, *, structure: Any, fields: Any, empty: Maker) -> ShardedState:
        def one(core: Core) -> ShardedState:
            shard = core.init(structure.unflatten(fields), empty)
            return jax.tree.map(
                lambda leaf: leaf[None], ShardedState(shard, jnp.zeros((), jnp.uint32))
            )

        return mapped(one, self.mesh, (P(),), P(self.axis))(self.core)

    @compiled()
    def offer(self, state: ShardedState, rows: Rows, key: Any) -> tuple[ShardedState, Receipt]:
        def one(shard: Shard, rows: Rows) -> tuple[Any, Receipt]:
            if rows.priority is None:
                rows = rows._replace(priority=lax.pmax(shard.state.index.table.largest, self.axis))
            local, receipt = shard.core.offer(shard.state, rows, None)
            receipt = Receipt(receipt.accepted, shard.publish(receipt.ids))
            return local, jax.tree.map(lambda field: field.reshape(rows.mask.shape), receipt)

        items, first, like = (
            rows.items,
            *(jax.tree.leaves(x)[0] for x in (rows.items, state.shards.like)),
        )
        if not (lead := first.shape[: first.ndim - like.ndim]):  # One item, for one shard.
            items, lead = jax.tree.map(lambda field: field[None], items), (1,)
        self.check_split("The number of items", lead[-1])
        rows = jax.tree.map(lambda value: _spread(value, lead), rows._replace(items=None))
        spec = P(*[None] * (len(lead) - 1), self.axis)
        return self.run(one, state, (rows._replace(items=items), spec), result=spec)

    @compiled()
    def change(self, state: ShardedState, change: Change) -> ShardedState:
        def one(shard: Shard, split: list[Any], whole: list[Any]) -> tuple[Any, None]:
            if any(splits):
                split = shard.collect(split) if by_id else jax.tree.map(lambda own: own[0], split)
            mine = structure.unflatten(
                b if a is None else a for a, b in zip(split, whole, strict=True)
            )
            mine = mine.aimed_at(shard.localize(mine.target)) if by_id else mine
            return shard.core.change(shard.state, mine), None

        # A batch's ids and values are sharded, and XLA would gather each array on its own.
        (leaves, structure), by_id = flatten(change), isinstance(change.target, Ids)
        per_id = isinstance(ids := change.target, Ids) and len(ids) % self.num_shards == 0
        splits = [leaf is change.target or (per_id and leaf.ndim > 0) for leaf in leaves]
        split, whole = (
            [leaf if flag == side else None for leaf, flag in zip(leaves, splits, strict=True)]
            for side in (True, False)
        )
        return self.run(one, state, (split, P(self.axis)), (whole, P()))[0]

    @compiled("n", "replace")
    def sample(self, state: ShardedState, key: Any, by: Any, *, n: int, replace: bool) -> Batch:
        def one(shard: Shard, key: Array, by: Any) -> Batch:
            # All shards agree on who owns each row. Each draws n rows, and reads only its own.
            (owner_key, key), core = jax.random.split(key), shard.core
            pool = core.pool(shard.state.index, by)
            totals = lax.all_gather(pool.total(), self.axis)
            owner, draw = weigh_shards(totals, owner_key, n), pool.draw(key, n)
            even = traits(pool.sampler).uniform
            probability = 1 / totals.sum() if even else owner.probability * draw.probability
            mine = draw.valid & (owner.indices == shard.number)
            draw = Draw.where(mine, draw.indices, probability, core.capacity)
            plan = core.planned(shard.state.index, core.lawful(shard.state.index, draw), key)
            return shard.deliver(core.fetch(shard.state, plan))

        return self._read(one, state, key, by)

    @compiled("n", "replace")
    def sample_locally(
        self, state: ShardedState, key: Any, by: Any, *, n: int, replace: bool
    ) -> Batch:
        def one(shard: Shard, key: Array, by: Any) -> Batch:
            key, shards = jax.random.fold_in(key, shard.number), self.num_shards
            batch = shard.core.sample(shard.state, key, by, n=n // shards, replace=replace)
            probability = batch.probability / shards
            return dataclasses.replace(batch, ids=shard.publish(batch.ids), probability=probability)

        return self._read(one, state, key, by)

    @compiled("window")
    def get(self, state: ShardedState, ids: Ids, *, window: bool = False) -> Batch:
        def one(shard: Shard, ids: Ids) -> Batch:
            return shard.deliver(shard.core.get(shard.state, shard.localize(ids), window=window))

        self.check_split("The number of ids", len(ids))
        return self._read(one, state, ids)

    @compiled()
    def contents(self, state: ShardedState) -> Batch:
        def one(shard: Shard) -> Batch:
            batch = shard.core.contents(shard.state)
            return dataclasses.replace(batch, ids=shard.publish(batch.ids))

        return self._read(one, state)

    def size(self, state: ShardedState) -> Array:
        return count(state.shards.index.ring.size)

    def can_sample(self, state: ShardedState, n: Any) -> Array:
        return (self.size(state) >= n) & (self.total_weight(state) > 0)

    @compiled()
    def total_weight(self, state: ShardedState) -> Array:
        return self._read(lambda shard: shard.core.total_weight(shard.state)[None], state).sum()

    @compiled()
    def stats(self, state: ShardedState) -> Stats:
        def one(shard: Shard) -> Stats:
            return jax.tree.map(lambda half: half[None], shard.core.stats(shard.state))

        stats = self._read(one, state)
        return type(stats)(**{name: each.sum() for name, each in vars(stats).items()})

    def run(
        self, one: Callable[..., Any], state: ShardedState, *args: Any, result: Any = None
    ) -> tuple[ShardedState, PyTree]:
        """Runs `one(shard, *values)` on each shard, for its new state and a result.

        Each argument is a value and the spec by which it is split. By default, results are joined
        along their first axis.
        """

        def local(core: Core, state: ShardedState, *values: PyTree) -> tuple[PyTree, PyTree]:
            mine = jax.tree.map(lambda leaf: leaf[0], state)
            changed, other = one(Shard(core, mine.shards, mine.deal, self.axis), *values)
            return jax.tree.map(lambda leaf: leaf[None], changed), other

        split = P(self.axis)
        values, specs = zip((self.core, P()), (state, split), *args, strict=True)
        shards, other = mapped(local, self.mesh, specs, (split, result or split))(*values)
        return ShardedState(shards, state.deal), other

    def _read(self, one: Callable[..., Any], state: ShardedState, *args: Any) -> Any:
        return self.run(lambda *given: (None, one(*given)), state, *((x, P()) for x in args))[1]


def _spread(value: Array, shape: tuple[int, ...]) -> Array:
    return value if value.shape == shape else jnp.broadcast_to(value, shape)
