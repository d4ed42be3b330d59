"""From a log to a policy, and on from there online, in a world whose best action is known."""

import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import jaxreplay as jxr
from jaxreplay_agents import IQL, TD3BC, Actor, OnlineTrainer, load_policy, robot

pytestmark = pytest.mark.usefixtures("quick_compile")

UNIT = Actor([-1, -1], [1, 1], hidden=(16,))
BEARINGS = np.float32([[-0.5], [0], [0.5]])


@dataclasses.dataclass(frozen=True)
class Mirrored:
    """The log's world, but here the turn that pays is the opposite of the bearing."""

    action_bounds = ((-1, -1), (1, 1))
    max_steps = 1

    def reset(self, key):
        bearing = jax.random.uniform(key, (1,), minval=-0.7, maxval=0.7)
        return bearing, bearing

    def step(self, bearing, key, action):
        return bearing, bearing, -10 * (action[1] + bearing[0]) ** 2, True


def write(folder, records):
    (folder / "log.yml").write_text(yaml.safe_dump(records))
    return folder / "log.yml"


@pytest.mark.slow
def test_a_log_of_every_turn_teaches_the_right_one_and_training_goes_on_online(tmp_path):
    records = []
    for bearing, w in itertools.product(np.linspace(-1, 1, 21).tolist(), repeat=2):
        records.append({"bearing": bearing, "goal": False})
        records.append({"bearing": bearing, "goal": True, "action": [0.25, 2 * w]})
    limits = {"low": [0, -2], "high": [1, 2]}
    done = robot.pretrain(
        write(tmp_path, records),
        agent=IQL(UNIT, learning_rate=0.02),
        steps=600,
        progress=False,
        state=lambda record: ([record["bearing"]], record["goal"]),
        reward=lambda record, action: -10 * (action[1] / 2 - record["bearing"]) ** 2,
        **limits,
    )
    done.policy.save(tmp_path)
    commands = robot.to_command(load_policy(tmp_path).act(BEARINGS), **limits)
    np.testing.assert_allclose(commands, [[0.25, -1], [0.25, 0], [0.25, 1]], atol=0.2)
    np.testing.assert_array_equal(load_policy(tmp_path).command(BEARINGS), commands)

    agent = done.trainer.agent
    online = OnlineTrainer(agent, done.buffer, Mirrored(), steps=8000, num_envs=8, warmup_steps=0)
    run = online.init(jax.random.key(0), done.run)
    chex.assert_trees_all_equal(run.agent_state, done.run.agent_state)
    run, _ = online.advance(run, online.iterations)
    assert int(done.buffer.stats(run.buffer_state).added) == 21**2 + 8000
    np.testing.assert_allclose(agent.act(run.params, BEARINGS)[:, 1], [0.5, 0, -0.5], atol=0.15)


COUNTING = {"state": lambda record: ([record["n"]], False), "reward": lambda record, action: 1}


@pytest.fixture
def counted(tmp_path):
    """Two episodes, whose states are 1 to 4 and 7 to 8."""
    return write(tmp_path, {n: {"n": n, "action": [0, 0]} for n in (1, 2, 3, 4, 7, 8)})


@pytest.mark.slow
def test_a_history_stays_in_its_episode_and_the_policy_takes_one(counted):
    agent = TD3BC(Actor(UNIT.low, UNIT.high, hidden=()), gamma=0.5)
    done = robot.pretrain(counted, agent=agent, steps=1, history=3, **COUNTING)
    drawn = done.buffer.sample(done.buffer_state, jax.random.key(0), 128).data
    windows = set(map(tuple, np.asarray(drawn.next_obs)[..., 0].tolist()))
    assert windows == {(1, 1, 2), (1, 2, 3), (2, 3, 4), (7, 7, 8)}
    assert (drawn.discount == 0.5).all()
    assert done.policy.act(jnp.ones((3, 1))).shape == (2,)


def test_a_saved_policy_commands_within_the_limits_of_its_log(counted, tmp_path):
    agent = TD3BC(Actor(UNIT.low, UNIT.high, hidden=()))
    limits = {"low": [0, -0.5], "high": [0.15, 0.5]}
    robot.pretrain(counted, agent=agent, steps=1, **limits, **COUNTING).policy.save(tmp_path)
    policy, far = load_policy(tmp_path), np.float32([[-1e6], [1e6]])
    # So far out, the actor is at its bounds.
    commands = np.sort(jax.jit(policy.command)(far), axis=0)
    np.testing.assert_allclose(commands, [limits["low"], limits["high"]], atol=1e-7)
    assert policy.command(far[0]).shape == (2,)
    assert np.abs(policy.act(far)).tolist() == [[1, 1], [1, 1]]


def test_pretrain_without_an_agent_only_fills_the_buffer_that_it_is_given(counted):
    buffer = jxr.reservoir(4)
    done = robot.pretrain(counted, agent=None, buffer=buffer, **COUNTING)
    assert buffer.contents(done.buffer_state).data.obs.ravel().tolist() == [1, 2, 3, 7]
    assert (done.buffer, done.run, done.policy) == (buffer, None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "dqn"}, 'agent must be "td3bc", "iql"'),
        ({"agent": IQL(Actor([0, -1], [1, 1]))}, r"a log is scaled to .* \[-1, -1\]"),
        ({"history": 0}, "history is 0"),
        ({"history": 2, "buffer": jxr.uniform(8)}, r"NStep\(history=2\)"),
        ({"buffer": jxr.uniform(3)}, "need a capacity of 4"),
    ],
)
def test_pretrain_refuses_a_setting_that_cannot_work(counted, options, message):
    with pytest.raises(ValueError, match=message):
        robot.pretrain(counted, **options, **COUNTING)
