"""How the names that the user gives are matched with those in a file."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxreplay_agents._base.errors import InputError


def normalize_name(name: str) -> str:
    """Returns a name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold() or name


def find_columns(path: Path, names: Sequence[str], fields: Sequence[str]) -> dict[str, int]:
    """Returns where each name is, as it is spelled or else regardless of case and punctuation."""
    places = {}
    for name in names:
        found = [place for place, field in enumerate(fields) if field == name]
        if not found:
            wanted = normalize_name(name)
            found = [place for place, field in enumerate(fields) if normalize_name(field) == wanted]
        if len(found) != 1:
            raise InputError(_why_not_found(path, name, fields, found))
        places[name] = found[0]
    return places


def _why_not_found(path: Path, name: str, fields: Sequence[str], found: list[int]) -> str:
    """Returns the message for a name that no field has, or that those at `found` all have."""
    shown = [fields[place] for place in found] or fields
    listing = ", ".join(repr(field[:40]) for field in shown[:40]) or "none"
    count = "more than one" if found else "no"
    message = f"{path} has {count} column {name!r}. It has: {listing}."
    if name.isdecimal():
        return f"{message} If it has no header, pass --no-header or header=False, and count from 1."
    if "\N{REPLACEMENT CHARACTER}" in listing:
        return f"{message} Save the file as UTF-8."
    return message


def numbered_columns(path: Path, names: Sequence[str], width: int) -> dict[str, int]:
    """Returns where each column is, if the names are numbers that count from 1."""
    if not width:
        raise InputError(f"{path} has no rows.")
    last = max(map(int, names))
    if last > width:
        raise InputError(f"{path} has no column {last}: its rows have {width}.")
    return {name: int(name) - 1 for name in names}
