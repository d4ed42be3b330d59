"""LeRobot folders, laid out as versions 2.1 and 3.0 write them, whole and partly downloaded."""

import re
import sys

import lerobot_files
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from lerobot_files import (
    CAMERA,
    NOW,
    frame,
    pictures,
    rows_shown,
    versions,
    write,
    write_table,
    write_video,
)

from jaxreplay import datasets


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
    features = {CAMERA: {"dtype": "image", "shape": [64, 64, 3]}}
    write(tmp_path, 3, features=features, **{CAMERA: pictures(map(frame, range(9)), "PNG")})
    obs = datasets.load(tmp_path, fields=[CAMERA]).steps.obs
    assert obs.keys() == {"images.top"}
    np.testing.assert_array_equal(obs["images.top"], list(map(frame, NOW)))


def flagged(flags):
    return {name: np.isin(range(9), rows) for name, rows in flags.items()}


def rewrite(path, change):
    """Replaces a Parquet file's rows, which `change` takes and returns as a list of dicts."""
    write_table(path, pa.Table.from_pylist(change(pyarrow.parquet.read_table(path).to_pylist())))


def relist(folder, column, values):
    """Sets a column of version 3's list of episodes."""
    rewrite(
        folder / "meta/episodes/chunk-000/file-000.parquet",
        lambda rows: [row | {column: value} for row, value in zip(rows, values, strict=True)],
    )


@pytest.mark.parametrize(
    ("flags", "options", "terminated"),
    [
        ({"next.done": [2, 6, 8]}, {}, [2, 6, 8]),
        ({"next.done": [2, 6, 8]}, {"time_limit": 4}, [2, 8]),
        ({"next.done": [2, 6, 8]}, {"done": "truncated"}, []),
        ({"next.done": [2, 8]}, {"done": "terminated"}, [2, 8]),
        ({"next.done": [2, 6, 8], "next.success": [5, 6]}, {"done": "truncated"}, [6]),
        ({"next.done": [2, 6], "next.truncated": [6]}, {}, [2]),
        ({"next.done": [2, 6], "next.terminated": [6]}, {}, [6]),
        ({"is_terminal": [2, 8], "is_last": [2, 6, 8]}, {}, [2, 8]),
        ({"is_terminal": [2, 6, 8]}, {"time_limit": 4}, [2, 8]),
        ({}, {"time_limit": 4}, [2, 8]),
        ({}, {"done": "terminated"}, [2, 6, 8]),
    ],
)
def test_flags_and_options_tell_which_episodes_terminate(tmp_path, flags, options, terminated):
    steps = datasets.load(write(tmp_path, 3, **flagged(flags)), **options).steps
    assert steps.obs["state"][steps.terminated, 0].tolist() == terminated


@versions
@pytest.mark.parametrize(
    "flags", [{"next.done": [2, 6, 8]}, {"is_terminal": [2, 6, 8]}, {"next.done": []}, {}]
)
def test_a_sparse_reward_on_the_last_row_reaches_a_terminal_step(tmp_path, version, flags):
    reward = {"next.reward": np.float32(np.isin(range(9), [2, 6, 8]))}
    steps = datasets.load(write(tmp_path, version, **flagged(flags), **reward)).steps
    assert steps.reward.tolist() == steps.terminated.tolist() == reward["next.reward"].tolist()


def test_ends_are_told_before_episodes_are_left_out_for_their_videos(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_files, "LENGTHS", [3, 3, 3])
    monkeypatch.setattr(lerobot_files, "STARTS", [0, 3, 6])
    write(tmp_path, 2, codec="libx264", **flagged({"next.done": [2, 5, 8]}))
    for path in sorted(tmp_path.rglob("*.mp4"))[1:]:
        path.unlink()
    stream = datasets.Stream(tmp_path, fields=["images.top", "state"])
    with pytest.warns(RuntimeWarning, match="so those are left out"):
        (episode,) = stream
    assert episode.steps.truncated.tolist() == [False, True]
    assert "the time limit is 3" in stream.notes[0]


@pytest.mark.parametrize(
    ("columns", "last_reward"),
    [
        (flagged({"next.done": [2, 5, 6, 8]}), 5),  # As LeRobot's evaluation and PushT pad it.
        (flagged({"is_terminal": [5, 6]}), 5),
        (flagged({"is_terminal": [6]}) | {"discount": np.float32(np.arange(9) != 5)}, np.nan),
    ],
)
def test_a_row_that_only_adds_the_final_observation_adds_no_reward(tmp_path, columns, last_reward):
    reward = np.float32([0, 1, 2, 3, 4, 5, last_reward, 7, 8])
    write(tmp_path, 3, **columns, **{"next.reward": reward})
    _, episode, _ = datasets.Stream(tmp_path, time_limit=4)
    assert episode.returns.tolist() == [3 + 4 + 5]
    assert episode.steps.reward.tolist() == [3, 4, 5]
    assert episode.steps.next_obs["state"][:, 0].tolist() == [4, 5, 6]
    assert episode.steps.terminated.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "flags", [{"next.done": [6], "next.success": [5, 6]}, {"next.done": [4, 5, 6]}]
)
def test_rows_that_stay_at_the_goal_each_keep_their_reward(tmp_path, flags):
    reward = {"next.reward": np.ones(9, np.float32)}
    _, episode, _ = datasets.Stream(write(tmp_path, 3, **flagged(flags), **reward))
    assert episode.steps.reward.tolist() == [1, 1, 1, 1]


def test_a_last_row_that_is_a_copy_adds_no_reward_in_a_log_with_no_flags(tmp_path):
    write(tmp_path, 2)
    path = tmp_path / "data/chunk-000/episode_000001.parquet"
    rewrite(path, lambda rows: [*rows[:3], rows[2]])
    assert datasets.load(tmp_path).returns.tolist() == [3, 3 + 4 + 5, 15]


