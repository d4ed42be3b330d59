"""Tuning that only XLA's CPU backend gets. On an accelerator, each of these costs a kernel launch.

No result depends on which branch is taken.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.indexing import iota, peek
from jaxreplay._backend.versions import CPU_KEEPS_BARRIERS, barrier

T = TypeVar("T")
PyTree = Any

BLOCK = 512  # Rows. The work on a block grows with the square of this.


def on_cpu(tuned: Callable[[], T], plain: Callable[[], T]) -> T:
    """`tuned()` in a program that is compiled for a CPU, and `plain()` in any other."""
    return lax.platform_dependent(cpu=tuned, default=plain)


@jax.jit  # So that each shape is traced once.
def settle(values: Array) -> Array:
    """Leaves numbers as they are, but has XLA compute them only once, and in a loop of their own.

    It would fuse their computation into each use, and so repeat an index's for every element of a
    gathered row.
    """

    def windowed_sum() -> Array:
        # An older XLA drops barriers, but fuses nothing through this sum of a value and a zero.
        flat, zero = values.reshape(-1, 1), np.zeros((), values.dtype)
        sums = lax.reduce_window(flat, zero, lax.add, (1, 2), (1, 1), ((0, 0), (0, 1)))
        return sums.reshape(values.shape)

    if CPU_KEEPS_BARRIERS:
        return on_cpu(lambda: barrier(values), lambda: values)
    return on_cpu(windowed_sum, lambda: values)


def pin(values: Array) -> Array:
    """`settle` on every device, for what is read from an array that is then written.

    Otherwise XLA may repeat the read after the write, and have to copy the array.
    """
    return on_cpu(lambda: settle(values), lambda: barrier(values))


def pin_together(tree: T) -> T:
    """`pin` as one array, so a write that uses any leaf comes after the reads behind all of them.

    The leaves are flags, or numbers of 32 bits.
    """
    leaves, structure = jax.tree.flatten(tree)
    words = [x.astype(jnp.int32) if x.dtype == bool else x.view(jnp.int32) for x in leaves]
    pinned = pin(jnp.concatenate([each.ravel() for each in words]))
    parts = jnp.split(pinned, np.cumsum([x.size for x in leaves])[:-1])

    def restored(part: Array, like: Array) -> Array:
        return (part != 0 if like.dtype == bool else part.view(like.dtype)).reshape(like.shape)

    return jax.tree.unflatten(structure, map(restored, parts, leaves))


def pin_off_cpu(tree: T) -> T:
    """A barrier for reads that only an accelerator would fuse into a later write."""
    return on_cpu(lambda: tree, lambda: barrier(tree))


def chase(links: Array, longest: int) -> Array:
    """Where each index ends up when it follows `links` to one that links to itself.

    Each step doubles the distance covered, so paths of up to `longest` links take few steps.
    """

    def steps(unroll: bool) -> Array:
        count = max(longest - 1, 0).bit_length()
        return lax.fori_loop(0, count, lambda _, ends: peek(ends, ends), links, unroll=unroll)

    # Outside a loop, a CPU would compute each gather anew for both uses in the next.
    return on_cpu(lambda: steps(False), lambda: steps(True)) if longest > 1 else links


def in_blocks(
    step: Callable[..., tuple[T, PyTree]],
    carry: T,
    rows: PyTree,
    scan: Callable[..., Any] | None = None,
) -> Any:
    """`lax.scan` over blocks of rows, for a step whose result does not depend on their size.

    Such a step sorts and compares all pairs of rows, so a CPU is quickest with single ones. The
    last block is completed with copies of the last row: `step` also gets a flag for each real row.
    Another `scan` gets the large blocks on any device.
    """
    n = len(jax.tree.leaves(rows)[0])

    def run(size: int) -> tuple[T, PyTree]:
        def split(field: Array) -> Array:
            extra = jnp.repeat(field[-1:], -n % size, axis=0)
            return jnp.concatenate([field, extra]).reshape(blocks, size, *field.shape[1:])

        blocks = -(-n // size)
        real = (iota(blocks * size) < n).reshape(blocks, size)
        end, results = (scan or lax.scan)(
            lambda c, xs: step(c, *xs), carry, (jax.tree.map(split, rows), real)
        )
        return end, jax.tree.map(lambda field: jnp.reshape(field, -1)[:n], results)

    size = min(max(n, 1), BLOCK)
    return run(size) if scan else on_cpu(lambda: run(1), lambda: run(size))
