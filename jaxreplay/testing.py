"""Checks that users can run on their own loops."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax

from jaxreplay._backend import targets
from jaxreplay._backend.copies import find_copies
from jaxreplay._backend.hlo import Program
from jaxreplay._backend.versions import require
from jaxreplay._base import checks
from jaxreplay._base.items import field_names
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.device import DeviceStorage

__all__ = ["CompileReport", "assert_in_place", "compile_report"]

Target = Literal["tpu-v5e", "h100"] | None

_ADVICE = """\
The usual causes, and what to write instead:
- lax.cond under vmap, lax.select or jnp.where, over a state. Branch on your learner alone, and pass
  the condition to the buffer: update_priorities(state, ids, errors, mask=ready).
- A sample or pop before an add in the same step. Add first, or act with the updated parameters.
- The old state is used after a method has returned a new one.
- For a tree: a weighted sample with replace=False, or one whose ids the step does not update."""


@dataclass(frozen=True)
class CompileReport:
    """What a compiled function needs of a device. It fits if the two sizes do together."""

    held_bytes: int  # Its arguments and the results that do not take their place, with padding.
    temporary_bytes: int
    copies: dict[str, str]  # Each watched array that is copied, and the operation that does it.


def compile_report(
    fn: Callable[..., Any], state: PyTree, *args: PyTree, target: Target = "tpu-v5e"
) -> CompileReport:
    """Compiles `fn(state, *args)` for a chip, with `state` donated, and reports on its memory.

    Nothing runs and nothing is donated, so `jax.eval_shape` results will do. `state` is a buffer's
    state, or any pytree with such states in it. Their items, their slots' metadata and the leaves
    of their trees are watched; if it has none, its largest arrays are.

    Args:
        target: "tpu-v5e" or "h100" for one such chip, which this machine need not have. They need
            the `accelerators` extra, and JAX 0.10.2 or later. None for the devices that the
            arguments are on.

    Raises:
        jax.errors.JaxRuntimeError: The TPU's compiler finds that the program does not fit.
        RuntimeError: The compiled program cannot be read.

    >>> buffer = jxr.uniform(1000)
    >>> state, items = buffer.init(jnp.zeros(4)), jnp.ones((8, 4))
    >>> jxr.testing.compile_report(buffer.add, state, items, target=None).copies
    {}
    """
    watched = _watched(state)
    if target is not None:
        checks.choice("target", target, *targets.TARGETS)
        require(jax, "0.10.2", f'target="{target}"')
        state, args = _placed((state, args), target)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        program = jax.jit(fn, donate_argnums=0, keep_unused=True).lower(state, *args).compile()
    parsed = Program(program.as_text() or "")
    memory: Any = program.memory_analysis()
    # For a program from its persistent cache, an older JAX reports no aliases.
    aliased = memory.alias_size_in_bytes or parsed.aliased_bytes
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - aliased
    return CompileReport(held, memory.temp_size_in_bytes, find_copies(parsed, watched))


def assert_in_place(
    fn: Callable[..., Any], state: PyTree, *args: PyTree, target: Target = None
) -> None:
    """Fails if `fn(state, *args)`, compiled with `state` donated, copies a buffer's large arrays.

    The arguments are those of `compile_report`, but by default it compiles for the local device.
    Use realistic sizes: XLA may copy a small array where it would not copy a large one.

    >>> buffer = jxr.uniform(1000)
    >>> jxr.testing.assert_in_place(buffer.add, buffer.init(jnp.zeros(4)), jnp.ones((8, 4)))
    """
    copies = compile_report(fn, state, *args, target=target).copies
    if faults := [f"{name} is copied by {how}" for name, how in copies.items()]:
        name = getattr(fn, "__name__", "The function")
        raise AssertionError("\n".join([f"{name} copies the store:", *faults, _ADVICE]))


def _watched(state: PyTree) -> dict[int, str]:
    """Returns the name of each array to watch, by its number among the leaves."""
    sizes = [getattr(leaf, "size", 0) for leaf in jax.tree.leaves(state)]
    if not any(sizes):
        raise ValueError(f"state must hold arrays, but is {state!r}.")
    numbered_state = jax.tree.unflatten(jax.tree.structure(state), range(len(sizes)))
    numbers = [number for number in _large_buffer_leaves(numbered_state) if sizes[number]]
    if not numbers:  # It holds no buffer's state.
        numbers = [number for number, size in enumerate(sizes) if size == max(sizes)]
    names = field_names(state, "state")
    return {number: names[number] for number in numbers}


def _large_buffer_leaves(tree: PyTree) -> list[Any]:
    """Returns the leaves that stand for buffers' items, entries, and the leaves of their trees."""
    leaves: list[Any] = []
    for node in jax.tree.leaves(
        tree, is_leaf=lambda node: isinstance(node, DeviceStorage | SlotTable)
    ):
        if isinstance(node, DeviceStorage):
            leaves += node.arrays
        elif isinstance(node, SlotTable):
            leaves.append(node.entries)
            for nodes in node.trees.values():
                leaves += nodes.lower[:1]
    return leaves


def _placed(values: PyTree, target: str) -> PyTree:
    """Returns the shapes and dtypes of `values`, as if they were on the target."""
    for leaf in jax.tree.leaves(values):
        sharding = getattr(leaf, "sharding", None)
        if sharding and sharding.num_devices > 1:
            raise ValueError(
                f"A target is one chip, but an argument lies on {sharding.num_devices} devices. "
                "Check one shard's buffer, or pass target=None."
            )
    sharding = jax.sharding.make_single_device_sharding(targets.devices(target)[0])
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type),
        jax.eval_shape(lambda given: given, values),
    )
