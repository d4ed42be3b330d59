"""Undoes how Minari stores a Gymnasium space's values: flattened, or as JPEG files."""

import json
import math
from typing import Any

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import images
from jaxreplay.datasets._saved_spaces import leaf_shape

# The shape of one value, or a dict or list of spaces. None where the data set does not say.
Space = tuple[int, ...] | dict[str, "Space"] | list["Space"] | None


def parse(name: str, text: Any) -> Space:
    """Reads an entry of metadata.json, which is itself JSON."""

    def space(entry: dict[str, Any]) -> Space:
        match entry["type"]:
            case "Dict":
                return {key: space(part) for key, part in entry["subspaces"].items()}
            case "Tuple":
                return [space(part) for part in entry["subspaces"]]
            case "Discrete":
                return None
        return leaf_shape(entry)

    try:
        return space(json.loads(text)) if text else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name} in metadata.json is not a space as Minari writes it.") from error


def restore(name: str, stored: PyTree, space: Space, allowance: Allowance) -> PyTree:
    """A column with the shapes that its space had. A part that the space lacks stays as stored."""
    if isinstance(stored, np.ndarray):
        return _array(name, stored, space if isinstance(space, tuple) else None, allowance)
    spaces = _by_name(space) if isinstance(space, dict | list) else {}
    parts = {
        key: restore(f"{name}/{key}", part, spaces.get(key), allowance)
        for key, part in _by_name(stored).items()
    }
    if isinstance(space, list) and parts.keys() == spaces.keys():
        return tuple(parts[place] for place in spaces)
    return tuple(parts.values()) if isinstance(stored, tuple) else parts


def _by_name(tree: Any) -> dict[str, Any]:
    """Arrow names a tuple's parts by their places."""
    return tree if isinstance(tree, dict) else {str(i): part for i, part in enumerate(tree)}


def _array(
    name: str, column: np.ndarray, shape: tuple[int, ...] | None, allowance: Allowance
) -> np.ndarray:
    row_size = None if shape is None else math.prod(shape)
    # A vector that is as long as its space says is no image, whatever its first bytes are.
    if math.prod(column.shape[1:]) != row_size and _starts_with_jpeg(column):
        column = images.decode(name, column, allowance)
    elif column.dtype == object and column.size and isinstance(column.flat[0], np.ndarray):
        raise ValueError(f"{name} has rows of different shapes.")
    elif column.ndim != 2:
        return column
    if shape is None or column.shape[1:] == shape:
        return column
    if column.ndim == 2 and column.shape[1] == row_size:
        return column.reshape(len(column), *shape)
    if len(shape) > 1:
        raise ValueError(f"{name} has rows of shape {column.shape[1:]}, but its space has {shape}.")
    return column


def _starts_with_jpeg(column: np.ndarray) -> bool:
    row = column[0] if column.ndim in (1, 2) and len(column) else None
    return isinstance(row, bytes | np.ndarray) and bytes(row[:3]) == b"\xff\xd8\xff"
