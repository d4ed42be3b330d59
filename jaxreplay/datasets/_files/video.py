"""Decodes an MP4 file's frames at given times. It needs the extra `video`."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay.datasets._frames import FrameOptions, is_placeholder
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    from av.container import InputContainer


def read_frames(
    folder: Path,
    name: str,
    times: np.ndarray,
    fps: float,
    options: FrameOptions,
    size_limit: SizeLimit,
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
            shape = _frame_shape(name, container)
            frames = options.allocate(name, len(times), shape, np.uint8, size_limit)
            if not is_placeholder(frames):
                _decode_into(frames, name, container, times, 0.5 / fps, options)
            return frames
    except av.FFmpegError as error:
        raise ValueError(f"{name} is a damaged video ({error.strerror}).") from error


def _frame_shape(name: str, container: "InputContainer") -> tuple[int, int, int]:
    """Returns the shape of a frame in RGB, from the video's header."""
    if not container.streams.video or not container.streams.video[0].codec_context:
        raise ValueError(f"{name} holds no video that can be decoded.")
    decoder = container.streams.video[0].codec_context
    return decoder.height, decoder.width, 3


def _decode_into(
    frames: np.ndarray,
    name: str,
    container: "InputContainer",
    times: np.ndarray,
    tolerance: float,
    options: FrameOptions,
) -> None:
    """Writes, for each time, the first frame that is less than `tolerance` seconds from it."""
    import av

    stream = container.streams.video[0]
    stream.codec_context.thread_type = "AUTO"
    is_found = np.zeros(len(times), bool)

    start_time = max(times.min() - tolerance, 0)
    stop_time = times.max() + tolerance
    container.seek(int(start_time * av.time_base))
    for frame in container.decode(stream):
        is_match = ~is_found & (abs(times - frame.time) < tolerance)
        if is_match.any():
            frames[is_match] = options.resize(frame.to_ndarray(format="rgb24"))
            is_found |= is_match
        if is_found.all() or frame.time > stop_time:
            break
    if not is_found.all():
        raise ValueError(
            f"{name} has no frame at {times[is_found.argmin()]:.3f} s. Pick fields without it."
        )
