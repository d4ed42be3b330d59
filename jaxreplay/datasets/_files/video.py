"""An MP4 file's frames at given times. It needs the extra `video`."""

from pathlib import Path

import numpy as np

from jaxreplay.datasets._allowance import Allowance


def frames(
    folder: Path, name: str, times: np.ndarray, fps: float, allowance: Allowance
) -> np.ndarray:
    """uint8[times, height, width, 3] in RGB: for each time, the frame within half a period."""
    try:
        import av
    except ImportError:
        raise ValueError(
            "its videos need a decoder: pip install 'av>=14'. Or pick other fields."
        ) from None

    found, reach = np.zeros(len(times), bool), 0.5 / fps
    try:
        # With a stream and a format, so that FFmpeg takes no file for a playlist of others.
        with (folder / name).open("rb") as file, av.open(file, "r", format="mp4") as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise ValueError(f"{name} holds no video that can be decoded.")
            stream = container.streams.video[0]
            decoder = stream.codec_context
            decoder.thread_type = "AUTO"
            shape = (len(times), decoder.height, decoder.width, 3)
            allowance.spend(f"{name}, in frames of shape {shape[1:]},", shape)
            result = np.empty(shape, np.uint8)
            container.seek(int(max(times.min() - reach, 0) * av.time_base))
            for frame in container.decode(stream):
                if (rows := ~found & (abs(times - frame.time) < reach)).any():
                    result[rows], found[rows] = frame.to_ndarray(format="rgb24"), True
                if found.all() or frame.time > times.max() + reach:
                    break
    except av.FFmpegError as error:
        raise ValueError(f"{name} is a damaged video ({error.strerror}).") from error
    if not found.all():
        raise ValueError(
            f"{name} has no frame at {times[found.argmin()]:.3f} s. Pick fields without it."
        )
    return result
