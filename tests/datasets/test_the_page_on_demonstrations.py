"""The manual's way from two folders to normalized chunks, on LeRobot's format and on RLDS."""

import json

import jax
import lerobot_files as lerobot
import numpy as np
import pytest
from manual import DOCS, run_page

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

PAGE = DOCS / "demonstrations.md"
LENGTHS = [10, 12, 11]  # Each is shorter than a chunk.


@pytest.fixture(autouse=True)
def _as_a_user_runs_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield


def write_lerobot(folder, scale, task):
    """Row r has the state [r, 1] and the action [r], both times `scale`."""
    data_path, video_path = lerobot.PATHS[2]
    features = {
        name: {"dtype": "float32", "shape": [1]}
        for name in ("observation.state", "action", "timestamp")
    }
    features |= {"task_index": {"dtype": "int64", "shape": [1]}}
    features[lerobot.CAMERA] = {"dtype": "video", "shape": [64, 64, 3]}
    for i, length in enumerate(LENGTHS):
        time = np.arange(length)
        row = np.float32(scale * (time + sum(LENGTHS[:i])))
        columns = {
            "observation.state": [[value, scale] for value in row.tolist()],
            "action": row[:, None].tolist(),
            "timestamp": np.float32(time / lerobot.FPS),
            "episode_index": np.full(length, i),
            "task_index": 0 * time,
        }
        keys = {"episode_chunk": 0, "episode_index": i}
        lerobot.write_table(folder / data_path.format(**keys), lerobot.pa.table(columns))
        lerobot.write_video(
            folder / video_path.format(video_key=lerobot.CAMERA, **keys), time % 9, "mpeg4"
        )
    (folder / "meta").mkdir()
    listed = [{"episode_index": i, "length": length} for i, length in enumerate(LENGTHS)]
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}))
    info = {"codebase_version": "v2.1", "fps": lerobot.FPS, "total_episodes": 3, "chunks_size": 9}
    info |= {"data_path": data_path, "video_path": video_path, "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no rewards")
def test_two_lerobot_folders_become_normalized_chunks_mixed_by_weight(tmp_path):
    write_lerobot(tmp_path / "pick-cube", scale=1, task="pick")
    write_lerobot(tmp_path / "stack-cups", scale=1000, task="stack")
    page = run_page(PAGE)
    assert page["instruction"] == ["pick", "stack"][page["batch"].source[0]]

    for source, scale in enumerate([1, 1000]):
        train, held_out = (
            page[name].contents(source=source).trim().data for name in ("train", "held_out")
        )
        first_actions = np.concatenate([train.action[:, 0, 0], held_out.action[:, 0, 0]])
        assert sorted(first_actions) == [scale * row for row in range(sum(LENGTHS))]
        assert len(held_out.action) in LENGTHS

        scaled = page["normalize"](train, np.full(len(train.action), source))
        for values in (scaled.action[:, 0, 0], scaled.obs["state"][:, -1, 0]):
            np.testing.assert_allclose([values.mean(), values.std()], [0, 1], atol=1e-5)
        assert not scaled.obs["state"][..., 1].any()
        assert scaled.obs["images.top"].shape[1:] == (2, 96, 128, 3)
    assert np.bincount(page["train"].sample(64).source).tolist() == [48, 16]


@pytest.mark.slow
def test_real_rlds_folders_take_the_same_way(public_data):
    fields = {"obs": ["image_0", "state"], "extras": ["language_instruction"]}
    assert str(fields).replace("'", '"') in PAGE.read_text()
    page = run_page(PAGE, skip=1, folders=[public_data / "rlds/bridge_dataset"] * 2, fields=fields)
    assert len(page["train"]) + len(page["held_out"]) == 2 * 250
    assert page["chunk"].obs["image_0"].shape == (64, 2, 96, 128, 3)
    assert page["chunk"].mask.sum(axis=1).max() == 10
    assert isinstance(page["instruction"], str)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no rewards")
def test_a_lerobot_folder_mixes_with_an_rlds_one_in_a_common_form(tmp_path, public_data):
    write_lerobot(tmp_path / "pick-cube", scale=1, task="pick")
    write_lerobot(tmp_path / "stack-cups", scale=1, task="stack")
    page = run_page(PAGE)
    fields = {"obs": ["image_0", "state"], "extras": ["language_instruction"]}
    bridge = jxr.datasets.Stream(
        public_data / "rlds/bridge_dataset", **page["options"] | {"fields": fields}
    )

    steps = page["in_common_form"](next(iter(bridge)).steps, "image_0", "language_instruction")
    example = jax.tree.map(lambda rows: rows[0], steps)
    mixed = jxr.Mixed([jxr.TrajectoryBuffer(300, view=jxr.Chunks(4))] * 2)
    replay = jxr.Stateful(mixed, (example, example), storage=jxr.HostStorage())
    page["add_converted"](replay, 0, page["streams"][0], "images.top", "task")
    page["add_converted"](replay, 1, bridge, "image_0", "language_instruction")
    assert (replay.size(source=0), replay.size(source=1)) == (sum(LENGTHS), 250)
    batch = replay.sample(64).trim()
    joints_used = [
        np.flatnonzero(batch.data.action[batch.source == i].any((0, 1))).max() for i in (0, 1)
    ]
    assert joints_used == [0, 6]
