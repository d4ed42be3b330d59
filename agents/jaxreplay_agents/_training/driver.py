"""Drives a training loop from the host, in chunks: progress, measurements and Ctrl-C."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxreplay as jxr
from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._training.curve import Best, Curve, Point, figures_on_device, figures_on_host
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Metrics, Run

Trainer = OnlineTrainer | GymnasiumTrainer | OfflineTrainer

# So many iterations are few enough to answer Ctrl-C, and enough to hide the cost of a call.
_LONGEST_CHUNK = 250


class Progress(NamedTuple):
    """All that the rest of a run depends on, for each of its seeds.

    Attributes:
        runs: Every array leads with [seeds]. In Gymnasium, the buffers and episodes are lists.
        points: The learning curve so far.
        sums: The metrics summed since the last point, as float64[seeds].
        best: An online run has these from its first point on. An offline run keeps none.
        batches: In Gymnasium, each seed's latest batch. No checkpoint needs them.
    """

    runs: Run
    points: list[Point]
    sums: Metrics
    best: Best | None = None
    batches: Sequence[jxr.Batch | None] = ()

    @classmethod
    def start(cls, runs: Sequence[Run]) -> "Progress":
        """Returns the progress of new runs, one for each seed."""
        sums = Metrics._make(np.zeros((len(Metrics._fields), len(runs))))
        return cls(_stack(runs), [], sums)

    @property
    def done(self) -> int:
        """Returns how many iterations the run has made."""
        return int(np.asarray(self.runs.iteration)[0])


def drive(trainer: Trainer, progress: Progress, curve: Curve, *, bar: bool) -> Iterator[Progress]:
    """Yields the progress after each chunk of the run. A chunk donates the last one's runs."""
    total = trainer.iterations
    steps_per_iteration = _steps_per_iteration(trainer)
    chunk = _chunk_length(total, curve.points)

    def points_due(iterations: int) -> int:
        return iterations * curve.points // total

    with tqdm(
        total=total * steps_per_iteration,
        initial=progress.done * steps_per_iteration,
        unit="step",
        unit_scale=total * steps_per_iteration >= 1000,
        disable=not bar,
    ) as progress_bar:
        while progress.done < total:
            before = progress.done
            runs, metrics, batches = _advance(trainer, progress.runs, min(chunk, total - before))
            sums = _add_metrics(progress.sums, metrics)
            progress = progress._replace(runs=runs, sums=sums, batches=batches)
            progress_bar.update((progress.done - before) * steps_per_iteration)
            if not np.isfinite(sums.loss).all():
                raise InputError(
                    f"the loss overflowed by step {progress.done * steps_per_iteration:,}. "
                    f"Scale the rewards and observations down."
                )
            if points_due(progress.done) > points_due(before):
                progress = with_point(trainer, progress, curve)
                progress_bar.set_postfix_str(_headline(progress.points[-1]))
            yield progress


def with_point(trainer: Trainer, progress: Progress, curve: Curve) -> Progress:
    """Returns the same progress, with a point for where it stands."""
    runs, points, sums, best, batches = progress
    step = progress.done * _steps_per_iteration(trainer)
    if points and points[-1].step == step:
        return progress
    params = jax.tree.map(np.array, runs.params)  # The next chunk donates the originals.
    figures = curve.scores(trainer.agent, params, sums)
    if isinstance(trainer, GymnasiumTrainer):
        figures |= figures_on_host(trainer.agent, runs, batches)
    else:
        figures |= figures_on_device(trainer, runs)
    point = Point(step, figures)
    # Choosing by the environment would make an offline result depend on more than the log.
    if not isinstance(trainer, OfflineTrainer):
        best = Best.of(best, point, params)
    sums = jax.tree.map(np.zeros_like, sums)
    return Progress(runs, [*points, point], sums, best)


def _headline(point: Point) -> str:
    """Returns the one figure that the progress bar shows."""
    score = np.median(point.figures["greedy_return"])
    if np.isnan(score):
        return f"loss {np.median(point.figures['loss']):.3g}"
    return f"return {score:.1f}"


def _add_metrics(sums: Metrics, chunk: Metrics) -> Metrics:
    """Returns the sums, plus a chunk's metrics of shape [seeds, iterations]."""

    def add(total: np.ndarray, by_iteration: np.ndarray) -> np.ndarray:
        return total + np.sum(by_iteration, axis=1, dtype=np.float64)

    return jax.tree.map(add, sums, jax.device_get(chunk))


def _advance(
    trainer: Trainer, runs: Run, iterations: int
) -> tuple[Run, Metrics, Sequence[jxr.Batch | None]]:
    """Returns every seed's run one chunk later, its metrics, and in Gymnasium its last batch."""
    if not isinstance(trainer, GymnasiumTrainer):
        runs, metrics = _advance_together(trainer, runs, iterations)
        return runs, metrics, ()

    results = []
    for seed, (replay, episodes) in enumerate(zip(runs.buffer_state, runs.episodes, strict=True)):
        run = tree_index(arrays_of(runs), seed)
        run = run._replace(buffer_state=replay, episodes=episodes)
        results.append(trainer._advance(run, iterations))
    new_runs, metrics_by_seed, batches = zip(*results, strict=True)
    metrics = jax.tree.map(lambda *seeds: np.stack(seeds), *metrics_by_seed)
    return _stack(new_runs), metrics, batches


@typed_jit("iterations", donate="runs")
def _advance_together(trainer: Trainer, runs: Run, iterations: int) -> tuple[Run, Metrics]:
    return jax.vmap(lambda run: trainer.advance(run, iterations))(runs)


def arrays_of(run: Run) -> Run:
    """Returns a run in Gymnasium without the two objects that live on the host."""
    return run._replace(buffer_state=None, episodes=None)


def _stack(runs: Sequence[Run]) -> Run:
    """Returns the seeds' runs as one, in the form of `Progress.runs`."""
    if not isinstance(runs[0].buffer_state, jxr.Stateful):
        return _stack_arrays(runs)
    replays = [run.buffer_state for run in runs]
    episodes = [run.episodes for run in runs]
    stacked = _stack_arrays([arrays_of(run) for run in runs])
    return stacked._replace(buffer_state=replays, episodes=episodes)


@jax.jit
def _stack_arrays(runs: Sequence[Run]) -> Run:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)


def _steps_per_iteration(trainer: Trainer) -> int:
    return 1 if isinstance(trainer, OfflineTrainer) else trainer.num_envs


def _chunk_length(total: int, points: int) -> int:
    """Returns how many iterations to make in each call, for a curve of so many points."""
    longest = min(_LONGEST_CHUNK, max(1, total // points))
    # A length that divides the run spares the compilation of a shorter last chunk.
    for length in range(longest, longest // 4, -1):
        if total % length == 0:
            return length
    return longest
