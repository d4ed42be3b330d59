"""The logs that a command names: which reader takes them, and how its warnings are shown."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay import datasets
from jaxreplay_agents import robot
from jaxreplay_agents._base.errors import InputError, as_input_error

_MOST_NOTES = 10


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Around reading. A fault or a warning is one line, and a warning comes before a long wait."""
    with as_input_error(), warnings.catch_warnings():
        warnings.simplefilter("always", RuntimeWarning)
        warnings.showwarning = _show
        yield


def is_robot_log(paths: list[Path]) -> bool:
    return all(path.suffix.lower() in (".yml", ".yaml") for path in paths)


def stream(
    paths: list[Path], args: argparse.Namespace, **changes: Any
) -> datasets.Episodes | datasets.Stream:
    """Returns the log, not yet read if it need not fit in memory. `changes` are for `Stream`."""
    if not is_robot_log(paths):
        return datasets.Stream(paths, **_options(args) | changes)
    if args.fields:
        raise InputError(f"{paths[0]} is a robot's log, which takes no --fields.")
    if args.split not in (None, "all"):
        raise InputError(f"{paths[0]} is a robot's log, which has no splits. Leave out --split.")
    return robot.load(paths)


def load(
    paths: list[Path], args: argparse.Namespace, **changes: Any
) -> tuple[datasets.Episodes, list[str]]:
    """Returns the whole log, and the notes on what was concluded."""
    log = stream(paths, args, **changes)
    episodes = log.load() if isinstance(log, datasets.Stream) else log
    return episodes, shortened(notes_of(log))


def notes_of(log: datasets.Episodes | datasets.Stream) -> list[str]:
    """Returns what was concluded as a log was read. A robot's log leaves nothing open."""
    return log.notes if isinstance(log, datasets.Stream) else []


def shortened(notes: list[str]) -> list[str]:
    """Returns the notes to print. A log of a thousand files may have one for each."""
    if len(notes) <= _MOST_NOTES:
        return list(notes)
    rest = f"There are {len(notes):,} notes in all. Inspect a file to see its own."
    return [*notes[:_MOST_NOTES], rest]


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "time_limit": args.time_limit,
        "fields": _fields(args),
        "done": args.done,
        "split": args.split,
    }


def _fields(args: argparse.Namespace) -> list[str] | dict[str, list[str] | None] | None:
    """A word of `--fields` is `NAME,NAME` for the observation, `ROLE=NAME,NAME`, or `ROLE=`."""
    roles: dict[str, list[str]] = {}
    for word in args.fields or ():
        role, _, names = word.rpartition("=")
        roles.setdefault(role, []).extend(name.strip() for name in names.split(","))
    if plain := roles.pop("", []):
        if not roles:
            return plain
        roles["obs"] = plain + roles.get("obs", [])
    return {role: None if names == [""] else names for role, names in roles.items()} or None


def _show(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"jaxreplay: warning: {message}", file=sys.stderr)
