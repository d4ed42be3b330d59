"""Small tools for the frozen dataclasses and the state that the loops carry."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp

P = ParamSpec("P")
T = TypeVar("T")

STATIC = {"static": True}
"""Field metadata for sizes and structure. The other fields are leaves, and can be vmapped."""


def compiled(*static_argnames: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` as a decorator that keeps the signature for type checkers."""
    jit = functools.partial(jax.jit, static_argnames=static_argnames)
    return cast(Callable[[Callable[P, T]], Callable[P, T]], jit)


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """One of two pytrees, by a scalar condition."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def require_at_least(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < least:
            raise ValueError(f"{name} is {size}, but it must be at least {least}.")
