"""Tests whether a step's observation is the next observation of the step before it.

The two are often computed apart, and XLA may round each differently. So floats need only be close.
The buffers and the readers of logs share this test.
"""

import functools
import operator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._common.pytrees import PyTree

# How many epsilons of their dtype two floats may lie apart. A narrow float is computed in 32 bits
# and then rounded, so it needs fewer, and more would hide a real change.
_EPSILONS = 8
_NARROW_EPSILONS = 2


class Gap(NamedTuple):
    """How far one field of two observations lies apart, in each row."""

    widest: Any  # float[rows]; infinite if only one side is finite
    allowed: Any  # float[rows]


def observations_match(first: PyTree, second: PyTree, xp: ModuleType) -> Any:
    """Returns bool[rows]: whether every field of a row matches. `xp` is `numpy` or `jax.numpy`."""
    return all_allowed(gaps_between(first, second, xp))


def gaps_between(first: PyTree, second: PyTree, xp: ModuleType) -> list[Gap]:
    """Returns each field's gap. Its two parts are independent, so one GPU kernel finds both."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        return [_gap(xp, *pair) for pair in pairs]


def all_allowed(gaps: list[Gap]) -> Any:
    """Returns bool[rows]: whether every field's gap is within what is allowed."""
    return functools.reduce(operator.and_, [gap.widest <= gap.allowed for gap in gaps])


def _gap(xp: ModuleType, first: Any, second: Any) -> Gap:
    element_axes = tuple(range(1, first.ndim))
    if not jnp.issubdtype(first.dtype, jnp.inexact):
        differs = (first != second).any(element_axes).astype("float32")
        return Gap(differs, xp.zeros_like(differs))

    info = jnp.finfo(first.dtype)
    epsilons = _EPSILONS if info.bits >= 32 else _NARROW_EPSILONS
    if info.bits < 32:
        first = first.astype("float32")
        second = second.astype("float32")

    # An infinity matches only itself, and does not widen the tolerance of its neighbours.
    is_equal = (first == second) | (xp.isnan(first) & xp.isnan(second))
    distance = xp.where(is_equal, 0, xp.abs(first - second))
    widest = xp.where(xp.isnan(distance), np.inf, distance).max(element_axes, initial=0)
    finite_values = xp.where(xp.isfinite(first), first, 0)
    magnitude = xp.abs(finite_values).max(element_axes, initial=1)
    return Gap(widest, epsilons * float(info.eps) * magnitude)
