"""Thin layers over JAX that the rest of the library shares."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.cpu import BLOCK, on_cpu

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

PyTree = Any


def compiled(*static: str) -> Callable[[F], F]:
    """`jax.jit`, with the named arguments static and the signature kept for type checkers.

    Under `shard_map`, all arguments and results vary over every mesh axis that any argument does.
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def alike(*args: Any, **options: Any) -> Any:
            args = vary(args, like=args)
            return vary(fn(*args, **options), like=args)

        return cast(Any, jax.jit(alike, static_argnames=static))

    return decorate


def vary(tree: PyTree, *, like: PyTree) -> PyTree:
    """Marks arrays as differing from device to device, along the mesh axes on which `like` does.

    `shard_map` wants that of a loop's carry from the start. Outside it, this does nothing.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def axes(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).mat.varying if isinstance(leaf, Array) else frozenset()

    def mark(leaf: Any) -> Any:
        missing = tuple(wanted - axes(leaf))
        return (
            lax.pcast(leaf, missing, to="varying") if isinstance(leaf, Array) and missing else leaf
        )

    wanted = frozenset().union(*map(axes, jax.tree.leaves(like)))
    return jax.tree.map(mark, tree)


def description(*static: str) -> Callable[[C], C]:
    """Makes a frozen dataclass a pytree whose fields are leaves, except those named.

    JAX rebuilds pytrees around tracers, axis numbers and placeholders. Unlike
    `register_dataclass`, this does so without running the constructor's checks on them.
    """

    def register(cls: C) -> C:
        traced = [f.name for f in dataclasses.fields(cast(Any, cls)) if f.name not in static]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, n) for n in traced], tuple(getattr(self, n) for n in static)

        def flatten_with_keys(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            leaves, fixed = flatten(self)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), leaves, strict=True)), fixed

        def unflatten(fixed: tuple[Any, ...], leaves: Iterable[Any]) -> Any:
            self: Any = object.__new__(cls)
            vars(self).update(zip((*static, *traced), (*fixed, *leaves), strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        return cls

    return register


def flatten(tree: PyTree) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose structure has methods that type checkers cannot see."""
    return jax.tree.flatten(tree)


def paths(tree: PyTree) -> list[str]:
    """The name of each leaf, such as "obs/image"."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]


@jax.custom_batching.custom_vmap
def largest_of_all(values: Array) -> Array:
    """The largest value, over all instances of a `vmap` too.

    A loop that runs this often is the same loop for all of them. One that stopped early for some
    would choose between old and new arrays in every round, and so copy them.
    """
    return values.max()


@largest_of_all.def_vmap
def _largest_of_all_instances(size: int, batched: Any, values: Array) -> tuple[Array, bool]:
    return largest_of_all(values), False


def flush(values: Array) -> Array:
    """Subnormal floats as 0. A CPU and a TPU compute with them so, and a GPU does not."""
    tiny = jnp.finfo(jnp.promote_types(values.dtype, jnp.float32)).tiny
    return jnp.where(jnp.abs(values) < float(tiny), 0, values)


def is_negative(values: Array) -> Array:
    """Whether float32 values are below 0. By their bits, so also if they are subnormal."""
    return lax.bitcast_convert_type(values, jnp.uint32) > jnp.uint32(2**31)


def count(flags: Array, axis: int | None = None) -> Array:
    """How many flags are set."""
    return jnp.sum(flags, axis, dtype=jnp.int32)


@jax.jit
def ranks(flags: Array) -> Array:
    """How many flags are set before each one."""
    n = len(flags)

    def running() -> Array:
        return jnp.cumsum(flags, dtype=jnp.int32) - flags.astype(jnp.int32)

    def by_pairs() -> Array:  # One kernel, where a GPU would repeat a running sum for each use.
        return count(jnp.tri(n, k=-1, dtype=bool) & flags[None], axis=1)

    return on_cpu(running, by_pairs) if 1 < n <= BLOCK else running()
