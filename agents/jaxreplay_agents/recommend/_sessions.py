"""JSON records that hold a list of events, as one row for each event."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._names import plain

Records = dict[str, dict[str, Any]]  # By their place, such as "line 3".


def events_key(file: str, records: Iterable[dict[str, Any]], names: Sequence[str]) -> str | None:
    """The key of the list whose objects have a name that no record has itself, if there is one."""
    records = list(records)
    lacking = set(map(plain, names)) - set(map(plain, set().union(*records)))
    inner: dict[str, set[str]] = {}
    for record in records if lacking else ():
        for key, value in record.items():
            if isinstance(value, list):
                inner.setdefault(key, set()).update(*(e for e in value if isinstance(e, dict)))
    keys = {
        plain(key): key
        for key, fields in inner.items()
        if lacking & {plain(prefix + field) for field in fields for prefix in ("", key)}
    }
    if len(keys) > 1:
        first, second, *_ = keys.values()
        raise InputError(
            f"{file} has the named fields in both {first!r} and {second!r}. Take them from one "
            f"list, and name it, as in '{first}.{min(inner[first])}'."
        )
    return next(iter(keys.values()), None)


def events(file: str, sessions: Records, key: str) -> Records:
    """Each event with its session's fields. Its own go by `field` and by `key.field`."""
    rows = {}
    for place, session in sessions.items():
        found = session.get(key) or next((session[k] for k in session if plain(k) == plain(key)), 0)
        if not isinstance(found, list):
            raise InputError(f"{file}, {place}: {key!r} is missing, or is not a list.")
        for number, event in enumerate(found, 1):
            if not isinstance(event, dict):
                raise InputError(f"{file}, {place}, event {number} is not a JSON object.")
            qualified = {f"{key}.{field}": value for field, value in event.items()}
            rows[f"{place}, event {number}"] = event | qualified | session
    return rows
