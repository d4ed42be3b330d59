"""The records that agents add and learn from."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """One environment step. In a batch, every field has the same leading axes.

    `next_obs` is the true next observation, from before any reset. `terminated` means that the
    episode reached a terminal state, and `truncated` that it was cut short, as by a time limit.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Any = None


class Transition(NamedTuple):
    """A one-step or n-step transition. The TD target is `reward + discount * V(next_obs)`.

    In a batch, `discount` is [n] and the other fields are [n, ...]. With a frame history, both
    observations are [n, history, ...].
    """

    obs: Any
    action: Any
    reward: Any
    discount: Any
    next_obs: Any
    extras: Any = None


class Chunk(NamedTuple):
    """An observation, and the actions from its step on. Compute the loss where `mask` is true.

    Attributes:
        obs: [n, ...], or with a frame history [n, history, ...].
        action: [n, horizon, ...]. Past the episode's end, its last action repeats.
        mask: bool[n, horizon]; true on the real actions.
        extras: [n, ...]; those of the first step.
        reward: This, `discount` and `next_obs` are those of the `Transition` over all the real
            actions. They are None if the view has no `gamma`.
    """

    obs: Any
    action: Any
    mask: Any
    extras: Any = None
    reward: Any = None
    discount: Any = None
    next_obs: Any = None


class Window(NamedTuple):
    """A sequence of steps: the fields of a `Step` as [n, time, ...], and three bool[n, time] flags.

    Compute the loss where `mask & ~burn_in`.

    Attributes:
        mask: True on real steps. The others are padding, and all zeros.
        burn_in: True on real steps that only warm up a recurrent state.
        first: True on the first step of an episode.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Any
    mask: Any
    burn_in: Any
    first: Any
