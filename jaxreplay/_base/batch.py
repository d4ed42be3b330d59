"""What the methods of a buffer return."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from typing_extensions import TypeVar

from jaxreplay._base.stats import Count
from jaxreplay._common.pytrees import register_dataclass

Data = TypeVar("Data", default=Any, covariant=True)


@register_dataclass
@dataclass(frozen=True)
class Ids:
    """Opaque item ids, one per row or per step of a window. Index, slice or concatenate them.

    An id matches its item until that item is removed. A null id matches no item.
    """

    slot: Array  # int32[n]
    serial: Count  # [n]; the item was the serial-th to be added, and 0 is the null id

    def __getitem__(self, rows: Any) -> "Ids":
        return Ids(self.slot[rows], self.serial[rows])

    def __len__(self) -> int:
        return len(self.slot)

    def __iter__(self) -> Any:
        return map(Ids, self.slot, self.serial)


@register_dataclass
@dataclass(frozen=True)
class Batch(Generic[Data]):
    """`n` rows from a buffer. For a type checker, `Batch[Transition]` has `Transition` data.

    Attributes:
        data: A pytree like the item, or the view's record. Each field is [n, ...].
        valid: bool[n]. An invalid row is all zeros, and has a null id.
        ids: [n], for `update_priorities`, `update_items`, `get` and `evict`.
        probability: float32[n], the sampling probability. It is 1 if the choice was not random.
        priority: float32[n], as passed to `add` or `update_priorities`.
        version: int32[n], the item's policy version.
    """

    data: Data
    valid: Array
    ids: Ids
    probability: Array
    priority: Array
    version: Array

    def importance_weights(self, beta: ArrayLike) -> Array:
        """Returns float32[n]: `probability ** -beta` over its maximum, and 0 on invalid rows.

        If `n` was a tuple, the maximum is that of each slice along the last axis.
        """
        # In logarithms, so that neither a tiny probability nor a ratio of two overflows.
        log = jnp.log(jnp.maximum(self._bias, np.finfo(np.float32).tiny))
        rarest = jnp.min(log, axis=-1, keepdims=True, where=self.valid, initial=100)
        return jnp.where(self.valid, jnp.exp(beta * (rarest - log)), 0)

    @property
    def _bias(self) -> Array:
        """The probabilities that importance weights correct for."""
        return self.probability

    def trim(self) -> "Batch[Data]":
        """Returns the valid rows along one axis, as NumPy arrays. It cannot be traced."""
        if isinstance(self.valid, jax.core.Tracer):
            raise ValueError("trim() needs concrete values. In traced code, mask by batch.valid.")
        valid = np.asarray(self.valid)
        return jax.tree.map(lambda field: np.asarray(field)[valid], self)


@register_dataclass
@dataclass(frozen=True)
class Receipt:
    """The outcome of each row passed to `offer`. One item counts as a batch of one.

    Attributes:
        accepted: bool[n]. A later row of the same batch may have displaced an accepted one.
        ids: [n]. A refused row has a null id.
    """

    accepted: Array
    ids: Ids


def receipt_of(accepted: Array, ids: Ids) -> Receipt:
    return Receipt(accepted, jax.tree.map(lambda field: jnp.where(accepted, field, 0), ids))


def shifted(ids: Ids, offset: Array | int) -> Ids:
    """Offsets the slots, since a wrapper numbers its members' slots consecutively."""
    return Ids(ids.slot + offset, ids.serial)


class Offsets(NamedTuple):
    """The ids of a window's steps, relative to its own id, so wrappers need not renumber them."""

    named: Array  # bool[n, time]
    ids: Ids  # [n, time]; slots minus the window's, and serial numbers XOR the window's

    @classmethod
    def between(cls, own: Ids, steps: Ids) -> "Offsets":
        serial = jax.tree.map(jnp.bitwise_xor, steps.serial, own.serial[:, None])
        return cls(steps.serial != 0, Ids(steps.slot - own.slot[:, None], serial))

    def from_ids(self, own: Ids) -> Ids:
        serial = jax.tree.map(jnp.bitwise_xor, self.ids.serial, own.serial[:, None])
        return receipt_of(self.named, Ids(self.ids.slot + own.slot[:, None], serial)).ids
