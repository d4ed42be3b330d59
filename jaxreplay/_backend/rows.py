"""Reads and writes the rows of a tiled array. On a CPU, `native/rows.cc` moves the short ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import NO_INDEX
from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.tiling import Tiling

# Bytes. A longer row is copied at the speed of memory, and XLA shares that work among threads.
_SHORT_ROW = 2048


class RowPart(NamedTuple):
    """Consecutive elements of a row, and the shape that they are given."""

    start: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, rows: Array, row_shape: tuple[int, ...]) -> Array:
        """Returns this part of each row. Only a flat row has more than one part."""
        if self.shape == row_shape:
            return rows
        columns = rows[..., self.start : self.start + self.size]
        return columns.reshape((*rows.shape[:-1], *self.shape))


def gather_parts(
    tiling: Tiling, array: Array, index: Array, parts: Sequence[RowPart]
) -> list[Array]:
    """Returns some parts of the rows at an index of any shape, as `Tiling.gather_clip` would."""

    def in_jax(array: Array, index: Array) -> list[Array]:
        rows = tiling.gather_clip(array, index)
        return [part.of(rows, tiling.shape) for part in parts]

    stride = _stride_in_bytes(tiling, array)
    if not 0 < stride <= _SHORT_ROW:
        return in_jax(array, index)
    dtype = jnp.result_type(array.dtype, jnp.complex64) if tiling.complex else array.dtype
    sizes = [tiling.rows, stride]
    for part in parts:
        sizes += [part.start * dtype.itemsize, part.size * dtype.itemsize]
    results = [array_spec((*index.shape, *part.shape), dtype) for part in parts]
    inputs = array, index.astype(jnp.int32)
    return run_kernel("gather", in_jax, sizes=sizes, inputs=inputs, results=results, is_lookup=True)


def scatter_rows(tiling: Tiling, array: Array, index: Array, rows: Array, *, stop: int) -> Array:
    """Returns the array with rows at distinct indices, less those outside `range(stop)`."""

    def in_jax(array: Array, index: Array, rows: Array) -> list[Array]:
        if stop != tiling.rows:
            index = jnp.where(index < stop, index, NO_INDEX)
        return [tiling.scatter_drop(array, index, rows, unique=True)]

    stride = _stride_in_bytes(tiling, array)
    if not 0 < stride <= _SHORT_ROW:
        return in_jax(array, index, rows)[0]
    row_bytes = math.prod(tiling.shape) * rows.dtype.itemsize
    sizes = stop, stride, row_bytes
    inputs = index.astype(jnp.int32), rows
    [array] = run_kernel("scatter", in_jax, sizes=sizes, updated=[array], inputs=inputs)
    return array


def _stride_in_bytes(tiling: Tiling, array: Array) -> int:
    return (tiling.stride or math.prod(tiling.shape)) * array.dtype.itemsize
