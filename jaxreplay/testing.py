"""Checks that users can run on their own loops."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxreplay._checks import field_names
from jaxreplay._hlo import Program
from jaxreplay._jax import PyTree
from jaxreplay._store import Store

__all__ = ["assert_in_place"]

_ADVICE = """\
The usual causes:
- lax.cond, lax.select or jnp.where over a state. Pass mask= to the verb instead.
- A sample or pop before an add in the same step. Add first.
- The old state is used after a verb has returned a new one."""


def assert_in_place(fn: Callable[..., Any], state: PyTree, *args: PyTree) -> None:
    """Fails if `fn(state, *args)`, compiled with `state` donated, copies the stored items.

    `state` is a buffer's state, or any pytree with such states in it; if it has none, its largest
    arrays are watched. Nothing runs and nothing is donated, so `jax.eval_shape` results will do.
    Use realistic sizes: a batch of exactly `capacity` rows looks like a copy, and is as dear.

    >>> buffer = jxr.uniform(1000)
    >>> jxr.testing.assert_in_place(buffer.add, buffer.init(jnp.zeros(4)), jnp.ones((8, 4)))
    """
    names = field_names(state, "state")
    sizes = [getattr(leaf, "size", 0) for leaf in jax.tree.leaves(state)]
    if not any(sizes):
        raise ValueError(f"state must hold arrays, but is {state!r}.")
    store = {i for i, stored in enumerate(_in_store(state)) if stored and sizes[i]}
    store = store or {i for i, size in enumerate(sizes) if size == max(sizes)}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        program = jax.jit(fn, donate_argnums=0, keep_unused=True).lower(state, *args).compile()
    copies = Program(program.as_text() or "").find_copies({i: names[i] for i in store})
    faults = [f"{name} is copied by {how}" for name, how in copies.items()]
    if faults:
        name = getattr(fn, "__name__", "The function")
        raise AssertionError("\n".join([f"{name} copies the store:", *faults, _ADVICE]))


def _in_store(state: PyTree) -> list[bool]:
    """For each leaf, whether it holds a buffer's items."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Store))
    return [isinstance(node, Store) for node in nodes for _ in jax.tree.leaves(node)]
