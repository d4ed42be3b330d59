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
from jaxreplay._buffers import shaped
from jaxreplay._buffers.changes import Windowed, checked, engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._common.pytrees import PyTree, pytree_dataclass
from jaxreplay._parts.part import traits
from jaxreplay._parts.views import View
from jaxreplay._wrappers.sources import MixedBatch, Sources, States


@named_scopes
@pytree_dataclass
@dataclass(frozen=True)
class Mixed(Windowed):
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
        buffers = tuple(self.buffers) if isinstance(self.buffers, list | tuple) else ()
        if not buffers or not all(isinstance(engine_of(buffer), Core) for buffer in buffers):
            raise ValueError(
                "buffers must be a list of Buffers or TrajectoryBuffers, or SequenceBuffers, but "
                f"is {self.buffers}."
            )
        for i, buffer in enumerate(buffers):
            if not traits(buffer.sampler).random:
                raise ValueError(
                    f"buffers[{i}] draws by {buffer.sampler}, so it would give the same items to "
                    "every batch. Give it a random sampler."
                )
        total = sum(buffer.capacity for buffer in buffers)
        checks.whole_number("The capacity of all buffers", total, most=2**31 - 1)
        shares = np.ones(len(buffers)) if self.shares is None else self.shares
        shares = checks.hyperparameter(
            "Each share", checks.typed(shares, np.dtype(np.float32), "shares")
        )
        if shares.shape != (len(buffers),):
            raise ValueError(
                f"shares has shape {shares.shape}, but there are {len(buffers)} buffers."
            )
        if not isinstance(shares, jax.core.Tracer) and not shares.any():
            raise ValueError("shares are all 0, but one must be positive.")
        vars(self).update(buffers=buffers, shares=shares)

    def add(self, states: States, items: PyTree, *, source: int = 0, **options: Any) -> States:
        """Returns the states with items added to one source, whose `add` gets the `options`."""
        self._engine.check(states)
        source = checks.whole_number("source", source, least=0, most=len(states) - 1)
        state = self.buffers[source].add(states[source], items, **options)
        return (*states[:source], state, *states[source + 1 :])

    def sample(
        self, states: States, key: Array, n: int | tuple[int, ...], *, view: View | None = None
    ) -> MixedBatch:
        """Returns a `MixedBatch` of `n` rows, sampled with replacement.

        All rows are valid, unless no source can be sampled. If `n` is a tuple, the shares hold in
        each slice along its last axis. `view` replaces each trajectory buffer's own view for this
        call.
        """
        engine = checked(self, states).through(view)
        shape = checks.batch_shape(n)
        key = engine.draw_key(states, key, None)
        batch = shaped.sample(engine, tuple(states), key, None, shape=shape, replace=True)
        return cast(MixedBatch, batch)

    def update_priorities(  # type: ignore[override]
        self, states: States, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> States:
        """Returns the states with new priorities. `ids` must come from this `Mixed`."""
        return super().update_priorities(states, ids, priorities, mask=mask)

    def size(self, states: States) -> Array:
        """Returns int32[]: the number of items in all sources."""
        return checked(self, states).size(states)

    def can_sample(self, states: States, n: ArrayLike = 1) -> Array:
        """Returns bool[]: whether the sources hold `n` items in all, and one can be sampled."""
        return checked(self, states).can_sample(states, checks.per_row(n, np.int32, "n"))

    @property
    def _engine(self) -> Sources:
        return Sources(tuple(map(engine_of, self.buffers)), self.shares)
