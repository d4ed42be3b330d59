"""The online loop on the host, over a Gymnasium vector environment, with a compiled learner."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.observations import array_shapes, shape_of
from jaxreplay_agents._envs.interface import blank_step
from jaxreplay_agents._envs.vector import VectorEpisodes
from jaxreplay_agents._learners.agent import initial_memory
from jaxreplay_agents._training.interaction import Interaction, stored_example
from jaxreplay_agents._training.run import Metrics, Run
from jaxreplay_agents._training.update import Lesson, learn


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class GymnasiumTrainer(Interaction):
    """`OnlineTrainer` for a Gymnasium vector environment, in any autoreset mode.

    It has the same arguments, less `env`. The buffer cannot be a `Sharded`. Under a view with a
    `history`, observations must be stacks of so many frames, as `FrameStackObservation` makes
    them, and each frame is stored once.
    """

    def init(
        self, key: jax.Array, envs: Any, start: Run | None = None, *, storage: Any = None
    ) -> Run:
        """Resets `envs`, and gives a run whose `buffer_state` is a `jxr.Stateful`.

        Args:
            envs: A `gymnasium.vector.VectorEnv` with `num_envs` environments.
            start: An offline or `OnlineTrainer`'s run to go on from, as for `OnlineTrainer`. If its
                `buffer_state` is None, the buffer starts empty, for you to fill.
            storage: Where the `Stateful` keeps its items. A `Mixed` may have one for each source.
        """
        if envs.num_envs != self.num_envs:
            raise ValueError(f"num_envs is {self.num_envs}, but envs has {envs.num_envs}.")
        key, agent_key, seed_key = jax.random.split(key, 3)
        # Apart from the seeds of evaluation episodes, and with room to count up within 31 bits.
        env_seed, replay_seed = jax.random.randint(seed_key, (2,), 2**24, 2**30).tolist()
        episodes = VectorEpisodes(envs, env_seed, initial_memory(self.agent, self.num_envs))
        shape = shape_of(episodes.example)
        if self._history > 1 and {each[:1] for each in array_shapes(shape)} != {(self._history,)}:
            raise ValueError(
                f"the buffer's view has a history of {self._history}, but an observation has shape "
                f"{shape}. Wrap each environment in FrameStackObservation(env, {self._history})."
            )
        # A copy, since the learner donates it.
        agent_state = jax.tree.map(jnp.copy, self._start_agent(agent_key, episodes.obs, start))
        example = stored_example(self, blank_step(episodes.example, episodes.actions))
        is_mixed = isinstance(self.buffer, jxr.Mixed)
        examples = (example,) * len(self.buffer.buffers) if is_mixed else example
        replay = jxr.Stateful(self.buffer, examples, seed=replay_seed, storage=storage)
        if start is not None and start.buffer_state is not None:
            replay.state = self._buffer_state(example, start)
        return Run(agent_state, replay, episodes, key, jnp.int32(0))

    def advance(self, run: Run, iterations: int) -> tuple[Run, Metrics]:
        """The run `iterations` later. It uses up `run`: go on from the one that it returns."""
        return self._advance(run, iterations)[:2]

    def _advance(self, run: Run, iterations: int) -> tuple[Run, Metrics, jxr.Batch | None]:
        """Also returns the last batch, to measure on. Another draw would change the later ones."""
        trainer = jax.device_put(self)  # Arrays are quicker to pass than Python's floats.
        agent_state, replay, episodes, key, first = run
        rows = []
        batch = None
        for iteration in range(int(first), int(first) + iterations):
            memory = episodes.memory
            key, learn_key, actions, next_memory = trainer._act(
                agent_state.params, key, episodes.obs, memory, episodes.actions, iteration
            )
            steps, real, returns = episodes.step(np.asarray(actions), next_memory)
            replay.add(self._to_store(steps, memory), mask=real)

            lessons = []
            for _ in range(self.updates if iteration + 1 >= self._warmup_iterations else 0):
                try:
                    batch = replay.sample(self.batch_size, timeout=0)
                except TimeoutError:  # No step has all that the view needs yet.
                    break
                agent_state, learn_key, lesson = _learn(
                    trainer, agent_state, learn_key, batch, iteration
                )
                if write := lesson.priorities:
                    replay.update_priorities(batch.ids, write.values, mask=write.mask)
                if write := lesson.memories:
                    replay.update_items(replay.window_ids(batch.ids), write.values, mask=write.mask)
                lessons.append((lesson.learned, lesson.loss))
            rows.append((lessons or [(False, 0.0)], returns))
        run = Run(agent_state, replay, episodes, key, first + iterations)
        return run, _metrics(rows), batch

    @typed_jit()
    def _start_agent(self, key: jax.Array, obs: Any, start: Run | None) -> Any:
        return self._agent_state(key, obs, start)

    @typed_jit("space")
    def _act(
        self, params: Any, key: jax.Array, obs: Any, memory: Any, space: Actions, iteration: int
    ) -> tuple[jax.Array, jax.Array, jax.Array, Any]:
        key, act_key, learn_key = self._split(key, iteration, 1)
        progress = self._progress(iteration)
        return key, learn_key, *self._explore(params, act_key, obs, memory, space, progress)


@functools.partial(jax.jit, donate_argnames="state")
def _learn(
    trainer: GymnasiumTrainer, state: Any, key: jax.Array, batch: jxr.Batch, iteration: int
) -> tuple[Any, jax.Array, Lesson]:
    key, learn_key = jax.random.split(key)
    state, lesson = learn(trainer, state, learn_key, batch, trainer._progress(iteration))
    return state, key, lesson


def _metrics(rows: list[tuple[list[Any], np.ndarray]]) -> Metrics:
    """Read at the end, so that the host never waits for an update only to learn its loss."""
    table = np.zeros((len(rows), 4), np.float32)
    for row, (lessons, returns) in zip(table, rows, strict=True):
        learned, losses = zip(*lessons, strict=True)
        row[:] = any(learned), np.mean(list(map(float, losses))), len(returns), returns.sum()
    columns: Any = table.T
    return Metrics(columns[0] > 0, columns[1], columns[2].astype(np.int32), columns[3])
