"""Each format is written here as its own library writes it, and must give steps worked by hand."""

import importlib
import io
import json
import os
import re
import sys

import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

from jaxreplay import datasets

# A terminated and a truncated episode of three rows each.
OBS = np.repeat(np.arange(6.0), 4).reshape(6, 4)
ROWS = {"observations": OBS, "actions": [0, 1, 0, 1, 1, 0], "rewards": np.arange(1.0, 7)}
D3RLPY = ROWS | {"terminals": [0.0, 1, 1, 0, 0, 0], "episode_terminals": [0.0, 0, 1, 0, 0, 1]}
D4RL = ROWS | {"terminals": [0, 0, 1, 0, 0, 0], "timeouts": [0, 0, 0, 0, 0, 1]}


@pytest.fixture
def write(tmp_path):
    """Writes columns as HDF5 or NPZ. None leaves one out."""

    def write(columns, name="log.h5"):
        columns = {key: value for key, value in columns.items() if value is not None}
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npz":
            np.savez_compressed(path, **columns)
        else:
            with h5py.File(path, "w") as file:
                file.update(columns)
        return path

    return write


def story(episodes):
    """Each step as its observation and the next, then ! if terminated and | if truncated."""
    steps = episodes.steps
    return " ".join(
        f"{obs:g}{next_obs:g}{'!' * int(terminated)}{'|' * int(truncated)}"
        for obs, next_obs, terminated, truncated in zip(
            steps.obs[:, 0], steps.next_obs[:, 0], steps.terminated, steps.truncated, strict=True
        )
    )


def d3rlpy_2(actions=ROWS["actions"]):
    columns = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 2}
    for i, rows in enumerate([slice(0, 3), slice(3, 6)]):
        columns[f"observations_{i}"] = OBS[rows]
        columns[f"actions_{i}"] = np.float32(actions)[rows, None]
        columns[f"rewards_{i}"] = ROWS["rewards"][rows, None]
        columns[f"terminated_{i}"] = i == 0
    return columns


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        (D3RLPY, "log.h5"),
        (D3RLPY | {"episode_terminals": [0, 0, 1, 0, 0, 0]}, "log.h5"),
        (D3RLPY | {"terminals": np.array([0, 0, 1, 0, 0, 0], bool)}, "log.h5"),
        (D3RLPY | {"actions": np.float32(ROWS["actions"])[:, None]}, "log.h5"),
        (D3RLPY | {"actions": np.float32(ROWS["actions"]), "discrete_action": True}, "log.h5"),
        (D3RLPY | {"rewards": np.arange(1, 7, dtype=">i2").reshape(6, 1)}, "log.h5"),
        (D3RLPY | {"observations": OBS.astype(">f4")}, "log.h5"),
        (d3rlpy_2(), "log.h5"),
        (D4RL | {"infos/qpos": OBS, "metadata/algorithm": "SAC"}, "no extension"),
        (D4RL | {"timeouts": [0, 0, 1, 0, 0, 1]}, "log.hdf5"),
        (D4RL | {"actions": np.int64(ROWS["actions"])[:, None]}, "log.npz"),
        ({name.title(): column for name, column in D4RL.items()}, "log.npz"),
        (D4RL | {"terminals": None, "dones": [0, 0, 1, 0, 0, 1]}, "log.npz"),
    ],
)
def test_every_layout_of_rows_gives_the_same_steps(write, columns, name):
    episodes = datasets.load(write(columns, name))
    assert story(episodes) == "01 12 22! 34 45|"
    assert episodes.steps.action.tolist() == [0, 1, 0, 1, 1]
    assert episodes.steps.reward.tolist() == [1, 2, 3, 4, 5]
    assert json.loads(json.dumps(episodes.summary())) == {
        "episodes": 2,
        "terminated": 1,
        "steps": 6,
        "transitions": 5,
        "mean_return": 10.5,
        "min_return": 6,
        "max_return": 15,
        "fields": {
            "obs": "float32[4]",
            "action": "int32",
            "reward": "float32",
            "next_obs": "float32[4]",
            "terminated": "bool",
            "truncated": "bool",
        },
    }


def test_a_truncated_episode_of_one_row_is_counted_and_leaves_its_neighbours_alone(write):
    episodes = datasets.load(write(D3RLPY | {"episode_terminals": [0, 0, 1, 1, 0, 1]}))
    assert story(episodes) == "01 12 22! 45|"
    assert (episodes.rows, episodes.returns.tolist()) == (6, [6, 4, 11])


def test_logged_next_observations_keep_every_row_and_reveal_an_unflagged_reset(write):
    next_obs = np.repeat([1.0, 2, 7, 8, 5, 9], 4).reshape(6, 4)
    episodes = datasets.load(write(D4RL | {"next_observations": next_obs}))
    assert story(episodes) == "01 12 27! 38| 45 59|"
    assert episodes.returns.tolist() == [6, 4, 11]


