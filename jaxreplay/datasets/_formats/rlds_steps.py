"""What the flags and discounts of RLDS steps mean. Data ported to LeRobot keeps them."""

import itertools
from collections.abc import Mapping

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import Roles

_MAX_LAST_ROWS = 2  # The last action and the final observation may both have `is_last`.


def find_episode_rows(
    flags: Mapping[str, np.ndarray], reward: np.ndarray | None, rows: int, context: ReadContext
) -> list[slice]:
    """Returns the rows of each episode in a record, which usually holds one and no padding."""
    never = np.zeros(rows, bool)
    is_first = _unless_placeholder(flags.get("is_first", never))
    is_last = _unless_placeholder(flags.get("is_last", never))
    is_terminal = flags.get("is_terminal", never)

    # A run of either flag is one end. Some writers set `is_terminal` on the last action's step,
    # and then the final observation still follows.
    precedes_first = np.append(is_first[1:], True)
    may_be_final = is_terminal | is_last | precedes_first
    is_end = precedes_first.copy()
    is_end[:-1] |= is_last[:-1] & ~is_last[1:]
    is_end[:-1] |= is_terminal[:-1] & ~may_be_final[1:]

    has_content = is_first | is_last | is_terminal
    if reward is not None:
        has_content |= np.nan_to_num(reward) != 0

    spans = []
    stops = (np.flatnonzero(is_end) + 1).tolist()
    for start, stop in itertools.pairwise([0, *stops]):
        follows_last = start > 0 and is_last[start - 1]
        if follows_last and not has_content[start:stop].any():
            continue  # These rows are all padding.
        padding_rows = max(int(is_last[start:stop].sum()) - _MAX_LAST_ROWS, 0)
        spans.append(slice(start, stop - padding_rows))
    if sum(span.stop - span.start for span in spans) < rows:
        context.note("steps that follow is_last and start no episode are left out as padding.")
    return spans


def find_zero_discounts(
    name: str, discount: np.ndarray, roles: Roles, context: ReadContext
) -> np.ndarray:
    """Returns bool[rows], true for an episode's steps from which nothing may be bootstrapped."""
    discount = discount[:-1]  # The last step's discount means nothing.
    is_zero = discount == 0
    if len(discount) > 1 and is_zero.all():
        context.note("a discount of 0 on every step is taken for a placeholder, and ignored.")
        return np.zeros(len(discount) + 1, bool)

    if "discount" not in roles["extras"] and not is_zero.all():
        usual = discount[~is_zero][0]
        is_usual = (discount == usual) & (0 < usual <= 1)
        rule = (
            "a Step's discount can only be 0 or the learner's own. To use it yourself, pick it "
            "with fields={'extras': 'discount'}"
        )
        _columns.require(name, discount, is_zero | is_usual, rule)
        if usual != 1:
            context.note("a constant discount below 1 is ignored, since a learner has its own.")
    return np.append(is_zero, False)


def _unless_placeholder(flag: np.ndarray) -> np.ndarray:
    """Returns the flag, or clears it if it is set on every row and so tells nothing."""
    if len(flag) > _MAX_LAST_ROWS and flag.all():
        return np.zeros_like(flag)
    return flag
