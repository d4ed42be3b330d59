"""Undoes how Minari stores a Gymnasium space's values: flattened, or as JPEG files."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._saved_spaces import value_shape

T = TypeVar("T")

# The shape of one value, or a dict or list of such. It is None where the data set does not say.
Shapes = tuple[int, ...] | dict[str, "Shapes"] | list["Shapes"] | None

# It takes a name, a column of JPEG files and the shape that its space has, and returns the frames.
DecodeImages = Callable[[str, np.ndarray, tuple[int, ...] | None], np.ndarray]

_JPEG_SIGNATURE = b"\xff\xd8\xff"


def parse_shapes(key: str, text: str | None) -> Shapes:
    """Returns the shapes of the space in an entry of metadata.json, which is itself JSON."""
    if not text:
        return None
    try:
        return _shapes_of(json.loads(text))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{key} in metadata.json is not a space as Minari writes it.") from error


def restore(name: str, stored: PyTree, shapes: Shapes, decode_images: DecodeImages) -> PyTree:
    """Returns a column in the shapes of its space. A part that the space lacks stays as stored."""
    if isinstance(stored, np.ndarray):
        shape = shapes if isinstance(shapes, tuple) else None
        return _restore_array(name, stored, shape, decode_images)

    shapes_by_key = _children_by_key(shapes) if isinstance(shapes, dict | list) else {}
    children = {
        key: restore(f"{name}/{key}", child, shapes_by_key.get(key), decode_images)
        for key, child in _children_by_key(stored).items()
    }
    if isinstance(shapes, list) and children.keys() == shapes_by_key.keys():
        return tuple(children[key] for key in shapes_by_key)
    if isinstance(stored, tuple):
        return tuple(children.values())
    return children


def require_declared_shape(
    name: str, row_shape: tuple[int, ...], declared: tuple[int, ...] | None
) -> None:
    """Raises if a space declares rows of several axes, and the stored ones have another shape."""
    if declared is not None and len(declared) > 1 and row_shape != declared:
        raise ValueError(f"{name} has rows of shape {row_shape}, but its space has {declared}.")


def _shapes_of(space: JsonObject) -> Shapes:
    match space["type"]:
        case "Dict":
            return {key: _shapes_of(subspace) for key, subspace in space["subspaces"].items()}
        case "Tuple":
            return [_shapes_of(subspace) for subspace in space["subspaces"]]
        case "Discrete":
            return None
    return value_shape(space)


def _children_by_key(node: Mapping[str, T] | Sequence[T]) -> Mapping[str, T]:
    """Returns a dict as it is, and a tuple's parts by "0", "1" and so on, as Arrow names them."""
    if isinstance(node, Mapping):
        return node
    return {str(i): child for i, child in enumerate(node)}


def _restore_array(
    name: str, column: np.ndarray, shape: tuple[int, ...] | None, decode_images: DecodeImages
) -> np.ndarray:
    """Returns one array with its images decoded, or with its flattened rows in `shape`."""
    row_size = None if shape is None else math.prod(shape)
    # A vector that is as long as its space says is no image, whatever its first bytes are.
    if math.prod(column.shape[1:]) != row_size and _starts_with_jpeg(column):
        return decode_images(name, column, shape)
    if column.dtype == object and column.size and isinstance(column.flat[0], np.ndarray):
        raise ValueError(f"{name} has rows of different shapes.")
    if column.ndim != 2:  # Its rows were not flattened.
        return column

    if shape is None or column.shape[1:] == shape:
        return column
    if column.shape[1] == row_size:
        return column.reshape(len(column), *shape)
    require_declared_shape(name, column.shape[1:], shape)
    return column


def _starts_with_jpeg(column: np.ndarray) -> bool:
    """Returns whether the first row is a JPEG file, as bytes or as an array of them."""
    if column.ndim not in (1, 2) or not len(column):
        return False
    row = column[0]
    if not isinstance(row, bytes | np.ndarray):
        return False
    return bytes(row[: len(_JPEG_SIGNATURE)]) == _JPEG_SIGNATURE
