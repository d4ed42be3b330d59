"""Finds the slots of the steps and observations around one drawn step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import peek
from jaxreplay._base.records import Step
from jaxreplay._index.step_rings import StepInfo, StepRings
from jaxreplay._storage.storage import Storage


class Reads(NamedTuple):
    """What a view reads for one row: first as slots, and then with the rows in their place."""

    step: Any  # of steps, without their observations and flags
    obs: tuple[Any, ...]  # of observations
    info: StepInfo  # of the same steps
    notes: Any = None  # whatever else the view learned from the index

    def from_storage(self, steps: Storage, obs: Storage) -> "Reads":
        return self._replace(step=steps.read(self.step), obs=tuple(map(obs.read, self.obs)))

    def steps(self) -> Step:
        """Whole steps, once the rows that `Cursor.steps` asks for are read."""
        ends = {"terminated": self.info.terminated, "truncated": self.info.truncated}
        return self.step._replace(obs=self.obs[0], next_obs=self.obs[1], **ends)


@dataclass(frozen=True)
class Cursor:
    """Offsets count from the drawn step, in its environment's ring, and may have any shape.

    Where `where` is false, and everywhere if the row is not `valid`, there is no slot.
    """

    rings: StepRings
    slot: Array  # int32[]
    valid: Array  # bool[]

    def info(self, offset: Array | int = 0, where: Array | bool = True) -> StepInfo:
        return self.rings.read(self._slot(self.slot + offset, where))

    def steps(self, offset: Array | int = 0, where: Array | bool = True) -> Reads:
        info = self.info(offset, where)
        obs = self._slot(info.row, where), self._slot(info.row + 1, where)
        return Reads(self._slot(self.slot + offset, where), obs, info)

    def obs(self, offset: Array | int, where: Array | bool = True) -> Array:
        """The slots of observations of the drawn step's episode."""
        return self._slot(self.info().row + offset, where)

    def steps_before(self) -> Array:
        """How many earlier steps of the episode are stored."""
        return jnp.minimum(self.info().clock, self._turn)

    def steps_left(self) -> Array:
        """How many later steps of the episode are stored, by bisection."""
        rings, row = self.rings, self.info().row
        stored = peek(rings.sizes, self.slot // rings.length) - 1 - self._turn

        def extend(i: Array, known: Array) -> Array:
            # An episode's end puts one more observation between two steps.
            far = known + (1 << (bits - 1 - i))
            same = (self.info(far).row - row) % rings.length == far
            return jnp.where(same & (far <= stored), far, known)

        bits = (rings.length - 1).bit_length()
        return lax.fori_loop(jnp.int32(0), jnp.int32(bits), extend, jnp.zeros_like(row))

    @property
    def _turn(self) -> Array:
        rings = self.rings
        return (self.slot - peek(rings.head, self.slot // rings.length)) % rings.length

    def _slot(self, place: Array, where: Array | bool) -> Array:
        slot = self.slot - self.slot % self.rings.length + place % self.rings.length
        return jnp.where(self.valid & where, slot, self.rings.capacity)
