"""What LeRobot, RLDS and robomimic share: episodes apart, each with the same named columns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._fields import Fields, listed, nest
from jaxreplay.datasets._formats.outcomes import Outcome

Roles = dict[str, list[str]]  # The names of each role's columns.
Column = Callable[[str], np.ndarray]  # Reads one episode's column by its name.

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
        found = [] if role in fields.declined else next(filter(None, groups), [])
        roles[role] = fields.pick(role, present) or found
        if role in ("obs", "action") and not roles[role]:
            raise ValueError(
                f"it lacks {usual[role][0]}. It has {listed(present)}. Pick some with fields."
            )
    if len(roles["reward"]) > 1:
        raise ValueError(
            f"it has several rewards: {listed(roles['reward'])}. Pick one with "
            f"fields={{'reward': {roles['reward'][0]!r}}}."
        )
    return roles


def logged(place: str, roles: Roles, read: Column, rows: int) -> Step:
    """One episode's checked columns, with no next observations, and truncated at its end."""

    def tree(role: str) -> PyTree:
        found = {n: _columns.fields(f"{place}/{n}", read(n), rows) for n in roles[role]}
        return nest(role, found) if found else None

    rewards = [_columns.rewards(f"{place}/{n}", read(n), rows) for n in roles["reward"]]
    return Step(
        obs=tree("obs"),
        action=_columns.squeeze_discrete(tree("action")),
        reward=rewards[0] if rewards else None,
        next_obs=None,
        terminated=np.zeros(rows, bool),
        truncated=np.arange(rows) == rows - 1,
        extras=tree("extras"),
    )


def episode(place: str, roles: Roles, read: Column, outcome: Outcome, terminated: bool) -> Episodes:
    """Returns the steps of one episode that logs no next observations."""

    def read_without_garbage(name: str) -> np.ndarray:
        values = read(name)
        is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        if not (outcome.has_final_row and is_float) or np.isfinite(values[-1]).all():
            return values
        values = values.copy()
        if name not in roles["obs"] or not outcome.steps:
            values[-1] = 0
        elif terminated:  # Nothing is bootstrapped from it, so the one before stands in.
            values[-1] = values[-2]
        return values

    columns = logged(place, roles, read_without_garbage, outcome.rows)
    columns.terminated[list(outcome.early_terminations)] = True
    is_copy = _last_row_is_copy(columns)
    if not (outcome.has_final_row or is_copy):
        columns.terminated[-1] = terminated
        return split(columns)

    if columns.reward is not None and (outcome.repeats_reward or is_copy):
        columns = columns._replace(reward=np.append(columns.reward[:-1], np.float32(0)))
    episodes = split(columns)  # The last row gives no step, and is the last `next_obs`.
    if terminated and episodes.transitions:
        return _terminate(episodes, 0 if columns.reward is None else columns.reward[-1])
    return episodes


def _terminate(episodes: Episodes, final_reward: float) -> Episodes:
    """Returns the episodes with their last step terminated, and paid the final row's reward too."""
    steps = episodes.steps
    is_last = np.arange(episodes.transitions) == episodes.transitions - 1
    steps = steps._replace(
        reward=np.where(is_last, steps.reward + final_reward, steps.reward),
        terminated=steps.terminated | is_last,
        truncated=steps.truncated & ~is_last,
    )
    return dataclasses.replace(episodes, steps=steps)


def _last_row_is_copy(columns: Step) -> bool:
    """Returns whether the last row only repeats a rewarded row, whatever the flags say.

    Observations that are whole numbers, or that were at rest already, may well recur in earnest.
    """
    if columns.reward is None or len(columns.reward) < 3 or not columns.reward[-1]:
        return False
    observed = jax.tree.leaves(columns.obs)
    moved = any(leaf.dtype.kind == "f" and (leaf[-2] != leaf[-3]).any() for leaf in observed)
    compared = [*observed, *jax.tree.leaves(columns.action), columns.reward]
    return moved and all((leaf[-1] == leaf[-2]).all() for leaf in compared)
