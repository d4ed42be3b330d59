"""The trajectory queue, which is a `jxr.fifo` of one step of all environments at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

import jaxreplay as jxr
from jaxreplay.interop._types import PyTree
from jaxreplay.interop.flashbax._arguments import ExperienceSpec, check_at_most, check_sizes
from jaxreplay.interop.flashbax._results import Sample, TrajectoryQueue
from jaxreplay.interop.flashbax._state import TrajectoryQueueState as State
from jaxreplay.interop.flashbax._state import check_state, swap_axes


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue:
    """Returns a queue, whose `sample` removes the oldest steps, as [add_batch_size, time, ...].

    An `add` that does not fit leaves the queue as it is. So does a `sample` of more steps than it
    has, which returns zeros. `max_size`, for all environments, overrides `max_length_time_axis`.
    """
    check_sizes(add_batch_size=add_batch_size, add_sequence_length=add_sequence_length)
    max_length = max_length_time_axis if max_size is None else max_size // add_batch_size
    check_sizes(max_length_time_axis=max_length, sample_sequence_length=sample_sequence_length)
    limit_name = "max_length_time_axis"
    check_at_most("sample_sequence_length", sample_sequence_length, limit_name, max_length)
    queue = jxr.fifo(max_length)

    def init(experience: PyTree) -> State:
        spec = ExperienceSpec.of(experience)
        step = [jnp.zeros((add_batch_size, *leaf.shape), leaf.dtype) for leaf in spec.leaves]
        inner = queue.init(jax.tree.unflatten(spec.structure, step))
        return State(queue, spec, inner, read_index=jnp.zeros((), jnp.int32))

    def add(state: State, batch: PyTree) -> State:
        check_state(state, queue)
        axes = {"add_batch_size": add_batch_size, "time": None}
        batch, (_, num_steps) = state.spec.check_batch(batch, axes)
        check_at_most("The batch's time axis", num_steps, limit_name, max_length)
        fits = state.length + num_steps <= max_length
        inner = queue.add(state.inner, swap_axes(batch), mask=fits)
        return dataclasses.replace(state, inner=inner)

    def sample(state: State) -> tuple[State, Sample]:
        check_state(state, queue)
        inner, batch = queue.pop(state.inner, None, sample_sequence_length, partial=False)
        next_index = (state.read_index + sample_sequence_length) % max_length
        had_enough_steps = batch.valid[0]
        read_index = jax.lax.select(had_enough_steps, next_index, state.read_index)
        return State(queue, state.spec, inner, read_index), Sample(swap_axes(batch.data))

    def can_sample(state: State) -> Array:
        check_state(state, queue)
        return state.length >= sample_sequence_length

    def can_add(state: State) -> Array:
        check_state(state, queue)
        return state.length + add_sequence_length <= max_length

    return TrajectoryQueue(init, add, sample, can_sample, can_add)
