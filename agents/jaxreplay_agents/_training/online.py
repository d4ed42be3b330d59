"""The online loop: act, step, add, sample, learn, update priorities."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay_agents._base.pytrees import STATIC, compiled, require_at_least, select
from jaxreplay_agents._envs.episodes import Episode, start_episode, take_step
from jaxreplay_agents._envs.interface import Environment, actions_of, example_step
from jaxreplay_agents._learners.agent import Agent
from jaxreplay_agents._learners.updates import anneal
from jaxreplay_agents._training.replay import check_buffer, update_priorities
from jaxreplay_agents._training.run import Metrics, Run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineTrainer:
    """Trains an agent on its own experience.

    An iteration takes one step in each environment and makes one update.

    Attributes:
        agent: The learner, such as a `DQN` or a `TD3BC`.
        buffer: Stores `Step`s, and gives back `Step`s or `Transition`s. A `TrajectoryBuffer`
            needs the same `num_envs`, and no history. With a `Sharded`, the environments and each
            batch are split over its devices too. With a `Mixed`, new steps go to its first buffer.
            Its sampler is a random one or `Newest`. Priorities are as for `OfflineTrainer`.
        env: An environment with the agent's kind of actions.
        steps: The length of the run, in steps over all environments. It sets the schedules.
        num_envs: How many environments run side by side.
        batch_size: The rows in an update.
        warmup_steps: Updates begin once this many steps have been taken.
        epsilon: How much it explores at the start: the chance of a random discrete action, or the
            deviation of the noise on a continuous one, in half ranges.
        final_epsilon: How much from the end of `exploration_share` on.
        exploration_share: The share of the run over which epsilon falls.
        beta: The exponent of the importance weights at the start. It rises to 1 by the end.
    """

    agent: Agent
    buffer: Any
    env: Environment = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    steps: int = dataclasses.field(metadata=STATIC)
    num_envs: int = dataclasses.field(default=16, metadata=STATIC)
    batch_size: int = dataclasses.field(default=64, metadata=STATIC)
    warmup_steps: int = dataclasses.field(default=1000, metadata=STATIC)
    epsilon: ArrayLike = 1.0
    final_epsilon: ArrayLike = 0.1
    exploration_share: ArrayLike = 0.2
    beta: ArrayLike = 0.4

    def __post_init__(self) -> None:
        require_at_least(1, steps=self.steps, num_envs=self.num_envs, batch_size=self.batch_size)
        require_at_least(0, warmup_steps=self.warmup_steps)
        live, shards = self.buffer, 1
        if isinstance(live, jxr.Mixed):
            live = live.buffers[0]
        if isinstance(live, jxr.Sharded):
            if AxisType.Explicit in live.mesh.axis_types:
                raise ValueError(
                    "The trainer lets XLA place its arrays, so it needs a mesh with automatic "
                    'axes, such as jax.sharding.Mesh(jax.devices(), ("data",)).'
                )
            shards, live = live.num_shards, live.buffer
        if isinstance(live, jxr.TrajectoryBuffer):
            view = live.view
            if (envs := live.num_envs * shards) != self.num_envs:
                raise ValueError(f"num_envs is {self.num_envs}, but the buffer's is {envs}.")
            if isinstance(view, jxr.Sequences) or (
                isinstance(view, jxr.NStep) and view.history > 1
            ):
                raise ValueError(f"The agent acts on one observation, but {view} gives several.")
        check_buffer(self.agent, self.buffer, online=True)

    @property
    def iterations(self) -> int:
        """How many iterations it takes to reach `steps`."""
        return -(-self.steps // self.num_envs)

    @compiled()
    def init(self, key: jax.Array, start: Run | None = None) -> Run:
        """A run with an untrained agent and an empty buffer, or with those of the run `start`.

        `start` may be online or offline. Either way, the schedules begin anew. To keep the two
        kinds of experience apart, let `buffer` be a `Mixed` of a new buffer and that of `start`.
        """
        key, agent_key, env_key = jax.random.split(key, 3)
        env_keys = jax.random.split(env_key, self.num_envs)
        episodes = self._spread(jax.vmap(functools.partial(start_episode, self.env))(env_keys))
        example, mixed = example_step(self.env), isinstance(self.buffer, jxr.Mixed)
        if start is not None:
            agent_state, state = start.agent_state, start.buffer_state
            if mixed and not isinstance(state, tuple):
                state = (self.buffer.buffers[0].init(example), state)
        elif mixed:
            raise ValueError("A Mixed needs a run to start from, whose buffer is its second.")
        else:
            # One observation: how little first ones vary is no guide for standardizing the rest.
            agent_state = self.agent.init(agent_key, episodes.obs[:1])
            state = self.buffer.init(example)
        return Run(agent_state, state, episodes, key, jnp.int32(0))

    @compiled("iterations")
    def advance(self, run: Run, iterations: int) -> tuple[Run, Metrics]:
        """The run `iterations` later. How a run is cut into calls does not change its result."""
        return jax.lax.scan(lambda run, _: self._iterate(run), run, length=iterations)

    def _iterate(self, run: Run) -> tuple[Run, Metrics]:
        key, act_key, env_key, add_key, sample_key, learn_key = jax.random.split(run.key, 6)
        iteration = run.iteration + 1
        progress = jnp.minimum(run.iteration / self.iterations, 1)

        actions = self._explore(run, act_key, progress)
        episodes, steps = jax.vmap(functools.partial(take_step, self.env))(
            run.episodes, jax.random.split(env_key, (self.num_envs, 2)), actions
        )
        buffer_state = self.buffer.add(run.buffer_state, steps, key=add_key)

        batch = self.buffer.sample(buffer_state, sample_key, self.batch_size)
        weights = batch.importance_weights(anneal(self.beta, 1.0, progress))
        agent_state, loss, priorities = self.agent.learn(
            run.agent_state, learn_key, batch.data, weights, progress
        )
        # Warm-up is a mask: under `vmap`, a branch around the buffer would copy its store.
        ready = (iteration >= -(-self.warmup_steps // self.num_envs)) & batch.valid.any()
        agent_state = select(ready, agent_state, run.agent_state)
        buffer_state = update_priorities(self.buffer, buffer_state, batch, priorities, ready)

        ended = steps.terminated | steps.truncated
        returns = jnp.where(ended, run.episodes.total + steps.reward, 0)
        metrics = Metrics(ready, jnp.where(ready, loss, 0), ended.sum(), returns.sum())
        return Run(agent_state, buffer_state, self._spread(episodes), key, iteration), metrics

    def _spread(self, episodes: Episode) -> Episode:
        """Puts each environment beside its shard. XLA then splits all work on them, and on the
        batch, and sums the gradients."""
        if not isinstance(self.buffer, jxr.Sharded):
            return episodes
        sharding = jax.NamedSharding(self.buffer.mesh, jax.P(self.buffer.axis))
        return jax.lax.with_sharding_constraint(episodes, sharding)

    def _explore(self, run: Run, key: jax.Array, progress: jax.Array) -> jax.Array:
        fallen = jnp.where(progress < self.exploration_share, progress / self.exploration_share, 1)
        epsilon = anneal(self.epsilon, self.final_epsilon, fallen)
        greedy = self.agent.act(run.params, run.episodes.obs)
        actions = actions_of(self.env)
        if greedy.shape[1:] != actions.example().shape:
            raise ValueError(
                f"the agent's actions have shape {greedy.shape[1:]}, but env has {actions}."
            )
        return actions.explore(key, greedy, epsilon)
