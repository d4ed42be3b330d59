"""Behaviour cloning's losses, against NumPy."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxreplay as jxr
from jaxreplay_agents import BC, DQN, TD3BC, Actor, QNetwork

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


def with_outputs(agent, outputs):
    """Returns parameters under which the last layer gives these outputs for any observation."""
    layers = jax.tree.map(np.zeros_like, agent.init(KEY, OBS).params["params"])
    layers["actions"]["bias"] = np.float32(outputs).ravel()
    if "obs" in layers:
        layers["obs"]["scale"] += 1
    return {"params": layers}


# The rows have three real actions, two, and as an invalid row none.
MASK = np.array([[True, True, True], [True, True, False], [False, False, False]])


def test_a_chunk_of_vectors_costs_the_mean_squared_error_of_its_real_actions():
    agent = BC(Actor([0, -1], [4, 1], hidden=()), horizon=3)
    params = with_outputs(agent, np.arctanh([[0, 0], [0.5, 0], [-0.5, 0.5]]))
    np.testing.assert_allclose(agent.chunk(params, OBS)[0], [[2, 0], [3, 0], [1, 0.5]], atol=1e-6)
    np.testing.assert_allclose(agent.act(params, OBS), [[2, 0]] * 3, atol=1e-6)

    action = np.float32([[[4, 0], [3, 1], [1, 0.5]], [[2, 0], [1, -1], [1, -1]], [[0, 0]] * 3])
    # In half ranges, the first row misses by (1, 0), (0, 1) and (0, 0), and the second by (0, 0)
    # and (1, 1).
    expected = [(0.5 + 0.5 + 0) / 3, (0 + 1) / 2, 0]
    losses = agent.losses(params, jxr.Chunk(OBS, action, MASK))
    np.testing.assert_allclose(losses, expected, atol=1e-6)


def test_a_chunk_of_choices_costs_the_mean_cross_entropy_of_its_real_actions():
    agent = BC(QNetwork(2, hidden=()), horizon=3)
    params = with_outputs(agent, np.log([[3 / 4, 1 / 4], [1 / 8, 7 / 8], [1 / 16, 15 / 16]]))
    assert agent.chunk(params, OBS).tolist() == [[0, 1, 1]] * 3

    action = np.int32([[1, 0, 0], [1, 0, 0], [0, 0, 0]])
    bits = [(2 + 3 + 4) / 3, (2 + 3) / 2, 0]
    losses = agent.losses(params, jxr.Chunk(OBS, action, MASK))
    np.testing.assert_allclose(losses / np.log(2), bits, rtol=1e-5)


@pytest.mark.parametrize("horizon", [0, -1, 2.0, "8", None, 1001])
def test_a_horizon_must_be_a_whole_number_in_range(horizon):
    with pytest.raises(ValueError, match=r"horizon is .*, but must be a whole number from 1"):
        BC(QNetwork(2), horizon=horizon)


def test_bc_refuses_single_actions_if_it_has_a_horizon():
    with pytest.raises(ValueError, match=r"this batch's is 1.*view=jxr.Chunks\(8\)"):
        update(BC(QNetwork(2), horizon=8), np.int32([0, 1, 0]))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (BC(QNetwork(2)), "horizon is 1, but this batch's is 3"),
        (BC(QNetwork(2), horizon=8), "horizon is 8, but this batch's is 3"),
        (DQN(QNetwork(2)), "Only BC takes the view jxr.Chunks"),
        (TD3BC(Actor([0], [1])), "Only BC takes the view jxr.Chunks"),
    ],
)
def test_an_agent_refuses_chunks_of_a_length_that_it_does_not_predict(agent, message):
    chunks = jxr.Chunk(OBS, np.zeros((3, 3), np.int32), MASK)
    with pytest.raises(ValueError, match=message):
        agent.learn(jax.eval_shape(agent.init, KEY, OBS), KEY, chunks, WEIGHTS, 0.0)
