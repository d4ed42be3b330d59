"""One buffer over many devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.eviction import Predicate
from jaxreplay._buffers.replay import (
    SupportsEnv,
    SupportsEpisodes,
    checked_engine,
)
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.shaped import sample_shaped
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay._parts.part import Part
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.view_base import View
from jaxreplay._wrappers.mesh import ShardedState
from jaxreplay._wrappers.sharded_engine import ShardedEngine


@named_scopes
@pytree_dataclass
@dataclass(frozen=True)
class Sharded(SupportsEnv[ShardedState], SupportsEpisodes):
    """One buffer made of a shard like `buffer` on each device along a mesh's `axis`.

    `buffer`'s capacity and `num_envs` are per shard. `add` splits its rows evenly over the shards,
    and a receipt has the rows' leading axes. `sample` uses the probabilities of the whole buffer.
    It and `get` return batches that are sharded over the axis. `contents` lists one shard after
    another. Sizes, weights and counters are totals. With several processes, all must call each
    method.

    >>> buffer = jxr.Sharded(jxr.prioritized(100), jax.make_mesh((1,), ("data",)), "data")
    >>> state = buffer.add(buffer.init(0), jnp.arange(8))
    >>> buffer.sample(state, jax.random.key(0), 4).probability.tolist()
    [0.125, 0.125, 0.125, 0.125]
    """

    buffer: Buffer | TrajectoryBuffer | SequenceBuffer
    mesh: Mesh = field(metadata=STATIC)
    axis: str = field(metadata=STATIC)

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer | TrajectoryBuffer | SequenceBuffer):
            raise ValueError(
                "buffer must be a Buffer or TrajectoryBuffer, or a SequenceBuffer, but is "
                f"{self.buffer}."
            )
        if not isinstance(self.mesh, Mesh) or self.axis not in self.mesh.axis_names:
            raise ValueError(
                f"axis must name an axis of a mesh, but {self.axis!r} is not one of {self.mesh}."
            )
        for part in self.buffer._core.parts:
            _refuse_unless_shardable(part)
        if isinstance(self.buffer, Buffer) and self.buffer.unique:
            raise ValueError("unique cannot be sharded: a shard sees only its own duplicates.")
        if self.buffer._core.counts_uses:
            raise ValueError("max_uses cannot be sharded, as take draws distinct items.")
        total = self.num_shards * self.buffer.capacity
        checks.whole_number("The capacity of all shards", total, most=checks.MAX_INT32)

    @property
    def num_shards(self) -> int:
        """The size of the mesh axis."""
        return self.mesh.shape[self.axis]

    def sample(
        self,
        state: ShardedState,
        key: Array | None,
        n: int | tuple[int, ...],
        *,
        replace: bool = True,
        by: Sampler | None = None,
        view: View | None = None,
        fields: Sequence[str] | None = None,
        local: bool = False,
    ) -> Batch:
        """Returns a `Batch` of `n` rows, with replacement. `n` is a multiple of `num_shards`.

        If `n` is a tuple, its last axis is such a multiple, and is the one that is sharded.

        With `local`, each shard samples `n / num_shards` of its own items, with no communication. A
        row's `probability` is then its probability in its shard, divided by `num_shards`. The rows
        of a shard with nothing to sample are invalid.
        """
        checks.choice("local", local, False, True)
        engine = checked_engine(self, state).for_sample(state, view, fields)
        shape = checks.sample_shape(n)
        if not replace:
            raise ValueError("replace=False cannot be sharded: each row depends on earlier ones.")
        key = engine.check_draw(state, key, by)
        if by is not None:
            _refuse_unless_shardable(by)
        engine.check_splits_evenly("n" if len(shape) == 1 else "The last axis of n", shape[-1])
        method = ShardedEngine.sample_locally if local else ShardedEngine.sample
        return sample_shaped(engine, state, key, by, shape=shape, replace=True, method=method)

    def pop(self, *args: object, **options: object) -> NoReturn:
        """Raises `ValueError`: shards cannot be sampled without replacement."""
        raise ValueError("pop cannot be sharded, as it draws distinct items. Sample, then evict.")

    def take(self, *args: object, **options: object) -> NoReturn:
        """Raises `ValueError`, as `pop` does."""
        raise ValueError("take cannot be sharded, as it draws distinct items.")

    def evict(
        self, state: ShardedState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> ShardedState:
        """Calls `Buffer.evict` on all shards. Returns the new state."""
        engine = checked_engine(self, state)
        return engine.change(state, changes.evict(engine, state, which, mask))

    def end_episodes(self, state: ShardedState, mask: ArrayLike | None = None) -> ShardedState:
        """Calls the buffer's `end_episodes`, with a mask of shape [num_shards * num_envs]."""
        engine = checked_engine(self, state)
        return engine.change(state, changes.end_episodes(engine, mask))

    @property
    def _engine(self) -> ShardedEngine:
        return ShardedEngine(self.buffer._core, self.mesh, self.axis)


def _refuse_unless_shardable(part: Part) -> None:
    reason = part._traits.why_unshardable
    if reason:
        advice = " Use Uniform or Prioritized." if isinstance(part, Sampler) else ""
        raise ValueError(f"{part} cannot be sharded: {reason}.{advice}")
