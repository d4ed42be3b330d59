"""`fields=`: which of a file's columns are read, and in which role.

A role is what a column is used as, such as "obs" or "reward".
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._messages import format_names

ColumnNames = str | Iterable[str]
FieldsArgument = ColumnNames | Mapping[str, ColumnNames | None] | None
Roles = dict[str, list[str]]  # The names of each role's columns.

# The names that each role's column goes by, in order of preference.
USUAL_NAMES = {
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
REQUIRED_ROLES = ("obs", "action")
_ROLES_OF_SEVERAL_COLUMNS = ("obs", "action", "next_obs", "env", "extras")
_ROLE_PREFIXES = {"obs": r"(observations?|obs)[./]", "action": r"actions?[./]"}

# What may follow a wanted name in a column's, in order of preference: nothing, a member of a
# group as in `obs/x`, or an index as in `obs_0`.
_NAME_ENDINGS = ("$", r"[./]", r"[_\[ ]?\d+\]?$")


class Fields:
    """The columns that the user has picked. `role in fields` tells whether a role has any.

    Args:
        argument: A list names the observation's columns, and a dict each role's.

    Attributes:
        excluded: The roles that the dict sets to None, for which no column is read.
    """

    def __init__(self, argument: FieldsArgument) -> None:
        self._wanted: Roles = {}
        self.excluded: set[str] = set()
        if isinstance(argument, Mapping):
            self._add_by_role(argument)
        elif argument is not None:
            self._add_list(_checked_names(argument))

    def __contains__(self, role: str) -> bool:
        return role in self._wanted

    @property
    def names(self) -> list[str]:
        """The names that the user has given, for any role."""
        return all_columns(self._wanted)

    def require_only(self, *roles: str) -> None:
        """Raises if the user has picked columns for a role that is not among `roles`."""
        allowed = f"only {', '.join(roles)}" if roles else "nothing"
        for role in self._wanted:
            if role not in roles:
                raise ValueError(f"fields picks {role}, but in this format it can pick {allowed}.")

    def pick(self, role: str, present: Sequence[str]) -> list[str]:
        """Returns the columns that the user named for a role, by their names or by a group's."""
        picked = []
        for wanted in self._wanted.get(role, ()):
            matches = _matching_columns(role, wanted, present)
            if not matches:
                raise ValueError(f"it has no field {wanted!r}. It has {format_names(present)}.")
            picked += matches
        if len(picked) > 1 and role not in _ROLES_OF_SEVERAL_COLUMNS:
            raise ValueError(
                f"fields picks {format_names(picked)} as {role}, which takes one column."
            )
        return list(dict.fromkeys(picked))

    def _add_by_role(self, names_by_role: Mapping[str, ColumnNames | None]) -> None:
        for role in names_by_role:
            if role not in USUAL_NAMES:
                raise ValueError(
                    f"fields has the role {role!r}, but the roles are {', '.join(USUAL_NAMES)}."
                )
        for role, names in names_by_role.items():
            if names is None and role not in REQUIRED_ROLES:
                self.excluded.add(role)
            else:
                self._wanted[role] = _checked_names(names)

    def _add_list(self, names: list[str]) -> None:
        # An action or a reward is read anyway, and must never become part of the observation.
        other_roles = USUAL_NAMES.keys() - {"obs"}
        read_anyway = {name for role in other_roles for name in USUAL_NAMES[role]}
        for name in names:
            if name.lower() not in read_anyway:
                role = "action" if re.match(r"actions?[./_]", name.lower()) else "obs"
                self._wanted.setdefault(role, []).append(name)


def all_columns(roles: Roles) -> list[str]:
    """Returns the columns of all roles in order, each once."""
    return list(dict.fromkeys(name for names in roles.values() for name in names))


def nest(role: str, columns: Mapping[str, PyTree]) -> PyTree:
    """Returns a role's columns as nested dicts: `obs/arm/x` becomes `{"arm": {"x": ...}}`.

    A single column that has no prefix of its role is returned as it is, unless it is an extra.
    """
    names = list(columns)
    paths = [_without_role_prefix(role, name) for name in names]
    if len(names) == 1 and paths == names and role != "extras":
        return columns[names[0]]
    if len(set(paths)) < len(paths):  # Only their prefixes tell some of them apart.
        paths = names

    tree: dict[str, PyTree] = {}
    for path, column in zip(paths, columns.values(), strict=True):
        *groups, key = path.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[key] = column
    return tree


def _without_role_prefix(role: str, name: str) -> str:
    if role not in _ROLE_PREFIXES:
        return name
    return re.sub(f"^{_ROLE_PREFIXES[role]}", "", name)


def _matching_columns(role: str, wanted: str, present: Sequence[str]) -> list[str]:
    """Returns the columns that one name in `fields` stands for."""
    if wanted in present:
        return [wanted]
    for ending in _NAME_ENDINGS:
        pattern = re.compile(re.escape(wanted) + ending, re.IGNORECASE)
        matches = [
            name
            for name in present
            if pattern.match(name) or pattern.match(_without_role_prefix(role, name))
        ]
        if matches:
            return matches
    return []


def _checked_names(given: ColumnNames | None) -> list[str]:
    """Returns one or more names as a list, and raises for anything else."""
    names = []
    if isinstance(given, str):
        names = [given]
    elif isinstance(given, Iterable):
        names = list(given)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"fields must name one or more columns, but has {given!r}.")
    return names
