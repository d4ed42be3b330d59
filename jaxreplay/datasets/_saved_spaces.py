"""The Gymnasium spaces of a data set that is saved, as Minari spells them in JSON."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree

Space = dict[str, Any]

# What Minari needs to build each kind of space.
_ENTRIES = {
    "Box": {"dtype", "shape", "low", "high"},
    "Discrete": {"n", "start"},
    "MultiBinary": {"n"},
    "MultiDiscrete": {"dtype", "nvec", "start"},
}


class Bounds:
    """The least and the greatest row of a column so far, in the widest type that it has had.

    Args:
        logged: If true, they are those of the values, and whole numbers are `Discrete`. Otherwise
            they are those of the type.
    """

    def __init__(self, *, logged: bool) -> None:
        self._logged = logged
        self._ends: PyTree = None  # Each leaf is [2, ...].

    def add(self, columns: PyTree) -> None:
        ends = jax.tree.map(_extremes if self._logged else _limits, columns)
        if self._ends is not None:
            ends = jax.tree.map(lambda *both: _extremes(np.concatenate(both)), ends, self._ends)
        self._ends = ends

    def space(self, declared: Sequence[Any]) -> str:
        """Returns the space that the sources declare, or else one that these bounds give."""
        fitted = [_fit_text(text, self._ends) for text in declared]
        if fitted and fitted[0] and all(space == fitted[0] for space in fitted):
            return json.dumps(fitted[0])
        return json.dumps(_derive(self._ends, discrete=self._logged))


def _extremes(column: np.ndarray) -> np.ndarray:
    return np.stack([column.min(axis=0), column.max(axis=0)])


def _limits(column: np.ndarray) -> np.ndarray:
    """Returns the least and the greatest row that the column's type can hold."""
    if column.dtype.kind in "iu":
        ends: Any = np.iinfo(column.dtype).min, np.iinfo(column.dtype).max
    else:
        ends = (0, 1) if column.dtype == bool else (-np.inf, np.inf)
    return np.stack([np.full(column.shape[1:], end, column.dtype) for end in ends])


def _derive(ends: PyTree, *, discrete: bool) -> Space:
    derive = functools.partial(_derive, discrete=discrete)
    if isinstance(ends, dict):
        return {"type": "Dict", "subspaces": {key: derive(part) for key, part in ends.items()}}
    if isinstance(ends, tuple):
        return {"type": "Tuple", "subspaces": [derive(part) for part in ends]}
    low, high = ends
    if discrete and low.dtype.kind in "iu" and not low.shape:
        start = min(int(low), 0)
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": int(high) + 1 - start}
    bounds = {"low": low.tolist(), "high": high.tolist()}
    return {"type": "Box", "dtype": low.dtype.name, "shape": low.shape, **bounds}


def _fit_text(text: Any, ends: PyTree) -> Space | None:
    """Returns None if the text is not a space that describes the column."""
    try:
        return _fit(json.loads(text), ends)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _fit(space: Space, ends: PyTree) -> Space:
    """Returns a declared space with only the column's fields, in the order of the declaration."""
    if isinstance(ends, dict):
        parts = space["subspaces"]
        keys = sorted(ends, key=list(parts).index)
        return {"type": "Dict", "subspaces": {key: _fit(parts[key], ends[key]) for key in keys}}
    if isinstance(ends, tuple):
        pairs = zip(space["subspaces"], ends, strict=True)
        return {"type": "Tuple", "subspaces": [_fit(*pair) for pair in pairs]}
    if not _ENTRIES[space["type"]] <= space.keys() or leaf_shape(space) != ends.shape[1:]:
        raise ValueError("the space is not that of the column.")
    if space["type"] == "Box" and np.dtype(space["dtype"]).itemsize > ends.dtype.itemsize:
        return _narrowed(space, ends.dtype)
    return space


def leaf_shape(space: Space) -> tuple[int, ...] | None:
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


def _narrowed(box: Space, dtype: np.dtype) -> Space:
    """Returns the box with its bounds rounded as its values were, so that it still holds them."""
    bounds = np.array([box["low"], box["high"]], np.float64)
    if dtype.kind != "f":
        bounds = bounds.clip(*_limits(np.zeros(0, dtype)))
    with np.errstate(over="ignore"):
        low, high = bounds.astype(dtype).tolist()
    return box | {"dtype": dtype.name, "low": low, "high": high}
