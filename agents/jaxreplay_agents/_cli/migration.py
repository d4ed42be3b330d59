"""The migration of runs that earlier releases began. No other module knows their formats.

Resuming reads a run in four stages, since each needs what the one before it found. Each stage has a
function here that returns today's form:

1. `record_from_note` reads the checkpoint's note. One without a version is version 1.
2. `reading_with_checksum` reads the log by the rules that held when the run began.
3. `with_all_settings` adds the settings that were not recorded, once the spaces are known.
4. `load_old_curve` reads the learning curve, once the parameters' shapes are known.
"""

import contextlib
import itertools
import json
from pathlib import Path

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.actions import Actions, Choices
from jaxreplay_agents._base.aliases import JsonObject, Params
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._base.trees import count_rows, tree_index
from jaxreplay_agents._cli import logs, sources
from jaxreplay_agents._cli.logs import LogRequest, Reading
from jaxreplay_agents._cli.record import (
    COMMAND,
    IN_GYMNASIUM,
    LOG_CHECKSUM,
    VERSION,
    Record,
    as_stored,
    read_note,
)
from jaxreplay_agents._cli.settings import Settings, settings_of
from jaxreplay_agents._learners.recipe import RecipeFactory
from jaxreplay_agents._training.curve import Best, Point

_FIRST_VERSION = 1

# Version 1 may lack these flags.
_FLAG_DEFAULTS = {
    "--seed": 0,
    "--devices": 1,
    "--init": None,
    IN_GYMNASIUM: False,
    LOG_CHECKSUM: None,
}
_CHANNELS_FIRST_FLAG = "channel-first images"
# This is what version 1 did where there now is a setting.
_IMPLIED_SETTINGS: Settings = {
    "image_axes": [3],
    "widen_support": False,
    "actor_follows_mean": False,
    "holdout": 0.0,
}
_OFFLINE_LEARNING_RATE = 3e-3
# Today's defaults for these two shapes are the only two that version 1 had.
_VECTOR = (1,)
_SMALL_IMAGE = (8, 8, 1)
_FIGURES = ("greedy_return", "training_return", "loss")
# A robot's log had fixed limits, and no resets.
_ROBOT_OPTIONS = {"low": (0, -1), "high": (1, 1), "is_reset": lambda *_: False}


def record_from_note(note: JsonObject, folder: Path) -> Record:
    """Returns the record in a checkpoint's note. Raises if a later release wrote that."""
    if "version" in note:
        if note["version"] != VERSION:
            raise InputError(f"a later release began the run in {folder}. Upgrade jaxreplay.")
        return Record(**note)

    flags = _FLAG_DEFAULTS | note["settings"]
    return Record(
        arguments=_arguments(flags, folder),
        flags=flags,
        settings=note.get("hyperparameters", {}),
        version=_FIRST_VERSION,
        done=note.get("done", 0),
        finished=note["finished"],
    )


def _arguments(flags: JsonObject, folder: Path) -> JsonObject:
    """Returns the command's arguments, as far as the flags and the run's summary tell them."""
    arguments = {name: flags.get(f"--{name}") for name in ("env", "agent", "seeds", "devices")}
    if flags[LOG_CHECKSUM]:
        name = "files" if flags[COMMAND] == "offline" else "offline_data"
        with contextlib.suppress(OSError, ValueError, KeyError):  # Then the user names them.
            summary = json.loads((folder / "summary.json").read_bytes())
            arguments[name] = summary["log"]["files"]
    return arguments


def reading_with_checksum(checksum: str, request: LogRequest, today: Reading) -> Reading:
    """Returns the reading of the log that has a run's checksum, or `today` if none has."""
    if logs.checksum(today.log) == checksum:
        return today
    for overrides in _earlier_ways_to_read(request):
        with contextlib.suppress(ValueError):
            reading = logs.read(request, **overrides)
            if logs.checksum(reading.log) == checksum:
                note = "This run goes on reading its log as it began to. A new one would not."
                return reading._replace(notes=[*reading.notes, note])
    return today


def _earlier_ways_to_read(request: LogRequest) -> list[dict[str, object]]:
    """Returns each set of options that may repeat what an earlier release did.

    Such releases took no time limit from `--env`, read every split of robomimic, did not tell by
    the lengths why an episode ended, or assumed a robot's limits.
    """
    if sources.is_robot_log(request.files):
        return [{"robot_options": _ROBOT_OPTIONS}]
    args = request.args
    dones = [args.done] if args.done else ["truncated", None, "terminated"]
    splits = [args.split] if args.split else [None, "all"]
    return [{"done": done, "split": split} for split, done in itertools.product(splits, dones)]


def with_all_settings(
    record: Record | None, make_recipe: RecipeFactory, obs_shape: Shape, actions: Actions
) -> Record | None:
    """Returns the record with every setting of its run. The first release recorded none."""
    if record is None:
        return None
    if record.flags.get("--agent") == "bc":  # It predicted one action before it had a horizon.
        record = record._replace(settings={"horizon": 1} | record.settings)
    if record.version == VERSION:
        return record
    online = record.flags[COMMAND] == "train"
    convolved = _was_convolved_by_default(record, obs_shape, actions)
    recipe = make_recipe(_SMALL_IMAGE if convolved else _VECTOR, actions)

    steps = record.flags["--steps"]
    implied = _IMPLIED_SETTINGS | {
        "steps": steps,
        "capacity": min(recipe.capacity, steps),
        "warmup_steps": min(recipe.warmup_steps, steps // 10),
        "replay": record.flags.get("--replay"),
        "n_step": record.flags.get("--n-step"),
    }
    if convolved:
        implied["channels_first"] = record.flags.get(_CHANNELS_FIRST_FLAG, False)
    if not online:
        implied["learning_rate"] = _OFFLINE_LEARNING_RATE

    defaults = settings_of(recipe, online=online)
    settings = {name: implied.get(name, default) for name, default in defaults.items()}
    return record._replace(settings=as_stored(settings | record.settings))


def _was_convolved_by_default(record: Record, obs_shape: Shape, actions: Actions) -> bool:
    """Returns whether the run recorded no network, and the first release gave it a convolution."""
    if record.settings or not isinstance(actions, Choices):
        return False
    is_image = isinstance(obs_shape, tuple) and len(obs_shape) == 3 and min(obs_shape[:2]) >= 3
    return is_image or record.flags.get(_CHANNELS_FIRST_FLAG, False)


def has_old_curve(record: Record) -> bool:
    """Returns whether the curve is among the checkpoint's arrays, and not in its record."""
    return record.version == _FIRST_VERSION


def load_old_curve(checkpoint: Path, params: Params) -> tuple[list[Point], Best | None]:
    """Returns the curve and its best parameters. These checkpoints hold those of every point."""
    count = read_note(checkpoint)["points"]
    if not count:
        return [], None
    seeds = count_rows(params)
    example = {
        "step": np.zeros(count, int),
        "params": jax.tree.map(lambda leaf: np.empty((count, *leaf.shape), leaf.dtype), params),
        **{name: np.zeros((count, seeds)) for name in _FIGURES},
    }
    stored = jxr.saving.load_extras(checkpoint, {"points": example})["points"]

    points = []
    best = None
    for i, step in enumerate(stored["step"].tolist()):
        point = Point(step, {name: stored[name][i] for name in _FIGURES})
        points.append(point)
        best = Best.of(best, point, tree_index(stored["params"], i))
    return points, best
