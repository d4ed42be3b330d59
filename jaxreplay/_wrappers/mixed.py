"""One batch from several buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.replay import SupportsEpisodes, checked_engine
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.shaped import sample_shaped
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._common.pytrees import PyTree, pytree_dataclass
from jaxreplay._parts.view_base import View
from jaxreplay._wrappers.mixed_engine import MixedBatch, MixedEngine
from jaxreplay._wrappers.one_source import States


@named_scopes
@pytree_dataclass
@dataclass(frozen=True)
class Mixed(SupportsEpisodes):
    """Samples each batch from several buffers in given shares. Its state is a tuple of theirs.

    Each source supplies its share of the rows, rounded up or down at random, and the rows are
    shuffled. If a source has nothing to sample, its share goes to the others. Importance weights
    correct for each source's sampler, and not for the shares.

    Args:
        buffers: Unwrapped buffers of any kind, with random samplers, whose batches have the same
            structure and shapes.
        shares: One per buffer, in any unit, and equal by default. They may be traced, and then one
            that is negative or not finite counts as 0.

    >>> mixed = jxr.Mixed([jxr.uniform(10), jxr.prioritized(10)], shares=[3, 1])
    >>> states = tuple(buffer.add(buffer.init(0), 7 + i) for i, buffer in enumerate(mixed.buffers))
    >>> batch = mixed.sample(states, jax.random.key(0), 4)
    >>> sorted(batch.data.tolist()), sorted(batch.source.tolist())
    ([7, 7, 7, 8], [0, 0, 0, 1])
    """

    buffers: Sequence[Any]
    shares: Any = None

    def __post_init__(self) -> None:
        buffers = _checked_buffers(self.buffers)
        vars(self).update(buffers=buffers, shares=_checked_shares(self.shares, len(buffers)))

    def add(self, states: States, items: PyTree, *, source: int = 0, **options: Any) -> States:
        """Returns the states with items added to one source, whose `add` gets the `options`."""
        self._engine.check_state(states)
        source = checks.whole_number("source", source, least=0, most=len(states) - 1)
        state = self.buffers[source].add(states[source], items, **options)
        return (*states[:source], state, *states[source + 1 :])

    def sample(
        self,
        states: States,
        key: Array,
        n: int | tuple[int, ...],
        *,
        view: View | None = None,
        fields: Sequence[str] | None = None,
    ) -> MixedBatch:
        """Returns a `MixedBatch` of `n` rows, sampled with replacement.

        All rows are valid, unless no source can be sampled. If `n` is a tuple, the shares hold in
        each slice along its last axis. `view` replaces each trajectory buffer's own view for this
        call, and `fields` names the top-level fields of `data` to read.
        """
        engine = checked_engine(self, states).for_sample(states, view, fields)
        shape = checks.sample_shape(n)
        checked_key = engine.check_draw(states, key, None)
        batch = sample_shaped(engine, tuple(states), checked_key, None, shape=shape, replace=True)
        return cast(MixedBatch, batch)

    def update_priorities(  # type: ignore[override]
        self, states: States, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> States:
        """Returns the states with new priorities. `ids` must come from this `Mixed`."""
        return super().update_priorities(states, ids, priorities, mask=mask)

    def size(self, states: States) -> Array:
        """Returns int32[]: the number of items in all sources."""
        return checked_engine(self, states).size(states)

    def can_sample(self, states: States, n: ArrayLike = 1) -> Array:
        """Returns bool[]: whether the sources hold `n` items in all, and one can be sampled."""
        return checked_engine(self, states).can_sample(states, checks.per_row(n, np.int32, "n"))

    @property
    def _engine(self) -> MixedEngine:
        return MixedEngine(tuple(buffer._core for buffer in self.buffers), self.shares)


def _checked_buffers(given: object) -> tuple[Buffer | TrajectoryBuffer | SequenceBuffer, ...]:
    buffers = tuple(given) if isinstance(given, list | tuple) else ()
    are_plain = (isinstance(one, Buffer | TrajectoryBuffer | SequenceBuffer) for one in buffers)
    if not buffers or not all(are_plain):
        raise ValueError(
            "buffers must be a list of Buffers or TrajectoryBuffers, or SequenceBuffers, but "
            f"is {given}."
        )
    for i, buffer in enumerate(buffers):
        if not buffer.sampler._traits.random:
            raise ValueError(
                f"buffers[{i}] draws by {buffer.sampler}, so it would give the same items to "
                "every batch. Give it a random sampler."
            )
    total_capacity = sum(buffer.capacity for buffer in buffers)
    checks.whole_number("The capacity of all buffers", total_capacity, most=checks.MAX_INT32)
    return buffers


def _checked_shares(given: ArrayLike | None, num_buffers: int) -> checks.Values:
    if given is None:
        given = np.ones(num_buffers)
    shares = checks.typed(given, np.dtype(np.float32), "shares")
    shares = checks.hyperparameter("Each share", shares)
    if shares.shape != (num_buffers,):
        raise ValueError(f"shares has shape {shares.shape}, but there are {num_buffers} buffers.")
    if not isinstance(shares, jax.core.Tracer) and not shares.any():
        raise ValueError("shares are all 0, but one must be positive.")
    return shares
