"""What the two online loops share: their hyperparameters, exploration and the stored step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import STATIC
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.pytrees import require_at_least
from jaxreplay_agents._learners.agent import Agent, Recurrent, WarmStarting, choose, initial_memory
from jaxreplay_agents._learners.dqn import DQN
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._learners.updates import anneal
from jaxreplay_agents._learners.warm_start import is_same_kind
from jaxreplay_agents._training.replay import check_buffer
from jaxreplay_agents._training.run import Run


@dataclasses.dataclass(frozen=True)
class Interaction:
    """Abstract: a subclass adds `init` and `advance`. `OnlineTrainer` documents the fields."""

    agent: Agent
    buffer: Any
    _: dataclasses.KW_ONLY
    steps: int = dataclasses.field(metadata=STATIC)
    num_envs: int = dataclasses.field(default=16, metadata=STATIC)
    batch_size: int = dataclasses.field(default=64, metadata=STATIC)
    warmup_steps: int = dataclasses.field(default=1000, metadata=STATIC)
    epsilon: ArrayLike | None = None
    final_epsilon: ArrayLike | None = None
    exploration_share: ArrayLike = 0.2
    beta: ArrayLike = 0.4
    updates: int = dataclasses.field(default=1, metadata=STATIC)
    reward_clip: float = dataclasses.field(default=0.0, metadata=STATIC)
    noise_steps: int = dataclasses.field(default=1, metadata=STATIC)

    def __post_init__(self) -> None:
        require_at_least(1, steps=self.steps, num_envs=self.num_envs, batch_size=self.batch_size)
        require_at_least(1, updates=self.updates, noise_steps=self.noise_steps)
        require_at_least(0, warmup_steps=self.warmup_steps, reward_clip=self.reward_clip)
        if isinstance(self.agent, DQN | Recurrent):
            _require_chances(epsilon=self.epsilon, final_epsilon=self.final_epsilon)
        live, shards = self._live, 1
        if isinstance(live, jxr.Sharded):
            shards, live = live.num_shards, live.buffer
        if isinstance(live, jxr.TrajectoryBuffer):
            if (envs := live.num_envs * shards) != self.num_envs:
                raise ValueError(f"num_envs is {self.num_envs}, but the buffer's is {envs}.")
            if isinstance(live.view, jxr.Sequences) and not isinstance(self.agent, Recurrent):
                raise ValueError(
                    f"The agent acts on one observation, but {live.view} gives several."
                )
        check_buffer(self.agent, self.buffer, online=True)

    @property
    def iterations(self) -> int:
        """How many iterations it takes to reach `steps`."""
        return -(-self.steps // self.num_envs)

    @property
    def _live(self) -> Any:
        """The buffer that new steps go to."""
        return self.buffer.buffers[0] if isinstance(self.buffer, jxr.Mixed) else self.buffer

    @property
    def _history(self) -> int:
        live = self._live.buffer if isinstance(self._live, jxr.Sharded) else self._live
        view = live.view if isinstance(live, jxr.TrajectoryBuffer) else None
        return view.history if isinstance(view, jxr.NStep) else 1

    @property
    def _warmup_iterations(self) -> int:
        return -(-self.warmup_steps // self.num_envs)

    def _progress(self, iteration: ArrayLike) -> jax.Array:
        return jnp.minimum(iteration / self.iterations, 1)

    def _split(self, key: jax.Array, iteration: jax.Array | int, count: int) -> list[jax.Array]:
        """The run's next key, the key to explore with, and `count` others."""
        if self.noise_steps == 1:
            return list(jax.random.split(key, 2 + count))
        # The run's key stands still for so many iterations, so that no noise has to be kept.
        following, *others = jax.random.split(jax.random.fold_in(key, iteration + 1), 1 + count)
        is_last = (iteration + 1) % self.noise_steps == 0
        return [jnp.where(is_last, following, key), jax.random.fold_in(key, 0), *others]

    def _agent_state(self, key: jax.Array, obs: Any, start: Run | None) -> Any:
        if start is None and isinstance(self.buffer, jxr.Mixed):
            raise ValueError("A Mixed needs a run to start from, whose buffer is its second.")
        # One observation: how little first ones vary is no guide for standardizing the rest.
        untrained = self.agent.init(key, jax.tree.map(lambda rows: rows[:1], obs))
        if start is None:
            return untrained
        if isinstance(self.agent, WarmStarting) and not is_same_kind(untrained, start.agent_state):
            return self.agent.warm_start(untrained, start.params)
        return start.agent_state

    def _buffer_state(self, example: jxr.Step, start: Run | None) -> Any:
        if start is None or start.buffer_state is None:
            return self.buffer.init(example)
        if isinstance(self.buffer, jxr.Mixed) and not isinstance(start.buffer_state, tuple):
            return self._live.init(example), start.buffer_state
        return start.buffer_state

    def _explore(
        self, params: Any, key: jax.Array, obs: Any, memory: Any, space: Actions, progress: Any
    ) -> tuple[jax.Array, Any]:
        actions, memory = choose(self.agent, params, obs, memory, jax.random.fold_in(key, 1))
        if actions.shape[1:] != space.example().shape:
            raise ValueError(
                f"the agent's actions have shape {actions.shape[1:]}, but env has {space}."
            )
        return space.explore(key, actions, self._epsilon_at(progress)), memory

    def _epsilon_at(self, progress: Any) -> jax.Array:
        first, last = (0.0, 0.0) if isinstance(self.agent, SAC) else (1.0, 0.1)
        fallen = jnp.where(progress < self.exploration_share, progress / self.exploration_share, 1)
        return anneal(
            first if self.epsilon is None else self.epsilon,
            last if self.final_epsilon is None else self.final_epsilon,
            fallen,
        )

    def _to_store(self, steps: jxr.Step, memory: Any) -> jxr.Step:
        """Steps as the buffer takes them, given the memory with which they were taken."""
        if self.reward_clip:
            steps = steps._replace(reward=steps.reward.clip(-self.reward_clip, self.reward_clip))
        if self._history > 1:  # The view stacks the frames again.
            obs, next_obs = jax.tree.map(lambda stack: stack[:, -1], (steps.obs, steps.next_obs))
            steps = steps._replace(obs=obs, next_obs=next_obs)
        return steps._replace(extras=memory)


def _require_chances(**chances: Any) -> None:
    for name, chance in chances.items():
        if isinstance(chance, int | float) and not 0 <= chance <= 1:  # An array may be traced.
            raise ValueError(f"{name} is {chance}, but as a chance it must be from 0 to 1.")


def stored_example(trainer: Interaction, step: jxr.Step) -> jxr.Step:
    """The example for the trainer's buffer, from one of the environment's steps."""

    def stored(step: jxr.Step) -> jxr.Step:
        steps = jax.tree.map(lambda field: jnp.asarray(field)[None], step)
        steps = trainer._to_store(steps, initial_memory(trainer.agent, 1))
        return jax.tree.map(lambda rows: rows[0], steps)

    return jax.eval_shape(stored, step)
