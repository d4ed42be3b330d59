"""Arithmetic that gives the same result on every device, in few kernels."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxreplay._backend.cpu import BLOCK, on_cpu


def bit_width(dtype: DTypeLike) -> int:
    """Returns the bits of a real number, which for an int4 are fewer than its `itemsize` tells."""
    limits = jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo
    return limits(dtype).bits


def flush(values: Array) -> Array:
    """Subnormal floats as 0. A CPU and a TPU compute with them so, and a GPU does not."""
    tiny = jnp.finfo(jnp.promote_types(values.dtype, jnp.float32)).tiny
    return jnp.where(jnp.abs(values) < float(tiny), 0, values)


def is_negative(values: Array) -> Array:
    """Whether float32 values are below 0. By their bits, so also if they are subnormal."""
    return lax.bitcast_convert_type(values, jnp.uint32) > jnp.uint32(2**31)


def count(flags: Array, axis: int | None = None) -> Array:
    """How many flags are set."""
    return jnp.sum(flags, axis, dtype=jnp.int32)


@jax.jit
def ranks(flags: Array) -> Array:
    """How many flags are set before each one."""
    n = len(flags)

    def running() -> Array:
        return jnp.cumsum(flags, dtype=jnp.int32) - flags.astype(jnp.int32)

    def by_pairs() -> Array:  # One kernel, where a GPU would repeat a running sum for each use.
        return count(jnp.tri(n, k=-1, dtype=bool) & flags[None], axis=1)

    return on_cpu(running, by_pairs) if 1 < n <= BLOCK else running()
