"""Samples several batches in one call, for an `n` that is a tuple."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.jit import compiled
from jaxreplay._base.batch import Batch
from jaxreplay._base.checks import Shape
from jaxreplay._buffers.engine import Router
from jaxreplay._common.pytrees import PyTree
from jaxreplay._parts.sampler_base import Sampler

SampleMethod = Callable[..., Batch]  # A method of an engine's class that is called as `sample` is.


def sample_shaped(
    engine: Router,
    state: PyTree,
    key: Array | None,
    by: Sampler | None,
    *,
    shape: Shape,
    replace: bool,
    method: SampleMethod | None = None,
) -> Batch:
    """Returns a batch whose fields lead with `shape`. Each slice of the last axis is one sample.

    Args:
        method: What samples one slice. By default it is the engine's `sample`.
    """
    method = method or type(engine).sample
    if len(shape) == 1:
        return method(engine, state, key, by, n=shape[0], replace=replace)
    return _sample_slices(engine, state, key, by, shape=shape, replace=replace, method=method)


@compiled("shape", "replace", "method")
def _sample_slices(
    engine: Router,
    state: PyTree,
    key: Array | None,
    by: Sampler | None,
    *,
    shape: Shape,
    replace: bool,
    method: SampleMethod,
) -> Batch:
    leading_axes = shape[:-1]

    def sample_slice(key: Array | None) -> Batch:
        return method(engine, state, key, by, n=shape[-1], replace=replace)

    def repeat(field: Array) -> Array:
        return jnp.broadcast_to(field, (*leading_axes, *field.shape))

    if key is None:  # An ordered sampler gives the same batch every time.
        return jax.tree.map(repeat, sample_slice(None))

    sample_all: Callable[[Array], Batch] = sample_slice
    for _ in leading_axes:
        # A draw without replacement works on a copy of the tree. `vmap` would hold all at once.
        sample_all = jax.vmap(sample_all) if replace else functools.partial(lax.map, sample_all)
    return sample_all(jax.random.split(key, leading_axes))
