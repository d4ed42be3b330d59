"""The fields of `Episodes`, without its methods.

The modules that those methods call take an `EpisodeData`, and so need not import `Episodes`.
"""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets._origins import Origin
from jaxreplay.datasets._texts import Texts


@dataclass(frozen=True, eq=False, repr=False)
class EpisodeData:
    """What an `Episodes` holds. That class describes the public fields.

    Attributes:
        _origins: For `save`, where each episode was read. It is empty unless some are Minari's.
        _stepless: For `holdout`, the numbers of the episodes whose one row gave no step. Those have
            an entry in `returns`, but none in `steps`.
    """

    steps: Step
    returns: np.ndarray
    rows: int
    has_rewards: bool = True
    _: KW_ONLY
    missing: tuple[str, ...] = ()
    texts: Texts = field(default_factory=dict)
    _origins: tuple[Origin | None, ...] = ()
    _stepless: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.returns)

    @property
    def transitions(self) -> int:
        """The length of `steps`."""
        return len(self.steps.reward)


def find_last_steps(part: EpisodeData) -> np.ndarray:
    """Returns the index of each episode's last step. The part's last step is always among them."""
    is_last = part.steps.terminated | part.steps.truncated
    is_last[-1:] = True
    return np.flatnonzero(is_last)


def count_episodes_with_steps(part: EpisodeData) -> int:
    """Returns how many of the episodes have at least one step."""
    return len(find_last_steps(part))


def stepless_episodes(part: EpisodeData) -> list[int]:
    """Returns the episodes that gave no step. Where that is not known, they count as the last."""
    num_with_steps = count_episodes_with_steps(part)
    if len(part._stepless) == len(part) - num_with_steps:
        return list(part._stepless)
    return list(range(num_with_steps, len(part)))
