"""The Gymnasium spaces of a data set that is saved, as Minari spells them in JSON.

A column's `bounds` are a pytree like the column. Each leaf is [2, ...], the least row and then the
greatest.
"""

import json
from collections.abc import Sequence

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._files.metadata import JsonObject

# The entries that Minari needs to build each kind of space.
_REQUIRED_KEYS = {
    "Box": {"dtype", "shape", "low", "high"},
    "Discrete": {"n", "start"},
    "MultiBinary": {"n"},
    "MultiDiscrete": {"dtype", "nvec", "start"},
}


class Bounds:
    """The least and the greatest row of a column so far, in the widest type that it has had.

    Args:
        from_values: If true, they are those of the values, and integers make a `Discrete` space.
            Otherwise they are those of the dtype.
    """

    def __init__(self, *, from_values: bool) -> None:
        self._from_values = from_values
        self._bounds: PyTree = None

    def add(self, column: PyTree) -> None:
        """Widens the bounds so that they hold one more episode's column."""
        bounds = jax.tree.map(_value_bounds if self._from_values else _dtype_bounds, column)
        if self._bounds is not None:
            bounds = jax.tree.map(_union, bounds, self._bounds)
        self._bounds = bounds

    def space(self, declared: Sequence[str | None]) -> str:
        """Returns the space that all sources declare, or else one that these bounds give."""
        fitted = [_parse_and_fit(text, self._bounds) for text in declared]
        if fitted and fitted[0] and all(space == fitted[0] for space in fitted):
            return json.dumps(fitted[0])
        return json.dumps(_space_from_bounds(self._bounds, allow_discrete=self._from_values))


def value_shape(space: JsonObject) -> tuple[int, ...] | None:
    """Returns the shape of one value, or None for a kind of space whose values are not arrays."""
    match space["type"]:
        case "Box":
            return tuple(map(int, space["shape"]))
        case "MultiBinary":
            return tuple(map(int, np.ravel(space["n"])))
        case "MultiDiscrete":
            return np.shape(space["nvec"])
        case "Discrete":
            return ()
    return None


def _value_bounds(column: np.ndarray) -> np.ndarray:
    return np.stack([column.min(axis=0), column.max(axis=0)])


def _union(bounds: np.ndarray, other_bounds: np.ndarray) -> np.ndarray:
    return _value_bounds(np.concatenate([bounds, other_bounds]))


def _dtype_bounds(column: np.ndarray) -> np.ndarray:
    """Returns the least and the greatest row that the column's dtype can hold."""
    limits = _dtype_limits(column.dtype)
    return np.stack([np.full(column.shape[1:], limit, column.dtype) for limit in limits])


def _dtype_limits(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "b":
        return 0, 1
    return -np.inf, np.inf


def _space_from_bounds(bounds: PyTree, allow_discrete: bool) -> JsonObject:
    """Returns a space that holds every value within the bounds."""
    if isinstance(bounds, dict):
        by_key = {key: _space_from_bounds(child, allow_discrete) for key, child in bounds.items()}
        return {"type": "Dict", "subspaces": by_key}
    if isinstance(bounds, tuple):
        in_order = [_space_from_bounds(child, allow_discrete) for child in bounds]
        return {"type": "Tuple", "subspaces": in_order}
    low, high = bounds
    if allow_discrete and low.dtype.kind in "iu" and not low.shape:
        start = min(int(low), 0)
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": int(high) + 1 - start}
    return {
        "type": "Box",
        "dtype": low.dtype.name,
        "shape": low.shape,
        "low": low.tolist(),
        "high": high.tolist(),
    }


def _parse_and_fit(text: str | None, bounds: PyTree) -> JsonObject | None:
    """Returns a declared space as `_fit` does, or None if it does not describe the column."""
    if text is None:
        return None
    try:
        return _fit(json.loads(text), bounds)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _fit(space: JsonObject, bounds: PyTree) -> JsonObject:
    """Returns a declared space with only the column's fields, in the order of the declaration."""
    if isinstance(bounds, dict):
        declared = space["subspaces"]
        keys = sorted(bounds, key=list(declared).index)
        by_key = {key: _fit(declared[key], bounds[key]) for key in keys}
        return {"type": "Dict", "subspaces": by_key}
    if isinstance(bounds, tuple):
        pairs = zip(space["subspaces"], bounds, strict=True)
        return {"type": "Tuple", "subspaces": [_fit(subspace, child) for subspace, child in pairs]}
    is_complete = _REQUIRED_KEYS[space["type"]] <= space.keys()
    if not is_complete or value_shape(space) != bounds.shape[1:]:
        raise ValueError("the space is not that of the column.")
    if space["type"] == "Box" and np.dtype(space["dtype"]).itemsize > bounds.dtype.itemsize:
        return _narrow_box(space, bounds.dtype)
    return space


def _narrow_box(box: JsonObject, dtype: np.dtype) -> JsonObject:
    """Returns the box with its bounds rounded as its values were, so that it still holds them."""
    bounds = np.array([box["low"], box["high"]], np.float64)
    if dtype.kind != "f":
        bounds = bounds.clip(*_dtype_limits(dtype))
    with np.errstate(over="ignore"):
        low, high = bounds.astype(dtype).tolist()
    return box | {"dtype": dtype.name, "low": low, "high": high}