@pytest.mark.parametrize(
    ("flags", "time_limit", "expected"),
    [
        ({"episode_starts": [1, 0, 1, 0, 0, 1]}, None, "01 11! 23 34 44!"),
        ({"episode_starts": [1, 0, 1, 0, 1, 0]}, None, "01| 23| 45|"),
        ({"episode_starts": [1, 0, 1, 0, 0, 1]}, 3, "01 11! 23 34|"),
        ({"dones": [0, 1, 0, 0, 1, 0]}, None, "01 11! 23 34 44!"),
        ({"dones": [0, 1, 0, 1, 1, 0]}, None, "01| 23| 44!"),
        ({"dones": [0, 1, 0, 0, 1, 1]}, 3, "01 11! 23 34| 55!"),
        ({"terminals": [1, 0, 0, 0, 0, 0]}, 2, "00! 12| 34|"),
        ({"terminals": [0, 1, 0, 0, 1, 0]}, 3, "01 11! 23 34|"),
    ],
)
def test_a_time_limit_is_never_taken_for_a_termination(write, flags, time_limit, expected):
    assert story(datasets.load(write(ROWS | flags, "log.npz"), time_limit=time_limit)) == expected


@pytest.mark.parametrize(
    "columns",
    [
        D3RLPY | {"discrete_action": False},
        d3rlpy_2([0, 1, 0, 1, 1, 0.5]),
        d3rlpy_2([0, 1, 0, 2, -2, 0]),
        D4RL | {"actions": [-2.0, 0, 2, 2, 0, -2]},
    ],
)
def test_whole_numbers_among_continuous_actions_stay_continuous(write, columns):
    assert datasets.load(write(columns)).steps.action.dtype == np.float32


def test_no_step_spans_two_files(write):
    open_ended = ROWS | {"terminals": [0] * 6}
    paths = [write(open_ended), str(write(open_ended | {"observations": OBS + 3}, "log.npz"))]
    episodes = datasets.load(paths)
    assert story(episodes) == "01 12 23 34 45| 34 45 56 67 78|"
    assert (len(episodes), episodes.rows) == (2, 12)


def test_files_that_do_not_go_together_are_named(write):
    first, narrow = write(D4RL), write(D4RL | {"observations": OBS[:, :3]}, "narrow.h5")
    with pytest.raises(ValueError, match=r"narrow.h5 has obs as float32\[3\], but .*log.h5 has"):
        datasets.load([first, narrow])
    with pytest.raises(ValueError, match=r"log\.h5 is given twice"):
        datasets.load([first, first])
    with pytest.raises(ValueError, match="paths is empty"):
        datasets.load(first.parent.glob("*.hdf5"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 2, np.nan, 4, 5, 6]}, "rewards[2] is nan"),
        ({"rewards": [1, 1e300, 3, 4, 5, 6]}, "rewards[1] is 1e+300"),
        ({"observations": np.full((6, 4), np.inf)}, "observations[0, 0] is inf"),
        ({"observations": np.zeros((0, 4))}, "observations has no rows"),
        ({"next_observations": OBS[:, :3]}, "next observations have obs as float32[3]"),
        ({"rewards": [1, 2]}, "rewards has shape (2,)"),
        ({"actions": [1, 2]}, "actions has shape (2,)"),
        ({"actions": None}, "lacks actions"),
        ({"terminals": None}, "lacks terminals"),
        ({"terminals": None, "episode_terminals": None}, "lacks terminals"),
        ({"Rewards": [0] * 6}, "both Rewards and rewards"),
        ({"rewards": [b"1"] * 6}, "rewards must hold numbers"),
        ({"actions": [0.5] * 6, "discrete_action": True}, "actions[0] is 0.5"),
        ({"actions": [0, 0, 0, -1, 0, 0], "discrete_action": True}, "actions[3] is -1"),
        ({"actions": [2**32] * 6}, "actions[0] is 4294967296"),
        ({"terminals": [0, 0, 0.5, 0, 0, 0]}, "terminals[2] is 0.5"),
        ({"terminals": [0] * 6, "episode_terminals": [1] * 6}, "no transition"),
        (d3rlpy_2() | {"rewards_1": None}, "lacks rewards_1"),
    ],
)
def test_a_bad_log_names_the_file_and_the_fault(write, changes, message):
    with pytest.raises(ValueError, match=rf"log\.h5: .*{re.escape(message)}"):
        datasets.load(write(D3RLPY | changes))


