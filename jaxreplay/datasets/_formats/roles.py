"""Which of a table's columns hold the observations, the actions, the rewards and the flags."""

import re
from collections.abc import Callable, Sequence

from jaxreplay.datasets._fields import SPELLINGS, Fields, listed
from jaxreplay.datasets._formats import ends
from jaxreplay.datasets._reading import Reading

Roles = dict[str, list[str]]

_SPELLINGS = SPELLINGS | {
    "start": ("episode_starts",),
    "step": ("step", "frame_index"),
    "d3rlpy_end": ("episode_terminals",),
    "d3rlpy_discrete": ("discrete_action",),
}
_VECTORS = ("obs", "action", "next_obs")


def find(
    present: Sequence[str], reading: Reading, leaves: Callable[[str], list[str]], *, flat: bool
) -> Roles:
    """The file's columns for each role that it has any for.

    A `flat` file, CSV or Parquet, may spread a vector over columns, and number its episodes.
    """
    roles, usual, fields = {}, {}, reading.fields
    for role in _SPELLINGS:
        usual[role] = _usual(role, present, flat) if flat or role not in ("episode", "step") else []
        groups = [leaf for name in usual[role] if role in fields for leaf in leaves(name)]
        if found := fields.pick(role, list(dict.fromkeys([*present, *groups]))) or usual[role]:
            roles[role] = found
    missing = [_SPELLINGS[role][0] for role in ("obs", "action") if role not in roles]
    has_ends = reading.time_limit or roles.keys() & {*ends.FLAGS, "episode"}
    if not has_ends or ("d3rlpy_end" in roles and "terminated" not in roles):
        missing.append("terminals")
    if missing:
        limit = ", or give the episodes' length as the time limit" * (missing == ["terminals"])
        raise ValueError(
            f"it lacks {', '.join(missing)}. It has {listed(present)}. "
            f"Name the columns with fields{limit}."
        )
    if "next_obs" not in fields and (flat or "obs" in fields):
        groups = [leaf for name in usual["next_obs"] for leaf in leaves(name)]
        roles["next_obs"] = _following(roles["obs"], [*present, *groups], "obs" in fields)
    if roles.get("next_obs"):  # Then the rows may come in any order.
        roles.pop("step", None)
    for name in (name for names in roles.values() for name in names):
        if present.count(name) > 1:
            raise ValueError(f"it has two columns named {name}. Keep one.")
    return {role: names for role, names in roles.items() if names}


def score(present: Sequence[str], fields: Fields) -> int:
    """How much these names look like a table's header."""
    known = {name for spellings in _SPELLINGS.values() for name in spellings}
    stems = {re.sub(r"[\W_\d]+$", "", _plain(name)) for name in present}
    return len(known & stems) + len(set(fields.names) & set(present))


def _usual(role: str, present: Sequence[str], flat: bool) -> list[str]:
    """One column by its name, or else numbered ones, or else those whose names start so."""
    spread = flat and role in _VECTORS
    for spelling in _SPELLINGS[role]:
        found = [name for name in present if _plain(name) == spelling]
        if len(found) > 1:
            raise ValueError(f"it has both {found[0]} and {found[1]}. Keep one.")
        if not found and spread:
            pattern = re.compile(rf"{spelling}[_.\[]?(\d+)\]?")
            numbers = {n: int(m[1]) for n in present if (m := pattern.fullmatch(_plain(n)))}
            found = sorted(numbers, key=numbers.__getitem__)
        if found:
            return found
    for spelling in _SPELLINGS[role] if spread else ():
        named = [n for n in present if re.match(rf"{spelling}[_./]", _plain(n))]
        if named := [n for n in named if role == "next_obs" or not _is_next(n)]:
            return named
    return []


def _following(obs: list[str], present: Sequence[str], picked: bool) -> list[str]:
    """For each of the observation's columns, the one with `next` before or after its name."""
    following = {_part(name): name for name in present if _is_next(name)}
    lacking = [name for name in obs if _part(name) not in following]
    if 0 < len(lacking) < len(obs) and not picked:
        raise ValueError(f"it has next observations, but none for {lacking[0]}.")
    return [] if lacking else [following[_part(name)] for name in obs]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_next(name: str) -> bool:
    return bool(re.search(r"^next[_.]|_next$", _plain(name)))


def _part(name: str) -> str:
    """Which part of an observation a column holds, now or next."""
    now = re.sub(r"^next[_.]|_next$", "", _plain(name))
    return re.sub(rf"^({'|'.join(SPELLINGS['obs'])})(?![a-z])[_./]?", "", now)
