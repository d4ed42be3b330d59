"""Small tools for the frozen dataclasses and the state that the loops carry."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp

P = ParamSpec("P")
T = TypeVar("T")

C = TypeVar("C", bound=type)

STATIC = {"static": True}
"""Field metadata for sizes and structure. The other fields are leaves, and can be vmapped."""


def compiled(*static_argnames: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` as a decorator that keeps the signature for type checkers."""
    jit = functools.partial(jax.jit, static_argnames=static_argnames)
    return cast(Callable[[Callable[P, T]], Callable[P, T]], jit)


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """One of two pytrees, by a scalar condition."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def require_at_least(least: int, **sizes: float) -> None:
    for name, size in sizes.items():
        if size < least:
            raise ValueError(f"{name} is {size}, but it must be at least {least}.")


def register(cls: C) -> C:
    """Makes a dataclass a pytree, whose `STATIC` fields are part of the structure.

    Under JAX's `register_dataclass`, two classes with like fields would be equal, and one might run
    the program that was compiled for the other.
    """
    fields = dataclasses.fields(cast(Any, cls))
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in traced]
        return leaves, tuple(getattr(self, name) for name in static)

    def unflatten(fixed: tuple[Any, ...], leaves: Any) -> Any:
        return cls(**dict(zip((*static, *traced), (*fixed, *leaves), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls
