"""How methods are compiled: also under `shard_map` and `vmap`, and with names for a profile."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay._backend import versions
from jaxreplay._common.jit import typed_jit
from jaxreplay._common.pytrees import PyTree

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)
Round = Callable[[Array, PyTree, PyTree], PyTree]  # It maps (number, carry, inputs) to a carry.


def compiled(*static: str, donate: str | tuple[()] = ()) -> Callable[[F], F]:
    """Returns the `jax.jit` of this library, with the named arguments static.

    Under `shard_map`, all arguments and results vary over every mesh axis that any argument does.
    Strict dtype promotion is for the caller's own code, and does not reach in. `donate` has an
    effect only in a call from Python, outside any other compiled function.
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def run(*args: Any, **options: Any) -> Any:
            args = vary(args, like=args)
            with jax.numpy_dtype_promotion("standard"):
                result = fn(*args, **options)
                return vary(result, like=args)

        return typed_jit(*static, donate=donate)(cast(F, run))

    return decorate


def replicated(tree: T) -> T:
    """Returns the tree with a full copy of each array that is split over explicit mesh axes."""

    def gather(leaf: Array) -> Array:
        sharding = versions.explicit_sharding(leaf)
        if sharding is None:
            return leaf
        return versions.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(gather, tree)


def vary(tree: T, *, like: PyTree) -> T:
    """Marks arrays as differing from device to device, along the mesh axes on which `like` does.

    `shard_map` wants that of a loop's carry from the start. Outside it, this does nothing.
    """
    if not versions.in_typed_shard_map():
        return tree
    wanted_axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))

    def mark(leaf: object) -> object:
        missing_axes = tuple(wanted_axes - _varying_axes(leaf))
        if isinstance(leaf, Array) and missing_axes:
            return versions.mark_varying(leaf, missing_axes)
        return leaf

    return jax.tree.map(mark, tree)


def _varying_axes(leaf: object) -> frozenset[Hashable]:
    return versions.varying_axes(leaf) if isinstance(leaf, Array) else frozenset()


@jax.custom_batching.custom_vmap
def max_over_instances(values: Array) -> Array:
    """Returns the largest value, over all instances of a `vmap` too.

    A loop that runs this many times is the same loop for all instances. One that stopped early for
    some would choose between old and new arrays in every round, and so copy them.
    """
    return values.max()


@max_over_instances.def_vmap
def _max_under_vmap(size: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
    return max_over_instances(values), False


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def repeat_rounds(step: Round, max_rounds: int, rounds: Array, carry: T, inputs: PyTree) -> T:
    """Returns the carry after `step(i, carry, inputs)` for each `i` below a traced `rounds`.

    JAX cannot differentiate a loop of traced length in reverse, so there all `max_rounds` run. A
    step beyond `rounds` must therefore change nothing. The step must close over no array.
    """
    return versions.fori_loop(
        max_over_instances(rounds), lambda i, old: step(i, old, inputs), carry
    )


@repeat_rounds.defjvp
def _repeat_all_rounds(step: Round, max_rounds: int, primals: PyTree, tangents: PyTree) -> PyTree:
    def all_rounds(_: Array, carry: PyTree, inputs: PyTree) -> PyTree:
        numbers = lax.iota("int32", max_rounds)
        return lax.scan(lambda old, i: (step(i, old, inputs), None), carry, numbers)[0]

    return versions.jvp_in_rule(all_rounds, primals, tangents)


def named_scopes(cls: C) -> C:
    """Runs each public method under a `jax.named_scope`, so that a profile shows it."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, _in_named_scope(method))
    return cls


def _in_named_scope(method: F) -> F:
    @functools.wraps(method)
    def run(*args: Any, **options: Any) -> Any:
        with jax.named_scope(f"jaxreplay.{method.__name__}"):
            return method(*args, **options)

    return cast(F, run)
