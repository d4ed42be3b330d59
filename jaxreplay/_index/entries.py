"""An entry is what the slot table knows of one slot. It is packed into four words."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.kernels import array_spec
from jaxreplay._base.batch import Ids
from jaxreplay._base.count import Count

MAX_USES = 2**31 - 2  # A count of uses stops here.
PRIORITY_COLUMN = 2  # Of a packed entry.

_ALL_BUT_SIGN_BIT = 0x7FFFFFFF
_SORTABLE_NEGATIVE_ZERO = -1


class Entries(NamedTuple):
    """The entries of some slots. A free slot's is all zeros, except for its uses."""

    serial: Count  # [n]; it counts from 1, in order of arrival.
    priority: Array  # float32[n]
    version: Array  # int32[n]
    hidden: Array  # bool[n]; whether the item is stored, but cannot be drawn now.
    uses: Array | None = None  # int32[n], if the buffer counts them.

    @property
    def stored(self) -> Array:
        """Whether each slot holds an item."""
        return (self.serial.high | self.serial.low) != 0

    @property
    def drawable(self) -> Array:
        """Whether each slot holds an item that is not hidden."""
        return self.stored & ~self.hidden

    def matches(self, ids: Ids) -> Array:
        """Returns whether each of these entries is that of the id's item."""
        return self.stored & (self.serial == ids.serial)

    def pack(self) -> Array:
        """Returns int32[n, 4]. Side by side, a slot's values cost one cache miss and not four."""
        high = self.serial.high | (self.hidden.astype(jnp.uint32) << 31)
        columns = high, self.serial.low, to_sortable(self.priority), self.version
        return jnp.stack([column.astype(jnp.int32) for column in columns], axis=-1)

    @classmethod
    def unpack(cls, packed: Array, uses: Array | None = None) -> "Entries":
        high, low, priority, version = (packed[..., column] for column in range(4))
        serial = Count((high & _ALL_BUT_SIGN_BIT).astype(jnp.uint32), low.astype(jnp.uint32))
        return cls(serial, from_sortable(priority), version, hidden=high < 0, uses=uses)

    @classmethod
    def specs(cls, shape: tuple[int, ...]) -> "Entries":
        """Returns the shapes and dtypes of entries without uses, as a kernel gives them."""
        return cls(
            serial=Count(array_spec(shape, jnp.uint32), array_spec(shape, jnp.uint32)),
            priority=array_spec(shape, jnp.float32),
            version=array_spec(shape, jnp.int32),
            hidden=array_spec(shape, bool),
        )


def to_sortable(priority: Array) -> Array:
    """Returns float32 values as int32, in the same order and with nothing lost."""
    return _reverse_negatives(lax.bitcast_convert_type(priority, jnp.int32))


def from_sortable(sortable: Array) -> Array:
    """Returns the float32 values that `to_sortable` was given."""
    return lax.bitcast_convert_type(_reverse_negatives(sortable), jnp.float32)


def priority_score(priority: Array) -> Array:
    """Returns float32 values as uint32 in the same order, with -0.0 equal to 0.0.

    Priorities are compared by these scores, since a CPU and a TPU take a subnormal float for 0.
    """
    sortable = to_sortable(priority)
    sortable = jnp.where(sortable == _SORTABLE_NEGATIVE_ZERO, 0, sortable)
    return sortable.astype(jnp.uint32) ^ jnp.uint32(2**31)


def _reverse_negatives(bits: Array) -> Array:
    # Negative floats count away from zero, and integers towards it. This is its own inverse.
    return bits ^ ((bits >> 31) & _ALL_BUT_SIGN_BIT)