@pytest.mark.parametrize("name", ["log.h5", "log.npz"])
def test_a_file_cut_short_is_called_damaged(write, name):
    path = write(D4RL, name)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}: it is damaged"):
        datasets.load(path)


def test_a_path_that_is_no_log_gets_an_error_that_says_why(tmp_path):
    (tmp_path / "notes.h5").write_text("To do")
    for name, message in {"notes.h5": "not an HDF5", "gone.h5": "no such", "": "a folder"}.items():
        with pytest.raises(ValueError, match=message):
            datasets.load(tmp_path / name)


def test_load_never_unpickles(write, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path = write(D4RL | {"rewards": np.array([Trap()] * 6)}, "log.npz")
    with pytest.raises(ValueError, match="rewards cannot be read: it holds pickled objects"):
        datasets.load(path)
    assert not (tmp_path / "sprung").exists()


def minari_episode(i):
    """Two steps, with observations of Dict(frame=Box(2, 2), pair=Tuple(Discrete, Box(1)))."""
    time = np.arange(3)
    frame = np.uint8(10 * i + time[:, None, None] + np.zeros((2, 2)))
    return frame, time, time[:, None] / 2, [0.0, i], [False, i == 10]


def write_minari_hdf5(write):
    columns = {}
    for i in range(11):
        frame, first, second, rewards, terminations = minari_episode(i)
        columns |= {
            f"episode_{i}/observations/frame": frame,
            f"episode_{i}/observations/pair/_index_0": first,
            f"episode_{i}/observations/pair/_index_1": second,
            f"episode_{i}/actions": [1, 0],
            f"episode_{i}/rewards": rewards,
            f"episode_{i}/terminations": terminations,
            f"episode_{i}/truncations": [False, False],
        }
    return write(columns, "set-v0/data/main_data.hdf5").parents[1]


def write_minari_arrow(folder, kind):
    def box(values):
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)

    for i in range(11):
        frame, first, second, rewards, terminations = minari_episode(i)
        pair = pa.StructArray.from_arrays([pa.array(first), box(second)], ["0", "1"])
        table = {
            "observations": pa.StructArray.from_arrays([box(frame), pair], ["frame", "pair"]),
            "actions": [1, 0, 0],
            "rewards": [*rewards, 0],
            "terminations": [*terminations, False],
            "truncations": [False] * 3,
        }
        (folder / str(i)).mkdir(parents=True)
        (folder / str(i) / "metadata.json").write_text("{}")
        save = pa.parquet.write_table if kind == "parquet" else pa.feather.write_feather
        save(pa.table(table), folder / str(i) / f"part-0.{kind}")
    pair = {"type": "Tuple", "subspaces": [{"type": "Discrete"}, {"type": "Box", "shape": [1]}]}
    space = {"type": "Dict", "subspaces": {"frame": {"type": "Box", "shape": [2, 2]}, "pair": pair}}
    metadata = {"data_format": kind, "total_episodes": 11, "observation_space": json.dumps(space)}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    return folder


@pytest.mark.parametrize("kind", ["hdf5", "arrow", "parquet"])
def test_minari_keeps_its_spaces_its_last_observations_and_numeric_order(write, tmp_path, kind):
    path = write_minari_hdf5(write) if kind == "hdf5" else write_minari_arrow(tmp_path, kind)
    episodes = datasets.load(path)
    steps = episodes.steps
    assert (episodes.rows, episodes.returns.tolist()) == (22, list(range(11)))
    assert (steps.obs["frame"].dtype, steps.obs["frame"].shape) == (np.uint8, (22, 2, 2))
    assert steps.obs["frame"][-4:, 1, 1].tolist() == [90, 91, 100, 101]
    assert steps.next_obs["frame"][-4:, 1, 1].tolist() == [91, 92, 101, 102]
    assert jax.tree.map(lambda rows: rows[1].tolist(), steps.next_obs["pair"]) == (2, [1.0])
    assert steps.action.tolist() == [1, 0] * 11
    assert np.flatnonzero(steps.terminated).tolist() == [21]
    assert np.flatnonzero(steps.truncated).tolist() == list(range(1, 21, 2))


@pytest.mark.parametrize("ragged", [False, True])
def test_minaris_jpeg_frames_are_decoded(write, ragged):
    frames, rows = np.uint8([0, 128, 255])[:, None, None] * np.ones((32, 40), np.uint8), []
    for frame in frames:
        Image.fromarray(frame).save(saved := io.BytesIO(), "JPEG")
        rows.append(np.frombuffer(saved.getvalue().ljust(400, b"\0"), np.uint8))
    columns = {"actions": [0, 0], "rewards": [0, 0], "terminations": [0, 0]}
    path = write({f"episode_0/{name}": column for name, column in columns.items()})
    with h5py.File(path, "a") as file:
        shape, dtype = (3, h5py.vlen_dtype(np.uint8)) if ragged else ((3, 400), np.uint8)
        observations = file.create_dataset("episode_0/observations", shape, dtype)
        for i, row in enumerate(rows):
            observations[i] = row
    np.testing.assert_array_equal(datasets.load(path).steps.next_obs, frames[1:], strict=True)


