"""The seam between JAX code and the C++ kernels in `native/`, which do the same work on a CPU.

A call is traced as one primitive, which holds both a kernel's name and its *reference* in JAX.
Lowering picks one of them, so the reference is traced only where it is used: on an accelerator,
across devices, in an export, under differentiation, or without the library.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxreplay._backend import library, versions
from jaxreplay._backend.jit import vary
from jaxreplay._common.pytrees import PyTree


def run_kernel(
    name: str,
    reference: Callable[..., Sequence[PyTree]],
    *,
    sizes: Sequence[int] = (),
    updated: Sequence[PyTree] = (),
    inputs: Sequence[PyTree],
    results: Sequence[PyTree] = (),
    is_lookup: bool = False,
) -> list[PyTree]:
    """Returns `reference(*updated, *inputs)`, which on a CPU the named kernel computes.

    That is a list: the new `updated` arrays, which the kernel writes in place, and then arrays with
    the shapes and dtypes of `results`. The kernel gets the `sizes`, and all leaves in order.
    The reference must not close over arrays.

    Args:
        is_lookup: Whether the last input is an index of any shape, with which each result leads.
    """
    arguments, argument_structure = jax.tree.flatten([*updated, *inputs])
    outputs, output_structure = jax.tree.flatten([*updated, *results])

    def on_leaves(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(reference(*jax.tree.unflatten(argument_structure, leaves)))

    call = Call(
        name,
        on_leaves,
        tuple(sizes),
        num_updated=len(jax.tree.leaves(updated)),
        outputs=tuple(array_spec(output.shape, output.dtype) for output in outputs),
        is_lookup=is_lookup,
    )
    arrays = [jnp.asarray(argument) for argument in arguments]
    return jax.tree.unflatten(output_structure, _bind(call, arrays))


def array_spec(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Returns the shape and dtype of a result, to stand where a pytree has that array."""
    return ShapeDtypeStruct(shape, dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """The static part of a kernel's call, which is all but its arrays."""

    name: str
    reference: Callable[..., list[Array]]
    sizes: tuple[int, ...]
    num_updated: int  # How many of the first arguments are updated in place.
    outputs: tuple[ShapeDtypeStruct, ...]
    is_lookup: bool
    # For each `vmap` around the call, from the outermost on: its size, and a bit for each argument
    # that it maps over.
    vmaps: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return self.name


def _bind(call: Call, arguments: Sequence[Array]) -> list[Array]:
    if any(map(versions.explicit_sharding, arguments)):
        # Only the reference can tell how its results are split.
        return _run_reference(*arguments, call=call)
    return _kernel_p.bind(*vary(arguments, like=arguments), call=call)


def _run_reference(*arguments: Array, call: Call) -> list[Array]:
    with jax.numpy_dtype_promotion("standard"):
        return call.reference(*arguments)


def _output_types(first: Any, *_: Any, call: Call) -> list[Any]:
    return [versions.type_like(first, output) for output in call.outputs]


def _map_over(
    arguments: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    """Handles `vmap`. One call serves all instances, and what they share is not copied."""
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    all_leading = [0] * len(call.outputs)
    if any(map(versions.explicit_sharding, arguments)):
        reference = jax.vmap(functools.partial(_run_reference, call=call), tuple(axes))
        return reference(*arguments), all_leading

    *tables, index = arguments
    *table_axes, index_axis = axes
    shares_tables = not call.vmaps and all(axis is None for axis in table_axes)
    if call.is_lookup and shares_tables and index_axis is not None:
        # The instances are then just more rows of one lookup, which is far quicker.
        outputs = tuple(array_spec((size, *each.shape), each.dtype) for each in call.outputs)
        index = jnp.moveaxis(index, index_axis, 0)
        return _bind(dataclasses.replace(call, outputs=outputs), [*tables, index]), all_leading

    moved = []
    new_axes = []
    for number, (argument, axis) in enumerate(zip(arguments, axes, strict=True)):
        if axis is None and number < call.num_updated:
            # Each instance writes to an array of its own.
            argument = jnp.broadcast_to(argument, (size, *argument.shape))
            axis = 0
        moved.append(argument if axis is None else jnp.moveaxis(argument, axis, 0))
        new_axes.append(None if axis is None else 0)
    mapped_bits = sum(1 << number for number, axis in enumerate(new_axes) if axis is not None)
    outer = dataclasses.replace(
        call,
        reference=jax.vmap(call.reference, tuple(new_axes)),
        outputs=tuple(array_spec((size, *x.shape), x.dtype) for x in call.outputs),
        vmaps=(size, mapped_bits, *call.vmaps),
    )
    return _bind(outer, moved), all_leading


def _differentiate(arguments: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    """Handles `jvp` and `grad`, by differentiating the reference."""
    nonzero = {i: tangent for i, tangent in enumerate(tangents) if _is_nonzero(tangent)}
    primals = {i: arguments[i] for i in nonzero}
    outputs, output_tangents = jax.jvp(_reference_of_some(call, arguments), [primals], [nonzero])
    output_tangents = [
        tangent if _is_nonzero(tangent) else versions.symbolic_zero(output)
        for output, tangent in zip(outputs, output_tangents, strict=True)
    ]
    return outputs, output_tangents


def _transpose(cotangents: Sequence[Any], *arguments: Any, call: Call) -> list[Array | None]:
    """Handles `linear_transpose`. Storing and reading rows is linear in them."""
    linear = {i: x for i, x in enumerate(arguments) if ad.is_undefined_primal(x)}
    zeros = {i: ad.instantiate_zeros(ad.Zero(x.aval)) for i, x in linear.items()}
    _, pull_back = jax.vjp(_reference_of_some(call, arguments), zeros)
    [pulled] = pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    return [pulled.get(i) for i in range(len(arguments))]


def _reference_of_some(call: Call, arguments: Sequence[Array]) -> Callable[..., list[Array]]:
    """Returns the reference as a function of a dict, which replaces some arguments by number."""

    def run(replacements: dict[int, Array]) -> list[Array]:
        replaced = [replacements.get(i, argument) for i, argument in enumerate(arguments)]
        return _run_reference(*replaced, call=call)

    return run


def _is_nonzero(tangent: Array | ad.Zero) -> bool:
    return not isinstance(tangent, ad.Zero) and jnp.issubdtype(tangent.dtype, jnp.inexact)


_lower_reference = mlir.lower_fun(_run_reference, multiple_results=True)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    if not _can_call_kernel(call, context.module_context):
        return _lower_reference(context, *operands, call=call)
    aliases = {number: number for number in range(call.num_updated)}
    lower = versions.ffi.ffi_lowering(library.PREFIX + call.name, operand_output_aliases=aliases)
    sizes = np.array(call.sizes, np.int64)
    vmaps = np.array(call.vmaps, np.int64)
    return lower(context, *operands, sizes=sizes, vmaps=vmaps)


def _can_call_kernel(call: Call, module: mlir.ModuleContext) -> bool:
    # An exported program must run where jaxreplay is not installed. And XLA cannot split a kernel's
    # work among devices, so it would gather the whole state on each.
    if module.lowering_parameters.for_export or versions.is_partitioned(module.axis_context):
        return False
    # A device's part of a state is usually reshaped, and XLA then copies it for a kernel to update.
    if call.num_updated and versions.is_per_device(module.axis_context):
        return False
    return library.why_unusable() is None


_kernel_p = Primitive("jaxreplay_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run_reference)
_kernel_p.def_abstract_eval(_output_types)
batching.primitive_batchers[_kernel_p] = _map_over
ad.primitive_jvps[_kernel_p] = _differentiate
ad.primitive_transposes[_kernel_p] = _transpose
mlir.register_lowering(_kernel_p, _lower_reference)
mlir.register_lowering(_kernel_p, _lower_for_cpu, platform="cpu")
versions.allow_in_shard_map(_kernel_p)
