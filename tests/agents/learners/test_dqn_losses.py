"""Losses worked by hand, on a table of values for two states and two actions."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay_agents import DQN, QNetwork

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
TABLE = nn.Dense(2, use_bias=False)
ONLINE = np.array([[1.0, 2.0], [5.0, 3.0]], np.float32)
TARGET = np.array([[0.0, 0.0], [4.0, 8.0]], np.float32)
FIRST, SECOND = np.eye(2, dtype=np.float32)


def step(action=1, terminated=False, truncated=False):
    return jxr.Step(FIRST, action, 1.0, SECOND, terminated, truncated)


def learn(rows, weights=(1.0,), progress=0.0, **settings):
    agent = DQN(TABLE, gamma=0.5, **settings)
    state = agent.init(KEY, FIRST[None])._replace(
        params={"params": {"kernel": ONLINE}}, target_params={"params": {"kernel": TARGET}}
    )
    data = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    return jax.jit(DQN.learn)(agent, state, KEY, data, np.array(weights), progress)


@pytest.mark.parametrize(
    ("row", "double", "error"),
    [
        pytest.param(step(), False, 1 + 0.5 * 8 - 2, id="the target picks and rates"),
        pytest.param(step(), True, 1 + 0.5 * 4 - 2, id="double: the online network picks"),
        pytest.param(step(0, terminated=True), False, 1 - 1, id="termination stops"),
        pytest.param(step(0, truncated=True), False, 1 + 0.5 * 8 - 1, id="truncation goes on"),
        pytest.param(
            jxr.Transition(FIRST, 1, -3.0, 0.25, SECOND), False, -3 + 0.25 * 8 - 2, id="discount"
        ),
    ],
)
def test_loss_and_priority_follow_the_td_error(row, double, error):
    _, loss, priorities = learn([row], double=double)
    assert loss == pytest.approx(error**2 / 2)
    assert priorities.tolist() == [abs(error)]


def test_conservative_penalty_adds_to_the_loss_but_not_to_the_priority():
    _, loss, priorities = learn([step()], cql_weight=3.0)
    assert loss == pytest.approx(1 / 2 + 3 * (math.log(math.e + math.e**2) - 2))
    assert priorities.tolist() == [1]


def test_weights_scale_each_row_and_weight_zero_teaches_nothing():
    state, loss, _ = learn([step(0), step(1)], weights=(0.5, 0.0), learning_rate=0.1)
    assert loss == pytest.approx((0.5 * 2**2 / 2 + 0) / 2)
    # Adam's first step is as long as the learning rate. The next state's values get no gradient.
    np.testing.assert_allclose(state.params["params"]["kernel"], [[1.1, 2], [5, 3]], rtol=1e-5)


def test_learning_rate_falls_along_a_line_and_the_target_follows():
    state, _, _ = learn(
        [step()], progress=0.75, learning_rate=0.5, final_learning_rate=0.1, target_rate=0.25
    )
    moved = np.array([[1, 2.2], [5, 3]])
    np.testing.assert_allclose(state.params["params"]["kernel"], moved, rtol=1e-5)
    np.testing.assert_allclose(
        state.target_params["params"]["kernel"], 0.75 * TARGET + 0.25 * moved, rtol=1e-5
    )


def test_dueling_adds_the_state_value_to_centred_advantages():
    params = {
        "actions": {"kernel": jnp.array([[1.0, 5.0]]), "bias": jnp.zeros(2)},
        "value": {"kernel": jnp.array([[5.0]]), "bias": jnp.zeros(1)},
    }
    network = QNetwork(2, hidden=(), dueling=True, value_scale=2.0)
    values = network.apply({"params": params}, jnp.array([[1.0], [2.0]]))
    assert values.tolist() == [[8, 12], [16, 24]]


def test_the_image_layer_is_a_convolution():
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 4, 5, 3)).astype(np.float32)
    kernel = rng.normal(size=(3, 3, 3, 2)).astype(np.float32)
    params = {
        "conv_0": {"kernel": kernel.reshape(27, 2), "bias": np.zeros(2)},
        "actions": {"kernel": np.eye(12), "bias": np.zeros(12)},
    }
    ours = QNetwork(12, hidden=(), channels=(2,)).apply({"params": params}, images)
    conv = nn.Conv(2, (3, 3), padding="VALID", use_bias=False)
    expected = nn.relu(conv.apply({"params": {"kernel": kernel}}, images))
    np.testing.assert_allclose(ours, expected.reshape(2, 12), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "told", "channels"),
    [
        ((4, 84, 84), None, 4),
        ((1, 8, 8), None, 1),
        ((3, 210, 160), None, 3),
        ((84, 84, 4), None, 4),
        ((7, 7, 20), None, 20),
        ((5, 7, 20), None, 20),
        ((10, 10, 10), None, 10),
        ((6, 5, 4), True, 6),
        ((3, 8, 8), False, 8),
    ],
)
def test_the_convolution_finds_the_axis_of_channels(shape, told, channels):
    network = QNetwork(2, hidden=(), channels=(2,), channels_first=told)
    params = jax.eval_shape(network.init, KEY, jnp.zeros((1, *shape)))
    assert params["params"]["conv_0"]["kernel"].shape == (9 * channels, 2)


def test_a_frame_has_the_same_values_whichever_way_its_axes_lie():
    frames = np.random.default_rng(0).normal(size=(2, 6, 6, 4))
    network = QNetwork(2, hidden=(), channels=(2,))
    params = jax.jit(network.init)(KEY, frames)
    first, last = (
        jax.jit(network.apply)(params, x) for x in (frames.transpose(0, 3, 1, 2), frames)
    )
    np.testing.assert_allclose(first, last, atol=1e-6)
    with pytest.raises(ValueError, match=r"shape \(6, 6\), but convolutions need three axes"):
        network.apply(params, frames[..., 0])
