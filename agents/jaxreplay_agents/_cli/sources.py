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
from jaxreplay_agents.robot._load import read_commands

_MOST_NOTES = 10


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Shows a fault or a warning from the block as one line, and a warning as soon as it comes."""
    with as_input_error(), warnings.catch_warnings():
        warnings.simplefilter("always", RuntimeWarning)
        warnings.showwarning = _show_warning
        yield


def is_robot_log(paths: list[Path]) -> bool:
    return all(path.suffix.lower() in (".yml", ".yaml") for path in paths)


def stream(paths: list[Path], args: argparse.Namespace) -> datasets.Episodes | datasets.Stream:
    """Returns the log, not yet read if it need not fit in memory.

    A robot's commands stay in its own units, since a data set has no place for its limits.
    """
    if not is_robot_log(paths):
        return datasets.Stream(paths, **_options(args))
    _check_robot_flags(paths, args)
    return read_commands(paths)


def load(
    paths: list[Path],
    args: argparse.Namespace,
    robot_options: dict[str, Any] | None = None,
    **overrides: Any,
) -> tuple[datasets.Episodes, list[str]]:
    """Returns the whole log to train on, and the notes on what was concluded.

    Args:
        robot_options: For `robot.load`, in place of the flags.
        overrides: For `Stream`, over the flags.
    """
    if is_robot_log(paths):
        _check_robot_flags(paths, args)
        options = robot_options or {"low": args.low, "high": args.high}
        episodes = robot.load(paths, **options)
        return episodes, notes_of(episodes)
    options = _options(args) | overrides
    log = datasets.Stream(paths, **options)
    return log.load(), shortened(log.notes)


def notes_of(log: datasets.Episodes | datasets.Stream) -> list[str]:
    """Returns what was concluded as a log was read."""
    if isinstance(log, robot.RobotEpisodes) and log.resets:
        return [f"Jumps that were taken for resets, and so end an episode: {log.resets:,}."]
    return log.notes if isinstance(log, datasets.Stream) else []


def shortened(notes: list[str]) -> list[str]:
    """Returns the notes to print. A log of a thousand files may have one for each."""
    if len(notes) <= _MOST_NOTES:
        return list(notes)
    rest = f"There are {len(notes):,} notes in all. Inspect a file to see its own."
    return [*notes[:_MOST_NOTES], rest]


def _check_robot_flags(paths: list[Path], args: argparse.Namespace) -> None:
    if args.fields:
        raise InputError(f"{paths[0]} is a robot's log, which takes no --fields.")
    if args.keep_last_row or args.image_size:
        flag = "--keep-last-row" if args.keep_last_row else "--image-size"
        raise InputError(f"{paths[0]} is a robot's log, which takes no {flag}.")
    if args.split not in (None, "all"):
        raise InputError(f"{paths[0]} is a robot's log, which has no splits. Leave out --split.")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags as arguments of a `Stream`."""
    return {
        "time_limit": args.time_limit,
        "fields": _fields(args),
        "done": args.done,
        "split": args.split,
        "keep_last_row": bool(args.keep_last_row),
        "image_size": args.image_size,
    }


def _fields(args: argparse.Namespace) -> list[str] | dict[str, list[str] | None] | None:
    """Returns `--fields` as the `fields` of a `Stream`.

    Each word is `NAME,NAME` for the observation, `ROLE=NAME,NAME`, or `ROLE=` for no column.
    """
    roles: dict[str, list[str]] = {}
    for word in args.fields or ():
        role, _, names = word.rpartition("=")
        roles.setdefault(role, []).extend(name.strip() for name in names.split(","))
    without_role = roles.pop("", [])
    if not roles:
        return without_role or None
    if without_role:
        roles["obs"] = without_role + roles.get("obs", [])
    return {role: None if names == [""] else names for role, names in roles.items()}


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"jaxreplay: warning: {message}", file=sys.stderr)
