"""Keeps an array of rows in a shape that no compiler pads or lays out anew.

A TPU holds an array in tiles of 8 by 128 elements. It transposes one whose shape would waste much
of a tile, and then copies all of it for a scatter or gather. So the rows lie end to end in an array
of shape [lines, 128], which is whole tiles also under `vmap` and `shard_map`. For a CPU or a GPU,
reshaping that to [rows, width] moves nothing. A TPU reads and writes whole lines instead.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.versions import dynamic_slice, dynamic_update_slice

LINE = 128
_TILE = 8 * LINE
_MOST_GROWTH = 1.1
_FEW = 4  # A row of so few elements is quicker to move one by one than as part of a line.


class Tiling(NamedTuple):
    """How `rows` rows of one shape lie in an array. It depends on no device."""

    rows: int
    shape: tuple[int, ...]
    stride: int = 0  # elements from one row to the next; 0 if the array is just [rows, *shape]
    lines: int = 0
    complex: bool = False  # If so, it is tiled as pairs of floats. A TPU would split it in two.

    @staticmethod
    @functools.cache
    def of(rows: int, shape: tuple[int, ...] = (), *, complex: bool = False) -> "Tiling":
        """The tiling that is quickest on a TPU, of those that add at most a tenth to the size.

        Rows of whole tiles are best, and then rows of whole lines. Only an array of less than 1,280
        rows may have none, and it is cheap to copy.
        """
        width = Tiling(rows, shape, complex=complex)._width
        for unit in (_TILE, LINE):
            for stride in (_round_up(width, _TILE), _round_up(width, LINE), width):
                size = _round_up(rows, unit // math.gcd(stride, unit)) * stride
                if 0 < size <= _MOST_GROWTH * rows * width:
                    return Tiling(rows, shape, stride, size // LINE, complex)
        return Tiling(rows, shape)

    @property
    def array_shape(self) -> tuple[int, ...]:
        return (self.lines, LINE) if self.stride else (self.rows, *self.shape)

    def array_dtype(self, dtype: DTypeLike) -> np.dtype:
        return jnp.finfo(dtype).dtype if self.complex else np.dtype(dtype)

    def zeros(self, dtype: DTypeLike) -> Array:
        return jnp.zeros(self.array_shape, self.array_dtype(dtype))

    def tile(self, rows: Array) -> Array:
        """The array that holds all these rows. Padding is zeros."""
        if not self.stride:
            return rows
        spare = self.lines * LINE // self.stride - self.rows
        return jnp.pad(self._widen(rows), ((0, spare), (0, 0))).reshape(self.array_shape)

    def untile(self, array: Any) -> Any:
        """All rows, after any leading axes. Of a NumPy array, this is a view."""
        if not self.stride:
            return array
        lead = array.shape[:-2]
        rows = array.reshape(*lead, self.lines * LINE // self.stride, self.stride)
        return self._narrow(rows[..., : self.rows, :])

    def runs(self, length: int) -> "Tiling":
        """The same array as rows of `length` rows each. The rows must have no padding."""
        return Tiling(self.rows // length, (length, *self.shape), self.stride * length, self.lines)

    def peek(self, array: Array, index: Array) -> Array:
        """The rows at an index of any shape. One that is out of range reads any row."""
        if not self.stride:
            return peek(array.reshape(self.array_shape), index)
        return self._narrow(_gather(self.stride, array, index))

    def take(self, array: Array, index: Array) -> Array:
        """`peek`, with zeros where the index is out of range."""
        real = jnp.expand_dims(self._has(index), range(-len(self.shape), 0))
        return jnp.where(real, self.peek(array, index), 0)

    def put(self, array: Array, index: Array, rows: Array, *, unique: bool = False) -> Array:
        """Writes rows as `indexing.put` does."""
        if not self.stride:
            return put(array, index, rows, unique=unique)
        index = jnp.where(self._has(index), index, -1).ravel()
        return _scatter(array, index, self._widen(rows.reshape(len(index), *self.shape)), unique)

    def element(self, index: Array, *column: Array | int) -> tuple[Array | int, ...]:
        """An index into the array itself, of one element in each row. Rows must divide a line."""
        index = jnp.where(self._has(index), index, -1)
        if not self.stride:
            return index, *column
        line, start = _start(index, self.stride)
        return line, sum(column, start)

    def _has(self, index: Array) -> Array:
        return (index >= 0) & (index < self.rows)

    @property
    def _width(self) -> int:
        return math.prod(self.shape) * (2 if self.complex else 1)

    def _widen(self, rows: Array) -> Array:
        rows = jnp.stack([rows.real, rows.imag], axis=-1) if self.complex else rows
        return jnp.pad(
            rows.reshape(len(rows), self._width), ((0, 0), (0, self.stride - self._width))
        )

    def _narrow(self, rows: Any) -> Any:
        rows = rows[..., : self._width]
        if self.complex and isinstance(rows, np.ndarray):
            rows = rows.view(np.result_type(rows, np.complex64))
        elif self.complex:  # JAX's view would do arithmetic on them.
            rows = lax.complex(rows[..., ::2], rows[..., 1::2])
        return rows.reshape((*rows.shape[:-1], *self.shape))


@functools.partial(jax.jit, static_argnums=0)  # So that each shape is traced once.
def _gather(stride: int, array: Array, index: Array) -> Array:
    """[*index.shape, stride]"""

    def from_lines() -> Array:
        if stride % _TILE == 0:
            return peek(array.reshape(-1, stride // LINE, LINE), index).reshape(shape)
        if stride <= _FEW:
            return peek(array, _elements(index, stride))
        lines, start = _lines(index, stride)
        return _window(
            peek(array, lines).reshape(*index.shape, _span(stride)), start, stride, stride
        )

    def reshaped() -> Array:
        return peek(array.reshape(-1, stride), index)

    def one() -> Array:  # Through a reshape, JAX 0.10 takes this for work to share among threads.
        at = _start(index.reshape(()), stride)
        return dynamic_slice(array, at, (1, stride)).reshape(shape)

    shape = (*index.shape, stride)
    if index.size == 1 and LINE % stride == 0:
        return lax.platform_dependent(cpu=one, tpu=from_lines, default=reshaped)
    return lax.platform_dependent(tpu=from_lines, default=reshaped)


@functools.partial(jax.jit, static_argnums=3)
def _scatter(array: Array, index: Array, rows: Array, unique: bool) -> Array:
    """Writes [n, stride] rows. Those to drop have the index -1."""

    def reshaped(*shape: int) -> Array:
        view = array.reshape(-1, *shape)
        return put(view, index, rows.reshape(n, *shape), unique=unique).reshape(array.shape)

    def to_lines() -> Array:
        if stride % _TILE == 0:
            return reshaped(stride // LINE, LINE)
        if stride % LINE == 0:
            lines = rows.reshape(n, stride // LINE, LINE)
            return put(array, _lines(index, stride)[0], lines, unique=unique)
        if stride <= _FEW or not unique or array.dtype.itemsize > 4:
            return put(array, _elements(index, stride), rows, unique=unique)
        return _merge(array, index, rows)

    n, stride = rows.shape
    if n == 1:
        cpu = functools.partial(_put_one, array, index[0], rows[0])
        return lax.platform_dependent(cpu=cpu, tpu=to_lines, default=lambda: reshaped(stride))
    return lax.platform_dependent(tpu=to_lines, default=lambda: reshaped(stride))


def _put_one(array: Array, index: Array, row: Array) -> Array:
    """XLA writes a single row as a slice, and would copy the array to do that in another shape."""
    stride = len(row)
    line, column = _start(jnp.maximum(index, 0), stride)
    if LINE % stride == 0 or stride % LINE == 0:
        new = row.reshape(-1, min(stride, LINE))
        old = dynamic_slice(array, (line, column), new.shape)
    else:
        count = min(_span(stride) // LINE, len(array))
        first = jnp.minimum(line, len(array) - count)
        start, line, column = (line - first) * LINE + column, first, jnp.zeros_like(column)
        old = dynamic_slice(array, (line, column), (count, LINE))
        new = dynamic_update_slice(old.ravel(), row, (start,)).reshape(old.shape)
    return dynamic_update_slice(array, jnp.where(index >= 0, new, old), (line, column))


@jax.custom_jvp
def _merge(array: Array, index: Array, rows: Array) -> Array:
    """Writes distinct rows that may share lines: each line gets the sum of its rows' changes."""
    stride, bits = rows.shape[1], f"uint{8 * array.dtype.itemsize}"
    (lines, start), span = _lines(index, stride), _span(stride)
    margin = LINE - math.gcd(stride, LINE)
    padded = jnp.pad(rows.view(bits), ((0, 0), (margin, span - stride)))
    new = _window(padded, margin - start, span, stride).reshape(-1, LINE)
    column = iota(span)[None] - start[:, None]
    mine = ((column >= 0) & (column < stride) & (index >= 0)[:, None]).reshape(-1, LINE)

    lines = lines.ravel()
    old, group = peek(array, lines).view(bits), jnp.searchsorted(lines.sort(), lines, method="sort")
    changes = jax.ops.segment_sum(jnp.where(mine, new - old, 0), group, len(lines))
    return put(array, lines, (old + peek(changes, group)).view(array.dtype))


