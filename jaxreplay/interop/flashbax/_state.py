"""States that wrap one of jaxreplay's, and show it as flashbax lays out its own.

flashbax keeps each field as [add_batch_size, time, ...], and writes along the time axis in a ring.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

import jaxreplay as jxr
from jaxreplay.interop.flashbax._arguments import Fields
from jaxreplay.interop.flashbax._results import PyTree

_pytree = functools.partial(jax.tree_util.register_dataclass, meta_fields=["buffer", "fields"])


@dataclass(frozen=True, eq=False)
class _State(abc.ABC):
    buffer: Any  # jaxreplay's
    fields: Fields
    inner: Any  # the state of `buffer`

    @property
    @abc.abstractmethod
    def experience(self) -> PyTree:
        """A copy of all stored steps, [add_batch_size, time, ...]. An unused place is zeros."""

    def replace(self, **fields: Any) -> NoReturn:
        raise TypeError(
            f"This state's {' and '.join(fields)} can only be read. To put steps into a buffer, "
            "pass them to its add."
        )


@functools.partial(_pytree, data_fields=["inner", "position"])
@dataclass(frozen=True, eq=False)
class TrajectoryBufferState(_State):
    # int32[]: `current_index`, plus the length of the time axis once the ring is full.
    position: Array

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
        """The place on the time axis that is written next."""
        return self.position % self.max_length

    @property
    def is_full(self) -> Array:
        return self.position >= self.max_length

    @property
    def has_weight(self) -> Array:
        """Whether some item or whole window has a probability above 0."""
        return _for_each_state(self.buffer.can_sample, self.position.shape)(self.inner)

    @property
    def experience(self) -> PyTree:
        def lay_out(inner: Any, oldest: Array) -> PyTree:
            step = (jnp.arange(self.max_length) - oldest) % self.max_length
            if isinstance(self.buffer, jxr.SequenceBuffer):
                return self.buffer.records(inner, jnp.arange(self.buffer.num_envs)[:, None], step)
            return jax.tree.map(lambda field: field[None, step], self.buffer.contents(inner).data)

        oldest = jnp.where(self.is_full, self.current_index, 0)
        return _for_each_state(lay_out, oldest.shape)(self.inner, oldest)

    def advanced(self, inner: Any, steps: int) -> "TrajectoryBufferState":
        """Returns the state after an add of so many steps, which gave `inner`."""
        position = self.position + steps
        wrapped = self.max_length + position % self.max_length
        return TrajectoryBufferState(
            self.buffer, self.fields, inner, jnp.minimum(position, wrapped)
        )


@functools.partial(_pytree, data_fields=["inner", "read_index"])
@dataclass(frozen=True, eq=False)
class TrajectoryQueueState(_State):
    """An item of its buffer is one step of all environments."""

    read_index: Array  # int32[]: the place of the oldest step on the time axis

    @property
    def length(self) -> Array:
        """How many steps of each environment wait to be read."""
        return _for_each_state(self.buffer.size, self.read_index.shape)(self.inner)

    @property
    def write_index(self) -> Array:
        """The place on the time axis that is written next."""
        return (self.read_index + self.length) % self.buffer.capacity

    current_index = write_index

    @property
    def is_full(self) -> Array:
        return self.length == self.buffer.capacity

    @property
    def experience(self) -> PyTree:
        def lay_out(inner: Any, oldest: Array) -> PyTree:
            steps = self.buffer.contents(inner).data
            return swap_axes(jax.tree.map(lambda field: jnp.roll(field, oldest, axis=0), steps))

        return _for_each_state(lay_out, self.read_index.shape)(self.inner, self.read_index)


def check_state(state: Any, buffer: Any) -> None:
    """Raises unless the state is laid out for this buffer. Exponents may differ."""
    if isinstance(state, _State) and _same_structure(state.buffer, buffer):
        return
    raise ValueError(
        "state must come from the init of this buffer, or of one of its kind and sizes. To go on "
        "with another's, such as a Vault's, add its experience to an empty state."
    )


def _same_structure(one: Any, other: Any) -> bool:
    """Compares two of jaxreplay's buffers, whose only leaves are their hyperparameters."""
    structure: Any = jax.tree.structure(one)
    return structure == jax.tree.structure(other)


def swap_axes(steps: PyTree) -> PyTree:
    """Turns flashbax's [envs, time, ...] into jaxreplay's [time, envs, ...], or back."""
    return jax.tree.map(lambda field: field.swapaxes(0, 1), steps)


def _for_each_state(read: Callable[..., Any], stack: tuple[int, ...]) -> Callable[..., Any]:
    """Maps `read` over a stack of states from `vmap` or `pmap`, whose fields users also read."""
    for _ in stack:
        read = jax.vmap(read)
    return read
