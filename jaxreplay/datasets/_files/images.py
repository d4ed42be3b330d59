"""A column of JPEG, PNG or TIFF files as one array."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreplay.datasets._allowance import Allowance

_PNG = b"\x89PNG"
_TIFF = (b"II*\0", b"MM\0*")
# Bytes 24 and 25 of a PNG are its bit depth and colour type. Pillow reads these in 8 bits.
_DEEP_PNG_CHANNELS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}
_BITS_PER_SAMPLE, _TILE_WIDTH = 258, 322  # Tags of TIFF.


def decode(name: str, files: Sequence[Any] | np.ndarray, allowance: Allowance) -> np.ndarray:
    """Returns [files, height, width], with an axis of channels if there are several."""
    for row, stored in enumerate(files):
        file = bytes(stored)
        kind = _pillow_class(file)
        try:
            image = kind(io.BytesIO(file))
            shape, dtype = _layout(f"{name}[{row}]", image, file)
            if row == 0:
                what = f"{name}, in frames of shape {shape},"
                allowance.spend(what, (len(files), *shape), dtype.itemsize)
                frames = np.empty((len(files), *shape), dtype)
            if shape != frames.shape[1:]:
                raise ValueError(f"{name}[{row}] has shape {shape}, unlike the frames before it.")
            if dtype != frames.dtype:
                raise ValueError(f"{name}[{row}] holds {dtype}, unlike the frames before it.")
            if image.format == "PNG" and file[24:26] in _DEEP_PNG_CHANNELS:
                frames[row] = _deep_png(name, file)[..., : shape[-1]]
            else:
                frames[row] = np.asarray(image.convert("RGB") if image.mode == "P" else image)
        except (OSError, SyntaxError) as error:
            raise ValueError(
                f"{name}[{row}] is a damaged {kind.format} image ({error})."
            ) from error
    return frames


def _pillow_class(file: bytes) -> Any:
    # Not `Image.open`, whose own limit on pixels would warn or raise before ours.
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile
    from PIL.TiffImagePlugin import TiffImageFile

    if file.startswith(_TIFF):
        return TiffImageFile
    return PngImageFile if file.startswith(_PNG) else JpegImageFile


def _layout(name: str, image: Any, file: bytes) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and type of an image's pixels, from its header."""
    channels = 3 if image.mode == "P" else len(image.getbands())
    dtype: np.dtype = np.dtype(np.uint8)
    if image.format == "PNG" and file[24] == 16:
        channels = _DEEP_PNG_CHANNELS.get(file[24:26], 1)
        dtype = np.dtype(np.uint16)
    elif image.format == "TIFF":
        # Tiles may be of any size, whatever the image's, and Pillow reads colours in 8 bits.
        is_deep = max(image.tag_v2.get(_BITS_PER_SAMPLE, [1])) > 8
        if _TILE_WIDTH in image.tag_v2 or (is_deep and channels > 1):
            raise ValueError(f"{name} is a TIFF in tiles or in 16-bit colour. Save it as a PNG.")
        if is_deep:
            dtype = np.dtype({"F": np.float32, "I": np.int32}.get(image.mode, np.uint16))
    size = (image.height, image.width)
    return (size if channels == 1 else (*size, channels)), dtype


def _deep_png(name: str, file: bytes) -> np.ndarray:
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
    frame: Any = frames[0]
    channels = len(frame.format.components)
    lines = np.frombuffer(frame.planes[0], ">u2").reshape(frame.height, -1)
    return lines[:, : frame.width * channels].reshape(frame.height, frame.width, channels)
