"""The two kinds of action: one of several choices, or a vector within bounds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay_agents._base.aliases import Numbers
from jaxreplay_agents._base.errors import InputError

# A space's bound beyond this stands for infinity, as the largest int32 does.
LARGEST_BOUND = 1e9


@dataclasses.dataclass(frozen=True)
class Choices:
    """A discrete action space, whose actions are the integers below `count`."""

    count: int

    def __str__(self) -> str:
        return f"{self.count} discrete actions"

    def example(self) -> jax.Array:
        """Returns a value with the shape and dtype of one action."""
        return jnp.int32(0)

    def within(self, other: "Actions") -> bool:
        """Returns whether `other` takes every action of this space."""
        return isinstance(other, Choices) and self.count <= other.count

    def explore(self, key: jax.Array, actions: jax.Array, epsilon: ArrayLike) -> jax.Array:
        """Returns the actions, each replaced by a random one with probability `epsilon`."""
        explore_draw, action_draw = jax.random.uniform(key, (2, len(actions)))
        explores = explore_draw < epsilon
        random_actions = (action_draw * self.count).astype(jnp.int32)
        return jnp.where(explores, random_actions, actions)


@dataclasses.dataclass(frozen=True)
class Bounds:
    """A continuous action space, whose actions are the vectors between `low` and `high`.

    An action is in unit form when it is scaled so that the bounds are -1 and 1.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, low: Numbers, high: Numbers) -> "Bounds":
        """Returns checked bounds, rounded to float32."""
        lows = np.atleast_1d(np.asarray(low, np.float32))
        highs = np.atleast_1d(np.asarray(high, np.float32))
        if lows.shape != highs.shape or lows.ndim != 1:
            raise ValueError(
                f"low has shape {lows.shape} and high has {highs.shape}, but each needs one "
                f"number for each part of an action."
            )
        if not np.all(np.isfinite(lows) & np.isfinite(highs) & (lows <= highs)):
            raise ValueError(f"low is {lows} and high is {highs}, but need finite low <= high.")
        return cls(tuple(lows.tolist()), tuple(highs.tolist()))

    def __str__(self) -> str:
        low = ", ".join(f"{bound:g}" for bound in self.low)
        high = ", ".join(f"{bound:g}" for bound in self.high)
        return f"continuous actions from [{low}] to [{high}]"

    def example(self) -> jax.Array:
        """Returns a value with the shape and dtype of one action."""
        return jnp.zeros(len(self.low), jnp.float32)

    def within(self, other: "Actions") -> bool:
        """Returns whether `other` takes every action of this space."""
        if not isinstance(other, Bounds) or len(other.low) != len(self.low):
            return False
        return not other.beyond(np.array([self.low, self.high])).any()

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        """Returns which parts of a batch of actions lie outside the bounds."""
        return (actions < self.low) | (actions > self.high)

    def explore(self, key: jax.Array, actions: jax.Array, epsilon: ArrayLike) -> jax.Array:
        """Returns the actions plus normal noise, whose deviation is `epsilon` in unit form."""
        unit = self.to_unit(actions)
        return self.from_unit(unit + epsilon * jax.random.normal(key, unit.shape))

    def to_unit(self, actions: jax.Array) -> jax.Array:
        """Returns a batch of actions in unit form. One beyond a bound counts as on it."""
        if actions.shape[1:] != (len(self.low),):
            raise ValueError(
                f"an action has shape {actions.shape[1:]}, but the bounds are for "
                f"{(len(self.low),)}."
            )
        low, high = np.array([[self.low], [self.high]], np.float32)
        half_range = high / 2 - low / 2  # The whole range may overflow.
        return jnp.clip((actions - low) / np.where(half_range > 0, half_range, 1) - 1, -1, 1)

    def from_unit(self, unit: jax.Array) -> jax.Array:
        """Returns one action, or any batch of them, scaled from unit form to the bounds."""
        if unit.shape[-1:] != (len(self.low),):
            raise ValueError(
                f"action has shape {unit.shape}, but low and high have {len(self.low)} numbers."
            )
        low = np.array(self.low, np.float32, ndmin=unit.ndim)
        high = np.array(self.high, np.float32, ndmin=unit.ndim)
        return jnp.clip(low + (unit + 1) * (high / 2 - low / 2), low, high)


Actions = Choices | Bounds


def bounds_of_env(name: str, low: Numbers, high: Numbers) -> Bounds:
    """Returns an environment's bounds. Raises if they are too wide for any action to be of use."""
    widest = np.abs(np.array([*np.ravel(low), *np.ravel(high)], np.float64)).max()
    if widest > LARGEST_BOUND:
        raise InputError(
            f"{name} bounds its actions at {widest:g}, but the agents spread theirs over the whole "
            f"range, and take bounds up to {LARGEST_BOUND:g}. Give its space the range that is of "
            "use."
        )
    return Bounds.of(low, high)
