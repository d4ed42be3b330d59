"""What the flags and discounts of RLDS steps mean. Data ported to LeRobot keeps them."""

import itertools
from collections.abc import Mapping

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._formats.named import Roles
from jaxreplay.datasets._reading import Reading


def episode_rows(
    flags: Mapping[str, np.ndarray], reward: np.ndarray | None, rows: int, reading: Reading
) -> list[slice]:
    """Returns the rows of each episode in a record, which usually holds one and no padding."""
    unset = np.zeros(rows, bool)
    is_first, is_last, is_terminal = (
        flags.get(name, unset) for name in ("is_first", "is_last", "is_terminal")
    )
    if rows > 2:  # A flag that is set on every step is a placeholder.
        is_first = unset if is_first.all() else is_first
        is_last = unset if is_last.all() else is_last

    # A run of either flag is one end. Some writers set `is_terminal` on the last action's step,
    # and then the final observation still follows.
    before_first = np.append(is_first[1:], True)
    continues_end = is_terminal | is_last | before_first
    ends = before_first.copy()
    ends[:-1] |= is_last[:-1] & ~is_last[1:]
    ends[:-1] |= is_terminal[:-1] & ~continues_end[1:]

    in_use = is_first | is_last | is_terminal
    if reward is not None:
        in_use |= np.nan_to_num(reward) != 0
    found = []
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(ends) + 1).tolist()]):
        if start and is_last[start - 1] and not in_use[start:stop].any():
            continue
        # The first two of a run may be the last action and the final observation.
        surplus = max(int(is_last[start:stop].sum()) - 2, 0)
        found.append(slice(start, stop - surplus))
    if sum(span.stop - span.start for span in found) < rows:
        reading.note("steps that follow is_last and start no episode are left out as padding.")
    return found


def zero_discounts(name: str, discount: np.ndarray, roles: Roles, reading: Reading) -> np.ndarray:
    """Returns bool[rows]: the steps of one episode from which nothing may be bootstrapped."""
    used = discount[:-1]  # The last step's discount means nothing.
    zero = used == 0
    if len(used) > 1 and zero.all():
        reading.note("a discount of 0 on every step is taken for a placeholder, and ignored.")
        return np.zeros(len(discount), bool)

    if "discount" not in roles["extras"] and not zero.all():
        usual = used[~zero][0]
        rule = (
            "a Step's discount can only be 0 or the learner's own. To use it yourself, pick it "
            "with fields={'extras': 'discount'}"
        )
        _columns.require(name, used, zero | ((used == usual) & (0 < usual <= 1)), rule)
        if usual != 1:
            reading.note("a constant discount below 1 is ignored, since a learner has its own.")
    return np.append(zero, False)
