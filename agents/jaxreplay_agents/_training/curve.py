"""What is measured at each point of a learning curve, and the best parameters among them."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._learners.agent import Agent, Measuring
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Run

Figures = dict[str, np.ndarray]  # By name, [seeds]. NaN is no measurement.

_ROWS_AT_ONCE = 256
_MOST_HELD_OUT_ROWS = 16_384


class Point(NamedTuple):
    step: int
    figures: Figures


class Best(NamedTuple):
    """Each seed's parameters from its point of highest greedy return, the latest on a tie."""

    params: Any  # Every array leads with [seeds].
    step: np.ndarray  # int64[seeds]
    greedy_return: np.ndarray  # float64[seeds]

    @classmethod
    def of(cls, earlier: "Best | None", point: Point, params: Any) -> "Best":
        score = point.figures["greedy_return"]
        latest = cls(params, np.full(len(score), point.step, np.int64), score)
        if earlier is None:
            return latest
        earlier_is_better = earlier.greedy_return > score

        def choose(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.where(np.expand_dims(earlier_is_better, tuple(range(1, new.ndim))), old, new)

        return jax.tree.map(choose, earlier, latest)


class Curve(NamedTuple):
    """How a run is measured."""

    points: int = 20
    evaluator: Evaluator | None = None  # Without one, no point has a `greedy_return`.
    episodes: int = 20  # For each point.
    held_out: jxr.Step | None = None  # Steps for a `holdout_loss`, by the agent's `losses`.

    def scores(self, agent: Agent, params: Any, sums: Any) -> Figures:
        """Returns a point's scores, given the `Metrics` summed since the last point."""
        with np.errstate(invalid="ignore"):
            scores = {
                "greedy_return": np.full_like(sums.loss, np.nan),
                "training_return": sums.total_return / sums.episodes,
                "loss": sums.loss / sums.learned,
            }
        if self.evaluator is not None:
            returns = self.evaluator.mean_returns(agent, params, self.episodes, final=False)
            scores["greedy_return"] = returns
        if self.held_out is not None:
            scores["holdout_loss"] = _mean_loss(agent, params, self.held_out)
        return scores


def figures_on_device(trainer: OnlineTrainer | OfflineTrainer, runs: Run) -> Figures:
    """Returns the agent's figures on a fresh batch, and the buffer's counters."""
    figures, size, stats = jax.device_get(_probe(trainer, runs))
    return figures | _counters(size, stats)


def figures_on_host(agent: Agent, runs: Run, batches: Sequence[Any] | None) -> Figures:
    """Returns the agent's figures on each seed's latest batch, if any, and the counters."""
    seeds = []
    for seed, replay in enumerate(runs.buffer_state):
        figures = {}
        if batches and batches[seed] is not None:
            state, key = jax.tree.map(operator.itemgetter(seed), (runs.agent_state, runs.key))
            figures = _measure(agent, state, key, batches[seed])
        live = {"source": 0} if isinstance(replay.buffer, jxr.Mixed) else {}
        seeds.append(figures | _counters(replay.size(**live), replay.stats(**live)))
    names = dict.fromkeys(name for figures in seeds for name in figures)
    return {name: np.array([figures.get(name, np.nan) for figures in seeds]) for name in names}


def _counters(size: Any, stats: jxr.Stats) -> Figures:
    counts = {"size": size, **vars(stats)}
    return {f"buffer_{name}": np.asarray(count, np.int64) for name, count in counts.items()}


@jax.jit
def _probe(trainer: OnlineTrainer | OfflineTrainer, runs: Run) -> Any:
    def probe(run: Run) -> Any:
        buffer, state = trainer.buffer, run.buffer_state
        batch = buffer.sample(state, run.key, trainer.batch_size)
        figures = _measure(trainer.agent, run.agent_state, jax.random.fold_in(run.key, 0), batch)
        if isinstance(buffer, jxr.Mixed):  # The counters are those of the buffer for new steps.
            buffer, state = buffer.buffers[0], state[0]
        return figures, buffer.size(state), buffer.stats(state)

    return jax.vmap(probe)(runs)


@jax.jit
def _measure(agent: Agent, state: Any, key: jax.Array, batch: jxr.Batch) -> dict[str, jax.Array]:
    if not isinstance(agent, Measuring):
        return {}
    return agent.measure(state, key, batch.data, batch.valid.astype(jnp.float32))


def _mean_loss(agent: Agent, params: Any, steps: jxr.Step) -> np.ndarray:
    """Returns each seed's mean loss over the steps, or over evenly spaced ones if they are many."""
    total = len(steps.reward)
    rows = np.linspace(0, total - 1, min(total, _MOST_HELD_OUT_ROWS)).round().astype(int)
    size = min(len(rows), _ROWS_AT_ONCE)
    losses = []
    for start in range(0, len(rows), size):
        filled = np.resize(rows[start : start + size], size)  # So that one program serves all.
        losses.append(_losses(agent, params, jax.tree.map(operator.itemgetter(filled), steps)))
    return np.hstack(losses)[:, : len(rows)].mean(axis=1, dtype=np.float64)


@jax.jit
def _losses(agent: Any, params: Any, steps: jxr.Step) -> jax.Array:
    return jax.vmap(agent.losses, (0, None))(params, steps)
