"""Finds the slots of the steps and observations around one drawn step."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import gather_clip
from jaxreplay._backend.versions import while_loop
from jaxreplay._index.step_rings import StepInfo, StepRings
from jaxreplay._parts.history import Frames
from jaxreplay._parts.reads import STEP_FIELDS, Reads


class _Search(NamedTuple):
    """A search for the shift of an episode's last stored step, which is from `low` to `high`."""

    low: Array
    high: Array
    probe: Array  # The shift to look at next.


@dataclass(frozen=True)
class Cursor:
    """A drawn step. A *shift* counts steps from it in its environment, and may have any shape.

    Methods give `no_slot` where `where` is false, and everywhere if the row is not `valid`.
    """

    rings: StepRings
    slot: Array  # int32[]. An array of slots also works, with shifts that broadcast against it.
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
        return self.is_stored(shift) & (self._num_ends_before(shift, self.info(shift)) == 0)

    def num_steps_before(self) -> Array:
        """Returns how many earlier steps of the episode are stored."""
        return jnp.minimum(self.info().episode_step, self._offset)

    def num_steps_after(self) -> Array:
        """Returns how many later steps of the episode are stored.

        It searches between the step and the ring's newest. If episodes are equally long, that takes
        three probes, and it never takes much more than twice those of a bisection.
        """

        def is_unfinished(search: _Search) -> Array:
            return (search.low < search.high).any()

        newest = jnp.where(self.valid, self._num_later_in_ring, 0)
        start = _Search(low=newest * 0, high=newest, probe=newest)
        return while_loop(is_unfinished, self._narrow, start).low

    def _narrow(self, search: _Search) -> _Search:
        """Makes one probe of a search for the episode's last step, and chooses the next."""
        probe = search.probe
        info = self.info(probe)
        num_ends = self._num_ends_before(probe, info)
        is_in_episode = num_ends == 0
        low = jnp.where(is_in_episode, probe, search.low)
        high = jnp.where(is_in_episode, search.high, probe - 1)
        high = jnp.where(is_in_episode & info.ended, probe, high)

        # From within the episode, go twice as far. From beyond it, aim at the next episode.
        mean_length = (probe - low) // jnp.maximum(num_ends, 1)
        guess = jnp.where(is_in_episode, 2 * probe, low + mean_length)
        guess = jnp.minimum(guess, (low + high + 1) // 2)
        # A step of the next episode tells where that began. This must still be probed, since
        # `episode_step` may count steps that have left, or under `across` other episodes' too.
        guess = jnp.where(num_ends == 1, probe - info.episode_step - 1, guess)
        return _Search(low, high, probe=jnp.minimum(jnp.maximum(guess, low + 1), high))

    def _num_ends_before(self, shift: Array | int, info: StepInfo) -> Array:
        """Returns how many episodes end between the step and a later one, which has this info.

        For an earlier step too, it is 0 only if none does.
        """
        # Each end has put one more observation than steps between the two.
        return (info.obs_index - self.info().obs_index - shift) % self.rings.length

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
