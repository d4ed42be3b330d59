"""The online loop on the host, over a Gymnasium vector environment, with a compiled learner."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay._common.pytrees import PyTree, pytree_dataclass
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.aliases import AgentState, Memory, Observation, Params
from jaxreplay_agents._base.observations import Shape, array_shapes, shape_of
from jaxreplay_agents._envs.interface import example_step_in
from jaxreplay_agents._envs.vector import VectorEpisodes
from jaxreplay_agents._learners.agent import initial_memory
from jaxreplay_agents._training.online_base import OnlineTrainerBase, stored_example
from jaxreplay_agents._training.run import Metrics, Run
from jaxreplay_agents._training.update import UpdateResult, learn, write_back_on_host

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

StorageChoice = jxr.HostStorage | jxr.DiskStorage | None

# These seeds lie apart from those of evaluation episodes, with room to count up within 31 bits.
SEED_RANGE = (2**24, 2**30)


class Iteration(NamedTuple):
    """What one iteration gave. The updates' results may still be on their way."""

    learned: list[jax.Array]  # bool[], one for each update
    losses: list[jax.Array]  # float32[], one for each update
    returns: np.ndarray  # float64[ended], one for each episode that ended


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class GymnasiumTrainer(OnlineTrainerBase):
    """`OnlineTrainer` for a Gymnasium vector environment, in any autoreset mode.

    It has the same arguments, less `env`. The buffer cannot be a `Sharded`. Under a view with a
    `history`, observations must be stacks of so many frames, as `FrameStackObservation` makes
    them, and each frame is stored once.
    """

    def init(
        self,
        key: jax.Array,
        envs: "VectorEnv",
        start: Run | None = None,
        *,
        storage: StorageChoice | tuple[StorageChoice, ...] = None,
    ) -> Run:
        """Resets `envs`, and returns a run whose `buffer_state` is a `jxr.Stateful`.

        Args:
            envs: A `gymnasium.vector.VectorEnv` with `num_envs` environments.
            start: An offline or `OnlineTrainer`'s run to go on from, as for `OnlineTrainer`. If its
                `buffer_state` is None, the buffer starts empty, for you to fill.
            storage: Where the `Stateful` keeps its items. A `Mixed` may have one for each source.
        """
        if envs.num_envs != self.num_envs:
            raise ValueError(f"num_envs is {self.num_envs}, but envs has {envs.num_envs}.")
        key, agent_key, seed_key = jax.random.split(key, 3)
        env_seed, replay_seed = jax.random.randint(seed_key, (2,), *SEED_RANGE).tolist()
        episodes = VectorEpisodes(envs, env_seed, initial_memory(self.agent, self.num_envs))
        self._require_stacked_frames(shape_of(episodes.example))

        agent_state = self._compiled_agent_state(agent_key, episodes.obs, start)
        agent_state = jax.tree.map(jnp.copy, agent_state)  # The updates will donate it.

        example = stored_example(self, example_step_in(episodes.example, episodes.actions))
        examples: PyTree = example
        if isinstance(self.buffer, jxr.Mixed):
            examples = (example,) * len(self.buffer.buffers)
        replay = jxr.Stateful(self.buffer, examples, seed=replay_seed, storage=storage)
        if start is not None and start.buffer_state is not None:
            replay.state = self._buffer_state(example, start)
        return Run(agent_state, replay, episodes, key, jnp.int32(0))

    def advance(self, run: Run, iterations: int) -> tuple[Run, Metrics]:
        """Returns the run `iterations` later, and their metrics.

        It uses up `run`: go on from the one that it returns.
        """
        run, metrics, _ = self._advance(run, iterations)
        return run, metrics

    def _advance(self, run: Run, iterations: int) -> tuple[Run, Metrics, jxr.Batch | None]:
        """Returns what `advance` does, and the last batch.

        That batch is for measuring, since another draw would change the later ones.
        """
        trainer = jax.device_put(self)  # Arrays are quicker to pass than Python's floats.
        agent_state, replay, episodes, key, first = run
        history = []
        batch = None
        for iteration in range(int(first), int(first) + iterations):
            # Act.
            memory = episodes.memory
            key, learn_key, actions, next_memory = trainer._act(
                agent_state.params, key, episodes.obs, memory, episodes.actions, iteration
            )

            # Step, and add.
            steps, real, returns = episodes.step(np.asarray(actions), next_memory)
            replay.add(self._to_store(steps, memory), mask=real)

            # Sample, learn and update the priorities, `updates` times.
            learned = []
            losses = []
            is_warming_up = iteration + 1 < self._warmup_iterations
            for _ in range(0 if is_warming_up else self.updates):
                try:
                    batch = replay.sample(self.batch_size, timeout=0)
                except TimeoutError:  # No step has all that the view needs yet.
                    break
                agent_state, learn_key, result = _learn(
                    trainer, agent_state, learn_key, batch, iteration
                )
                write_back_on_host(replay, batch.ids, result)
                learned.append(result.learned)
                losses.append(result.loss)
            history.append(Iteration(learned, losses, returns))

        run = Run(agent_state, replay, episodes, key, first + iterations)
        return run, metrics_of(history), batch

    def _require_stacked_frames(self, shape: Shape) -> None:
        """Raises if the buffer's view has a history, and an observation is no stack so deep."""
        leading_axes = {each[:1] for each in array_shapes(shape)}
        if self._history > 1 and leading_axes != {(self._history,)}:
            raise ValueError(
                f"the buffer's view has a history of {self._history}, but an observation has shape "
                f"{shape}. Wrap each environment in FrameStackObservation(env, {self._history})."
            )

    @typed_jit()
    def _compiled_agent_state(
        self, key: jax.Array, obs: Observation, start: Run | None
    ) -> AgentState:
        return self._agent_state(key, obs, start)

    @typed_jit("space")
    def _act(
        self,
        params: Params,
        key: jax.Array,
        obs: Observation,
        memory: Memory,
        space: Actions,
        iteration: int,
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
        """Returns the run's next key, a key for the updates, the actions and the next memory."""
        key, act_key, learn_key = self._split_key(key, iteration, 1)
        progress = self._progress(iteration)
        actions, next_memory = self._explore(
            params, act_key, obs, memory, space, self._epsilon_at(progress)
        )
        return key, learn_key, actions, next_memory


@typed_jit(donate="state")
def _learn(
    trainer: GymnasiumTrainer, state: AgentState, key: jax.Array, batch: jxr.Batch, iteration: int
) -> tuple[AgentState, jax.Array, UpdateResult]:
    """Makes one update, and returns the agent's state, the next update's key and the result."""
    key, learn_key = jax.random.split(key)
    state, result = learn(trainer, state, learn_key, batch, trainer._progress(iteration))
    return state, key, result


def metrics_of(history: list[Iteration]) -> Metrics:
    """Returns the iterations' metrics, as NumPy's arrays.

    The losses are read only now, so that the host never waits for an update to learn its loss.
    """

    def mean_loss(iteration: Iteration) -> float:
        losses = [float(loss) for loss in iteration.losses]
        return float(np.mean(losses)) if losses else 0.0

    columns = [
        np.array([any(each.learned) for each in history], bool),
        np.array([mean_loss(each) for each in history], np.float32),
        np.array([len(each.returns) for each in history], np.int32),
        np.array([each.returns.sum() for each in history], np.float32),
    ]
    return Metrics._make(columns)
