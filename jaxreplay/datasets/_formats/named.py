"""What LeRobot, RLDS and robomimic share: episodes apart, each with the same named columns."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._fields import Fields, listed, nest
from jaxreplay.datasets._formats.roles import Roles

_ROLES = ("obs", "action", "reward", "extras")


def choose(present: Sequence[str], usual: Mapping[str, Sequence[str]], fields: Fields) -> Roles:
    """Each role's columns: the user's, or else those of the first usual name or group there is."""
    fields.allow(*_ROLES)
    roles = {}
    for role in _ROLES:
        groups = (
            [name for name in present if name == stem]
            or [name for name in present if name.startswith((f"{stem}.", f"{stem}/"))]
            for stem in usual.get(role, ())
        )
        roles[role] = fields.pick(role, present) or next(filter(None, groups), [])
        if role in ("obs", "action") and not roles[role]:
            raise ValueError(
                f"it lacks {usual[role][0]}. It has {listed(present)}. Pick some with fields."
            )
    return roles


def logged(place: str, roles: Roles, read: Callable[[str], np.ndarray], rows: int) -> Step:
    """One episode's checked columns, with no next observations, and truncated at its end."""

    def tree(role: str) -> PyTree:
        found = {n: _columns.fields(f"{place}/{n}", read(n), rows) for n in roles[role]}
        return nest(role, found) if found else None

    rewards = [_columns.rewards(f"{place}/{n}", read(n), rows) for n in roles["reward"][:1]]
    return Step(
        obs=tree("obs"),
        action=_columns.squeeze_discrete(tree("action")),
        reward=rewards[0] if rewards else None,
        next_obs=None,
        terminated=np.zeros(rows, bool),
        truncated=np.arange(rows) == rows - 1,
        extras=tree("extras"),
    )
