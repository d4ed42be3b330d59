"""Redistributes a trajectory buffer's episodes over another number of environments."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.jit import vary
from jaxreplay._backend.versions import pure_callback
from jaxreplay._base.stats import whole
from jaxreplay._buffers.state import Index
from jaxreplay._buffers.trajectory_core import TrajectoryCore


def deal(index: Index, slot: Array, new: TrajectoryCore) -> Array:
    """From the slots of all steps as [turn, old envs], those that are kept as [turn, new envs]."""
    entries, info = index.table.read(slot), index.ring.read(slot)
    shape = (new.capacity // new.num_envs, new.num_envs)
    looks_back = new.reach.before > 0 or new.reach.across
    plan = functools.partial(_plan, shape, index.table.capacity, looks_back)
    given = slot, entries.serial.words(), info.first
    spec = jax.ShapeDtypeStruct(shape, jnp.int32)
    return vary(pure_callback(plan, spec, *given), like=given)


def _plan(shape: tuple[int, int], none: int, looks_back: bool, *given: Array) -> np.ndarray:
    """Assigns episodes, newest first, to the ring with the most room, ahead of those already in it.

    An episode whose start is gone must be the oldest of its ring if the view looks back, or its
    windows would run into another one.
    """
    (length, envs), (slot, words, first) = shape, map(np.asarray, given)
    serial, episodes = whole(words), []
    for env, size in enumerate((slot < none).sum(axis=0)):
        for turns in np.split(np.arange(size), np.flatnonzero(first[:size, env])):
            if len(turns):
                closes = looks_back and not first[turns[0], env]
                episodes.append((closes, -serial[turns[-1], env], slot[turns, env]))

    dealt, starts = np.full(shape, none, np.int32), [length] * envs
    rings = [(0, env) for env in range(envs)]  # By the observations that each has taken.
    for closes, _, steps in sorted(episodes, key=lambda episode: episode[:2]):
        if not rings or rings[0][0] + 2 > length:
            break
        used, env = heapq.heappop(rings)
        # As in any full ring, the oldest episode may lose its start.
        steps, end = steps[used + 1 - length :], starts[env]
        dealt[end - len(steps) : end, env], starts[env] = steps, end - len(steps)
        if not closes:
            heapq.heappush(rings, (used + len(steps) + 1, env))
    return dealt
