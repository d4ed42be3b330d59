"""Drives a training loop from the host, in chunks: progress, measurements and Ctrl-C."""

import contextlib
import functools
import operator
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._envs.vector import VectorEpisodes
from jaxreplay_agents._training.evaluators import Evaluator, of_seed
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Metrics, Run

Trainer = OnlineTrainer | GymnasiumTrainer | OfflineTrainer

_POINTS = 20
_LONGEST_CHUNK = 250  # Iterations: short enough to answer Ctrl-C, long enough to hide dispatch.


class Point(NamedTuple):
    """One point of the learning curve. Arrays lead with [seeds], and NaN is no measurement."""

    step: int
    params: Any
    greedy_return: np.ndarray
    training_return: np.ndarray  # The mean since the previous point.
    loss: np.ndarray  # The same.


class Progress(NamedTuple):
    """All that the rest of a run depends on."""

    runs: Run  # Every array leads with [seeds]. On the host, buffers and episodes are lists.
    points: list[Point]
    sums: Any  # `Metrics` of float64[seeds], since the last point.

    @classmethod
    def start(cls, runs: Sequence[Run]) -> "Progress":
        sums = Metrics._make(np.zeros((len(Metrics._fields), len(runs))))
        return cls(_stack(runs), [], sums)

    @property
    def done(self) -> int:
        """How many iterations it has made."""
        return int(np.asarray(self.runs.iteration)[0])


def keep(points: Sequence[Point], *, best: bool) -> tuple[Any, list[int]]:
    """Each seed's parameters from its last point, or its latest best one; and that point's step."""
    returns = np.stack([point.greedy_return for point in points])
    from_end = returns[::-1].argmax(axis=0) if best else np.zeros(returns.shape[1], int)
    chosen = [points[-1 - back] for back in from_end]
    params = [of_seed(point.params, seed) for seed, point in enumerate(chosen)]
    return jax.tree.map(lambda *seeds: np.stack(seeds), *params), [point.step for point in chosen]


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag. In mid-chunk, they would lose the donated run."""
    interrupted = threading.Event()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda *_: interrupted.set())
            stack.callback(signal.signal, number, previous)
        yield interrupted


def drive(
    trainer: Trainer, progress: Progress, evaluator: Evaluator | None, *, bar: bool
) -> Iterator[Progress]:
    """The progress after each chunk, to the end of the run. Each chunk donates the last one's runs.

    Without an `evaluator`, no point has a `greedy_return`.
    """
    total, stride = trainer.iterations, _stride(trainer)
    chunk = _chunk_length(total)
    sizes = {"total": total * stride, "initial": progress.done * stride}
    with tqdm(**sizes, unit="step", unit_scale=True, disable=not bar) as shown:
        while (before := progress.done) < total:
            runs, metrics = _advance(trainer, progress.runs, min(chunk, total - before))
            sums = jax.tree.map(
                lambda sums, new: sums + np.sum(new, axis=1, dtype=np.float64),
                progress.sums,
                jax.device_get(metrics),
            )
            progress = Progress(runs, progress.points, sums)
            shown.update((progress.done - before) * stride)
            if not np.isfinite(sums.loss).all():
                raise InputError(
                    f"the loss overflowed by step {progress.done * stride:,}. "
                    f"Scale the rewards and observations down."
                )
            if progress.done * _POINTS // total > before * _POINTS // total:
                progress = measured(trainer, progress, evaluator)
                last = progress.points[-1]
                loss, score = np.median(last.loss), np.median(last.greedy_return)
                shown.set_postfix_str(f"return {score:.1f}" if evaluator else f"loss {loss:.3g}")
            yield progress


def measured(trainer: Trainer, progress: Progress, evaluator: Evaluator | None) -> Progress:
    """The same progress, with a point for where it stands."""
    runs, points, sums = progress
    step = progress.done * _stride(trainer)
    if points and points[-1].step == step:
        return progress
    with np.errstate(invalid="ignore"):
        training_return, loss = sums.total_return / sums.episodes, sums.loss / sums.learned
    params = jax.tree.map(np.array, runs.params)  # A copy, since the next chunk donates them.
    greedy_return = np.full_like(loss, np.nan)
    if evaluator is not None:
        episodes = evaluator.curve_episodes
        greedy_return = evaluator.mean_returns(trainer.agent, params, episodes, final=False)
    point = Point(step, params, greedy_return, training_return, loss)
    return Progress(runs, [*points, point], jax.tree.map(np.zeros_like, sums))


def _advance(trainer: Trainer, runs: Run, iterations: int) -> tuple[Run, Metrics]:
    if not isinstance(trainer, GymnasiumTrainer):
        return _advance_together(trainer, runs, iterations)
    results = []
    for seed, (replay, episodes) in enumerate(zip(runs.buffer_state, runs.episodes, strict=True)):
        run = jax.tree.map(operator.itemgetter(seed), arrays_of(runs))
        run = run._replace(buffer_state=replay, episodes=episodes)
        results.append(trainer.advance(run, iterations))
    each, metrics = zip(*results, strict=True)
    return _stack(each), jax.tree.map(lambda *seeds: np.stack(seeds), *metrics)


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


def _chunk_length(total: int) -> int:
    longest = min(_LONGEST_CHUNK, max(1, total // _POINTS))
    # A length that divides the run spares the compilation of a shorter last chunk.
    return next((n for n in range(longest, longest // 4, -1) if total % n == 0), longest)
