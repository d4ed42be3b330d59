"""OGBench's data sets, in which `terminals` is a trajectory's end and `masks` a termination.

In its compact layout, a trajectory ends with a row that is not valid. That row holds only the
observation that the row before it led to.
"""

import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._episodes import NO_TRANSITION
from jaxreplay.datasets._formats.table_flags import Flags, logged_flag_names


def is_writer(plan: Step, flags: Flags, context: ReadContext) -> bool:
    """Returns whether a file that has `terminals` means by it what OGBench does."""
    if logged_flag_names(flags) != {"terminated"}:
        return False
    if _has_compact_flags(flags):
        return True
    if "zero_mask" in flags:
        return bool((flags["zero_mask"] != flags["terminated"]).any())
    return plan.reward is None and "restart" not in flags and context.done != "terminated"


def correct(
    plan: Step, flags: Flags, has_next_obs: bool, context: ReadContext
) -> tuple[Step, Flags]:
    """Returns a table's plan and flags as other writers would have them.

    The agent is not reset at the goal. Each step there has a mask of 0, and so ends an episode.
    """
    context.note(
        "terminals is the end of a trajectory and no termination, as in OGBench. Only a 0 in masks "
        "terminates an episode."
    )
    is_compact = _has_compact_flags(flags) and not has_next_obs
    flags = dict(flags)
    flags["truncated"] = flags["terminated"]
    flags["terminated"] = flags.pop("zero_mask", np.zeros(len(plan.obs), bool))
    if not is_compact:
        return plan, flags

    is_final_obs = flags["invalid"] | flags["open"]
    step_rows = np.flatnonzero(~is_final_obs)
    if not len(step_rows):
        raise ValueError(NO_TRANSITION)
    plan, flags = take_rows((plan, flags), step_rows)
    flags["truncated"] = is_final_obs[step_rows + 1]
    return plan._replace(next_obs=step_rows + 1), flags


def _has_compact_flags(flags: Flags) -> bool:
    """Returns whether some rows are not valid, and all of those end a trajectory."""
    if "invalid" not in flags:
        return False
    return bool(flags["invalid"].any() and flags["terminated"][flags["invalid"]].all())
