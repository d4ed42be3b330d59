"""`jaxreplay inspect`: what a checkpoint, a journal or a data set holds."""

import argparse
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay import datasets, saving
from jaxreplay_agents import robot
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli.resume import CHECKPOINT


def inspect(args: argparse.Namespace) -> int:
    with as_input_error(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        facts = _facts(args.paths, args.time_limit)
    for warning in caught:
        print(f"jaxreplay: warning: {warning.message}", file=sys.stderr)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_lines(facts)))
    return 0


def _facts(paths: list[Path], time_limit: int | None) -> dict[str, Any]:
    for path in paths:
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path} is empty.")
    if all(path.suffix.lower() in (".yml", ".yaml") for path in paths):
        return robot.load(paths).summary()
    if len(paths) == 1:
        for path in (paths[0], paths[0] / CHECKPOINT):
            if _is_saved_buffer(path):
                return saving.summary(path)
    return datasets.load(paths, time_limit=time_limit).summary()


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
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if isinstance(value, int) else value
