import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.datasets import Episodes, _fill

pytestmark = pytest.mark.usefixtures("quick_compile")

# Episodes of 3, 1, 2 and 1 steps. Their observations count up from 10, 20, 30 and 40.
OBS = np.float32([10, 11, 12, 20, 30, 31, 40])
EPISODES = Episodes.from_arrays(
    obs=OBS,
    action=np.arange(7),
    reward=np.ones(7),
    next_obs=OBS + 1,
    terminated=[0, 0, 1, 0, 0, 1, 0],
)


@pytest.fixture(autouse=True)
def several_adds(monkeypatch):
    monkeypatch.setattr(_fill, "_MOST_ROWS", 3)


def test_a_buffer_gets_every_step_once_in_order_and_with_its_priority():
    buffer = jxr.uniform(7)
    state = EPISODES.fill(buffer, priority=OBS / 2)
    stored = buffer.contents(state)
    jax.tree.map(np.testing.assert_array_equal, stored.data, EPISODES.steps)
    np.testing.assert_array_equal(stored.priority, OBS / 2)


def test_steps_that_the_buffer_refuses_raise_unless_loss_is_allowed():
    buffer = jxr.uniform(7, unique=lambda step: step.terminated)
    with pytest.raises(ValueError, match="kept 2 of 7 steps: refused_duplicate is 5"):
        EPISODES.fill(buffer)
    assert buffer.size(EPISODES.fill(buffer, allow_loss=True)) == 2


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (jxr.uniform(6), "need a capacity of 7, but the buffer has 6"),
        (jxr.TrajectoryBuffer(10), "need a capacity of 11, but"),
        (jxr.TrajectoryBuffer(11, num_envs=2), "need a capacity of 12, but"),
        (jxr.Bucketed(jxr.uniform(7), 2), "not a Bucketed"),
    ],
)
def test_a_buffer_that_cannot_hold_the_steps_is_told_what_it_needs(buffer, message):
    with pytest.raises(ValueError, match=message):
        EPISODES.fill(buffer)


def test_a_bad_priority_is_named_by_its_step():
    with pytest.raises(ValueError, match=r"priority\[5\] is nan"):
        EPISODES.fill(jxr.prioritized(7), priority=[1, 1, 1, 1, 1, np.nan, 1])


def test_environments_get_whole_episodes_in_just_the_capacity_that_was_asked_for():
    buffer = jxr.TrajectoryBuffer(12, num_envs=2, view=jxr.NStep(3, gamma=0.5))
    stored = jax.device_get(buffer.contents(EPISODES.fill(buffer)))
    rows = zip(stored.data.obs, stored.data.reward, stored.data.discount, strict=True)
    assert sorted(row for row, valid in zip(rows, stored.valid, strict=True) if valid) == [
        (10, 1.75, 0),
        (11, 1.5, 0),
        (12, 1, 0),
        (20, 1, 0.5),
        (30, 1.5, 0),
        (31, 1, 0),
        (40, 1, 0.5),
    ]
