"""The engine of `Sharded`, which runs a core on each device.

`Sharded` refuses `take`, `pop` and `find`, and `Stateful` refuses a `Sharded`. So the methods of
`Engine` that serve only those are never called here.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._backend.indexing import NO_INDEX
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.checks import Shape, Values
from jaxreplay._base.items import batch_shape_of
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.operation import Change, Query
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import Index, State, Stores
from jaxreplay._common.pytrees import STATIC, PyTree, Structure, flatten, pytree_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._index.sampling_trees import SumTree
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._storage.storage import StorageFactory
from jaxreplay._wrappers.mesh import Shard, ShardedState, map_over_mesh

Leaves = list[Array | None]


@pytree_dataclass
@dataclass(frozen=True)
class ShardedEngine(Engine[ShardedState]):
    mesh: Mesh = field(metadata=STATIC)
    axis: str = field(metadata=STATIC)

    # What lies within.

    @property
    def num_shards(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def member_axis(self) -> dict[str, int]:
        return {"num_shards": self.num_shards}

    def core_state(self, state: ShardedState) -> State:
        return state.shards

    def map_members(self, fn: Callable[[State], Array], state: ShardedState) -> Array:
        # Under `vmap` alone, a tiled store could not be reshaped on a mesh with explicit axes.
        split = P(self.axis)
        run = map_over_mesh(jax.vmap(fn), self.mesh, (split,), split, check=False)
        return jax.jit(run)(state.shards)

    def check_state(self, state: ShardedState, stack_shape: Shape = ()) -> None:
        checks.kind_of_state(state, ShardedState)
        num_shards = state.generation.shape[-1]
        if num_shards != self.num_shards:
            raise ValueError(
                f"state has {num_shards} shards, but this buffer has {self.num_shards}."
            )
        self.core.check_state(state.shards, (*stack_shape, self.num_shards))

    def check_rows(self, state: ShardedState, rows: Rows) -> tuple[Rows, Shape]:
        if rows.route is not None:
            self.require_core(EnvCore, "env=")  # type: ignore[type-abstract]
        return super().check_rows(state, rows)

    def check_splits_evenly(self, name: str, n: int) -> None:
        if n % self.num_shards:
            raise ValueError(
                f"{name} is {n}, but must be a multiple of {self.num_shards}, the number of shards."
            )

    # Operations.

    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> ShardedState:
        specs, structure = flatten(item_spec)
        return self._init(structure=structure, specs=tuple(specs), make_storage=make_storage)

    @compiled("structure", "specs", "make_storage")
    def _init(
        self,
        *,
        structure: Structure,
        specs: tuple[ShapeDtypeStruct, ...],
        make_storage: StorageFactory,
    ) -> ShardedState:
        def init_shard(core: Core) -> ShardedState:
            shard = core.init(structure.unflatten(specs), make_storage)
            return _with_shard_axis(ShardedState(shard, generation=jnp.zeros((), jnp.uint32)))

        return map_over_mesh(init_shard, self.mesh, (P(),), P(self.axis))(self.core)

    @compiled()
    def offer(
        self, state: ShardedState, rows: Rows, key: Array | None
    ) -> tuple[ShardedState, Receipt]:
        if rows.route is not None:
            return self._offer_to_envs(state, rows)

        def offer_own_rows(shard: Shard, rows: Rows) -> tuple[State, Receipt]:
            new_state, receipt = shard.offer(rows)
            return new_state, jax.tree.map(lambda field: field.reshape(rows.mask.shape), receipt)

        items = rows.items
        batch_shape = batch_shape_of(items, state.shards.item_spec)
        if not batch_shape:  # It is one item, which suits a mesh of one shard.
            items = _with_shard_axis(items)
            batch_shape = (1,)
        self.check_splits_evenly("The number of items", batch_shape[-1])
        per_row = jax.tree.map(lambda value: _broadcast(value, batch_shape), rows.without_items())
        split_last_axis = P(*[None] * (len(batch_shape) - 1), self.axis)
        argument = per_row._replace(items=items), split_last_axis
        return self._update_shards(offer_own_rows, state, argument, result_spec=split_last_axis)

    def _offer_to_envs(self, state: ShardedState, rows: Rows) -> tuple[ShardedState, Receipt]:
        """Offers all rows to every shard, which masks out those of the others' environments."""
        assert isinstance(self.core, EnvCore)
        envs_per_shard = self.core.num_envs

        def offer_own_rows(shard: Shard, rows: Rows) -> tuple[State, Receipt]:
            env, fits = checks.cast(rows.route, jnp.int32)
            env = jnp.where(fits, env, NO_INDEX)
            # A row whose environment is out of range goes to the nearest shard, to be refused.
            owner = jnp.clip(env // envs_per_shard, 0, self.num_shards - 1)
            own_rows = rows._replace(
                mask=rows.mask & (owner == shard.number),
                route=env - shard.number * envs_per_shard,
            )
            new_state, own = shard.offer(own_rows)
            # In the other shards' receipts, a row is all zeros.
            accepted, ids = lax.psum((own.accepted.astype(jnp.int32), own.ids), self.axis)
            return new_state, Receipt(accepted > 0, ids)

        return self._update_shards(offer_own_rows, state, (rows, P()), result_spec=P())

    @compiled("n", "replace")
    def sample(
        self, state: ShardedState, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        def sample_own_rows(shard: Shard, key: Array, by: Sampler | None) -> Batch:
            core = shard.core
            index = shard.state.index
            sampler = by or core.effective_sampler
            owner_key, draw_key = jax.random.split(key)

            # All shards have the same key and totals, so they agree on which supplies each row.
            pool = core.pool(index, by)
            totals = lax.all_gather(sampler._total_weight(pool), self.axis)
            owner = _draw_shards(totals, owner_key, n)

            # Each draws all n rows, and reads only those that it supplies.
            draw = sampler._draw(pool, draw_key, n)
            if sampler._traits.uniform:
                probability = 1 / totals.sum()
            else:
                probability = owner.probability * draw.probability
            is_own = draw.valid & (owner.indices == shard.number)
            draw = Draw.where(is_own, draw.indices, probability, core.no_slot)
            planned = core.plan_batch(index, core.rules.mask_stale(index, draw), draw_key)
            return shard.exchange(core.fetch(shard.state, planned))

        return self._read_shards(sample_own_rows, state, key, by)

    @compiled("n", "replace")
    def sample_locally(
        self, state: ShardedState, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        def sample_own_part(shard: Shard, key: Array, by: Sampler | None) -> Batch:
            own_key = jax.random.fold_in(key, shard.number)
            num_own = n // self.num_shards
            batch = shard.core.sample(shard.state, own_key, by, n=num_own, replace=replace)
            probability = batch.probability / self.num_shards
            return dataclasses.replace(
                batch, ids=shard.global_ids(batch.ids), probability=probability
            )

        return self._read_shards(sample_own_part, state, key, by)

    @compiled()
    def get(self, state: ShardedState, ids: Ids, query: Query | None = None) -> Batch:
        def get_own_rows(shard: Shard, ids: Ids, query: Query | None) -> Batch:
            batch = shard.core.get(shard.state, shard.local_ids(ids), query)
            return shard.exchange(batch)

        return self._read_shards(get_own_rows, state, ids, query)

    @compiled()
    def change(self, state: ShardedState, change: Change) -> ShardedState:
        # Flags come with an axis of shards. A batch's ids and values come sharded too, and XLA
        # would gather each array on its own. So these enter split, and the other leaves in full.
        leaves, structure = flatten(change)
        has_ids = isinstance(change.target, Ids)
        ids_split_evenly = has_ids and len(jax.tree.leaves(change.target)[0]) % self.num_shards == 0
        is_split = [
            leaf is change.target or (ids_split_evenly and leaf.ndim > 0) for leaf in leaves
        ]
        split = [leaf if flag else None for leaf, flag in zip(leaves, is_split, strict=True)]
        full = [None if flag else leaf for leaf, flag in zip(leaves, is_split, strict=True)]

        def change_shard(shard: Shard, split: Leaves, full: Leaves) -> tuple[State, None]:
            # Any id may be this shard's, so it needs them all. Of flags, it needs only its own.
            split = shard.all_gather(split) if ids_split_evenly else _without_shard_axis(split)
            pairs = zip(split, full, strict=True)
            own = structure.unflatten(other if leaf is None else leaf for leaf, other in pairs)
            if has_ids:
                own = own.with_target(shard.local_ids(own.target))
            return shard.core.change(shard.state, own), None

        state, _ = self._update_shards(change_shard, state, (split, P(self.axis)), (full, P()))
        return state

    @compiled()
    def contents(self, state: ShardedState) -> Batch:
        def own_contents(shard: Shard) -> Batch:
            batch = shard.core.contents(shard.state)
            return dataclasses.replace(batch, ids=shard.global_ids(batch.ids))

        return self._read_shards(own_contents, state)

    def size(self, state: ShardedState) -> Array:
        return count(state.shards.index.ring.size)

    def can_sample(self, state: ShardedState, n: Values) -> Array:
        return (self.size(state) >= n) & (self.total_weight(state) > 0)

    @compiled()
    def total_weight(self, state: ShardedState) -> Array:
        totals = self._read_shards(lambda shard: shard.core.total_weight(shard.state)[None], state)
        return totals.sum()

    @compiled()
    def stats(self, state: ShardedState) -> Stats:
        def own_stats(shard: Shard) -> Stats:
            return _with_shard_axis(shard.core.stats(shard.state))

        stats = self._read_shards(own_stats, state)
        return type(stats)(**{name: counts.sum() for name, counts in vars(stats).items()})

    def _update_shards(
        self,
        fn: Callable[..., tuple[State | None, PyTree]],
        state: ShardedState,
        *arguments: tuple[PyTree, P],
        result_spec: P | None = None,
    ) -> tuple[ShardedState, PyTree]:
        """Runs `fn(shard, *values)` on each shard, for its new state and a result.

        Each argument is a value, and the spec by which it is split. By default, the results are
        joined along their first axis.
        """

        def on_one_device(
            core: Core, state: ShardedState, *values: PyTree
        ) -> tuple[PyTree, PyTree]:
            own = _without_shard_axis(state)
            new_state, result = fn(Shard(core, own.shards, own.generation, self.axis), *values)
            return _with_shard_axis(new_state), result

        split = P(self.axis)
        values, in_specs = zip((self.core, P()), (state, split), *arguments, strict=True)
        out_specs = split, split if result_spec is None else result_spec
        shards, result = map_over_mesh(on_one_device, self.mesh, in_specs, out_specs)(*values)
        return ShardedState(shards, state.generation), result

    def _read_shards(
        self, fn: Callable[..., PyTree], state: ShardedState, *values: PyTree
    ) -> PyTree:
        """Returns `fn(shard, *values)` of all shards, joined along the first axis."""
        arguments = [(value, P()) for value in values]
        _, result = self._update_shards(lambda *args: (None, fn(*args)), state, *arguments)
        return result

    # For saving and `resize`.

    def own_arrays(self, state: ShardedState) -> dict[str, Array]:
        return {"deal": state.generation}

    def member_array_specs(self) -> dict[str, ShapeDtypeStruct]:
        return {"deal": ShapeDtypeStruct((), jnp.uint32)}

    def sharding(self, num_stack_axes: int) -> NamedSharding:
        return NamedSharding(self.mesh, P(*[None] * num_stack_axes, self.axis))

    def assemble(self, index: Index, stores: Stores, own_arrays: dict[str, Array]) -> ShardedState:
        return ShardedState(self.core.state_type(index=index, **stores), own_arrays["deal"])

    @property
    def fixed_shape(self) -> tuple[object, ...]:
        return *super().fixed_shape, self.mesh, self.axis

    @compiled()
    def resized(
        self, state: ShardedState, new_core: Core, key: Array | None
    ) -> tuple[ShardedState, Array]:
        def resize_shard(shard: Shard, new_core: Core) -> tuple[State, Array]:
            new_state, num_invalid = shard.core.resized(shard.state, new_core, None)
            return new_state, num_invalid[None]

        return self._update_shards(resize_shard, state, (new_core, P()))


def _draw_shards(totals: Array, key: Array, n: int) -> Draw:
    """Draws `n` shards, each in proportion to its total weight."""
    tree = SumTree(len(totals))
    return tree.draw(tree.build_scaled(totals), key, n)


def _with_shard_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


def _without_shard_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _broadcast(value: Array, shape: Shape) -> Array:
    # A value that has the shape already is left alone, and so keeps its sharding.
    return value if value.shape == shape else jnp.broadcast_to(value, shape)
