"""R2D2 worked by hand, with a memory that is the sum of the observations so far."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay_agents import R2D2, OfflineTrainer, RecurrentQNetwork
from jaxreplay_agents._learners.r2d2 import squash, unsquash

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
f32 = np.float32


def h(value):
    return math.copysign(math.sqrt(abs(value) + 1) - 1, value) + value / 1000


def test_the_value_rescaling_is_the_papers_and_its_inverse_is_precise():
    values = f32([-1e4, -3, 0, 0.01, 8, 1e5])
    np.testing.assert_allclose(jax.jit(squash)(values), list(map(h, values.tolist())), rtol=1e-4)
    np.testing.assert_allclose(jax.jit(unsquash)(f32(list(map(h, values)))), values, 1e-4, 1e-6)


class Sum(nn.Module):
    """An action's value is its slope times the memory."""

    memory_size = 1

    @nn.compact
    def __call__(self, obs, memory, mask, burn_in):
        memories = memory[:, None] + jnp.cumsum(obs * mask[..., None], axis=1)
        slopes = self.param("slopes", lambda _: jnp.float32([1, 2]))
        return squash(memories * slopes[None, None]), memories


@pytest.mark.parametrize("terminated", [False, True])
def test_a_window_is_unrolled_from_its_stored_memory_to_n_step_targets(terminated):
    # One step of padding, one of burn-in, three to learn from, and padding after the episode's end.
    mask = np.bool_([0, 1, 1, 1, 1, 0])
    window = jxr.Window(
        obs=f32([0, 1, 2, 3, 4, 0])[:, None],
        action=np.int32([0, 1, 0, 1, 0, 0]),
        reward=f32([0, 100, 1, 2, 4, 0]),
        next_obs=f32([0, 2, 3, 4, 5, 0])[:, None],
        terminated=(np.arange(6) == 4) & terminated,
        truncated=(np.arange(6) == 4) & (not terminated),
        extras=f32([0, 10, -1, -1, -1, 0])[:, None],
        mask=mask,
        burn_in=np.arange(6) < 2,
        first=np.arange(6) == 1,
    )
    agent = R2D2(Sum(), gamma=0.5, n_step=2)
    state = jax.jit(R2D2.init)(agent, KEY, f32([[0]]))
    state = state._replace(target_params={"params": {"slopes": f32([9, 3])}})
    data = jax.tree.map(lambda field: field[None], window)
    _, loss, priorities, extras = jax.jit(R2D2.learn)(agent, state, KEY, data, f32([0.5]), 0.0)

    # The memories are 11, 13, 16, 20 and at last 25. The online network picks action 1.
    last = 4 + (0 if terminated else 0.5 * 3 * 25)
    returns, values = [1 + 0.5 * (2 + 0.5 * 3 * 20), 2 + 0.5 * last, last], [13, 2 * 16, 20]
    errors = np.abs([h(each) - h(value) for each, value in zip(returns, values, strict=True)])
    assert loss == pytest.approx(0.5 * np.mean(errors**2) / 2, rel=1e-4)
    assert priorities[0] == pytest.approx(0.9 * errors.max() + 0.1 * errors.mean(), rel=1e-4)
    assert extras[0, mask, 0].tolist() == [10, 11, 13, 16]


def test_an_update_refreshes_the_stored_memories_after_the_burn_in():
    buffer = jxr.TrajectoryBuffer(8, view=jxr.Sequences(2, period=2, burn_in=1))
    obs, ends = f32([1, 2, 3, 4, 5]).reshape(5, 1, 1), np.arange(4)[:, None] == 3
    stale = f32([0, -1, -1, -1]).reshape(4, 1, 1)
    steps = jxr.Step(obs[:-1], ends * 0, f32(ends), obs[1:], ends, ends, stale)
    state = buffer.add(buffer.init(jax.tree.map(lambda field: field[0, 0], steps)), steps)
    trainer = OfflineTrainer(R2D2(Sum()), buffer, steps=2, batch_size=32)
    run, _ = trainer.advance(trainer.init(KEY, state), 2)
    # The first update mends the memory that the second window starts from, and the next the rest.
    windows = buffer.contents(run.buffer_state).trim().data
    assert windows.extras[:, 1:, 0].tolist() == [[0, 1], [3, 6]]


def test_the_gru_holds_still_on_padding_and_gives_the_burn_in_no_gradient():
    network = RecurrentQNetwork(2, hidden=(), memory_size=3)
    obs, memory = np.ones((1, 4, 1), f32), f32([[0.1, 0.2, 0.3]])
    flags = np.bool_([[0, 1, 1, 1]]), np.bool_([[1, 1, 0, 0]])
    params = jax.jit(network.init)(KEY, obs, memory, *flags)

    def last_value(obs):
        q, memories = network.apply(params, obs, memory, *flags)
        return q[0, -1, 0], memories

    slopes, memories = jax.jit(jax.grad(last_value, has_aux=True))(obs)
    assert (np.ravel(slopes) != 0).tolist() == [False, False, True, True]
    assert (np.asarray(memories[0]) == memory).all(axis=1).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    "buffer", [jxr.uniform(8), jxr.TrajectoryBuffer(8, view=jxr.Sequences(2, across_episodes=True))]
)
def test_a_buffer_without_windows_within_episodes_is_refused(buffer):
    with pytest.raises(ValueError, match="R2D2 learns from windows within an episode"):
        OfflineTrainer(R2D2(Sum()), buffer, steps=1)
