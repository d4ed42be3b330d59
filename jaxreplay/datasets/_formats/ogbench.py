"""OGBench's data sets, in which `terminals` is a trajectory's end and `masks` a termination."""

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets._episodes import NO_TRANSITION
from jaxreplay.datasets._formats import ends
from jaxreplay.datasets._reading import Reading


def wrote(logged: Step, flags: ends.Flags, reading: Reading) -> bool:
    """Returns whether a file that has `terminals` means by it what OGBench does."""
    if flags.keys() & ends.FLAGS != {"terminated"}:
        return False
    if _is_compact(flags):
        return True
    if "masked" in flags:
        return bool((flags["masked"] != flags["terminated"]).any())
    return logged.reward is None and "changes" not in flags and reading.done != "terminated"


def realign(
    logged: Step, flags: ends.Flags, has_next: bool, reading: Reading
) -> tuple[Step, ends.Flags]:
    """Returns the steps and flags as other writers have them.

    The agent is not reset at the goal. Each step there has a mask of 0, and so ends an episode.
    """
    meaning = "terminals is the end of a trajectory and no termination, as in OGBench"
    reading.note(f"{meaning}. Only a 0 in masks terminates an episode.")
    is_compact = _is_compact(flags) and not has_next
    flags = dict(flags)
    flags["truncated"] = flags["terminated"]
    flags["terminated"] = flags.pop("masked", np.zeros(len(logged.obs), bool))
    if not is_compact:
        return logged, flags

    # A row that is not valid holds only the observation that the row before it led to.
    final = flags["invalid"] | flags["open"]
    now = np.flatnonzero(~final)
    if not len(now):
        raise ValueError(NO_TRANSITION)
    logged, flags = jax.tree.map(lambda column: column[now], (logged, flags))
    flags["truncated"] = final[now + 1]
    return logged._replace(next_obs=now + 1), flags


def _is_compact(flags: ends.Flags) -> bool:
    if "invalid" not in flags:
        return False
    return bool(flags["invalid"].any() and flags["terminated"][flags["invalid"]].all())
