"""JSON records that hold a list of events, as one row for each event."""

from collections.abc import Iterable, Sequence

from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._names import normalize_name

Records = dict[str, JsonObject]  # A record's key is its place, such as "line 3".


def events_key(file: str, records: Iterable[JsonObject], names: Sequence[str]) -> str | None:
    """Returns the key of the list whose objects have a name that no record has, if there is one."""
    records = list(records)
    own_names = {normalize_name(key) for key in set().union(*records)}
    lacking = {normalize_name(name) for name in names} - own_names
    if not lacking:
        return None

    fields_by_list = _fields_in_lists(records)
    keys = {}  # Spellings of one key count once.
    for key, fields in fields_by_list.items():
        offered = {normalize_name(prefix + field) for field in fields for prefix in ("", key)}
        if lacking & offered:
            keys[normalize_name(key)] = key
    if len(keys) > 1:
        first, second, *_ = keys.values()
        raise InputError(
            f"{file} has the named fields in both {first!r} and {second!r}. Take them from one "
            f"list, and name it, as in '{first}.{min(fields_by_list[first])}'."
        )
    return next(iter(keys.values()), None)


def _fields_in_lists(records: Iterable[JsonObject]) -> dict[str, set[str]]:
    """Returns, for each key that holds a list, the fields of the objects in such lists."""
    fields: dict[str, set[str]] = {}
    for record in records:
        for key, value in record.items():
            if isinstance(value, list):
                objects = [item for item in value if isinstance(item, dict)]
                fields.setdefault(key, set()).update(*objects)
    return fields


def events(file: str, sessions: Records, key: str) -> Records:
    """Returns each event with its session's fields. Its own go by `field` and by `key.field`."""
    rows = {}
    for place, session in sessions.items():
        found = session.get(key) or _under_any_spelling(session, key)
        if not isinstance(found, list):
            raise InputError(f"{file}, {place}: {key!r} is missing, or is not a list.")
        for number, event in enumerate(found, 1):
            if not isinstance(event, dict):
                raise InputError(f"{file}, {place}, event {number} is not a JSON object.")
            qualified = {f"{key}.{field}": value for field, value in event.items()}
            rows[f"{place}, event {number}"] = event | qualified | session
    return rows


def _under_any_spelling(record: JsonObject, key: str) -> object:
    """Returns the first value whose key matches regardless of case and punctuation, or None."""
    for spelling, value in record.items():
        if normalize_name(spelling) == normalize_name(key):
            return value
    return None
