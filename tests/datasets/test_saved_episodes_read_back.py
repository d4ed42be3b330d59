"""What `save` writes opens in Minari and reads back the same; and what `from_buffer` collects."""

import collections
import dataclasses
import json
import os
import resource
import shutil
from pathlib import Path

import gymnasium
import jax
import minari
import numpy as np
import pytest
from helpers import bits, slow_but

import jaxreplay as jxr
from jaxreplay import datasets
from jaxreplay.datasets import Episodes, _save

pytestmark = pytest.mark.usefixtures("quick_compile")

RNG = np.random.default_rng(0)
# Episodes of three rows, one and three. The second gives no step, and the last gives two.
ENDS = {"terminated": np.arange(7) == 2, "truncated": np.arange(7) == 3}
PLAIN = {"obs": np.arange(14.0).reshape(7, 2), "action": [2, 0, 1, 1, 0, 2, 1], "reward": range(7)}
LOGS = {
    "plain": PLAIN,
    "images": PLAIN | {"obs": RNG.integers(256, size=(7, 32, 32, 3), dtype=np.uint8)},
    "nested": PLAIN
    | {
        "obs": {
            "arm": {"angle": RNG.random(7), "on": RNG.random((7, 2)) < 0.5},
            "é 1": np.arange(7),
        },
        "action": (RNG.random((7, 1)).astype(np.float16), np.int8(range(-3, 4))),
        "extras": {"log_prob": -RNG.random(7)},
    },
}


def logged(name="plain"):
    return Episodes.from_arrays(**LOGS[name], **ENDS)


def assert_same(found, expected):
    assert jax.tree.structure(found.steps) == jax.tree.structure(expected.steps)
    assert bits((found.steps, found.returns)) == bits((expected.steps, expected.returns))
    assert found.summary() == expected.summary()


@pytest.mark.parametrize("name", LOGS)
def test_what_is_saved_reads_back_bit_for_bit(tmp_path, name):
    logged(name).save(tmp_path / "new" / "out")
    assert_same(datasets.load(tmp_path / "new" / "out"), logged(name))


def test_a_log_without_rewards_reads_back_as_one(tmp_path):
    dataclasses.replace(logged(), has_rewards=False).save(tmp_path)
    with pytest.warns(RuntimeWarning, match="it has no rewards"):
        assert not datasets.load(tmp_path).has_rewards


