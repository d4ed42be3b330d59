"""Trajectory buffers, which are a `jxr.SequenceBuffer`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jaxreplay as jxr
from jaxreplay.interop._types import PyTree
from jaxreplay.interop.flashbax import _buffer
from jaxreplay.interop.flashbax._arguments import check_at_most, check_sizes
from jaxreplay.interop.flashbax._results import (
    PrioritisedTrajectoryBuffer,
    Sample,
    TrajectoryBuffer,
)
from jaxreplay.interop.flashbax._state import TrajectoryBufferState

_NO_ENV = -1  # `records` gives zeros for this environment.


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
) -> TrajectoryBuffer[Sample]:
    """Returns a buffer that samples windows uniformly, as [sample_batch_size, time, ...].

    `add` takes [add_batch_size, time, ...]. A window starts at the oldest stored step, or a
    multiple of `period` later. Give `max_length_time_axis`, or `max_size` for all environments.
    """
    check_sizes(sample_sequence_length=sample_sequence_length, period=period)
    max_length = _max_length(add_batch_size, max_size, max_length_time_axis)
    min_length = _min_length(min_length_time_axis, sample_sequence_length, max_length)

    def draw(state: TrajectoryBufferState, key: Array, batch_size: int) -> Sample:
        return Sample(draw_windows(state, key, batch_size, sample_sequence_length, period))

    return _buffer.make_functions(
        step_buffer(add_batch_size, max_length),
        {"add_batch_size": add_batch_size, "time": None},
        draw,
        min_length=min_length,
        sample_batch_size=sample_batch_size,
    )


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer:
    """Returns a trajectory buffer that samples by `priority ** priority_exponent`.

    A window starts at a multiple of `period` after the first step ever, and the time axis is cut to
    such a multiple. It ignores `device`.
    """
    check_sizes(sample_sequence_length=sample_sequence_length, period=period)
    max_length = _max_length(add_batch_size, max_size, max_length_time_axis)
    min_length = _min_length(min_length_time_axis, sample_sequence_length, max_length)
    max_length -= max_length % period
    limit_name = "the time axis cut to a multiple of period"
    check_at_most("sample_sequence_length", sample_sequence_length, limit_name, max_length)
    return _buffer.make_prioritised_functions(
        window_buffer(add_batch_size, max_length, sample_sequence_length, period),
        {"add_batch_size": add_batch_size, "time": None},
        min_length=min(min_length, max_length),
        sample_batch_size=sample_batch_size,
        priority_exponent=priority_exponent,
    )


def step_buffer(num_envs: int, max_length: int) -> jxr.SequenceBuffer:
    """Returns a buffer for `draw_windows`, which need not keep track of windows itself."""
    return jxr.SequenceBuffer(num_envs * max_length, length=1, num_envs=num_envs)


def window_buffer(num_envs: int, max_length: int, length: int, period: int) -> jxr.SequenceBuffer:
    """Returns a buffer whose windows get the largest priority so far once they are complete."""
    return jxr.SequenceBuffer(
        num_envs * max_length, length=length, period=period, num_envs=num_envs, priority_from="last"
    )


@functools.partial(jax.jit, static_argnames=("batch_size", "length", "period"))
def draw_windows(
    state: TrajectoryBufferState, key: Array, batch_size: int, length: int, period: int
) -> PyTree:
    """Returns uniform windows, [batch_size, length, ...], or zeros while none is complete.

    They are read by position, since here flashbax counts the period from the oldest stored step.
    """
    buffer = state.buffer
    assert isinstance(buffer, jxr.SequenceBuffer)  # It is the result of `step_buffer`.
    windows_per_env = (state.length - length) // period + 1
    num_windows = buffer.num_envs * windows_per_env
    window = jax.random.randint(key, (batch_size, 1), 0, num_windows, jnp.int32)
    env = jnp.where(windows_per_env > 0, window % buffer.num_envs, _NO_ENV)
    first_step = window // buffer.num_envs * period
    steps = first_step + jnp.arange(length, dtype=jnp.int32)[None]
    return buffer.records(state.inner, env, steps)


def _max_length(num_envs: int, max_size: int | None, max_length_time_axis: int | None) -> int:
    """Returns the length of the time axis, from whichever of the two sizes is given."""
    check_sizes(add_batch_size=num_envs)
    if max_size is not None and max_length_time_axis is None:
        check_sizes(minimum=num_envs, max_size=max_size)
        return max_size // num_envs
    if max_size is None and max_length_time_axis is not None:
        check_sizes(max_length_time_axis=max_length_time_axis)
        return max_length_time_axis
    raise ValueError("Give either max_size or max_length_time_axis, and not both.")


def _min_length(wanted: int, window_length: int, max_length: int) -> int:
    """Returns the steps that sampling needs, which are at least one window, if they fit."""
    check_at_most("sample_sequence_length", window_length, "max_length_time_axis", max_length)
    check_at_most("min_length_time_axis", wanted, "max_length_time_axis", max_length)
    return max(wanted, window_length)
