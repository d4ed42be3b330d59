"""Arithmetic that gives the same result on every device, in few kernels."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxreplay._backend.cpu import BLOCK, on_cpu

_BITS_OF_NEGATIVE_ZERO = 2**31


def bit_width(dtype: DTypeLike) -> int:
    """Returns the bits of a real number, which for an int4 are fewer than its `itemsize` tells."""
    limits = jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo
    return limits(dtype).bits


def zero_subnormals(values: Array) -> Array:
    """Returns floats with the subnormal ones as 0. A CPU and a TPU do this anyway, a GPU not."""
    smallest_normal = jnp.finfo(jnp.promote_types(values.dtype, jnp.float32)).tiny
    return jnp.where(jnp.abs(values) < float(smallest_normal), 0, values)


def is_negative(values: Array) -> Array:
    """Returns whether float32 values are below 0. It goes by their bits, so subnormals count."""
    return lax.bitcast_convert_type(values, jnp.uint32) > jnp.uint32(_BITS_OF_NEGATIVE_ZERO)


def count(flags: Array, axis: int | None = None) -> Array:
    """Returns how many flags are set, as int32."""
    return jnp.sum(flags, axis, dtype=jnp.int32)


@jax.jit
def count_before(flags: Array) -> Array:
    """Returns int32[n]: how many flags are set before each one. So it numbers the set ones."""
    n = len(flags)

    def by_running_sum() -> Array:
        return jnp.cumsum(flags, dtype=jnp.int32) - flags.astype(jnp.int32)

    def by_all_pairs() -> Array:
        # This is one kernel, where a GPU would repeat a running sum for each use.
        is_earlier = jnp.tri(n, k=-1, dtype=bool)
        return count(is_earlier & flags[None], axis=1)

    if 1 < n <= BLOCK:
        return on_cpu(by_running_sum, by_all_pairs)
    return by_running_sum()
