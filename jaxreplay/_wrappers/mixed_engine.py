"""The engine of `Mixed`, whose state is a tuple with a state for each source."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks, random
from jaxreplay._base.batch import Batch, Data, Ids, Plan, shift_slots
from jaxreplay._base.checks import Shape, Values
from jaxreplay._base.count import Count
from jaxreplay._base.stats import STAT_NAMES, Stats
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.operation import Change, Query, operation
from jaxreplay._buffers.state import State
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._common.pytrees import FieldNames, PyTree, pytree_dataclass, register_dataclass
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.view_base import View
from jaxreplay._wrappers.one_source import OneSource, States

B = TypeVar("B", bound=Batch)

NO_SOURCE = -1


@register_dataclass
@dataclass(frozen=True)
class MixedBatch(Batch[Data]):
    """A `Batch` whose `probability` is that of the source times that of the item within it.

    Attributes:
        source: int32[n], the index of the buffer that the row came from, or -1 if it is invalid.
    """

    source: Array
    _lift: Array  # float32[n]; a row's probability within its source, over a uniform one there.

    @property
    def _bias(self) -> Array:
        return self._lift


class _MixedPlan(NamedTuple):
    """Takes the place of a batch's data until `fetch` has read the sources that are on the host."""

    source: Array  # int32[n]; the source of each row.
    parts: tuple[PyTree, ...]  # For each source, n rows of its data, or their `Plan`.


