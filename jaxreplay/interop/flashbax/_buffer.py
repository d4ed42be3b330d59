"""What the six replay buffers share. They differ in how a batch is arranged, and how they draw."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay.interop.flashbax._arguments import Axes, Fields, check_sizes
from jaxreplay.interop.flashbax._results import (
    PrioritisedSample,
    PrioritisedTrajectoryBuffer,
    PyTree,
    SampleFunction,
    TrajectoryBuffer,
)
from jaxreplay.interop.flashbax._state import TrajectoryBufferState as State
from jaxreplay.interop.flashbax._state import check_state, swap_axes

Draw = Callable[[State, Array, int], Any]  # (state, key, batch size) -> sample


def uniform(
    buffer: jxr.Buffer | jxr.SequenceBuffer,
    axes: Axes,
    draw: Draw,
    *,
    min_length: int,
    sample_batch_size: int,
) -> TrajectoryBuffer:
    """Returns flashbax's functions for a buffer whose `add` takes batches with these axes."""
    check_sizes(sample_batch_size=sample_batch_size)

    def init(experience: PyTree) -> State:
        inner = buffer.init(experience)
        return State(buffer, Fields.of(experience), inner, jnp.zeros((), jnp.int32))

    def add(state: State, batch: PyTree) -> State:
        check_state(state, buffer)
        batch, lead = state.fields.checked(batch, axes)
        if isinstance(buffer, jxr.SequenceBuffer):
            steps = math.prod(lead) // buffer.num_envs
            rows = swap_axes(_reshaped(batch, lead, (buffer.num_envs, steps)))
        else:
            steps = math.prod(lead)
            rows = _reshaped(batch, lead, (steps,))
        return state.advanced(buffer.add(state.inner, rows), steps)

    def sample(state: State, rng_key: Array, batch_size: int) -> Any:
        check_state(state, buffer)
        return draw(state, rng_key, batch_size)

    def can_sample(state: State) -> Array:
        check_state(state, buffer)
        return state.length >= min_length

    own_size = SampleFunction(sample, batch_size=sample_batch_size)
    return TrajectoryBuffer(init, add, own_size, can_sample)


def prioritised(
    buffer: jxr.Buffer | jxr.SequenceBuffer,
    axes: Axes,
    arrange: Callable[[PyTree], PyTree] = lambda data: data,
    *,
    min_length: int,
    sample_batch_size: int,
    priority_exponent: float,
) -> PrioritisedTrajectoryBuffer:
    """Like `uniform`, with priorities. `arrange` turns a batch's data into `experience`."""
    if not 0 <= priority_exponent <= 1:
        raise ValueError(f"priority_exponent must be from 0 to 1, but is {priority_exponent}.")
    # In flashbax a priority of 0 has no weight even under an exponent of 0, where 0 ** 0 is 1.
    # So that exponent is applied in `set_priorities`.
    sampler = jxr.Prioritized(alpha=float(priority_exponent) or 1.0, epsilon=0.0)
    buffer = dataclasses.replace(buffer, sampler=sampler)

    def draw(state: State, key: Array, batch_size: int) -> PrioritisedSample:
        batch = buffer.sample(state.inner, key, batch_size)
        return PrioritisedSample(arrange(batch.data), batch.ids, batch.probability)

    plain = uniform(buffer, axes, draw, min_length=min_length, sample_batch_size=sample_batch_size)

    def can_sample(state: State) -> Array:
        return plain.can_sample(state) & state.has_weight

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

    return PrioritisedTrajectoryBuffer(
        plain.init, plain.add, plain.sample, can_sample, set_priorities
    )


def _reshaped(batch: PyTree, old_lead: tuple[int, ...], new_lead: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(*new_lead, *x.shape[len(old_lead) :]), batch)
