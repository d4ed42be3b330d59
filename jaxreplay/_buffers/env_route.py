"""Sends the rows of an add to the rings of the environments that its `env=` names.

| `env` is         | The rows are | And are appended                                     |
|------------------|--------------|------------------------------------------------------|
| Not given        | [time, envs] | To all rings at once.                                |
| A scalar         | [time]       | To that ring at once.                                |
| One for each row | [n]          | One after the other, in a loop over the index alone. |

With `env`, the work is done on rings that hold just that environment, so that its cost does not
depend on how many there are. `Stateful` joins the steps of many actors in the third form.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.barriers import materialize
from jaxreplay._backend.indexing import is_last_occurrence
from jaxreplay._base import checks
from jaxreplay._buffers.rows import PerRow
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.env_rings import EnvRings

T = TypeVar("T")

# It maps an index and [n] rows to the index with those in its rings, and to [n] results.
Append = Callable[[Index, PyTree], tuple[Index, T]]


class EnvRoute(NamedTuple):
    envs: Array | None  # int32[1] for all rows, or int32[n]. One that is out of range is 0 here.
    in_range: Array | bool  # In the same shape.

    @classmethod
    def of(cls, env: PerRow, num_envs: int) -> "EnvRoute":
        """Returns the route of an add, given its checked `env`."""
        if env is None:
            return cls(None, in_range=True)
        if env.size == 0:  # Then there are no rows, and any one ring will do.
            env = jnp.zeros((), jnp.int32)
        envs, fits = checks.cast(jnp.ravel(env), jnp.int32)
        in_range = fits & (envs >= 0) & (envs < num_envs)
        return cls(jnp.where(in_range, envs, 0), in_range)

    @property
    def is_by_row(self) -> bool:
        return self.envs is not None and len(self.envs) > 1

    def append(self, append: Append[T], index: Index, rows: PyTree) -> tuple[Index, T]:
        """Calls `append` with an index that has only the rows' rings, and puts those back."""
        if self.envs is None:
            return append(index, rows)

        def append_to_one(index: Index, env_and_rows: tuple[Array, PyTree]) -> tuple[Index, T]:
            env, own_rows = env_and_rows
            # An earlier add in this program has read the rings to write the table. So this one
            # waits for the table, or XLA would copy the rings.
            env = materialize(jnp.where(index.table.true_after_writes(), env, 0))
            all_rings = index.ring
            index, results = append(index.replace(ring=all_rings.only(env)), own_rows)
            return index.replace(ring=all_rings.updated_with(index.ring)), results

        if not self.is_by_row:
            return append_to_one(index, (self.envs, rows))
        one_at_a_time = jax.tree.map(lambda field: field[:, None], (self.envs, rows))
        index, results = lax.scan(append_to_one, index, one_at_a_time)
        return index, jax.tree.map(jnp.ravel, results)

    def without_overwritten(self, slot: Array, rings: EnvRings) -> Array:
        """Returns slots that are in the order of writing, less those that are written again."""
        # The rings see to that themselves, among the rows that they are given at once.
        if not self.is_by_row or slot.size <= rings.length:
            return slot
        is_last = is_last_occurrence(slot.ravel()).reshape(slot.shape)
        return jnp.where(is_last, slot, rings.no_slot)
