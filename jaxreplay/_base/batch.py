"""What the methods of a buffer return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from typing_extensions import TypeVar

from jaxreplay._base.count import Count
from jaxreplay._common.pytrees import PyTree, register_dataclass

Data = TypeVar("Data", default=Any, covariant=True)

_ABOVE_ANY_LOG = 100  # The logarithm of the largest float32 is 89.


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

    def __iter__(self) -> Iterator["Ids"]:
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
        # This works in logarithms, so that neither a tiny probability nor a ratio of two overflows.
        log_bias = jnp.log(jnp.maximum(self._bias, np.finfo(np.float32).tiny))
        rarest = jnp.min(log_bias, axis=-1, keepdims=True, where=self.valid, initial=_ABOVE_ANY_LOG)
        return jnp.where(self.valid, jnp.exp(beta * (rarest - log_bias)), 0)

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


class Plan(NamedTuple):
    """What a batch has in place of its data, until the storage has been read."""

    slots: PyTree  # int32[n, ...]: the slots to read for each row. A view has a `Reads` of them.


PlannedBatch = Batch[Plan]  # A batch that is complete but for its data. `fetch` reads those.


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


def make_receipt(accepted: Array, ids: Ids) -> Receipt:
    """Returns a receipt in which each refused row has a null id."""
    return Receipt(accepted, _null_unless(accepted, ids))


def shift_slots(ids: Ids, offset: Array | int) -> Ids:
    """Returns ids with an offset added to their slots. A wrapper numbers all its members' slots."""
    return Ids(ids.slot + offset, ids.serial)


class RelativeIds(NamedTuple):
    """The ids of a window's steps, relative to its own id, so wrappers need not renumber them."""

    is_real: Array  # bool[n, time]; false where a step has the null id
    differences: Ids  # [n, time]; slots minus the window's, and serial numbers XOR the window's

    @classmethod
    def between(cls, windows: Ids, steps: Ids) -> "RelativeIds":
        """Returns the [n, time] ids of steps, relative to the [n] ids of their windows."""
        serial = jax.tree.map(jnp.bitwise_xor, steps.serial, windows.serial[:, None])
        is_real = steps.serial != 0
        return cls(is_real, Ids(steps.slot - windows.slot[:, None], serial))

    def absolute(self, windows: Ids) -> Ids:
        """Returns the ids of the steps, in the numbering of these ids of their windows."""
        serial = jax.tree.map(jnp.bitwise_xor, self.differences.serial, windows.serial[:, None])
        slot = self.differences.slot + windows.slot[:, None]
        return _null_unless(self.is_real, Ids(slot, serial))


def _null_unless(kept: Array, ids: Ids) -> Ids:
    return jax.tree.map(lambda field: jnp.where(kept, field, 0), ids)
