"""One batch from several buffers."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks, random
from jaxreplay._base.batch import Batch, Data, Ids, shifted
from jaxreplay._base.pytrees import PyTree, description
from jaxreplay._buffers.changes import Windowed, checked, engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Router, operation
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._parts.part import traits
from jaxreplay._parts.views import View

States = tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedBatch(Batch[Data]):
    """A `Batch` whose `probability` is that of the source times that of the item within it.

    Attributes:
        source: int32[n], the index of the buffer that the row came from, or -1 if it is invalid.
    """

    source: Array
    _lift: Array  # float32[n]; its probability within the source, over a uniform one there

    @property
    def _bias(self) -> Array:
        return self._lift


@named_scopes
@description()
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

    def sample(self, states: States, key: Array, n: int, *, view: View | None = None) -> MixedBatch:
        """Returns a `MixedBatch` of `n` rows, sampled with replacement.

        All rows are valid, unless no source can be sampled. `view` replaces each trajectory
        buffer's own view for this call.
        """
        engine, n = checked(self, states).through(view), checks.whole_number("n", n)
        keys = [
            core.draw_key(state, key, None)
            for core, state in zip(engine.cores, states, strict=True)
        ]
        return engine.sample(tuple(states), keys[0], n=n)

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
    def _engine(self) -> "Sources":
        return Sources(tuple(map(engine_of, self.buffers)), self.shares)


@description()
@dataclass(frozen=True)
class Sources(Router):
    cores: tuple[Core, ...]
    shares: Any

    @property
    def core(self) -> Core:
        """The source with the strictest rule for priorities."""
        return min(self.cores, key=lambda core: traits(core.sampler).signed)

    def check(self, state: States, stack: tuple[int, ...] = ()) -> None:
        if not isinstance(state, list | tuple) or len(state) != len(self.cores):
            raise ValueError(
                f"states must be a tuple with a state for each of the {len(self.cores)} buffers."
            )
        for core, one in zip(self.cores, state, strict=True):
            core.check(one, stack)

    def plain(self, state: States) -> list[tuple[Core, Any]]:
        return list(zip(self.cores, state, strict=True))

    def through(self, view: View | None) -> "Sources":
        viewing = [isinstance(core, TrajectoryCore) for core in self.cores]
        cores = (
            core.through(view) if has or not any(viewing) else core
            for core, has in zip(self.cores, viewing, strict=True)
        )
        return Sources(tuple(cores), self.shares)

    @operation("window")
    def get(self, state: States, ids: Ids, *, window: bool = False) -> Batch:
        batches: list[Batch] = []
        for i, ((core, one), start) in enumerate(
            zip(self.plain(state), self._offsets, strict=False)
        ):
            own = core.get(one, shifted(ids, -start), window=window)
            _check_alike(i, own.data, batches[0].data if batches else own.data)
            batches.append(dataclasses.replace(own, ids=shifted(own.ids, start)))
        return _choose(jnp.stack([own.valid for own in batches]).argmax(axis=0), batches)

    def size(self, state: States) -> Array:
        return jnp.stack(list(map(Core.size, self.cores, state))).sum(dtype=jnp.int32)

    def can_sample(self, state: States, n: Any) -> Array:
        return (self.size(state) >= n) & self._ready(state).any()

    @operation()
    def change(self, state: States, change: Change) -> States:
        # The slots of the other sources are out of each one's range.
        ids = change.target
        return tuple(
            core.change(one, change.aimed_at(shifted(ids, -start) if isinstance(ids, Ids) else ids))
            for core, one, start in zip(self.cores, state, self._offsets, strict=False)
        )

    @operation("n")
    def sample(self, states: States, key: Any, *, n: int) -> MixedBatch:
        share_key, *keys = jax.random.split(key, 1 + len(states))
        source, shares = _allot(self.shares, self._ready(states), share_key, n)
        batches: list[MixedBatch] = []
        for i, (core, state) in enumerate(zip(self.cores, states, strict=True)):
            own = core.sample(state, keys[i], None, n=n, replace=True)
            _check_alike(i, own.data, batches[0].data if batches else own.data)
            lift = own.probability * core.order(state.index).size
            lift = jnp.ones_like(lift) if traits(core.sampler).uniform else lift
            ids, probability = shifted(own.ids, self._offsets[i]), own.probability * shares[i]
            own = dataclasses.replace(own, ids=ids, probability=probability)
            number = jnp.where(own.valid, i, -1).astype(jnp.int32)
            batches.append(MixedBatch(**vars(own), source=number, _lift=lift))
        return _choose(source, batches)

    @property
    def _offsets(self) -> list[int]:
        return list(itertools.accumulate((core.capacity for core in self.cores), initial=0))

    def _ready(self, states: States) -> Array:
        pairs = zip(self.cores, states, strict=True)
        return jnp.stack([core.can_sample(state, np.int32(1)) for core, state in pairs])


def _choose(source: Array, batches: list[Any]) -> Any:
    """Each row from the batch of its source."""

    def choose(*fields: Array) -> Array:
        return lax.select_n(lax.broadcast_in_dim(source, fields[0].shape, [0]), *fields)

    return jax.tree.map(choose, *batches)


def _allot(shares: Array, ready: Array, key: Array, n: int) -> tuple[Array, Array]:
    """The source of each row, and the probability of each source."""
    shares = jnp.where(ready & jnp.isfinite(shares) & (shares > 0), shares, 0)
    shares = jnp.where(shares.any(), shares / shares.max(), ready | ~ready.any())
    # In turn, so that a source with no share ends exactly where the one before it does.
    ends = jnp.stack(list(itertools.accumulate(shares)))
    edges = jnp.where(ends < ends[-1], ends * n / ends[-1], n)[:-1]
    round_key, shuffle_key = jax.random.split(key)
    luck = random.fractions(random.words(round_key, 1, 1))[0]
    edges = jnp.floor(edges).astype(jnp.int32) + (luck < edges % 1)
    place = random.distinct_integers(shuffle_key, n, jnp.int32(n))
    return jnp.sum(place[:, None] >= edges[None], axis=1, dtype=jnp.int32), shares / ends[-1]


def _check_alike(number: int, data: PyTree, first: PyTree) -> None:
    this, that = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", d) for d in (data, first))
    if jax.tree.flatten(this) != jax.tree.flatten(that):
        raise ValueError(
            f"buffers[{number}] gives rows of {this}, but buffers[0] gives {that}. "
            "The sources of a mix must give rows of one structure, shape and dtype."
        )
