"""Sends many arrays in one collective, since each costs a round trip between devices."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.numbers import bit_width
from jaxreplay._backend.versions import zero_tangent
from jaxreplay._common.pytrees import PyTree

Collective = Callable[[Array], Array]  # It only rearranges the first axis, across devices.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def in_one_collective(move: Collective, rows: PyTree) -> PyTree:
    """Returns `jax.tree.map(move, rows)`, by one call of `move` on the bytes of all fields."""
    fields, structure = jax.tree.flatten(rows)
    field_bytes = [_to_bytes(field) for field in fields]
    ends = list(itertools.accumulate(part.shape[1] for part in field_bytes))
    moved = move(jnp.concatenate(field_bytes, axis=1))
    parts = jnp.split(moved, ends[:-1], axis=1)
    return jax.tree.unflatten(structure, map(_from_bytes, parts, fields))


@in_one_collective.defjvp
def _move_tangents(move: Collective, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    def move_tangent(result: Array, tangent: Array) -> Array:
        if jnp.issubdtype(result.dtype, jnp.inexact):
            return move(tangent)
        return zero_tangent(result)

    results = in_one_collective(move, *primals)
    return results, jax.tree.map(move_tangent, results, *tangents)


def _to_bytes(field: Array) -> Array:
    """Returns uint8[n, bytes]: the first byte of every element, then the second ones, and so on.

    An element's bytes do not get an axis of their own, since a TPU would pad so short an axis.
    """
    field = field.reshape(len(field), math.prod(field.shape[1:]))
    if jnp.iscomplexobj(field):
        return jnp.concatenate([_to_bytes(field.real), _to_bytes(field.imag)], axis=1)
    if field.dtype == bool:
        return field.astype(jnp.uint8)
    bits = lax.bitcast_convert_type(field, f"uint{bit_width(field.dtype)}")
    higher_planes = [bits >> 8 * byte for byte in range(1, field.dtype.itemsize)]
    return jnp.concatenate([plane.astype(jnp.uint8) for plane in [bits, *higher_planes]], axis=1)


def _from_bytes(packed: Array, original: Array) -> Array:
    """Returns what `_to_bytes` packed, as rows with the dtype and shape of the `original`'s."""
    if jnp.iscomplexobj(original):
        real, imaginary = jnp.split(packed, 2, axis=1)
        return lax.complex(_from_bytes(real, original.real), _from_bytes(imaginary, original.real))
    shape = (len(packed), *original.shape[1:])
    if original.dtype == bool:
        return packed.astype(bool).reshape(shape)
    unsigned = f"uint{bit_width(original.dtype)}"
    planes = jnp.split(packed, original.dtype.itemsize, axis=1)
    bits, *higher_planes = (plane.astype(unsigned) for plane in planes)
    for byte, plane in enumerate(higher_planes, start=1):
        bits |= plane << 8 * byte
    return lax.bitcast_convert_type(bits, original.dtype).reshape(shape)
