"""A run's checkpoint: all that it needs to end as if it had never stopped."""

import json
import re
import shutil
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._training.driver import Point, Progress, Trainer, arrays_of
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.run import Run

CHECKPOINT, _OTHER_SEEDS = "checkpoint", "checkpoint-seeds"
LOG, HOSTED = "a log with checksum", "its environments in Gymnasium:"
_OTHER_READING = (
    " If they are the same, the release that began it read the log differently: finish the run "
    "with that release, or start anew."
)


class Checkpoints:
    """`flags` and `settings` together decide the run's result."""

    def __init__(
        self, folder: Path, trainer: Trainer, flags: dict[str, Any], settings: Settings
    ) -> None:
        self._path, self._trainer = folder / CHECKPOINT, trainer
        # As they come back from JSON, to be compared.
        self._about = json.loads(json.dumps({"settings": flags, "hyperparameters": settings}))
        self._saved_at = time.monotonic()

    def save(self, progress: Progress, *, unless_within: float = 0) -> None:
        if time.monotonic() - self._saved_at < unless_within:
            return
        runs, points, sums = progress
        note = self._about | {"points": len(points), "done": progress.done}
        note["finished"] = progress.done == self._trainer.iterations
        extras = {"note": json.dumps(note), "run": self._as_extra(runs), "sums": sums}
        if points:
            extras["points"] = jax.tree.map(lambda *each: np.stack(each), *points)
        if isinstance(self._trainer, GymnasiumTrainer):
            self._save_replays(runs.buffer_state, progress.done, extras)
        else:
            jxr.save(self._path, self._trainer.buffer, runs.buffer_state, extras=extras)
        self._saved_at = time.monotonic()

    def refuse_to_replace_unfinished(self) -> None:
        if (note := _note(self._path)) and not note["finished"]:
            raise InputError(
                f"{self._path.parent} holds an unfinished run. Pass --resume to go on with it, or "
                f"delete {self._path} to start anew."
            )

    def refuse_another_run(self) -> None:
        if not (note := _note(self._path)):
            return
        # A run from before `train` took an agent had the default one.
        default = "td3bc" if "bc_weight" in self._about["hyperparameters"] else "dqn"
        began = self._about["hyperparameters"] | {"--agent": default, LOG: None, HOSTED: False}
        began |= note["settings"] | note.get("hyperparameters", {})
        for name, value in (self._about["settings"] | self._about["hyperparameters"]).items():
            if name not in began:
                raise InputError(
                    f"the run in {self._path.parent} began in a release that did not know {name}, "
                    f"so it cannot go on. Delete {self._path} to start anew."
                )
            if began[name] != value:
                other_log = name == LOG and began[name] and value
                raise InputError(
                    f"the run in {self._path.parent} had {name} {began[name]}, and this one has "
                    f"{value}. Resume it with the same flags and files."
                    + (_OTHER_READING if other_log else "")
                )

    def load(self, fresh: Progress, example: Any) -> Progress | None:
        """The saved progress, if there is any. It takes over the memory of `fresh`'s buffers."""
        if not (note := _note(self._path)):
            return None
        like = {"run": self._as_extra(fresh.runs), "sums": fresh.sums}
        if count := note["points"]:
            point = Point(0, fresh.runs.params, *[fresh.sums.loss] * 3)
            like["points"] = jax.tree.map(lambda leaf: np.stack([leaf] * count), point)
        with as_input_error():
            extras = jxr.saving.load_extras(self._path, like)
            if isinstance(self._trainer, GymnasiumTrainer):
                runs = self._load_on_host(fresh.runs, extras["run"], note["done"])
            else:
                for leaf in jax.tree.leaves(fresh.runs.buffer_state):
                    leaf.delete()
                state = jxr.load(self._path, self._trainer.buffer, example)
                runs = extras["run"]._replace(buffer_state=state)
        points = [jax.tree.map(lambda each, i=i: each[i], extras["points"]) for i in range(count)]
        points = [point._replace(step=int(point.step)) for point in points]
        return Progress(runs, points, extras["sums"])

    def _as_extra(self, runs: Run) -> Run:
        if isinstance(self._trainer, GymnasiumTrainer):
            return arrays_of(runs)._replace(episodes=[each.snapshot() for each in runs.episodes])
        return runs._replace(buffer_state=None)

    def _replay_path(self, seed: int, done: int) -> Path:
        return self._path.with_name(_OTHER_SEEDS) / f"{seed}-at-{done}" if seed else self._path

    def _save_replays(self, replays: list[Any], done: int, extras: dict[str, Any]) -> None:
        """Seed 0's goes last, with the extras. Until it is whole, the checkpoint before stands."""
        for seed, replay in reversed(list(enumerate(replays))):
            replay.save(self._replay_path(seed, done), extras={} if seed else extras)
        for path in self._path.with_name(_OTHER_SEEDS).glob("*"):
            if re.fullmatch(rf"\d+-at-(?!{done}$)\d+", path.name):
                shutil.rmtree(path)

    def _load_on_host(self, fresh: Run, saved: Run, done: int) -> Run:
        lost = 0
        for seed, replay in enumerate(fresh.buffer_state):
            replay.load(self._replay_path(seed, done))
            lost += fresh.episodes[seed].restore(saved.episodes[seed]).sum()
        if lost:
            print(f"Episodes that did not repeat from their seeds, and so begin anew: {lost}.")
        return saved._replace(buffer_state=fresh.buffer_state, episodes=fresh.episodes)


def begun_with(folder: Path) -> tuple[dict[str, Any], Settings]:
    """The flags and the settings of the folder's run. Both are empty if it has none."""
    if not (note := _note(folder / CHECKPOINT)):
        return {}, {}
    return note["settings"], note.get("hyperparameters", {})


def _note(path: Path) -> dict[str, Any] | None:
    try:
        with as_input_error():
            return json.loads(jxr.saving.load_extras(path, {"note": ""})["note"])
    except FileNotFoundError:
        return None
