"""Whether a step's observation is the next observation of the step before it.

The two are often computed apart, and XLA may round each differently. So floats need only be close.
The buffers and the readers of logs share this test.
"""

import functools
import operator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base.pytrees import PyTree

# How many epsilons of their dtype two floats may lie apart. A narrow float is computed in 32 bits
# and then rounded, so it needs fewer, and more would hide a real change.
_EPSILONS = 8
_NARROW_EPSILONS = 2


def observations_match(first: PyTree, second: PyTree, xp: ModuleType) -> Any:
    """Returns bool[rows]: whether every field of a row matches. `xp` is `numpy` or `jax.numpy`."""
    with np.errstate(over="ignore"):  # A difference that overflows is simply no match.
        by_field = jax.tree.map(functools.partial(_field_matches, xp), first, second)
    return functools.reduce(operator.and_, jax.tree.leaves(by_field))


def _field_matches(xp: ModuleType, first: Any, second: Any) -> Any:
    elements = tuple(range(1, first.ndim))
    if not jnp.issubdtype(first.dtype, jnp.inexact):
        return (first == second).all(elements)

    info = jnp.finfo(first.dtype)
    epsilons = _EPSILONS if info.bits >= 32 else _NARROW_EPSILONS
    if info.bits < 32:
        first = first.astype("float32")
        second = second.astype("float32")

    # An infinity matches only itself, and does not widen the tolerance of its neighbours.
    finite_first = xp.where(xp.isfinite(first), first, 0)
    magnitude = xp.abs(finite_first).max(elements, initial=1, keepdims=True)
    tolerance = epsilons * float(info.eps) * magnitude
    close = xp.abs(finite_first - second) <= tolerance
    both_nan = xp.isnan(first) & xp.isnan(second)
    return ((close & xp.isfinite(first)) | (first == second) | both_nan).all(elements)
