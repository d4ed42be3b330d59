"""Gathers and scatters that mask by index, and never wrap a negative index around.

A write is masked by giving its row an index that is out of range, since `lax.cond` around the
write would copy the array under `vmap`. Two such indices have names:

| Name       | Value      | Is used                                                             |
|------------|------------|---------------------------------------------------------------------|
| `NO_INDEX` | -1         | Within one function, for any array: no array has that index.        |
| `no_slot`  | `capacity` | Wherever slot numbers are passed on or stored. It sorts after every |
|            |            | slot, and a storage keeps a row of zeros there for it to read.      |

`no_slot` depends on the buffer, so it is a property of each class that knows the capacity.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.versions import at

NO_INDEX = -1

Indices = ArrayLike | tuple[ArrayLike, ...]  # For the first axis, or for each of several.


def gather_fill(array: Array, index: Indices) -> Array:
    """Returns `array[index]`, with zeros where the index is negative or past the end."""
    return at(array, index, "get", mode="fill", fill_value=0)


def gather_clip(array: Array, index: Indices) -> Array:
    """Returns `array[index]`, with any row where the index is out of range. This is cheaper."""
    return at(array, index, "get", mode="clip")


def scatter_drop(array: Array, index: Indices, values: ArrayLike, *, unique: bool = False) -> Array:
    """Returns the array with `values` at `index`. A row whose index is out of range is dropped.

    Rows with the same index must have the same value, since a GPU keeps any one of them. `unique`
    promises that no index in range occurs twice, which lets an accelerator write them in parallel.
    """
    num_rows = jnp.size(jax.tree.leaves(index)[0])
    if unique and num_rows > 1:
        index = _make_dropped_rows_unique(index, len(array))
    return at(array, index, "set", values, mode="drop", unique_indices=unique)


def scatter_largest(array: Array, index: Indices, values: Array) -> Array:
    """Returns what `scatter_drop` does, but of rows with the same index, the largest value wins."""
    with_any_value = scatter_drop(array, index, values)
    return at(with_any_value, index, "max", values, mode="drop")


def is_last_occurrence(index: Array) -> Array:
    """Returns bool[n], which marks the rows whose index no later row has."""
    n = len(index)
    sorted_index, row = lax.sort((index, iota(n)), num_keys=1, is_stable=True)
    differs_from_next = sorted_index != jnp.roll(sorted_index, -1)
    is_last = differs_from_next | (iota(n) == n - 1)
    any_flags = index < 0  # Every one of these is overwritten.
    return scatter_drop(any_flags, row, is_last, unique=True)


def previous_occurrence(index: Array) -> Array:
    """Returns int32[n]: the last earlier row that has each row's index, or `NO_INDEX`."""
    n = len(index)
    sorted_index, row = lax.sort((index, iota(n)), num_keys=1, is_stable=True)
    repeats = (sorted_index == jnp.roll(sorted_index, 1)) & (iota(n) > 0)
    previous_row = jnp.where(repeats, jnp.roll(row, 1), NO_INDEX)
    return scatter_drop(row, row, previous_row, unique=True)


def iota(n: int) -> Array:
    """Returns 0 to n - 1, as int32 even when 64-bit types are on."""
    return jnp.arange(n, dtype=jnp.int32)


def _make_dropped_rows_unique(index: Indices, length: int) -> Indices:
    """Gives each dropped row a negative index of its own, since XLA wants those unique too."""
    axes = index if isinstance(index, tuple) else (index,)
    first_axis, *other_axes = jnp.broadcast_arrays(*axes)
    distinct_negatives = NO_INDEX - iota(first_axis.size).reshape(first_axis.shape)
    is_in_range = (first_axis >= 0) & (first_axis < length)
    return jnp.where(is_in_range, first_axis, distinct_negatives), *other_axes
