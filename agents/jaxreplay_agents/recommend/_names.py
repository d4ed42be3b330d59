"""How the names that the user gives are matched with those in a file."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxreplay_agents._base.errors import InputError


def plain(name: str) -> str:
    """Without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold() or name


def find(path: Path, names: Sequence[str], fields: Sequence[str]) -> dict[str, int]:
    """Where each name is, as it is spelled or else without regard to case and punctuation."""
    places = {}
    for name in names:
        found = [place for place, field in enumerate(fields) if field == name]
        found = found or [at for at, field in enumerate(fields) if plain(field) == plain(name)]
        if len(found) != 1:
            shown = [fields[place] for place in found] or fields
            listing = ", ".join(repr(field[:40]) for field in shown[:40]) or "none"
            count = "more than one" if found else "no"
            message = f"{path} has {count} column {name!r}. It has: {listing}."
            if name.isdecimal():
                message += (
                    " If it has no header, pass --no-header or header=False, and count from 1."
                )
            elif "\N{REPLACEMENT CHARACTER}" in listing:
                message += " Save the file as UTF-8."
            raise InputError(message)
        places[name] = found[0]
    return places


def numbered(path: Path, names: Sequence[str], width: int) -> dict[str, int]:
    """Where each column is, if the names count from 1."""
    if not width:
        raise InputError(f"{path} has no rows.")
    last = max(map(int, names))
    if last > width:
        raise InputError(f"{path} has no column {last}: its rows have {width}.")
    return {name: int(name) - 1 for name in names}
