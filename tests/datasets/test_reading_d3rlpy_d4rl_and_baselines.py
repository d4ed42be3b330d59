"""Files written as d3rlpy, D4RL and Stable-Baselines write them give the steps that were played."""

import gymnasium
import h5py
import jax
import numpy as np
import pytest

from jaxreplay import datasets


@pytest.fixture
def load(tmp_path):
    def load(columns, time_limit=None):
        with h5py.File(tmp_path / "log.h5", "w") as file:
            file.update({name: column for name, column in columns.items() if column is not None})
        return datasets.load(tmp_path / "log.h5", time_limit=time_limit)

    return load


def numbered(rows, **columns):
    """A log whose observation is its row's number."""
    return {"obs": np.arange(rows), "actions": [0] * rows, "rewards": [1] * rows} | columns


def bits(text):
    return [int(digit) for digit in text.replace(" ", "")]


def story(episodes):
    """Each step's observation, then ! if terminated and | if truncated."""
    steps = zip(
        episodes.steps.obs, episodes.steps.terminated, episodes.steps.truncated, strict=True
    )
    return " ".join(f"{obs}{'!' * int(ended)}{'|' * int(cut)}" for obs, ended, cut in steps)


@pytest.mark.parametrize("flags_timeouts", [True, False])
def test_d3rlpy_without_a_version_gives_each_reward_to_the_action_that_earned_it(
    load, flags_timeouts
):
    env = gymnasium.make("CartPole-v1", max_episode_steps=20)
    rng, played, rows = np.random.default_rng(0), [], []
    for seed in range(12):
        (obs, _), reward, terminated, truncated = env.reset(seed=seed), 0, False, False
        while True:
            action, last = rng.integers(2), terminated or truncated
            rows.append((obs, action, reward, last and not (truncated and flags_timeouts), last))
            if last:
                break
            next_obs, _, terminated, truncated, _ = env.step(action)
            reward = next_obs[0]  # Unlike CartPole's own, it differs from step to step.
            played.append((obs, action, reward, next_obs, terminated and not truncated, truncated))
            obs = next_obs
    names = ["observations", "actions", "rewards", "terminals", "episode_terminals"]
    columns = dict(zip(names, zip(*rows, strict=True), strict=True)) | {"discrete_action": True}
    if not flags_timeouts:  # The first versions had `terminals` alone.
        del columns["episode_terminals"]

    episodes = load(columns, time_limit=None if flags_timeouts else 20)
    expected = tuple(map(np.array, zip(*played, strict=True)))
    assert 0 < expected[4].sum() < 12
    jax.tree.map(np.testing.assert_array_equal, episodes.steps[:6], expected)
    assert (len(episodes), episodes.rows) == (12, len(played) + 12)


def test_a_real_d3rlpy_log_gives_the_same_steps_in_its_older_layout(load, public_data):
    path = public_data / "control/pendulum.h5"
    with h5py.File(path) as file:
        columns = {name: column[()] for name, column in file.items() if name != "version"}
    columns["rewards"] = np.roll(columns["rewards"] * (1 - columns["episode_terminals"]), 1)
    steps = load(columns).steps
    jax.tree.map(np.testing.assert_array_equal, steps, datasets.load(path).steps)
    cos, sin, speed = steps.obs.T
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * steps.action[:, 0] ** 2
    np.testing.assert_allclose(steps.reward, -cost, atol=1e-4)


def test_d3rlpys_rewards_move_only_where_they_are_late(load):
    log = numbered(5, terminals=bits("001 01"), discrete_action=True, rewards=[0, 1, 2, 0, 3])
    assert load(log).steps.reward.tolist() == [1, 2, 3]
    assert load(log | {"version": "1.0"}).steps.reward.tolist() == [0, 1, 2, 0, 3]
    assert load(log | {"rewards": [5, 1, 2, 4, 3]}).steps.reward.tolist() == [5, 1, 2, 4, 3]
    with pytest.raises(ValueError, match=r"no version entry.* row 3 starts with a reward of 4"):
        load(log | {"rewards": [0, 1, 2, 4, 3]})
    with pytest.raises(ValueError, match="every episode has one row"):
        load(log | {"rewards": [0] * 5, "terminals": [1] * 5})


MAZE = {"infos/goal": np.zeros((18, 2)), "infos/qpos": np.zeros((18, 15))}


