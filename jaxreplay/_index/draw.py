"""A draw: the slots that a sampler has chosen for a batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Draw(NamedTuple):
    """The rows of a draw. An invalid row has `no_slot` and probability 0."""

    indices: Array  # int32[n]; the slots.
    valid: Array  # bool[n]
    probability: Array  # float32[n]

    @classmethod
    def where(cls, valid: Array, slot: Array, probability: Array | float, no_slot: int) -> "Draw":
        """Returns the draw of these slots. `valid` and `probability` may be one for all rows."""
        return cls(
            jnp.where(valid, slot, no_slot),
            jnp.broadcast_to(valid, slot.shape),
            jnp.broadcast_to(jnp.where(valid, probability, 0), slot.shape).astype(jnp.float32),
        )

    def only(self, kept: Array, no_slot: int) -> "Draw":
        """Returns the draw in which the rows that are not `kept` are invalid too."""
        return Draw.where(self.valid & kept, self.indices, self.probability, no_slot)
