"""Running episodes: time limits, resets, and the evaluation of a policy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay_agents._base.pytrees import require_at_least, select
from jaxreplay_agents._envs.interface import Environment


class Episode(NamedTuple):
    """An episode under way."""

    env_state: Any
    obs: Any
    length: jax.Array  # [] int32, steps so far
    total: jax.Array  # [] float32, reward so far
    memory: Any = None  # A recurrent agent's. The loop that acts sets it, after each step.


def start_episode(env: Environment, key: jax.Array) -> Episode:
    return Episode(*env.reset(key), length=jnp.int32(0), total=jnp.float32(0))


def take_step(
    env: Environment, episode: Episode, keys: jax.Array, action: jax.Array
) -> tuple[Episode, jxr.Step]:
    """The episode to go on with, which is a new one if this step ended it, and the step.

    It takes a pair of keys because every `split` in a loop adds much to its compile time on a CPU.
    """
    step_key, reset_key = keys
    env_state, obs, reward, terminated = env.step(episode.env_state, step_key, action)
    reward, terminated = jnp.asarray(reward, jnp.float32), jnp.asarray(terminated, bool)
    continued = Episode(env_state, obs, episode.length + 1, episode.total + reward)
    truncated = (continued.length >= env.max_steps) & ~terminated
    step = jxr.Step(episode.obs, action, reward, obs, terminated, truncated)
    return select(terminated | truncated, start_episode(env, reset_key), continued), step


def evaluate(
    env: Environment,
    act: Callable[..., Any],
    key: jax.Array,
    *,
    episodes: int = 20,
    memory: Any = None,
) -> jax.Array:
    """The return of each of `episodes` episodes, played side by side. Traceable.

    `act` maps a batch of observations to a batch of actions. Given the `memory` that the episodes
    start with, it maps `(obs, memory)` to `(actions, memory)`, as `R2D2.act` does.
    """
    require_at_least(1, episodes=episodes)
    Carry = tuple[Episode, jax.Array, jax.Array, jax.Array]

    def play(carry: Carry) -> Carry:
        current, key, playing, returns = carry
        key, step_key = jax.random.split(key)
        actions, recalled = (
            (act(current.obs), None) if memory is None else act(current.obs, current.memory)
        )
        current, step = jax.vmap(functools.partial(take_step, env))(
            current, jax.random.split(step_key, (episodes, 2)), actions
        )
        current = current._replace(memory=recalled)
        returns += jnp.where(playing, step.reward, 0)
        return current, key, playing & ~(step.terminated | step.truncated), returns

    key, reset_key = jax.random.split(key)
    first = jax.vmap(functools.partial(start_episode, env))(jax.random.split(reset_key, episodes))
    start = (
        first._replace(memory=memory),
        key,
        jnp.ones(episodes, bool),
        jnp.zeros(episodes, jnp.float32),
    )
    *_, playing, returns = jax.lax.while_loop(lambda carry: carry[2].any(), play, start)
    # Some releases of JAX skip this loop (see docs/versions.md), and that must not pass for 0.
    return jnp.where(playing, jnp.nan, returns)
