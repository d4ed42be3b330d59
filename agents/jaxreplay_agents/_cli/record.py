"""What a run's folder says of its run, so that `--resume` needs no other flag."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jaxreplay as jxr
from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._envs import gym

CHECKPOINT = "checkpoint"
STARTED = "started.json"  # It holds the record of a run that has no checkpoint yet.
VERSION = 2

# These are three keys of a record's `flags`. Each is stored, and is worded to fit in a message.
COMMAND = "the command"
LOG_CHECKSUM = "a log with checksum"
IN_GYMNASIUM = "its environments in Gymnasium:"

# A resumed run takes these flags from its record. Without one, they have these values.
_DEFAULTS: JsonObject = {
    "seed": 0,
    "seeds": 1,
    "devices": 1,
    "storage": "device",
    "checkpoint_every": 60,
    "tensorboard": False,
    **dict.fromkeys(("env", "agent", "init", "files", "offline_data", "actors"), None),
    **dict.fromkeys(("time_limit", "done", "split", "fields", "low", "high"), None),
    "keep_last_row": False,
    "image_size": None,
}
_PATHS = ("files", "offline_data")


class Record(NamedTuple):
    """A run's description. As JSON, it is the `note` among its checkpoint's extras.

    Attributes:
        arguments: The command's flags, by their names in argparse.
        flags: What cannot change on resuming, by its name in a message.
        settings: Every value that `--set` can change.
        version: The format in which the run was stored.
        done: The iterations in the checkpoint, or None without one.
        finished: Whether those are all of the run's iterations.
        points: The learning curve. Each point has a `step` and `figures`.
    """

    arguments: JsonObject
    flags: JsonObject
    settings: Settings
    version: int = VERSION
    done: int | None = None
    finished: bool = False
    points: Sequence[JsonObject] = ()

    @property
    def has_checkpoint(self) -> bool:
        return self.done is not None

    def to_json(self) -> str:
        return json.dumps(self._asdict())


def as_stored(values: JsonObject) -> JsonObject:
    """Returns the values as a record gives them back, which has lists in place of tuples."""
    return json.loads(json.dumps(values))


def read_note(checkpoint: Path) -> JsonObject:
    """Returns the JSON that a checkpoint holds about its run."""
    with as_input_error():
        return json.loads(jxr.saving.load_extras(checkpoint, {"note": ""})["note"])


def write_start(folder: Path, record: Record) -> None:
    """Writes the record of a run that has just begun."""
    with replace_atomically(folder / STARTED) as file:
        file.write(record.to_json().encode())


def arguments_of(args: argparse.Namespace) -> JsonObject:
    """Returns the flags to record. Paths become absolute, so that any folder can resume."""
    arguments = {name: getattr(args, name) for name in _DEFAULTS if name in args}
    for name in _PATHS:
        if arguments.get(name):
            arguments[name] = [absolute(path) for path in arguments[name]]
    return arguments


def absolute(path: str | Path) -> str:
    """Returns the absolute path, with `~` expanded and symbolic links left as they are."""
    return os.path.abspath(os.path.expanduser(path))


def fill_in_flags(args: argparse.Namespace, record: Record | None, command: str) -> None:
    """Gives each flag that was left out the value of the resumed run, or else its default."""
    recorded = record.arguments if record else {}
    began_with = record.flags[COMMAND] if record else command
    if began_with != command:
        raise InputError(f"that run began with 'jaxreplay {began_with}'. Resume it with that.")
    if record and getattr(args, "actors", None) and not recorded.get("actors"):
        raise InputError("that run began without --actors, so it cannot go on with them.")
    if args.env is None and recorded.get("env"):
        gym.refuse_to_import(recorded["env"])
    for name, default in _DEFAULTS.items():
        if name in args and getattr(args, name) in (None, []):
            setattr(args, name, recorded.get(name, default))
    for name in _PATHS:
        if getattr(args, name, None):
            setattr(args, name, [Path(path) for path in getattr(args, name)])


def refuse_another_run(record: Record, flags: JsonObject, settings: Settings) -> None:
    """Raises unless these flags and settings are the record's. Only the length may grow."""
    began = record.flags | record.settings
    for name, value in as_stored(flags | settings).items():
        before = began.get(name, value)  # What the record lacks cannot differ.
        if before == value or (name == "steps" and value > before):
            continue
        shown = "--steps" if name == "steps" else name
        advice = "Leave out what differs, to go on as it began."
        if name == LOG_CHECKSUM and before and value:
            advice = (
                "Resume it with the same files. If they are the same, the release that began it "
                "read the log differently: finish the run with that release, or start anew."
            )
        raise InputError(f"the run had {shown} {before}, and this one has {value}. {advice}")
