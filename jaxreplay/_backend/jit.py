"""How methods are compiled: also under `shard_map` and `vmap`, and with names for a profile."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay._backend import versions
from jaxreplay._common.jit import typed_jit

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def compiled(*static: str, donate: str | tuple[()] = ()) -> Callable[[F], F]:
    """`jax.jit`, with the named arguments static and the signature kept for type checkers.

    Under `shard_map`, all arguments and results vary over every mesh axis that any argument does.
    Strict dtype promotion is for the caller's own code, and does not reach in. `donate`
    has an effect only in a call from Python, outside any other compiled function.
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def alike(*args: Any, **options: Any) -> Any:
            args = vary(args, like=args)
            with jax.numpy_dtype_promotion("standard"):
                return vary(fn(*args, **options), like=args)

        return typed_jit(*static, donate=donate)(cast(F, alike))

    return decorate


def replicated(tree: Any) -> Any:
    """Gathers the arrays that are split over a mesh's explicit axes."""

    def gather(leaf: Any) -> Any:
        sharding = versions.explicit_sharding(leaf)
        if sharding is None:
            return leaf
        return versions.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(gather, tree)


def vary(tree: Any, *, like: Any) -> Any:
    """Marks arrays as differing from device to device, along the mesh axes on which `like` does.

    `shard_map` wants that of a loop's carry from the start. Outside it, this does nothing.
    """
    if not versions.in_typed_shard_map():
        return tree

    def axes(leaf: Any) -> frozenset[Any]:
        return versions.varying_axes(leaf) if isinstance(leaf, Array) else frozenset()

    def mark(leaf: Any) -> Any:
        missing = tuple(wanted - axes(leaf))
        if isinstance(leaf, Array) and missing:
            return versions.mark_varying(leaf, missing)
        return leaf

    wanted = frozenset().union(*map(axes, jax.tree.leaves(like)))
    return jax.tree.map(mark, tree)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def repeat(step: Callable[..., Any], most: int, rounds: Array, carry: Any, inputs: Any) -> Any:
    """Returns the carry after `step(i, carry, inputs)` for each `i` below a traced `rounds`.

    `rounds` is at most `most`, and a step beyond it must change nothing. The step must close over
    no array. JAX cannot differentiate a loop of traced length in reverse, so there all `most` run.
    """
    return versions.fori_loop(largest_of_all(rounds), lambda i, old: step(i, old, inputs), carry)


@repeat.defjvp
def _repeat_all_rounds(step: Callable[..., Any], most: int, primals: Any, tangents: Any) -> Any:
    def all_rounds(_: Array, carry: Any, inputs: Any) -> Any:
        numbers = lax.iota("int32", most)
        return lax.scan(lambda old, i: (step(i, old, inputs), None), carry, numbers)[0]

    return versions.jvp_in_rule(all_rounds, primals, tangents)


def named_scopes(cls: C) -> C:
    """Runs each public method under a `jax.named_scope`, so that a profile shows it."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, _scoped(method))
    return cls


def _scoped(method: F) -> Any:
    @functools.wraps(method)
    def run(*args: Any, **options: Any) -> Any:
        with jax.named_scope(f"jaxreplay.{method.__name__}"):
            return method(*args, **options)

    return run
