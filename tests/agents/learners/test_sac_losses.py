"""SAC worked by hand, on linear networks of one feature and one action."""

import math

import jax
import numpy as np
import pytest
from scipy import stats

import jaxreplay as jxr
from jaxreplay_agents import SAC, Actor, OnlineTrainer, make_env
from jaxreplay_agents._learners.actor_critic import ActorCriticState
from jaxreplay_agents._learners.sac import squashed_gaussian
from jaxreplay_agents._learners.train_state import TrainState

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
f32 = np.float32
ROWS = 20_000  # The mean of so many draws stands for an expectation.


def test_the_density_is_that_of_a_normal_squashed_by_tanh_and_stays_finite():
    mean, deviation, noise = f32([0.5, -1]), f32([2, 0.5]), f32([0.25, 1])
    action, log_density = jax.jit(squashed_gaussian)(mean, np.log(deviation), noise)
    np.testing.assert_allclose(action, np.tanh([1, -0.5]), rtol=1e-6)

    def below(action):
        return stats.norm.cdf(np.arctanh(action), mean, deviation)

    slopes = (below(np.float64(action) + 1e-6) - below(np.float64(action) - 1e-6)) / 2e-6
    assert log_density == pytest.approx(np.log(slopes).sum(), rel=1e-4)
    assert np.isfinite(jax.jit(squashed_gaussian)(100 * mean, deviation, noise)[1])


def linear(**layers):
    layers = {k: {"kernel": f32(w)[:, None], "bias": f32([b])} for k, (w, b) in layers.items()}
    return {"params": {"obs": {"mean": f32([0]), "scale": f32([1])}, **layers}}


def twins(*slopes):
    critics = [linear(value=(f32(each) / 10, 0)) for each in slopes]  # Each multiplies by 10.
    return jax.tree.map(lambda *pair: np.stack(pair), *critics)


def test_each_of_the_three_losses_follows_the_lower_critic_and_the_entropy():
    # The policy is so narrow around 0 that tanh does not bend it.
    entropy = math.log(math.tau * math.e) / 2 - 5
    state = ActorCriticState(
        TrainState.create(linear(actions=([0], 0), log_std=([0], -5))),
        # Online, Q = obs + 2 * action or 3 * obs. The targets are 5 * obs or 4 * obs.
        TrainState.create(twins([1, 2], [3, 0]))._replace(target_params=twins([5, 0], [4, 0])),
        log_temperature=TrainState.create(np.log(f32(0.5))),
    )
    # From 1 to 2 by the unit action 0.5, for a reward of 10. The first step terminates.
    ones, first = np.ones((ROWS, 1), f32), np.arange(ROWS) == 0
    steps = jxr.Step(ones, 3 * ones, 10 * ones[:, 0], 2 * ones, first, ~first)
    agent = SAC(Actor([0], [4], hidden=()), gamma=0.5, learning_rate=0.0, target_entropy=-2.0)
    state, loss, priorities = jax.jit(SAC.learn)(agent, state, KEY, steps, ones[:, 0], 0.0)

    target = 10 + 0.5 * (8 + 0.5 * entropy)
    assert priorities[0] == pytest.approx(10 - 2.5)
    assert np.mean(priorities[1:]) == pytest.approx(target - 2.5, abs=0.01)
    assert loss == pytest.approx(((target - 2) ** 2 + (target - 3) ** 2) / 2, abs=0.2)
    # Adam keeps a tenth of each gradient.
    actor = jax.tree.map(lambda kept: 10 * kept.item(), state.actor.optimizer.mu["params"])
    assert actor["actions"]["bias"] == pytest.approx(-2, abs=0.01)
    assert actor["log_std"]["bias"] == pytest.approx(-0.5, abs=0.01)
    assert 10 * state.log_temperature.optimizer.mu == pytest.approx(entropy + 2, abs=0.03)


def test_layer_norm_reaches_the_critics_alone():
    agent = SAC(Actor([0], [1], hidden=(4,)), layer_norm=True)
    state = jax.eval_shape(agent.init, KEY, f32([[0]]))
    assert "norm_0" in state.critics.params["params"]
    assert "norm_0" not in state.params["params"]


def test_rlpd_moves_its_actor_once_in_its_updates_up_the_mean_of_the_critics():
    entropy = math.log(math.tau * math.e) / 2 - 5
    state = ActorCriticState(
        TrainState.create(linear(actions=([0], 0), log_std=([0], -5))),
        TrainState.create(twins([1, 2], [3, 0])),  # The lower has a slope of 2, and the mean of 1.
        log_temperature=TrainState.create(np.log(f32(0.5))),
    )
    ones = np.ones((ROWS, 1), f32)
    steps = jxr.Transition(ones, 3 * ones, ones[:, 0], ones[:, 0], ones)
    agent = SAC.rlpd(Actor([0], [4], hidden=()), updates=3, learning_rate=0.0)
    counts = []
    for _ in range(4):
        state, *_ = jax.jit(SAC.learn)(agent, state, KEY, steps, ones[:, 0], 0.0)
        counts.append([int(network.optimizer.count) for network in (state.critics, state.actor)])
    assert counts == [[1, 0], [2, 0], [3, 1], [4, 1]]
    slope = 10 * state.actor.optimizer.mu["params"]["actions"]["bias"]
    assert slope.item() == pytest.approx(-1, abs=0.01)
    assert 10 * state.log_temperature.optimizer.mu == pytest.approx(entropy + 0.5, abs=0.03)

    figures = jax.jit(SAC.measure)(agent, state, KEY, steps, ones[:, 0])
    expected = {
        "q_value": 2.5,
        "temperature": 0.5,
        "entropy": entropy,
        "actor_loss": -2 - entropy / 2,
    }
    assert figures == pytest.approx(expected, abs=0.03)


def test_a_trainer_adds_no_noise_to_the_draws_of_sac():
    buffer, env = jxr.uniform(1600), make_env("Pendulum-v1")
    trainer = OnlineTrainer(SAC(Actor([-2], [2], ())), buffer, env, steps=10**6, warmup_steps=10**6)
    run = trainer.init(KEY)
    params = jax.tree.map(np.zeros_like, run.params)
    params["params"]["obs"] = run.params["params"]["obs"]
    state = run.agent_state._replace(actor=run.agent_state.actor._replace(params=params))
    run, _ = trainer.advance(run._replace(agent_state=state), 100)
    actions = buffer.contents(run.buffer_state).data.action[:, 0]
    assert stats.kstest(np.arctanh(np.float64(actions) / 2), "norm").pvalue > 1e-3
