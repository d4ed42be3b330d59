"""What a feature is divided by when it is standardized."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

A = TypeVar("A", jax.Array, np.ndarray)


def feature_scales(mean: A, deviation: A) -> A:
    """Returns each feature's deviation, with a floor, so that a small change stays a small input.

    The floor is 0.01, or 0.01% of the feature's mean if that is more. Where all deviations are
    below 1, the units are small, and the 0.01 shrinks with the largest of them.
    """
    xp = jnp if isinstance(mean, jax.Array) else np  # NumPy keeps its float64.
    unit = xp.minimum(deviation.max(initial=0), 1)
    floor = xp.maximum(0.01 * unit, 1e-4 * xp.abs(mean))
    # Far below the floor, all variation is noise, so the feature is only shifted, as a constant is.
    is_constant = 100 * deviation <= floor
    return xp.where(is_constant, xp.maximum(100 * deviation, 1), xp.maximum(deviation, floor))