@pytest.mark.parametrize(("infos", "reward_shift"), [(MAZE, 0), (MAZE, -1), ({}, 0)])
def test_antmaze_terminates_once_each_time_it_reaches_the_goal(load, infos, reward_shift):
    # The ant stays at the goal, passes through it, and ends on it.
    at_goal, timeouts = np.array(bits("001110 011000 000011")), bits("000001" * 3)
    log = numbered(18, rewards=at_goal + reward_shift, terminals=at_goal, timeouts=timeouts)
    episodes = load(log | infos)
    assert story(episodes) == "0 1 2! 6 7! 9 10| 12 13 14 15 16!"
    assert episodes.returns.tolist() == [[1, 1, 0, 1], [-2, -1, -3, -4]][-reward_shift]
    assert episodes.rows == 18


@pytest.mark.parametrize(
    ("terminals", "timeouts", "rewards"),
    [
        ("1 1 1 1 1 1 1 1", "0 0 0 0 0 0 0 0", "1 1 1 1 1 1 1 1"),  # A bandit.
        ("01 1 1 1 1 01", "00 0 1 0 0 01", "01 0 0 1 1 00"),  # Cards, in rollouts of four steps.
        ("00 1 1 1 1 00", "01 0 0 0 0 01", "00 1 1 1 1 00"),  # Starts beside a goal, with resets.
        ("01 01 001 1", "00 01 000 1", "01 01 001 1"),  # The same, in rollouts of four steps.
    ],
)
def test_true_episodes_of_one_step_are_kept(load, terminals, timeouts, rewards):
    log = numbered(8, terminals=bits(terminals), timeouts=bits(timeouts), rewards=bits(rewards))
    episodes = load(log)
    assert episodes.steps.terminated.sum() == terminals.count("1")
    assert len(episodes) == len(terminals.split())


@pytest.mark.parametrize("time_limit", [2, 3, 4, 9])
@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": bits("001 0000"), "timeouts": bits("000 0001")},
        {"terminals": bits("001 0000"), "dones": bits("001 0001")},
        {"terminals": bits("011 0000"), "episode_terminals": bits("001 0001")},
        {"dones": bits("001 0001"), "timeouts": bits("000 0001")},
    ],
)
def test_a_files_own_time_limits_are_believed_over_the_argument(load, flags, time_limit):
    assert story(load(numbered(7, **flags), time_limit)) == "0 1 2! 3 4 5|"


def test_timeouts_that_are_never_set_leave_the_limit_to_the_argument(load):
    log = numbered(7, terminals=bits("001 0000"), timeouts=[0] * 7)
    assert story(load(log, time_limit=3)) == "0 1 2! 3 4|"


@pytest.mark.parametrize(
    ("returns", "time_limit", "expected"),
    [
        ([3, 2], 3, "0 1| 3 4!"),
        ([3, 2], None, "0 1 2! 3 4!"),
        ([3, 3], 3, "0 1| 3|"),  # The file was cut in its last episode.
        ([3, 2, 3], 3, "0 1| 3|"),
        (None, 3, "0 1| 3|"),
    ],
)
def test_stable_baselines_last_episode_is_whole_if_its_return_says_so(
    load, returns, time_limit, expected
):
    log = numbered(5, episode_starts=bits("100 10"), episode_returns=returns)
    assert story(load(log, time_limit)) == expected


def test_the_real_cartpole_expert_falls_also_when_that_episode_is_the_last(public_data, tmp_path):
    with np.load(public_data / "control/expert_cartpole.npz") as file:
        columns = dict(file)
    returns = columns.pop("episode_returns")
    returns = returns[: returns.argmin() + 1]
    columns = {name: column[: int(returns.sum())] for name, column in columns.items()}
    np.savez(tmp_path / "log.npz", episode_returns=returns, **columns)
    episodes = datasets.load(tmp_path / "log.npz", time_limit=500)
    np.testing.assert_array_equal(episodes.returns, returns)
    assert np.flatnonzero(episodes.steps.terminated).tolist() == [episodes.transitions - 1]


def test_a_time_limit_that_an_episode_outlasts_is_refused(load):
    with pytest.raises(ValueError, match="an episode of 3 steps, but time_limit=2"):
        load(numbered(5, episode_starts=bits("100 10")), time_limit=2)
