"""Gathers and scatters that mask by index, and never wrap a negative one around."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.versions import at


def take(array: Array, index: Any) -> Array:
    """`array[index]`, with zeros where the index is negative or past the end."""
    return at(array, index, "get", mode="fill", fill_value=0)


def peek(array: Array, index: Any) -> Array:
    """A cheaper `take`, for when it does not matter which row an index out of range reads."""
    return at(array, index, "get", mode="clip")


def put(array: Array, index: Any, values: ArrayLike, *, unique: bool = False) -> Array:
    """`array[index] = values`, less the rows whose index is negative or past the end.

    This is how every write is masked: `lax.cond` around one would copy the array under `vmap`.
    Rows with the same index must have the same value, since a GPU keeps any one of them. `unique`
    promises that no index in range occurs twice, which lets an accelerator write them in parallel.
    """
    if unique and jnp.size(jax.tree.leaves(index)[0]) > 1:
        # XLA wants the promise of dropped rows too, so each gets its own index.
        first, *rest = jnp.broadcast_arrays(*(index if isinstance(index, tuple) else (index,)))
        spare = -1 - iota(first.size).reshape(first.shape)
        index = jnp.where((first >= 0) & (first < len(array)), first, spare), *rest
    return at(array, index, "set", values, mode="drop", unique_indices=unique)


def put_largest(array: Array, index: Any, values: Array) -> Array:
    """`put`, where the largest value wins among rows with the same index."""
    return at(put(array, index, values), index, "max", values, mode="drop")


def is_last(index: Array) -> Array:
    """bool[n]: the rows whose index no later row has. Only those may be written."""
    n = len(index)
    ordered, row = lax.sort((index, iota(n)), num_keys=1, is_stable=True)
    last = (ordered != jnp.roll(ordered, -1)) | (iota(n) == n - 1)
    return put(index < 0, row, last, unique=True)


def iota(n: int) -> Array:
    """0 to n - 1, as int32 even when 64-bit types are on."""
    return jnp.arange(n, dtype=jnp.int32)
