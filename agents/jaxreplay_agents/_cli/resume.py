"""A run's checkpoint: all that it needs to end as if it had never stopped."""

import contextlib
import re
import shutil
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.errors import as_input_error
from jaxreplay_agents._cli import old_runs
from jaxreplay_agents._cli.record import CHECKPOINT, STARTED, VERSION, Record
from jaxreplay_agents._training.curve import Best, Point
from jaxreplay_agents._training.driver import Progress, Trainer, arrays_of
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.run import Run

_OTHER_SEEDS = "checkpoint-seeds"


class Checkpoints:
    """Saves and loads the run that `record` describes. `example` is for loading its buffer."""

    def __init__(self, folder: Path, trainer: Trainer, record: Record, example: Any) -> None:
        self._folder, self._path = folder, folder / CHECKPOINT
        self._trainer, self._record, self._example = trainer, record, example
        self._saved_at = time.monotonic()

    def save(self, progress: Progress, *, unless_within: float = 0) -> None:
        if time.monotonic() - self._saved_at < unless_within:
            return
        record = self._record._replace(
            done=progress.done,
            finished=progress.done == self._trainer.iterations,
            points=[_as_json(point) for point in progress.points],
        )
        extras = {
            "note": record.to_json(),
            "run": self._as_extra(progress.runs),
            "sums": progress.sums,
            "best": progress.best,
        }
        states, written = progress.runs.buffer_state, []
        if isinstance(self._trainer, GymnasiumTrainer):
            # The first seed's goes last, with the extras. Until then, the checkpoint before stands.
            for seed, replay in reversed(list(enumerate(states))):
                written.append(self._replay_path(seed, progress.done))
                replay.save(written[-1], extras={} if seed else extras)
        else:
            jxr.save(self._path, self._trainer.buffer, states, extras=extras)
        self._remove_outdated(written)
        self._saved_at = time.monotonic()

    def load(self, saved: Record, fresh: Progress, smaller_buffer: Any) -> Progress:
        """Returns the saved progress. It takes over the memory of `fresh`'s buffers.

        Args:
            smaller_buffer: The buffer that was saved, if the trainer's has grown since.
        """
        like = {"run": self._as_extra(fresh.runs), "sums": fresh.sums}
        with as_input_error():
            points, best = self._load_curve(saved, fresh.runs.params)
            extras = jxr.saving.load_extras(self._path, like)
            if isinstance(self._trainer, GymnasiumTrainer):
                runs = self._load_on_host(fresh.runs, extras["run"], saved.done, smaller_buffer)
            else:
                for leaf in jax.tree.leaves(fresh.runs.buffer_state):
                    leaf.delete()
                runs = extras["run"]._replace(buffer_state=self._load_states(smaller_buffer))
        return Progress(runs, points, extras["sums"], best)

    def _load_curve(self, saved: Record, params: Any) -> tuple[list[Point], Best | None]:
        keeps_best = not isinstance(self._trainer, OfflineTrainer)
        if saved.version != VERSION:
            points, best = old_runs.load_points(self._path, saved.points, params)
            return points, best if keeps_best else None
        points = [_from_json(point) for point in saved.points]
        if not (points and keeps_best):
            return points, None
        like = Best.of(None, points[0], jax.device_get(params))
        return points, jxr.saving.load_extras(self._path, {"best": like})["best"]

    def _load_states(self, smaller_buffer: Any) -> Any:
        if smaller_buffer is None:
            return jxr.load(self._path, self._trainer.buffer, self._example)
        states = jxr.load(self._path, smaller_buffer, self._example)
        return jax.vmap(lambda state: self._grown(smaller_buffer, state))(states)

    def _load_on_host(self, fresh: Run, saved: Run, done: Any, smaller_buffer: Any) -> Run:
        lost = 0
        for seed, replay in enumerate(fresh.buffer_state):
            path = self._replay_path(seed, done)
            if smaller_buffer is None:
                replay.load(path)
            else:
                state = jxr.load(path, smaller_buffer, self._example)
                replay.state = self._grown(smaller_buffer, state)
            lost += fresh.episodes[seed].restore(saved.episodes[seed]).sum()
        if lost:
            print(f"Episodes that did not repeat from their seeds, and so begin anew: {lost}.")
        return saved._replace(buffer_state=fresh.buffer_state, episodes=fresh.episodes)

    def _grown(self, smaller: Any, state: Any) -> Any:
        buffer = self._trainer.buffer
        if not isinstance(buffer, jxr.Mixed):
            return jxr.resize(smaller, state, buffer)
        live, logged = state
        return jxr.resize(smaller.buffers[0], live, buffer.buffers[0]), logged

    def _as_extra(self, runs: Run) -> Run:
        if isinstance(self._trainer, GymnasiumTrainer):
            return arrays_of(runs)._replace(episodes=[each.snapshot() for each in runs.episodes])
        return runs._replace(buffer_state=None)

    def _replay_path(self, seed: int, done: int) -> Path:
        return self._folder / _OTHER_SEEDS / f"{seed}-at-{done}" if seed else self._path

    def _remove_outdated(self, current: list[Path]) -> None:
        (self._folder / STARTED).unlink(missing_ok=True)
        for path in (self._folder / _OTHER_SEEDS).glob("*"):
            if re.fullmatch(r"\d+-at-\d+", path.name) and path not in current:
                shutil.rmtree(path)
        with contextlib.suppress(OSError):  # It is absent, or still in use.
            (self._folder / _OTHER_SEEDS).rmdir()


def _as_json(point: Point) -> dict[str, Any]:
    figures = {name: values.tolist() for name, values in point.figures.items()}
    return {"step": point.step, "figures": figures}


def _from_json(point: dict[str, Any]) -> Point:
    figures = {name: np.array(values) for name, values in point["figures"].items()}
    return Point(point["step"], figures)
