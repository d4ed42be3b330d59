"""`keep_last_row` makes a step of a truncated episode's last row, if that logs an action."""

import h5py
import lerobot_files as lerobot
import numpy as np
import pytest
import rlds_files as rlds
import table_files as tables
from helpers import bits

import jaxreplay as jxr
from jaxreplay import datasets

pytestmark = pytest.mark.usefixtures("quick_compile")

# A terminated episode, a truncated one, one of a single row, and one that the file breaks off.
LOG = {
    "obs": np.float32([[row, -row] for row in range(8)]),
    "action": np.arange(8),
    "reward": np.float32([1, 2, 3, 4, 5, 6, 7, 8]),
    "terminated": np.arange(8) == 1,
    "truncated": np.isin(np.arange(8), [4, 5]),
}


@pytest.fixture
def log(tmp_path):
    return tables.write(tmp_path / "log.npz", LOG)


def is_unchanged(path):
    return bits(datasets.load(path, keep_last_row=True).steps) == bits(datasets.load(path).steps)


@pytest.mark.parametrize("kind", ["h5", "npz", "parquet", "csv"])
def test_each_row_of_a_table_is_a_step_and_a_last_row_leads_to_itself(tmp_path, kind):
    path = tables.write(tmp_path / f"log.{kind}", LOG)
    episodes = datasets.load(path, keep_last_row=True)
    steps = episodes.steps
    assert steps.action.tolist() == steps.obs[:, 0].tolist() == list(range(8))
    assert steps.next_obs[:, 0].tolist() == [1, 1, 3, 4, 4, 5, 7, 7]
    assert steps.terminated.tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
    assert steps.truncated.tolist() == [0, 0, 0, 0, 1, 1, 0, 1]
    assert (len(episodes), episodes.rows, episodes.transitions) == (4, 8, 8)
    assert episodes.returns.tolist() == datasets.load(path).returns.tolist() == [3, 12, 6, 15]


def test_kept_rows_go_with_their_episodes_into_a_holdout(log):
    stream = datasets.Stream(log, keep_last_row=True)
    halves = stream.load().holdout(0.5)
    assert sorted(action for half in halves for action in half.steps.action) == list(range(8))
    for half, streamed in zip(halves, stream.holdout(0.5), strict=True):
        assert (len(half), half.rows) == (2, half.transitions)
        assert bits(streamed.load().steps) == bits(half.steps)


def test_kept_rows_come_back_from_a_trajectory_buffer_and_from_a_saved_copy(log, tmp_path):
    episodes = datasets.load(log, keep_last_row=True)
    buffer = jxr.TrajectoryBuffer(episodes.transitions + len(episodes))
    stored = datasets.Episodes.from_buffer(buffer, episodes.fill(buffer))
    episodes.save(tmp_path / "copy")
    for copy in (stored, datasets.load(tmp_path / "copy")):
        assert bits(copy.steps) == bits(episodes.steps)
        assert copy.summary() == episodes.summary()


@lerobot.versions
def test_lerobot_keeps_each_demonstrations_last_action(tmp_path, version):
    steps = datasets.load(lerobot.write(tmp_path, version), keep_last_row=True).steps
    assert steps.action[:, 0].tolist() == [10 * row for row in range(9)]
    assert steps.next_obs["state"][:, 0].tolist() == [1, 2, 2, 4, 5, 6, 6, 8, 8]


def test_robomimic_and_d3rlpy_keep_the_last_action(tmp_path):
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        file.create_group("data/demo_0").update(obs=[0.0, 1.0], actions=[2, 3], rewards=[1.0, 1.0])
    assert datasets.load(tmp_path / "demos.h5", keep_last_row=True).steps.action.tolist() == [2, 3]
    with h5py.File(tmp_path / "d3rlpy.h5", "w") as file:
        file.update(columns=["observations"], num_episodes=1, terminated_0=False)
        file.update(observations_0=[[0.0], [1.0]], actions_0=[4, 5], rewards_0=[1.0, 1.0])
    assert datasets.load(tmp_path / "d3rlpy.h5", keep_last_row=True).steps.action.tolist() == [4, 5]


def write_rlds(folder, is_last, action):
    number = rlds.tensor("float32")
    step = rlds.group(observation=number, action=number, reward=number, is_last=rlds.tensor("bool"))
    steps = {"observation": [0.0, 1.0, 2.0], "reward": [1.0, 2.0, 4.0]}
    record = rlds.example(steps | {"action": action, "is_last": is_last})
    rlds.write_described(folder, step, {"train": [[record, record]]})
    return folder


def test_an_rlds_episode_that_was_cut_before_its_is_last_keeps_its_last_action(tmp_path):
    episodes = datasets.load(write_rlds(tmp_path, [0, 0, 0], [5.0, 6.0, 7.0]), keep_last_row=True)
    assert episodes.steps.action.tolist() == [5, 6, 7] * 2
    assert episodes.steps.reward.tolist() == [1, 2, 4] * 2
    assert episodes.returns.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("is_last", "last_action"), [([0, 0, 1], 7.0), ([0, 1, 1], 7.0), ([0, 0, 0], np.nan)]
)
def test_the_final_observation_of_rlds_stays_no_step(tmp_path, is_last, last_action):
    stream = datasets.Stream(
        write_rlds(tmp_path, is_last, [5.0, 6.0, last_action]), keep_last_row=True
    )
    assert stream.load().steps.action.tolist() == [5, 6] * 2
    assert "keep_last_row leaves out" in stream.notes[-1]


def test_other_rows_that_log_no_action_stay_no_step(log, tmp_path):
    datasets.load(log).save(tmp_path / "minari")
    assert is_unchanged(tmp_path / "minari")

    a_row_early = {"next.truncated": np.isin(np.arange(9), [1, 5, 7]), "next.reward": np.zeros(9)}
    assert is_unchanged(lerobot.write(tmp_path / "lerobot", 3, **a_row_early))

    columns = {name: LOG[name] for name in ("obs", "action", "reward")}
    is_last = np.arange(8) % 4 == 3
    np.savez(tmp_path / "ogbench.npz", **columns, terminals=is_last, valids=~is_last)
    assert is_unchanged(tmp_path / "ogbench.npz")
    np.savez(tmp_path / "rlds.npz", **columns, is_last=is_last, is_first=np.roll(is_last, 1))
    assert is_unchanged(tmp_path / "rlds.npz")
