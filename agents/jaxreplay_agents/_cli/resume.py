"""A run's checkpoint: all that it needs to end as if it had never stopped."""

import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._training.driver import Point, Progress, Trainer

CHECKPOINT = "checkpoint"


class Checkpoints:
    """`settings` are the flags that decide the run's result, each with its value."""

    def __init__(self, folder: Path, trainer: Trainer, settings: dict[str, Any]) -> None:
        self._path, self._trainer, self._settings = folder / CHECKPOINT, trainer, settings
        self._saved_at = time.monotonic()

    def save(self, progress: Progress, *, unless_within: float = 0) -> None:
        if time.monotonic() - self._saved_at < unless_within:
            return
        runs, points, sums = progress
        note = {"settings": self._settings, "points": len(points)}
        note["finished"] = progress.done == self._trainer.iterations
        extras = {"note": json.dumps(note), "run": runs._replace(buffer_state=None), "sums": sums}
        if points:
            extras["points"] = jax.tree.map(lambda *each: np.stack(each), *points)
        jxr.save(self._path, self._trainer.buffer, runs.buffer_state, extras=extras)
        self._saved_at = time.monotonic()

    def refuse_to_replace_unfinished(self) -> None:
        if (note := _note(self._path)) and not note["finished"]:
            raise InputError(
                f"{self._path.parent} holds an unfinished run. Pass --resume to go on with it, or "
                f"delete {self._path} to start anew."
            )

    def load(self, fresh: Progress, example: Any) -> Progress | None:
        """The saved progress, if there is any. It takes over the memory of `fresh`'s buffers."""
        if not (note := _note(self._path)):
            return None
        for flag, value in self._settings.items():
            if flag not in note["settings"]:
                raise InputError(
                    f"the run in {self._path.parent} began in a release that did not know {flag}, "
                    f"so it cannot go on. Delete {self._path} to start anew."
                )
            if (before := note["settings"][flag]) != value:
                raise InputError(
                    f"the run in {self._path.parent} had {flag} {before}, and this one has "
                    f"{value}. Resume it with the same flags and files."
                )
        for leaf in jax.tree.leaves(fresh.runs.buffer_state):
            leaf.delete()
        like = {"run": fresh.runs._replace(buffer_state=None), "sums": fresh.sums}
        if count := note["points"]:
            point = Point(0, fresh.runs.params, *[fresh.sums.loss] * 3)
            like["points"] = jax.tree.map(lambda leaf: np.stack([leaf] * count), point)
        with as_input_error():
            extras = jxr.saving.load_extras(self._path, like)
            state = jxr.load(self._path, self._trainer.buffer, example)
        points = [jax.tree.map(lambda each, i=i: each[i], extras["points"]) for i in range(count)]
        points = [point._replace(step=int(point.step)) for point in points]
        return Progress(extras["run"]._replace(buffer_state=state), points, extras["sums"])


def began_without(folder: Path, flag: str) -> bool:
    """Whether the folder has a run whose settings lack this one."""
    note = _note(folder / CHECKPOINT)
    return note is not None and flag not in note["settings"]


def _note(path: Path) -> dict[str, Any] | None:
    try:
        with as_input_error():
            return json.loads(jxr.saving.load_extras(path, {"note": ""})["note"])
    except FileNotFoundError:
        return None
