"""Checks on what callers pass: items, per-row values and settings.

Host values (Python and NumPy) can be read, so bad ones raise. Of JAX values only the shape and
dtype are known; `cast` marks the rows that must be refused.
"""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxreplay._backend.versions import require_dtype
from jaxreplay._base.batch import Ids
from jaxreplay._common.pytrees import LeafPath, PyTree, flatten, is_traced, named_children

MAX_CAPACITY = 2**30  # Indices into the trees are int32.
_MOST_ROWS = 2**31 - 1  # Row numbers are too.

Values = Array | np.ndarray
Lead = tuple[int | str, ...]  # Leading axes. A name stands for any length.


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """A size, which must be known when a function is compiled."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} sets an array's shape, so it cannot be traced. Pass a Python int; "
            "under jax.jit, make the argument static."
        )
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iu":
        raise ValueError(f"{name} must be an integer, but is {value!r}.")
    if not least <= value <= most:
        rule = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {rule}, but is {value}.")
    return int(value)


def batch_shape(n: Any) -> tuple[int, ...]:
    """Checks the `n` of a sample, which is a number of rows or a tuple of axes."""
    if not isinstance(n, tuple):
        return (whole_number("n", n, most=_MOST_ROWS),)
    if not n:
        raise ValueError("n must be an integer or a tuple of them, but is an empty tuple.")
    shape = tuple(whole_number(f"n[{axis}]", size) for axis, size in enumerate(n))
    if math.prod(shape) > _MOST_ROWS:
        raise ValueError(f"n is {n}, but a batch can have at most {_MOST_ROWS} rows.")
    return shape


def hyperparameter(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> Any:
    """Checks a real hyperparameter, at least 0. It may be traced, or an array for a sweep."""
    if isinstance(value, jax.core.Tracer):
        return value
    rule = "above 0" if positive else "at least 0" if most == math.inf else f"from 0 to {most}"
    error = ValueError(f"{name} must be a finite number, {rule}, but is {value!r}.")
    if not isinstance(value, numbers.Real | np.ndarray | Array):
        raise error
    with np.errstate(over="ignore"):
        number = np.asarray(value, np.float32)
    if not np.all(
        np.isfinite(number) & (number > 0 if positive else number >= 0) & (number <= most)
    ):
        raise error
    # As floats, 1 and 1.0 share a trace. The sum turns -0.0 into 0.0.
    return float(value) + 0 if isinstance(value, numbers.Real) else value


def whole_hyperparameter(name: str, value: Any, least: int, most: float = math.inf) -> Any:
    """Checks an integer hyperparameter that sets no array's shape."""
    number = typed(value, np.dtype(np.int32), name)
    if not is_traced(number) and not np.all(
        (least <= (known := np.asarray(number))) & (known <= most)
    ):
        rule = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {rule}, but is {value!r}.")
    return int(number) if isinstance(value, numbers.Integral) else number


def seconds(name: str, value: Any) -> float:
    """Checks a timeout. None means no limit."""
    if value is not None and not (
        np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf" and value >= 0
    ):
        raise ValueError(
            f"{name} must be None or a number of seconds, at least 0, but is {value!r}."
        )
    return math.inf if value is None else float(value)


def choice(name: str, value: Any, *choices: Any) -> None:
    if not isinstance(value, str | int | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}.")


