"""Reads the steps and observations around one drawn step."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import peek
from jaxreplay._jax import PyTree
from jaxreplay._lanes import Marks
from jaxreplay._records import Step
from jaxreplay._state import TrajectoryState


@dataclass(frozen=True)
class Cursor:
    """Offsets count from the drawn step, in its lane, and may have any shape.

    Reads give zeros where `where` is false, and everywhere if the row is not `valid`.
    """

    state: TrajectoryState
    slot: Array  # int32[]
    valid: Array  # bool[]

    def marks(self, offset: Array | int = 0, where: Array | bool = True) -> Marks:
        return self.state.lanes.read(self._slot(self.slot + offset, where))

    def steps(self, offset: Array | int = 0, where: Array | bool = True) -> Step:
        marks = self.marks(offset, where)
        return self.state.store.read(self._slot(self.slot + offset, where))._replace(
            obs=self._obs(marks.row, where),
            next_obs=self._obs(marks.row + 1, where),
            terminated=marks.terminated,
            truncated=marks.truncated,
        )

    def obs(self, offset: Array | int, where: Array | bool = True) -> PyTree:
        """Observations of the drawn step's episode."""
        return self._obs(self.marks().row + offset, where)

    def steps_left(self) -> Array:
        """How many later steps of the episode are stored, by bisection."""
        lanes, row = self.state.lanes, self.marks().row
        head, size = (peek(field, self.slot // lanes.length) for field in (lanes.head, lanes.size))
        stored = size - 1 - (self.slot - head) % lanes.length

        def extend(i: Array, known: Array) -> Array:
            # An episode's end puts one more observation between two steps.
            far = known + (1 << (bits - 1 - i))
            same = (self.marks(far).row - row) % lanes.length == far
            return jnp.where(same & (far <= stored), far, known)

        bits = (lanes.length - 1).bit_length()
        return lax.fori_loop(jnp.int32(0), jnp.int32(bits), extend, jnp.zeros_like(row))

    def _obs(self, place: Array, where: Array | bool) -> PyTree:
        return self.state.obs.read(self._slot(place, where))

    def _slot(self, place: Array, where: Array | bool) -> Array:
        length = self.state.lanes.length
        slot = self.slot - self.slot % length + place % length
        return jnp.where(self.valid & where, slot, self.state.lanes.capacity)
