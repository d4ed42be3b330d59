"""Writes small LeRobot folders, laid out as versions 2.1 and 3.0 have them."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

LENGTHS, FPS, CAMERA = [3, 4, 2], 10, "observation.images.top"
STARTS = [0, 3, 7]
NOW = [0, 1, 3, 4, 5, 7]  # The rows that have a next one in their episode.
PATHS = {
    2: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    3: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}
versions = pytest.mark.parametrize("version", [2, 3])


def frame(row):
    """Its red tells the row."""
    return np.full((64, 64, 3), (20 + 25 * row, 60, 200), np.uint8)


def rows_shown(frames):
    np.testing.assert_allclose(frames[..., 2], 200, atol=8)
    return np.round((frames[..., 0].mean(axis=(1, 2)) - 20) / 25).tolist()


def write_video(path, rows, codec):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, {"g": "2"}, width=64, height=64)
        for row in rows:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame(row))))
        container.mux(stream.encode())


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)


def write(folder, version, *, codec=None, features=(), **more):
    """Row r has the state [r, -r], the action [10 r] and the reward r."""
    row, episode = np.arange(9), np.repeat(range(3), LENGTHS)
    columns = {
        "observation.state": np.float32([row, -row]).T.tolist(),
        "action": np.float32(10 * row[:, None]).tolist(),
        "next.reward": np.float32(row),
        "timestamp": np.float32((row - np.repeat(STARTS, LENGTHS)) / FPS),
        "episode_index": episode,
    } | more
    table = pa.table({name: values for name, values in columns.items() if values is not None})
    described = {name: {"dtype": "float32", "shape": [1]} for name in table.column_names}
    if codec:
        described[CAMERA] = {"dtype": "video", "shape": [64, 64, 3]}
    data_path, video_path = PATHS[version]
    listed = []
    for i, length in enumerate(LENGTHS):
        listed.append({"episode_index": i, "length": length})
        keys = {"episode_chunk": i // 2, "episode_index": i, "chunk_index": 0, "file_index": i // 2}
        held = episode == i if version == 2 else episode // 2 == i // 2
        write_table(folder / data_path.format(**keys), table.filter(held))
        if codec:
            write_video(folder / video_path.format(video_key=CAMERA, **keys), row[held], codec)
        if version == 3:
            for group in ("data", f"videos/{CAMERA}"):
                listed[i] |= {f"{group}/chunk_index": 0, f"{group}/file_index": i // 2}
            listed[i][f"videos/{CAMERA}/from_timestamp"] = (STARTS[i] - row[held][0]) / FPS
    (folder / "meta").mkdir()
    if version == 2:
        (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    else:
        write_table(
            folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed)
        )
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "total_episodes": 3, "chunks_size": 2}
    info |= {"data_path": data_path, "video_path": video_path}
    (folder / "meta/info.json").write_text(
        json.dumps(info | {"features": described | dict(features)})
    )
    return folder


def pictures(frames, kind):
    cells = []
    for picture in frames:
        Image.fromarray(picture).save(saved := io.BytesIO(), kind)
        cells.append({"bytes": saved.getvalue(), "path": "unused"})
    return cells
