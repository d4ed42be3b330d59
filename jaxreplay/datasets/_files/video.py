"""Decodes an MP4 file's frames at given times. It needs the extra `video`."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    from av.container import InputContainer


def read_frames(
    folder: Path, name: str, times: np.ndarray, fps: float, size_limit: SizeLimit
) -> np.ndarray:
    """Returns uint8[times, height, width, 3] in RGB: each time's frame, within half a period."""
    try:
        import av
    except ImportError:
        raise ValueError(
            "its videos need a decoder: pip install 'av>=14'. Or pick other fields."
        ) from None

    try:
        # FFmpeg is given a stream and a format, so that it takes no file for a playlist of others.
        with (folder / name).open("rb") as file, av.open(file, "r", format="mp4") as container:
            return _decode(name, container, times, 0.5 / fps, size_limit)
    except av.FFmpegError as error:
        raise ValueError(f"{name} is a damaged video ({error.strerror}).") from error


def _decode(
    name: str,
    container: "InputContainer",
    times: np.ndarray,
    tolerance: float,
    size_limit: SizeLimit,
) -> np.ndarray:
    """Returns, for each time, the first frame that is less than `tolerance` seconds from it."""
    import av

    if not container.streams.video or not container.streams.video[0].codec_context:
        raise ValueError(f"{name} holds no video that can be decoded.")
    stream = container.streams.video[0]
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"

    shape = (len(times), decoder.height, decoder.width, 3)
    size_limit.add(f"{name}, in frames of shape {shape[1:]},", shape)
    frames = np.empty(shape, np.uint8)
    is_found = np.zeros(len(times), bool)

    start_time = max(times.min() - tolerance, 0)
    stop_time = times.max() + tolerance
    container.seek(int(start_time * av.time_base))
    for frame in container.decode(stream):
        is_match = ~is_found & (abs(times - frame.time) < tolerance)
        if is_match.any():
            frames[is_match] = frame.to_ndarray(format="rgb24")
            is_found |= is_match
        if is_found.all() or frame.time > stop_time:
            break
    if not is_found.all():
        raise ValueError(
            f"{name} has no frame at {times[is_found.argmin()]:.3f} s. Pick fields without it."
        )
    return frames
