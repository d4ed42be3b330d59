"""The online loop, compiled whole: act, step, add, sample, learn, update priorities."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.aliases import AgentState, ReplayState
from jaxreplay_agents._envs.episodes import Episode, start_episode, take_step
from jaxreplay_agents._envs.interface import Environment, actions_of, example_step
from jaxreplay_agents._learners.agent import initial_memory
from jaxreplay_agents._training.online_base import OnlineTrainerBase, stored_example
from jaxreplay_agents._training.run import Metrics, Run
from jaxreplay_agents._training.update import learn, write_back

_States = tuple[AgentState, ReplayState]
_Keys = tuple[jax.Array, jax.Array]  # One is for sampling, and one for learning.


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineTrainer(OnlineTrainerBase):
    """Trains an agent on its own experience, in an environment that is written in JAX.

    An iteration takes one step in each environment, and then makes `updates` updates.

    Attributes:
        agent: The learner, such as a `DQN` or a `SAC`.
        buffer: Stores `Step`s, and gives back `Step`s, `Transition`s or, for `R2D2`, `Window`s. A
            `TrajectoryBuffer` needs the same `num_envs`, and no history. With a `Sharded`, the
            environments and each batch are split over its devices too. With a `Mixed`, new steps
            go to its first buffer. Its sampler is a random one or `Newest`. Priorities are as for
            `OfflineTrainer`.
        env: An environment with the agent's kind of actions.
        steps: The length of the run, in steps over all environments. It sets the schedules.
        num_envs: How many environments run side by side.
        batch_size: The rows in an update.
        warmup_steps: Updates begin once this many steps have been taken.
        epsilon: How much it explores at the start: the chance of a random discrete action, or the
            deviation of the noise on a continuous one, in half ranges. By default it is 1, or 0
            for `SAC`, which explores by itself.
        final_epsilon: How much from the end of `exploration_share` on. By default 0.1, or 0.
        exploration_share: The share of the run over which epsilon falls.
        beta: The exponent of the importance weights at the start. It rises to 1 by the end.
        updates: The updates in an iteration. The update-to-data ratio is `updates / num_envs`.
        reward_clip: Above 0, the largest size of a stored reward. Returns are never clipped.
        noise_steps: For how many steps an environment keeps its random action, or its noise. Above
            1, exploration gets further where only a sustained push leads anywhere.
    """

    env: Environment = dataclasses.field(metadata=STATIC)

    def __post_init__(self) -> None:
        buffer = self._online_buffer
        if isinstance(buffer, jxr.Sharded) and getattr(buffer.mesh, "explicit_axes", None):
            raise ValueError(
                "The trainer lets XLA place its arrays, so it needs a mesh with automatic "
                'axes, such as jax.sharding.Mesh(jax.devices(), ("data",)).'
            )
        if self._history > 1:
            raise ValueError(
                f"The agent acts on one observation, but the buffer's view gives {self._history}."
            )
        super().__post_init__()

    @typed_jit()
    def init(self, key: jax.Array, start: Run | None = None) -> Run:
        """Returns a run with an untrained agent and an empty buffer, or with those of `start`.

        `start` may be online or offline. Either way, the schedules begin anew. To keep the two
        kinds of experience apart, let `buffer` be a `Mixed` of a new buffer and that of `start`.
        If its agent was of another kind, only its policy is taken, by the agent's `warm_start`.
        """
        key, agent_key, env_key = jax.random.split(key, 3)
        env_keys = jax.random.split(env_key, self.num_envs)
        episodes = jax.vmap(functools.partial(start_episode, self.env))(env_keys)
        memory = initial_memory(self.agent, self.num_envs)
        episodes = self._shard(episodes._replace(memory=memory))
        agent_state = self._agent_state(agent_key, episodes.obs, start)
        example = stored_example(self, example_step(self.env))
        buffer_state = self._buffer_state(example, start)
        return Run(agent_state, buffer_state, episodes, key, jnp.int32(0))

    @typed_jit("iterations")
    def advance(self, run: Run, iterations: int) -> tuple[Run, Metrics]:
        """Returns the run `iterations` later, and their metrics.

        How a run is cut into calls does not change its result.
        """
        return jax.lax.scan(lambda run, _: self._iterate(run), run, length=iterations)

    def _iterate(self, run: Run) -> tuple[Run, Metrics]:
        keys = self._split_key(run.key, run.iteration, 4)
        key, act_key, env_key, add_key, sample_key, learn_key = keys
        iteration = run.iteration + 1
        progress = self._progress(run.iteration)
        before = run.episodes

        # Act.
        space = actions_of(self.env)
        actions, memory = self._explore(
            run.params, act_key, before.obs, before.memory, space, self._epsilon_at(progress)
        )

        # Step.
        env_keys = jax.random.split(env_key, (self.num_envs, 2))
        after, steps = jax.vmap(functools.partial(take_step, self.env))(before, env_keys, actions)
        ended = steps.terminated | steps.truncated
        memory = jax.tree.map(lambda rows: jnp.where(ended[:, None], 0, rows), memory)
        after = self._shard(after._replace(memory=memory))

        # Add.
        stored = self._to_store(steps, before.memory)
        buffer_state = self.buffer.add(run.buffer_state, stored, key=add_key)

        # Sample, learn and update the priorities, `updates` times.
        def update(states: _States, keys: _Keys) -> tuple[_States, tuple[jax.Array, jax.Array]]:
            agent_state, buffer_state = states
            sample_key, learn_key = keys
            batch = self.buffer.sample(buffer_state, sample_key, self.batch_size)
            ready = iteration >= self._warmup_iterations
            agent_state, result = learn(self, agent_state, learn_key, batch, progress, ready)
            buffer_state = write_back(self.buffer, buffer_state, batch.ids, result)
            return (agent_state, buffer_state), (result.learned, result.loss)

        states = (run.agent_state, buffer_state)
        if self.updates == 1:
            states, (learned, loss) = update(states, (sample_key, learn_key))
        else:
            sample_keys = jax.random.split(sample_key, self.updates)
            learn_keys = jax.random.split(learn_key, self.updates)
            states, (learned, loss) = jax.lax.scan(update, states, (sample_keys, learn_keys))
        agent_state, buffer_state = states

        returns = jnp.where(ended, before.total + steps.reward, 0)
        metrics = Metrics(learned.any(), loss.mean(), ended.sum(), returns.sum())
        return Run(agent_state, buffer_state, after, key, iteration), metrics

    def _shard(self, episodes: Episode) -> Episode:
        """Returns the episodes, each on the device that has its shard of the buffer.

        XLA then splits all work on them, and on the batch, and sums the gradients.
        """
        if not isinstance(self.buffer, jxr.Sharded):
            return episodes
        sharding = jax.NamedSharding(self.buffer.mesh, jax.sharding.PartitionSpec(self.buffer.axis))
        return jax.lax.with_sharding_constraint(episodes, sharding)
