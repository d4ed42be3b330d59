"""Loops that are compiled one way for a CPU, and another for an accelerator.

No result depends on which way is taken.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import PyTree

T = TypeVar("T")
Scan = Callable[..., tuple[PyTree, PyTree]]  # It is called as `lax.scan` is.

BLOCK = 512  # Rows. The work on a block grows with the square of this.


def on_cpu(for_cpu: Callable[[], T], for_others: Callable[[], T]) -> T:
    """Returns `for_cpu()` in a program that is compiled for a CPU, and otherwise `for_others()`."""
    return lax.platform_dependent(cpu=for_cpu, default=for_others)


def pointer_jump(links: Array, longest_path: int) -> Array:
    """Returns where each index ends up, if it follows `links` to an index that links to itself.

    Each step doubles the distance that is covered, so it takes log2(longest_path) steps.
    """
    if longest_path <= 1:
        return links
    num_steps = (longest_path - 1).bit_length()

    def jump(_: Array, ends: Array) -> Array:
        return gather_clip(ends, ends)

    def jump_to_ends(*, unroll: bool) -> Array:
        return lax.fori_loop(0, num_steps, jump, links, unroll=unroll)

    # Outside a loop, a CPU would compute each gather anew for both of its uses in the next.
    return on_cpu(lambda: jump_to_ends(unroll=False), lambda: jump_to_ends(unroll=True))


def scan_in_blocks(
    step: Callable[[T, PyTree, Array], tuple[T, PyTree]],
    carry: T,
    rows: PyTree,
    scan: Scan | None = None,
) -> tuple[T, PyTree]:
    """Runs `step(carry, block, is_real)` on blocks of rows. Returns the carry and all results.

    The step gives one result for each row, and must not depend on the size of the blocks. Such a
    step sorts and compares all pairs of rows, so a CPU is quickest with single rows. The last block
    is padded with copies of the last row, on which `is_real` is false.

    Args:
        scan: Takes the place of `lax.scan`, and gets the large blocks on any device.
    """
    n = len(jax.tree.leaves(rows)[0])

    def run(block_size: int) -> tuple[T, PyTree]:
        num_blocks = ceil_div(n, block_size)

        def split(field: Array) -> Array:
            padding = jnp.repeat(field[-1:], -n % block_size, axis=0)
            padded = jnp.concatenate([field, padding])
            return padded.reshape(num_blocks, block_size, *field.shape[1:])

        def join(field: Array) -> Array:
            return jnp.reshape(field, -1)[:n]

        def step_on_pair(carry: T, block_and_flags: tuple[PyTree, Array]) -> tuple[T, PyTree]:
            return step(carry, *block_and_flags)

        is_real = (iota(num_blocks * block_size) < n).reshape(num_blocks, block_size)
        blocks = jax.tree.map(split, rows)
        last_carry, results = (scan or lax.scan)(step_on_pair, carry, (blocks, is_real))
        return last_carry, jax.tree.map(join, results)

    large_block = min(max(n, 1), BLOCK)
    if scan is not None:
        return run(large_block)
    return on_cpu(lambda: run(1), lambda: run(large_block))
