"""What an environment is, and what the loops learn from one."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay_agents._base.actions import Actions, Choices, bounds_of_env

Outcome = tuple[Any, Any, jax.Array, jax.Array]  # state, obs, reward, terminated


class Environment(Protocol):
    """One episode's dynamics, as pure functions of a hashable object.

    An environment neither resets itself nor counts time: the loops do both, so the last
    observation of an episode is never lost and a time limit is never taken for a termination.

    To be trained in, it also has one of two attributes. With `num_actions`, actions are the
    integers below that. With `action_bounds`, a pair `(low, high)`, they are float32 vectors.
    An observation is an array or a dict of them.
    """

    @property
    def max_steps(self) -> int:
        """An episode is truncated after this many steps."""

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """The `(state, obs)` that start an episode."""

    def step(self, state: Any, key: jax.Array, action: jax.Array) -> Outcome:
        """The `(state, obs, reward, terminated)` that follow an action."""


def actions_of(env: Environment) -> Actions:
    # Users' environments may lack either attribute, set it to None, or forward it to another.
    if (bounds := getattr(env, "action_bounds", None)) is not None:
        return bounds_of_env(type(env).__name__, *bounds)
    if (count := getattr(env, "num_actions", None)) is not None:
        return Choices(count)
    raise ValueError(f"{type(env).__name__} needs either num_actions or action_bounds.")


def example_step(env: Environment) -> jxr.Step:
    """A step of the kind that the loop adds. Its observations are shapes and dtypes."""
    return blank_step(jax.eval_shape(env.reset, jax.random.key(0))[1], actions_of(env))


def blank_step(obs: Any, actions: Actions) -> jxr.Step:
    return jxr.Step(obs, actions.example(), jnp.float32(0), obs, False, False)
