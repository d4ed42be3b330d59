"""Finds the slots of the steps and observations around one drawn step."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import gather_clip
from jaxreplay._index.step_rings import StepInfo, StepRings
from jaxreplay._parts.history import Frames
from jaxreplay._parts.reads import STEP_FIELDS, Reads


@dataclass(frozen=True)
class Cursor:
    """A drawn step. A *shift* counts steps from it in its environment, and may have any shape.

    Methods give `no_slot` where `where` is false, and everywhere if the row is not `valid`.
    """

    rings: StepRings
    slot: Array  # int32[]. An array of slots also works, with a scalar shift or one for each.
    valid: Array  # bool, in the shape of `slot`.

    def info(self, shift: Array | int = 0, where: Array | bool = True) -> StepInfo:
        """Returns the info of the steps at these shifts."""
        return self.rings.read(self.step_slots(shift, where))

    def steps(self, shift: Array | int = 0, where: Array | bool = True) -> Reads:
        """Returns the slots of the steps at these shifts, and of both their observations."""
        info = self.info(shift, where)
        obs: dict[str, Frames] = {
            "obs": self._in_own_ring(info.obs_index, where),
            "next_obs": self._in_own_ring(info.obs_index + 1, where),
        }
        return Reads({STEP_FIELDS: self.step_slots(shift, where)}, obs, info)

    def step_slots(self, shift: Array | int = 0, where: Array | bool = True) -> Array:
        """Returns the slots of the steps at these shifts."""
        return self._in_own_ring(self.slot + shift, where)

    def obs_slots(self, shift: Array | int, where: Array | bool = True) -> Array:
        """Returns the slots of the observations at these shifts, within the step's episode."""
        return self._in_own_ring(self.info().obs_index + shift, where)

    def is_stored(self, shift: Array | int) -> Array:
        """Returns whether the environment's ring holds the steps at these shifts."""
        return self.valid & (shift >= -self._offset) & (shift <= self._num_later_in_ring)

    def is_in_episode(self, shift: Array | int) -> Array:
        """Returns whether the steps at these shifts are stored, and are of the step's episode."""
        # An episode's end would have put one more observation between the two steps.
        num_ends_between = self.info(shift).obs_index - self.info().obs_index - shift
        return self.is_stored(shift) & (num_ends_between % self.rings.length == 0)

    def num_steps_before(self) -> Array:
        """Returns how many earlier steps of the episode are stored."""
        return jnp.minimum(self.info().episode_step, self._offset)

    def num_steps_after(self) -> Array:
        """Returns how many later steps of the episode are stored. It finds them by bisection."""
        num_bits = (self.rings.length - 1).bit_length()

        def try_next_bit(i: Array, num_known: Array) -> Array:
            shift = num_known + (1 << (num_bits - 1 - i))
            return jnp.where(self.is_in_episode(shift), shift, num_known)

        first_bit, stop_bit = jnp.int32(0), jnp.int32(num_bits)
        return lax.fori_loop(first_bit, stop_bit, try_next_bit, jnp.zeros_like(self.slot))

    @property
    def _num_later_in_ring(self) -> Array:
        env = self.slot // self.rings.length
        return gather_clip(self.rings.sizes, env) - 1 - self._offset

    @property
    def _offset(self) -> Array:
        """How many steps of the ring are older."""
        rings = self.rings
        env = self.slot // rings.length
        return (self.slot - gather_clip(rings.head, env)) % rings.length

    def _in_own_ring(self, ring_index: Array, where: Array | bool) -> Array:
        first_slot = self.slot - self.slot % self.rings.length
        slot = first_slot + ring_index % self.rings.length
        return jnp.where(self.valid & where, slot, self.rings.no_slot)
