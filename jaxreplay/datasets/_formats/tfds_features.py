"""Decodes one feature of an episode's steps, as TensorFlow Datasets stores it."""

import contextlib
import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets._files import images, tfrecord
from jaxreplay.datasets._files.tfrecord import Example
from jaxreplay.datasets._frames import FrameOptions, row_shape
from jaxreplay.datasets._size_limit import SizeLimit

_Shape = tuple[int, ...]

FEATURES_FILE = "features.json"
_UNKNOWN_SIZE = -1  # In a shape, this is a dimension that was declared as None.
_INFLATE_BYTES = 2**24  # So much is unpacked at a time, where only the size is wanted.


class Feature(NamedTuple):
    """An array, an image or a text in each step. Each such one is called an element."""

    shape: _Shape
    dtype: np.dtype
    encoding: str  # This is "none", "bytes", "zlib", "image", "text" or "unknown".
    depth: int  # How many sequences it lies in, within a step. Each adds an axis.

    @property
    def stores_shapes(self) -> bool:
        """Whether each array is stored as `value` and `shape`, since its size cannot tell that."""
        return self.shape.count(_UNKNOWN_SIZE) > 1

    def count_steps(self, key: str, example: Example) -> int | None:
        """Returns a record's number of steps, or None if this feature alone does not tell it."""
        if self.depth:
            key = f"{key}/ragged_row_lengths_0"
        if key not in example or self.encoding in ("text", "unknown"):
            return None
        length = len(tfrecord.feature_values(example[key]))
        if self.depth or self.encoding != "none":
            return length
        if _UNKNOWN_SIZE in self.shape:
            return None
        return length // math.prod(self.shape)

    def decode(
        self, key: str, example: Example, rows: int, options: FrameOptions, size_limit: SizeLimit
    ) -> np.ndarray:
        """Returns a record's values, with a leading axis of steps."""
        if self.encoding == "unknown":
            raise ValueError(f"{key} is neither numbers nor an image. Pick others with fields.")
        if not self.depth:
            return self._decode_elements(key, "", example, rows, options, size_limit)

        axes = self._sequence_axes(key, example, rows)
        count = math.prod(axes)
        if not count:
            return np.zeros(axes, self.dtype)
        elements = self._decode_elements(
            key, "/ragged_flat_values", example, count, options, size_limit
        )
        if len(elements) != count:
            raise ValueError(f"{key} has {len(elements)} elements, but its lengths say {count}.")
        return elements.reshape(*axes, *elements.shape[1:])

    def _sequence_axes(self, key: str, example: Example, rows: int) -> list[int]:
        """Returns the number of steps, and then the length of the sequences at each depth."""
        prefix = f"{key}/value" if self.stores_shapes else key
        axes = [rows]
        for level in range(self.depth):
            lengths = np.asarray(_stored_values(example, f"{prefix}/ragged_row_lengths_{level}"))
            if len(lengths) != math.prod(axes):
                raise ValueError(f"{key} has {len(lengths)} lengths, unlike its steps.")
            if (lengths != lengths[:1]).any():
                raise varying_shape_error(key)
            axes.append(int(lengths.max(initial=0)))
        return axes

    def _decode_elements(
        self,
        key: str,
        suffix: str,
        example: Example,
        count: int,
        options: FrameOptions,
        size_limit: SizeLimit,
    ) -> np.ndarray:
        """Returns the elements one after another. There should be `count` of them."""
        if self.stores_shapes:
            stored_shapes = _stored_values(example, f"{key}/shape{suffix}")
            shapes = np.reshape(stored_shapes, (count, len(self.shape)))
            if (shapes != shapes[0]).any():
                raise varying_shape_error(key)
            shape = tuple(shapes[0].tolist())
            values = _stored_values(example, f"{key}/value{suffix}")
        else:
            shape = self.shape
            values = _stored_values(example, f"{key}{suffix}")
        if not len(values) and _UNKNOWN_SIZE not in shape:
            raise ValueError(f"{key} has no rows.")

        if self.encoding == "none":
            return self._decode_numbers(key, np.asarray(values), shape, count)
        if isinstance(values, np.ndarray) or not values:
            raise _wrong_count_error(key, len(values))
        if self.encoding == "image":
            return self._decode_images(key, values, options, size_limit)
        if self.encoding == "text":
            return _decode_texts(key, values, shape, count)
        return self._decode_bytes(key, values, shape, size_limit)

    def _decode_numbers(
        self, key: str, values: np.ndarray, shape: _Shape, count: int
    ) -> np.ndarray:
        """Returns the elements, from one list of all their numbers."""
        # TFDS stacks an episode's arrays, so they have one shape even if it is not declared.
        shape = _with_known_sizes(shape, len(values) // count)
        element_size = math.prod(shape)
        if element_size:
            count = len(values) // element_size
        if values.dtype.kind not in "if" or len(values) != count * element_size:
            raise _wrong_count_error(key, len(values))
        return values.astype(self.dtype).reshape(count, *shape)

    def _decode_images(
        self, key: str, files: list[bytes], options: FrameOptions, size_limit: SizeLimit
    ) -> np.ndarray:
        """Returns [elements, height, width, channels], from a file for each element."""
        packs_floats = self.dtype == np.float32
        frames = images.decode(key, files, options, size_limit, packs_floats=packs_floats)
        has_channels = len(row_shape(frames)) == 3
        return frames if has_channels else np.expand_dims(frames, 3)

    def _decode_bytes(
        self, key: str, values: list[bytes], shape: _Shape, size_limit: SizeLimit
    ) -> np.ndarray:
        """Returns the elements, from the bytes of each, which may be compressed."""
        is_compressed = self.encoding == "zlib"
        shape_is_declared = _UNKNOWN_SIZE not in shape
        if not shape_is_declared:
            first_bytes = _inflated_size(values[0]) if is_compressed else len(values[0])
            shape = _with_known_sizes(shape, first_bytes // self.dtype.itemsize)
        size_limit.add(key, (len(values), *shape), self.dtype.itemsize)

        element_bytes = math.prod(shape) * self.dtype.itemsize
        joined = bytearray()
        for row, value in enumerate(values):
            # One more byte is asked for, so that an element that is too long shows.
            data = _inflate(value, element_bytes + 1) if is_compressed else value
            if data is not None and len(data) != element_bytes and not shape_is_declared:
                raise varying_shape_error(key)
            if data is None or len(data) != element_bytes:
                raise ValueError(f"{key}[{row}] does not hold {self.dtype}{list(shape)}.")
            joined += data
        return np.frombuffer(joined, self.dtype).reshape(len(values), *shape)


def count_steps(features: Mapping[str, Feature], example: Example) -> int:
    """Returns a record's number of steps. A flag is asked first, since it costs the least."""
    flags_first = sorted(features, key=lambda name: not name.startswith("is_"))
    for name in flags_first:
        count = features[name].count_steps(f"steps/{name}", example)
        if count is not None:
            return count
    raise ValueError("it has no feature that tells its number of steps.")


def varying_shape_error(key: str) -> ValueError:
    """Returns the error for a feature whose steps do not stack into one array."""
    return ValueError(
        f"{key} varies in shape, so no array can hold it. Pick the features to read with fields."
    )


def _decode_texts(key: str, values: list[bytes], shape: _Shape, count: int) -> np.ndarray:
    """Returns the elements as an array of objects, from one list of all their texts."""
    shape = _with_known_sizes(shape, len(values) // count)
    if len(values) != count * math.prod(shape):
        raise ValueError(f"{key} has {len(values)} texts, unlike its steps.")
    return np.array(values, object).reshape(count, *shape)


def _wrong_count_error(key: str, count: int) -> ValueError:
    return ValueError(f"{key} has {count} numbers, unlike {FEATURES_FILE}.")


def _stored_values(example: Example, key: str) -> list[bytes] | np.ndarray:
    if key not in example:
        raise ValueError(f"it lacks {key}.")
    return tfrecord.feature_values(example[key])


def _with_known_sizes(shape: _Shape, total_size: int) -> _Shape:
    """Returns the shape, with its unknown dimension as large as `total_size` values make it."""
    known_size = math.prod(size for size in shape if size != _UNKNOWN_SIZE)
    return tuple(total_size // known_size if size == _UNKNOWN_SIZE else size for size in shape)


def _inflate(compressed: bytes, max_bytes: int) -> bytes | None:
    """Returns at most `max_bytes` of the unpacked data, or None if it is damaged."""
    try:
        return zlib.decompressobj().decompress(compressed, max_bytes)
    except zlib.error:
        return None


def _inflated_size(compressed: bytes) -> int:
    """Returns how many bytes there are before any damage, without holding them all at once."""
    inflater = zlib.decompressobj()
    size = 0
    with contextlib.suppress(zlib.error):
        while piece := inflater.decompress(compressed, _INFLATE_BYTES):
            size += len(piece)
            compressed = inflater.unconsumed_tail
    return size
