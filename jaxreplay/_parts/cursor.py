"""Finds the slots of the steps and observations around one drawn step."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import gather_clip
from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.step_rings import StepInfo, StepRings
from jaxreplay._storage.storage import Storage


class Reads(NamedTuple):
    """What a view reads. `step` and `obs` hold slots, until `from_storage` puts the rows there."""

    step: PyTree  # Steps, without their observations and flags.
    obs: tuple[PyTree, ...]  # Any number of sets of observations.
    info: StepInfo  # The info of the steps.
    notes: PyTree = None  # Whatever else a view's `_plan_row` passes on to its `_build_row`.

    def from_storage(self, steps: Storage, obs: Storage) -> "Reads":
        return self._replace(step=steps.read(self.step), obs=tuple(map(obs.read, self.obs)))

    def as_steps(self) -> Step:
        """Returns steps with all their fields, once the rows of `Cursor.steps` have been read."""
        return self.step._replace(
            obs=self.obs[0],
            next_obs=self.obs[1],
            terminated=self.info.terminated,
            truncated=self.info.truncated,
        )


@dataclass(frozen=True)
class Cursor:
    """A drawn step. A *shift* counts steps from it in its environment, and may have any shape.

    Methods give `no_slot` where `where` is false, and everywhere if the row is not `valid`.
    """

    rings: StepRings
    slot: Array  # int32[]
    valid: Array  # bool[]

    def info(self, shift: Array | int = 0, where: Array | bool = True) -> StepInfo:
        """Returns the info of the steps at these shifts."""
        return self.rings.read(self._in_own_ring(self.slot + shift, where))

    def steps(self, shift: Array | int = 0, where: Array | bool = True) -> Reads:
        """Returns the slots of the steps at these shifts, and of both their observations."""
        info = self.info(shift, where)
        obs = self._in_own_ring(info.obs_index, where)
        next_obs = self._in_own_ring(info.obs_index + 1, where)
        return Reads(self._in_own_ring(self.slot + shift, where), (obs, next_obs), info)

    def obs_slots(self, shift: Array | int, where: Array | bool = True) -> Array:
        """Returns the slots of the observations at these shifts, within the step's episode."""
        return self._in_own_ring(self.info().obs_index + shift, where)

    def num_steps_before(self) -> Array:
        """Returns how many earlier steps of the episode are stored."""
        return jnp.minimum(self.info().episode_step, self._offset)

    def num_steps_after(self) -> Array:
        """Returns how many later steps of the episode are stored. It finds them by bisection."""
        rings = self.rings
        obs_index = self.info().obs_index
        env = self.slot // rings.length
        num_later_in_ring = gather_clip(rings.sizes, env) - 1 - self._offset
        num_bits = (rings.length - 1).bit_length()

        def try_next_bit(i: Array, num_known: Array) -> Array:
            shift = num_known + (1 << (num_bits - 1 - i))
            # An episode's end would have put one more observation between the two steps.
            is_same_episode = (self.info(shift).obs_index - obs_index) % rings.length == shift
            return jnp.where(is_same_episode & (shift <= num_later_in_ring), shift, num_known)

        first_bit, stop_bit = jnp.int32(0), jnp.int32(num_bits)
        return lax.fori_loop(first_bit, stop_bit, try_next_bit, jnp.zeros_like(obs_index))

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
