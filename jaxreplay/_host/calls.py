"""What `Stateful` compiles. Each takes an engine and a state, and returns a state and a result."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._base.batch import Batch, Receipt
from jaxreplay._base.checks import Shape, Values
from jaxreplay._buffers import take_and_pop
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.operation import Change
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.shaped import sample_shaped
from jaxreplay._common.pytrees import FieldNames, PyTree
from jaxreplay._host import writes
from jaxreplay._host.keys import KeyImpl
from jaxreplay._host.writes import Run, WriteLayout
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._wrappers.bucketed_engine import BucketedEngine

DrawMethod = Literal["sample", "take", "pop", "pop_ready"]

_ADD_STREAM = 2**31  # It is folded into the seed's key, far from the numbers that a split takes.


class Call(Protocol):
    """It maps `(engine, state, *args)` to `(state, result)`, and is hashable."""

    def __call__(self, *args: Any, **options: Any) -> tuple[PyTree, Any]: ...


@dataclass(frozen=True, eq=False)
class DrawKind:
    """What a draw compiles for. `draw_kind` makes equal kinds one object, which compares fast."""

    method: DrawMethod
    shape: Shape
    replace: bool
    fields: FieldNames | None

    @functools.cached_property
    def num_rows(self) -> int:
        return math.prod(self.shape)


draw_kind = functools.lru_cache(maxsize=1024)(DrawKind)


def trailer(seed_key: np.ndarray, draw_key: np.ndarray, min_rows: int) -> bytes:
    """Returns the bytes with which the block of a `Program` ends, after its writes."""
    return seed_key.tobytes() + draw_key.tobytes() + struct.pack("=I", min_rows)


class Program(NamedTuple):
    """Carries out the writes in a block of bytes, and then makes a draw, if it has one.

    A draw changes nothing. What a `take` or `pop` does to its items is a later write.
    """

    runs: tuple[tuple[WriteLayout, int], ...]  # The layout and the length of each run of writes.
    draw: DrawKind | None
    key_impl: KeyImpl

    @classmethod
    def of(cls, runs: Sequence[Run], draw: DrawKind | None, key_impl: KeyImpl) -> "Program":
        return cls(tuple(map(writes.layout_and_length, runs)), draw, key_impl)

    def route_of_add(self, block: np.ndarray, source: int) -> np.ndarray | None:
        """Returns on the host the `Rows.route` of the one run in a block that adds to a source."""
        rest: Values = block
        for layout, length in self.runs:
            rows, rest = writes.unpack(rest, layout, length)
            if layout.source == source:
                return rows.route
        return None

    def __call__(
        self,
        engine: Router,
        state: PyTree,
        block: Any,
        narrowed_engine: Router | None = None,
        by: Sampler | None = None,
    ) -> tuple[PyTree, Batch | None]:
        """Runs it. `narrowed_engine` is the one to draw from, if a bucket or a view is named."""
        arguments = []
        for layout, length in self.runs:
            rows_or_change, block = writes.unpack(block, layout, length)
            arguments.append(rows_or_change)
        # What is left of the block is the `trailer`.
        seed_key, draw_key = block[:-1].reshape(2, -1)
        min_rows = block[-1].astype(jnp.int32)

        for (layout, _), rows_or_change in zip(self.runs, arguments, strict=True):
            if layout.source is None:
                state = engine.change(state, rows_or_change)
            else:
                add = Add(layout.source, self.key_impl)
                state, _ = add(engine, state, rows_or_change, seed_key)
        if self.draw is None:
            return state, None
        key = jax.random.wrap_key_data(draw_key, impl=self.key_impl)
        return _draw(self.draw, narrowed_engine or engine, state, key, by, min_rows)


@dataclass(frozen=True)
class Add:
    """Adds rows to one source."""

    source: int
    key_impl: KeyImpl
    has_receipt: bool = False

    def __call__(
        self, engine: Router, state: PyTree, rows: Rows, seed_key: Any
    ) -> tuple[PyTree, Receipt | None]:
        source = engine.sources()[self.source]
        key = None
        if source.core.rules.overflow._traits.random:
            key = jax.random.wrap_key_data(seed_key, impl=self.key_impl)
            key = jax.random.fold_in(key, _ADD_STREAM)
        state, receipt = source.offer(state, rows, key)
        return state, receipt if self.has_receipt else None


@dataclass(frozen=True)
class ChangeSource:
    """Carries out a change in one source."""

    source: int

    def __call__(self, engine: Router, state: PyTree, change: Change) -> tuple[PyTree, None]:
        return engine.sources()[self.source].change(state, change), None


@dataclass(frozen=True)
class Read:
    """Calls a method on the engine in its arguments, which may name a bucket, source or view."""

    method: Callable[..., PyTree]

    def __call__(
        self, _: Router, state: PyTree, narrowed_engine: Router, *args: PyTree
    ) -> tuple[PyTree, PyTree]:
        return state, self.method(narrowed_engine, state, *args)


def read_occupancy(engine: Router, state: PyTree) -> tuple[PyTree, list[Array]]:
    """Gives one array for each source: two words for `added`, two for `evicted`, and its sizes."""
    arrays = []
    for source in engine.sources():
        stats = source.stats(state)
        sizes = source.core_state(state).index.ring.size.ravel().astype(jnp.uint32)
        arrays.append(jnp.concatenate([stats.added.words(), stats.evicted.words(), sizes]))
    return state, arrays


def _draw(
    kind: DrawKind, engine: Router, state: PyTree, key: Array, by: Sampler | None, min_rows: Any
) -> tuple[PyTree, Batch]:
    engine = engine.with_fields(kind.fields)
    if kind.method == "sample":
        return state, sample_shaped(engine, state, key, by, shape=kind.shape, replace=kind.replace)
    n = kind.num_rows
    if kind.method == "pop_ready":
        assert isinstance(engine, BucketedEngine)
        engine = engine.select(bucket=engine.first_ready(state, key, n))
    assert isinstance(engine, Engine)
    return engine.sample_and_update_index(take_and_pop.preview, state, key, by, min_rows, n=n)
