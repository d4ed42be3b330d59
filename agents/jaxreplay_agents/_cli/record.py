"""What a run's folder says of its run, so that `--resume` needs no other flag."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jaxreplay as jxr
from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._cli import old_runs
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._envs import gym
from jaxreplay_agents._learners.agent import Recipe

CHECKPOINT = "checkpoint"
STARTED = "started.json"  # The record of a run that has no checkpoint yet.
VERSION = 2

# The flags that a resumed run takes from its record, and their values if it has none.
_DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "seeds": 1,
    "devices": 1,
    "storage": "device",
    "checkpoint_every": 60,
    "tensorboard": False,
    **dict.fromkeys(("env", "agent", "init", "files", "offline_data")),
    **dict.fromkeys(("time_limit", "done", "split", "fields", "low", "high")),
}
_PATHS = ("files", "offline_data")


class Record(NamedTuple):
    """A run's description. As JSON, it is the `note` among its checkpoint's extras."""

    arguments: dict[str, Any]  # The command's flags, by their names in argparse.
    flags: dict[str, Any]  # What cannot change on resuming, by its name in a message.
    settings: Settings
    version: int = VERSION
    done: int | None = None  # The iterations in the checkpoint, or None without one.
    finished: bool = False
    points: Any = ()  # Each has a `step` and `figures`. Version 1 has only their number here.

    def to_json(self) -> str:
        return json.dumps(self._asdict())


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
    try:
        with as_input_error():
            note = json.loads(jxr.saving.load_extras(folder / CHECKPOINT, {"note": ""})["note"])
    except FileNotFoundError:
        return None
    if "version" not in note:
        return Record(**old_runs.record_fields(note, folder))
    if note["version"] != VERSION:
        raise InputError(f"a later release began the run in {folder}. Upgrade jaxreplay.")
    return Record(**note)


def write_start(folder: Path, record: Record) -> None:
    with replace_atomically(folder / STARTED) as file:
        file.write(record.to_json().encode())


def arguments_of(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags to record. Paths become absolute, so that any folder can resume."""
    arguments = {name: getattr(args, name) for name in _DEFAULTS if name in args}
    for name in _PATHS:
        if arguments.get(name):
            arguments[name] = [absolute(path) for path in arguments[name]]
    return arguments


def absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def fill_in(args: argparse.Namespace, record: Record | None, command: str) -> None:
    """Gives each flag that was left out the value of the resumed run, or else its default."""
    recorded = record.arguments if record else {}
    if record and (began_with := record.flags["the command"]) != command:
        raise InputError(f"that run began with 'jaxreplay {began_with}'. Resume it with that.")
    if args.env is None and recorded.get("env"):
        gym.refuse_to_import(recorded["env"])
    for name, default in _DEFAULTS.items():
        if name in args and getattr(args, name) in (None, []):
            setattr(args, name, recorded.get(name, default))
    for name in _PATHS:
        if getattr(args, name, None):
            setattr(args, name, list(map(Path, getattr(args, name))))


def with_all_settings(
    record: Record | None,
    make_recipe: Callable[[Shape, Any], Recipe],
    obs_shape: Shape,
    actions: Actions,
) -> Record | None:
    """Returns the record, with any settings that an earlier release did not write down."""
    if record is None or record.version == VERSION:
        return record
    settings = old_runs.completed(record.settings, record.flags, make_recipe, obs_shape, actions)
    return record._replace(settings=settings)


def refuse_another_run(record: Record, flags: dict[str, Any], settings: Settings) -> None:
    """Raises unless these flags and settings are the record's. Only the length may grow."""
    began = record.flags | record.settings
    for name, value in json.loads(json.dumps(flags | settings)).items():
        before = began.get(name, value)  # The first release's `train` had no --agent.
        if before == value or (name == "steps" and value > before):
            continue
        shown = "--steps" if name == "steps" else name
        advice = "Leave out what differs, to go on as it began."
        if name == old_runs.LOG and before and value:
            advice = (
                "Resume it with the same files. If they are the same, the release that began it "
                "read the log differently: finish the run with that release, or start anew."
            )
        raise InputError(f"the run had {shown} {before}, and this one has {value}. {advice}")
