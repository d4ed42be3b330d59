"""Where the command line evaluates a policy: in a compiled environment, or in Gymnasium's own."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.observations import Shape, shape_of
from jaxreplay_agents._envs import gym, spaces
from jaxreplay_agents._envs.catalog import is_in_jax, make_env
from jaxreplay_agents._envs.episodes import evaluate
from jaxreplay_agents._envs.interface import Environment, actions_of, example_step
from jaxreplay_agents._learners.agent import Agent, choose, initial_memory

EPISODES = 20
_SIDE_BY_SIDE = 20
# No run trains with these seeds. They differ, so that the episodes which choose the parameters
# to keep are not the ones that report on them.
_CURVE_SEED, _FINAL_SEED = 2**31 - 2, 2**31 - 1


class Evaluator(NamedTuple):
    """An environment, as far as it serves to evaluate a policy."""

    name: str
    obs: Any  # The shapes and dtypes of one.
    obs_limits: list[float]  # The largest size of each of its fields, or infinity.
    actions: Actions
    play: Callable[[Agent, Any, int, bool], Any]  # (agent, params, episodes, final) to returns
    time_limit: int | None = None

    @property
    def obs_shape(self) -> Shape:
        return shape_of(self.obs)

    def mean_returns(self, agent: Agent, params: Any, episodes: int, *, final: bool) -> np.ndarray:
        """Each seed's mean return, over one fixed set of episodes if `final`, and else another."""
        # Seed by seed, so that a seed's result does not depend on how many others there are.
        seeds = range(len(jax.tree.leaves(params)[0]))
        returns = [self.play(agent, of_seed(params, seed), episodes, final) for seed in seeds]
        return np.array(returns, np.float64).mean(axis=1)


def of_seed(params: Any, seed: int) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[seed], params)


def in_jax(name: str) -> Evaluator:
    env = make_env(name)
    play = functools.partial(_play_compiled, env)
    obs = example_step(env).obs
    limits = [math.inf] * len(jax.tree.leaves(obs))
    return Evaluator(name, obs, limits, actions_of(env), play, time_limit=env.max_steps)


@typed_jit("env", "episodes")
def _play_compiled(env: Environment, agent: Agent, params: Any, episodes: int, final: bool) -> Any:
    key = jax.random.key(jnp.where(final, _FINAL_SEED, _CURVE_SEED))
    act, memory = functools.partial(agent.act, params), initial_memory(agent, episodes)
    return evaluate(env, act, key, episodes=episodes, memory=memory)


def for_training(name: str, hosted: bool, frames: int) -> Evaluator:
    return in_gymnasium(name, frames=frames) if hosted else in_jax(name)


def for_logs(name: str) -> Evaluator:
    """Gymnasium's environment as it is. A name that it lacks may still be a compiled one's."""
    if not gym.has_name(name) and is_in_jax(name):
        return in_jax(name)
    return in_gymnasium(name, frames=None)


def in_gymnasium(name: str, *, frames: int | None) -> Evaluator:
    open_env = functools.partial(gym.open_env, name, frames=frames, to_evaluate=True)
    gym.require_name(name)
    with contextlib.closing(open_env()) as env:
        obs = spaces.obs_example(env.observation_space, name)
        limits = spaces.obs_limits(env.observation_space)
        actions = spaces.actions_in(env.action_space, name)
    play = functools.partial(_play_gymnasium, open_env, obs)
    return Evaluator(name, obs, limits, actions, play, time_limit=gym.time_limit(name))


def _play_gymnasium(
    open_env: Callable[[], Any], example: Any, agent: Agent, params: Any, episodes: int, final: bool
) -> np.ndarray:
    """Final episode `i` starts from `reset(seed=i)`, so that anyone can play it again."""
    first_seed, returns = 0 if final else 2**31, np.zeros(episodes)
    agent, params = jax.device_put((agent, params))
    with contextlib.ExitStack() as stack:
        count = min(episodes, _SIDE_BY_SIDE)
        envs = [stack.enter_context(contextlib.closing(open_env())) for _ in range(count)]
        for first in range(0, episodes, count):
            starts = [env.reset(seed=first_seed + first + i)[0] for i, env in enumerate(envs)]
            latest = [spaces.to_agent(example, start) for start in starts]
            memory, playing = initial_memory(agent, count), list(range(count))[: episodes - first]
            while playing:
                obs = jax.tree.map(lambda *rows: np.stack(rows), *latest)
                actions, memory = _choose(agent, params, obs, memory)
                actions = spaces.to_env(envs[0].action_space, actions)
                for i in list(playing):
                    seen, reward, terminated, truncated, _ = envs[i].step(actions[i])
                    latest[i] = spaces.to_agent(example, seen)
                    returns[first + i] += reward
                    if terminated or truncated:
                        playing.remove(i)
    return returns


_choose = jax.jit(choose)