@_merge.defjvp
def _merge_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (array, index, rows), (array_dot, _, rows_dot) = primals, tangents
    if jnp.issubdtype(array.dtype, jnp.floating):
        array_dot = put(array_dot, _elements(index, rows.shape[1]), rows_dot, unique=True)
    return _merge(array, index, rows), array_dot


def _start(index: Array, stride: int) -> tuple[Array, Array]:
    """The line and the column at which each row starts. `index * stride` could overflow."""
    within = (index & (LINE - 1)) * (stride % LINE)
    line = index * (stride // LINE) + (index >> 7) * (stride % LINE) + (within >> 7)
    return line, within & (LINE - 1)


def _lines(index: Array, stride: int) -> tuple[Array, Array]:
    """The lines that each row may touch, and the column at which it starts."""
    line, start = _start(index, stride)
    return line[..., None] + _along(index, _span(stride) // LINE), start


def _elements(index: Array, stride: int) -> tuple[Array, Array]:
    """The line and the column of each element of each row. Row -1 has negative lines."""
    line, start = _start(index, stride)
    column = start[..., None] + _along(index, stride)
    return line[..., None] + (column >> 7), column & (LINE - 1)


def _window(values: Array, start: Array, width: int, stride: int) -> Array:
    """`values[..., start : start + width]` for a start in the first line, by one shift a bit.

    A gather would fetch each element on its own.
    """
    least, shift = math.gcd(stride, LINE), LINE // 2
    while shift >= least:
        kept = width + shift - least
        moved = jnp.broadcast_to((start & shift != 0)[..., None], (*start.shape, kept))
        values = lax.select(moved, values[..., shift : shift + kept], values[..., :kept])
        shift //= 2
    return values


def _span(stride: int) -> int:
    """The elements in the most lines that a row can touch."""
    return _round_up(stride + LINE - math.gcd(stride, LINE), LINE)


def _along(index: Array, n: int) -> Array:
    return iota(n).reshape(*[1] * index.ndim, n)


def _round_up(n: int, unit: int) -> int:
    return n + -n % unit
