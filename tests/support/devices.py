"""Runs on a CPU what another device would, with the habits of that device that a CPU lacks."""

import contextlib
import importlib.util
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import make_user_context
from jax import lax
from jax._src.lax import slicing

from jaxreplay._backend import library

# JAX keeps traces apart by this, so none leaks into another test.
_PLATFORM = make_user_context(None)
_NO_KERNELS = make_user_context(False)
_scatter = slicing.scatter

HAS_TPU, HAS_GPU = map(importlib.util.find_spec, ["libtpu", "jax_cuda12_plugin"])
tpu, gpu = (
    pytest.mark.skipif(not has, reason="needs the accelerators extra") for has in (HAS_TPU, HAS_GPU)
)
TARGETS = [None, pytest.param("tpu-v5e", marks=tpu), pytest.param("h100", marks=gpu)]

needs_kernels = pytest.mark.skipif(library.why_unusable() is not None, reason="needs the kernels")


def kernels_in(lowered):
    """The names of the C++ kernels that a lowered program calls."""
    return set(re.findall(rf"custom_call @{library.PREFIX}(\w+)", lowered.as_text()))


@contextlib.contextmanager
def without_kernels():
    """Lowers to the JAX code, as an accelerator does, and a CPU under `JAXREPLAY_KERNELS=0`."""
    with _NO_KERNELS(True), mock.patch.object(library, "why_unusable", return_value="of a test"):
        yield


@contextlib.contextmanager
def as_if_on(platform):
    """Takes that platform's branches. Scatters go backwards, and a false `unique_indices` hurts."""
    if platform == "cpu":
        yield
        return

    def choose(*args, default=None, **branches):
        return branches.get(platform, default)(*args)

    with (
        _PLATFORM(platform),
        without_kernels(),
        mock.patch.object(lax, "platform_dependent", choose),
        mock.patch.object(slicing, "scatter", _hostile_scatter),
        mock.patch.object(lax, "scatter", _hostile_scatter),  # An older JAX looks here.
    ):
        yield


def _hostile_scatter(array, index, rows, numbers, **options):
    if options.get("unique_indices") and index.size:
        flat = index.reshape(-1, index.shape[-1])
        ordered = jnp.stack(lax.sort(tuple(flat.T), num_keys=flat.shape[1]), axis=1)
        repeats = (ordered[1:] == ordered[:-1]).all(axis=1).any()
        array = jnp.where(repeats, jnp.ones_like(array), array)
    batch = [axis for axis in range(rows.ndim) if axis not in numbers.update_window_dims]
    index, rows = jnp.flip(index, range(index.ndim - 1)), jnp.flip(rows, batch)
    return _scatter(array, index, rows, numbers, **options)


@contextlib.contextmanager
def keeping_subnormals():
    """Does the arithmetic in NumPy, which like a GPU does not flush them. It is slow."""
    names = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}
    names |= {"max": "maximum", "min": "minimum", "exp": "exp", "eq": "equal", "ne": "not_equal"}
    names |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}

    def in_numpy(usual, operation):
        def run(*values, **params):
            if any(np.asarray(value).dtype != np.float32 for value in values):
                return usual(*values, **params)
            with np.errstate(all="ignore"):
                return jax.device_put(np.asarray(operation(*map(np.asarray, values))))

        return run

    with contextlib.ExitStack() as stack:
        stack.enter_context(as_if_on("cuda"))
        stack.enter_context(jax.disable_jit())
        for ours, numpys in names.items():
            primitive = getattr(lax, f"{ours}_p")
            run = in_numpy(primitive.impl, getattr(np, numpys))
            stack.enter_context(mock.patch.object(primitive, "impl", run))
        yield
