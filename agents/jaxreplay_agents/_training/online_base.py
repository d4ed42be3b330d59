"""What the two online loops share: their hyperparameters, exploration and the stored step."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import STATIC
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.aliases import (
    AgentState,
    Memory,
    Observation,
    Params,
    PlainBuffer,
    ReplayBuffer,
    ReplayState,
)
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._learners.agent import (
    Agent,
    Recurrent,
    SupportsWarmStart,
    choose_actions,
    initial_memory,
)
from jaxreplay_agents._learners.dqn import DQN
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._learners.train_state import anneal
from jaxreplay_agents._learners.warm_start import is_same_kind
from jaxreplay_agents._training.buffers import check_buffer, view_of
from jaxreplay_agents._training.run import Run

_MIXED_NEEDS_A_START = "A Mixed needs a run to start from, whose buffer is its second."


@dataclasses.dataclass(frozen=True)
class OnlineTrainerBase:
    """The base of both online trainers.

    A subclass adds `init` and `advance`, and `OnlineTrainer` documents the fields.
    """

    agent: Agent
    buffer: ReplayBuffer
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
            _require_probabilities(epsilon=self.epsilon, final_epsilon=self.final_epsilon)
        self._check_trajectory_buffer()
        check_buffer(self.agent, self.buffer, online=True)

    def _check_trajectory_buffer(self) -> None:
        """Raises if new steps go to a trajectory buffer that does not fit the loop or the agent."""
        buffer: object = self._online_buffer
        num_shards = 1
        if isinstance(buffer, jxr.Sharded):
            num_shards = buffer.num_shards
            buffer = buffer.buffer
        if not isinstance(buffer, jxr.TrajectoryBuffer):
            return
        num_envs = buffer.num_envs * num_shards
        if num_envs != self.num_envs:
            raise ValueError(f"num_envs is {self.num_envs}, but the buffer's is {num_envs}.")
        if isinstance(buffer.view, jxr.Sequences) and not isinstance(self.agent, Recurrent):
            raise ValueError(f"The agent acts on one observation, but {buffer.view} gives several.")

    @property
    def iterations(self) -> int:
        """Returns how many iterations it takes to reach `steps`."""
        return ceil_div(self.steps, self.num_envs)

    @property
    def _online_buffer(self) -> PlainBuffer | jxr.Sharded:
        """Returns the buffer that new steps go to."""
        return self.buffer.buffers[0] if isinstance(self.buffer, jxr.Mixed) else self.buffer

    @property
    def _history(self) -> int:
        """Returns how many frames the buffer's view stacks into an observation."""
        buffer = self._online_buffer
        view = view_of(buffer.buffer if isinstance(buffer, jxr.Sharded) else buffer)
        if not isinstance(view, jxr.NStep | jxr.Chunks):
            return 1
        if not isinstance(view.history, int):
            raise ValueError(
                f"the view has history={view.history}, but an online trainer stacks all fields "
                "of an observation alike. Give it a number."
            )
        return view.history

    @property
    def _warmup_iterations(self) -> int:
        return ceil_div(self.warmup_steps, self.num_envs)

    def _progress(self, iteration: ArrayLike) -> jax.Array:
        """Returns the share of the run that is done, from 0 to 1."""
        return jnp.minimum(iteration / self.iterations, 1)

    def _split_key(self, key: jax.Array, iteration: jax.Array | int, count: int) -> list[jax.Array]:
        """Returns the run's next key, the key to explore with, and `count` other keys."""
        if self.noise_steps == 1:
            return list(jax.random.split(key, 2 + count))
        # The run's key stands still for so many iterations, so that no noise has to be kept.
        new_key, *others = jax.random.split(jax.random.fold_in(key, iteration + 1), 1 + count)
        noise_is_over = (iteration + 1) % self.noise_steps == 0
        next_key = jnp.where(noise_is_over, new_key, key)
        explore_key = jax.random.fold_in(key, 0)
        return [next_key, explore_key, *others]

    def _agent_state(self, key: jax.Array, obs: Observation, start: Run | None) -> AgentState:
        """Returns an untrained agent's state, or one that goes on from the agent of `start`."""
        if start is None and isinstance(self.buffer, jxr.Mixed):
            raise ValueError(_MIXED_NEEDS_A_START)
        # It sees one observation, since how little the first ones vary is no guide to the rest.
        untrained = self.agent.init(key, tree_index(obs, slice(1)))
        if start is None:
            return untrained
        if not isinstance(self.agent, SupportsWarmStart):
            return start.agent_state
        if is_same_kind(untrained, start.agent_state):
            return start.agent_state
        return self.agent.warm_start(untrained, start.params)

    def _buffer_state(self, example: jxr.Step, start: Run | None) -> ReplayState:
        """Returns an empty buffer's state, or one with the steps of `start`."""
        if start is None or start.buffer_state is None:
            if isinstance(self.buffer, jxr.Mixed):
                raise ValueError(_MIXED_NEEDS_A_START)
            return self.buffer.init(example)
        if isinstance(self.buffer, jxr.Mixed) and not isinstance(start.buffer_state, tuple):
            # The one buffer of `start` becomes the second of the mix.
            return self._online_buffer.init(example), start.buffer_state
        return start.buffer_state

    def _explore(
        self,
        params: Params,
        key: jax.Array,
        obs: Observation,
        memory: Memory,
        space: Actions,
        epsilon: jax.Array,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the agent's actions with exploration added, and its next memory."""
        agent_key = jax.random.fold_in(key, 1)
        actions, next_memory = choose_actions(self.agent, params, obs, memory, agent_key)
        if actions.shape[1:] != space.example().shape:
            raise ValueError(
                f"the agent's actions have shape {actions.shape[1:]}, but env has {space}."
            )
        return space.explore(key, actions, epsilon), next_memory

    def _epsilon_at(self, progress: jax.Array) -> jax.Array:
        """Returns how much to explore, which falls over the run's `exploration_share`."""
        default_first, default_last = (0.0, 0.0) if isinstance(self.agent, SAC) else (1.0, 0.1)
        first = default_first if self.epsilon is None else self.epsilon
        last = default_last if self.final_epsilon is None else self.final_epsilon
        fallen = jnp.where(progress < self.exploration_share, progress / self.exploration_share, 1)
        return anneal(first, last, fallen)

    def _with_clipped_rewards(self, steps: jxr.Step) -> jxr.Step:
        if not self.reward_clip:
            return steps
        return steps._replace(reward=steps.reward.clip(-self.reward_clip, self.reward_clip))

    def _to_store(self, steps: jxr.Step, memory: Memory) -> jxr.Step:
        """Returns steps as the buffer takes them, given the memory with which they were taken."""
        steps = self._with_clipped_rewards(steps)
        if self._history > 1:  # Only the newest frame is stored, since the view stacks them again.
            obs, next_obs = jax.tree.map(lambda stack: stack[:, -1], (steps.obs, steps.next_obs))
            steps = steps._replace(obs=obs, next_obs=next_obs)
        return steps._replace(extras=memory)


def _require_probabilities(**chances: ArrayLike | None) -> None:
    for name, chance in chances.items():
        if isinstance(chance, int | float) and not 0 <= chance <= 1:  # An array may be traced.
            raise ValueError(f"{name} is {chance}, but as a chance it must be from 0 to 1.")


def stored_example(trainer: OnlineTrainerBase, step: jxr.Step) -> jxr.Step:
    """Returns the example for the trainer's buffer, from one of the environment's steps."""

    def stored(step: jxr.Step) -> jxr.Step:
        steps = jax.tree.map(lambda field: jnp.asarray(field)[None], step)
        steps = trainer._to_store(steps, initial_memory(trainer.agent, 1))
        return tree_index(steps, 0)

    return jax.eval_shape(stored, step)
