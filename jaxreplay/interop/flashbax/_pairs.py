"""Flat buffers, which are trajectory buffers whose windows of two steps come as pairs."""

from typing import NamedTuple

import jax
from jax import Array

from jaxreplay.interop._types import PyTree
from jaxreplay.interop.flashbax import _buffer
from jaxreplay.interop.flashbax._arguments import Axes, check_at_most, check_sizes
from jaxreplay.interop.flashbax._results import (
    ExperiencePair,
    PrioritisedTrajectoryBuffer,
    Sample,
    TrajectoryBuffer,
)
from jaxreplay.interop.flashbax._state import TrajectoryBufferState
from jaxreplay.interop.flashbax._windows import draw_windows, step_buffer, window_buffer


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer[Sample]:
    """Returns a buffer that samples pairs of consecutive steps, `first` and `second`, uniformly.

    `add` takes one step. `add_batch_size` gives it a leading axis of environments, and
    `add_sequences` a further one of time.
    """
    sizes = _checked_sizes(max_length, min_length, sample_batch_size, add_batch_size)

    def draw(state: TrajectoryBufferState, key: Array, batch_size: int) -> Sample:
        windows = draw_windows(state, key, batch_size, length=2, period=1)
        return Sample(_as_pairs(windows))

    return _buffer.make_functions(
        step_buffer(sizes.num_envs, sizes.max_length),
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
    return _buffer.make_prioritised_functions(
        window_buffer(sizes.num_envs, sizes.max_length, length=2, period=1),
        _axes(add_batch_size, add_sequences),
        _as_pairs,
        min_length=sizes.min_length,
        sample_batch_size=sample_batch_size,
        priority_exponent=priority_exponent,
    )


class _Sizes(NamedTuple):
    """A flat buffer's sizes as those of a trajectory buffer, whose lengths are per environment."""

    num_envs: int
    max_length: int
    min_length: int


def _checked_sizes(
    max_length: int, min_length: int, sample_batch_size: int, add_batch_size: int | None
) -> _Sizes:
    """Checks a flat buffer's sizes, and divides them among its environments."""
    num_envs = 1 if add_batch_size is None else add_batch_size
    check_sizes(add_batch_size=num_envs)
    check_sizes(minimum=2 * num_envs, max_length=max_length)
    check_at_most("sample_batch_size", sample_batch_size, "max_length", max_length)
    max_length_per_env = max_length // num_envs

    # Each environment's newest step is not yet the first of a pair.
    limit = max_length_per_env * num_envs - 1
    check_at_most("min_length", min_length, "one less than the steps that fit", limit)
    min_length_per_env = max(min_length // num_envs + 1, 2)
    return _Sizes(num_envs, max_length_per_env, min_length_per_env)


def _axes(add_batch_size: int | None, add_sequences: bool) -> Axes:
    """Returns the leading axes of what `add` takes."""
    axes: Axes = {}
    if add_batch_size is not None:
        axes["add_batch_size"] = add_batch_size
    if add_sequences:
        axes["time"] = None
    return axes


def _as_pairs(windows: PyTree) -> ExperiencePair:
    """Returns the first and the second step of windows of [batch, 2, ...]."""
    first = jax.tree.map(lambda field: field[:, 0], windows)
    second = jax.tree.map(lambda field: field[:, 1], windows)
    return ExperiencePair(first, second)
