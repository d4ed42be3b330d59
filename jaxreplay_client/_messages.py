"""A message as bytes: a JSON header, and arrays that are named by their paths.

A message is the header's length in four bytes, the header, and then each array's bytes from a
multiple of 16. It is not in Arrow's own format, whose reader decompresses without a bound, and
before PyArrow 14.0.1 unpickles what a peer sends.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Header = dict[str, Any]  # A JSON object.
Path = tuple[str, ...]  # The keys that lead to an array. A lone array has none.
Arrays = Mapping[Path, np.ndarray]

_LENGTH_BYTES = 4
_ALIGNMENT = 16
_LARGEST_REUSED_BYTES = 30 * 2**20  # glibc takes no note of a block above 32 MiB.
_DTYPE_NAMES = [np.dtype(code).name for code in "?bBhHiIqQefdFD"]
_DTYPES = {name: np.dtype(name) for name in _DTYPE_NAMES}


class Message(NamedTuple):
    header: Header
    arrays: Arrays


def encode(header: Header, arrays: Arrays | None = None) -> bytes:
    arrays = arrays or {}
    table = [[path, array.dtype.name, array.shape] for path, array in arrays.items()]
    text = json.dumps([header, table]).encode()
    parts: list[Any] = [len(text).to_bytes(_LENGTH_BYTES, "little"), text]
    size = _LENGTH_BYTES + len(text)
    for array in arrays.values():
        padding = -size % _ALIGNMENT
        parts += [bytes(padding), np.ascontiguousarray(array, _DTYPES[array.dtype.name])]
        size += padding + array.nbytes
    return b"".join(parts)


def decode(body: Any) -> Message:
    """Returns the message in a buffer. Its arrays are views, so they are as aligned as that is."""
    try:
        return _decode(np.frombuffer(body, np.uint8))
    except (KeyError, RecursionError, TypeError, ValueError):
        raise ValueError("The message is damaged, or is not one of jaxreplay's.") from None


def prepare_allocator() -> None:
    """Has glibc reuse the memory of large messages, which makes them three times as quick.

    It gives a freed block back to the system, and pays a fault for each page of the next, unless
    the process has once freed a larger one. So this frees one, without touching its pages.
    """
    np.empty(_LARGEST_REUSED_BYTES, np.uint8)


def can_encode(dtype: np.dtype) -> bool:
    return dtype.name in _DTYPES


def nested(arrays: Mapping[Path, Any]) -> Any:
    """Returns values as nested dicts, in which their paths lead to them."""
    root: dict[str, Any] = {}
    for path, array in arrays.items():
        *parents, name = "tree", *path
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return root.get("tree", {})


def spell(path: Path) -> str:
    """Returns a path as a user would write it, such as items["obs"]."""
    return path[0] + "".join(f'["{name}"]' for name in path[1:])


def _decode(body: np.ndarray) -> Message:
    end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES].tobytes(), "little")
    header, table = json.loads(body[_LENGTH_BYTES:end].tobytes())
    arrays = {}
    for path, dtype_name, shape in table:
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError("A shape is not whole numbers.")
        dtype = _DTYPES[dtype_name]
        start = end + -end % _ALIGNMENT
        end = start + math.prod(shape) * dtype.itemsize
        arrays[tuple(path)] = body[start:end].view(dtype).reshape(shape)
    if end != len(body) or not isinstance(header, dict):
        raise ValueError("The table does not describe the message.")
    return Message(header, arrays)
