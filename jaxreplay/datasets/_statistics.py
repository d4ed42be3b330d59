"""`statistics()`: the moments, the range and the outer quantiles of observations and actions."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._frames import holds_images

_CONSTANT_STD = 1e-8  # It stands for a standard deviation of 0, by which nothing can be divided.
_QUANTILES = (0.01, 0.99)
_BLOCK_VALUES = 2**18  # So many values are converted to float64 at a time.

# A stream's quantiles are those of a sample of each field's rows, which has about so many values.
_SAMPLE_VALUES = 2**21
_MIN_SAMPLE_ROWS = 2**11


@dataclass(frozen=True, eq=False)
class Statistics:
    """The statistics of one field over the steps, for each element. It is a leaf of a pytree.

    Each is a NumPy array in the shape of one step's field. It is float32, or float64 if the field's
    values need that.

    Attributes:
        mean: The mean.
        std: The standard deviation, as from `numpy.std`. For an element that never changes it is
            1e-8, so that `(x - mean) / std` is 0.
        min: The least value.
        max: The greatest value.
        q01: The quantile at 0.01, as from `numpy.quantile`.
        q99: The quantile at 0.99.
    """

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    q01: np.ndarray
    q99: np.ndarray


def of_steps(steps: Step) -> dict[str, PyTree]:
    """Returns the exact statistics of steps that are in memory."""

    def of_column(column: np.ndarray) -> Statistics:
        moments = _Moments()
        moments.add(column)
        return _finish(moments, column)

    return jax.tree.map(of_column, _columns_of(steps))


def of_parts(parts: Iterable[Step]) -> dict[str, PyTree]:
    """Returns the statistics of steps that come a few at a time, of which it keeps a sample."""
    moments = None
    samples = None
    for steps in parts:
        columns = _columns_of(steps)
        if moments is None:
            moments = jax.tree.map(lambda _: _Moments(), columns)
            samples = jax.tree.map(_Reservoir, columns)
        jax.tree.map(_Moments.add, moments, columns)
        jax.tree.map(_Reservoir.add, samples, columns)
    return jax.tree.map(_finish, moments, jax.tree.map(_Reservoir.rows, samples))


def _columns_of(steps: Step) -> dict[str, PyTree]:
    """Returns the observations and the actions, with None in place of images."""
    columns = {"obs": steps.obs, "action": steps.action}
    return jax.tree.map(lambda column: None if holds_images(column) else column, columns)


class _Moments:
    """The mean, the sum of squared deviations and the range of the rows so far, in float64.

    Blocks are merged as by Chan, Golub and LeVeque (1979), so a large offset costs no accuracy.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mean = np.zeros(())
        self.squared_deviations = np.zeros(())
        self.min = np.array(np.inf)
        self.max = np.array(-np.inf)

    def add(self, column: np.ndarray) -> None:
        block_rows = _rows_that_hold(_BLOCK_VALUES, column)
        for start in range(0, len(column), block_rows):
            self._add_block(column[start : start + block_rows].astype(np.float64))

    def _add_block(self, block: np.ndarray) -> None:
        count = self.count + len(block)
        share = len(block) / count
        shift = block.mean(axis=0) - self.mean
        within_block = len(block) * block.var(axis=0)
        between_blocks = self.count * share * shift**2

        self.count = count
        self.mean = self.mean + share * shift
        self.squared_deviations = self.squared_deviations + within_block + between_blocks
        self.min = np.minimum(self.min, block.min(axis=0))
        self.max = np.maximum(self.max, block.max(axis=0))


class _Reservoir:
    """A uniform sample of the rows so far, or all of them while they fit (Vitter's algorithm R)."""

    def __init__(self, column: np.ndarray) -> None:
        capacity = max(_rows_that_hold(_SAMPLE_VALUES, column), _MIN_SAMPLE_ROWS)
        self._rows = np.empty((capacity, *column.shape[1:]), column.dtype)
        self._count = 0
        self._random = np.random.default_rng(0)

    def add(self, column: np.ndarray) -> None:
        capacity = len(self._rows)
        row_numbers = self._count + np.arange(len(column))
        drawn = self._random.integers(row_numbers + 1)
        slots = np.where(row_numbers < capacity, row_numbers, drawn)
        is_kept = slots < capacity
        self._rows[slots[is_kept]] = column[is_kept]
        self._count += len(column)

    def rows(self) -> np.ndarray:
        return self._rows[: self._count]


def _finish(moments: _Moments, sample: np.ndarray) -> Statistics:
    """Returns a field's statistics, with the quantiles of the rows in `sample`."""
    is_constant = moments.min == moments.max
    std = np.sqrt(moments.squared_deviations / moments.count)
    q01, q99 = _quantiles(sample)
    as_floats = functools.partial(np.array, dtype=np.result_type(sample.dtype, np.float32))
    return Statistics(
        mean=as_floats(np.where(is_constant, moments.min, moments.mean)),
        std=as_floats(np.where(is_constant, _CONSTANT_STD, std)),
        min=as_floats(moments.min),
        max=as_floats(moments.max),
        q01=as_floats(q01),
        q99=as_floats(q99),
    )


def _quantiles(column: np.ndarray) -> np.ndarray:
    """Returns float64[2, ...], each element's two quantiles. It sorts a few elements at a time."""
    by_element = column.reshape(len(column), math.prod(column.shape[1:])).T
    quantiles = np.empty((len(_QUANTILES), len(by_element)))
    block_elements = _rows_that_hold(_BLOCK_VALUES, by_element)
    for start in range(0, len(by_element), block_elements):
        elements = slice(start, start + block_elements)
        block = by_element[elements].astype(np.float64, order="C")
        quantiles[:, elements] = np.quantile(block, _QUANTILES, axis=1, overwrite_input=True)
    return quantiles.reshape(len(_QUANTILES), *column.shape[1:])


def _rows_that_hold(values: int, column: np.ndarray) -> int:
    """Returns how many of a column's rows hold so many values, and at least 1."""
    values_per_row = max(math.prod(column.shape[1:]), 1)
    return max(values // values_per_row, 1)
