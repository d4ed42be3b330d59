"""What the six replay buffers share. They differ in how a batch is arranged, and how they draw."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay.interop._types import PyTree
from jaxreplay.interop.flashbax._arguments import Axes, ExperienceSpec, Shape, check_sizes
from jaxreplay.interop.flashbax._results import (
    PrioritisedSample,
    PrioritisedTrajectoryBuffer,
    SampleFunction,
    SampleT,
    TrajectoryBuffer,
)
from jaxreplay.interop.flashbax._state import InnerBuffer, check_state, swap_axes
from jaxreplay.interop.flashbax._state import TrajectoryBufferState as State


def make_functions(
    buffer: InnerBuffer,
    axes: Axes,
    draw: Callable[[State, Array, int], SampleT],
    *,
    min_length: int,
    sample_batch_size: int,
) -> TrajectoryBuffer[SampleT]:
    """Returns flashbax's functions for one of jaxreplay's buffers.

    Args:
        axes: The leading axes of the batches that `add` takes.
        draw: Returns a sample, given a state, a key and a batch size.
        min_length: The steps of each environment from which `can_sample` is true.
    """
    check_sizes(sample_batch_size=sample_batch_size)

    def init(experience: PyTree) -> State:
        inner = buffer.init(experience)
        return State(buffer, ExperienceSpec.of(experience), inner, jnp.zeros((), jnp.int32))

    def add(state: State, batch: PyTree) -> State:
        check_state(state, buffer)
        batch, batch_shape = state.spec.check_batch(batch, axes)
        if isinstance(buffer, jxr.SequenceBuffer):
            num_steps = math.prod(batch_shape) // buffer.num_envs
            rows = swap_axes(_reshape_batch(batch, batch_shape, (buffer.num_envs, num_steps)))
        else:
            num_steps = math.prod(batch_shape)
            rows = _reshape_batch(batch, batch_shape, (num_steps,))
        return state.after_add(buffer.add(state.inner, rows), num_steps)

    def sample(state: State, rng_key: Array, batch_size: int) -> SampleT:
        check_state(state, buffer)
        return draw(state, rng_key, batch_size)

    def can_sample(state: State) -> Array:
        check_state(state, buffer)
        return state.length >= min_length

    sample_of_default_size = SampleFunction(sample, batch_size=sample_batch_size)
    return TrajectoryBuffer(init, add, sample_of_default_size, can_sample)


def make_prioritised_functions(
    buffer: InnerBuffer,
    axes: Axes,
    to_experience: Callable[[PyTree], PyTree] = lambda data: data,
    *,
    min_length: int,
    sample_batch_size: int,
    priority_exponent: float,
) -> PrioritisedTrajectoryBuffer:
    """Returns flashbax's functions for the buffer, after giving it a prioritized sampler.

    `to_experience` turns a batch's data into a sample's `experience`. The other arguments are those
    of `make_functions`.
    """
    if not 0 <= priority_exponent <= 1:
        raise ValueError(f"priority_exponent must be from 0 to 1, but is {priority_exponent}.")
    # In flashbax a priority of 0 has no weight even under an exponent of 0, where 0 ** 0 is 1.
    # So that exponent is applied in `set_priorities`.
    alpha = 1.0 if priority_exponent == 0 else float(priority_exponent)
    buffer = dataclasses.replace(buffer, sampler=jxr.Prioritized(alpha=alpha, epsilon=0.0))

    def draw(state: State, key: Array, batch_size: int) -> PrioritisedSample:
        batch = buffer.sample(state.inner, key, batch_size)
        return PrioritisedSample(to_experience(batch.data), batch.ids, batch.probability)

    base = make_functions(
        buffer, axes, draw, min_length=min_length, sample_batch_size=sample_batch_size
    )

    def can_sample(state: State) -> Array:
        return base.can_sample(state) & state.has_weight

    def set_priorities(state: State, indices: jxr.Ids, priorities: ArrayLike) -> State:
        check_state(state, buffer)
        if not isinstance(indices, jxr.Ids):
            raise ValueError(
                "indices must be a sample's indices, or a slice of them, but is of type "
                f"{type(indices).__name__}. They are not positions in the buffer."
            )
        if priority_exponent == 0:
            priorities = jnp.sign(priorities)
        inner = buffer.update_priorities(state.inner, indices, priorities)
        return dataclasses.replace(state, inner=inner)

    return PrioritisedTrajectoryBuffer(base.init, base.add, base.sample, can_sample, set_priorities)


def _reshape_batch(batch: PyTree, old_shape: Shape, new_shape: Shape) -> PyTree:
    """Returns the batch with `new_shape` in place of its leading axes, which are `old_shape`."""
    return jax.tree.map(lambda leaf: leaf.reshape(*new_shape, *leaf.shape[len(old_shape) :]), batch)
