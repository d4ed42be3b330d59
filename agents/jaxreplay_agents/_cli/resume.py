"""A run's checkpoint: all that it needs to end as if it had never stopped."""

import argparse
import contextlib
import json
import re
import shutil
import time
from pathlib import Path

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import JsonObject, Params, ReplayBuffer, ReplayState
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli import migration, outputs
from jaxreplay_agents._cli.record import CHECKPOINT, STARTED, Record, read_note
from jaxreplay_agents._training.curve import Best, Point
from jaxreplay_agents._training.driver import Progress, Trainer, arrays_of
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.run import Run

# In Gymnasium each seed has a buffer of its own. This folder has those after the first seed's.
_OTHER_SEEDS = "checkpoint-seeds"


def find_resumed(args: argparse.Namespace, folder_name: str | None) -> Record | None:
    """Returns the record that `--resume` goes on from. Without `--out`, it sets that too."""
    if not args.resume:
        return None
    if args.out is None and folder_name is not None:
        args.out = outputs.latest_folder(folder_name)
    return read_record(args.out) if args.out else None


def read_record(folder: Path) -> Record | None:
    """Returns the record of the latest run that began in this folder, if there is one."""
    started = folder / STARTED
    if not started.is_file():
        return checkpoint_record(folder)
    try:
        return Record(**json.loads(started.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{started} is not from a jaxreplay run. Move it, or pass another --out."
        ) from error


def checkpoint_record(folder: Path) -> Record | None:
    """Returns the record in this folder's checkpoint, if there is one."""
    try:
        note = read_note(folder / CHECKPOINT)
    except FileNotFoundError:
        return None
    return migration.record_from_note(note, folder)


class Checkpoints:
    """Saves and loads the run that `record` describes. `example` is for loading its buffer."""

    def __init__(self, folder: Path, trainer: Trainer, record: Record, example: PyTree) -> None:
        self._folder = folder
        self._path = folder / CHECKPOINT
        self._trainer = trainer
        self._record = record
        self._example = example
        self._saved_at = time.monotonic()

    def save(self, progress: Progress, *, unless_within: float = 0) -> None:
        """Saves the run, unless the last save was fewer than `unless_within` seconds ago."""
        if time.monotonic() - self._saved_at < unless_within:
            return
        record = self._record._replace(
            done=progress.done,
            finished=progress.done == self._trainer.iterations,
            points=[_as_json(point) for point in progress.points],
        )
        extras = {
            "note": record.to_json(),
            "run": self._without_buffers(progress.runs),
            "sums": progress.sums,
            "best": progress.best,
        }
        written = []
        if isinstance(self._trainer, GymnasiumTrainer):
            # The first seed's goes last, with the extras. Until then, the checkpoint before stands.
            for seed, replay in reversed(list(enumerate(progress.runs.buffer_state))):
                path = self._replay_path(seed, progress.done)
                replay.save(path, extras=extras if seed == 0 else {})
                written.append(path)
        else:
            jxr.save(self._path, self._trainer.buffer, progress.runs.buffer_state, extras=extras)
        self._remove_outdated(written)
        self._saved_at = time.monotonic()

    def load(self, saved: Record, fresh: Progress, smaller_buffer: ReplayBuffer | None) -> Progress:
        """Returns the saved progress. It takes over the memory of `fresh`'s buffers.

        Args:
            smaller_buffer: The buffer that was saved, if the trainer's has grown since.
        """
        example = {"run": self._without_buffers(fresh.runs), "sums": fresh.sums}
        with as_input_error():
            points, best = self._load_curve(saved, fresh.runs.params)
            extras = jxr.saving.load_extras(self._path, example)
            if isinstance(self._trainer, GymnasiumTrainer):
                runs = self._load_on_host(fresh.runs, extras["run"], saved.done, smaller_buffer)
            else:
                for leaf in jax.tree.leaves(fresh.runs.buffer_state):
                    leaf.delete()
                runs = extras["run"]._replace(buffer_state=self._load_states(smaller_buffer))
        return Progress(runs, points, extras["sums"], best)

    def _load_curve(self, saved: Record, params: Params) -> tuple[list[Point], Best | None]:
        """Returns the saved learning curve, and for an online run its best parameters."""
        keeps_best = not isinstance(self._trainer, OfflineTrainer)
        if migration.has_old_curve(saved):
            points, best = migration.load_old_curve(self._path, params)
            return points, best if keeps_best else None
        points = [_from_json(point) for point in saved.points]
        if not (points and keeps_best):
            return points, None
        example = Best.of(None, points[0], jax.device_get(params))
        return points, jxr.saving.load_extras(self._path, {"best": example})["best"]

    def _load_states(self, smaller_buffer: ReplayBuffer | None) -> ReplayState:
        """Returns every seed's buffer state, for a run in JAX."""
        if smaller_buffer is None:
            return jxr.load(self._path, self._trainer.buffer, self._example)
        states = jxr.load(self._path, smaller_buffer, self._example)
        return jax.vmap(lambda state: self._grown(smaller_buffer, state))(states)

    def _load_on_host(
        self, fresh: Run, saved: Run, done: int | None, smaller_buffer: ReplayBuffer | None
    ) -> Run:
        """Loads the buffers of `fresh`, plays its episodes again, and returns the saved runs."""
        diverged = 0
        for seed, replay in enumerate(fresh.buffer_state):
            path = self._replay_path(seed, done)
            if smaller_buffer is None:
                replay.load(path)
            else:
                state = jxr.load(path, smaller_buffer, self._example)
                replay.state = self._grown(smaller_buffer, state)
            diverged += fresh.episodes[seed].restore(saved.episodes[seed]).sum()
        if diverged:
            print(f"Episodes that did not repeat from their seeds, and so begin anew: {diverged}.")
        return saved._replace(buffer_state=fresh.buffer_state, episodes=fresh.episodes)

    def _grown(self, smaller: ReplayBuffer, state: ReplayState) -> ReplayState:
        """Returns a state of the smaller buffer as one of the trainer's. A log keeps its size."""
        buffer = self._trainer.buffer
        if isinstance(buffer, jxr.Mixed) and isinstance(smaller, jxr.Mixed):
            online, logged = state
            return jxr.resize(smaller.buffers[0], online, buffer.buffers[0]), logged
        return jxr.resize(smaller, state, buffer)

    def _without_buffers(self, runs: Run) -> Run:
        """Returns the part of the runs that is saved among the extras."""
        if isinstance(self._trainer, GymnasiumTrainer):
            return arrays_of(runs)._replace(episodes=[each.snapshot() for each in runs.episodes])
        return runs._replace(buffer_state=None)

    def _replay_path(self, seed: int, done: int | None) -> Path:
        if seed == 0:
            return self._path
        return self._folder / _OTHER_SEEDS / f"{seed}-at-{done}"

    def _remove_outdated(self, current: list[Path]) -> None:
        """Removes what the checkpoint that has just been saved makes needless."""
        (self._folder / STARTED).unlink(missing_ok=True)
        for path in (self._folder / _OTHER_SEEDS).glob("*"):
            if re.fullmatch(r"\d+-at-\d+", path.name) and path not in current:
                shutil.rmtree(path)
        with contextlib.suppress(OSError):  # It is absent, or still in use.
            (self._folder / _OTHER_SEEDS).rmdir()


def _as_json(point: Point) -> JsonObject:
    figures = {name: values.tolist() for name, values in point.figures.items()}
    return {"step": point.step, "figures": figures}


def _from_json(point: JsonObject) -> Point:
    figures = {name: np.array(values) for name, values in point["figures"].items()}
    return Point(point["step"], figures)
