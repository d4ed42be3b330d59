"""What the methods of a buffer return."""

from dataclasses import dataclass
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from typing_extensions import TypeVar

from jaxreplay._base.stats import Count

Data = TypeVar("Data", default=Any, covariant=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ids:
    """Names of items, one per row. Index, slice or concatenate them; their fields are private."""

    slot: Array  # int32[n]
    serial: Count  # [n]; the item was the serial-th to be added, and 0 names nothing

    def __getitem__(self, rows: Any) -> "Ids":
        return Ids(self.slot[rows], self.serial[rows])

    def __len__(self) -> int:
        return len(self.slot)

    def __iter__(self) -> Any:
        return map(Ids, self.slot, self.serial)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch(Generic[Data]):
    """Rows from a buffer. Where `valid` is false, the row is all zeros and its id names nothing.

    For a type checker, `Batch[Transition]` is a batch whose `data` is a `Transition`.
    """

    data: Data  # the item's structure, each field [n, ...]
    valid: Array  # bool[n]
    ids: Ids  # [n]
    probability: Array  # float32[n]; 1 where nothing was left to chance
    priority: Array  # float32[n], as it was given
    version: Array  # int32[n]

    def importance_weights(self, beta: ArrayLike) -> Array:
        """float32[n]: `probability ** -beta` over the batch's largest, and 0 on invalid rows."""
        # In logarithms, so that neither a tiny probability nor a ratio of two overflows.
        log = jnp.log(jnp.maximum(self._bias, np.finfo(np.float32).tiny))
        rarest = jnp.min(log, axis=-1, keepdims=True, where=self.valid, initial=100)
        return jnp.where(self.valid, jnp.exp(beta * (rarest - log)), 0)

    @property
    def _bias(self) -> Array:
        """What importance weights undo."""
        return self.probability

    def trim(self) -> "Batch[Data]":
        """The valid rows alone, as NumPy arrays. Their number varies, so this cannot be traced."""
        if isinstance(self.valid, jax.core.Tracer):
            raise ValueError("trim() needs real values. In traced code, mask by batch.valid.")
        valid = np.asarray(self.valid)
        return jax.tree.map(lambda field: np.asarray(field)[valid], self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Receipt:
    """What became of each offered row. One item counts as a batch of one."""

    accepted: Array  # bool[n]; on the row's turn, so a later row may have displaced it
    ids: Ids  # [n]; a refused row's id names nothing


def receipt_of(accepted: Array, ids: Ids) -> Receipt:
    return Receipt(accepted, jax.tree.map(lambda field: jnp.where(accepted, field, 0), ids))


def shifted(ids: Ids, offset: Array | int) -> Ids:
    """A wrapper numbers the slots of its members end to end."""
    return Ids(ids.slot + offset, ids.serial)
