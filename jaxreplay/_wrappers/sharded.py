"""One buffer over many devices."""

from dataclasses import dataclass
from typing import Any, NoReturn

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._base.pytrees import description
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.changes import Changeable, Predicate, checked, engine_of
from jaxreplay._buffers.replay import Replay
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._parts.part import Part, traits
from jaxreplay._parts.samplers import Sampler
from jaxreplay._wrappers.mesh import ShardedState
from jaxreplay._wrappers.shards import Shards


@named_scopes
@description("mesh", "axis")
@dataclass(frozen=True)
class Sharded(Replay[ShardedState], Changeable):
    """A shard like `buffer` on each device along a mesh's `axis`, drawn from as one buffer.

    `buffer`'s capacity and `num_envs` are those of one shard. Rows that are added are split evenly
    over the axis, and each shard keeps its own part; a receipt has their leading axes. A draw has
    the probabilities of the whole, and comes back split over the axis, as does `get`. `contents`
    gives each shard's in turn, since they have no common order of age. Sizes, weights and counts
    are those of all shards. In a job of several processes, all must call each method.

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
        for part in engine_of(self.buffer).parts:
            _refuse_unless_shardable(part)
        if isinstance(self.buffer, Buffer) and self.buffer.unique:
            raise ValueError("unique cannot be sharded: a shard sees only its own duplicates.")
        total = self.num_shards * self.buffer.capacity
        checks.whole_number("The capacity of all shards", total, most=2**31 - 1)

    @property
    def num_shards(self) -> int:
        """The length of the axis."""
        return self.mesh.shape[self.axis]

    def sample(
        self,
        state: ShardedState,
        key: Array | None,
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
        checks.choice("local", local, False, True)
        engine, n = checked(self, state), checks.whole_number("n", n)
        if not replace:
            raise ValueError("replace=False cannot be sharded: each row would wait for the last.")
        key = engine.draw_key(state, key, by)
        if by is not None:
            _refuse_unless_shardable(by)
        engine.check_split("n", n)
        return (engine.sample_locally if local else engine.sample)(
            state, key, by, n=n, replace=True
        )

    def pop(self, *args: Any, **options: Any) -> NoReturn:
        """Refused, since it draws without replacement."""
        raise ValueError("pop cannot be sharded, as it draws distinct items. Sample, then evict.")

    def evict(
        self, state: ShardedState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> ShardedState:
        """Removes items from all shards, by ids or by a predicate of one item."""
        engine = checked(self, state)
        return engine.change(state, changes.evict(engine, state, which, mask))

    def end_episodes(self, state: ShardedState, mask: ArrayLike | None = None) -> ShardedState:
        """`TrajectoryBuffer.end_episodes`, with a mask over all shards' environments."""
        engine = checked(self, state)
        return engine.change(state, changes.end_episodes(engine, mask))

    @property
    def _engine(self) -> Shards:
        return Shards(engine_of(self.buffer), self.mesh, self.axis)


def _refuse_unless_shardable(part: Part) -> None:
    if reason := traits(part).unshardable:
        advice = " Use Uniform or Prioritized." * isinstance(part, Sampler)
        raise ValueError(f"{part} cannot be sharded: {reason}.{advice}")
