"""Flat buffers, which are trajectory buffers whose windows of two steps come as pairs."""

from typing import NamedTuple

import jax
from jax import Array

from jaxreplay.interop.flashbax import _buffer
from jaxreplay.interop.flashbax._arguments import Axes, check_at_most, check_sizes
from jaxreplay.interop.flashbax._results import (
    ExperiencePair,
    PrioritisedTrajectoryBuffer,
    PyTree,
    Sample,
    TrajectoryBuffer,
)
from jaxreplay.interop.flashbax._state import TrajectoryBufferState
from jaxreplay.interop.flashbax._windows import draw_windows, record_buffer, window_buffer


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer:
    """Returns a buffer that samples pairs of consecutive steps, `first` and `second`, uniformly.

    `add` takes one step. `add_batch_size` gives it a leading axis of environments, and
    `add_sequences` a further one of time.
    """
    sizes = _checked_sizes(max_length, min_length, sample_batch_size, add_batch_size)

    def draw(state: TrajectoryBufferState, key: Array, batch_size: int) -> Sample:
        return Sample(_as_pairs(draw_windows(state, key, batch_size, length=2, period=1)))

    return _buffer.uniform(
        record_buffer(sizes.envs, sizes.max_length),
        _axes(add_batch_size, add_sequences),
        draw,
        min_length=sizes.min_length,
        sample_batch_size=sample_batch_size,
    )


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer:
    """Returns a flat buffer that samples by `priority ** priority_exponent`, on any `device`."""
    sizes = _checked_sizes(max_length, min_length, sample_batch_size, add_batch_size)
    return _buffer.prioritised(
        window_buffer(sizes.envs, sizes.max_length, length=2, period=1),
        _axes(add_batch_size, add_sequences),
        _as_pairs,
        min_length=sizes.min_length,
        sample_batch_size=sample_batch_size,
        priority_exponent=priority_exponent,
    )


class _Sizes(NamedTuple):
    envs: int
    max_length: int  # for each environment, as is the next
    min_length: int


def _checked_sizes(
    max_length: int, min_length: int, sample_batch_size: int, add_batch_size: int | None
) -> _Sizes:
    envs = 1 if add_batch_size is None else add_batch_size
    check_sizes(add_batch_size=envs)
    check_sizes(2 * envs, max_length=max_length)
    check_at_most("sample_batch_size", sample_batch_size, "max_length", max_length)
    # Each environment's newest step is not yet the first of a pair.
    most_pairs = max_length // envs * envs - 1
    check_at_most("min_length", min_length, "one less than the steps that fit", most_pairs)
    return _Sizes(envs, max_length // envs, max(min_length // envs + 1, 2))


def _axes(add_batch_size: int | None, add_sequences: bool) -> Axes:
    axes: Axes = {}
    if add_batch_size is not None:
        axes["add_batch_size"] = add_batch_size
    if add_sequences:
        axes["time"] = None
    return axes


def _as_pairs(windows: PyTree) -> ExperiencePair:
    first = jax.tree.map(lambda field: field[:, 0], windows)
    second = jax.tree.map(lambda field: field[:, 1], windows)
    return ExperiencePair(first, second)