def test_a_minari_folder_that_lost_an_episode_gives_the_rest_and_names_it(tmp_path):
    folder = write_minari_arrow(tmp_path, "arrow")
    (folder / "4").rename(folder / "old")
    with pytest.warns(RuntimeWarning, match=r"lacks 1 of 11 episodes: 4\."):
        assert len(datasets.load(folder)) == 10


def test_from_arrays_takes_pytrees_and_extras():
    episodes = datasets.Episodes.from_arrays(
        obs={"x": [0.0, 1, 2, 3]},
        action=[5, 6, 7, 8],
        reward=[1, 1, 1, 1],
        truncated=[0, 1, 0, 0],
        extras={"weight": [0.5, 0.25, 0.125, 1]},
    )
    assert episodes.steps.next_obs["x"].tolist() == [1, 3]
    assert episodes.steps.extras["weight"].tolist() == [0.5, 0.125]
    with pytest.raises(ValueError, match=re.escape('obs["x"][1] is nan')):
        datasets.Episodes.from_arrays(obs={"x": [0, np.nan]}, action=[0, 0], reward=[0, 0])


def test_importing_the_readers_needs_no_file_library(monkeypatch):
    monkeypatch.delattr("jaxreplay.datasets")
    for name in [name for name in sys.modules if name.startswith("jaxreplay.datasets")]:
        monkeypatch.delitem(sys.modules, name)
    for name in [name for name in sys.modules if name.startswith(("h5py", "pyarrow", "PIL"))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert importlib.import_module("jaxreplay.datasets") is not datasets


@pytest.mark.parametrize(
    ("name", "count", "rows", "transitions", "mean_return"),
    [
        ("control/cartpole.h5", 1582, 99_866, 99_866 - (1582 - 1448), 63.1),
        ("control/pendulum.h5", 500, 99_500, 99_500 - 500, -180.5),
        ("control/expert_cartpole.npz", 100, 49_527, 49_527 - 99, 495.27),
        ("control/imitation_pendulum.npz", 56, 11_200, 11_200, -189.4),
        ("lerobot/g1-bottle-first10-v2.1", 10, 4236, 4226, 0),
        ("lerobot/apple-storage-v3", 3, 899, 896, 0),
        ("rlds/bridge_dataset", 25, 250, 225, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(lacks|no rewards):RuntimeWarning")
def test_real_logs_have_their_published_counts(
    public_data, name, count, rows, transitions, mean_return
):
    episodes = datasets.load(public_data / name)
    assert (len(episodes), episodes.rows, episodes.transitions) == (count, rows, transitions)
    assert episodes.mean_return == pytest.approx(mean_return, abs=0.05)


def test_the_real_minari_sets_agree_with_their_own_sums_and_with_each_other(public_data):
    whole = datasets.load(public_data / "minari/door-human-v2")
    assert (len(whole), whole.rows, whole.transitions) == (25, 6729, 6729)
    with h5py.File(public_data / "minari/door-human-v2/data/main_data.hdf5") as file:
        sums = [file[f"episode_{i}"].attrs["rewards_sum"] for i in range(25)]
    np.testing.assert_allclose(whole.returns, sums, rtol=1e-6)

    first = datasets.load(public_data / "minari/door-first3-arrow-v0")
    assert (len(first), first.rows) == (3, 900)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b[:900]), first.steps, whole.steps)


@pytest.mark.parametrize(
    ("name", "time_limit", "falls"),
    [
        ("cartpole.h5", None, 1448),
        ("expert_cartpole.npz", 500, 1),
        ("expert_cartpole.npz", None, 1),
    ],
)
def test_real_cartpole_steps_obey_its_physics(public_data, name, time_limit, falls):
    steps = datasets.load(public_data / "control" / name, time_limit=time_limit).steps
    # Euler's method: position and angle move by 0.02 s of their speeds.
    moved = steps.obs[:, ::2] + 0.02 * steps.obs[:, 1::2]
    fell = (abs(moved) > [2.4, np.radians(12)]).any(axis=1)
    assert fell.sum() == falls
    np.testing.assert_array_equal(fell, steps.terminated)
    np.testing.assert_allclose(moved[~fell], steps.next_obs[~fell, ::2], atol=1e-5)
    pushed_right = (steps.next_obs - steps.obs)[~fell, 1] > 0
    np.testing.assert_array_equal(pushed_right, steps.action[~fell] == 1)
