"""Pads the batches that `Stateful` is given, so that few lengths are compiled."""

import collections
import math
from typing import Any

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree


class Lengths:
    """Each length of a batch compiles once, so only a method's first two are taken as they are."""

    def __init__(self) -> None:
        self._exact: dict[Any, set[int]] = collections.defaultdict(set)

    def is_exact(self, method: Any, n: int) -> bool:
        exact = self._exact[method]
        if n and len(exact) < 2:  # A pass over no rows would have no results to join.
            exact.add(n)
        return n in exact

    def padded(self, method: Any, n: int) -> int:
        """Returns the length at which `method` takes a batch of `n` rows."""
        return n if self.is_exact(method, n) else max(8, 1 << (n - 1).bit_length())

    def pad(self, method: Any, rows: PyTree, lead: tuple[int, ...]) -> PyTree:
        """Returns the rows followed by rows of zeros: a false mask, or ids that name nothing."""
        extra = self.padded(method, lead[0]) - lead[0] if lead else 0

        def pad(field: Any) -> Any:
            if not (extra and field.ndim):
                return field
            # On the host, where a new length costs no compilation.
            return np.concatenate([field, np.zeros((extra, *field.shape[1:]), field.dtype)])

        return jax.tree.map(pad, rows)


def unpad(result: Any, lead: tuple[int, ...]) -> Any:
    rows = math.prod(lead)
    if not lead or len(jax.tree.leaves(result)[0]) == rows:
        return result
    return jax.device_put(jax.tree.map(lambda field: np.asarray(field)[:rows], result))
