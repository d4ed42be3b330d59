"""Decodes a column of JPEG, PNG or TIFF files into one array."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreplay._base.checks import Shape
from jaxreplay.datasets._frames import FrameOptions, is_placeholder
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile
    from PIL.TiffImagePlugin import TiffImageFile

_PNG_SIGNATURE = b"\x89PNG"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")

_PNG_BIT_DEPTH = 24  # This is the index of a byte, and the colour type is the next one.
# The channels for each bit depth and colour type that Pillow would reduce to 8 bits.
_PNG_16_BIT_CHANNELS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}

_TIFF_BITS_PER_SAMPLE_TAG = 258
_TIFF_TILE_WIDTH_TAG = 322
_PALETTE_MODE = "P"


def decode(
    name: str,
    files: Sequence[bytes] | np.ndarray,
    options: FrameOptions,
    size_limit: SizeLimit,
    *,
    packs_floats: bool = False,
) -> np.ndarray:
    """Returns [files, height, width], with an axis of channels if there are several.

    Args:
        packs_floats: Whether a pixel's four channels are the bytes of one float32.
    """
    first_shape, first_dtype = read_header(name, files)
    if packs_floats:
        frames = options.allocate(name, len(files), (*first_shape[:2], 1), np.float32, size_limit)
    else:
        frames = options.allocate(name, len(files), first_shape, first_dtype, size_limit)
    if is_placeholder(frames):
        return frames

    for row, stored in enumerate(files):
        file = bytes(stored)
        with _open(f"{name}[{row}]", file) as image:
            shape, dtype = _shape_and_dtype(f"{name}[{row}]", image, file)
            if shape != first_shape:
                raise ValueError(f"{name}[{row}] has shape {shape}, unlike the frames before it.")
            if dtype != first_dtype:
                raise ValueError(f"{name}[{row}] holds {dtype}, unlike the frames before it.")
            pixels = _pixels(name, image, file)
        frames[row] = options.resize(pixels.view("<f4") if packs_floats else pixels)
    return frames


def read_header(name: str, files: Sequence[bytes] | np.ndarray) -> tuple[Shape, np.dtype]:
    """Returns the shape and dtype of the first file's pixels, without decoding them."""
    file = bytes(files[0])
    with _open(f"{name}[0]", file) as image:
        return _shape_and_dtype(f"{name}[0]", image, file)


@contextlib.contextmanager
def _open(name: str, file: bytes) -> Iterator["ImageFile"]:
    """Yields an image whose header is read, and turns any sign of damage into a `ValueError`."""
    image_class = _pillow_class(file)
    try:
        yield image_class(io.BytesIO(file))
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{name} is a damaged {image_class.format} image ({error}).") from error


def _pillow_class(file: bytes) -> "type[ImageFile]":
    """Returns the class that reads a file. `Image.open` would apply its own limit before ours."""
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile
    from PIL.TiffImagePlugin import TiffImageFile

    if file.startswith(_TIFF_SIGNATURES):
        return TiffImageFile
    if file.startswith(_PNG_SIGNATURE):
        return PngImageFile
    return JpegImageFile


def _shape_and_dtype(name: str, image: "ImageFile", file: bytes) -> tuple[Shape, np.dtype]:
    """Returns the shape and dtype of an image's pixels, from its header."""
    from PIL.TiffImagePlugin import TiffImageFile

    channels = 3 if image.mode == _PALETTE_MODE else len(image.getbands())
    dtype: np.dtype = np.dtype(np.uint8)
    if image.format == "PNG" and file[_PNG_BIT_DEPTH] == 16:
        channels = _16_bit_png_channels(file) or 1
        dtype = np.dtype(np.uint16)
    elif isinstance(image, TiffImageFile):
        dtype = _tiff_dtype(name, image, channels)
    if channels == 1:
        return (image.height, image.width), dtype
    return (image.height, image.width, channels), dtype


def _tiff_dtype(name: str, image: "TiffImageFile", channels: int) -> np.dtype:
    """Returns the dtype of a TIFF's pixels, and raises for a kind of TIFF that is not read."""
    has_over_8_bits = max(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE_TAG, [1])) > 8
    # Tiles may be of any size, whatever the image's, and Pillow reads colours in 8 bits.
    if _TIFF_TILE_WIDTH_TAG in image.tag_v2 or (has_over_8_bits and channels > 1):
        raise ValueError(f"{name} is a TIFF in tiles or in 16-bit colour. Save it as a PNG.")
    if not has_over_8_bits:
        return np.dtype(np.uint8)
    return np.dtype({"F": np.float32, "I": np.int32}.get(image.mode, np.uint16))


def _16_bit_png_channels(file: bytes) -> int | None:
    """Returns the channels of a PNG that has several of 16 bits, and None for any other PNG."""
    return _PNG_16_BIT_CHANNELS.get(file[_PNG_BIT_DEPTH : _PNG_BIT_DEPTH + 2])


def _pixels(name: str, image: "ImageFile", file: bytes) -> np.ndarray:
    """Returns the decoded pixels of one image."""
    if image.format == "PNG":
        channels = _16_bit_png_channels(file)
        if channels is not None:
            return _decode_16_bit_png(name, file)[..., :channels]
    if image.mode == _PALETTE_MODE:
        return np.asarray(image.convert("RGB"))
    return np.asarray(image)


def _decode_16_bit_png(name: str, file: bytes) -> np.ndarray:
    """Returns uint16[height, width, channels] of a PNG that has several channels of 16 bits."""
    try:
        import av
    except ImportError:
        raise ValueError(
            f"{name} has 16-bit colours, which need a decoder: pip install 'av>=14'. "
            "Or pick other fields."
        ) from None

    decoder = av.CodecContext.create("png", "r")
    try:
        frames = [*decoder.decode(av.Packet(file)), *decoder.decode(None)]
    except av.FFmpegError as error:
        raise OSError(error.strerror) from error
    if not frames:
        raise OSError("it holds no pixels")
    # PyAV has no conversion for grey with alpha, so take FFmpeg's padded big-endian lines.
    frame: Any = frames[0]  # PyAV's types do not say that a plane is a buffer.
    channels = len(frame.format.components)
    lines = np.frombuffer(frame.planes[0], ">u2").reshape(frame.height, -1)
    return lines[:, : frame.width * channels].reshape(frame.height, frame.width, channels)
