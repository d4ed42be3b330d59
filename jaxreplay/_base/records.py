"""The records that agents add and learn from."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """One step of an environment.

    `next_obs` is the true next observation, from before any reset. `terminated` says that the
    episode ended by its own rules, and `truncated` that it was cut short, as by a time limit.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Any = None


class Transition(NamedTuple):
    """What a one-step or n-step learner needs: the target is `reward + discount * V(next_obs)`."""

    obs: Any
    action: Any
    reward: Any
    discount: Any
    next_obs: Any
    extras: Any = None


class Window(NamedTuple):
    """Consecutive steps: the fields of a `Step` along a time axis, and three flags for each.

    Learn from the steps where `mask & ~burn_in`.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Any
    mask: Any  # a real step; the others are padding, and all zeros
    burn_in: Any  # a real step that only warms a recurrent state up
    first: Any  # the first step of its episode
