"""Corrects the tables of five writers, whose rows, flags or rewards cannot be taken as they stand.

The functions here work on a plan: a `Step` with an entry for each row that counts. In place of an
observation it has the number of the row that holds it, and it has no actions.
"""

import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import Roles
from jaxreplay.datasets._files.column_file import ColumnFile
from jaxreplay.datasets._formats import d3rlpy, ogbench, table_roles
from jaxreplay.datasets._formats.table_flags import Flags, logged_flag_names

_FLOAT32_EPSILON = 2.0**-23


def correct(
    file: ColumnFile, roles: Roles, plan: Step, flags: Flags, context: ReadContext
) -> tuple[Step, Flags]:
    """Returns the plan and its flags as other writers would have them."""
    if "autoreset" in flags:
        context.note("the row after each end is a reset, as in a vector of Gymnasium, and no step.")
        return _columns.take_rows((plan, flags), ~flags["autoreset"])

    has_terminals = table_roles.terminated_column(roles) == "terminals"
    if has_terminals and ogbench.is_writer(plan, flags, context):
        return ogbench.correct(plan, flags, "next_obs" in roles, context)

    if plan.reward is None:  # The other three writers always log rewards.
        return plan, flags
    logged_flags = logged_flag_names(flags)
    if "d3rlpy_discrete" in roles and "terminated" in logged_flags and "version" not in file:
        return d3rlpy.correct_late_rewards(plan, flags)
    if logged_flags == {"start"} and "episode_returns" in file:
        return plan, _stable_baselines_flags(file, plan.reward, flags)
    if logged_flags == {"terminated", "truncated"}:
        is_repeat = _d4rl_repeated_terminations(file, plan.reward, flags)
        if is_repeat.any():
            return _columns.take_rows((plan, flags), ~is_repeat)
    return plan, flags


def _stable_baselines_flags(file: ColumnFile, reward: np.ndarray, flags: Flags) -> Flags:
    """Returns the flags, with a `done` at every end if the last episode is complete too.

    Stable-Baselines flags only the starts, but it logs an episode's return once that has ended.
    """
    returns = _columns.as_numbers("episode_returns", file["episode_returns"])
    first_rows = np.flatnonzero(flags["start"])
    if not len(first_rows) or returns.shape != first_rows.shape:
        return flags
    last_rewards = reward[first_rows[-1] :].astype(np.float64)
    # The recorder may have summed in float32.
    tolerance = abs(last_rewards).sum() * len(last_rewards) * _FLOAT32_EPSILON
    if abs(last_rewards.sum() - returns[-1]) <= tolerance:
        return flags | {"done": np.append(flags["start"][1:], True)}
    return flags


def _d4rl_repeated_terminations(file: ColumnFile, reward: np.ndarray, flags: Flags) -> np.ndarray:
    """Returns bool[rows], true where a row only prolongs a termination that had no reset.

    D4RL's antmaze was recorded to its time limit, and afterwards each row at the goal was given a
    reward and called terminal. Elsewhere, terminal rows in a run are episodes of one step.
    """
    at_goal = flags["terminated"]
    timed_out = flags["truncated"]
    follows_goal = np.append(False, (at_goal & ~timed_out)[:-1])
    is_repeat = follows_goal & (at_goal | timed_out)
    if "infos/goal" in file and "infos/qpos" in file:  # Only the mazes have these.
        return is_repeat

    # A reset would have restarted the clock, and the timeouts would be unevenly spaced.
    periods = np.diff(np.flatnonzero(timed_out), prepend=-1)
    evenly_spaced = len(periods) > 1 and (periods == periods[0]).all()
    stays_at_goal = (reward == at_goal).all() and 2 * is_repeat.sum() >= at_goal.sum()
    return is_repeat if evenly_spaced and stays_at_goal else np.zeros_like(is_repeat)
