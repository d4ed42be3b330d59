"""How TensorFlow Datasets stores one feature of an episode's steps."""

import contextlib
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import images, tfrecord

Stored = Mapping[str, Any]  # One record's features, by their keys.

FEATURES = "features.json"
_UNKNOWN = -1  # A dimension that was declared as None.
_INFLATE_BYTES = 2**24


class Feature(NamedTuple):
    """An array or an image in each step."""

    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str  # none, bytes, zlib, image or unknown
    depth: int  # How many sequences it lies in, within a step. Each adds an axis.

    @property
    def stores_shapes(self) -> bool:
        """Whether each array is stored as `value` and `shape`, since its size cannot tell that."""
        return self.shape.count(_UNKNOWN) > 1

    def decode(self, key: str, stored: Stored, rows: int, allowance: Allowance) -> np.ndarray:
        """Returns an episode's values, with a leading axis of steps."""
        if self.encoding == "unknown":
            raise ValueError(f"{key} is neither numbers nor an image. Pick others with fields.")
        if not self.depth:
            return self._elements(key, "", stored, rows, allowance)

        axes = [rows]
        prefix = f"{key}/value" if self.stores_shapes else key
        for level in range(self.depth):
            lengths = np.asarray(_values(stored, f"{prefix}/ragged_row_lengths_{level}"))
            if len(lengths) != math.prod(axes):
                raise ValueError(f"{key} has {len(lengths)} lengths, unlike its steps.")
            if (lengths != lengths[:1]).any():
                raise varies(key)
            axes.append(int(lengths.max(initial=0)))
        count = math.prod(axes)
        if not count:
            return np.zeros(axes, self.dtype)
        elements = self._elements(key, "/ragged_flat_values", stored, count, allowance)
        if len(elements) != count:
            raise ValueError(f"{key} has {len(elements)} elements, but its lengths say {count}.")
        return elements.reshape(*axes, *elements.shape[1:])

    def steps(self, key: str, stored: Stored) -> int | None:
        """Returns the number of steps, or None if this feature alone does not tell it."""
        if self.depth:
            key = f"{key}/ragged_row_lengths_0"
        if key not in stored or self.encoding == "unknown":
            return None
        length = len(tfrecord.values(stored[key]))
        if self.depth or self.encoding != "none":
            return length
        return None if _UNKNOWN in self.shape else length // math.prod(self.shape)

    def _elements(
        self, key: str, suffix: str, stored: Stored, count: int, allowance: Allowance
    ) -> np.ndarray:
        """Returns the arrays or images one after another. There should be `count` of them."""
        shape = self.shape
        if self.stores_shapes:
            shapes = np.reshape(_values(stored, f"{key}/shape{suffix}"), (count, len(shape)))
            if (shapes != shapes[0]).any():
                raise varies(key)
            shape = tuple(shapes[0].tolist())
            suffix = f"/value{suffix}"
        values = _values(stored, key + suffix)
        if not len(values) and _UNKNOWN not in shape:
            raise ValueError(f"{key} has no rows.")

        if self.encoding == "none":
            return self._numbers(key, np.asarray(values), shape, count)
        if isinstance(values, np.ndarray) or not values:
            raise ValueError(f"{key} has {len(values)} numbers, unlike {FEATURES}.")
        if self.encoding == "image":
            frames = images.decode(key, values, allowance)
            if self.dtype == np.float32:  # Its four bytes are stored as a PNG's four channels.
                return frames.view("<f4")
            return frames if frames.ndim == 4 else frames[..., None]
        return self._unpacked(key, values, shape, allowance)

    def _numbers(
        self, key: str, values: np.ndarray, shape: tuple[int, ...], count: int
    ) -> np.ndarray:
        # TFDS stacks an episode's arrays, so they have one shape even if it is not declared.
        shape = _resolved(shape, len(values) // count)
        size = math.prod(shape)
        count = len(values) // size if size else count
        if values.dtype.kind not in "if" or len(values) != count * size:
            raise ValueError(f"{key} has {len(values)} numbers, unlike {FEATURES}.")
        return values.astype(self.dtype).reshape(count, *shape)

    def _unpacked(
        self, key: str, values: list[bytes], shape: tuple[int, ...], allowance: Allowance
    ) -> np.ndarray:
        is_packed = self.encoding == "zlib"
        is_declared = _UNKNOWN not in shape
        if not is_declared:
            first = _inflated_size(values[0]) if is_packed else len(values[0])
            shape = _resolved(shape, first // self.dtype.itemsize)
        allowance.spend(key, (len(values), *shape), self.dtype.itemsize)
        nbytes = math.prod(shape) * self.dtype.itemsize
        joined = bytearray()
        for row, value in enumerate(values):
            raw = _inflate(value, nbytes + 1) if is_packed else value
            if raw is not None and len(raw) != nbytes and not is_declared:
                raise varies(key)
            if raw is None or len(raw) != nbytes:
                raise ValueError(f"{key}[{row}] does not hold {self.dtype}{list(shape)}.")
            joined += raw
        return np.frombuffer(joined, self.dtype).reshape(len(values), *shape)


def count_steps(features: Mapping[str, Feature], stored: Stored) -> int:
    """Returns a record's number of steps. A flag is asked first, since it costs the least."""
    for name in sorted(features, key=lambda name: not name.startswith("is_")):
        count = features[name].steps(f"steps/{name}", stored)
        if count is not None:
            return count
    raise ValueError("it has no feature that tells its number of steps.")


def varies(key: str) -> ValueError:
    """Returns the error for a feature whose steps do not stack into one array."""
    return ValueError(
        f"{key} varies in shape, so no array can hold it. Pick the features to read with fields."
    )


def _values(stored: Stored, key: str) -> list[bytes] | np.ndarray:
    if key not in stored:
        raise ValueError(f"it lacks {key}.")
    return tfrecord.values(stored[key])


def _resolved(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Returns the shape, with its unknown dimension as large as `size` elements make it."""
    known = math.prod(side for side in shape if side != _UNKNOWN)
    return tuple(size // known if side == _UNKNOWN else side for side in shape)


def _inflate(packed: bytes, most: int) -> bytes | None:
    """Returns at most so many bytes, or None if they are damaged."""
    try:
        return zlib.decompressobj().decompress(packed, most)
    except zlib.error:
        return None


def _inflated_size(packed: bytes) -> int:
    """Returns how many bytes there are before any damage, without holding them all at once."""
    inflater = zlib.decompressobj()
    size = 0
    with contextlib.suppress(zlib.error):
        while piece := inflater.decompress(packed, _INFLATE_BYTES):
            size += len(piece)
            packed = inflater.unconsumed_tail
    return size
