"""The files of imitation, robomimic and OGBench, with steps worked by hand."""

import os
import re

import h5py
import numpy as np
import pytest

from jaxreplay import datasets


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rollouts(**changes):
    """Episodes of 2, 3 and 1 steps, whose observations count up from 10, 20 and 30."""
    columns = {
        "obs": np.float32([10, 11, 12, 20, 21, 22, 23, 30, 31]),
        "acts": np.arange(6),
        "rews": np.arange(1.0, 7),
        "indices": [2, 5],
        "terminal": [True, True, False],
        "infos": np.array([Trap()] * 6),
    } | changes
    np.savez("log.npz", **{name: v for name, v in columns.items() if v is not None})
    return "log.npz"


def test_imitation_has_one_more_observation_an_episode_and_is_never_unpickled():
    episodes = datasets.load(write_rollouts())
    assert episodes.steps.obs.tolist() == [10, 11, 20, 21, 22, 30]
    assert episodes.steps.next_obs.tolist() == [11, 12, 21, 22, 23, 31]
    assert episodes.steps.terminated.tolist() == [0, 1, 0, 0, 1, 0]
    assert episodes.steps.truncated.tolist() == [0, 0, 0, 0, 0, 1]
    assert episodes.returns.tolist() == [3, 12, 6]
    with pytest.raises(ValueError, match="acts cannot be read: it holds pickled objects"):
        datasets.load(write_rollouts(acts=np.array([Trap()] * 6)))
    assert not os.path.exists("unpickled")


def test_imitation_terminates_an_episode_that_ended_before_the_time_limit():
    steps = datasets.load(write_rollouts(), time_limit=3).steps
    assert steps.terminated.tolist() == [0, 1, 0, 0, 0, 0]


def test_an_imitation_file_without_rewards_loads():
    with pytest.warns(RuntimeWarning, match=r"log\.npz: it has no rewards"):
        assert datasets.load(write_rollouts(rews=None)).transitions == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": [5, 2]}, "indices[1] is 2, but they must rise"),
        ({"indices": [2, 6]}, "indices[1] is 6"),
        ({"obs": np.zeros(6)}, "obs has shape (6,), but it needs 9 rows"),
        ({"rews": [1, 1, 1, np.nan, 1, 1]}, "rews[3] is nan"),
    ],
)
def test_a_bad_imitation_rollout_is_named_by_its_row_in_the_file(changes, message):
    with pytest.raises(ValueError, match=re.escape(f"log.npz: {message}")):
        datasets.load(write_rollouts(**changes))


def write_demos(*, next_obs):
    """`demo_2` succeeds on its last two rows, and `demo_10` never."""
    with h5py.File("demos.hdf5", "w") as file:
        for number, dones in [(10, [0, 0, 0]), (2, [0, 1, 1])]:
            demo, position = file.create_group(f"data/demo_{number}"), number + np.arange(4.0)
            demo.update(actions=np.full((3, 2), 0.5), rewards=dones, dones=dones, states=[7.0] * 3)
            for name, rows in [("obs", position[:-1]), ("next_obs", position[1:])][: 1 + next_obs]:
                demo[f"{name}/robot0_eef_pos"] = rows
                demo[f"{name}/agentview_image"] = np.zeros((3, 4, 4, 3), np.uint8)
    return "demos.hdf5"


@pytest.mark.parametrize(
    ("next_obs", "obs", "following"),
    [
        (True, [2, 3, 4, 10, 11, 12], [3, 4, 5, 11, 12, 13]),
        (False, [2, 3, 4, 10, 11], [3, 4, 4, 11, 12]),
    ],
)
def test_a_robomimic_demonstration_stays_whole_though_it_is_done_early(next_obs, obs, following):
    episodes = datasets.load(write_demos(next_obs=next_obs))
    steps = episodes.steps
    assert steps.obs.keys() == {"robot0_eef_pos", "agentview_image"}
    assert steps.obs["robot0_eef_pos"].tolist() == obs
    assert steps.next_obs["robot0_eef_pos"].tolist() == following
    assert np.flatnonzero(steps.terminated).tolist() == [2]
    assert episodes.returns.tolist() == [2, 0]


def test_robomimic_reads_only_the_picked_observations_and_names_one_that_is_lost():
    with h5py.File(write_demos(next_obs=True), "a") as file:
        del file["data/demo_10/obs/agentview_image"]
    steps = datasets.load("demos.hdf5", fields=["robot0_eef_pos"]).steps
    assert list(steps.obs) == list(steps.next_obs) == ["robot0_eef_pos"]
    with pytest.raises(ValueError, match="it lacks data/demo_10/obs/agentview_image"):
        datasets.load("demos.hdf5")


def test_ogbench_flags_final_observations_and_no_terminations():
    rows = np.arange(6.0)
    np.savez("maze.npz", observations=rows, actions=-rows, terminals=rows % 3 == 2, qpos=2 * rows)
    with pytest.warns(RuntimeWarning, match="it has no rewards"):
        steps = datasets.load("maze.npz", fields={"extras": "qpos"}).steps
    assert (steps.obs.tolist(), steps.next_obs.tolist()) == ([0, 1, 3, 4], [1, 2, 4, 5])
    assert (steps.terminated.any(), steps.truncated.tolist()) == (False, [0, 1, 0, 1])
    assert steps.extras["qpos"].tolist() == [0, 2, 6, 8]
