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
