"""The engine of `Mixed`, whose state is a tuple with a state for each source."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks, random
from jaxreplay._base.batch import Batch, Data, Ids, shifted
from jaxreplay._base.stats import NAMES, Count, Stats
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Engine, Router, operation
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._common.pytrees import PyTree, pytree_dataclass, register_dataclass
from jaxreplay._parts.part import traits
from jaxreplay._parts.views import View
from jaxreplay._wrappers.one_source import OneSource, States


@register_dataclass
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


class Unmerged(NamedTuple):
    """Takes the place of a batch's data until `fetch` has read the sources that are on the host."""

    source: Array  # int32[n]; the source of each row
    parts: tuple[PyTree, ...]  # n rows of each source: its data, or the plan of what to read


@pytree_dataclass
@dataclass(frozen=True)
class Sources(Router):
    cores: tuple[Core, ...]
    shares: Any

    @property
    def core(self) -> Core:
        """The source with the strictest rule for priorities."""
        return min(self.cores, key=lambda core: traits(core.sampler).signed)

    def sources(self) -> list[Engine]:
        return [OneSource(core, i, self._offsets[i]) for i, core in enumerate(self.cores)]

    def at(self, source: Any = None, **where: Any) -> Any:
        """Returns the engine of one source, or this one if none is named."""
        if where:
            raise TypeError(f"unexpected keyword argument {min(where)!r}")
        if source is None:
            return self
        number = checks.whole_number("source", source, least=0, most=len(self.cores) - 1)
        return self.sources()[number]

    narrowed = at

    def core_as(self, kind: type, method: str) -> NoReturn:
        raise TypeError(f"A Mixed has no {method}.")

    def check(self, state: States, stack: tuple[int, ...] = ()) -> None:
        if not isinstance(state, list | tuple) or len(state) != len(self.cores):
            raise ValueError(
                f"states must be a tuple with a state for each of the {len(self.cores)} buffers."
            )
        for core, one in zip(self.cores, state, strict=True):
            core.check(one, stack)

    def check_alike(self, states: States) -> None:
        """Raises unless all sources give rows of one form. The states may be only shapes."""
        null = Ids(jnp.zeros(1, jnp.int32), Count.of(jnp.zeros(1, jnp.uint32)))
        jax.eval_shape(self.get, states, null)

    def draw_key(self, states: States, key: Any, by: None) -> Array:
        """Checks a draw from every source, and returns the key."""
        for core, state in self.plain(states):
            key = core.draw_key(state, key, by)
        return key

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
        batches = [source.get(state, ids, window=window) for source in self.sources()]
        source = jnp.stack([batch.valid for batch in batches]).argmax(axis=0)
        return _merge(source, batches, has_data=window or _is_readable(state))

    def size(self, state: States) -> Array:
        return jnp.stack(list(map(Core.size, self.cores, state))).sum(dtype=jnp.int32)

    def can_sample(self, state: States, n: Any) -> Array:
        return (self.size(state) >= n) & self._ready(state).any()

    def stats(self, state: States) -> Stats:
        """Returns the sums of the counters that every kind of buffer has."""
        each = [vars(source.stats(state)) for source in self.sources()]
        return Stats(*(sum((stats[name] for stats in each[1:]), each[0][name]) for name in NAMES))

    def contents(self, state: States) -> NoReturn:
        raise TypeError("The contents of a Mixed are listed by source. Pass source=.")

    def total_weight(self, state: States) -> NoReturn:
        raise TypeError("Each source of a Mixed has a total weight of its own. Pass source=.")

    @operation()
    def change(self, state: States, change: Change) -> States:
        for source in self.sources():
            state = source.change(state, change)
        return state

    @operation("n", "replace")
    def sample(self, states: States, key: Any, by: None, *, n: int, replace: bool) -> MixedBatch:
        share_key, *keys = jax.random.split(key, 1 + len(states))
        source, shares = _allot(self.shares, self._ready(states), share_key, n)
        batches: list[MixedBatch] = []
        for i, (core, state) in enumerate(self.plain(states)):
            # Every source draws all n rows, and reads only those that it supplies.
            own = core.sample_where(state, keys[i], source == i, n=n)
            lift = own.probability * core.order(state.index).size
            lift = jnp.ones_like(lift) if traits(core.sampler).uniform else lift
            ids, probability = shifted(own.ids, self._offsets[i]), own.probability * shares[i]
            own = dataclasses.replace(own, ids=ids, probability=probability)
            number = jnp.where(own.valid, i, -1).astype(jnp.int32)
            batches.append(MixedBatch(**vars(own), source=number, _lift=lift))
        return _merge(source, batches, has_data=_is_readable(states))

    def fetch(self, states: States, batch: Batch) -> Batch:
        """Reads the sources that are on the host, and merges the rows of all."""
        source, parts = batch.data
        data = [
            part if state.store.traceable else core.read(state, part)
            for (core, state), part in zip(self.plain(states), parts, strict=True)
        ]
        return dataclasses.replace(batch, data=_merge_data(source, data))

    @property
    def _offsets(self) -> list[int]:
        return list(itertools.accumulate((core.capacity for core in self.cores), initial=0))

    def _ready(self, states: States) -> Array:
        pairs = zip(self.cores, states, strict=True)
        return jnp.stack([core.can_sample(state, np.int32(1)) for core, state in pairs])


def _is_readable(states: States) -> bool:
    return all(state.store.readable for state in states)


def _merge(source: Array, batches: list[Any], *, has_data: bool) -> Any:
    """Returns a batch with each row from the batch of its source."""
    parts = [batch.data for batch in batches]
    data = _merge_data(source, parts) if has_data else Unmerged(source, tuple(parts))
    others = _choose(source, [dataclasses.replace(batch, data=None) for batch in batches])
    return dataclasses.replace(others, data=data)


@compiled()
def _merge_data(source: Array, parts: list[PyTree]) -> PyTree:
    for number, part in enumerate(parts):
        _check_alike(number, part, parts[0])
    return _choose(source, parts)


def _choose(source: Array, trees: list[PyTree]) -> Any:
    """Returns each row from the tree of its source."""

    def choose(*fields: Array) -> Array:
        return lax.select_n(lax.broadcast_in_dim(source, fields[0].shape, [0]), *fields)

    return jax.tree.map(choose, *trees)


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
