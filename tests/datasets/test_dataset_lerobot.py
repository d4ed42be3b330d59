"""LeRobot folders, laid out as versions 2.1 and 3.0 write them, whole and partly downloaded."""

import io
import json
import re
import sys

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from jaxreplay import datasets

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


def last(folder, ending):
    return max(path for path in folder.glob(f"[dv]*/**/*.{ending}"))


@versions
def test_each_step_goes_from_a_row_to_the_next_of_its_episode(tmp_path, version):
    episodes = datasets.load(write(tmp_path, version))
    steps = episodes.steps
    assert steps.obs["state"].tolist() == [[row, -row] for row in NOW]
    assert steps.next_obs["state"][:, 0].tolist() == [row + 1 for row in NOW]
    assert steps.action.tolist() == [[10 * row] for row in NOW]
    assert steps.truncated.tolist() == [0, 1, 0, 0, 1, 1]
    assert (episodes.rows, episodes.returns.tolist()) == (9, [3, 18, 15])


@pytest.mark.parametrize(
    ("version", "codec"),
    [(2, "libx264"), (3, "libx264"), pytest.param(3, "libsvtav1", marks=pytest.mark.slow)],
)
def test_each_row_gets_its_own_frame_of_the_video(tmp_path, version, codec):
    steps = datasets.load(write(tmp_path, version, codec=codec)).steps
    assert rows_shown(steps.obs["images.top"]) == NOW
    assert rows_shown(steps.next_obs["images.top"]) == [row + 1 for row in NOW]


def test_images_in_the_table_are_decoded(tmp_path):
    def png(row):
        Image.fromarray(frame(row)).save(saved := io.BytesIO(), "PNG")
        return {"bytes": saved.getvalue(), "path": "unused.png"}

    features = {CAMERA: {"dtype": "image", "shape": [64, 64, 3]}}
    write(tmp_path, 3, features=features, **{CAMERA: list(map(png, range(9)))})
    obs = datasets.load(tmp_path, fields=[CAMERA]).steps.obs
    assert obs.keys() == {"images.top"}
    np.testing.assert_array_equal(obs["images.top"], list(map(frame, NOW)))


@pytest.mark.parametrize(
    ("flags", "time_limit", "terminated"),
    [
        ({"next.done": [2, 6, 8]}, None, []),
        ({"next.done": [2, 6, 8]}, 4, [2, 8]),
        ({"next.done": [2, 6, 8], "next.success": [5, 6]}, None, [6]),
        ({"next.done": [2, 6], "next.truncated": [6]}, None, [2]),
    ],
)
def test_an_episode_terminates_only_if_a_time_limit_is_ruled_out(
    tmp_path, flags, time_limit, terminated
):
    write(tmp_path, 3, **{name: np.isin(range(9), rows) for name, rows in flags.items()})
    steps = datasets.load(tmp_path, time_limit=time_limit).steps
    assert steps.obs["state"][steps.terminated, 0].tolist() == terminated


@versions
@pytest.mark.parametrize("left", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_what_was_downloaded_loads_and_the_rest_is_named(tmp_path, version, left):
    file = last(write(tmp_path, version), "parquet")
    file.unlink() if left is None else file.write_bytes(left)
    with pytest.warns(RuntimeWarning, match=r"lacks 1 of 3 episodes: 2\.$"):
        assert datasets.load(tmp_path).returns.tolist() == [3, 18]


@versions
def test_a_missing_video_costs_the_camera_or_if_that_was_picked_the_episode(tmp_path, version):
    last(write(tmp_path, version, codec="libx264"), "mp4").unlink()
    with pytest.warns(RuntimeWarning, match=f"videos of {CAMERA} for episodes 2, so that camera"):
        episodes = datasets.load(tmp_path)
    assert (len(episodes), list(episodes.steps.obs)) == (3, ["state"])
    with pytest.warns(RuntimeWarning, match="for episodes 2, so those are left out"):
        episodes = datasets.load(tmp_path, fields=["images.top", "state"])
    assert rows_shown(episodes.steps.obs["images.top"]) == NOW[:5]


def test_only_a_camera_needs_the_extra(tmp_path, monkeypatch):
    write(tmp_path, 3, codec="libx264")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match=re.escape("pip install 'av>=14'")):
        datasets.load(tmp_path)
    assert len(datasets.load(tmp_path, fields=["observation.state", "action"])) == 3


def test_a_depth_video_does_not_pass_for_colours(tmp_path):
    depth = {"dtype": "video", "shape": [64, 64, 1], "info": {"is_depth_map": True}}
    write(tmp_path, 3, codec="libx264", features={CAMERA: depth})
    with pytest.warns(RuntimeWarning, match=f"depth videos are not read: {CAMERA}"):
        assert list(datasets.load(tmp_path).steps.obs) == ["state"]


def test_a_log_without_rewards_loads_and_says_so(tmp_path):
    with pytest.warns(RuntimeWarning, match="it has no rewards"):
        episodes = datasets.load(write(tmp_path, 2, **{"next.reward": None}))
    assert not episodes.steps.reward.any()
    assert episodes.summary()["has_rewards"] is episodes.has_rewards is False
    assert "no rewards" in repr(episodes)


def test_frames_that_memory_cannot_hold_are_refused_before_any_is_decoded(tmp_path):
    huge = {"dtype": "video", "shape": [10**6, 10**6, 3]}
    write(tmp_path, 3, codec="libx264", features={CAMERA: huge})
    with pytest.raises(ValueError, match=r"would take 54,000 GB.*datasets\.Stream"):
        datasets.load(tmp_path)


def edit(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit("meta/info.json", "v2.0", "v1.6"), "codebase_version is v1.6"),
        (edit("meta/info.json", '"fps"', '"rate"'), "meta/info.json lacks fps"),
        (edit("meta/info.json", "data/", "../"), "outside its folder"),
        (edit("meta/info.json", "{episode_chunk:03d}", "{x}"), "with an unknown {x}"),
        (edit("meta/episodes.jsonl", "4}", "4"), "line 2 of its meta/episodes.jsonl is not JSON"),
        (lambda at: last(at, "parquet").write_bytes(b"PAR1"), "000002.parquet cannot be read"),
        (lambda at: last(at, "mp4").write_bytes(b"x" * 99), "000002.mp4 is a damaged video"),
        (lambda at: write_video(last(at, "mp4"), [7], "libx264"), "has no frame at 0.100 s"),
    ],
)
def test_damage_is_named_with_its_place(tmp_path, damage, message):
    damage(write(tmp_path, 2, codec="libx264"))
    with pytest.raises(ValueError, match=rf"^{re.escape(str(tmp_path))}: .*{re.escape(message)}"):
        datasets.load(tmp_path)


def test_a_bad_value_is_named_by_its_episode_and_row(tmp_path):
    write(tmp_path, 3, action=[[np.nan if row == 5 else 0.0] for row in range(9)])
    with pytest.raises(ValueError, match=re.escape("episode 1/action[2, 0] is nan")):
        datasets.load(tmp_path)
