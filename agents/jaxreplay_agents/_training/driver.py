"""Drives a training loop from the host, in chunks: progress, measurements and Ctrl-C."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._envs.vector import VectorEpisodes
from jaxreplay_agents._training.curve import Best, Curve, Point, figures_on_device, figures_on_host
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Metrics, Run

Trainer = OnlineTrainer | GymnasiumTrainer | OfflineTrainer

_LONGEST_CHUNK = 250  # Iterations: short enough to answer Ctrl-C, long enough to hide dispatch.


class Progress(NamedTuple):
    """All that the rest of a run depends on."""

    runs: Run  # Every array leads with [seeds]. On the host, buffers and episodes are lists.
    points: list[Point]
    sums: Any  # `Metrics` of float64[seeds], since the last point.
    best: Best | None = None  # An offline run keeps none, and an online one from its first point.
    batches: Any = None  # On the host, each seed's latest. No checkpoint needs them.

    @classmethod
    def start(cls, runs: Sequence[Run]) -> "Progress":
        sums = Metrics._make(np.zeros((len(Metrics._fields), len(runs))))
        return cls(_stack(runs), [], sums)

    @property
    def done(self) -> int:
        """How many iterations it has made."""
        return int(np.asarray(self.runs.iteration)[0])


def drive(trainer: Trainer, progress: Progress, curve: Curve, *, bar: bool) -> Iterator[Progress]:
    """Yields the progress after each chunk of the run. A chunk donates the last one's runs."""
    total, stride = trainer.iterations, _stride(trainer)
    chunk = _chunk_length(total, curve.points)
    sizes = {"total": total * stride, "initial": progress.done * stride}
    with tqdm(**sizes, unit="step", unit_scale=total * stride >= 1000, disable=not bar) as shown:
        while (before := progress.done) < total:
            runs, metrics, batches = _advance(trainer, progress.runs, min(chunk, total - before))
            sums = jax.tree.map(
                lambda sums, new: sums + np.sum(new, axis=1, dtype=np.float64),
                progress.sums,
                jax.device_get(metrics),
            )
            progress = progress._replace(runs=runs, sums=sums, batches=batches)
            shown.update((progress.done - before) * stride)
            if not np.isfinite(sums.loss).all():
                raise InputError(
                    f"the loss overflowed by step {progress.done * stride:,}. "
                    f"Scale the rewards and observations down."
                )
            if progress.done * curve.points // total > before * curve.points // total:
                progress = measured(trainer, progress, curve)
                shown.set_postfix_str(_headline(progress.points[-1]))
            yield progress


def measured(trainer: Trainer, progress: Progress, curve: Curve) -> Progress:
    """Returns the same progress, with a point for where it stands."""
    runs, points, sums, best, batches = progress
    step = progress.done * _stride(trainer)
    if points and points[-1].step == step:
        return progress
    params = jax.tree.map(np.array, runs.params)  # A copy, since the next chunk donates them.
    figures = curve.scores(trainer.agent, params, sums)
    if isinstance(trainer, GymnasiumTrainer):
        figures |= figures_on_host(trainer.agent, runs, batches)
    else:
        figures |= figures_on_device(trainer, runs)
    point = Point(step, figures)
    # Choosing by the environment would make an offline result depend on more than the log.
    if not isinstance(trainer, OfflineTrainer):
        best = Best.of(best, point, params)
    return Progress(runs, [*points, point], jax.tree.map(np.zeros_like, sums), best)


def _headline(point: Point) -> str:
    score = np.median(point.figures["greedy_return"])
    if np.isnan(score):
        return f"loss {np.median(point.figures['loss']):.3g}"
    return f"return {score:.1f}"


def _advance(trainer: Trainer, runs: Run, iterations: int) -> tuple[Run, Metrics, Any]:
    if not isinstance(trainer, GymnasiumTrainer):
        runs, together = _advance_together(trainer, runs, iterations)
        return runs, together, None
    results = []
    for seed, (replay, episodes) in enumerate(zip(runs.buffer_state, runs.episodes, strict=True)):
        run = jax.tree.map(operator.itemgetter(seed), arrays_of(runs))
        run = run._replace(buffer_state=replay, episodes=episodes)
        results.append(trainer._advance(run, iterations))
    each, metrics, batches = zip(*results, strict=True)
    return _stack(each), jax.tree.map(lambda *seeds: np.stack(seeds), *metrics), batches


@functools.partial(jax.jit, static_argnames="iterations", donate_argnames="runs")
def _advance_together(trainer: Trainer, runs: Run, iterations: int) -> tuple[Run, Metrics]:
    return jax.vmap(lambda run: trainer.advance(run, iterations))(runs)


def arrays_of(run: Run) -> Run:
    """A run on the host, without the two objects that live there."""
    return run._replace(buffer_state=None, episodes=None)


def _stack(runs: Sequence[Run]) -> Run:
    if not isinstance(runs[0].episodes, VectorEpisodes):
        return _stack_arrays(runs)
    replays, episodes = [run.buffer_state for run in runs], [run.episodes for run in runs]
    stacked = _stack_arrays([arrays_of(run) for run in runs])
    return stacked._replace(buffer_state=replays, episodes=episodes)


@jax.jit
def _stack_arrays(runs: Sequence[Run]) -> Run:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)


def _stride(trainer: Trainer) -> int:
    return 1 if isinstance(trainer, OfflineTrainer) else trainer.num_envs


def _chunk_length(total: int, points: int) -> int:
    longest = min(_LONGEST_CHUNK, max(1, total // points))
    # A length that divides the run spares the compilation of a shorter last chunk.
    return next((n for n in range(longest, longest // 4, -1) if total % n == 0), longest)
