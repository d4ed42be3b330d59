"""Pads the batches that `Stateful` is given, so that few lengths are compiled."""

import collections
import math
from collections.abc import Hashable
from typing import TypeVar

import jax
import numpy as np

from jaxreplay._base.checks import Shape, Values

T = TypeVar("T")

_UNPADDED_LENGTHS = 2
_MIN_PADDED_LENGTH = 8


class Padder:
    """Each method keeps the first two lengths that it meets. It pads others to a power of two."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, set[int]] = collections.defaultdict(set)

    def keeps_length(self, method: Hashable, n: int) -> bool:
        """Returns whether `method` takes a batch of `n` rows as it is."""
        kept = self._kept[method]
        if n > 0 and len(kept) < _UNPADDED_LENGTHS:  # A pass over no rows has no results to join.
            kept.add(n)
        return n in kept

    def length_for(self, method: Hashable, n: int) -> int:
        """Returns the length at which `method` takes a batch of `n` rows."""
        if self.keeps_length(method, n):
            return n
        return max(_MIN_PADDED_LENGTH, 1 << (n - 1).bit_length())

    def pad(self, method: Hashable, rows: T, batch_shape: Shape) -> T:
        """Returns the rows followed by rows of zeros: a false mask, or ids that name nothing."""
        if not batch_shape:
            return rows
        num_extra = self.length_for(method, batch_shape[0]) - batch_shape[0]
        if num_extra == 0:
            return rows

        def pad_field(field: Values) -> Values:
            if field.ndim == 0:
                return field
            # This is done on the host, where a new length costs no compilation.
            return np.concatenate([field, np.zeros((num_extra, *field.shape[1:]), field.dtype)])

        return jax.tree.map(pad_field, rows)


def unpad(result: T, batch_shape: Shape) -> T:
    """Returns a call's result without the rows that `pad` added to a batch of this shape."""
    num_rows = math.prod(batch_shape)
    if not batch_shape or len(jax.tree.leaves(result)[0]) == num_rows:
        return result
    return jax.device_put(jax.tree.map(lambda field: np.asarray(field)[:num_rows], result))
