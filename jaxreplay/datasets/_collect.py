"""Reads the steps that a buffer holds, each environment's in order of time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.indexing import gather_fill
from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.state import BufferState, SequenceState, TrajectoryState
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host.stateful import Stateful
from jaxreplay._parts.cursor import Cursor
from jaxreplay._parts.overflow import DropLowest, Reservoir
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay.datasets import _columns
from jaxreplay.datasets._chains import find_chains
from jaxreplay.datasets._fill import StepBuffer

# The state that goes with a buffer. A type cannot say that the two are of the same kind.
StateOfBuffer = PyTree


def unwrap(
    buffer: object, state: StateOfBuffer, source: int | None
) -> tuple[StepBuffer, StateOfBuffer]:
    """Returns the one buffer of `Step`s that `from_buffer` is to read, and its state."""
    if isinstance(buffer, Stateful) and state is None:
        state = buffer.state
        buffer = buffer.buffer

    if isinstance(buffer, Mixed) and state is not None:
        last = len(buffer.buffers) - 1
        if source is None:
            raise ValueError(f"from_buffer reads one buffer of a Mixed. Pass source=0 to {last}.")
        buffer._engine.check_state(state)
        source = checks.whole_number("source", source, least=0, most=last)
        state = state[source]
        buffer = buffer.buffers[source]
    elif source not in (None, 0):
        raise ValueError(f"source is {source!r}, but only a Mixed has sources.")

    if not isinstance(buffer, StepBuffer) or state is None:
        raise ValueError(
            "from_buffer takes a Buffer, a TrajectoryBuffer, a SequenceBuffer or a Mixed with its "
            f"state, or a Stateful of one alone, but has a {type(buffer).__name__} "
            f"{'alone' if state is None else 'and a state'}."
        )
    buffer._engine.check_state(state)
    if not isinstance(state.item_spec, Step):
        raise ValueError("from_buffer needs a buffer whose items are jxr.Step.")
    return buffer, state


def read_steps(
    buffer: StepBuffer, state: StateOfBuffer, num_envs: int | None, unrelated: bool
) -> Step:
    """Returns the buffer's steps, one chain after another.

    A chain is steps that follow each other in time, such as one environment's. Its newest step is
    flagged as truncated, so that no episode spans two.
    """
    if num_envs is not None:
        num_envs = checks.whole_number("num_envs", num_envs)
    if not buffer.size(state):
        raise ValueError("the buffer holds no step.")

    if isinstance(buffer, Buffer):
        steps, chain = _read_items(buffer, state, num_envs, unrelated)
    elif num_envs in (None, buffer.num_envs):
        steps, chain = _read_environments(state)
    else:
        raise ValueError(f"num_envs is {num_envs}, but the buffer has {buffer.num_envs}.")

    is_newest = np.append(chain[1:] != chain[:-1], True) | unrelated
    is_newest = np.expand_dims(is_newest, tuple(range(1, steps.truncated.ndim)))
    return steps._replace(truncated=np.logical_or(steps.truncated, is_newest))


def describe_removed(buffer: StepBuffer, state: StateOfBuffer) -> tuple[str, ...]:
    """Returns what `Episodes.missing` says of the steps that have left the buffer."""
    added = int(buffer.stats(state).added)
    removed = added - int(buffer.size(state))
    if not removed:
        return ()
    return (
        f"{removed:,} of {added:,} steps had left the buffer, so some episodes may lack a part.",
    )


def _read_items(
    buffer: Buffer, state: BufferState, num_envs: int | None, unrelated: bool
) -> tuple[Step, np.ndarray]:
    """Returns a `Buffer`'s steps, sorted by chain, and int[steps], the chain of each."""
    steps = buffer.contents(state).trim().data
    if unrelated:
        return steps, np.arange(len(steps.reward))
    _require_none_dropped_within_episodes(buffer, state)
    chain = _chain_of_each_step(steps, num_envs)
    order = np.argsort(chain, kind="stable")
    return _columns.take_rows(steps, order), chain[order]


def _require_none_dropped_within_episodes(buffer: Buffer, state: BufferState) -> None:
    """Raises if the buffer has chosen among its rows, since then no episode is complete."""
    stats = buffer.stats(state)
    dropped = int(stats.displaced) + int(stats.refused_full)
    if dropped and isinstance(buffer.overflow, Reservoir | DropLowest):
        raise ValueError(
            f"{buffer.overflow} has dropped {dropped:,} steps from within their episodes, so the "
            "returns are unknown. Pass unrelated=True to get each step as an episode of its own."
        )


def _chain_of_each_step(steps: Step, num_envs: int | None) -> np.ndarray:
    """Checks the steps' observations and flags, and returns what `find_chains` makes of them."""

    def shapes_and_dtypes(columns: PyTree) -> PyTree:
        return jax.tree.map(lambda column: (column.shape, column.dtype), columns)

    rows = len(steps.reward)
    obs = _columns.as_arrays("obs", steps.obs, rows)
    next_obs = _columns.as_arrays("next_obs", steps.next_obs, rows)
    if shapes_and_dtypes(obs) != shapes_and_dtypes(next_obs):
        raise ValueError("the steps' obs and next_obs differ in their fields, shapes or types.")
    terminated = _columns.as_flags("terminated", steps.terminated, rows)
    truncated = _columns.as_flags("truncated", steps.truncated, rows)
    return find_chains(obs, next_obs, terminated | truncated, num_envs)


def _read_environments(state: TrajectoryState | SequenceState) -> tuple[Step, np.ndarray]:
    """Returns all stored steps, sorted by environment, and int[steps], the environment of each.

    They include the steps that no view can draw yet, or any more.
    """
    stores_obs_apart = isinstance(state, TrajectoryState)
    steps, slot = jax.device_get(_read_rings(state, stores_obs_apart))
    is_stored = slot < slot.size  # A position that holds no step has the capacity as its slot.
    env, time = np.nonzero(is_stored.T)
    return jax.tree.map(lambda column: column[time, env], steps), env


@functools.partial(jax.jit, static_argnames="stores_obs_apart")
def _read_rings(state: StateOfBuffer, stores_obs_apart: bool) -> tuple[Step, Array]:
    """Returns the step and the slot at each position of the rings, as [time, num_envs, ...]."""
    rings = state.index.ring
    slot = rings.slots_by_age()
    if stores_obs_apart:
        reads = Cursor(rings, slot, valid=slot < rings.no_slot).steps()
        return reads.from_storage(state.store, state.obs).as_steps(), slot
    steps = state.store.read(slot)
    is_cut = gather_fill(rings.cuts(), slot)
    is_cut = jnp.expand_dims(is_cut, range(slot.ndim, steps.truncated.ndim))
    return steps._replace(truncated=jnp.logical_or(steps.truncated, is_cut)), slot
