"""Running episodes: time limits, resets, and the evaluation of a policy."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import EnvState, Observation
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._base.trees import tree_where
from jaxreplay_agents._envs.interface import Environment


class Episode(NamedTuple):
    """An episode under way. The field names are keys in a run's checkpoint."""

    env_state: EnvState
    obs: Observation
    length: jax.Array  # int32[], the steps so far
    total: jax.Array  # float32[], the reward so far
    memory: jax.Array | None = None  # The loop sets a recurrent agent's after each step.


class _Evaluation(NamedTuple):
    """The state of `evaluate`'s loop."""

    episodes: Episode
    key: jax.Array
    is_playing: jax.Array  # bool[episodes]
    returns: jax.Array  # float32[episodes]


def start_episode(env: Environment, key: jax.Array) -> Episode:
    """Returns an episode that has just been reset."""
    env_state, obs = env.reset(key)
    return Episode(env_state, obs, length=jnp.int32(0), total=jnp.float32(0))


def take_step(
    env: Environment, episode: Episode, keys: jax.Array, action: jax.Array
) -> tuple[Episode, jxr.Step]:
    """Returns the episode to go on with, which is a new one if this step ended it, and the step.

    It takes a pair of keys because every `split` in a loop adds much to its compile time on a CPU.
    """
    step_key, reset_key = keys
    env_state, obs, reward, terminated = env.step(episode.env_state, step_key, action)
    reward = jnp.asarray(reward, jnp.float32)
    terminated = jnp.asarray(terminated, bool)
    continued = Episode(env_state, obs, episode.length + 1, episode.total + reward)
    truncated = (continued.length >= env.max_steps) & ~terminated
    step = jxr.Step(episode.obs, action, reward, obs, terminated, truncated)
    ended = terminated | truncated
    return tree_where(ended, start_episode(env, reset_key), continued), step


def evaluate(
    env: Environment,
    act: Callable[..., PyTree],
    key: jax.Array,
    *,
    episodes: int = 20,
    memory: PyTree = None,
) -> jax.Array:
    """Returns the return of each of `episodes` episodes, played side by side. It can be traced.

    `act` maps a batch of observations to a batch of actions. Given the `memory` that the episodes
    start with, it maps `(obs, memory)` to `(actions, memory)`, as `R2D2.act` does.
    """
    require_at_least(1, episodes=episodes)

    def play_step(loop: _Evaluation) -> _Evaluation:
        key, step_key = jax.random.split(loop.key)
        if memory is None:
            actions, next_memory = act(loop.episodes.obs), None
        else:
            actions, next_memory = act(loop.episodes.obs, loop.episodes.memory)
        step_keys = jax.random.split(step_key, (episodes, 2))
        after, step = jax.vmap(functools.partial(take_step, env))(loop.episodes, step_keys, actions)
        returns = loop.returns + jnp.where(loop.is_playing, step.reward, 0)
        is_playing = loop.is_playing & ~(step.terminated | step.truncated)
        return _Evaluation(after._replace(memory=next_memory), key, is_playing, returns)

    key, reset_key = jax.random.split(key)
    first = jax.vmap(functools.partial(start_episode, env))(jax.random.split(reset_key, episodes))
    start = _Evaluation(
        episodes=first._replace(memory=memory),
        key=key,
        is_playing=jnp.ones(episodes, bool),
        returns=jnp.zeros(episodes, jnp.float32),
    )
    end = jax.lax.while_loop(lambda loop: loop.is_playing.any(), play_step, start)
    # Some releases of JAX skip this loop (see docs/versions.md), and that must not pass for 0.
    return jnp.where(end.is_playing, jnp.nan, end.returns)
