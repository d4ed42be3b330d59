"""A column of JPEG or PNG files as one array."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreplay.datasets._allowance import Allowance


def decode(name: str, files: Sequence[Any] | np.ndarray, allowance: Allowance) -> np.ndarray:
    # Not `Image.open`, whose own limit on pixels would warn or raise before ours.
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile

    kind = PngImageFile if bytes(files[0][:4]) == b"\x89PNG" else JpegImageFile
    for row, file in enumerate(files):
        try:
            image = kind(io.BytesIO(bytes(file)))
            bands = 3 if image.mode == "P" else len(image.getbands())
            shape = (image.height, image.width, *([bands] if bands > 1 else []))
            if row == 0:
                dtype = np.dtype(np.uint16 if image.mode.startswith("I") else np.uint8)
                what = f"{name}, in frames of shape {shape},"
                allowance.spend(what, (len(files), *shape), dtype.itemsize)
                frames = np.empty((len(files), *shape), dtype)
            if shape != frames.shape[1:]:
                raise ValueError(f"{name}[{row}] has shape {shape}, unlike the frames before it.")
            frames[row] = np.asarray(image.convert("RGB") if image.mode == "P" else image)
        except (OSError, SyntaxError) as error:
            raise ValueError(
                f"{name}[{row}] is a damaged {kind.format} image ({error})."
            ) from error
    return frames
