"""States that wrap one of jaxreplay's, and show it as flashbax lays out its own.

flashbax keeps each field as [add_batch_size, time, ...], and writes along the time axis in a ring.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

import jaxreplay as jxr
from jaxreplay.interop._types import PyTree
from jaxreplay.interop.flashbax._arguments import ExperienceSpec, Shape

InnerBuffer = jxr.Buffer | jxr.SequenceBuffer
# The state of an `InnerBuffer`. A type cannot say that the two are of the same kind.
InnerState = PyTree

_register = functools.partial(jax.tree_util.register_dataclass, meta_fields=["buffer", "spec"])


class _ReadOnly:
    """Has flashbax's `replace` raise, since the fields that users know are only computed here."""

    def replace(self, **fields: object) -> NoReturn:
        raise TypeError(
            f"This state's {' and '.join(fields)} can only be read. To put steps into a buffer, "
            "pass them to its add."
        )


@functools.partial(_register, data_fields=["inner", "position"])
@dataclass(frozen=True, eq=False)
class TrajectoryBufferState(_ReadOnly):
    """The state of any of the replay buffers."""

    buffer: InnerBuffer
    spec: ExperienceSpec
    inner: InnerState
    position: Array  # int32[]: `current_index`, plus `max_length` once the ring is full.

    @property
    def max_length(self) -> int:
        """The length of the time axis."""
        if isinstance(self.buffer, jxr.SequenceBuffer):
            return self.buffer.capacity // self.buffer.num_envs
        return self.buffer.capacity

    @property
    def length(self) -> Array:
        """How many steps of each environment are stored."""
        return jnp.minimum(self.position, self.max_length)

    @property
    def current_index(self) -> Array:
        """The index on the time axis that is written next."""
        return self.position % self.max_length

    @property
    def is_full(self) -> Array:
        """Whether the time axis has been filled, so that an add overwrites steps."""
        return self.position >= self.max_length

    @property
    def has_weight(self) -> Array:
        """Whether some item or complete window has a probability above 0."""
        return _for_each_state(self.buffer.can_sample, self.position.shape)(self.inner)

    @property
    def experience(self) -> PyTree:
        """A copy of all stored steps, [add_batch_size, time, ...], with zeros where none is."""

        def lay_out(inner: InnerState, oldest_index: Array) -> PyTree:
            # jaxreplay counts its steps from the oldest.
            step = (jnp.arange(self.max_length) - oldest_index) % self.max_length
            if isinstance(self.buffer, jxr.SequenceBuffer):
                env = jnp.arange(self.buffer.num_envs)[:, None]
                return self.buffer.records(inner, env, step)
            items = self.buffer.contents(inner).data
            return jax.tree.map(lambda field: field[None, step], items)

        oldest_index = jnp.where(self.is_full, self.current_index, 0)
        return _for_each_state(lay_out, oldest_index.shape)(self.inner, oldest_index)

    def after_add(self, inner: InnerState, num_steps: int) -> "TrajectoryBufferState":
        """Returns the state after an add of so many steps, which gave `inner`."""
        position = self.position + num_steps
        position_if_full = self.max_length + position % self.max_length
        position = jnp.minimum(position, position_if_full)
        return dataclasses.replace(self, inner=inner, position=position)


@functools.partial(_register, data_fields=["inner", "read_index"])
@dataclass(frozen=True, eq=False)
class TrajectoryQueueState(_ReadOnly):
    """The state of a queue. An item of its buffer is one step of all environments."""

    buffer: jxr.Buffer
    spec: ExperienceSpec
    inner: jxr.BufferState
    read_index: Array  # int32[]: the index of the oldest step on the time axis.

    @property
    def length(self) -> Array:
        """How many steps of each environment wait to be read."""
        return _for_each_state(self.buffer.size, self.read_index.shape)(self.inner)

    @property
    def write_index(self) -> Array:
        """The index on the time axis that is written next."""
        return (self.read_index + self.length) % self.buffer.capacity

    current_index = write_index

    @property
    def is_full(self) -> Array:
        """Whether there is no room for another step."""
        return self.length == self.buffer.capacity

    @property
    def experience(self) -> PyTree:
        """A copy of all stored steps, [add_batch_size, time, ...], with zeros where none is."""

        def lay_out(inner: jxr.BufferState, oldest_index: Array) -> PyTree:
            steps = self.buffer.contents(inner).data
            in_ring = jax.tree.map(lambda field: jnp.roll(field, oldest_index, axis=0), steps)
            return swap_axes(in_ring)

        return _for_each_state(lay_out, self.read_index.shape)(self.inner, self.read_index)


def check_state(state: object, buffer: InnerBuffer) -> None:
    """Raises unless the state is laid out for this buffer."""
    state_types = (TrajectoryBufferState, TrajectoryQueueState)
    if isinstance(state, state_types) and _have_same_layout(state.buffer, buffer):
        return
    raise ValueError(
        "state must come from the init of this buffer, or of one of its kind and sizes. To go on "
        "with another's, such as a Vault's, add its experience to an empty state."
    )


def swap_axes(steps: PyTree) -> PyTree:
    """Turns flashbax's [envs, time, ...] into jaxreplay's [time, envs, ...], or back."""
    return jax.tree.map(lambda field: field.swapaxes(0, 1), steps)


def _have_same_layout(buffer: InnerBuffer, other: InnerBuffer) -> bool:
    """Returns whether two buffers differ at most in their leaves, such as a priority exponent."""
    structure: object = jax.tree.structure(buffer)
    return structure == jax.tree.structure(other)


def _for_each_state(read: Callable[..., PyTree], stack_shape: Shape) -> Callable[..., PyTree]:
    """Maps `read` over a stack of states from `vmap` or `pmap`, whose fields users also read."""
    for _ in stack_shape:
        read = jax.vmap(read)
    return read
