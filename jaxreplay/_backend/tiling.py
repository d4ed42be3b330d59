"""Keeps an array of rows in a shape that no compiler pads or lays out anew.

A TPU holds an array in tiles of 8 by 128 elements. It transposes one whose shape would waste much
of a tile, and then copies all of it for a scatter or gather. So the rows lie end to end in an array
of shape [lines, 128], which is whole tiles also under `vmap` and `shard_map`. For a CPU or a GPU,
reshaping that to [rows, stride] moves nothing. A TPU reads and writes whole lines instead.

For example, with a stride of 48, row 2 starts in line 0 at column 96, and ends in line 1:

    line 0   | row 0 (48)  | row 1 (48)  | row 2 (32) |
    line 1   | (16) | row 3 (48)  | row 4 (48)  | ... |
"""

import functools
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, scatter_drop
from jaxreplay._backend.versions import dynamic_slice, dynamic_update_slice

A = TypeVar("A", Array, np.ndarray)

_LINE_BITS = 7
LINE = 1 << _LINE_BITS
_TILE = 8 * LINE
_MAX_GROWTH = 1.1
_SHORT_STRIDE = 4  # So few elements are quicker to move one by one than as part of a line.


class Tiling(NamedTuple):
    """How `rows` rows of one `shape` lie in an array. It depends on no device."""

    rows: int
    shape: tuple[int, ...]
    stride: int = 0  # The elements from one row to the next, or 0 for a plain [rows, *shape] array.
    lines: int = 0
    complex: bool = False  # If so, it is tiled as pairs of floats. A TPU would split it in two.

    @staticmethod
    @functools.cache
    def of(rows: int, shape: tuple[int, ...] = (), *, complex: bool = False) -> "Tiling":
        """Returns the tiling that is quickest on a TPU, of those that add at most a tenth in size.

        Rows of whole tiles are best, and then rows of whole lines. Only an array of less than 1,280
        rows may have no tiling, and that is cheap to copy.
        """
        width = Tiling(rows, shape, complex=complex)._width
        for unit in (_TILE, LINE):  # The array's size is a multiple of this.
            for stride in (_round_up(width, _TILE), _round_up(width, LINE), width):
                padded_rows = _round_up(rows, unit // math.gcd(stride, unit))
                size = padded_rows * stride
                if 0 < size <= _MAX_GROWTH * rows * width:
                    return Tiling(rows, shape, stride, size // LINE, complex)
        return Tiling(rows, shape)

    @property
    def is_tiled(self) -> bool:
        return self.stride > 0

    @property
    def array_shape(self) -> tuple[int, ...]:
        return (self.lines, LINE) if self.is_tiled else (self.rows, *self.shape)

    def array_dtype(self, row_dtype: DTypeLike) -> np.dtype:
        return jnp.finfo(row_dtype).dtype if self.complex else np.dtype(row_dtype)

    def zeros(self, row_dtype: DTypeLike) -> Array:
        return jnp.zeros(self.array_shape, self.array_dtype(row_dtype))

    def tile(self, rows: Array) -> Array:
        """Returns the array that holds all these rows. Its padding is zeros."""
        if not self.is_tiled:
            return rows
        spare_rows = self._padded_rows - self.rows
        padded = jnp.pad(self._pad_to_stride(rows), ((0, spare_rows), (0, 0)))
        return padded.reshape(self.array_shape)

    def untile(self, array: A) -> A:
        """Returns all rows of the array, after any leading axes. In NumPy, that is a view."""
        if not self.is_tiled:
            return array
        leading_axes = array.shape[:-2]
        padded = array.reshape(*leading_axes, self._padded_rows, self.stride)
        return self._unpad(padded[..., : self.rows, :])

    def in_groups_of(self, size: int) -> "Tiling":
        """Returns the same array's tiling, with `size` unpadded rows taken as one row."""
        return Tiling(self.rows // size, (size, *self.shape), self.stride * size, self.lines)

    def gather_clip(self, array: Array, index: Array) -> Array:
        """Returns the rows at an index of any shape. An index out of range reads any row."""
        if not self.is_tiled:
            return gather_clip(array.reshape(self.array_shape), index)
        return self._unpad(_gather(self.stride, array, index))

    def gather_fill(self, array: Array, index: Array) -> Array:
        """Returns the rows at an index of any shape, with zeros where it is out of range."""
        row_axes = range(-len(self.shape), 0)
        is_in_range = jnp.expand_dims(self._is_in_range(index), row_axes)
        return jnp.where(is_in_range, self.gather_clip(array, index), 0)

    def scatter_drop(
        self, array: Array, index: Array, rows: Array, *, unique: bool = False
    ) -> Array:
        """Returns the array with rows written to it, as `indexing.scatter_drop` writes them."""
        if not self.is_tiled:
            return scatter_drop(array, index, rows, unique=unique)
        index = jnp.where(self._is_in_range(index), index, NO_INDEX).ravel()
        rows = rows.reshape(len(index), *self.shape)
        return _scatter(array, index, self._pad_to_stride(rows), unique)

    def element_index(self, index: Array, *column: Array | int) -> tuple[Array | int, ...]:
        """Returns the index into the array itself of one element in each of these rows.

        The stride must divide a line. Rows of scalars take no `column`.
        """
        index = jnp.where(self._is_in_range(index), index, NO_INDEX)
        if not self.is_tiled:
            return index, *column
        line, first_column = _row_start(index, self.stride)
        return line, sum(column, start=first_column)

    def _is_in_range(self, index: Array) -> Array:
        return (index >= 0) & (index < self.rows)

    @property
    def _width(self) -> int:
        """The elements of a row, without padding."""
        return math.prod(self.shape) * (2 if self.complex else 1)

    @property
    def _padded_rows(self) -> int:
        return self.lines * LINE // self.stride

    def _pad_to_stride(self, rows: Array) -> Array:
        """Returns [n, *shape] rows as [n, stride]."""
        if self.complex:
            rows = jnp.stack([rows.real, rows.imag], axis=-1)
        flat_rows = rows.reshape(len(rows), self._width)
        return jnp.pad(flat_rows, ((0, 0), (0, self.stride - self._width)))

    def _unpad(self, padded: A) -> A:
        """Returns [..., stride] rows as [..., *shape]."""
        rows: Any = padded[..., : self._width]
        if self.complex and isinstance(rows, np.ndarray):
            rows = rows.view(np.result_type(rows, np.complex64))
        elif self.complex:  # JAX's view would do arithmetic on them.
            rows = lax.complex(rows[..., ::2], rows[..., 1::2])
        return rows.reshape((*rows.shape[:-1], *self.shape))


@functools.partial(jax.jit, static_argnums=0)  # This way, each shape is traced once.
def _gather(stride: int, array: Array, index: Array) -> Array:
    """Returns the padded rows at an index, as [*index.shape, stride]."""
    shape = (*index.shape, stride)

    def by_rows() -> Array:
        return gather_clip(array.reshape(-1, stride), index)

    def by_lines() -> Array:
        if stride % _TILE == 0:
            return gather_clip(array.reshape(-1, stride // LINE, LINE), index).reshape(shape)
        if stride <= _SHORT_STRIDE:
            return gather_clip(array, _row_elements(index, stride))
        lines, first_column = _row_lines(index, stride)
        around_rows = gather_clip(array, lines).reshape(*index.shape, _span(stride))
        return _shift_left(around_rows, first_column, stride, stride)

    def by_one_slice() -> Array:
        # JAX 0.10 takes a gather through a reshape for work to share among threads.
        start = _row_start(index.reshape(()), stride)
        return dynamic_slice(array, start, (1, stride)).reshape(shape)

    if index.size == 1 and LINE % stride == 0:
        return lax.platform_dependent(cpu=by_one_slice, tpu=by_lines, default=by_rows)
    return lax.platform_dependent(tpu=by_lines, default=by_rows)


@functools.partial(jax.jit, static_argnums=3)
def _scatter(array: Array, index: Array, rows: Array, unique: bool) -> Array:
    """Returns the array with [n, stride] rows written to it. Those at `NO_INDEX` are dropped."""
    n, stride = rows.shape

    def as_rows_of(*row_shape: int) -> Array:
        reshaped = array.reshape(-1, *row_shape)
        written = scatter_drop(reshaped, index, rows.reshape(n, *row_shape), unique=unique)
        return written.reshape(array.shape)

    def by_rows() -> Array:
        return as_rows_of(stride)

    def by_lines() -> Array:
        if stride % _TILE == 0:
            return as_rows_of(stride // LINE, LINE)
        if stride % LINE == 0:
            new_lines = rows.reshape(n, stride // LINE, LINE)
            lines, _ = _row_lines(index, stride)
            return scatter_drop(array, lines, new_lines, unique=unique)
        if stride <= _SHORT_STRIDE or not unique or array.dtype.itemsize > 4:
            return scatter_drop(array, _row_elements(index, stride), rows, unique=unique)
        return _scatter_to_shared_lines(array, index, rows)

    if n == 1:
        by_one_slice = functools.partial(_write_one_row, array, index[0], rows[0])
        return lax.platform_dependent(cpu=by_one_slice, tpu=by_lines, default=by_rows)
    return lax.platform_dependent(tpu=by_lines, default=by_rows)


def _write_one_row(array: Array, index: Array, row: Array) -> Array:
    """Writes a row as a slice of the array. XLA would copy the array to do so in another shape."""
    stride = len(row)
    line, column = _row_start(jnp.maximum(index, 0), stride)
    is_rectangle = LINE % stride == 0 or stride % LINE == 0
    if is_rectangle:
        corner = line, column
        new = row.reshape(-1, min(stride, LINE))
        old = dynamic_slice(array, corner, new.shape)
    else:  # Replace all the lines that the row may touch.
        num_lines = min(_span(stride) // LINE, len(array))
        first_line = jnp.minimum(line, len(array) - num_lines)
        start = (line - first_line) * LINE + column
        corner = first_line, jnp.zeros_like(column)
        old = dynamic_slice(array, corner, (num_lines, LINE))
        new = dynamic_update_slice(old.ravel(), row, (start,)).reshape(old.shape)
    return dynamic_update_slice(array, jnp.where(index >= 0, new, old), corner)


@jax.custom_jvp
def _scatter_to_shared_lines(array: Array, index: Array, rows: Array) -> Array:
    """Writes distinct rows that may share lines: each line gets the sum of its rows' changes.

    The sums are over bits, as unsigned integers, so they are exact.
    """
    stride = rows.shape[1]
    span = _span(stride)
    unsigned = f"uint{8 * array.dtype.itemsize}"
    lines, first_column = _row_lines(index, stride)

    # Shift each row to where it lies within its lines.
    max_shift = LINE - math.gcd(stride, LINE)
    padded = jnp.pad(rows.view(unsigned), ((0, 0), (max_shift, span - stride)))
    new = _shift_left(padded, max_shift - first_column, span, stride).reshape(-1, LINE)
    element = iota(span)[None] - first_column[:, None]
    is_in_row = (element >= 0) & (element < stride) & (index >= 0)[:, None]
    is_in_row = is_in_row.reshape(-1, LINE)

    # Rows that share a line then agree on all of it, so it does not matter which write wins.
    lines = lines.ravel()
    old = gather_clip(array, lines).view(unsigned)
    same_line = jnp.searchsorted(lines.sort(), lines, method="sort")
    changes = jax.ops.segment_sum(jnp.where(is_in_row, new - old, 0), same_line, len(lines))
    merged = old + gather_clip(changes, same_line)
    return scatter_drop(array, lines, merged.view(array.dtype))


@_scatter_to_shared_lines.defjvp
def _scatter_tangents(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    array, index, rows = primals
    array_tangent, _, rows_tangent = tangents
    if jnp.issubdtype(array.dtype, jnp.floating):
        elements = _row_elements(index, rows.shape[1])
        array_tangent = scatter_drop(array_tangent, elements, rows_tangent, unique=True)
    return _scatter_to_shared_lines(array, index, rows), array_tangent


def _row_start(index: Array, stride: int) -> tuple[Array, Array]:
    """Returns `divmod(index * stride, LINE)`, without that product, which could overflow."""
    whole_lines, remainder = divmod(stride, LINE)
    low_product = (index & (LINE - 1)) * remainder
    line = index * whole_lines + (index >> _LINE_BITS) * remainder + (low_product >> _LINE_BITS)
    return line, low_product & (LINE - 1)


def _row_lines(index: Array, stride: int) -> tuple[Array, Array]:
    """Returns the lines that each row may touch, and the column at which it starts."""
    first_line, first_column = _row_start(index, stride)
    return first_line[..., None] + _trailing_iota(index, _span(stride) // LINE), first_column


def _row_elements(index: Array, stride: int) -> tuple[Array, Array]:
    """Returns the line and the column of each element of each row. `NO_INDEX` has lines below 0."""
    first_line, first_column = _row_start(index, stride)
    column = first_column[..., None] + _trailing_iota(index, stride)
    return first_line[..., None] + (column >> _LINE_BITS), column & (LINE - 1)


def _shift_left(values: Array, start: Array, width: int, stride: int) -> Array:
    """Returns `values[..., start : start + width]`, for a start within the first line.

    It shifts once for each bit of the start. A gather would fetch each element on its own.
    """
    smallest_shift = math.gcd(stride, LINE)
    shift = LINE // 2
    while shift >= smallest_shift:
        kept = width + shift - smallest_shift
        has_bit = start & shift != 0
        is_shifted = jnp.broadcast_to(has_bit[..., None], (*start.shape, kept))
        values = lax.select(is_shifted, values[..., shift : shift + kept], values[..., :kept])
        shift //= 2
    return values


def _span(stride: int) -> int:
    """Returns the number of elements in the most lines that a row can touch."""
    return _round_up(stride + LINE - math.gcd(stride, LINE), LINE)


def _trailing_iota(index: Array, n: int) -> Array:
    """Returns 0 to n - 1, along an axis that follows those of `index`."""
    return iota(n).reshape(*[1] * index.ndim, n)


def _round_up(n: int, unit: int) -> int:
    return n + -n % unit