@versions
@pytest.mark.parametrize("change", [lambda rows: rows[:1], lambda rows: rows + rows[:1]])
def test_an_episode_must_have_as_many_rows_as_its_length(tmp_path, version, change):
    rewrite(last(write(tmp_path, version), "parquet"), change)
    with pytest.raises(ValueError, match=r"episode 2 has [13] rows in .* its length .* is 2"):
        datasets.load(tmp_path)


def test_rows_out_of_order_are_refused(tmp_path):
    write(tmp_path, 3, frame_index=[0, 1, 2, 0, 2, 1, 3, 0, 1])
    with pytest.raises(ValueError, match=re.escape("episode 1/frame_index[2] is 1")):
        datasets.load(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("files", [[0, 0, 0], [0, 1, 1], [5, 6, 7]])
def test_an_episode_is_found_though_it_is_listed_under_another_file(tmp_path, files):
    relist(write(tmp_path, 3), "data/file_index", files)
    assert datasets.load(tmp_path).returns.tolist() == [3, 18, 15]


@pytest.mark.parametrize("stops", [[0.2, 0.6, 0.2], None])
def test_a_short_video_never_shows_the_next_episodes_frames(tmp_path, stops):
    write(tmp_path, 3, codec="libx264")
    write_video(min(tmp_path.rglob("*.mp4")), [0, 1, 3, 4, 5, 6], "libx264")
    relist(tmp_path, f"videos/{CAMERA}/from_timestamp", [0.0, 0.2 if stops is None else 0.3, 0.0])
    if stops:
        relist(tmp_path, f"videos/{CAMERA}/to_timestamp", stops)
    with pytest.raises(ValueError, match=f"episode 0 has no frame of {CAMERA} for row 2"):
        datasets.load(tmp_path)


def test_a_video_that_ends_with_its_episode_is_whole(tmp_path):
    relist(write(tmp_path, 3, codec="libx264"), f"videos/{CAMERA}/to_timestamp", [0.3, 0.7, 0.2])
    assert rows_shown(datasets.load(tmp_path).steps.obs["images.top"]) == NOW


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 0.125), (np.uint16, 1000)])
def test_depth_images_keep_their_values(tmp_path, dtype, unit):
    depth = (np.arange(54).reshape(9, 2, 3) * unit).astype(dtype)
    features = {CAMERA: {"dtype": "image", "shape": [2, 3, 1], "info": {"is_depth_map": True}}}
    write(tmp_path, 3, features=features, **{CAMERA: pictures(depth, "TIFF")})
    read = datasets.load(tmp_path).steps.obs["images.top"]
    np.testing.assert_array_equal(read, depth[NOW], strict=True)


def write_openpi(folder, states, **more):
    cameras = ("image", "wrist_image")
    columns = dict.fromkeys(cameras, pictures(map(frame, range(9)), "PNG"))
    columns |= dict.fromkeys([*states, "actions"], np.arange(9.0)[:, None].tolist())
    columns |= {"observation.state": None, "action": None, "task_index": [0] * 9}
    features = {key: {"dtype": "image", "shape": [64, 64, 3]} for key in cameras}
    return write(folder, 2, features=features, **columns | more)


@pytest.mark.parametrize("states", [["state"], ["joint_position", "gripper_position"]])
def test_openpis_features_are_observed_though_they_have_no_prefix(tmp_path, states):
    steps = datasets.load(write_openpi(tmp_path, states)).steps
    assert steps.obs.keys() == {"image", "wrist_image", *states}
    assert rows_shown(steps.obs["wrist_image"]) == steps.action[:, 0].tolist() == NOW


def test_a_feature_that_may_or_may_not_be_observed_needs_fields(tmp_path):
    write_openpi(tmp_path, ["state", "force"])
    with pytest.raises(ValueError, match=r"state, force\. Pick those that are observed"):
        datasets.load(tmp_path)
    assert datasets.load(tmp_path, fields=["state", "force"]).steps.obs.keys() == {"state", "force"}


def test_a_camera_outside_the_observation_is_named(tmp_path):
    write_openpi(tmp_path, ["observation.joints"])
    with pytest.warns(RuntimeWarning, match="are not read: image, wrist_image"):
        assert list(datasets.load(tmp_path).steps.obs) == ["joints"]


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


def test_only_a_camera_needs_the_video_extra_installed(tmp_path, monkeypatch):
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
def test_damage_in_a_lerobot_folder_is_named_with_its_place(tmp_path, damage, message):
    damage(write(tmp_path, 2, codec="libx264"))
    with pytest.raises(ValueError, match=rf"^{re.escape(str(tmp_path))}: .*{re.escape(message)}"):
        datasets.load(tmp_path)


def test_a_bad_value_is_named_by_its_episode_and_row(tmp_path):
    write(tmp_path, 3, action=[[np.nan if row == 5 else 0.0] for row in range(9)])
    with pytest.raises(ValueError, match=re.escape("episode 1/action[2, 0] is nan")):
        datasets.load(tmp_path)


def test_folders_whose_joints_lie_in_another_order_are_not_read_as_one(tmp_path):
    def folder(name, joints):
        state = {"dtype": "float32", "shape": [2], "names": joints}
        return write(tmp_path / name, 2, features={"observation.state": state})

    first, same, swapped = folder("a", ["x", "y"]), folder("b", ["x", "y"]), folder("c", ["y", "x"])
    assert len(datasets.load([first, same])) == 6
    with pytest.raises(ValueError, match=r"observation.state has the elements \['y', 'x'\], but"):
        datasets.load([first, swapped])
