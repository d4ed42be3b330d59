"""A decorator for `jax.jit` that keeps the function's signature for type checkers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])


def typed_jit(*static: str, donate: str | tuple[()] = ()) -> Callable[[F], F]:
    """Returns `jax.jit` with the named arguments static, and one argument donated."""
    jit = functools.partial(jax.jit, static_argnames=static, donate_argnames=donate)
    return cast(Callable[[F], F], jit)
