"""Checks on the settings and the single values that callers pass. `items.py` checks items.

Host values (Python and NumPy) can be read, so bad ones raise. Of JAX values only the shape and
dtype are known, so `cast` marks the ones that must be refused.
"""

import math
import numbers
from collections.abc import Collection
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxreplay._base.batch import Ids
from jaxreplay._common.pytrees import FieldNames, is_traced

MAX_CAPACITY = 2**30  # Indices into the trees are int32.
MAX_INT32 = 2**31 - 1

Values = Array | np.ndarray
Shape = tuple[int, ...]


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Returns a size as an int. Raises if it is out of range, or not known when compiling."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} sets an array's shape, so it cannot be traced. Pass a Python int; "
            "under jax.jit, make the argument static."
        )
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iu":
        raise ValueError(f"{name} must be an integer, but is {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, but is {value}.")
    return int(value)


def sample_shape(n: object) -> Shape:
    """Returns the `n` of a sample as a shape. It is a number of rows, or a tuple of axes."""
    if not isinstance(n, tuple):
        return (whole_number("n", n, most=MAX_INT32),)
    if not n:
        raise ValueError("n must be an integer or a tuple of them, but is an empty tuple.")
    shape = tuple(whole_number(f"n[{axis}]", size) for axis, size in enumerate(n))
    if math.prod(shape) > MAX_INT32:
        raise ValueError(f"n is {n}, but a batch can have at most {MAX_INT32} rows.")
    return shape


def hyperparameter(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> Any:
    """Returns a real hyperparameter that is at least 0. It may be traced, or an array to sweep."""
    if isinstance(value, jax.core.Tracer):
        return value
    if positive:
        rule = "above 0"
    elif most == math.inf:
        rule = "at least 0"
    else:
        rule = f"from 0 to {most}"
    error = ValueError(f"{name} must be a finite number, {rule}, but is {value!r}.")
    if not isinstance(value, numbers.Real | np.ndarray | Array):
        raise error
    with np.errstate(over="ignore"):
        number = np.asarray(value, np.float32)
    is_large_enough = number > 0 if positive else number >= 0
    if not np.all(np.isfinite(number) & is_large_enough & (number <= most)):
        raise error
    # As floats, 1 and 1.0 share a trace. The sum turns -0.0 into 0.0.
    return float(value) + 0 if isinstance(value, numbers.Real) else value


def whole_hyperparameter(name: str, value: Any, least: int, most: float = math.inf) -> Any:
    """Returns an integer hyperparameter that sets no array's shape, and so may be traced."""
    number = typed(value, np.dtype(np.int32), name)
    if is_traced(number):
        return number
    known = np.asarray(number)
    if not np.all((least <= known) & (known <= most)):
        rule = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {rule}, but is {value!r}.")
    return int(number) if isinstance(value, numbers.Integral) else number


def seconds(name: str, value: Any) -> float:
    """Returns a timeout as a float. None means no limit, and gives infinity."""
    if value is None:
        return math.inf
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_number and value >= 0):
        raise ValueError(
            f"{name} must be None or a number of seconds, at least 0, but is {value!r}."
        )
    return float(value)


def choice(name: str, value: object, *choices: object) -> None:
    """Raises unless a value is one of the choices."""
    if not isinstance(value, str | int | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}.")


def kind_of_state(value: object, kind: type) -> None:
    """Raises unless a value is a state of this class."""
    if not isinstance(value, kind):
        raise ValueError(
            f"state must come from this buffer's init, but is of type {type(value).__name__}. "
            "(offer and pop return a pair, whose first element is the state.)"
        )


def random_key(key: object, user: str) -> Array:
    """Returns the key as a JAX array. `user` names what needs it, for the error."""
    if not isinstance(key, Array | np.ndarray):
        raise ValueError(f"{user} is random, so key must be a JAX key, but it is {key!r}.")
    return key if isinstance(key, Array) else jnp.asarray(key)


def part(name: str, value: object, kind: type, example: str) -> None:
    """Raises unless a value is a part of this kind, such as a sampler."""
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a part such as {example}, but is {value!r}.")


def ids(value: object) -> Ids:
    """Returns the value, or raises unless it is ids."""
    if not isinstance(value, Ids):
        raise ValueError(
            f"ids must be the ids of a batch or a receipt, but is of type {type(value).__name__}."
        )
    return value


def ids_to_change(value: object, *, any_shape: bool = True) -> Ids:
    """Returns ids with at least one axis, or without `any_shape` with one. A single id gets one."""
    checked = ids(value)
    if len(checked.shape) > 1 and not any_shape:
        raise ValueError(
            f"ids has shape {checked.shape}, but must have one axis. Pass a slice, such as "
            "ids[0], or all as ids.reshape(-1)."
        )
    return checked if checked.shape else checked[None]


def field_names(fields: object, available: Collection[str]) -> FieldNames | None:
    """Returns the `fields` of a read as a tuple, in the order of those that are available."""
    if fields is None:
        return None
    if not isinstance(fields, list | tuple | set | frozenset):
        raise ValueError(f'fields must be a list of names, such as ["obs"], but is {fields!r}.')
    names = [str(field) for field in fields]
    for name in names:
        if name not in available:
            has = f"has the fields {', '.join(available)}" if available else "is a single array"
            raise ValueError(f"fields names {name!r}, but a batch's data {has}.")
    return tuple(name for name in available if name in names)


