"""`jaxreplay inspect`: what a checkpoint, a journal or a data set holds."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from jaxreplay import saving
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import sources
from jaxreplay_agents._cli.record import CHECKPOINT

_JOURNAL_START = b"jaxreplay-journal"
_NAME_WIDTH = 23


def inspect(args: argparse.Namespace) -> int:
    """Runs the command, and returns its exit status."""
    with sources.reporting():
        facts = _facts(args.paths, args)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_lines(facts)))
    return 0


def _facts(paths: list[Path], args: argparse.Namespace) -> JsonObject:
    """Returns the summary of a saved buffer, of a run's checkpoint, or of a log."""
    for path in paths:
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path} is empty.")
    if len(paths) == 1:
        for path in (paths[0], paths[0] / CHECKPOINT):
            if _is_saved_buffer(path):
                return saving.summary(path)
    log = sources.stream(paths, args)
    facts = log.summary()
    notes = sources.notes_of(log)
    if notes:
        facts["notes"] = notes
    return facts


def _is_saved_buffer(path: Path) -> bool:
    """Returns whether the path is a checkpoint or a journal, even one that is cut short."""
    if not path.is_file():
        return any(path.glob("jaxreplay-checkpoint.json")) or any(path.glob("arrays-*"))
    with path.open("rb") as file:
        return _JOURNAL_START.startswith(file.read(len(_JOURNAL_START)))


def _lines(facts: JsonObject, indent: str = "") -> Iterator[str]:
    """Yields a line for each fact, with the facts of a nested object indented below its name."""
    for name, value in facts.items():
        if name == "buffers":
            for buffer in value:
                yield "buffer"
                yield from _lines(buffer, "  ")
        elif name == "notes":
            yield from (f"{'note':{_NAME_WIDTH}} {note}" for note in value)
        elif isinstance(value, dict) and name != "settings":
            yield indent + name
            yield from _lines(value, indent + "  ")
        elif value != []:
            yield f"{indent + (name or 'item'):{_NAME_WIDTH}} {_as_text(value)}"


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={each}" for name, each in value.items() if each is not None)
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
