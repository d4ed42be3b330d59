"""Small tools for the frozen dataclasses and the state that the loops carry."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """One of two pytrees, by a scalar condition."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def require_at_least(least: int, **sizes: float) -> None:
    for name, size in sizes.items():
        if size < least:
            raise ValueError(f"{name} is {size}, but it must be at least {least}.")
