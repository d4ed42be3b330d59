"""The learner of Ape-X (Horgan et al., 2018), which actors in other processes feed."""

import dataclasses
import math

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._base.aliases import AgentState
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._envs.interface import example_step_in
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.gymnasium_loop import (
    SEED_RANGE,
    GymnasiumTrainer,
    Iteration,
    StorageChoice,
    metrics_of,
)
from jaxreplay_agents._training.online_base import stored_example
from jaxreplay_agents._training.run import Metrics, Run
from jaxreplay_agents._training.update import UpdateResult, learn, write_back_on_host

STEPS_PER_ROUND = 32  # An actor takes so many in each environment, and then sends them.

_UPDATES_PER_PUBLICATION = 8
_LONGEST_WAIT = 0.5  # After so many seconds without steps, the learner's caller may stop it.


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class ApexTrainer(GymnasiumTrainer):
    """Learns as `GymnasiumTrainer` does, but takes no steps itself.

    An iteration is still `updates` updates for `num_envs` steps. A rate limit keeps to that ratio,
    so whichever side is ahead waits. A run's `episodes` are its `ActorPool`.
    """

    def init_without_envs(
        self, key: jax.Array, env: Evaluator, storage: StorageChoice | tuple[StorageChoice, ...]
    ) -> Run:
        """Returns an untrained run, which has yet to be given its `episodes`."""
        key, agent_key, seed_key = jax.random.split(key, 3)
        step = example_step_in(env.obs, env.actions)
        obs = jax.tree.map(lambda field: jnp.zeros((1, *field.shape), field.dtype), env.obs)
        agent_state = self._compiled_agent_state(agent_key, obs, None)
        agent_state = jax.tree.map(jnp.copy, agent_state)  # The updates will donate it.
        seed = int(jax.random.randint(seed_key, (), *SEED_RANGE))
        example = stored_example(self, step)
        replay = jxr.Stateful(self.buffer, example, seed=seed, storage=storage, limit=self._limit)
        return Run(agent_state, replay, None, key, jnp.int32(0))

    @property
    def _limit(self) -> jxr.RateLimit:
        rows_per_iteration = self.updates * self.batch_size
        return jxr.RateLimit(
            samples_per_insert=rows_per_iteration / self.num_envs,
            min_size=self.warmup_steps,
            slack=rows_per_iteration * STEPS_PER_ROUND,  # So neither side waits within a round.
        )

    def _advance(self, run: Run, iterations: int) -> tuple[Run, Metrics, jxr.Batch | None]:
        """Makes up to so many iterations. It returns early if the actors keep it waiting."""
        trainer = jax.device_put(self)  # Arrays are quicker to pass than Python's floats.
        agent_state, replay, actors, key, first = run
        iterations_per_publication = math.ceil(_UPDATES_PER_PUBLICATION / self.updates)
        start = int(first)
        history: list[Iteration] = []
        batches = None
        actors.keep_running()
        for iteration in range(start, start + iterations):
            # Publish the parameters, with which the actors act and compute priorities.
            if iteration == start or iteration % iterations_per_publication == 0:
                actors.publish(agent_state, version=iteration)

            # Sample, learn and update the priorities.
            is_warming_up = iteration + 1 < self._warmup_iterations
            if is_warming_up:
                history.append(Iteration([], [], actors.take_returns()))
                continue
            try:
                batches = replay.sample((self.updates, self.batch_size), timeout=_LONGEST_WAIT)
            except TimeoutError:
                break
            agent_state, key, result = _learn(trainer, agent_state, key, batches, iteration)
            write_back_on_host(replay, batches.ids, result)
            history.append(Iteration([result.learned], [result.loss], actors.take_returns()))

        run = Run(agent_state, replay, actors, key, first + len(history))
        return run, metrics_of(history), None if batches is None else tree_index(batches, -1)


@typed_jit(donate="state")
def _learn(
    trainer: ApexTrainer, state: AgentState, key: jax.Array, batches: jxr.Batch, iteration: int
) -> tuple[AgentState, jax.Array, UpdateResult]:
    """Makes an update on each batch. Returns the agent's state, the next key, and one result."""

    def update(
        state: AgentState, key_and_batch: tuple[jax.Array, jxr.Batch]
    ) -> tuple[AgentState, UpdateResult]:
        return learn(trainer, state, *key_and_batch, trainer._progress(iteration))

    keys = jax.random.split(key, 1 + trainer.updates)
    state, results = jax.lax.scan(update, state, (keys[1:], batches))
    return state, keys[0], results._replace(learned=results.learned.any(), loss=results.loss.mean())