def kind_of_state(value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(
            f"state must come from this buffer's init, but is of type {type(value).__name__}. "
            "(offer and pop return a pair, whose first element is the state.)"
        )


def random_key(key: Any, user: str) -> Array:
    if not isinstance(key, Array | np.ndarray):
        raise ValueError(f"{user} is random, so key must be a JAX key, but it is {key!r}.")
    return key if isinstance(key, Array) else jnp.asarray(key)


def part(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a part such as {example}, but is {value!r}.")


def ids(value: Any, *, any_shape: bool = False) -> Ids:
    """Ids with one axis, or with at least one."""
    if not isinstance(value, Ids):
        raise ValueError(
            f"ids must be the ids of a batch or a receipt, but is of type {type(value).__name__}."
        )
    if value.slot.ndim > 1 and not any_shape:
        raise ValueError(
            f"ids has shape {value.slot.shape}, but must have one axis. Pass a slice, such as "
            "ids[0], or all as jax.tree.map(jnp.ravel, ids)."
        )
    return value if value.slot.ndim else value[None]


def item_spec(example: PyTree, name: str = "example") -> PyTree:
    """The shape and dtype in which each field of one item is stored."""

    def spec(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = as_array(leaf, _field(name, path))
        _kind(leaf.dtype, _field(name, path))
        require_dtype(leaf.dtype, _field(name, path))
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    if not jax.tree.leaves(example):
        raise ValueError(f"{name} must hold at least one array or scalar, but is {example!r}.")
    return jax.tree_util.tree_map_with_path(spec, example)


def item_rows(
    items: PyTree, spec: PyTree, name: str = "items", *, leads: Sequence[Lead] = ((), ("batch",))
) -> tuple[PyTree, tuple[int, ...]]:
    """Checks one item or a batch against an `item_spec`.

    Returns the items, with host values already in the stored dtypes, and their leading shape,
    which is one of `leads`.
    """
    stored, structure = flatten(spec)
    try:
        given = structure.flatten_up_to(items)
    except (TypeError, ValueError):
        raise ValueError(_other_fields(items, spec, name)) from None
    fields = _fields(name, structure)
    leaves = [
        typed(value, like.dtype, field)
        for value, like, field in zip(given, stored, fields, strict=True)
    ]
    lead = leaves[0].shape[: max(leaves[0].ndim - stored[0].ndim, 0)]
    alike = all(leaf.shape == lead + like.shape for leaf, like in zip(leaves, stored, strict=True))
    if not (alike and any(_matches(lead, form) for form in leads)):
        _name_misfit(leaves, stored, fields, leads)
    return structure.unflatten(leaves), lead


def _name_misfit(leaves: Any, stored: Any, fields: list[str], leads: Sequence[Lead]) -> None:
    found = []
    for leaf, like, field in zip(leaves, stored, fields, strict=True):
        shape = like.shape
        if not any(_matches(leaf.shape, (*lead, *shape)) for lead in leads):
            forms = " or ".join(str((*lead, *shape)).replace("'", "") for lead in leads)
            raise ValueError(
                f"{field} has shape {leaf.shape}, but this buffer stores {shape}. Pass {forms}."
            )
        found.append(leaf.shape[: leaf.ndim - len(shape)])
        if found[-1] != found[0]:
            raise ValueError(
                f"{field} has shape {leaf.shape}, which is {_describe(found[-1])}, but {fields[0]} "
                f"has shape {leaves[0].shape}, which is {_describe(found[0])}. "
                "Give every field the same rows: none is broadcast."
            )


def some_fields(
    items: PyTree, spec: PyTree, lead: tuple[int, ...], name: str = "items", path: LeafPath = ()
) -> dict[LeafPath, Values]:
    """Checks rows that may omit fields, and returns the given fields by path.

    A dict may stand for any record, and None for any field.
    """
    if items is None:
        return {}
    if isinstance(spec, jax.ShapeDtypeStruct):
        rows, _ = item_rows(items, spec, name, leads=[lead, *[()] * (lead == (1,))])
        return {path: rows if rows.ndim > spec.ndim else rows[None]}
    stored = named_children(spec)
    if not (isinstance(items, dict) or type(items) is type(spec)):
        stores = ", ".join(field_names(spec, name)) or "nothing there"
        raise ValueError(f"{name} is a {type(items).__name__}, but this buffer stores {stores}.")
    fields: dict[LeafPath, Values] = {}
    for key, (entry, value) in named_children(items).items():
        if value is not None and (key not in stored or stored[key][1] is None):
            raise ValueError(
                f"{_field(name, (entry,))} cannot be written. The fields that can are "
                f"{', '.join(field_names(spec, name))}."
            )
        if value is not None:
            fields |= some_fields(value, stored[key][1], lead, _field(name, (entry,)), (*path, key))
    return fields


def per_row(value: Any, dtype: DTypeLike, name: str, *shapes: tuple[int, ...]) -> Values:
    """Checks a value that is a scalar, or has one of the given shapes."""
    value = typed(value, np.dtype(dtype), name)
    if value.shape not in ((), *shapes):
        rule = " or ".join(["a scalar", *(f"of shape {shape}" for shape in shapes if shape)])
        raise ValueError(f"{name} has shape {value.shape}, but must be {rule}.")
    return value


def mask(value: Any, *shapes: tuple[int, ...]) -> Values:
    if value is None:
        return np.array(True)
    value = as_array(value, "mask")
    if value.dtype != bool and value.size:
        raise ValueError(f"mask must be boolean, but has dtype {value.dtype}.")
    return per_row(value, bool, "mask", *shapes)


def priorities(
    value: Any, name: str, *shapes: tuple[int, ...], where: Values, signed: bool
) -> Values:
    """Checks priorities. Host ones must be finite, and not negative unless `signed`."""
    value = per_row(value, np.float32, name, *shapes)
    if isinstance(value, Array):
        return value
    bad = ~np.isfinite(value) | (False if signed else value < 0)
    if bad.any() and not isinstance(where, jax.core.Tracer):
        bad = bad & np.asarray(where)
    if bad.any():
        rule = "finite" if signed else "finite and at least 0"
        raise ValueError(f"{_first(name, value, bad)}, but must be {rule}.")
    return value


def typed(value: Any, dtype: np.dtype, name: str) -> Values:
    """Checks that a value may be stored as `dtype`, and converts it if it is on the host."""
    value = as_array(value, name)
    if value.dtype == dtype:
        # JAX may read a NumPy array after the call returns, when the caller has reused it.
        return value.copy() if isinstance(value, np.ndarray) else value
    if _kind(value.dtype, name) > _kind(dtype, name) and value.size:
        raise ValueError(
            f"{name} has dtype {value.dtype}, but is stored as {dtype}, which would truncate it. "
            "Convert it yourself if you mean that."
        )
    if isinstance(value, Array):
        return value
    with np.errstate(all="ignore"):
        result = value.astype(dtype)
        fits = _fits(np, value, result)
    if not fits.all():
        raise ValueError(f"{_first(name, value, ~fits)}, which does not fit {dtype}.")
    return result


def cast(values: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns the converted JAX values, and which of them fit the dtype."""
    result = values.astype(dtype)
    if values.dtype == result.dtype:
        return result, jnp.array(True)
    return result, _fits(jnp, values, result)


def cast_rows(items: PyTree, spec: PyTree) -> tuple[PyTree, Array]:
    """Returns checked items as a batch in the stored dtypes, and bool[n]: which rows fit those."""
    stored, structure = flatten(spec)
    fields, fit = [], []
    for values, like in zip(structure.flatten_up_to(items), stored, strict=True):
        rows = math.prod(values.shape[: values.ndim - like.ndim])
        values = jnp.asarray(values)  # Under `disable_jit` they may still be NumPy's.
        values, fits = cast(values.reshape(rows, *like.shape), like.dtype)
        fields.append(values)
        fit.append(fits.all(axis=range(1, fits.ndim)) if fits.ndim else fits)
    n = len(fields[0])
    return structure.unflatten(fields), functools.reduce(jnp.logical_and, fit, jnp.ones(n, bool))


def _matches(shape: tuple[int, ...], form: Lead) -> bool:
    return len(shape) == len(form) and all(
        isinstance(wanted, str) or size == wanted for size, wanted in zip(shape, form, strict=True)
    )


def _fits(xp: Any, value: Any, result: Any) -> Any:
    if jnp.issubdtype(result.dtype, jnp.inexact):
        return xp.isfinite(result) | ~xp.isfinite(value)
    return (result.astype(value.dtype) == value) & ((result < 0) == (value < 0))


def as_array(value: Any, name: str) -> Values:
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


def _kind(dtype: Any, name: str) -> int:
    """A value may be stored in a dtype of its own kind, or of a higher one."""
    for kind, family in ((0, jnp.bool_), (0, jnp.integer), (1, jnp.floating), (2, jnp.inexact)):
        if jnp.issubdtype(dtype, family):
            return kind
    hint = " Store jax.random.key_data(key)." if jnp.issubdtype(dtype, jax.dtypes.prng_key) else ""
    raise ValueError(f"{name} has dtype {dtype}, but must hold numbers or booleans.{hint}")


def _first(name: str, values: np.ndarray, bad: np.ndarray) -> str:
    at = np.argwhere(bad)[0].tolist() if values.ndim else []
    return f"{name}{at or ''} is {values[tuple(at)]!s}"


def _describe(lead: tuple[int, ...]) -> str:
    return f"a batch of {' by '.join(map(str, lead))}" if lead else "one item"


def _field(name: str, path: tuple[Any, ...]) -> str:
    return name + jax.tree_util.keystr(path).replace("'", '"')


@functools.lru_cache(maxsize=128)
def _fields(name: str, structure: Any) -> list[str]:
    return field_names(structure.unflatten(range(structure.num_leaves)), name)


def field_names(tree: PyTree, name: str) -> list[str]:
    """How a user would spell each leaf of a pytree called `name`."""
    return [_field(name, path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]


def _other_fields(items: PyTree, spec: PyTree, name: str) -> str:
    # A list of numbers in a field is one array, not more fields.
    fields = jax.tree.map(
        lambda _: 0, items, is_leaf=lambda x: isinstance(x, list) and x is not items
    )
    given, stored = field_names(fields, name), field_names(spec, name)
    if type(items) is type(spec):
        if missing := [field for field in stored if not field.startswith(tuple(given))]:
            return f"{missing[0]} is missing. This buffer stores {', '.join(stored)}."
        if extra := [field for field in given if not field.startswith(tuple(stored))]:
            return f"{extra[0]} is not a field of this buffer, which stores {', '.join(stored)}."
    return (
        f"{name} has the structure {jax.tree.structure(items)!s:.200}, but this buffer stores "
        f"{jax.tree.structure(spec)}. A batch has that structure too, with rows in each field."
    )
