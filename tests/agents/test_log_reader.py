import re

import jax
import numpy as np
import pytest

from jaxreplay_agents import make_env
from jaxreplay_agents._errors import InputError
from jaxreplay_agents._logs import read_log


def test_only_an_episodes_last_row_terminates_and_no_step_spans_two_episodes(write_log):
    log = read_log(write_log())
    assert (log.rows, log.episodes, log.transitions, log.mean_return) == (6, 2, 5, 10.5)
    assert log.steps.obs[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert log.steps.next_obs[~log.steps.terminated, 0].tolist() == [1, 2, 4, 5]
    assert log.steps.action.tolist() == [0, 1, 0, 1, 1]
    assert log.steps.reward.tolist() == [1, 2, 3, 4, 5]
    assert log.steps.terminated.tolist() == [0, 0, 1, 0, 0]
    assert log.steps.truncated.tolist() == [0, 0, 0, 0, 1]


def test_a_truncated_episode_of_one_row_leaves_its_neighbours_alone(write_log):
    log = read_log(write_log(episode_terminals=[0, 0, 1, 1, 0, 1]))
    assert log.steps.obs[:, 0].tolist() == [0, 1, 2, 4]
    assert log.steps.truncated.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"episode_terminals": [0, 0, 1, 0, 0, 0]},
        {"terminals": np.array([0, 0, 1, 0, 0, 0], bool)},
        {"actions": [[0.0], [1.0], [0.0], [1.0], [1.0], [0.0]], "discrete_action": True},
        {"rewards": np.arange(1, 7, dtype=">i2").reshape(6, 1)},
    ],
)
def test_other_ways_to_save_a_log_read_the_same(write_log, changes):
    plain, other = read_log(write_log()), read_log(write_log(**changes))
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), plain.steps, other.steps
    )
    assert other.episodes == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 2, np.nan, 4, 5, 6]}, "rewards[2] is nan"),
        ({"rewards": [1, 1e300, 3, 4, 5, 6]}, "rewards[1] is 1e+300"),
        ({"observations": np.full((6, 4), np.inf)}, "observations[0, 0] is inf"),
        ({"observations": np.zeros((0, 4))}, "no rows"),
        ({"rewards": [1, 2]}, "rewards has shape (2,)"),
        ({"rewards": None}, "lacks rewards"),
        ({"rewards": [b"1"] * 6}, "rewards must hold numbers"),
        ({"actions": [0.5] * 6}, "continuous"),
        ({"discrete_action": False}, "continuous"),
        ({"actions": [0, 0, 0, -1, 0, 0]}, "actions[3] is -1"),
        ({"actions": [2**32] * 6}, "actions[0] is 4294967296"),
        ({"terminals": [0, 0, 0.5, 0, 0, 0]}, "terminals[2] is 0.5"),
        ({"terminals": [0] * 6, "episode_terminals": [1] * 6}, "no transition"),
    ],
)
def test_a_bad_log_names_the_file_and_the_fault(write_log, changes, message):
    with pytest.raises(InputError, match=rf"log\.h5: .*{re.escape(message)}"):
        read_log(write_log(**changes))


def test_a_file_cut_short_is_called_damaged(write_log):
    path = write_log()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        read_log(path)


def test_the_real_log_has_its_published_counts_and_obeys_cartpoles_physics(control_data):
    log = read_log(control_data / "cartpole.h5")
    steps = log.steps
    assert (log.rows, log.episodes, steps.terminated.sum()) == (99_866, 1582, 1448)
    assert log.rows - log.transitions == steps.truncated.sum() == 1582 - 1448
    assert log.mean_return == pytest.approx(63.1, abs=0.05)

    physics = jax.vmap(make_env("CartPole-v0").step, (0, None, 0))
    _, next_obs, _, fell = physics(steps.obs, jax.random.key(0), steps.action)
    np.testing.assert_array_equal(fell, steps.terminated)
    np.testing.assert_allclose(next_obs[~fell], steps.next_obs[~fell], atol=1e-5)
