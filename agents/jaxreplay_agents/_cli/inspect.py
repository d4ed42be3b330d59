"""`jaxreplay inspect`: what a checkpoint, a journal or a data set holds."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay import saving
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import sources
from jaxreplay_agents._cli.resume import CHECKPOINT


def inspect(args: argparse.Namespace) -> int:
    with sources.reporting():
        facts = _facts(args.paths, args)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_lines(facts)))
    return 0


def _facts(paths: list[Path], args: argparse.Namespace) -> dict[str, Any]:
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
    if not path.is_file():
        return any(path.glob("jaxreplay-checkpoint.json")) or any(path.glob("arrays-*"))
    with path.open("rb") as file:
        return b"jaxreplay-journal".startswith(file.read(17))


def _lines(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in facts.items():
        if name == "buffers":
            for buffer in value:
                yield "buffer"
                yield from _lines(buffer, "  ")
        elif name == "notes":
            yield from (f"{'note':23} {note}" for note in value)
        elif isinstance(value, dict) and name != "settings":
            yield indent + name
            yield from _lines(value, indent + "  ")
        elif value != []:
            yield f"{indent + (name or 'item'):23} {_show(value)}"


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={each}" for name, each in value.items() if each is not None)
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if isinstance(value, int) else value
