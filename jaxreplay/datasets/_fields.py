"""`fields=`: which of a file's columns are read, and in which role."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxreplay._common.pytrees import PyTree

Given = str | Iterable[str] | Mapping[str, str | Iterable[str] | None] | None

# The names that a role's column goes by, in order of preference.
SPELLINGS = {
    "obs": ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew", "next.reward"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "terminated": ("terminals", "terminal", "terminations", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated", "next.truncated"),
    "done": ("dones", "done", "next.done"),
    "episode": ("episode", "episode_id", "episode_index"),
    "env": (),
    "step": (),
    "extras": (),
}
_OF_SEVERAL_COLUMNS = ("obs", "action", "next_obs", "env", "extras")
_GROUPS = {"obs": r"(observations?|obs)[./]", "action": r"actions?[./]"}


class Fields:
    """The user's choice. A list is the observation's columns, and a dict has each role's.

    Attributes:
        declined: The roles that the dict sets to None, for which no column is read.
    """

    def __init__(self, given: Given) -> None:
        self._wanted: dict[str, list[str]] = {}
        self.declined: set[str] = set()
        if isinstance(given, Mapping):
            if unknown := [role for role in given if role not in SPELLINGS]:
                raise ValueError(
                    f"fields has the role {unknown[0]!r}, but the roles are {', '.join(SPELLINGS)}."
                )
            for role, names in given.items():
                if names is None and role not in ("obs", "action"):
                    self.declined.add(role)
                else:
                    self._wanted[role] = _names(names)
        elif given is not None:
            # An action or a reward is read anyway, and must never become part of the observation.
            others = {name for role in SPELLINGS.keys() - {"obs"} for name in SPELLINGS[role]}
            for name in _names(given):
                if name.lower() not in others:
                    role = "action" if re.match(r"actions?[./_]", name.lower()) else "obs"
                    self._wanted.setdefault(role, []).append(name)

    def __contains__(self, role: str) -> bool:
        return role in self._wanted

    @property
    def names(self) -> list[str]:
        return [name for names in self._wanted.values() for name in names]

    def allow(self, *roles: str) -> None:
        if refused := [role for role in self._wanted if role not in roles]:
            can = f"only {', '.join(roles)}" if roles else "nothing"
            raise ValueError(f"fields picks {refused[0]}, but in this format it can pick {can}.")

    def pick(self, role: str, present: Sequence[str]) -> list[str]:
        """The columns that the user named for a role: each by its own name, or by its group's."""
        picked = []
        for wanted in self._wanted.get(role, ()):
            if not (found := _matches(role, wanted, present)):
                raise ValueError(f"it has no field {wanted!r}. It has {listed(present)}.")
            picked += found
        if len(picked) > 1 and role not in _OF_SEVERAL_COLUMNS:
            raise ValueError(f"fields picks {listed(picked)} as {role}, which takes one column.")
        return list(dict.fromkeys(picked))


def nest(role: str, columns: Mapping[str, PyTree]) -> PyTree:
    """Columns as a dict by their names less the role's, or else the role's one column itself."""
    if len(columns) == 1 and (name := next(iter(columns))) == _key(role, name) and role != "extras":
        return columns[name]
    keys = [_key(role, name) for name in columns]
    tree: dict[str, PyTree] = {}
    for key, column in zip(
        keys if len(set(keys)) == len(keys) else columns, columns.values(), strict=True
    ):
        *groups, last = key.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = column
    return tree


def listed(names: Iterable[str]) -> str:
    text = " ".join(", ".join(names).split())
    return text if len(text) <= 400 else f"{text[:400].rpartition(', ')[0] or text[:400]} and more"


def _key(role: str, name: str) -> str:
    return re.sub(f"^{_GROUPS[role]}", "", name) if role in _GROUPS else name


def _matches(role: str, wanted: str, present: Sequence[str]) -> list[str]:
    if wanted in present:
        return [wanted]
    for ending in ("$", r"[./]", r"[_\[ ]?\d+\]?$"):
        pattern = re.compile(re.escape(wanted) + ending, re.IGNORECASE)
        if found := [n for n in present if pattern.match(n) or pattern.match(_key(role, n))]:
            return found
    return []


def _names(given: str | Iterable[str] | None) -> list[str]:
    names: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"fields must name one or more columns, but has {given!r}.")
    return names
