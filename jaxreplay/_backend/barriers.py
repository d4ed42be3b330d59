"""Barriers: functions that change no value, but keep XLA from reordering or repeating work.

XLA fuses a cheap computation into each of its uses. That hurts in two ways. A CPU recomputes an
index for every element of the row that it gathers. And a read that is repeated after a write
needs the old array, so XLA copies all of it. To *materialize* a value is to have it computed once,
and kept in memory. Each barrier costs a GPU a kernel launch, so use the weakest that works:

| Name                      | Acts on      | Use it for                                            |
|---------------------------|--------------|-------------------------------------------------------|
| `materialize_on_cpu`      | A CPU        | Indices that a gather would recompute.                |
| `materialize_off_cpu`     | Accelerators | A read that only they would fuse into a later write.  |
| `materialize`             | Every device | A read from an array that is then written.            |
| `materialize_together`    | Every device | Several reads, which must all precede the next write. |
| `..._together_off_cpu`    | Accelerators | The same, where a CPU keeps the order by itself.      |
| `true_after`              | Every device | A write that must follow a read which it does not use.|
| `SlotTable.after_finding` | Every device | The same, when the write is in a later call.          |
| `optimization_barrier`    | Every device | Only this file. It is XLA's own, for any JAX version. |

`tests/backend/test_in_place.py` checks that no large array is copied.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.cpu import on_cpu
from jaxreplay._backend.versions import CPU_KEEPS_BARRIERS, optimization_barrier

T = TypeVar("T")

# No node of a tree ends in this, since as a float it is a NaN. Nor does an entry start with it.
_IMPOSSIBLE_WORD = 0xFFFFFFFE


@jax.jit  # This way, each shape is traced once.
def materialize_on_cpu(values: Array) -> Array:
    """Returns the same numbers, which a CPU computes only once, and in a loop of their own."""

    def add_zero_in_a_window() -> Array:
        # An older XLA drops barriers, but fuses nothing through this sum of a value and a zero.
        column = values.reshape(-1, 1)
        zero = np.zeros((), values.dtype)
        padding = (0, 0), (0, 1)
        sums = lax.reduce_window(column, zero, lax.add, (1, 2), (1, 1), padding)
        return sums.reshape(values.shape)

    if CPU_KEEPS_BARRIERS:
        return on_cpu(lambda: optimization_barrier(values), lambda: values)
    return on_cpu(add_zero_in_a_window, lambda: values)


def materialize_off_cpu(tree: T) -> T:
    """Returns the same arrays, which an accelerator computes only once."""
    return on_cpu(lambda: tree, lambda: optimization_barrier(tree))


def materialize(values: Array) -> Array:
    """Returns the same numbers, which every device computes only once."""
    return on_cpu(lambda: materialize_on_cpu(values), lambda: optimization_barrier(values))


def materialize_together(tree: T) -> T:
    """Returns the same flags and 32-bit numbers, materialized as one array.

    A write that uses any of them then comes after the reads behind all of them.
    """
    leaves, structure = jax.tree.flatten(tree)
    words = [_as_words(leaf) for leaf in leaves]
    joined = materialize(jnp.concatenate([each.ravel() for each in words]))
    ends = np.cumsum([leaf.size for leaf in leaves])
    parts = jnp.split(joined, ends[:-1])
    return jax.tree.unflatten(structure, map(_from_words, parts, leaves))


def materialize_together_off_cpu(tree: T) -> T:
    """Returns the same flags and 32-bit numbers, which an accelerator computes in one launch."""
    return on_cpu(lambda: tree, lambda: materialize_together(tree))


def true_after(node: Array) -> Array:
    """Returns True, which XLA cannot foresee, from a tree's node or an entry's first word.

    A write that uses it comes after the reads that gave the node, so its array need not be copied.
    """
    last_word = lax.bitcast_convert_type(node.ravel()[-1], jnp.uint32)
    return last_word != jnp.uint32(_IMPOSSIBLE_WORD)


def _as_words(leaf: Array) -> Array:
    return leaf.astype(jnp.int32) if leaf.dtype == bool else leaf.view(jnp.int32)


def _from_words(words: Array, original: Array) -> Array:
    values = words != 0 if original.dtype == bool else words.view(original.dtype)
    return values.reshape(original.shape)
