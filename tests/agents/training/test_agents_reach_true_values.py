"""Whole loops in environments so small that the true values are known."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreplay as jxr
from jaxreplay_agents import (
    DQN,
    IQL,
    R2D2,
    SAC,
    TD3BC,
    Actor,
    OnlineTrainer,
    QNetwork,
    RecurrentQNetwork,
    evaluate,
)
from jaxreplay_agents._learners.networks import Critic
from jaxreplay_agents._learners.r2d2 import unsquash
from jaxreplay_agents._learners.train_state import TrainState

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
f32 = np.float32


def trained(agent, buffer, env, **settings):
    trainer = OnlineTrainer(agent, buffer, env, **{"warmup_steps": 0} | settings)
    return trainer.advance(trainer.init(KEY), trainer.iterations)[0]


@dataclasses.dataclass(frozen=True)
class Gamble:
    """Two steps. In the second, action 0 pays 2, and action 1 pays 8 half of the time."""

    num_actions = 2
    max_steps = 9

    def reset(self, key):
        return jnp.int32(0), jax.nn.one_hot(0, 2)

    def step(self, state, key, action):
        prize = jnp.where(action == 0, 2.0, 8.0 * jax.random.bernoulli(key))
        return state + 1, jax.nn.one_hot(1, 2), state * prize, state == 1


@pytest.mark.slow
def test_rainbow_learns_the_distribution_of_returns():
    network = QNetwork(2, hidden=(), dueling=True, atoms=5, min_value=0, max_value=8, noise=0.5)
    view, sampler = jxr.NStep(1, gamma=0.5), jxr.Prioritized(0.5)
    buffer = jxr.TrajectoryBuffer(20_000, num_envs=16, view=view, sampler=sampler)
    agent = DQN(network, learning_rate=0.05)
    run = trained(agent, buffer, Gamble(), steps=16_000, beta=1.0, final_epsilon=1.0)
    first, second = jax.nn.softmax(network.apply(run.params, np.eye(2)))
    np.testing.assert_allclose(second, [[0, 1, 0, 0, 0], [0.5, 0, 0, 0, 0.5]], atol=0.05)
    np.testing.assert_allclose(first, [[0.5, 0, 0.5, 0, 0]] * 2, atol=0.05)


@dataclasses.dataclass(frozen=True)
class Aim:
    """Pays 1 less the squared distance from a target that a dict shows. Always truncated."""

    action_bounds = ((-1.0,), (1.0,))
    max_steps = 1

    def reset(self, key):
        target = jax.random.bernoulli(key) - 0.5
        return target, {"target": target, "clutter": {"lamp": jnp.ones((2, 2), jnp.uint8)}}

    def step(self, state, key, action):
        return *self.reset(key), 1 - (action[0] - state) ** 2, False


BOTH_TARGETS = {"target": f32([-0.5, 0.5]), "clutter": {"lamp": np.ones((2, 2, 2), np.uint8)}}


@pytest.mark.slow
def test_sac_reaches_the_soft_values_and_the_temperature_of_its_target_entropy():
    agent = SAC(Actor([-1], [1], (32, 32)), gamma=0.5, learning_rate=0.01, target_rate=0.1)
    settings = {"steps": 16_000, "updates": 2, "epsilon": 0.0, "final_epsilon": 0.0}
    state = trained(agent, jxr.uniform(4000), Aim(), **settings).agent_state
    # The best policy is normal, with half the temperature for its variance and its entropy -1.
    variance = np.exp(-2) / (2 * np.pi * np.e)
    temperature = 2 * variance
    soft_value = (1 - variance - temperature) / (1 - 0.5)
    assert state.critics.optimizer.count == 2 * 1000
    assert np.exp(state.log_temperature.params) == pytest.approx(temperature, rel=0.25)
    np.testing.assert_allclose(agent.act(state.params, BOTH_TARGETS), [[-0.5], [0.5]], atol=0.05)
    values = jax.vmap(Critic((32, 32)).apply, (0, None, None))
    q = values(state.critics.params, BOTH_TARGETS, f32([[-0.5], [0.5]]))
    np.testing.assert_allclose(q, 1 + 0.5 * soft_value, atol=0.03)


@pytest.mark.parametrize("kind", [TD3BC, IQL, SAC])
def test_every_actor_critic_takes_dict_observations_and_an_optimizer(kind):
    seen = []

    def update(grads, state, params):
        seen.append(params)
        return grads, state

    optimizer = optax.GradientTransformation(lambda params: (), update)
    agent = kind(Actor([-1], [1], hidden=()), optimizer=optimizer)
    state = jax.eval_shape(agent.init, KEY, BOTH_TARGETS)
    zeros = np.zeros(2, f32)
    data = jxr.Transition(BOTH_TARGETS, zeros[:, None], zeros, zeros, BOTH_TARGETS)
    jax.eval_shape(agent.learn, state, KEY, data, zeros, 0.0)
    assert state.params["params"]["actions"]["kernel"].shape == (1 + 4, 1)
    assert len(seen) == sum(network is not None for network in state)


@dataclasses.dataclass(frozen=True)
class Recall:
    """Shows a cue once, and pays 1 or -1 for the answer three steps later."""

    num_actions = 2
    max_steps = 9

    def reset(self, key):
        cue = jax.random.bernoulli(key)
        return (cue, jnp.int32(0)), {"cue": 2.0 * cue - 1, "time": jax.nn.one_hot(0, 4)}

    def step(self, state, key, action):
        cue, time = state
        obs = {"cue": jnp.float32(0), "time": jax.nn.one_hot(time + 1, 4)}
        return (cue, time + 1), obs, (time == 3) * jnp.where(action == cue, 1.0, -1.0), time == 3


@pytest.mark.slow
def test_r2d2_learns_the_values_that_only_a_memory_can_tell_apart():
    network = RecurrentQNetwork(2, hidden=(), memory_size=16)
    agent = R2D2(network, gamma=0.5, n_step=1, learning_rate=0.02, target_rate=0.2)
    view = jxr.Sequences(4, period=2, burn_in=1)
    buffer = jxr.TrajectoryBuffer(2000, num_envs=16, view=view, sampler=jxr.Prioritized())
    params = trained(agent, buffer, Recall(), steps=16_000, final_epsilon=1.0).params

    obs = {"cue": f32([[-1, 0, 0, 0], [1, 0, 0, 0]]), "time": f32([np.eye(4)] * 2)}
    real = np.ones((2, 4), bool)
    q = unsquash(network.apply(params, obs, agent.initial_memory(2), real, ~real)[0])
    waiting = [[0.125] * 2, [0.25] * 2, [0.5] * 2]
    np.testing.assert_allclose(q, [[*waiting, [1, -1]], [*waiting, [-1, 1]]], atol=0.03)
    act = functools.partial(agent.act, params)
    assert evaluate(Recall(), act, KEY, memory=agent.initial_memory(20)).tolist() == [1] * 20


@jax.tree_util.register_static
class Idle:
    def init(self, key, obs):
        return TrainState(None, None, None)

    def act(self, params, obs):
        return jnp.zeros((len(obs["target"]), 1))

    def learn(self, state, key, data, weights, progress):
        return state, jnp.float32(0), weights


def test_each_environment_keeps_its_own_noise_for_noise_steps_while_the_world_moves_on():
    buffer, noise = jxr.uniform(60), {"epsilon": 0.1, "noise_steps": 10}
    run = trained(Idle(), buffer, Aim(), steps=60, num_envs=2, reward_clip=0.25, **noise)
    steps = buffer.contents(run.buffer_state).data
    actions = np.reshape(steps.action, (3, 10, 2))
    np.testing.assert_allclose(actions, actions[:, [0] * 10], atol=1e-6)
    assert len(np.unique(actions[:, 0])) == 6
    assert np.reshape(steps.obs["target"], (3, 10, 2)).std(axis=1).any()
    assert steps.reward.max() == 0.25
