"""Where the command line evaluates a policy: in a compiled environment, or in Gymnasium's own."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.aliases import ObservationSpec, Params
from jaxreplay_agents._base.observations import Shape, shape_of
from jaxreplay_agents._base.trees import count_rows, tree_index
from jaxreplay_agents._envs import gym, spaces
from jaxreplay_agents._envs.catalog import is_in_jax, make_env
from jaxreplay_agents._envs.episodes import evaluate
from jaxreplay_agents._envs.interface import Environment, actions_of, example_step
from jaxreplay_agents._learners.agent import Agent, Player, choose_actions, initial_memory
from jaxreplay_agents._learners.chunk_player import player_of

if TYPE_CHECKING:
    from gymnasium import Env

EPISODES = 20  # A run's final return is the mean of so many.
_SIDE_BY_SIDE = 20  # At most so many of Gymnasium's environments are open at once.
# No run trains with these seeds. They differ, so that the episodes which choose the parameters
# to keep are not the ones that report on them.
_CURVE_SEED = 2**31 - 2
_FINAL_SEED = 2**31 - 1
# Gymnasium's episodes count up from these. Anyone can play final episode i by `reset(seed=i)`.
_FIRST_GYMNASIUM_CURVE_SEED = 2**31
_FIRST_GYMNASIUM_FINAL_SEED = 0


class Evaluator(NamedTuple):
    """An environment, as far as it serves to evaluate a policy.

    Attributes:
        name: The environment's name.
        obs: The shapes and dtypes of one observation.
        obs_limits: The largest size of each of its fields, or infinity.
        actions: The action space.
        play: Returns each episode's return, from `(player, params, episodes, final)`.
        time_limit: The most steps of an episode, if that is known.
    """

    name: str
    obs: ObservationSpec
    obs_limits: list[float]
    actions: Actions
    play: Callable[[Player, Params, int, bool], ArrayLike]
    time_limit: int | None = None

    @property
    def obs_shape(self) -> Shape:
        return shape_of(self.obs)

    def mean_returns(
        self, agent: Agent, params: Params, episodes: int, *, final: bool
    ) -> np.ndarray:
        """Returns each seed's mean return. The `final` episodes differ from those of a curve."""
        params = jax.tree.map(np.asarray, params)
        player = player_of(agent)
        # Each seed plays alone, so that its result does not depend on how many others there are.
        seeds = range(count_rows(params))
        returns = [self.play(player, tree_index(params, seed), episodes, final) for seed in seeds]
        return np.array(returns, np.float64).mean(axis=1)


def for_training(name: str, in_gymnasium: bool, frames: int) -> Evaluator:
    """Returns the evaluator for a policy that trained online, in the environment as it saw it."""
    return _in_gymnasium(name, frames=frames) if in_gymnasium else _in_jax(name)


def for_logs(name: str) -> Evaluator:
    """Returns the evaluator for a policy that learned from a log.

    That is Gymnasium's environment as it is. A name that Gymnasium lacks may still be one in JAX.
    """
    if not gym.has_name(name) and is_in_jax(name):
        return _in_jax(name)
    return _in_gymnasium(name, frames=None)


def _in_jax(name: str) -> Evaluator:
    env = make_env(name)
    play = functools.partial(_play_compiled, env)
    obs = example_step(env).obs
    limits = [math.inf] * len(jax.tree.leaves(obs))
    return Evaluator(name, obs, limits, actions_of(env), play, time_limit=env.max_steps)


@typed_jit("env", "episodes")
def _play_compiled(
    env: Environment, agent: Player, params: Params, episodes: int, final: bool
) -> jax.Array:
    key = jax.random.key(jnp.where(final, _FINAL_SEED, _CURVE_SEED))
    act = functools.partial(agent.act, params)
    memory = initial_memory(agent, episodes)
    return evaluate(env, act, key, episodes=episodes, memory=memory)


def _in_gymnasium(name: str, *, frames: int | None) -> Evaluator:
    open_env = functools.partial(gym.open_env, name, frames=frames, to_evaluate=True)
    gym.require_name(name)
    with contextlib.closing(open_env()) as env:
        obs = spaces.obs_example(env.observation_space, name)
        limits = spaces.obs_limits(env.observation_space)
        actions = spaces.actions_in(env.action_space, name)
    play = functools.partial(_play_gymnasium, open_env, obs)
    return Evaluator(name, obs, limits, actions, play, time_limit=gym.time_limit(name))


def _play_gymnasium(
    open_env: Callable[[], "Env"],
    example: ObservationSpec,
    agent: Player,
    params: Params,
    episodes: int,
    final: bool,
) -> np.ndarray:
    """Returns each episode's return. It plays them in rounds, several side by side."""
    first_seed = _FIRST_GYMNASIUM_FINAL_SEED if final else _FIRST_GYMNASIUM_CURVE_SEED
    agent, params = jax.device_put((agent, params))
    num_envs = min(episodes, _SIDE_BY_SIDE)
    returns = []
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(contextlib.closing(open_env())) for _ in range(num_envs)]
        for played in range(0, episodes, num_envs):
            count = min(num_envs, episodes - played)
            returns.append(_play_round(envs, example, agent, params, first_seed + played, count))
    return np.concatenate(returns)


def _play_round(
    envs: Sequence["Env"],
    example: ObservationSpec,
    agent: Player,
    params: Params,
    first_seed: int,
    count: int,
) -> np.ndarray:
    """Plays an episode in each of the first `count` environments, and returns their returns.

    The agent always acts for all environments, so that one compiled program serves.
    """
    starts = [env.reset(seed=first_seed + i)[0] for i, env in enumerate(envs)]
    latest_obs = [spaces.to_agent(example, start) for start in starts]
    memory = initial_memory(agent, len(envs))
    returns = np.zeros(count)
    playing = list(range(count))
    while playing:
        batch = jax.tree.map(lambda *rows: np.stack(rows), *latest_obs)
        actions, memory = _choose_actions(agent, params, batch, memory)
        actions = spaces.to_env(envs[0].action_space, actions)
        for i in list(playing):
            obs, reward, terminated, truncated, _ = envs[i].step(actions[i])
            latest_obs[i] = spaces.to_agent(example, obs)
            returns[i] += reward
            if terminated or truncated:
                playing.remove(i)
    return returns


_choose_actions = jax.jit(choose_actions)
