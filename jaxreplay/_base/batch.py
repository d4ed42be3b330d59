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
@dataclass(frozen=True, eq=False)
class Ids:
    """Opaque item ids of any shape. Index, reshape or compare them, as you would an array.

    An id matches its item until that item is removed. A null id matches no item.
    """

    slot: Array  # int32[...]
    serial: Count  # [...]; the item was the serial-th to be added, and 0 is the null id

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, such as `(n,)` for the ids of a batch."""
        return self.slot.shape

    def reshape(self, *shape: int | tuple[int, ...]) -> "Ids":
        """Returns the same ids in another shape."""
        return jax.tree.map(lambda field: field.reshape(*shape), self)

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        """Returns which ids are those of the same item. All null ids are equal."""
        if not isinstance(other, Ids):
            return NotImplemented
        is_null = self.serial == 0
        return (self.serial == other.serial) & (is_null | (self.slot == other.slot))

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return ~(self == other) if isinstance(other, Ids) else NotImplemented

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
    """The ids of steps near a row's own, relative to that, so wrappers need not renumber them."""

    is_real: Array  # bool[n, ...]; false where a step has the null id
    differences: Ids  # [n, ...]; slots minus the row's, and serial numbers XOR the row's

    @classmethod
    def between(cls, rows: Ids, steps: Ids) -> "RelativeIds":
        """Returns the [n, ...] ids of steps, relative to the [n] ids of their rows."""
        rows = _with_axes_of(steps, rows)
        serial = jax.tree.map(jnp.bitwise_xor, steps.serial, rows.serial)
        is_real = steps.serial != 0
        return cls(is_real, Ids(steps.slot - rows.slot, serial))

    def absolute(self, rows: Ids) -> Ids:
        """Returns the ids of the steps, in the numbering of these ids of their rows."""
        rows = _with_axes_of(self.differences, rows)
        serial = jax.tree.map(jnp.bitwise_xor, self.differences.serial, rows.serial)
        return _null_unless(self.is_real, Ids(self.differences.slot + rows.slot, serial))


def _with_axes_of(steps: Ids, rows: Ids) -> Ids:
    """Returns the ids of rows, with an axis of length 1 for each further axis of their steps."""
    further_axes = range(len(rows.shape), len(steps.shape))
    return jax.tree.map(lambda field: jnp.expand_dims(field, further_axes), rows)


def _null_unless(kept: Array, ids: Ids) -> Ids:
    return jax.tree.map(lambda field: jnp.where(kept, field, 0), ids)
