"""Item buffers, which are a `jxr.Buffer`."""

from jax import Array

import jaxreplay as jxr
from jaxreplay.interop.flashbax import _buffer
from jaxreplay.interop.flashbax._arguments import Axes, check_at_most, check_sizes
from jaxreplay.interop.flashbax._results import (
    PrioritisedTrajectoryBuffer,
    Sample,
    TrajectoryBuffer,
)
from jaxreplay.interop.flashbax._state import TrajectoryBufferState


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Sample]:
    """Returns a buffer that samples single items uniformly, as [sample_batch_size, ...].

    `add` takes one item. `add_batches` gives it a leading axis, and `add_sequences` a further one.
    """
    buffer = _checked_buffer(max_length, min_length, sample_batch_size)

    def draw(state: TrajectoryBufferState, key: Array, batch_size: int) -> Sample:
        return Sample(buffer.sample(state.inner, key, batch_size).data)

    return _buffer.make_functions(
        buffer,
        _axes(add_batches, add_sequences),
        draw,
        min_length=max(min_length, 1),
        sample_batch_size=sample_batch_size,
    )


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer:
    """Returns an item buffer that samples by `priority ** priority_exponent`, on any `device`."""
    return _buffer.make_prioritised_functions(
        _checked_buffer(max_length, min_length, sample_batch_size),
        _axes(add_batches, add_sequences),
        min_length=max(min_length, 1),
        sample_batch_size=sample_batch_size,
        priority_exponent=priority_exponent,
    )


def _checked_buffer(max_length: int, min_length: int, sample_batch_size: int) -> jxr.Buffer:
    """Checks the sizes, and returns the buffer that holds the items."""
    check_sizes(max_length=max_length)
    check_at_most("min_length", min_length, "max_length", max_length)
    check_at_most("sample_batch_size", sample_batch_size, "max_length", max_length)
    return jxr.Buffer(max_length)


def _axes(add_batches: bool, add_sequences: bool) -> Axes:
    """Returns the leading axes of what `add` takes."""
    axes: Axes = {}
    if add_batches:
        axes["batch"] = None
    if add_sequences:
        axes["time"] = None
    return axes
