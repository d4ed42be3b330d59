"""One buffer over many devices."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxreplay import _checks, _state
from jaxreplay._batch import Batch, Ids, Receipt
from jaxreplay._buffer import Buffer, Predicate
from jaxreplay._jax import PyTree, compiled, count, description
from jaxreplay._mesh import Shard, on_shards, weigh_shards
from jaxreplay._overflow import DropOldest, Reject
from jaxreplay._replay import Rows
from jaxreplay._samplers import Prioritized, Sampler, Uniform
from jaxreplay._state import ShardedState
from jaxreplay._stats import Stats
from jaxreplay._trajectory import TrajectoryBuffer
from jaxreplay._tree import Draw


@description("mesh", "axis")
@dataclass(frozen=True)
class Sharded:
    """A shard like `buffer` on each device along a mesh's `axis`, drawn from as one buffer.

    `buffer`'s capacity and `num_envs` are those of one shard. Rows that are added are split evenly
    over the axis, and each shard keeps its own part. A draw has the odds of the whole, and comes
    back split over the axis. In a job of several processes, all must call each verb.

    >>> buffer = jxr.Sharded(jxr.prioritized(100), jax.make_mesh((1,), ("data",)), "data")
    >>> state = buffer.add(buffer.init(0), jnp.arange(8))
    >>> buffer.sample(state, jax.random.key(0), 4).data.sharding.spec
    P('data',)
    """

    buffer: Buffer | TrajectoryBuffer
    mesh: Mesh
    axis: str

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer | TrajectoryBuffer):
            raise ValueError(f"buffer must be a Buffer or TrajectoryBuffer, but is {self.buffer}.")
        if not isinstance(self.mesh, Mesh) or self.axis not in self.mesh.axis_names:
            raise ValueError(
                f"axis must name an axis of a mesh, but {self.axis!r} is not one of {self.mesh}."
            )
        _refuse_unless_shardable(self.buffer.sampler)
        if isinstance(self.buffer, Buffer):
            if self.buffer.unique:
                raise ValueError("unique cannot be sharded: a shard sees only its own duplicates.")
            if not isinstance(self.buffer.overflow, DropOldest | Reject):
                raise ValueError(
                    f"{self.buffer.overflow} cannot be sharded: it chooses among all items, and a "
                    "shard sees only its own."
                )
        total = self.num_shards * self.buffer.capacity
        _checks.whole_number("The capacity of all shards", total, most=2**31 - 1)

    @property
    def num_shards(self) -> int:
        """The length of the axis."""
        return self.mesh.shape[self.axis]

    def init(self, example: PyTree) -> ShardedState:
        """An empty state. Each device makes its own shard."""
        specs, structure = jax.tree.flatten(_checks.item_spec(example))
        return self._init(structure=structure, specs=tuple(specs))

    def nbytes(self, example: PyTree) -> int:
        """The bytes that `init(example)` would take, on all shards together."""
        return _state.nbytes(self, example)

    def add(
        self,
        state: ShardedState,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> ShardedState:
        """Adds a batch, or the steps of all shards' environments. Shard i gets the i-th part."""
        return self.offer(state, items, mask=mask, priority=priority, version=version)[0]

    def offer(
        self,
        state: ShardedState,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[ShardedState, Receipt]:
        """`add`, with a receipt that has the leading axes of `items`."""
        self._check(state)
        buffer: Any = self.buffer
        rows, lead = buffer._rows(
            state.shards, items, mask=mask, priority=priority, version=version
        )
        if isinstance(buffer, TrajectoryBuffer):
            lead = lead or (self.num_shards * buffer.num_envs,)
        self._check_split("The number of items", lead[-1] if lead else 1)
        if not lead:  # One item, for one shard.
            rows, lead = rows._replace(items=jax.tree.map(lambda x: x[None], rows.items)), (1,)
        return self._offer(state, rows, lead=lead)

    def sample(
        self,
        state: ShardedState,
        key: Array,
        n: int,
        *,
        replace: bool = True,
        by: Sampler | None = None,
        local: bool = False,
    ) -> Batch:
        """Draws `n` rows from all shards, with replacement. `n` must divide among them.

        With `local`, each shard draws an equal part from its own items, and nothing moves between
        devices. A row's `probability` is then its weight over its shard's total, divided by the
        number of shards. The rows of a shard that has nothing to draw are invalid.
        """
        _checks.choice("local", local, False, True)
        self._check(state)
        if not replace:
            raise ValueError("replace=False cannot be sharded: each row would wait for the last.")
        if by is not None:
            _refuse_unless_shardable(by)
        key, n = self.buffer._draw_arguments(key, n, by)
        self._check_split("n", n)
        return (self._sample_locally if local else self._sample)(state, key, by, n=n)

    def pop(self, *args: Any, **options: Any) -> NoReturn:
        """Refused, since it draws without replacement."""
        raise ValueError("pop cannot be sharded, as it draws distinct items. Sample, then evict.")

    def update_priorities(
        self, state: ShardedState, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> ShardedState:
        """Sets the priorities of the items that are still stored, each in its own shard."""
        self._check(state)
        return self._update(state, *self.buffer._updates(ids, priorities, mask))

    def evict(
        self, state: ShardedState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> ShardedState:
        """Removes items from all shards, by ids or by a predicate of one item."""
        self._check(state)
        if not isinstance(self.buffer, Buffer):
            raise TypeError("A TrajectoryBuffer has no evict.")
        return self._evict(state, *self.buffer._leavers(state.shards, which, mask))

    def end_episodes(self, state: ShardedState, mask: ArrayLike | None = None) -> ShardedState:
        """`TrajectoryBuffer.end_episodes`, with a mask over all shards' environments."""
        self._check(state)
        if not isinstance(self.buffer, TrajectoryBuffer):
            raise TypeError("A Buffer has no end_episodes.")
        envs = (self.num_shards * self.buffer.num_envs,)
        return self._end_episodes(state, jnp.broadcast_to(_checks.mask(mask, envs), envs))

    def set_version(self, state: ShardedState, version: ArrayLike) -> ShardedState:
        """Sets the current policy version of all shards, and evicts what is now stale."""
        self._check(state)
        return self._set_version(state, _checks.per_row(version, np.int32, "version"))

    def get(self, state: ShardedState, ids: Ids) -> Batch:
        """The items with these ids, whose number must divide among the shards."""
        self._check(state)
        ids = _checks.ids(ids)
        self._check_split("The number of ids", len(ids))
        return self._get(state, ids)

    def contents(self, state: ShardedState) -> Batch:
        """Each shard's contents in turn, on its own devices. Shards have no common order of age."""
        self._check(state)
        return self._contents(state)

    def size(self, state: ShardedState) -> Array:
        """How many items are stored in all."""
        self._check(state)
        return count(state.shards.size)

    def can_sample(self, state: ShardedState, n: ArrayLike = 1) -> Array:
        """Whether at least `n` items are stored in all, and something can be drawn."""
        return (self.size(state) >= _checks.per_row(n, np.int32, "n")) & (
            self.total_weight(state) > 0
        )

    def total_weight(self, state: ShardedState) -> Array:
        """The sum of the weights in all shards."""
        self._check(state)
        return self._total_weight(state)

    def stats(self, state: ShardedState) -> Stats:
        """The counts of all shards together."""
        self._check(state)
        return self._stats(state)

    # Each of these runs `one` on every shard. See `on_shards` for how arguments get there.

    @compiled("structure", "specs")
    def _init(self, *, structure: Any, specs: tuple[Any, ...]) -> ShardedState:
        def one(buffer: Any) -> ShardedState:
            empty = ShardedState(buffer.init(structure.unflatten(specs)), jnp.zeros((), jnp.uint32))
            return jax.tree.map(lambda leaf: leaf[None], empty)

        return jax.shard_map(one, mesh=self.mesh, in_specs=P(), out_specs=P(self.axis))(self.buffer)

    @compiled("lead")
    def _offer(
        self, state: ShardedState, rows: Rows, *, lead: tuple[int, ...]
    ) -> tuple[ShardedState, Receipt]:
        def one(shard: Shard, rows: Rows) -> tuple[Any, Receipt]:
            if rows.priority is None:
                rows = rows._replace(priority=lax.pmax(shard.state.books.largest, self.axis))
            local, receipt = shard.buffer._offer(shard.state, rows, None)
            receipt = Receipt(receipt.accepted, shard.publish(receipt.ids))
            return local, jax.tree.map(lambda field: field.reshape(rows.mask.shape), receipt)

        per_row = jax.tree.map(lambda value: _spread(value, lead), rows._replace(items=None))
        rows = per_row._replace(items=rows.items)
        return self._change(one, state, rows, spec=P(*[None] * (len(lead) - 1), self.axis))

    @compiled("n")
    def _sample(self, state: ShardedState, key: Array, by: Sampler | None, *, n: int) -> Batch:
        def one(shard: Shard, key: Array, by: Sampler | None) -> Batch:
            # All shards agree on who owns each row. Each draws n rows, and reads only its own.
            owner_key, key = jax.random.split(key)
            sampler, pool = shard.buffer._pool(shard.state, by)
            totals = lax.all_gather(sampler._total(pool), self.axis)
            owner, draw = weigh_shards(totals, owner_key, n), sampler._draw(pool, key, n)
            even = isinstance(by or shard.buffer.sampler, Uniform)
            odds = 1 / totals.sum() if even else owner.probability * draw.probability
            mine = draw.valid & (owner.indices == shard.number)
            draw = Draw.where(mine, draw.indices, odds, shard.buffer.capacity)
            return shard.deliver(shard.buffer._batch(shard.state, draw, key))

        return self._read(one, state, key, by)

    @compiled("n")
    def _sample_locally(
        self, state: ShardedState, key: Array, by: Sampler | None, *, n: int
    ) -> Batch:
        def one(shard: Shard, key: Array, by: Sampler | None) -> Batch:
            key, shards = jax.random.fold_in(key, shard.number), self.num_shards
            batch = shard.buffer._sample(shard.state, key, by, n=n // shards, replace=True)
            probability = batch.probability / shards
            return dataclasses.replace(batch, ids=shard.publish(batch.ids), probability=probability)

        return self._read(one, state, key, by)

    @compiled()
    def _update(self, state: ShardedState, ids: Ids, priority: Any, mask: Any) -> ShardedState:
        # A batch's ids and priorities lie split, and XLA would gather each array on its own.
        given = {"ids": ids, "priority": priority, "mask": mask}
        split = {name: rows for name, rows in given.items() if name == "ids" or rows.ndim}
        split = {} if len(ids) % self.num_shards else split
        whole = {name: given[name] for name in given.keys() - split.keys()}

        def one(shard: Shard, split: dict[str, Any], whole: dict[str, Any]) -> tuple[Any, None]:
            rows = whole | (shard.collect(split) if split else {})
            ids = shard.localize(rows["ids"])
            return shard.buffer._update(shard.state, ids, rows["priority"], rows["mask"]), None

        specs = P(self.axis), P()
        return on_shards(one, self.buffer, self.mesh, self.axis, state, (split, whole), specs)[0]

    @compiled()
    def _evict(self, state: ShardedState, which: Ids | Array, mask: Any) -> ShardedState:
        def one(shard: Shard, which: Ids | Array, mask: Array) -> tuple[Any, None]:
            mine = shard.localize(which) if isinstance(which, Ids) else which[0]
            return shard.buffer._evict(shard.state, mine, mask.squeeze()), None

        if isinstance(which, Ids):
            return self._change(one, state, which, mask)[0]
        return self._change(one, state, which, _spread(mask, which.shape[:1]), spec=P(self.axis))[0]

    @compiled()
    def _end_episodes(self, state: ShardedState, mask: Array) -> ShardedState:
        def one(shard: Shard, mask: Array) -> tuple[Any, None]:
            return shard.buffer._end_episodes(shard.state, mask), None

        return self._change(one, state, mask, spec=P(self.axis))[0]

    @compiled()
    def _set_version(self, state: ShardedState, version: Any) -> ShardedState:
        def one(shard: Shard, version: Array) -> tuple[Any, None]:
            return shard.buffer._set_version(shard.state, version), None

        return self._change(one, state, version)[0]

    @compiled()
    def _get(self, state: ShardedState, ids: Ids) -> Batch:
        def one(shard: Shard, ids: Ids) -> Batch:
            return shard.deliver(shard.buffer._get(shard.state, shard.localize(ids)))

        return self._read(one, state, ids)

    @compiled()
    def _contents(self, state: ShardedState) -> Batch:
        def one(shard: Shard) -> Batch:
            batch = shard.buffer.contents(shard.state)
            return dataclasses.replace(batch, ids=shard.publish(batch.ids))

        return self._read(one, state)

    @compiled()
    def _total_weight(self, state: ShardedState) -> Array:
        return self._read(lambda shard: shard.buffer._total_weight(shard.state)[None], state).sum()

    @compiled()
    def _stats(self, state: ShardedState) -> Stats:
        def one(shard: Shard) -> Stats:
            return jax.tree.map(lambda half: half[None], shard.buffer._stats(shard.state))

        stats = self._read(one, state)
        return type(stats)(**{name: each.sum() for name, each in vars(stats).items()})

    def _change(
        self, one: Callable[..., Any], state: ShardedState, *args: Any, spec: Any = None
    ) -> Any:
        specs = (spec or P(),) * len(args)
        return on_shards(one, self.buffer, self.mesh, self.axis, state, args, specs, spec)

    def _read(self, one: Callable[..., Any], state: ShardedState, *args: Any) -> Any:
        return self._change(lambda *given: (None, one(*given)), state, *args)[1]

    def _check_split(self, name: str, n: int) -> None:
        if n % self.num_shards:
            raise ValueError(
                f"{name} is {n}, but must be a multiple of {self.num_shards}, the number of shards."
            )

    def _check(self, state: ShardedState, stack: tuple[int, ...] = ()) -> None:
        _checks.kind_of_state(state, ShardedState)
        if (shards := state.deal.shape[-1]) != self.num_shards:
            raise ValueError(f"state has {shards} shards, but this buffer has {self.num_shards}.")
        self.buffer._check(state.shards, (*stack, self.num_shards))


def _spread(value: Array, shape: tuple[int, ...]) -> Array:
    return value if value.shape == shape else jnp.broadcast_to(value, shape)


def _refuse_unless_shardable(sampler: Sampler) -> None:
    if not isinstance(sampler, Uniform | Prioritized):
        reason = "it weighs each item against all the others"
        reason = reason if sampler._random else "shards share no strict order"
        raise ValueError(f"{sampler} cannot be sharded: {reason}. Use Uniform or Prioritized.")
