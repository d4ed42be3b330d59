"""TD3+BC and IQL worked by hand, on linear networks of one feature and one action."""

import math

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay_agents import IQL, TD3BC, Actor
from jaxreplay_agents._learners.actor_critic import ActorCriticState
from jaxreplay_agents._learners.iql import advantage_weight, expectile_loss
from jaxreplay_agents._learners.td3bc import actor_losses, smoothed
from jaxreplay_agents._learners.train_state import TrainState

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
ACTOR = Actor([0], [4], hidden=())  # The action 3 is 0.5 in unit form.
SETTINGS = {"learning_rate": 0.01, "gamma": 0.5}
f32 = np.float32


def linear(name, kernel, bias):
    layer = {"kernel": f32(kernel)[:, None], "bias": f32([bias])}
    return {"params": {"obs": {"mean": f32([0]), "scale": f32([1])}, name: layer}}


def actor(unit_action):
    return linear("actions", [0], math.atanh(unit_action))


def critic(*slopes, bias=0):
    return linear("value", f32(slopes) / 10, bias / 10)  # A critic multiplies its output by 10.


def twins(first, second):
    return jax.tree.map(lambda *pair: np.stack(pair), first, second)


def weights(params, target_params=None):
    return TrainState.create(params)._replace(target_params=target_params or params)


def slope(network, layer):
    """The gradient of a layer's bias in a network's first update. Adam keeps a tenth of it."""
    return 10 * network.optimizer.mu["params"][layer]["bias"].squeeze()


# Online, Q = obs + 2 * action or 3 * obs. The targets are 4 * obs + 2 * action or 5 * obs - 1.
CRITICS = twins(critic(1, 2), critic(3, 0)), twins(critic(4, 2), critic(5, 0, bias=-1))
# From 1 to 2 by the action 3, for a reward of 1: going on, terminated, and truncated.
STEPS = jxr.Step(
    obs=np.ones((3, 1), f32),
    action=np.full((3, 1), 3, f32),
    reward=np.ones(3, f32),
    next_obs=np.full((3, 1), 2, f32),
    terminated=np.array([False, True, False]),
    truncated=np.array([False, False, True]),
)
learn = jax.jit(lambda agent, state, rows: agent.learn(state, KEY, STEPS, rows, 0.0))


def td3bc(rows=(1, 1, 1), state=None, **settings):
    state = state or ActorCriticState(weights(actor(0), actor(-0.5)), weights(*CRITICS))
    agent = TD3BC(ACTOR, **SETTINGS | {"target_noise": 0.0} | settings)
    return learn(agent, state, f32(rows))


def iql(rows=(1, 0, 0), value=3.0, **settings):
    state = ActorCriticState(weights(actor(0)), weights(*CRITICS), weights(critic(value)))
    return learn(IQL(ACTOR, **SETTINGS | settings), state, f32(rows))


def test_td3_targets_take_the_target_actor_and_the_lower_target_critic():
    # The next values are 8 - 1 and 10 - 1, so the target is 1 + 7 / 2. The critics say 2 and 3.
    _, loss, priorities = td3bc(rows=(1, 0.5, 0))
    np.testing.assert_allclose(priorities, [2, 1.5, 2], rtol=1e-5)
    assert loss == pytest.approx(((2.5**2 + 1.5**2) / 2 + 0.5 * (1**2 + 2**2) / 2) / 3)


def test_td3_noise_moves_a_target_by_no_more_than_its_clip():
    # The next action becomes -1 or 0, so the lower value 6 or 8.
    priorities = td3bc(target_noise=1e6)[2]
    assert {round(float(priorities[row]), 3) for row in (0, 2)} <= {1.5, 2.5}
    assert smoothed(f32([0.75, -0.75]), f32([0.5, -0.5])).tolist() == [1, -1]


def test_td3_actor_learns_at_every_second_update_from_the_first_critic_and_the_log():
    state, _, _ = td3bc(learning_rate=0.0)
    assert state.actor.optimizer.count == 0
    state, _, _ = td3bc(state=state, learning_rate=0.0, bc_weight=3.0)
    assert state.actor.optimizer.count == 1
    # At the action 0, Q is 1 and has the slope 2, and the logged action is 0.5 away.
    assert slope(state.actor, "actions") == pytest.approx(3 * 2 * -0.5 - 2 / 1, rel=1e-4)


