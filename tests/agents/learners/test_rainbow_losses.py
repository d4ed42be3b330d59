"""DQN's options worked by hand: categorical values, noisy layers, scaling and optimizers."""

import math

import jax
import numpy as np
import optax
import pytest

import jaxreplay as jxr
from jaxreplay_agents import DQN, QNetwork
from jaxreplay_agents._learners.dqn import categorical_target
from jaxreplay_agents._learners.layers import NoisyDense

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
f32 = np.float32
init, learn = jax.jit(DQN.init), jax.jit(DQN.learn)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        pytest.param(0, 1, [0.5, 0.25, 0.25], id="atoms that land on atoms stay whole"),
        pytest.param(0.5, 0.5, [0.125, 0.375 + 0.25, 0.25], id="at -0.5, 0.5 and 1.5"),
        pytest.param(-1.5, 0, [0.75, 0.25, 0], id="termination"),
        pytest.param(3, 1, [0, 0.25, 0.75], id="beyond the support"),
    ],
)
def test_a_categorical_target_splits_each_atom_between_its_neighbours(reward, discount, expected):
    logits = np.log(f32([[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]]))
    arguments = f32(reward), f32(discount), f32([0, 1]), logits, f32([-2, 0, 2])
    np.testing.assert_allclose(jax.jit(categorical_target)(*arguments), expected, atol=1e-6)


def distributions(*states):
    """A table of each state's and each action's probabilities of the returns 0, 1 and 2."""
    kernel = np.log(f32(states)).reshape(2, 6)
    return {"params": {"actions": {"kernel": kernel, "bias": np.zeros(6, f32)}}}


def test_the_categorical_loss_is_the_divergence_from_the_target_of_the_online_choice():
    agent = DQN(QNetwork(2, hidden=(), atoms=3, min_value=0, max_value=2))
    even, first, second = [1 / 3] * 3, *np.eye(2, dtype=f32)[:, None]
    # Next, action 1 has the higher mean online, though action 0 has the highest logit.
    online = distributions([[0.5, 0.25, 0.25], even], [[0.6, 0.05, 0.35], [0.1, 0.45, 0.45]])
    target = distributions([even, even], [[0.1, 0.1, 0.8], [0.4, 0.4, 0.2]])
    state = init(agent, KEY, first)._replace(params=online, target_params=target)
    data = jxr.Transition(first, np.int32([0]), f32([1]), f32([0.5]), second)
    _, loss, priorities = learn(agent, state, KEY, data, f32([0.5]), 0.0)
    # The returns 1, 1.5 and 2 give the target [0, 0.6, 0.4].
    divergence = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.25)
    np.testing.assert_allclose([loss, *priorities], [divergence / 2, divergence], rtol=1e-5)
    assert jax.jit(DQN.act)(agent, online, second).tolist() == [1]


@pytest.mark.parametrize(("widen", "support"), [(True, [-3, 8]), (False, [0, 2])])
def test_the_support_widens_to_the_mean_targets_of_the_rows_that_count(widen, support):
    agent = DQN(QNetwork(2, hidden=(), atoms=3, min_value=0, max_value=2), widen_support=widen)
    obs = np.eye(2, dtype=f32)[[0, 0, 0]]
    params = distributions(*[[[0.25, 0.25, 0.5]] * 2] * 2)  # Every mean is 1.25.
    state = init(agent, KEY, obs)._replace(params=params, target_params=params)
    data = jxr.Transition(obs, np.int32([0, 1, 0]), f32([7, -3, 99]), f32([0.8, 0, 0]), obs)
    state, *_ = learn(agent, state, KEY, data, f32([1, 1, 0]), 0.0)
    figures = agent.measure(state._replace(params=params), KEY, data, f32([1, 1, 0]))
    lowest, highest = support
    assert figures["q_value"] == pytest.approx(lowest + 0.625 * (highest - lowest))


def test_a_noisy_layer_adds_the_outer_product_of_the_draws_signed_roots():
    arrays = {"kernel": [[1], [2]], "bias": [3], "kernel_noise": [[0.5], [0.25]], "bias_noise": [2]}
    params = {"params": {name: f32(array) for name, array in arrays.items()}}
    apply, x = jax.jit(NoisyDense(1, 0.5).apply), f32([[1, 10]])
    assert apply(params, x, None).tolist() == [[24]]
    noisy = (1 + 0.5 * 2 * 3) + 10 * (2 + 0.25 * -1 * 3) + (3 + 2 * 3)
    assert apply(params, x, f32([4, -1, 9])).tolist() == [[noisy]]


def test_a_noisy_network_explores_apart_in_each_environment_and_acts_without_noise():
    agent, obs = DQN(QNetwork(2, hidden=(), noise=0.5)), np.ones((2000, 1), f32)
    params = init(agent, KEY, obs).params
    params["params"]["actions"]["kernel"] = f32([[0, 1e-3]])
    assert jax.jit(DQN.act)(agent, params, obs).all()
    explored = jax.jit(DQN.sample_actions)(agent, params, KEY, obs)
    assert np.mean(explored) == pytest.approx(0.5, abs=0.05)


def ending(obs):
    zeros = np.zeros(len(obs), f32)
    return jxr.Transition(f32(obs), zeros.astype(np.int32), zeros + 1, zeros, f32(obs))


def test_standardizing_averages_its_batches_whatever_the_optimizer_decays():
    optimizer = optax.adamw(0.1, weight_decay=1.0)
    agent = DQN(QNetwork(1, hidden=(), standardize=True), optimizer=optimizer)
    state = init(agent, KEY, f32([[50]]))
    for batch in ([[1], [3]], [[1], [7]]):
        state, _, _ = learn(agent, state, KEY, ending(batch), f32([1, 1]), 0.0)
    assert state.params["params"]["obs"] == {"mean": (2 + 4) / 2, "scale": (1 + 3) / 2}


def test_an_optax_transformation_takes_the_place_of_adam_and_its_learning_rate():
    agent = DQN(QNetwork(1, hidden=()), optimizer=optax.sgd(0.25), learning_rate=9.0)
    state = jax.tree.map(np.zeros_like, init(agent, KEY, f32([[2]])))
    state, _, _ = learn(agent, state, KEY, ending([[2]]), f32([1]), 0.0)
    assert state.params["params"]["actions"] == {"kernel": 0.25 * 2, "bias": 0.25}
    with pytest.raises(ValueError, match="must be an optax transformation"):
        init(DQN(agent.network, optimizer=optax.sgd), KEY, f32([[2]]))


def test_a_strided_convolution_scales_its_pixels_and_each_field_of_a_dict_is_seen():
    network = QNetwork(3, hidden=(), channels=(1,), kernels=(2,), strides=(2,), pixel_scale=0.5)
    params = {
        "conv_0": {"kernel": f32([[1], [0], [0], [10]]), "bias": f32([0])},
        "actions": {"kernel": np.eye(3), "bias": np.zeros(3)},
    }
    obs = {"speed": f32([[7]]), "image": np.arange(8, dtype=np.uint8).reshape(1, 2, 4, 1)}
    values = jax.jit(network.apply)({"params": params}, obs)
    assert values.tolist() == [[(0 + 50) / 2, (2 + 70) / 2, 7]]
