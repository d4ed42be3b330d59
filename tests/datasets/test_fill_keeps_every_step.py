"""`fill` puts every step into a buffer of any kind, or says what was lost."""

import jax
import numpy as np
import pytest
from helpers import slow_but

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
EXAMPLE = jax.tree.map(lambda column: column[0], EPISODES.steps)


@pytest.fixture(autouse=True)
def several_adds(monkeypatch):
    monkeypatch.setattr(_fill, "_MAX_ADD_ROWS", 3)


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
        (jxr.SequenceBuffer(6, length=2, num_envs=2), "need a capacity of 8, but"),
        (jxr.Bucketed(jxr.uniform(7), 2), "not a Bucketed"),
    ],
)
def test_the_error_for_a_small_buffer_gives_the_capacity_that_the_steps_need(buffer, message):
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


@pytest.mark.parametrize("storage", ["device", "host", "compressed", "disk"])
def test_a_stateful_gets_every_step_and_priority_on_any_storage(storage, tmp_path):
    place = {
        "device": None,
        "host": jxr.HostStorage(),
        "compressed": jxr.HostStorage(compress=True),
        "disk": jxr.DiskStorage(tmp_path),
    }[storage]
    replay = jxr.Stateful(jxr.uniform(7), EXAMPLE, storage=place)
    assert EPISODES.fill(replay, priority=OBS / 2) is replay
    stored = replay.contents()
    jax.tree.map(np.testing.assert_array_equal, stored.data, EPISODES.steps)
    np.testing.assert_array_equal(stored.priority, OBS / 2)


def test_a_rate_limit_does_not_hold_a_fill_up():
    replay = jxr.Stateful(jxr.uniform(7), EXAMPLE, limit=jxr.RateLimit(1))
    assert len(EPISODES.fill(replay)) == 7


def test_a_stateful_that_is_too_small_or_in_use_is_left_as_it_was():
    small, used = (jxr.Stateful(jxr.uniform(capacity), EXAMPLE) for capacity in (6, 7))
    with pytest.raises(ValueError, match="need a capacity of 7"):
        EPISODES.fill(small)
    used.add(EXAMPLE)
    with pytest.raises(ValueError, match="to which nothing was added"):
        EPISODES.fill(used)
    assert (len(small), len(used)) == (0, 1)


@pytest.mark.parametrize("on_disk", slow_but([False, True], False))
def test_a_sequence_buffer_gets_windows_of_steps_that_were_logged_in_a_row(on_disk, tmp_path):
    buffer = jxr.SequenceBuffer(8, length=2, num_envs=2)
    if on_disk:
        replay = jxr.Stateful(buffer, EXAMPLE, storage=jxr.DiskStorage(tmp_path))
        stored = EPISODES.fill(replay).contents()
    else:
        stored = buffer.contents(EPISODES.fill(buffer))
    # One environment has the first episode, and the other the rest.
    windows = np.asarray(stored.data.obs)[np.asarray(stored.valid)]
    assert sorted(windows.tolist()) == [[10, 11], [11, 12], [20, 30], [30, 31], [31, 40]]


def test_each_source_of_a_mix_is_filled_apart_and_the_limit_counts_neither(tmp_path):
    mixed = jxr.Mixed([jxr.uniform(7), jxr.uniform(9)])
    storage, limit = (None, jxr.DiskStorage(tmp_path)), jxr.RateLimit(1, slack=4)
    replay = jxr.Stateful(mixed, (EXAMPLE, EXAMPLE), storage=storage, limit=limit)
    replay.add(EXAMPLE)
    assert EPISODES.fill(replay, source=1) is replay
    assert replay.contents(source=1).trim().data.obs.tolist() == OBS.tolist()
    replay.add(EXAMPLE, timeout=0)
    for source, message in [(0, "nothing was added yet"), (2, "source must be at most 1")]:
        with pytest.raises(ValueError, match=message):
            EPISODES.fill(replay, source=source)
    with pytest.raises(ValueError, match="only a Stateful of a Mixed has sources"):
        EPISODES.fill(jxr.uniform(7), source=1)
