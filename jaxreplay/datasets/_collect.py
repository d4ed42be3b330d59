"""The steps that a buffer holds, each environment's in order of time."""

import functools
from typing import Any

import jax
import numpy as np

from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._host.stateful import Stateful
from jaxreplay._parts.cursor import Reads


def collect(buffer: Any, state: Any, num_envs: int) -> Step:
    """An environment's newest step is flagged as truncated, so that no episode spans two."""
    if isinstance(buffer, Stateful) and state is None:
        buffer, state = buffer.buffer, buffer.state
    if not isinstance(buffer, Buffer | TrajectoryBuffer | SequenceBuffer) or state is None:
        raise ValueError(
            "from_buffer takes a Buffer, a TrajectoryBuffer or a SequenceBuffer with its state, or "
            f"a Stateful of one alone, but has a {type(buffer).__name__} "
            f"{'alone' if state is None else 'and a state'}."
        )
    engine_of(buffer).check(state)
    if not isinstance(state.like, Step):
        raise ValueError("from_buffer needs a buffer whose items are jxr.Step.")
    num_envs = checks.whole_number("num_envs", num_envs)
    if isinstance(buffer, Buffer):
        batch = jax.device_get(buffer.contents(state))
        env = np.arange(batch.valid.sum()) % num_envs
        order = np.argsort(env, kind="stable")
        steps, env = jax.tree.map(lambda column: column[order], batch.data), env[order]
    elif num_envs not in (1, buffer.num_envs):
        raise ValueError(f"num_envs is {num_envs}, but the buffer has {buffer.num_envs}.")
    else:
        steps, env = _from_rings(state, isinstance(buffer, TrajectoryBuffer))
    if not len(env):
        raise ValueError("the buffer holds no step.")
    newest = np.append(env[1:] != env[:-1], True).reshape(-1, *[1] * (steps.truncated.ndim - 1))
    return steps._replace(truncated=np.logical_or(steps.truncated, newest))


def _from_rings(state: Any, obs_apart: bool) -> tuple[Step, np.ndarray]:
    """Also the steps that no view can draw yet, or any more; and each step's environment."""
    read, slot = jax.device_get(_read_rings(state, obs_apart))
    env, turn = np.nonzero(slot.size > slot.T)
    return jax.tree.map(lambda column: column[turn, env], read), env


@functools.partial(jax.jit, static_argnames="obs_apart")
def _read_rings(state: Any, obs_apart: bool) -> tuple[Step, jax.Array]:
    rings = state.index.ring
    slot = rings.at(rings.turns(rings.length))
    if not obs_apart:
        return state.store.read(slot), slot
    info = rings.read(slot)
    reads = Reads(slot, (rings.slot(info.row), rings.slot(info.row + 1)), info)
    return reads.from_storage(state.store, state.obs).steps(), slot