def per_row(value: object, dtype: DTypeLike, name: str, shape: Shape = ()) -> Values:
    """Returns a `typed` value that is a scalar, or has the shape of the rows."""
    array = typed(value, np.dtype(dtype), name)
    if array.shape not in ((), shape):
        rule = f"a scalar or of shape {shape}" if shape else "a scalar"
        raise ValueError(f"{name} has shape {array.shape}, but must be {rule}.")
    return array


def mask(value: object, shape: Shape = ()) -> Values:
    """Returns a mask that is a scalar, or has the shape of the rows. None selects them all."""
    if value is None:
        return np.array(True)
    array = as_array(value, "mask")
    if array.dtype != bool and array.size:
        raise ValueError(f"mask must be boolean, but has dtype {array.dtype}.")
    return per_row(array, bool, "mask", shape)


def envs(value: object, shape: Shape, num_envs: int, *, where: Values) -> Values:
    """Returns the `env` of an add, which is a scalar or one for each row. A host one must exist.

    A row that the mask `where` is known to exclude may have any.
    """
    if as_array(value, "env").dtype == bool:
        raise ValueError("env must be numbers of environments, but is boolean. Did you mean mask=?")
    array = per_row(value, np.int32, "env", shape)
    if isinstance(array, Array):
        return array
    is_bad = _unless_masked_out((array < 0) | (array >= num_envs), where)
    if is_bad.any():
        first_bad = _describe_first("env", array, is_bad)
        raise ValueError(f"{first_bad}, but must be from 0 to {num_envs - 1}.")
    return array


def priorities(value: object, name: str, shape: Shape, *, where: Values, signed: bool) -> Values:
    """Returns priorities for the rows. Host ones must be finite, and not negative unless `signed`.

    A row that the mask `where` is known to exclude may have any priority.
    """
    array = per_row(value, np.float32, name, shape)
    if isinstance(array, Array):
        return array
    is_bad = ~np.isfinite(array)
    if not signed:
        is_bad = is_bad | (array < 0)
    is_bad = _unless_masked_out(is_bad, where)
    if is_bad.any():
        rule = "finite" if signed else "finite and at least 0"
        raise ValueError(f"{_describe_first(name, array, is_bad)}, but must be {rule}.")
    return array


def typed(value: object, dtype: np.dtype, name: str) -> Values:
    """Returns a value that may be stored as `dtype`. One on the host is converted and copied."""
    array = as_array(value, name)
    if array.dtype == dtype:
        # JAX may read a NumPy array after the call returns, when the caller has reused it.
        return array.copy() if isinstance(array, np.ndarray) else array
    if dtype_rank(array.dtype, name) > dtype_rank(dtype, name) and array.size:
        raise ValueError(
            f"{name} has dtype {array.dtype}, but is stored as {dtype}, which would truncate it. "
            "Convert it yourself if you mean that."
        )
    if isinstance(array, Array):
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        fits = _fits(np, array, converted)
    if not fits.all():
        raise ValueError(f"{_describe_first(name, array, ~fits)}, which does not fit {dtype}.")
    return converted


def cast(values: Values, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns values converted within compiled code, and which of them fit the dtype."""
    converted: Any = values.astype(dtype)
    if values.dtype == converted.dtype:
        return converted, jnp.array(True)
    return converted, _fits(jnp, values, converted)


def as_array(value: object, name: str) -> Values:
    """Returns numbers as one array, which is JAX's if any of them is traced."""
    if isinstance(value, np.ndarray | Array):
        return value
    try:
        if isinstance(value, list | tuple) and is_traced(value):
            return jnp.asarray(value)
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not an array of one shape: {error}") from None
    if array.dtype.kind in "OSU":
        raise ValueError(f"{name} is {value!r:.60}, but must be numbers of at most 64 bits.")
    return array


def dtype_rank(dtype: DTypeLike, name: str) -> int:
    """Returns 0 for flags and integers, 1 for floats and 2 for complex numbers. Raises for others.

    A value may be stored in a dtype of its own rank, or of a higher one.
    """
    if jnp.issubdtype(dtype, jnp.bool_) or jnp.issubdtype(dtype, jnp.integer):
        return 0
    if jnp.issubdtype(dtype, jnp.floating):
        return 1
    if jnp.issubdtype(dtype, jnp.inexact):
        return 2
    hint = " Store jax.random.key_data(key)." if jnp.issubdtype(dtype, jax.dtypes.prng_key) else ""
    raise ValueError(f"{name} has dtype {dtype}, but must hold numbers or booleans.{hint}")


def _fits(xp: ModuleType, original: Values, converted: Values) -> Any:
    """Returns which values a conversion has kept. `xp` is `numpy` or `jax.numpy`."""
    if jnp.issubdtype(converted.dtype, jnp.inexact):
        return xp.isfinite(converted) | ~xp.isfinite(original)
    converts_back = converted.astype(original.dtype) == original
    return converts_back & ((converted < 0) == (original < 0))


def _unless_masked_out(is_bad: np.ndarray, mask: Values) -> np.ndarray:
    """Returns the flags of bad values, less those of rows that the mask is known to exclude."""
    if not is_bad.any() or isinstance(mask, jax.core.Tracer):
        return is_bad
    return is_bad & np.asarray(mask)


def _describe_first(name: str, values: np.ndarray, is_bad: np.ndarray) -> str:
    """Returns words such as "priority[3] is nan", for the first bad value."""
    if values.ndim == 0:
        return f"{name} is {values[()]!s}"
    index = np.argwhere(is_bad)[0].tolist()
    return f"{name}{index} is {values[tuple(index)]!s}"
