"""Finds the slots of the steps and observations around one drawn step."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxreplay._index import episode_ends
from jaxreplay._index.step_rings import StepInfo, StepRings
from jaxreplay._parts.history import Frames
from jaxreplay._parts.reads import STEP_FIELDS, Reads


@dataclass(frozen=True)
class Cursor:
    """A drawn step. A *shift* counts steps from it in its environment, and may have any shape.

    Methods give `no_slot` where `where` is false, and everywhere if the row is not `valid`.
    """

    rings: StepRings
    slot: Array  # int32[]. With scalar shifts, it may have any shape.
    valid: Array  # bool, in the shape of `slot`.

    @property
    def own_slot(self) -> Array:
        return jnp.where(self.valid, self.slot, self.rings.no_slot)

    def own_info(self) -> StepInfo:
        return self.rings.read_far_apart(self.own_slot)

    def info(self, shift: Array | int, where: Array | bool = True) -> StepInfo:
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

    def step_slots(self, shift: Array | int, where: Array | bool = True) -> Array:
        """Returns the slots of the steps at these shifts."""
        return self._in_own_ring(self.slot + shift, where)

    def obs_slots(self, shift: Array | int, where: Array | bool = True) -> Array:
        """Returns the slots of the observations at these shifts, within the step's episode."""
        return self._in_own_ring(self.own_info().obs_index + shift, where)

    def is_stored(self, shift: Array | int) -> Array:
        """Returns whether the environment's ring holds the steps at these shifts."""
        return self.rings.is_stored(self.own_slot, shift)

    def is_in_episode(self, shift: Array | int) -> Array:
        """Returns whether the steps at these shifts are stored, and are of the step's episode."""
        return episode_ends.is_in_episode(self.rings, self.own_slot, shift)

    def num_steps_before(self) -> Array:
        """Returns how many earlier steps of the episode are stored."""
        return episode_ends.steps_before(self.rings, self.own_slot)

    def num_steps_after(self) -> Array:
        """Returns how many later steps of the episode are stored."""
        return episode_ends.steps_left(self.rings, self.own_slot)

    def _in_own_ring(self, ring_index: Array, where: Array | bool) -> Array:
        slot = self.rings.in_ring_of(self.slot, ring_index)
        return jnp.where(self.valid & where, slot, self.rings.no_slot)
