"""All that differs between the versions that we support, such as JAX 0.4.33 and the newest.

Each name here does what the newest JAX does. Where it can, a branch asks for the feature and not
for a version number. It asks for the newest spelling first, since the older ones warn before they
go. Nothing in JAX is patched.
"""

import functools
import importlib
import importlib.metadata
import inspect
import operator
import re
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

T = TypeVar("T")

JAX_VERSION = jax.__version__
_VERSION = jax.__version_info__
_jax: Any = jax  # For names that only some versions have, which a type checker would refuse.


def require(package: ModuleType, oldest: str, feature: str) -> None:
    """Raises `ImportError` unless a package is at least as new as `oldest`, such as "1.1"."""
    if _numbers(package.__version__) < _numbers(oldest):
        raise ImportError(
            f"{feature} needs {package.__name__} {oldest} or later, but {package.__version__} is "
            "installed."
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _accepts(function: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def _with_option(function: Callable[..., Any], **option: Any) -> Callable[..., Any]:
    """Returns the function with one option set, or as it is if it does not have that yet."""
    return functools.partial(function, **option) if _accepts(function, *option) else function


# Arrays

_CAN_SKIP_WRAPPING = _VERSION >= (0, 7, 1)


def at(array: Array, index: Any, method: str, *values: Any, **options: Any) -> Array:
    """Calls a method of `array.at[index]`, under which a negative index is out of range."""
    if _CAN_SKIP_WRAPPING:
        options["wrap_negative_indices"] = False
    else:
        # JAX leaves unsigned indices alone, and then makes them signed again.
        index = jax.tree.map(_unsigned, index)
    return getattr(array.at[index], method)(*values, **options)


def _unsigned(index: Any) -> Any:
    is_slice = isinstance(index, slice) or index is Ellipsis
    return index if is_slice else jnp.asarray(index).astype(jnp.uint32)


# Without the option, these take a few more steps.
dynamic_slice = _with_option(lax.dynamic_slice, allow_negative_indices=False)
dynamic_update_slice = _with_option(lax.dynamic_update_slice, allow_negative_indices=False)

# NumPy gives each of these a whole byte, and JAX less.
NARROW_DTYPES = frozenset(
    np.dtype(getattr(jnp, name))
    for name in ("int2", "uint2", "int4", "uint4", "float4_e2m1fn")
    if hasattr(jnp, name)
)


def require_dtype(dtype: np.dtype, field: str) -> None:
    """Raises if this JAX has the dtype, but its compiler fails on some programs with it."""
    if dtype in NARROW_DTYPES:
        require(jax, "0.7.2", f"{field}, of dtype {dtype},")


def flatten_up_to(structure: Any, tree: Any) -> list[Any]:
    """Returns what `tree` has at each leaf of `structure`. Raises if it has any other field."""
    values = structure.flatten_up_to(tree)
    # This version only warns about a value where the structure has None, and leaves it out.
    if _VERSION < (0, 4, 34) and len(jax.tree.leaves(values)) != len(jax.tree.leaves(tree)):
        raise ValueError("The tree has a value where the structure has None.")
    return values


def wrap_key_data(words: Any, dtype: Any) -> Array:
    """Returns random keys of this dtype. An older JAX takes their implementation instead."""
    if _accepts(jax.random.wrap_key_data, "dtype"):
        return jax.random.wrap_key_data(words, dtype=dtype)
    return jax.random.wrap_key_data(words, impl=dtype._impl.name)


def is_plain_threefry(key: Array) -> bool:
    """Returns whether this is one key, whose bits JAX draws as it does by default from 0.5 on.

    JAX's check for the reuse of keys must see each draw, so with that on, no key is plain.
    """
    if not _jax.config.jax_threefry_partitionable or _jax.config.jax_debug_key_reuse:
        return False
    if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.shape == () and str(key.dtype) == "key<fry>"
    is_raw_key = key.shape == (2,) and key.dtype == jnp.uint32
    return is_raw_key and _jax.config.jax_default_prng_impl == "threefry2x32"


# Compiling

# Before this, XLA's CPU backend drops optimization barriers before it fuses anything.
CPU_KEEPS_BARRIERS = _VERSION >= (0, 12)

# Arguments of `jax.jit` for a short program that is called from Python on a CPU. XLA would hand its
# kernels to other threads: side by side, and in parts if they touch a large array at all. Waking
# those threads takes longer than the whole program does on one.
ONE_THREAD: dict[str, Any] = {}
if _VERSION >= (0, 10):
    ONE_THREAD["compiler_options"] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    }
if _VERSION[:2] == (0, 10):  # Its older code generator makes fewer kernels of them.
    ONE_THREAD["compiler_options"]["xla_cpu_use_fusion_emitters"] = False


@jax.custom_batching.custom_vmap
def _mappable_barrier(tree: Any) -> Any:
    return lax.optimization_barrier(tree)


@_mappable_barrier.def_vmap
def _barrier_for_all_instances(size: int, batched: Any, tree: Any) -> tuple[Any, Any]:
    return _mappable_barrier(tree), batched[0]


@jax.custom_jvp
def _differentiable_barrier(tree: Any) -> Any:
    return _mappable_barrier(tree)


@_differentiable_barrier.defjvp
def _pass_tangents_on(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _differentiable_barrier(*primals), tangents[0]


def optimization_barrier(tree: T) -> T:
    """Calls `lax.optimization_barrier`, which at first worked under neither `vmap` nor `grad`."""
    if _VERSION >= (0, 5, 3):
        return lax.optimization_barrier(tree)
    return _differentiable_barrier(tree)


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], start: T) -> T:
    """Calls `lax.while_loop`, so that it also runs in a program from JAX's persistent cache.

    From 0.5.1 to 0.6.0, a CPU skips a loop of unknown length in such a program. JAX caches no
    program that has a callback, so this adds one, in a branch that is never taken.
    """
    is_at_risk = (0, 5, 1) <= _VERSION < (0, 6, 1) and jax.default_backend() == "cpu"
    if not is_at_risk or not _jax.config.jax_compilation_cache_dir:
        return lax.while_loop(unfinished, step, start)

    def call_back() -> Array:
        return pure_callback(lambda: np.True_, jax.ShapeDtypeStruct((), bool))

    always = lax.cond(False, call_back, lambda: jnp.array(True))
    return lax.while_loop(lambda carry: unfinished(carry) & always, step, start)


