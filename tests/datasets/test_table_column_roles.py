"""Which of a table's columns take which role, within a file and among several."""

import re

import numpy as np
import pytest
from step_tables import KINDS, numbered, write

from jaxreplay import datasets

REST = {"reward": [1, 2], "terminated": "01"}
X, V = [1.5, 2.5], [10.5, 20.5]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_files_are_joined_by_the_names_of_their_columns(kind):
    first = {"obs_x": X, "obs_v": V, "action_a": X, "action_b": V}
    first |= {"next_obs_x": [2.5, 3.5], "next_obs_v": [20.5, 30.5]}
    second = {name.replace("obs", "State"): first[name] for name in reversed(first)}
    paths = [write(first | REST, "first.csv"), write(second | REST, f"second.{kind}")]
    for steps in (datasets.load(paths).steps, *(part.steps for part in datasets.Stream(paths))):
        assert steps.obs[-2:].tolist() == steps.action[-2:].tolist() == [[1.5, 10.5], [2.5, 20.5]]
        assert steps.next_obs[-2:].tolist() == [[2.5, 20.5], [3.5, 30.5]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("obs_x obs_v action", "obs_x obs_rpm action"),
        ("obs_x action", "obs_rpm action"),
        ("obs action_0 action_1", "obs action_left action_right"),
    ],
)
def test_files_whose_columns_have_other_names_are_not_joined(first, second):
    paths = [
        write(dict.fromkeys(names.split(), X) | REST, f"{i}.csv")
        for i, names in enumerate([first, second])
    ]
    with pytest.raises(ValueError, match=r"1\.csv: its \w+ is .* but that of an earlier file is"):
        datasets.load(paths)


@pytest.mark.parametrize("pattern", ["next_obs_{}", "obs_{}_next", "obs_next_{}"])
def test_the_next_observation_follows_the_observations_order(pattern):
    following = {pattern.format("v"): [20.5, 30.5], pattern.format("x"): [2.5, 3.5]}
    path = write({"obs_x": X, "obs_v": V, "action": "00"} | following | REST, "log.csv")
    for fields in (None, {"next_obs": list(following)}):
        steps = datasets.load(path, fields=fields).steps
        assert steps.obs.tolist() == [[1.5, 10.5], [2.5, 20.5]]
        assert steps.next_obs.tolist() == [[2.5, 20.5], [3.5, 30.5]]


def test_an_observation_column_named_next_stays_in_the_observation():
    path = write({"obs_height": X, "obs_next_piece": V, "action": "00"} | REST, "log.csv")
    assert datasets.load(path).steps.obs.tolist() == [[1.5, 10.5], [2.5, 20.5]]


def test_next_observations_of_other_names_are_not_ignored():
    log = {"obs_x": X, "obs_v": V, "next_obs_0": X, "next_obs_1": V, "action": "00"}
    path = write(log | REST, "log.csv")
    with pytest.raises(ValueError, match="it has next observations, but none for obs_x"):
        datasets.load(path)
    assert len(datasets.load(path, fields={"next_obs": ["next_obs_0", "next_obs_1"]})) == 2
    assert len(datasets.load(path, fields={"next_obs": None})) == 1


@pytest.mark.parametrize(
    "name", ["logprob", "log_prob", "prob", "logp", "logits_0", "mask_1", "x_log_prob", "is_pad"]
)
def test_a_column_that_describes_the_action_is_no_part_of_it(name):
    log = {"obs": X, "action_x": X, f"action_{name}": "01", "action_y": V} | REST
    assert datasets.load(write(log, "log.csv")).steps.action.tolist() == [[1.5, 10.5], [2.5, 20.5]]


def test_a_column_that_may_describe_the_action_must_be_named():
    path = write({"obs": X, "action_x": X, "action_value": V} | REST, "log.csv")
    with pytest.raises(ValueError, match="action_value may be a part of the action"):
        datasets.load(path)
    assert datasets.load(path, fields={"action": "action_x"}).steps.action.tolist() == X
    alone = write({"obs": X, "action_value": V} | REST, "log.csv")
    assert datasets.load(alone).steps.action.tolist() == V


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["r", "Reward (total)", "step_reward", "rew_t"])
def test_rewards_under_an_unknown_name_never_become_zeros(name, kind):
    path = write(numbered(terminated="01", reward=None) | {name: [3, 4]}, f"log.{kind}")
    with pytest.raises(ValueError, match=re.escape(f'pass fields={{"reward": "{name}"}}')):
        datasets.load(path)
    assert datasets.load(path, fields={"reward": name}).returns.tolist() == [7]
    with pytest.warns(RuntimeWarning, match="no rewards"):
        assert datasets.load(path, fields={"reward": None}).returns.tolist() == [0]


def test_a_log_without_rewards_loads_though_a_setting_or_an_observation_is_named_like_them():
    path = write(numbered(terminated="01", reward=None, reward_scale=5, r=X, screw=V))
    with pytest.warns(RuntimeWarning, match="no rewards"):
        assert not datasets.load(path, fields=["r"]).has_rewards


@pytest.mark.filterwarnings("ignore:.*no rewards:RuntimeWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_files_with_and_without_rewards_are_joined_only_as_having_none(order):
    datasets.load(write(numbered(terminated="01"))).save("paid")
    paths = ["paid", write(numbered(terminated="01", reward=None, gain=X))][::order]
    for read in (datasets.load, lambda paths: datasets.Stream(paths).summary()):
        with pytest.raises(ValueError, match=r"paid has rewards, but log\.npz has none"):
            read(paths)
    episodes = datasets.load(paths, fields={"reward": None})
    assert (episodes.has_rewards, episodes.steps.reward.tolist()) == (False, [0] * 4)


@pytest.mark.parametrize("kind", [*KINDS, "minari"])
def test_a_format_without_splits_refuses_any_split_other_than_all(kind):
    path = write(numbered(terminated="01"), f"log.{kind}")
    if kind == "minari":
        ones = np.ones(2)
        datasets.Episodes.from_arrays(obs=ones, action=ones, reward=ones).save(path)
    with pytest.raises(ValueError, match="split is 'train', but only RLDS and robomimic have"):
        datasets.load(path, split="train")
    assert datasets.load(path, split="all").rows == 2
