"""Joins the small arrays of a state into one, since each costs a compiled call microseconds."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.jit import compiled

Specs = tuple[jax.ShapeDtypeStruct | None, ...]  # For each array, its shape if it is joined.

_SMALL = 64  # Elements. The counters, the ends of a ring and the top of a tree have fewer.
_JOINED_DTYPES = "bool", "int32", "uint32", "float32"


def specs_of(arrays: list[Array]) -> Specs:
    """Returns which of a state's arrays are small enough to be joined."""

    def spec(array: Array) -> jax.ShapeDtypeStruct | None:
        is_joined = array.size <= _SMALL and array.dtype.name in _JOINED_DTYPES
        return jax.ShapeDtypeStruct(array.shape, array.dtype) if is_joined else None

    return tuple(map(spec, arrays))


def pack(arrays: list[Array], specs: Specs | None) -> list[Array]:
    """Returns the large arrays as they are, and then one with the bits of all the small ones."""
    if specs is None:
        return arrays
    large = [array for array, spec in zip(arrays, specs, strict=True) if spec is None]
    small = [array for array, spec in zip(arrays, specs, strict=True) if spec is not None]
    return [*large, _join(small)]


def unpack(packed: list[Array], specs: Specs | None) -> list[Array]:
    """Returns the arrays that `pack` was given."""
    if specs is None:
        return packed
    large = iter(packed[:-1])
    small = iter(_split(packed[-1], specs=specs))
    return [next(large if spec is None else small) for spec in specs]


@compiled()
def _join(arrays: list[Array]) -> Array:
    words = [x.astype(jnp.uint32) if x.dtype == bool else x.view(jnp.uint32) for x in arrays]
    return jnp.concatenate([each.ravel() for each in words])


@compiled("specs")
def _split(words: Array, *, specs: Specs) -> list[Array]:
    arrays = []
    start = 0
    for spec in specs:
        if spec is not None:
            own = words[start : start + spec.size].reshape(spec.shape)
            arrays.append(own != 0 if spec.dtype == bool else own.view(spec.dtype))
            start += spec.size
    return arrays
