"""Deferred writes as bytes, and the one block of memory in which they go to the device.

Every array that enters a compiled call costs microseconds, so all rows travel in a single one.
Lengths are in *steps*. A step is one row, or in an add to all environments, one row of each.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._base.checks import Shape, Values
from jaxreplay._base.items import count_items
from jaxreplay._buffers.operation import Change
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import PyTree, Structure, flatten

# A block holds no more than this. With more rows, the queue's objects alone would set off Python's
# garbage collector, and a Ctrl-C that arrives during a collection is lost in JAX's callback.
_MAX_ROWS = 256
_MAX_BYTES = 2**20
_MAX_CHANGES = 16  # In the queue.

_ZEROS = memoryview(bytes(_MAX_BYTES))  # All padding is a view of this.

WORD = np.dtype(np.uint32)  # A block is an array of these.


@dataclass(frozen=True, eq=False)
class WriteLayout:
    """The fields of a kind of write. Equal layouts are one object, and so are quick to compare."""

    structure: Structure  # That of `Rows` for an add, and otherwise that of a `Change`.
    fields: tuple[jax.ShapeDtypeStruct, ...]  # Those of one step.
    source: int | None  # The source that an add goes to. None for a change.
    max_length: int  # The most steps in a run. For adds it is a power of four.
    load: float  # How much of the queue a step takes up.

    @property
    def is_add(self) -> bool:
        return self.source is not None


class Write(NamedTuple):
    """A call's own copy of its arguments."""

    layout: WriteLayout
    length: int  # In steps.
    columns: list[bytes]  # One for each field.


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive writes that are carried out as one."""

    layout: WriteLayout
    num_writes: int
    length: int  # In steps, with the padding.
    padding: list[bytes]  # For each column: rows of zeros, whose mask is false.


layout_and_length = operator.attrgetter("layout", "length")
_columns = operator.attrgetter("columns")


@functools.lru_cache(maxsize=1024)
def _layout(
    structure: Structure,
    fields: tuple[tuple[Shape, np.dtype], ...],
    source: int | None,
    max_length: int,
) -> WriteLayout:
    """Returns the one layout with these `fields`, which are pairs of a shape and a dtype."""
    specs = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in fields)
    load = 1 / max_length if source is not None else 1 / (_MAX_CHANGES * max_length)
    return WriteLayout(structure, specs, source, max_length, load)


def of_rows(
    rows: Rows, item_spec: PyTree, step_shape: tuple[int, ...], source: int
) -> Write | None:
    """Returns a copy of an add's checked rows, or None if they are too many for a block."""
    num_rows = count_items(rows.items, item_spec)
    items = jax.tree.leaves(rows.items)
    specs = jax.tree.leaves(item_spec)
    per_row = jax.tree.leaves(rows.without_items())
    fields = [((*step_shape, *spec.shape), x.dtype) for x, spec in zip(items, specs, strict=True)]
    fields += [(step_shape, x.dtype) for x in per_row]

    step_rows = math.prod(step_shape)
    step_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in fields)
    steps_that_fit = min(_MAX_ROWS // step_rows, _MAX_BYTES // step_bytes)
    max_length = _power_of_four(steps_that_fit + 1) // 4  # The largest power of four that fits.
    length = num_rows // step_rows
    if max(length, 1) > max_length:
        return None
    layout = _layout(flatten(rows)[1], tuple(fields), source, max_length)
    columns = [np.asarray(x).tobytes() for x in items] + [_column(x, num_rows) for x in per_row]
    return Write(layout, length, columns)


def of_change(change: Change, num_rows: int, length: int) -> Write:
    """Returns a copy of a change of `num_rows` ids, which is to be padded to `length`."""
    leaves, structure = flatten(change)
    fields = tuple(((), leaf.dtype) for leaf in leaves)
    layout = _layout(structure, fields, None, length)
    return Write(layout, num_rows, [_column(leaf, num_rows) for leaf in leaves])


def merge(writes: list[Write]) -> tuple[Run, ...]:
    """Returns the writes in order, with consecutive adds of one layout joined.

    A batch equals its rows added one at a time, so that changes no result. Changes are never
    joined, since within one the largest priority wins and not the last.
    """
    return _merge(tuple(map(layout_and_length, writes)))


def pack(runs: Sequence[Run], writes: list[Write], trailer: bytes) -> np.ndarray:
    """Returns a block with each column of each run, and then the `trailer`."""
    parts: list[bytes] = []
    columns = map(_columns, writes)
    for run in runs:
        by_column = zip(*itertools.islice(columns, run.num_writes), run.padding, strict=True)
        parts += itertools.chain.from_iterable(by_column)
    parts.append(trailer)
    return np.frombuffer(b"".join(parts), WORD)


def unpack(block: Values, layout: WriteLayout, length: int) -> tuple[PyTree, Values]:
    """Returns the first run of a block as `Rows` or a `Change`, and the rest of the block."""
    leaves = []
    start = 0
    for field, words in zip(layout.fields, _column_words(layout, length), strict=True):
        values = block[start : start + words].view(field.dtype)
        leaves.append(values[: length * field.size].reshape(length, *field.shape))
        start += words
    return layout.structure.unflatten(leaves), block[start:]


def _column(values: Values, num_rows: int) -> bytes:
    """Returns the bytes of one value for each row, given those or a scalar for all."""
    array = np.asarray(values)
    return array.tobytes() if array.ndim else array.tobytes() * num_rows


@functools.lru_cache(maxsize=256)
def _merge(writes: tuple[tuple[WriteLayout, int], ...]) -> tuple[Run, ...]:
    """Returns the runs for writes of these layouts and lengths."""
    groups: list[tuple[WriteLayout, list[int]]] = []
    room = 0
    for layout, length in writes:
        follows_own_kind = bool(groups) and groups[-1][0] is layout
        joins_last_run = layout.is_add and follows_own_kind and length <= room
        if not joins_last_run:
            groups.append((layout, []))
            room = layout.max_length
        groups[-1][1].append(length)
        room -= length
    return tuple(_run(layout, len(lengths), sum(lengths)) for layout, lengths in groups)


def _run(layout: WriteLayout, num_writes: int, length: int) -> Run:
    # Each length compiles once, so adds get only a few.
    padded = _power_of_four(length) if layout.is_add else layout.max_length
    padding = []
    for field, words in zip(layout.fields, _column_words(layout, padded), strict=True):
        filled_bytes = length * field.size * field.dtype.itemsize
        padding.append(_zeros(words * WORD.itemsize - filled_bytes))
    return Run(layout, num_writes, padded, padding)


def _zeros(size: int) -> Any:
    return _ZEROS[:size] if size <= len(_ZEROS) else bytes(size)


def _column_words(layout: WriteLayout, length: int) -> list[int]:
    """Returns the words that each column of a run takes up in a block."""
    sizes = (length * field.size * field.dtype.itemsize for field in layout.fields)
    return [ceil_div(size, WORD.itemsize) for size in sizes]


def _power_of_four(n: int) -> int:
    """Returns the least power of four that is at least `n`."""
    bits = max(n - 1, 0).bit_length()
    return 1 << (bits + bits % 2)
