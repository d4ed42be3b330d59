"""The two kinds of action: one of several choices, or a vector within bounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay_agents._base.errors import InputError

NO_BOUND = 1e9  # A space's bound beyond this stands for infinity, as the largest int32 does.


@dataclasses.dataclass(frozen=True)
class Choices:
    """The integers below `count`."""

    count: int

    def __str__(self) -> str:
        return f"{self.count} discrete actions"

    def example(self) -> jax.Array:
        return jnp.int32(0)

    def within(self, other: "Actions") -> bool:
        return isinstance(other, Choices) and self.count <= other.count

    def explore(self, key: jax.Array, actions: jax.Array, epsilon: ArrayLike) -> jax.Array:
        """Each of a batch of actions, or with probability `epsilon` a random one."""
        coin, die = jax.random.uniform(key, (2, len(actions)))
        return jnp.where(coin < epsilon, (die * self.count).astype(jnp.int32), actions)


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The vectors between `low` and `high`. In unit form, these are -1 and 1."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, low: object, high: object) -> "Bounds":
        lows, highs = (np.atleast_1d(np.asarray(each, np.float32)) for each in (low, high))
        if lows.shape != highs.shape or lows.ndim != 1:
            raise ValueError(
                f"low has shape {lows.shape} and high has {highs.shape}, but each needs one "
                f"number for each part of an action."
            )
        if not np.all(np.isfinite(lows) & np.isfinite(highs) & (lows <= highs)):
            raise ValueError(f"low is {lows} and high is {highs}, but need finite low <= high.")
        return cls(tuple(lows.tolist()), tuple(highs.tolist()))

    def __str__(self) -> str:
        low, high = (", ".join(f"{x:g}" for x in each) for each in (self.low, self.high))
        return f"continuous actions from [{low}] to [{high}]"

    def example(self) -> jax.Array:
        return jnp.zeros(len(self.low), jnp.float32)

    def within(self, other: "Actions") -> bool:
        if not isinstance(other, Bounds) or len(other.low) != len(self.low):
            return False
        return not other.beyond(np.array([self.low, self.high])).any()

    def beyond(self, actions: np.ndarray) -> np.ndarray:
        """Returns which parts of a batch of actions lie outside the bounds."""
        return (actions < self.low) | (actions > self.high)

    def explore(self, key: jax.Array, actions: jax.Array, epsilon: ArrayLike) -> jax.Array:
        """A batch of actions, plus normal noise whose deviation is `epsilon` in unit form."""
        unit = self.to_unit(actions)
        return self.from_unit(unit + epsilon * jax.random.normal(key, unit.shape))

    def to_unit(self, actions: jax.Array) -> jax.Array:
        """A batch of actions in unit form. One beyond a bound counts as on it."""
        if actions.shape[1:] != (len(self.low),):
            raise ValueError(
                f"an action has shape {actions.shape[1:]}, but the bounds are for "
                f"{(len(self.low),)}."
            )
        low, high = np.array([[self.low], [self.high]], np.float32)
        half = high / 2 - low / 2  # The whole range may overflow.
        return jnp.clip((actions - low) / np.where(half > 0, half, 1) - 1, -1, 1)

    def from_unit(self, unit: jax.Array) -> jax.Array:
        """The way back, for one action or any batch of them."""
        if unit.shape[-1:] != (len(self.low),):
            raise ValueError(
                f"action has shape {unit.shape}, but low and high have {len(self.low)} numbers."
            )
        low, high = np.array([self.low, self.high], np.float32).reshape(
            2, *[1] * (unit.ndim - 1), -1
        )
        return jnp.clip(low + (unit + 1) * (high / 2 - low / 2), low, high)


Actions = Choices | Bounds


def bounds_of_env(name: str, low: Any, high: Any) -> Bounds:
    """Returns an environment's bounds, unless they are so wide that no action would be of use."""
    widest = np.abs(np.array([*np.ravel(low), *np.ravel(high)], np.float64)).max()
    if widest > NO_BOUND:
        raise InputError(
            f"{name} bounds its actions at {widest:g}, but the agents spread theirs over the whole "
            f"range, and take bounds up to {NO_BOUND:g}. Give its space the range that is of use."
        )
    return Bounds.of(low, high)
