"""Sends many arrays in one collective, since each costs a round trip between devices."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.numbers import bit_width
from jaxreplay._backend.versions import zero_tangent

PyTree = Any


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def at_once(move: Callable[[Array], Array], rows: PyTree) -> PyTree:
    """`jax.tree.map(move, rows)` by one call, for a `move` that only rearranges the first axis."""
    fields, structure = jax.tree.flatten(rows)
    packed = list(map(_to_bytes, fields))
    ends = list(itertools.accumulate(part.shape[1] for part in packed))
    parts = jnp.split(move(jnp.concatenate(packed, axis=1)), ends[:-1], axis=1)
    return jax.tree.unflatten(structure, map(_from_bytes, parts, fields))


@at_once.defjvp
def _move_tangents(move: Callable[[Array], Array], primals: Any, tangents: Any) -> Any:
    def moved(result: Array, tangent: Array) -> Any:
        if jnp.issubdtype(result.dtype, jnp.inexact):
            return move(tangent)
        return zero_tangent(result)

    results = at_once(move, *primals)
    return results, jax.tree.map(moved, results, *tangents)


def _to_bytes(field: Array) -> Array:
    """uint8[n, ...]: every element's first byte, then the second ones. A TPU pads a short axis."""
    field = field.reshape(len(field), math.prod(field.shape[1:]))
    if jnp.iscomplexobj(field):
        return jnp.concatenate([_to_bytes(field.real), _to_bytes(field.imag)], axis=1)
    if field.dtype == bool:
        return field.astype(jnp.uint8)
    bits = lax.bitcast_convert_type(field, f"uint{bit_width(field.dtype)}")
    planes = [bits >> 8 * i if i else bits for i in range(field.dtype.itemsize)]
    return jnp.concatenate([plane.astype(jnp.uint8) for plane in planes], axis=1)


def _from_bytes(packed: Array, like: Array) -> Array:
    if jnp.iscomplexobj(like):
        return lax.complex(*(_from_bytes(half, like.real) for half in jnp.split(packed, 2, axis=1)))
    shape = (len(packed), *like.shape[1:])
    if like.dtype == bool:
        return packed.astype(bool).reshape(shape)
    unsigned = f"uint{bit_width(like.dtype)}"
    bits, *higher = (plane.astype(unsigned) for plane in jnp.split(packed, like.dtype.itemsize, 1))
    for i, plane in enumerate(higher, 1):
        bits |= plane << 8 * i
    return lax.bitcast_convert_type(bits, like.dtype).reshape(shape)
