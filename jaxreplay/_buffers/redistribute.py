"""Redistributes a trajectory buffer's episodes over another number of environments."""

import functools
import heapq
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.jit import vary
from jaxreplay._backend.versions import pure_callback
from jaxreplay._base.count import words_to_int64
from jaxreplay._buffers.state import Index
from jaxreplay._index.step_rings import StepRings


class _Episode(NamedTuple):
    must_be_oldest: bool  # Whether nothing may come before it in its new ring.
    last_serial: int
    slots: np.ndarray


def redistribute_episodes(index: Index[StepRings], length: int, num_envs: int) -> Array:
    """Returns int32[length, num_envs]: the old slots of the steps that each new ring gets.

    A ring's steps are in order of time, and `no_slot` fills what is left before them.
    """
    rings = index.ring
    slot = rings.slots_by_age()
    entries = index.table.read(slot)
    info = rings.read(slot)
    looks_back = rings.window.before > 0 or rings.window.across
    assign = functools.partial(_assign_episodes, length, num_envs, rings.no_slot, looks_back)
    arguments = slot, entries.serial.words(), info.first
    result = jax.ShapeDtypeStruct((length, num_envs), jnp.int32)
    return vary(pure_callback(assign, result, *arguments), like=arguments)


def _assign_episodes(
    length: int, num_envs: int, no_slot: int, looks_back: bool, *arguments: Array
) -> np.ndarray:
    """Assigns episodes, newest first, each to the front of the ring with the most room."""
    episodes = _list_episodes(no_slot, looks_back, *map(np.asarray, arguments))
    episodes.sort(key=lambda episode: (episode.must_be_oldest, -episode.last_serial))

    assigned = np.full((length, num_envs), no_slot, np.int32)
    first_used_row = [length] * num_envs
    open_rings = [(0, env) for env in range(num_envs)]  # A heap, by the observations in each.
    for episode in episodes:
        if not open_rings:
            break
        num_obs, env = heapq.heappop(open_rings)
        max_steps = length - num_obs - 1  # An episode has one more observation than steps.
        if max_steps < 1:
            break
        slots = episode.slots[-max_steps:]  # As in any full ring, the oldest may lose its start.
        stop = first_used_row[env]
        first_used_row[env] = stop - len(slots)
        assigned[first_used_row[env] : stop, env] = slots
        if not episode.must_be_oldest:
            heapq.heappush(open_rings, (num_obs + len(slots) + 1, env))
    return assigned


def _list_episodes(
    no_slot: int, looks_back: bool, slot: np.ndarray, serial_words: np.ndarray, is_first: np.ndarray
) -> list[_Episode]:
    """Returns the episodes of all rings, given arrays that lead with [offset, env].

    If the view looks back, an episode whose start is gone must be the oldest of its ring. Otherwise
    its windows would run into another episode.
    """
    serial = words_to_int64(serial_words)
    episodes = []
    for env, size in enumerate((slot < no_slot).sum(axis=0)):
        starts = np.flatnonzero(is_first[:size, env])
        for offsets in np.split(np.arange(size), starts):
            if len(offsets):
                must_be_oldest = looks_back and not is_first[offsets[0], env]
                episodes.append(
                    _Episode(must_be_oldest, serial[offsets[-1], env], slot[offsets, env])
                )
    return episodes
