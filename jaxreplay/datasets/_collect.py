"""The steps that a buffer holds, each environment's in order of time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._backend.indexing import gather_fill
from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._host.stateful import Stateful
from jaxreplay._parts.cursor import Reads
from jaxreplay._parts.overflow import DropLowest, Reservoir
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay.datasets import _columns
from jaxreplay.datasets._chains import find_chains


def unwrap(buffer: Any, state: Any, source: int | None) -> tuple[Any, Any]:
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
    if not isinstance(buffer, Buffer | TrajectoryBuffer | SequenceBuffer) or state is None:
        raise ValueError(
            "from_buffer takes a Buffer, a TrajectoryBuffer, a SequenceBuffer or a Mixed with its "
            f"state, or a Stateful of one alone, but has a {type(buffer).__name__} "
            f"{'alone' if state is None else 'and a state'}."
        )
    buffer._engine.check_state(state)
    if not isinstance(state.item_spec, Step):
        raise ValueError("from_buffer needs a buffer whose items are jxr.Step.")
    return buffer, state


def collect(buffer: Any, state: Any, num_envs: int | None, unrelated: bool) -> Step:
    """An environment's newest step is flagged as truncated, so that no episode spans two."""
    if num_envs is not None:
        num_envs = checks.whole_number("num_envs", num_envs)
    if not buffer.size(state):
        raise ValueError("the buffer holds no step.")
    if isinstance(buffer, Buffer):
        steps = buffer.contents(state).trim().data
        env = np.arange(len(steps.reward))
        if not unrelated:
            _refuse_a_sample(buffer, state)
            steps, env = _sorted_by_chain(steps, num_envs)
    elif num_envs not in (None, buffer.num_envs):
        raise ValueError(f"num_envs is {num_envs}, but the buffer has {buffer.num_envs}.")
    else:
        steps, env = _from_rings(state, isinstance(buffer, TrajectoryBuffer))
    newest = np.append(env[1:] != env[:-1], True) | unrelated
    newest = newest.reshape(-1, *[1] * (steps.truncated.ndim - 1))
    return steps._replace(truncated=np.logical_or(steps.truncated, newest))


def describe_removed(buffer: Any, state: Any) -> tuple[str, ...]:
    """Returns what `Episodes.missing` says of the steps that have left the buffer."""
    added = int(buffer.stats(state).added)
    removed = added - int(buffer.size(state))
    if not removed:
        return ()
    return (
        f"{removed:,} of {added:,} steps had left the buffer, so some episodes may lack a part.",
    )


def _refuse_a_sample(buffer: Buffer, state: Any) -> None:
    """Raises if the buffer has chosen among its rows, since then no episode is whole."""
    stats = buffer.stats(state)
    dropped = int(stats.displaced) + int(stats.refused_full)
    if dropped and isinstance(buffer.overflow, Reservoir | DropLowest):
        raise ValueError(
            f"{buffer.overflow} has dropped {dropped:,} steps from within their episodes, so the "
            "returns are unknown. Pass unrelated=True to get each step as an episode of its own."
        )


def _sorted_by_chain(steps: Step, num_envs: int | None) -> tuple[Step, np.ndarray]:
    """Returns a `Buffer`'s steps with each episode's together, and each step's chain."""
    rows = len(steps.reward)
    obs = _columns.fields("obs", steps.obs, rows)
    next_obs = _columns.fields("next_obs", steps.next_obs, rows)
    types = functools.partial(jax.tree.map, lambda column: (column.shape, column.dtype))
    if types(obs) != types(next_obs):
        raise ValueError("the steps' obs and next_obs differ in their fields, shapes or types.")
    terminated = _columns.flags("terminated", steps.terminated, rows)
    truncated = _columns.flags("truncated", steps.truncated, rows)
    chain = find_chains(obs, next_obs, terminated | truncated, num_envs)
    order = np.argsort(chain, kind="stable")
    return jax.tree.map(lambda column: column[order], steps), chain[order]


def _from_rings(state: Any, obs_apart: bool) -> tuple[Step, np.ndarray]:
    """Also the steps that no view can draw yet, or any more; and each step's environment."""
    read, slot = jax.device_get(_read_rings(state, obs_apart))
    env, turn = np.nonzero(slot.size > slot.T)
    return jax.tree.map(lambda column: column[turn, env], read), env


@functools.partial(jax.jit, static_argnames="obs_apart")
def _read_rings(state: Any, obs_apart: bool) -> tuple[Step, jax.Array]:
    rings = state.index.ring
    slot = rings.slots_by_age()
    if not obs_apart:
        steps = state.store.read(slot)
        is_cut = gather_fill(rings.cuts(), slot)
        is_cut = jnp.expand_dims(is_cut, range(slot.ndim, steps.truncated.ndim))
        return steps._replace(truncated=jnp.logical_or(steps.truncated, is_cut)), slot
    info = rings.read(slot)
    reads = Reads(slot, (rings.slot_of(info.obs_index), rings.slot_of(info.obs_index + 1)), info)
    return reads.from_storage(state.store, state.obs).as_steps(), slot
