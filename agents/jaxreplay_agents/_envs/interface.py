"""What an environment is, and what the loops learn from one."""

from typing import Protocol

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay_agents._base.actions import Actions, Choices, bounds_of_env
from jaxreplay_agents._base.aliases import EnvState, Observation, ObservationSpec

# A step returns the next state, its observation, the reward, and whether the episode terminated.
StepOutput = tuple[EnvState, Observation, jax.Array, jax.Array]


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
        """Returns the number of steps after which an episode is truncated."""

    def reset(self, key: jax.Array) -> tuple[EnvState, Observation]:
        """Returns the `(state, obs)` that start an episode."""

    def step(self, state: EnvState, key: jax.Array, action: jax.Array) -> StepOutput:
        """Returns the `(state, obs, reward, terminated)` that follow an action."""


def actions_of(env: Environment) -> Actions:
    """Returns an environment's action space."""
    # Users' environments may lack either attribute, set it to None, or forward it to another.
    bounds = getattr(env, "action_bounds", None)
    if bounds is not None:
        return bounds_of_env(type(env).__name__, *bounds)
    count = getattr(env, "num_actions", None)
    if count is not None:
        return Choices(count)
    raise ValueError(f"{type(env).__name__} needs either num_actions or action_bounds.")


def example_step(env: Environment) -> jxr.Step:
    """Returns a step of the kind that the loop adds. Its observations are shapes and dtypes."""
    _, obs = jax.eval_shape(env.reset, jax.random.key(0))
    return example_step_in(obs, actions_of(env))


def example_step_in(obs: ObservationSpec, actions: Actions) -> jxr.Step:
    """Returns a step with the shapes and dtypes of these two spaces."""
    return jxr.Step(obs, actions.example(), jnp.float32(0), obs, terminated=False, truncated=False)
