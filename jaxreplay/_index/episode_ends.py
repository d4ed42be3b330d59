"""Finds where the episodes of given steps end, with nothing stored for that purpose.

An episode has one more observation than steps. So two steps of a ring are in the same episode
exactly if their observations are as far apart as they are.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._index.step_rings import StepRings

_LATER = 1
_EARLIER = -1


def is_in_episode(rings: StepRings, slot: Array, shift: Array | int) -> Array:
    """Returns whether a step `shift` after each slot's is stored, and is of the same episode."""
    own = rings.read_far_apart(slot)
    other = rings.read_far_apart(rings.in_ring_of(slot, slot + shift))
    obs_distance = other.obs_index - own.obs_index
    return rings.is_stored(slot, shift) & ((obs_distance - shift) % rings.length == 0)


def steps_left(rings: StepRings, slot: Array) -> Array:
    """Returns how many later steps of each slot's episode are stored. For `no_slot` that is 0."""
    # A kernel's reference must not close over arrays.
    without_arrays = dataclasses.replace(rings, info=None, extent=None)  # type: ignore[arg-type]

    def in_jax(info: Array, extent: Array, slot: Array) -> list[Array]:
        given_rings = dataclasses.replace(without_arrays, info=info, extent=extent)
        return [_bisect(given_rings, slot, _LATER)]

    [counts] = run_kernel(
        "steps_left",
        in_jax,
        sizes=[rings.num_envs, rings.length],
        inputs=[rings.info, rings.extent, slot],
        results=[array_spec(slot.shape, jnp.int32)],
        is_lookup=True,
    )
    return counts


def steps_before(rings: StepRings, slot: Array) -> Array:
    """Returns how many earlier steps of each slot's episode are stored.

    `episode_step` would not tell. `resize` may put an episode that has lost its start after others.
    """
    return _bisect(rings, slot, _EARLIER)


def _bisect(rings: StepRings, slot: Array, direction: int) -> Array:
    """Returns how many steps of each slot's episode are stored in one direction."""
    num_bits = (rings.length - 1).bit_length()

    def try_next_bit(i: Array, num_known: Array) -> Array:
        distance = num_known + (1 << (num_bits - 1 - i))
        return jnp.where(is_in_episode(rings, slot, direction * distance), distance, num_known)

    first_bit, stop_bit = jnp.int32(0), jnp.int32(num_bits)
    return lax.fori_loop(first_bit, stop_bit, try_next_bit, jnp.zeros_like(slot))
