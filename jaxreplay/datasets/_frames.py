"""Camera frames: which arrays are images, how they are resized, and what stands for skipped ones.

A pass that only counts needs no pixels. It gets a placeholder for each column of frames, which has
that column's shape and then an axis of length 0. So it takes no memory, and has rows as usual.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxreplay._base import checks
from jaxreplay._base.checks import Shape
from jaxreplay._base.records import Step
from jaxreplay.datasets._size_limit import SizeLimit

ImageSize = tuple[int, int]  # The height, and then the width.

_MAX_COLOUR_CHANNELS = 4
_MAX_STACKED_CHANNELS = 15  # These are five colour frames.
# Unless it is uint8 and has channels, only a large and roughly square array counts as an image.
_MIN_UINT8_SIDE = 8
_MIN_SIDE = 32
_MAX_ASPECT_RATIO = 2
_BILINEAR = 2  # This is Pillow's number for the filter, whose name differs between its releases.


class FrameOptions(NamedTuple):
    """What a pass over the files makes of their images.

    Attributes:
        size: The `image_size` of `load`.
        needs_pixels: If false, each column of images becomes a placeholder.
    """

    size: ImageSize | None = None
    needs_pixels: bool = True

    def allocate(
        self, name: str, count: int, stored_shape: Shape, dtype: DTypeLike, size_limit: SizeLimit
    ) -> np.ndarray:
        """Returns an array to decode `count` frames into, or else a placeholder.

        Args:
            stored_shape: The height and width of a frame in the file, and any channels.
        """
        shape = stored_shape if self.size is None else (*self.size, *stored_shape[2:])
        itemsize = np.dtype(dtype).itemsize
        description = f"{name}, in frames of shape {stored_shape},"
        # If a user enlarges the frames, that is no fault of the file.
        size_limit.add(description, (count, *min(shape, stored_shape, key=math.prod)), itemsize)
        if shape != stored_shape:  # One frame at a time is still unpacked in full.
            size_limit.check(description, math.prod(stored_shape) * itemsize)
        if not self.needs_pixels and _is_image(shape, dtype):
            return np.empty((count, *shape, 0), dtype)
        return np.empty((count, *shape), dtype)

    def resize(self, frame: np.ndarray) -> np.ndarray:
        """Returns a frame of [height, width] or [height, width, channels] in the chosen size."""
        if self.size is None or frame.shape[:2] == self.size:
            return frame
        if frame.dtype == np.uint8:
            return _resize_antialiased(frame, self.size)
        return _resize_nearest(frame, self.size)

    def apply(self, steps: Step) -> Step:
        """Returns whole episodes' steps, with the images that a file holds as arrays converted."""
        if self.size is None and self.needs_pixels:
            return steps
        obs = jax.tree.map(self._convert, steps.obs)
        last_steps = np.flatnonzero(steps.terminated | steps.truncated)

        def convert_next(next_column: np.ndarray, converted: np.ndarray) -> np.ndarray:
            """Returns a column of `next_obs`. All but an episode's last are among `obs` already."""
            if next_column.shape == converted.shape:
                return next_column
            following = np.roll(converted, -1, axis=0)
            following[last_steps] = self._convert(next_column[last_steps])
            return following

        return steps._replace(
            obs=obs,
            next_obs=jax.tree.map(convert_next, steps.next_obs, obs),
            extras=jax.tree.map(self._convert, steps.extras),
        )

    def _convert(self, column: np.ndarray) -> np.ndarray:
        """Returns a column of images resized, or as a placeholder, and any other as it is."""
        if is_placeholder(column) or not holds_images(column):
            return column
        height_axis = column.ndim + _height_axis(column.shape[1:])
        leading_shape = column.shape[:height_axis]
        size = self.size or column.shape[height_axis : height_axis + 2]
        shape = (*leading_shape, *size, *column.shape[height_axis + 2 :])
        if not self.needs_pixels and _is_image(shape[1:], column.dtype):
            return np.empty((*shape, 0), column.dtype)
        if shape == column.shape:
            return column

        resized = np.empty(shape, column.dtype)
        for index in np.ndindex(leading_shape):
            resized[index] = self.resize(column[index])
        return resized


def checked_size(image_size: Iterable[int] | None) -> ImageSize | None:
    """Returns the argument `image_size` as a tuple, and raises unless it is two whole numbers."""
    if image_size is None:
        return None
    sides = list(image_size) if isinstance(image_size, Iterable) else []
    if len(sides) != 2:
        raise ValueError(f"image_size is {image_size!r}, but must be (height, width) or None.")
    height = checks.whole_number("image_size's height", sides[0])
    width = checks.whole_number("image_size's width", sides[1])
    return height, width


def holds_images(column: np.ndarray) -> bool:
    """Returns whether each row is an image or a stack of them, or stands for one."""
    return _is_image(row_shape(column), column.dtype)


def is_placeholder(column: np.ndarray) -> bool:
    """Returns whether a column stands for images whose pixels were skipped."""
    return column.shape[-1] == 0 and _is_image(column.shape[1:-1], column.dtype)


def row_shape(column: np.ndarray) -> Shape:
    """Returns the shape of a row. For a placeholder, that is the shape which it stands for."""
    return column.shape[1:-1] if is_placeholder(column) else column.shape[1:]


def _is_image(shape: Shape, dtype: DTypeLike) -> bool:
    """Returns whether one row's array is taken for an image, or for a stack of them."""
    if len(shape) < 2 or 0 in shape:
        return False
    is_uint8 = np.dtype(dtype) == np.uint8
    if is_uint8 and len(shape) > 2:
        return True
    height_axis = _height_axis(shape)
    short_side, long_side = sorted([shape[height_axis], shape[height_axis + 1]])
    is_large = short_side >= (_MIN_UINT8_SIDE if is_uint8 else _MIN_SIDE)
    return is_large and long_side <= _MAX_ASPECT_RATIO * short_side


def _height_axis(shape: Shape) -> int:
    """Returns -3 if an image's last axis is its channels, and otherwise -2."""
    if len(shape) == 2:
        return -2
    height, _, channels = shape[-3:]
    is_stack = channels < height and channels <= _MAX_STACKED_CHANNELS
    return -3 if channels <= _MAX_COLOUR_CHANNELS or is_stack else -2


def _resize_antialiased(frame: np.ndarray, size: ImageSize) -> np.ndarray:
    """Returns a frame of uint8 resized by Pillow, whose filter widens as the frame shrinks."""
    from PIL import Image

    if frame.shape[2:] not in ((), (3,)):  # Pillow would take a second or fourth channel for alpha.
        channels = [_resize_antialiased(channel, size) for channel in np.moveaxis(frame, -1, 0)]
        return np.stack(channels, axis=-1)
    height, width = size
    return np.asarray(Image.fromarray(frame).resize((width, height), _BILINEAR))


def _resize_nearest(frame: np.ndarray, size: ImageSize) -> np.ndarray:
    """Returns the pixel under each new pixel's centre. A mean of depths or labels would be none."""
    height, width = size
    rows = (2 * np.arange(height) + 1) * frame.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * frame.shape[1] // (2 * width)
    return frame[rows[:, None], columns]