@pytree_dataclass
@dataclass(frozen=True)
class MixedEngine(Router[States]):
    cores: tuple[Core, ...]
    shares: Array  # float32[sources]

    # What lies within.

    def leaf_buffers(self, state: States) -> list[tuple[Core, State]]:
        return list(zip(self.cores, state, strict=True))

    def sources(self) -> list[Engine[States]]:
        first_slots = self._first_slots
        return [OneSource(core, i, first_slots[i]) for i, core in enumerate(self.cores)]

    def split(self, value: PyTree, name: str) -> list[tuple[Engine, PyTree]]:
        if not isinstance(value, list | tuple) or len(value) != len(self.cores):
            raise ValueError(
                f"For a Mixed, {name} must be a tuple with one for each of its buffers."
            )
        return list(zip(map(Engine, self.cores), value, strict=True))

    def join(self, per_source: Sequence[PyTree]) -> States:
        return tuple(per_source)

    @property
    def strictest_sampler(self) -> Sampler:
        samplers = [core.sampler for core in self.cores]
        return next((sampler for sampler in samplers if not sampler._traits.signed), samplers[0])

    @property
    def _first_slots(self) -> list[int]:
        """Where each source starts, since ids number the slots of all consecutively."""
        return list(itertools.accumulate((core.capacity for core in self.cores), initial=0))

    # Checking and narrowing a call.

    def check_state(self, state: States, stack_shape: Shape = ()) -> None:
        if not isinstance(state, list | tuple) or len(state) != len(self.cores):
            raise ValueError(
                f"states must be a tuple with a state for each of the {len(self.cores)} buffers."
            )
        for core, own_state in self.leaf_buffers(state):
            core.check_state(own_state, stack_shape)

    def check_alike(self, state: States) -> None:
        """Raises unless all sources give rows of one form. The states may be only shapes."""
        null_ids = Ids(jnp.zeros(1, jnp.int32), Count.of(jnp.zeros(1, jnp.uint32)))
        jax.eval_shape(self.get, state, null_ids)

    def check_draw(self, state: States, key: Array | None, by: Sampler | None) -> Array | None:
        for source in self.sources():
            key = source.check_draw(state, key, by)
        return key

    def require_core(self, kind: type, method: str) -> NoReturn:
        raise TypeError(f"A Mixed has no {method}.")

    def with_view(self, view: View | None, *, for_any_draw: bool = True) -> "MixedEngine":
        if view is None:
            return self
        if not any(isinstance(core, TrajectoryCore) for core in self.cores):
            self.cores[0].with_view(view)  # This raises, since it has no views.
        cores = list(self.cores)
        for number, core in enumerate(cores):
            if isinstance(core, TrajectoryCore):
                cores[number] = core.with_view(view, for_any_draw=for_any_draw)
        return MixedEngine(tuple(cores), self.shares)

    def with_fields(self, fields: FieldNames | None) -> "MixedEngine":
        if fields is None:
            return self
        cores = (dataclasses.replace(core, fields=fields) for core in self.cores)
        return MixedEngine(tuple(cores), self.shares)

    def select(self, source: Any = None, **where: Any) -> Router[States]:
        """Returns the engine of one source, or this one if none is named."""
        if where:
            raise TypeError(f"unexpected keyword argument {min(where)!r}")
        if source is None:
            return self
        number = checks.whole_number("source", source, least=0, most=len(self.cores) - 1)
        return self.sources()[number]

    select_or_all = select

    # Operations.

    @operation("n", "replace")
    def sample(
        self, state: States, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> MixedBatch:
        assert key is not None
        share_key, *source_keys = jax.random.split(key, 1 + len(state))
        is_ready = self._is_ready(state)
        row_source, source_probability = _assign_sources(self.shares, is_ready, share_key, n)

        batches = []
        for number, (core, own_state) in enumerate(self.leaf_buffers(state)):
            # Every source draws all n rows, and reads only those that it supplies.
            own = core.sample_where(own_state, source_keys[number], row_source == number, n=n)
            lift = own.probability * core.order(own_state.index).size
            if core.sampler._traits.uniform:
                lift = jnp.ones_like(lift)  # The product is that only up to rounding.
            batch: MixedBatch = MixedBatch(
                data=own.data,
                valid=own.valid,
                ids=shift_slots(own.ids, self._first_slots[number]),
                probability=own.probability * source_probability[number],
                priority=own.priority,
                version=own.version,
                source=jnp.where(own.valid, number, NO_SOURCE).astype(jnp.int32),
                _lift=lift,
            )
            batches.append(batch)
        return _merge(row_source, batches)

    def fetch(self, state: States, planned: Batch) -> Batch:
        row_source, parts = planned.data
        data = [
            core.read(own_state, part.slots) if isinstance(part, Plan) else part
            for (core, own_state), part in zip(self.leaf_buffers(state), parts, strict=True)
        ]
        return dataclasses.replace(planned, data=_merge_data(row_source, data))

    @operation()
    def get(self, state: States, ids: Ids, query: Query | None = None) -> Batch:
        batches = [source.get(state, ids, query) for source in self.sources()]
        row_source = jnp.stack([batch.valid for batch in batches]).argmax(axis=0)
        return _merge(row_source, batches)

    @operation()
    def change(self, state: States, change: Change) -> States:
        for source in self.sources():
            state = source.change(state, change)
        return state

    def contents(self, state: States) -> NoReturn:
        raise TypeError("The contents of a Mixed are listed by source. Pass source=.")

    def size(self, state: States) -> Array:
        return jnp.stack([source.size(state) for source in self.sources()]).sum(dtype=jnp.int32)

    def can_sample(self, state: States, n: Values) -> Array:
        return (self.size(state) >= n) & self._is_ready(state).any()

    def total_weight(self, state: States) -> NoReturn:
        raise TypeError("Each source of a Mixed has a total weight of its own. Pass source=.")

    def stats(self, state: States) -> Stats:
        """Returns the sums of the counters that every kind of buffer has."""
        first, *others = [vars(source.stats(state)) for source in self.sources()]
        totals = (sum((other[name] for other in others), start=first[name]) for name in STAT_NAMES)
        return Stats(*totals)

    def _is_ready(self, state: States) -> Array:
        """Returns bool[sources]: whether each can be sampled."""
        one: Any = np.int32(1)
        return jnp.stack([source.can_sample(state, one) for source in self.sources()])


def _assign_sources(shares: Array, is_ready: Array, key: Array, n: int) -> tuple[Array, Array]:
    """Returns the source of each of `n` rows, and the probability of each source."""
    shares = jnp.where(is_ready & jnp.isfinite(shares) & (shares > 0), shares, 0)
    # If no share is left, the ready sources get equal ones. If none is ready, all do.
    shares = jnp.where(shares.any(), shares / shares.max(), is_ready | ~is_ready.any())

    # The sums are made in turn, so that a source with no share ends exactly where the last did.
    ends = jnp.stack(list(itertools.accumulate(shares)))
    boundaries = jnp.where(ends < ends[-1], ends * n / ends[-1], n)[:-1]
    # One random fraction rounds all boundaries, so each source gets its share rounded up or down.
    rounding_key, shuffle_key = jax.random.split(key)
    fraction = random.fractions(random.words(rounding_key, 1, 1))[0]
    boundaries = jnp.floor(boundaries).astype(jnp.int32) + (fraction < boundaries % 1)

    position = random.distinct_integers(shuffle_key, n, jnp.int32(n))
    row_source = jnp.sum(position[:, None] >= boundaries[None], axis=1, dtype=jnp.int32)
    return row_source, shares / ends[-1]


def _merge(row_source: Array, batches: list[B]) -> B:
    """Returns a batch that has each row from the batch of its source."""
    parts = [batch.data for batch in batches]
    if any(isinstance(part, Plan) for part in parts):
        data = _MixedPlan(row_source, tuple(parts))
    else:
        data = _merge_data(row_source, parts)
    rest = _choose_rows(row_source, [dataclasses.replace(batch, data=None) for batch in batches])
    return dataclasses.replace(rest, data=data)


@compiled()
def _merge_data(row_source: Array, parts: list[PyTree]) -> PyTree:
    first_form = _row_form(parts[0])
    for number, part in enumerate(parts):
        form = _row_form(part)
        if jax.tree.flatten(form) != jax.tree.flatten(first_form):
            raise ValueError(
                f"buffers[{number}] gives rows of {form}, but buffers[0] gives {first_form}. "
                "The sources of a mix must give rows of one structure, shape and dtype."
            )
    return _choose_rows(row_source, parts)


def _row_form(data: PyTree) -> PyTree:
    return jax.tree.map(lambda field: f"{field.dtype}{list(field.shape[1:])}", data)


def _choose_rows(row_source: Array, trees: list[PyTree]) -> PyTree:
    """Returns each row from the pytree of its source."""

    def choose(*fields: Array) -> Array:
        return lax.select_n(lax.broadcast_in_dim(row_source, fields[0].shape, [0]), *fields)

    return jax.tree.map(choose, *trees)
