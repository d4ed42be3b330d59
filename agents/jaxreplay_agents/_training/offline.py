"""The offline loop: sample, learn, update priorities."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.aliases import ObservationSpec, ReplayState
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._learners.agent import Agent, Recurrent
from jaxreplay_agents._training.buffers import check_buffer
from jaxreplay_agents._training.run import Metrics, Run
from jaxreplay_agents._training.update import learn, write_back

_OBSERVATIONS = 4096  # So many find each feature's mean to within 2% of its deviation.
_MOST_VALUES = 2**26  # This caps their size, since as many camera frames would not fit in memory.


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class OfflineTrainer:
    """Trains an agent on a filled buffer. An iteration makes one update.

    Attributes:
        agent: The learner, such as `TD3BC`, `IQL`, or a `DQN` with a `cql_weight`.
        buffer: Gives `Step`s or `Transition`s, by a random sampler. Priorities become TD errors
            under `Prioritized` and `Weighted`, unless they are scores, as in `roulette`.
        steps: The length of the run, in updates. It sets the schedules.
        batch_size: The rows in an update.
        beta: The exponent of the importance weights at the start. It rises to 1 by the end.
    """

    agent: Agent
    buffer: jxr.Buffer | jxr.TrajectoryBuffer
    _: dataclasses.KW_ONLY
    steps: int = dataclasses.field(metadata=STATIC)
    batch_size: int = dataclasses.field(default=64, metadata=STATIC)
    beta: ArrayLike = 0.4

    def __post_init__(self) -> None:
        require_at_least(1, steps=self.steps, batch_size=self.batch_size)
        check_buffer(self.agent, self.buffer, online=False)

    @property
    def iterations(self) -> int:
        """Returns how many iterations it takes to reach `steps`."""
        return self.steps

    @typed_jit()
    def init(self, key: jax.Array, buffer_state: ReplayState) -> Run:
        """Returns a run with an untrained agent, which has seen a sample of the observations."""
        key, agent_key, sample_key = jax.random.split(key, 3)
        example = jax.eval_shape(lambda: self.buffer.sample(buffer_state, sample_key, 1).data.obs)
        count = observations_for_init(example, self.batch_size)
        obs = self.buffer.sample(buffer_state, sample_key, count).data.obs
        if isinstance(self.agent, Recurrent):
            obs = jax.tree.map(lambda windows: windows[:, 0], obs)
        return Run(self.agent.init(agent_key, obs), buffer_state, None, key, jnp.int32(0))

    @typed_jit("iterations")
    def advance(self, run: Run, iterations: int) -> tuple[Run, Metrics]:
        """Returns the run `iterations` later, and their metrics.

        How a run is cut into calls does not change its result.
        """
        return jax.lax.scan(lambda run, _: self._iterate(run), run, length=iterations)

    def _iterate(self, run: Run) -> tuple[Run, Metrics]:
        key, sample_key, learn_key = jax.random.split(run.key, 3)
        progress = jnp.minimum(run.iteration / self.iterations, 1)

        batch = self.buffer.sample(run.buffer_state, sample_key, self.batch_size)
        agent_state, result = learn(self, run.agent_state, learn_key, batch, progress)
        buffer_state = write_back(self.buffer, run.buffer_state, batch.ids, result)

        metrics = Metrics(
            result.learned, result.loss, episodes=jnp.int32(0), total_return=jnp.float32(0)
        )
        return Run(agent_state, buffer_state, None, key, run.iteration + 1), metrics


def observations_for_init(obs: ObservationSpec, batch_size: int) -> int:
    """Returns how many observations like this one an untrained agent gets to see."""
    values = sum(field.size for field in jax.tree.leaves(obs))
    count = _MOST_VALUES // max(values, 1)
    return min(max(count, batch_size), _OBSERVATIONS)