def test_a_data_set_of_format_1_still_opens(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    expected = Episodes.from_arrays(**PLAIN, **ENDS, extras={"row": np.arange(7)})
    assert_same(datasets.load(tmp_path), expected)
    about = tmp_path / "data" / "metadata.json"
    about.write_text(about.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="a later release wrote it"):
        datasets.load(tmp_path)


@pytest.mark.parametrize("name", LOGS)
def test_minari_opens_a_saved_data_set_and_finds_each_value_in_its_space(
    tmp_path, monkeypatch, name
):
    if name == "images":
        pytest.importorskip("minari", minversion="0.5.4")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    steps = (episodes := logged(name)).steps
    episodes.save(tmp_path / "mine-v0")
    assert list(minari.list_local_datasets()) == ["mine-v0"]
    opened = minari.load_dataset("mine-v0")
    assert (opened.total_episodes, opened.total_steps) == (2, 5)
    first, second = opened.iterate_episodes()
    assert (first.rewards.tolist(), second.rewards.tolist()) == ([0, 1, 2], [4, 5])
    assert (first.terminations.tolist(), second.truncations.tolist()) == ([0, 0, 1], [0, 1])
    stored = jax.tree.map(lambda a, b: np.concatenate([a[3:], b[4:]]), steps.obs, steps.next_obs)
    assert bits(second.observations) == bits(stored)
    assert bits(second.actions) == bits(jax.tree.map(lambda column: column[3:], steps.action))
    for space, values in [
        (opened.observation_space, second.observations),
        (opened.action_space, second.actions),
    ]:
        assert space.contains(jax.tree.map(lambda column: column[1, ...], values))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_minari_collects_and_what_it_adds_to_ours_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("CartPole-v1"))
    seen = [env.reset(seed=0)[0]]
    while not (result := env.step(len(seen) % 3 // 2))[2]:
        seen.append(result[0])
    env.create_dataset("theirs-v0")
    env.close()
    theirs = datasets.load(tmp_path / "theirs-v0")
    np.testing.assert_array_equal(theirs.steps.obs, seen)

    theirs.save(tmp_path / "ours-v0")
    episode = dataclasses.asdict(minari.load_dataset("theirs-v0")[0])
    added = minari.data_collector.EpisodeBuffer(**episode | {"id": None})
    minari.load_dataset("ours-v0").update_dataset_from_buffer([added])
    assert datasets.load(tmp_path / "ours-v0").returns.tolist() == [len(seen)] * 2


@pytest.mark.parametrize("fault", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_a_saved_folder_appears_only_once_complete_and_a_failure_leaves_nothing(
    tmp_path, monkeypatch, fault
):
    def sync(path):
        assert json.loads((path.parent / "metadata.json").read_text())["total_steps"] == 5
        assert not (tmp_path / "out").exists()
        raise fault

    monkeypatch.setattr(_save, "sync", sync)
    with pytest.raises(type(fault)):
        logged().save(tmp_path / "out")
    assert os.listdir(tmp_path) == []


@pytest.mark.usefixtures("any_fallocate")
@pytest.mark.parametrize("room", [10, 10**6])
def test_running_out_of_room_raises_and_leaves_nothing(tmp_path, room):
    zeros = np.zeros(500)
    ends = np.arange(500) % 5 == 4
    episodes = Episodes.from_arrays(
        obs=np.zeros((500, 1000)), action=zeros, reward=zeros, terminated=ends
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            episodes.save(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == []


def test_a_folder_with_anything_in_it_is_never_replaced(tmp_path):
    logged().save(tmp_path)
    with pytest.raises(FileExistsError, match="new or empty folder"):
        logged("images").save(tmp_path)
    assert_same(datasets.load(tmp_path), logged())


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"a/b": PLAIN["obs"]}, "has the key 'a/b'"),
        ({1: PLAIN["obs"]}, "has the key 1"),
        (collections.namedtuple("Pose", "x")(PLAIN["obs"]), "is of type Pose"),
    ],
)
def test_save_refuses_episodes_that_would_not_read_back(tmp_path, obs, message):
    with pytest.raises(ValueError, match=f"observations {message}"):
        Episodes.from_arrays(**PLAIN | {"obs": obs}).save(tmp_path / "out")
    assert os.listdir(tmp_path) == []


def played(time):
    """Two environments count up from 0 and 100. The first terminates at 4, and goes on from 10."""
    obs = np.float32([time + 6 * (time >= 4), 100 + time])
    ends = np.array([time == 3, False])
    return jxr.Step(obs, np.int32([time, time]), np.float32([1, 2]), obs + 1, ends, ends & False)


BUFFERS = {
    "flat": jxr.uniform(8),
    "trajectory": jxr.TrajectoryBuffer(12, num_envs=2, view=jxr.NStep(3)),
    "sequence": jxr.SequenceBuffer(8, length=3, num_envs=2),
}


@pytest.mark.parametrize("name", slow_but(list(BUFFERS), "flat", "trajectory"))
def test_a_buffer_that_has_wrapped_gives_each_environments_latest_episodes(name):
    buffer = BUFFERS[name]
    state = buffer.init(jax.tree.map(lambda column: column[0], played(0)))
    for time in range(6):
        state = buffer.add(state, played(time))
    episodes = Episodes.from_buffer(buffer, state, num_envs=2)
    # A ring of six observations holds five steps, less one for each episode's end among them.
    second = [101, 102, 103, 104, 105][name != "trajectory" :]
    assert episodes.steps.obs.tolist() == [2, 3, 10, 11, *second]
    np.testing.assert_array_equal(episodes.steps.next_obs, episodes.steps.obs + 1)
    assert episodes.steps.obs[episodes.steps.terminated].tolist() == [3]
    assert episodes.steps.obs[episodes.steps.truncated].tolist() == [11, 105]
    assert episodes.returns.tolist() == [2, 2, 2 * len(second)]


def test_a_step_that_was_evicted_cuts_its_episode():
    buffer, steps = BUFFERS["flat"], logged().steps
    state = buffer.evict(logged().fill(buffer), lambda step: step.reward == 1)
    kept = Episodes.from_buffer(buffer, state)
    assert kept.returns.tolist() == [0, 2, 9]
    np.testing.assert_array_equal(kept.steps.next_obs, steps.next_obs[[0, 2, 3, 4]])


def test_from_buffer_refuses_a_buffer_without_steps():
    buffer = BUFFERS["flat"]
    with pytest.raises(ValueError, match=r"whose items are jxr\.Step"):
        Episodes.from_buffer(buffer, buffer.init(0))
    with pytest.raises(ValueError, match="holds no step"):
        Episodes.from_buffer(buffer, buffer.init(jax.tree.map(lambda x: x[0], played(0))))
    with pytest.raises(ValueError, match="has a Buffer alone"):
        Episodes.from_buffer(buffer)
