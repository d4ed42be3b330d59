"""An observation is one array, or a dict of observations. These handle both alike."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay_agents._base.errors import InputError

Shape = tuple[int, ...] | dict[str, "Shape"]


def shape_of(obs: Any, *, skip: int = 0) -> Shape:
    """The shape of each array, less its first `skip` axes."""
    if isinstance(obs, Mapping):
        return {name: shape_of(obs[name], skip=skip) for name in sorted(obs)}
    return tuple(obs.shape[skip:])


def for_shapes(make: Callable[[tuple[int, ...]], Any], shape: Shape) -> Any:
    """What `make` gives for each array's shape, in the structure of the observation."""
    if isinstance(shape, dict):
        return {name: for_shapes(make, each) for name, each in shape.items()}
    return make(tuple(shape))


def array_shapes(shape: Shape) -> list[tuple[int, ...]]:
    return jax.tree.leaves(shape, is_leaf=lambda each: isinstance(each, tuple))


def arrays_in(obs: Any) -> list[Any]:
    """Returns the arrays in the order of their names, even from an `OrderedDict`."""
    if isinstance(obs, Mapping):
        return [array for name in sorted(obs) for array in arrays_in(obs[name])]
    return jax.tree.leaves(obs)


def cast_exactly(name: str, values: Any, dtype: Any) -> np.ndarray:
    """Returns a copy in `dtype`. Only a float may round: other values must stay as they are."""
    given = np.asarray(values)
    if given.dtype == dtype or np.dtype(dtype).kind not in "biu":
        return np.array(given, dtype)
    with np.errstate(invalid="ignore"):
        cast = given.astype(dtype)
    if (changed := cast != given).any():
        raise InputError(
            f"{name} has the value {given[changed][0]:g}, but the environment's space is of "
            f"{np.dtype(dtype)}, which cannot hold that."
        )
    return cast


def count_rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def flatten(batch: Any) -> jax.Array:
    """float32[batch, features], with a dict's fields in the order of their names."""
    fields = arrays_in(batch)
    return jnp.hstack([jnp.asarray(field, jnp.float32).reshape(len(field), -1) for field in fields])
