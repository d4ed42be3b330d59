"""What LeRobot, RLDS and robomimic share: separate episodes, each with the same named columns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._episodes import Episodes, episodes_from_rows
from jaxreplay.datasets._fields import REQUIRED_ROLES, Fields, Roles, nest
from jaxreplay.datasets._formats.outcomes import Outcome
from jaxreplay.datasets._frames import holds_images
from jaxreplay.datasets._messages import format_names
from jaxreplay.datasets._texts import TextTable

ReadColumn = Callable[[str], np.ndarray]  # It reads one episode's column by its name.

_ROLES = ("obs", "action", "reward", "extras")


def choose_roles(
    present: Sequence[str],
    usual_names: Mapping[str, Sequence[str]],
    fields: Fields,
    text_columns: Sequence[str] = (),
) -> Roles:
    """Returns each role's columns: those that the user picked, or else the usual ones, or none.

    Args:
        text_columns: Further columns, which can only be picked as extras.
    """
    fields.require_only(*_ROLES)
    extras = fields.pick("extras", [*present, *text_columns])
    for name in fields.names:
        if name in text_columns and name not in extras:
            raise ValueError(
                f"{name} is text, which only the extras can hold. Pick it with "
                f"fields={{'extras': [{name!r}]}} (--fields extras={name})."
            )

    roles = {"extras": extras}
    for role in ("obs", "action", "reward"):
        if role in fields:
            roles[role] = fields.pick(role, present)
        elif role in fields.excluded:
            roles[role] = []
        else:
            roles[role] = _first_usual_columns(usual_names.get(role, ()), present)
        if role in REQUIRED_ROLES and not roles[role]:
            raise ValueError(
                f"it lacks {usual_names[role][0]}. It has {format_names(present)}. Pick some with "
                "fields."
            )
    if len(roles["reward"]) > 1:
        raise ValueError(
            f"it has several rewards: {format_names(roles['reward'])}. Pick one with "
            f"fields={{'reward': {roles['reward'][0]!r}}}."
        )
    return roles


def read_rows(
    place: str, roles: Roles, read_column: ReadColumn, rows: int, texts: TextTable
) -> Step:
    """Returns one episode's checked columns, with no next observations and truncated at its end."""

    def read_role(role: str) -> PyTree:
        columns = {}
        for name in roles[role]:
            values = read_column(name)
            if role == "extras":
                values = texts.encode(values, name)
            columns[name] = _columns.as_arrays(f"{place}/{name}", values, rows)
        return nest(role, columns) if columns else None

    reward = None
    if roles["reward"]:
        (name,) = roles["reward"]
        reward = _columns.as_floats(f"{place}/{name}", read_column(name), rows)
    return Step(
        obs=read_role("obs"),
        action=_columns.squeeze_discrete(read_role("action")),
        reward=reward,
        next_obs=None,
        terminated=np.zeros(rows, bool),
        truncated=_columns.last_row_flag(rows),
        extras=read_role("extras"),
    )


def read_episode(
    place: str,
    roles: Roles,
    read_column: ReadColumn,
    outcome: Outcome,
    terminated: bool,
    context: ReadContext,
) -> Episodes:
    """Returns the steps of one episode that logs no next observations."""
    blank_in_final_row = set()

    def read_with_finite_final_row(name: str) -> np.ndarray:
        """Returns a column, in whose final row a NaN or an infinity is replaced if it is unused."""
        values = read_column(name)
        is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        if not (outcome.has_final_row and is_float) or np.isfinite(values[-1]).all():
            return values
        blank_in_final_row.add(name)
        values = values.copy()
        if name not in roles["obs"] or not outcome.steps:
            values[-1] = 0
        elif terminated:  # Nothing is bootstrapped from it, so the one before stands in.
            values[-1] = values[-2]
        return values

    logged = read_rows(place, roles, read_with_finite_final_row, outcome.rows, context.texts)
    logged.terminated[list(outcome.early_terminations)] = True
    last_row_is_copy = _last_row_is_copy(logged)
    if not (outcome.has_final_row or last_row_is_copy):
        logged.terminated[-1] = terminated
        return episodes_from_rows(logged, context.keep_last_row)

    if context.keep_last_row and not terminated:
        is_blank = last_row_is_copy or blank_in_final_row.difference(roles["reward"])
        if outcome.is_final_row_unflagged and not is_blank:
            return episodes_from_rows(logged, keep_last_row=True)
        context.note("keep_last_row leaves out last rows that hold only a final observation.")

    # The last row gives no step, and is only the last step's `next_obs`.
    if logged.reward is not None and (outcome.repeats_reward or last_row_is_copy):
        logged = logged._replace(reward=np.append(logged.reward[:-1], np.float32(0)))
    episodes = episodes_from_rows(logged)
    if terminated and episodes.transitions:
        final_reward = 0 if logged.reward is None else logged.reward[-1]
        return _terminate_last_step(episodes, final_reward)
    return episodes


def _first_usual_columns(usual_names: Sequence[str], present: Sequence[str]) -> list[str]:
    """Returns the columns of the first of the names that is there, as a column or as a group."""
    for usual_name in usual_names:
        if usual_name in present:
            return [usual_name]
        prefixes = (f"{usual_name}.", f"{usual_name}/")
        members = [name for name in present if name.startswith(prefixes)]
        if members:
            return members
    return []


def _terminate_last_step(episodes: Episodes, final_reward: float) -> Episodes:
    """Returns the episodes, whose last step terminates and gets the final row's reward too."""
    steps = episodes.steps
    is_last = _columns.last_row_flag(episodes.transitions)
    steps = steps._replace(
        reward=np.where(is_last, steps.reward + final_reward, steps.reward),
        terminated=steps.terminated | is_last,
        truncated=steps.truncated & ~is_last,
    )
    return dataclasses.replace(episodes, steps=steps)


def _last_row_is_copy(logged: Step) -> bool:
    """Returns whether the last row only repeats a rewarded row, whatever the flags say.

    Observations that are whole numbers, or that were at rest already, may recur without being
    copied. So some float must have changed in the step before. Images do not count, since a video
    keeps no exact copy, and not every pass decodes them.
    """
    if logged.reward is None or len(logged.reward) < 3 or not logged.reward[-1]:
        return False
    obs = [leaf for leaf in jax.tree.leaves(logged.obs) if not holds_images(leaf)]
    was_moving = any(leaf.dtype.kind == "f" and (leaf[-2] != leaf[-3]).any() for leaf in obs)
    columns = [*obs, *jax.tree.leaves(logged.action), logged.reward]
    return was_moving and all((column[-1] == column[-2]).all() for column in columns)
