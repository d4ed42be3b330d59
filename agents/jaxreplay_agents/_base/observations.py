"""An observation is one array, or a dict of observations. These functions handle both alike."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import Observation, ObservationSpec
from jaxreplay_agents._base.errors import InputError

# The shape of an observation's array, or a dict with the shape of each of its fields.
Shape = tuple[int, ...] | dict[str, "Shape"]


def shape_of(obs: ObservationSpec, *, skip: int = 0) -> Shape:
    """Returns the shape of each array, without its first `skip` axes."""
    if isinstance(obs, Mapping):
        return {name: shape_of(obs[name], skip=skip) for name in sorted(obs)}
    return tuple(obs.shape[skip:])


def map_shapes(function: Callable[[tuple[int, ...]], object], shape: Shape) -> PyTree:
    """Returns the function's result for each array's shape, in the structure of the observation."""
    if isinstance(shape, dict):
        return {name: map_shapes(function, field) for name, field in shape.items()}
    return function(tuple(shape))


def array_shapes(shape: Shape) -> list[tuple[int, ...]]:
    """Returns the shapes of an observation's arrays, in the order of their names."""
    return jax.tree.leaves(shape, is_leaf=lambda each: isinstance(each, tuple))


def arrays_in(obs: Observation) -> list[Any]:
    """Returns an observation's arrays in the order of their names, even from an `OrderedDict`."""
    if isinstance(obs, Mapping):
        return [array for name in sorted(obs) for array in arrays_in(obs[name])]
    return jax.tree.leaves(obs)


def cast_exactly(name: str, values: npt.ArrayLike, dtype: npt.DTypeLike) -> np.ndarray:
    """Returns a copy of the values in `dtype`. Raises if one changes, unless that is a float."""
    given = np.asarray(values)
    holds_whole_numbers = np.dtype(dtype).kind in "biu"
    if given.dtype == dtype or not holds_whole_numbers:
        return np.array(given, dtype)
    with np.errstate(invalid="ignore"):
        cast = given.astype(dtype)
    changed = cast != given
    if changed.any():
        raise InputError(
            f"{name} has the value {given[changed][0]:g}, but the environment's space is of "
            f"{np.dtype(dtype)}, which cannot hold that."
        )
    return cast


def flatten(batch: Observation) -> jax.Array:
    """Returns a batch as float32[batch, features], with fields in the order of their names."""
    fields = arrays_in(batch)
    return jnp.hstack([jnp.asarray(field, jnp.float32).reshape(len(field), -1) for field in fields])
