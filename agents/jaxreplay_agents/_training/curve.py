"""What is measured at each point of a learning curve, and the best parameters among them."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.aliases import AgentState, Params
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._learners.agent import Agent, SupportsLosses, SupportsMeasure
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Metrics, Run

# Each figure has a name, and a value for each seed. NaN means that it was not measured.
Figures = dict[str, np.ndarray]
# A row for each step that is not trained on.
HeldOut = jxr.Step | jxr.Chunk

_ROWS_AT_ONCE = 256
_MOST_HELD_OUT_ROWS = 16_384


class Point(NamedTuple):
    """The figures of a run after so many steps."""

    step: int
    figures: Figures


class Best(NamedTuple):
    """Each seed's parameters from its point of highest greedy return, the latest on a tie."""

    params: Params  # Every array leads with [seeds].
    step: np.ndarray  # int64[seeds]
    greedy_return: np.ndarray  # float64[seeds]

    @classmethod
    def of(cls, earlier: "Best | None", point: Point, params: Params) -> "Best":
        """Returns, for each seed, the better of the `earlier` best and this point's parameters."""
        score = point.figures["greedy_return"]
        latest = cls(params, np.full(len(score), point.step, np.int64), score)
        if earlier is None:
            return latest
        earlier_is_better = earlier.greedy_return > score

        def better(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            keeps_old = np.expand_dims(earlier_is_better, tuple(range(1, new.ndim)))
            return np.where(keeps_old, old, new)

        return jax.tree.map(better, earlier, latest)


class Curve(NamedTuple):
    """How a run is measured."""

    points: int = 20
    evaluator: Evaluator | None = None  # Without one, no point has a `greedy_return`.
    episodes: int = 20  # So many are played for each point.
    held_out: HeldOut | None = None  # The agent's `losses` on these are the `holdout_loss`.

    def scores(self, agent: Agent, params: Params, sums: Metrics) -> Figures:
        """Returns a point's scores, given the `Metrics` summed since the last point."""
        with np.errstate(invalid="ignore"):
            scores = {
                "greedy_return": np.full_like(sums.loss, np.nan),
                "training_return": np.divide(sums.total_return, sums.episodes),
                "loss": np.divide(sums.loss, sums.learned),
            }
        if self.evaluator is not None:
            returns = self.evaluator.mean_returns(agent, params, self.episodes, final=False)
            scores["greedy_return"] = returns
        if self.held_out is not None:
            scores["holdout_loss"] = _mean_loss(cast(SupportsLosses, agent), params, self.held_out)
        return scores


def figures_on_device(trainer: OnlineTrainer | OfflineTrainer, runs: Run) -> Figures:
    """Returns the agent's figures on a fresh batch, and the buffer's counters."""
    figures, size, stats = jax.device_get(_probe(trainer, runs))
    return figures | _counters(size, stats)


def figures_on_host(agent: Agent, runs: Run, batches: Sequence[jxr.Batch | None]) -> Figures:
    """Returns the agent's figures on each seed's latest batch, if any, and the counters."""
    by_seed = []
    for seed, replay in enumerate(runs.buffer_state):
        figures: dict[str, ArrayLike] = {}
        batch = batches[seed] if batches else None
        if batch is not None:
            figures |= _measure(agent, tree_index(runs.agent_state, seed), runs.key[seed], batch)
        # In a mix, the counters are those of the buffer for new steps.
        source = {"source": 0} if isinstance(replay.buffer, jxr.Mixed) else {}
        figures |= _counters(replay.size(**source), replay.stats(**source))
        by_seed.append(figures)
    names = dict.fromkeys(name for figures in by_seed for name in figures)
    return {name: np.array([figures.get(name, np.nan) for figures in by_seed]) for name in names}


def _counters(size: ArrayLike, stats: jxr.Stats) -> Figures:
    counts = {"size": size, **vars(stats)}
    return {f"buffer_{name}": np.asarray(count, np.int64) for name, count in counts.items()}


_Probed = tuple[dict[str, jax.Array], jax.Array, jxr.Stats]


@typed_jit()
def _probe(trainer: OnlineTrainer | OfflineTrainer, runs: Run) -> _Probed:
    """Returns the agent's figures on a new batch, and the buffer's size and statistics."""

    def probe(run: Run) -> _Probed:
        batch = trainer.buffer.sample(run.buffer_state, run.key, trainer.batch_size)
        figures = _measure(trainer.agent, run.agent_state, jax.random.fold_in(run.key, 0), batch)
        buffer, state = trainer.buffer, run.buffer_state
        if isinstance(buffer, jxr.Mixed):  # The counters are those of the buffer for new steps.
            buffer, state = buffer.buffers[0], state[0]
        return figures, buffer.size(state), buffer.stats(state)

    return jax.vmap(probe)(runs)


@jax.jit
def _measure(
    agent: Agent, state: AgentState, key: jax.Array, batch: jxr.Batch
) -> dict[str, jax.Array]:
    if not isinstance(agent, SupportsMeasure):
        return {}
    return agent.measure(state, key, batch.data, batch.valid.astype(jnp.float32))


def _mean_loss(agent: SupportsLosses, params: Params, steps: HeldOut) -> np.ndarray:
    """Returns each seed's mean loss over the steps, or over evenly spaced ones if they are many."""
    total = len(steps.action)
    rows = np.linspace(0, total - 1, min(total, _MOST_HELD_OUT_ROWS)).round().astype(int)
    size = min(len(rows), _ROWS_AT_ONCE)
    losses = []
    for start in range(0, len(rows), size):
        # The last chunk is padded, so that one program serves all.
        chunk = np.resize(rows[start : start + size], size)
        losses.append(_losses(agent, params, tree_index(steps, chunk)))
    return np.hstack(losses)[:, : len(rows)].mean(axis=1, dtype=np.float64)


@jax.jit
def _losses(agent: SupportsLosses, params: Params, steps: HeldOut) -> jax.Array:
    return jax.vmap(agent.losses, in_axes=(0, None))(params, steps)
