"""Operations that treat every array of a pytree alike."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._common.pytrees import PyTree

T = TypeVar("T")


def tree_where(condition: jax.Array, if_true: T, if_false: T) -> T:
    """Returns one of two pytrees of the same structure, by a scalar condition."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def tree_index(tree: T, index: int | slice | np.ndarray | jax.Array) -> T:
    """Returns `array[index]` for each array of the pytree."""
    return jax.tree.map(lambda array: array[index], tree)


def count_rows(tree: PyTree) -> int:
    """Returns the length of the leading axis that all arrays of the pytree share."""
    return len(jax.tree.leaves(tree)[0])