def test_td3_actor_loss_is_the_same_for_any_scale_of_reward():
    action, logged = f32([[0, 1], [0, 0]]), f32([[1, 1], [0, 0]])
    for scale in (1, 1000):
        losses = actor_losses(scale * f32([1, -3]), action, logged, 4.0)
        np.testing.assert_allclose(losses, [4 * 0.5 - 0.5, 1.5], rtol=1e-5)


def test_iql_critics_learn_from_the_value_of_the_next_state():
    # V(2) is 6, so the target is 1 + 6 / 2 unless the step terminated. The critics say 2 and 3.
    _, loss, priorities = iql()
    np.testing.assert_allclose(priorities, [1.5, 1.5, 1.5], rtol=1e-5)
    assert loss == pytest.approx((2**2 + 1**2) / 2 / 3)
    np.testing.assert_allclose(iql(value=5.0)[2], [3.5, 1.5, 3.5], rtol=1e-5)


@pytest.mark.parametrize(("value", "share"), [(3.0, 0.9), (6.0, 0.1)])
def test_iql_value_and_actor_follow_the_advantage_under_the_lower_target_critic(value, share):
    advantage = min(4 + 1, 5 - 1) - value
    state, _, _ = iql(value=value, expectile=0.9, temperature=2.0)
    assert slope(state.value, "value") == pytest.approx(-share * 2 * advantage * 10 / 3, rel=1e-4)
    pull = math.exp(advantage / 2) * 2 * -0.5 / 3
    assert slope(state.actor, "actions") == pytest.approx(pull, rel=1e-4)


def test_iql_caps_its_advantage_weights_and_weighs_errors_by_the_expectile():
    np.testing.assert_allclose(advantage_weight(f32([0, 1e30]), 0.5), [1, 100], rtol=1e-5)
    assert expectile_loss(f32([2, -2]), 0.75).tolist() == [3, 1]


def test_an_actor_standardizes_by_its_first_batch_and_only_shifts_a_constant():
    obs = f32([[1, 7], [5, 7]])
    params = jax.jit(ACTOR.init)(KEY, obs)
    params["params"]["actions"]["kernel"] = f32([[1], [0.5]])
    actions = jax.jit(ACTOR.apply)(params, f32([[5, 7], [3, 8], [-1e9, 7]]))
    np.testing.assert_allclose(actions[:, 0], 2 + 2 * np.tanh([1, 0.5, -np.inf]), rtol=1e-5)


NOISE = np.resize([-1, 1], 1000)


@pytest.mark.parametrize(
    ("feature", "scale"),
    [
        pytest.param(7 + 1e-6 * NOISE, 1, id="rounding noise is a constant"),
        pytest.param(1e-7 * NOISE, 1, id="so it is around zero"),
        pytest.param(np.full(1000, 1234.567), 1, id="a constant whose sum is rounded"),
        pytest.param(1e-3 * NOISE, 0.01, id="the floor"),
        pytest.param(1e4 + 0.125 * NOISE, 1, id="the floor of a large feature"),
        pytest.param(np.arange(1000) == 5, 0.0999, id="a rare flag"),
        pytest.param(1000 + 2 * NOISE, 2, id="a feature that varies"),
    ],
)
def test_a_feature_that_hardly_varied_is_not_magnified(feature, scale):
    params = jax.jit(ACTOR.init)(KEY, f32(np.column_stack([feature, 3 * NOISE])))
    np.testing.assert_allclose(params["params"]["obs"]["scale"], [scale, 3], rtol=1e-4)


def test_observations_in_small_units_are_still_standardized():
    params = jax.jit(ACTOR.init)(KEY, f32(np.column_stack([1e-5 * NOISE, 3e-5 * NOISE])))
    np.testing.assert_allclose(params["params"]["obs"]["scale"], [1e-5, 3e-5], rtol=1e-4)


def test_training_leaves_the_standardization_alone():
    state, _, _ = iql()
    for network in (state.actor, state.critics, state.value):
        assert not network.params["params"]["obs"]["mean"].any()
        assert (network.params["params"]["obs"]["scale"] == 1).all()


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [([0, 0], [1], r"low has shape \(2,\)"), ([1], [0], "low <= high"), ([0], [np.inf], "finite")],
)
def test_an_actor_refuses_bad_bounds(low, high, message):
    with pytest.raises(ValueError, match=message):
        Actor(low, high)


def test_actions_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"shape \(1,\), but the bounds are for \(2,\)"):
        TD3BC(Actor([0, 0], [1, 1])).learn(None, KEY, STEPS, f32([1, 1, 1]), 0.0)