def fori_loop(rounds: Array, step: Callable[[Array, T], T], start: T) -> T:
    """Runs `lax.fori_loop` from 0 up to a traced number, through the `while_loop` above."""

    def one_round(loop: tuple[Array, T]) -> tuple[Array, T]:
        i, carry = loop
        return i + 1, step(i, carry)

    first = jnp.zeros((), rounds.dtype)
    _, carry = while_loop(lambda loop: loop[0] < rounds, one_round, (first, start))
    return carry


def jvp_in_rule(fn: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Calls `jax.jvp` within a rule of `custom_jvp`, where integers once had integer tangents."""
    if _VERSION >= (0, 4, 34):
        return jax.jvp(fn, primals, tangents)

    def as_float0(primal: Array, tangent: Array) -> Any:
        return tangent if _is_inexact(primal) else np.zeros(jnp.shape(primal), jax.dtypes.float0)

    def as_primal(primal: Array, tangent: Array) -> Array:
        return tangent if _is_inexact(primal) else jnp.zeros_like(primal)

    results, moved = jax.jvp(fn, primals, jax.tree.map(as_float0, primals, tangents))
    return results, jax.tree.map(as_primal, results, moved)


def zero_tangent(result: Array) -> Any:
    """Returns what a rule of `custom_jvp` must give for a result of integers or flags."""
    if _VERSION >= (0, 4, 34):
        return jax.custom_derivatives.zero_from_primal(result)
    return jnp.zeros_like(result)


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


# Under `vmap`, this calls back once for each instance. That was the default before it had a name.
pure_callback = _with_option(jax.pure_callback, vmap_method="sequential")


# Tracing and settings

enable_x64 = (jax if hasattr(jax, "enable_x64") else _jax.experimental).enable_x64


def is_x64_enabled() -> bool:
    """Returns the setting of this thread."""
    return _jax.config.jax_enable_x64


_find_top_trace = getattr(jax.extend.core, "find_top_trace", None) or _jax.core.find_top_trace
with jax.core.eval_context():
    _NOT_TRACING = _find_top_trace(())

# Before this, JAX makes a new object for the trace on each call.
_REUSES_TRACE = _VERSION >= (0, 4, 36)


def may_be_tracing() -> bool:
    """Returns False if this thread is in no transformation. It is cheap enough for every call."""
    if _REUSES_TRACE:
        return _find_top_trace(()) is not _NOT_TRACING
    return not _jax.core.trace_state_clean()


# Devices and meshes

# Whether an array was put on its device on purpose, so that JAX will not move it.
is_committed = operator.attrgetter("committed" if hasattr(Array, "committed") else "_committed")

# Before this, an array's type says nothing of how it lies on a mesh.
_TYPES_KNOW_MESHES = _VERSION >= (0, 6, 1)


def in_host_memory(sharding: Sharding) -> Sharding:
    """Returns the sharding, in the hosts' memory. A CPU once had no other kind than its own."""
    device: Any = next(iter(sharding.addressable_devices))
    kinds = [memory.kind for memory in device.addressable_memories()]
    return sharding.with_memory_kind("pinned_host") if "pinned_host" in kinds else sharding


def local_parts(array: Array) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Yields the index and the data of each part that is the first copy, and is in this process."""
    for part in array.addressable_shards:
        if part.replica_id == 0:
            # An older `pmap` gives parts without the mapped axis, and a number as its index.
            dropped = [axis for axis, at in enumerate(part.index) if not isinstance(at, slice)]
            index = tuple(at if isinstance(at, slice) else slice(at, at + 1) for at in part.index)
            yield index, np.expand_dims(np.asarray(part.data), dropped)


def shard_map(fn: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any, check: bool) -> Any:
    """Calls `jax.shard_map`. With `check`, each result may vary only as `out_specs` says."""
    layout = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    if _TYPES_KNOW_MESHES:
        return jax.shard_map(fn, **layout, check_vma=check)
    # Its older check has no rule for a while loop.
    older = importlib.import_module("jax.experimental.shard_map")
    return older.shard_map(fn, **layout, check_rep=False)


def in_typed_shard_map() -> bool:
    """Returns whether this is a `shard_map` that checks along which axes each array varies."""
    return _TYPES_KNOW_MESHES and bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(array: Array) -> frozenset[Hashable]:
    """Returns the mesh axes along which an array in a `shard_map` may differ between devices."""
    array_type: Any = jax.typeof(array)
    return array_type.mat.varying if hasattr(array_type, "mat") else array_type.vma


def mark_varying(array: Array, axes: tuple[Hashable, ...]) -> Array:
    if hasattr(lax, "pcast"):
        return lax.pcast(array, axes, to="varying")
    return _jax.lax.pvary(array, axes)


def explicit_axes(mesh: Mesh) -> tuple[Hashable, ...]:
    """Returns the names of a mesh's axes along which an array's type says how it is split."""
    return mesh.explicit_axes if _TYPES_KNOW_MESHES else ()


def explicit_sharding(array: Array) -> NamedSharding | None:
    """Returns the sharding of an array that is split over a mesh's explicit axes, or else None."""
    if not _TYPES_KNOW_MESHES:
        return None
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def reshard(tree: T, sharding: NamedSharding) -> T:
    """Calls `jax.reshard`, which has had three homes."""
    if hasattr(jax, "reshard"):
        return jax.reshard(tree, sharding)
    if hasattr(jax.sharding, "reshard"):
        return _jax.sharding.reshard(tree, sharding)
    return importlib.import_module("jax.experimental.shard").reshard(tree, sharding)


# Native kernels, and the primitive that calls them

ffi: Any = importlib.import_module("jax.ffi" if _VERSION >= (0, 5) else "jax.extend.ffi")
FFI_CAN_ALIAS = _accepts(ffi.ffi_call, "input_output_aliases")


def type_like(other: Any, spec: ShapeDtypeStruct) -> Any:
    """Returns the type of an array of this shape and dtype, which lies where the `other` does."""
    options: dict[str, Any] = {"shape": spec.shape, "dtype": spec.dtype, "weak_type": False}
    if _VERSION >= (0, 5):
        unsplit = PartitionSpec(*[None] * len(spec.shape))
        options["sharding"] = NamedSharding(other.sharding.mesh, unsplit)
    return other.update(**options)


def symbolic_zero(result: Array) -> Any:
    """Returns what a primitive's rule for `jvp` must give for a result that does not move."""
    array_type = jax.typeof(result) if hasattr(jax, "typeof") else _jax.core.get_aval(result)
    is_newer = _VERSION >= (0, 4, 34)
    return ad.Zero(array_type.to_tangent_aval() if is_newer else array_type.at_least_vspace())


def is_partitioned(axes: Any) -> bool:
    """Returns whether XLA splits the code that is lowered in this context among several devices."""
    if hasattr(axes, "manual_axes"):  # It is within `shard_map`.
        return any(
            size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes
        )
    return getattr(axes, "num_devices", 1) > 1  # An older `pmap` has none, and splits nothing.


def is_per_device(axes: Any) -> bool:
    """Returns whether the code that is lowered in this context is within `shard_map` or `pmap`."""
    return hasattr(axes, "manual_axes") or not hasattr(axes, "num_devices")


def allow_in_shard_map(primitive: Any) -> None:
    """Tells an older `shard_map` that results vary between devices as the arguments do."""
    if _VERSION < (0, 6, 1):
        older = importlib.import_module("jax.experimental.shard_map")
        older.register_standard_check(primitive)
        older.register_standard_rewrite(primitive)


# TensorStore


@functools.cache
def tensorstore_read_context() -> dict[str, Any]:
    """Returns the context in which TensorStore maps files, if it can. That spares it a copy."""
    can_map = _numbers(importlib.metadata.version("tensorstore")) >= [0, 1, 87]
    return {"file_io_mode": {"mode": "memmap"}} if can_map else {}
