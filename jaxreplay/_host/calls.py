"""What `Stateful` compiles. Each takes an engine and a state, and returns a state and a result."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._base.batch import Batch, Receipt
from jaxreplay._buffers import shaped
from jaxreplay._buffers.engine import Change
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import writes
from jaxreplay._host.writes import Layout, Run

_ADD_STREAM = 2**31  # Folded into the seed's key, far from the numbers that splitting it takes.


@dataclass(frozen=True, eq=False)
class DrawKind:
    """What a draw compiles for. Equal kinds are one object, and so are quick to compare."""

    method: Literal["sample", "take", "pop", "pop_ready"]
    shape: tuple[int, ...]
    replace: bool

    @functools.cached_property
    def rows(self) -> int:
        return math.prod(self.shape)


draw_kind = functools.lru_cache(maxsize=1024)(DrawKind)


class Program(NamedTuple):
    """Carries out the writes in a block, and then makes a draw, if there is one.

    The block ends with the seed's key and, for a draw, its key and the fewest rows that it accepts.
    A draw changes nothing. What a `take` or `pop` does to its items is a later write.
    """

    runs: tuple[tuple[Layout, int], ...]
    draw: DrawKind | None
    key_impl: Any

    @classmethod
    def of(cls, runs: Sequence[Run], draw: DrawKind | None, key_impl: Any) -> "Program":
        return cls(tuple(map(writes.layout_and_length, runs)), draw, key_impl)

    def __call__(
        self, engine: Any, state: PyTree, block: Any, drawing: Any = None, by: Any = None
    ) -> tuple[PyTree, Batch | None]:
        """`drawing` is the engine to draw from, if the call names a bucket or a view."""
        values = []
        for layout, length in self.runs:
            value, block = writes.unpack(block, layout, length)
            values.append(value)
        seed_key, draw_key = block[:-1].reshape(2, -1)
        min_rows = block[-1].astype(jnp.int32)

        for (layout, _), value in zip(self.runs, values, strict=True):
            if layout.source is None:
                state = engine.change(state, value)
            else:
                state, _ = Add(layout.source, self.key_impl)(engine, state, value, seed_key)
        if self.draw is None:
            return state, None
        key = jax.random.wrap_key_data(draw_key, impl=self.key_impl)
        return _draw(self.draw, drawing or engine, state, key, by, min_rows)


@dataclass(frozen=True)
class Add:
    source: int
    key_impl: Any
    has_receipt: bool = False

    def __call__(
        self, engine: Any, state: PyTree, rows: Rows, seed_key: Any
    ) -> tuple[PyTree, Receipt | None]:
        source = engine.sources()[self.source]
        key = None
        if source.core.adds_at_random:
            key = jax.random.wrap_key_data(seed_key, impl=self.key_impl)
            key = jax.random.fold_in(key, _ADD_STREAM)
        state, receipt = source.offer(state, rows, key)
        return state, receipt if self.has_receipt else None


@dataclass(frozen=True)
class ChangeSource:
    source: int

    def __call__(self, engine: Any, state: PyTree, change: Change) -> tuple[PyTree, None]:
        return engine.sources()[self.source].change(state, change), None


@dataclass(frozen=True)
class Read:
    """Calls a method of the engine that it is given, which may name a bucket, source or view."""

    method: Any

    def __call__(self, _: Any, state: PyTree, engine: Any, *args: Any) -> tuple[PyTree, Any]:
        return state, self.method(engine, state, *args)


def level(engine: Any, state: PyTree) -> tuple[PyTree, list[Array]]:
    """Gives for each source the words of its counts of added and evicted items, then its sizes."""
    levels = []
    for source in engine.sources():
        stats = source.stats(state)
        sizes = source.members(state).index.ring.size.ravel().astype(jnp.uint32)
        levels.append(jnp.concatenate([stats.added.words(), stats.evicted.words(), sizes]))
    return state, levels


def _draw(
    kind: DrawKind, engine: Any, state: PyTree, key: Array, by: Any, min_rows: Array
) -> tuple[PyTree, Batch]:
    if kind.method == "sample":
        return state, shaped.sample(engine, state, key, by, shape=kind.shape, replace=kind.replace)
    if kind.method == "pop_ready":
        engine = engine.at(bucket=engine.first_ready(state, key, kind.rows))
    return engine.preview(state, key, by, min_rows, n=kind.rows)
