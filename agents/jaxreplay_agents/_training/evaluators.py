"""Where the command line evaluates a policy: in a compiled environment, or in Gymnasium's own."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.pytrees import compiled
from jaxreplay_agents._envs.catalog import make_env, suggest
from jaxreplay_agents._envs.episodes import evaluate
from jaxreplay_agents._envs.interface import Environment, actions_of, example_step
from jaxreplay_agents._learners.agent import Agent

EPISODES = 20
_SIDE_BY_SIDE = 20
_LONGEST_EPISODE = 10_000  # Where Gymnasium sets no limit, a good policy might never stop.
# No run trains with these seeds. They differ, so that the episodes which choose the parameters
# to keep are not the ones that report on them.
_CURVE_SEED, _FINAL_SEED = 2**31 - 2, 2**31 - 1


class Evaluator(NamedTuple):
    """An environment, as far as it serves to evaluate a policy."""

    name: str
    obs_shape: tuple[int, ...]
    actions: Actions
    play: Callable[[Agent, Any, int, bool], Any]  # (agent, params, episodes, final) to returns

    def mean_returns(self, agent: Agent, params: Any, episodes: int, *, final: bool) -> np.ndarray:
        """Each seed's mean return, over one fixed set of episodes if `final`, and else another."""
        # Seed by seed, so that a seed's result does not depend on how many others there are.
        seeds = range(len(jax.tree.leaves(params)[0]))
        returns = [self.play(agent, of_seed(params, seed), episodes, final) for seed in seeds]
        return np.array(returns, np.float64).mean(axis=1)


def of_seed(params: Any, seed: int) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[seed], params)


def in_jax(name: str) -> Evaluator:
    """The environment that `train` learns in."""
    env = make_env(name)
    play = functools.partial(_play_compiled, env)
    return Evaluator(name, example_step(env).obs.shape, actions_of(env), play)


@compiled("env", "episodes")
def _play_compiled(env: Environment, agent: Agent, params: Any, episodes: int, final: bool) -> Any:
    key = jax.random.key(jnp.where(final, _FINAL_SEED, _CURVE_SEED))
    return evaluate(env, functools.partial(agent.act, params), key, episodes=episodes)


def in_gymnasium(name: str) -> Evaluator:
    """Gymnasium's environment. A name that it lacks may still be a compiled one's."""
    import gymnasium
    from gymnasium.spaces import Box, Discrete

    if name not in gymnasium.registry and ":" not in name:
        with contextlib.suppress(InputError):
            return in_jax(name)
        hint = suggest(name, gymnasium.registry) or "For your own, pass MODULE:NAME."
        raise InputError(f"Gymnasium has no environment {name!r}. {hint}")
    with _opened(name, 1) as envs:
        obs, action = envs.single_observation_space, envs.single_action_space
    if not isinstance(obs, Box):
        raise InputError(f"{name} observes a {type(obs).__name__}, but the agents need a Box.")
    actions: Actions
    if isinstance(action, Discrete) and action.start == 0:
        actions = Choices(int(action.n))
    elif isinstance(action, Box) and len(action.shape) == 1 and action.is_bounded():
        actions = Bounds.of(action.low, action.high)
    else:
        raise InputError(
            f"{name} acts in a {type(action).__name__}, but the agents need a Discrete from 0, "
            f"or a bounded Box with one axis."
        )
    return Evaluator(name, obs.shape, actions, functools.partial(_play_gymnasium, name))


def _play_gymnasium(name: str, agent: Agent, params: Any, episodes: int, final: bool) -> np.ndarray:
    """Final episode `i` starts from `reset(seed=i)`, so that anyone can play it again."""
    first_seed, params = 0 if final else 2**31, jax.device_put(params)
    act, groups = jax.jit(type(agent).act), []
    with _opened(name, min(episodes, _SIDE_BY_SIDE)) as envs:
        for seed in range(first_seed, first_seed + episodes, envs.num_envs):
            obs, _ = envs.reset(seed=seed)
            returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
            while playing.any():
                actions = np.asarray(act(agent, params, obs))
                obs, rewards, terminated, truncated, _ = envs.step(actions)
                returns += np.where(playing, rewards, 0)
                playing &= ~(terminated | truncated)
            groups.append(returns)
    return np.concatenate(groups)[:episodes]


@contextlib.contextmanager
def _opened(name: str, count: int) -> Iterator[Any]:
    import gymnasium

    def make() -> Any:
        env = gymnasium.make(name, disable_env_checker=True)
        limited = env.spec is not None and env.spec.max_episode_steps is not None
        return env if limited else gymnasium.wrappers.TimeLimit(env, _LONGEST_EPISODE)

    try:
        with warnings.catch_warnings():
            # An old version is the right one for a log that was recorded in it.
            warnings.filterwarnings("ignore", ".*is out of date")
            envs = gymnasium.vector.SyncVectorEnv([make] * count)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise InputError(f"Gymnasium cannot make {name}: {' '.join(str(error).split())}") from error
    with contextlib.closing(envs):
        yield envs
