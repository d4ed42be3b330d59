"""The built-in environments and gymnax's take the same steps as their originals."""

import dataclasses
import functools
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay_agents import evaluate, make_env
from jaxreplay_agents._envs.episodes import start_episode, take_step
from jaxreplay_agents._envs.interface import example_step

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY)


def balance(obs):
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def run_off_the_track(obs):
    return int(obs @ [0, 0, 10, 2] > 0.5)


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
@pytest.mark.parametrize(
    ("name", "policy", "ending"),
    [
        ("CartPole-v1", balance, "time"),
        ("CartPole-v0", balance, "time"),
        ("CartPole-v1", run_off_the_track, "position"),
        ("CartPole-v1", lambda obs: 0, "angle"),
        ("CartPole-v1", lambda obs: 1, "angle"),
    ],
)
def test_cartpole_matches_gymnasium_step_for_step(name, policy, ending):
    env, reference = make_env(name), gymnasium.make(name)
    step_fn = jax.jit(take_step, static_argnums=0)
    obs, _ = reference.reset(seed=0)
    episode = start_episode(env, KEY)
    terminated = truncated = False
    while not (terminated or truncated):
        # The system is unstable, so float32 and float64 drift apart unless each step starts level.
        episode = episode._replace(env_state=obs, obs=obs)
        action = policy(obs)
        episode, step = step_fn(env, episode, KEYS, action)
        obs, reward, terminated, truncated, _ = reference.step(action)
        np.testing.assert_allclose(step.next_obs, obs, rtol=1e-5, atol=1e-6)
        assert (step.reward, step.terminated, step.truncated) == (reward, terminated, truncated)

    assert ending == ("time" if truncated else "position" if abs(obs[0]) > 2.4 else "angle")
    assert episode.length == 0
    assert np.abs(episode.obs).max() <= 0.05


def test_cartpole_starts_anywhere_in_gymnasiums_range():
    _, obs = jax.vmap(make_env("CartPole-v1").reset)(jax.random.split(KEY, 2000))
    np.testing.assert_allclose(obs.min(axis=0), -0.05, atol=1e-3)
    np.testing.assert_allclose(obs.max(axis=0), 0.05, atol=1e-3)


def test_pendulum_matches_gymnasium_step_for_step():
    env, reference = make_env("Pendulum-v1"), gymnasium.make("Pendulum-v1")
    step_fn = jax.jit(env.step)
    obs, _ = reference.reset(seed=0)
    speeds = []
    for time, noise in enumerate(np.random.default_rng(0).normal(size=env.max_steps), 1):
        action = np.float32([2 * np.sign(obs[2]) + noise])  # It winds up, often past the bounds.
        _, ours, cost, ended = step_fn(np.float32(reference.unwrapped.state), KEY, action)
        obs, reward, terminated, truncated, _ = reference.step(action)
        np.testing.assert_allclose([*ours, cost], [*obs, reward], atol=2e-4)
        assert (ended, time == env.max_steps) == (terminated, truncated)
        speeds.append(abs(obs[2]))
    assert max(speeds) == 8
    assert env.action_bounds == (reference.action_space.low, reference.action_space.high)


def test_pendulum_starts_anywhere_in_gymnasiums_range():
    reset = jax.jit(jax.vmap(make_env("Pendulum-v1").reset))
    cos, sin, spin = np.transpose(reset(jax.random.split(KEY, 2000))[1])
    starts = np.stack([np.arctan2(sin, cos) / np.pi, spin])
    quartiles = np.quantile(starts, [0, 0.25, 0.5, 0.75, 1], axis=1).T
    np.testing.assert_allclose(quartiles, [[-1, -0.5, 0, 0.5, 1]] * 2, atol=0.1)


@dataclasses.dataclass(frozen=True)
class Counter:
    """Pays 1 a step, until action 1 ends it."""

    num_actions = 2
    max_steps = 5

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, state, key, action):
        return state + 1, state + 1, 1.0, action == 1


def test_evaluation_counts_each_episode_once_and_stops_at_the_time_limit():
    stop_at = jnp.array([0, 2, 99])
    returns = evaluate(Counter(), lambda obs: (obs == stop_at).astype(int), KEY, episodes=3)
    assert returns.tolist() == [1, 3, 5]


def test_missing_gymnax_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ValueError, match=r"pip install 'gymnax>=1\.1'"):
        make_env("Breakout-MinAtar")


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


def test_minatar_steps_are_gymnaxs_own(gymnax):
    env = make_env("Breakout-MinAtar")
    reference, params = gymnax.make("Breakout-MinAtar")
    step_fn = jax.jit(functools.partial(take_step, env))
    episode, endings = start_episode(env, KEY), 0
    for action in np.random.default_rng(0).integers(3, size=100):
        _, _, reward, terminated, truncated, info = reference.step(
            KEY, episode.env_state, action, params
        )
        episode, step = step_fn(episode, KEYS, action)
        np.testing.assert_array_equal(step.next_obs, info["final_observation"])
        assert (step.reward, step.terminated, step.truncated) == (reward, terminated, truncated)
        endings += bool(terminated)
    assert endings > 1


def test_numbered_states_are_observed_one_hot(gymnax):
    assert example_step(make_env("FrozenLake-misc")).obs.shape == (16,)


def test_continuous_gymnax_actions_bring_their_bounds(gymnax):
    assert make_env("MountainCarContinuous-v0").action_bounds == ((-1,), (1,))


def test_a_misspelled_gymnax_name_gets_a_suggestion(gymnax):
    with pytest.raises(ValueError, match="Did you mean Breakout-MinAtar"):
        make_env("breakout-minatar")
