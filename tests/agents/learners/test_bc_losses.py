"""Behaviour cloning's losses, against NumPy."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxreplay as jxr
from jaxreplay_agents import BC, Actor, QNetwork

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY, OBS, WEIGHTS = jax.random.key(0), np.float32([[0, 1], [2, -1], [1, 3]]), np.float32([1, 0, 2])


def update(agent, action):
    """The parameters before it, and its loss and priorities. Rewards must not matter."""
    state, unknown = agent.init(KEY, OBS), np.full(3, np.nan, np.float32)
    data = jxr.Step(OBS, action, unknown, OBS * np.nan, np.zeros(3, bool), np.zeros(3, bool))
    return state.params, *jax.jit(BC.learn)(agent, state, KEY, data, WEIGHTS, 0.0)[1:]


def test_discrete_actions_are_fitted_by_cross_entropy():
    agent, action = BC(QNetwork(3, hidden=(4,))), np.int32([2, 0, 1])
    params, loss, priorities = update(agent, action)
    logits = np.asarray(agent.network.apply(params, OBS))
    expected = -special.log_softmax(logits, axis=1)[range(3), action]
    np.testing.assert_allclose(priorities, expected, rtol=1e-5)
    assert loss == pytest.approx(np.mean(WEIGHTS * expected), rel=1e-5)
    np.testing.assert_array_equal(agent.act(params, OBS), logits.argmax(axis=1))


def test_continuous_actions_are_fitted_by_squared_error_in_half_ranges():
    agent = BC(Actor([0, -1], [10, 1], hidden=(4,)))
    action = np.float32([[1, 0.5], [9, -1], [5, 0]])
    params, loss, priorities = update(agent, action)
    expected = np.mean(((np.asarray(agent.act(params, OBS)) - action) / [5, 1]) ** 2, axis=1)
    np.testing.assert_allclose(priorities, expected, rtol=1e-4)
    assert loss == pytest.approx(np.mean(WEIGHTS * expected), rel=1e-4)
