"""Gymnasium's spaces in the forms that agents take, and conversions between the two.

Training and evaluation both pass observations through `to_agent`, and actions through `to_env`.
"""

import math
from typing import TYPE_CHECKING, cast

import jax
import numpy as np
import numpy.typing as npt

from jaxreplay_agents._base.actions import LARGEST_BOUND, Actions, Choices, bounds_of_env
from jaxreplay_agents._base.aliases import Observation, ObservationSpec
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import cast_exactly

if TYPE_CHECKING:
    from gymnasium import Env, Space

# Each combination of a MultiDiscrete's choices takes an output of the network.
_MOST_COMBINATIONS = 4096


def to_agent(example: ObservationSpec, obs: Observation) -> Observation:
    """Returns an observation or a batch in the example's dtypes, with its fields found by name.

    It is a copy, since an environment may write its next observations into the same arrays.
    """
    if isinstance(example, dict):
        return {name: to_agent(field, obs[name]) for name, field in example.items()}
    return cast_exactly("the environment's observation", obs, example.dtype)


def to_env(space: "Space", actions: npt.ArrayLike) -> np.ndarray:
    """Returns a batch of actions as members of `space`. An environment may edit this copy."""
    from gymnasium import spaces

    if not isinstance(space, spaces.Box):
        return np.array(actions)
    exact = np.asarray(actions, np.float64)
    if not np.issubdtype(space.dtype, np.floating):
        exact = np.rint(exact)
    # The agent's bounds are rounded to float32, and so may lie just outside the space's.
    return np.clip(exact, space.low, space.high).astype(space.dtype)


def with_plain_observations(env: "Env") -> "Env":
    """Returns the environment with observations that are arrays, or dicts of them.

    A `Dict` stays a dict and a `Box` an array. Any other space becomes a one-hot vector.
    """
    from gymnasium import spaces, wrappers

    def plain(space: "Space") -> "Space":
        if isinstance(space, spaces.Dict):
            return spaces.Dict({name: plain(each) for name, each in space.items()})
        if isinstance(space, spaces.Box) or not space.is_np_flattenable:
            return space
        return spaces.flatten_space(space)

    def convert(space: "Space", obs: Observation) -> Observation:
        if isinstance(space, spaces.Dict):
            return {name: convert(each, obs[name]) for name, each in space.items()}
        if isinstance(space, spaces.Box):
            return to_agent(space, obs)
        return spaces.flatten(space, obs)

    space = env.observation_space
    return wrappers.TransformObservation(env, lambda obs: convert(space, obs), plain(space))


def with_plain_actions(env: "Env") -> "Env":
    """Returns the environment with actions that are vectors, or integers from 0.

    A `Box` is flattened, and each combination of discrete choices gets a number. Any other space
    stays as it is.
    """
    from gymnasium import spaces, wrappers

    space = env.action_space
    if isinstance(space, spaces.Box):
        flat = spaces.flatten_space(space)
        return wrappers.TransformAction(env, lambda action: spaces.unflatten(space, action), flat)
    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        from_zero: Space = spaces.Discrete(int(space.n))
        return wrappers.TransformAction(env, lambda number: first + number, from_zero)
    if isinstance(space, spaces.MultiBinary):
        sizes = np.full(space.shape, 2)
        start = np.zeros(space.shape, int)
    elif isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec
        start = space.start
    else:
        return env
    count = math.prod(sizes.ravel().tolist())
    if count > _MOST_COMBINATIONS:
        return env

    def combination(number: int) -> np.ndarray:
        parts = np.reshape(np.unravel_index(number, sizes.ravel()), sizes.shape)
        return (start + parts).astype(space.dtype)

    return wrappers.TransformAction(env, combination, spaces.Discrete(count))


def obs_example(space: "Space", name: str) -> ObservationSpec:
    """Returns the shapes and dtypes of an observation, as JAX holds it."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: obs_example(each, name) for key, each in space.items()}
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"{name} observes a {type(space).__name__}, but the agents need a Box or a Dict of "
            f"them."
        )
    return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))


def obs_limits(space: "Space") -> list[float]:
    """Returns the largest size that each field may have, by name, or infinity if it has none."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return [limit for name in sorted(space.keys()) for limit in obs_limits(space[name])]
    box = cast(spaces.Box, space)
    limit = float(np.abs(np.array([box.low, box.high], np.float64)).max(initial=0))
    return [limit if limit <= LARGEST_BOUND else math.inf]


def actions_in(space: "Space", name: str) -> Actions:
    """Returns the agents' form of an action space. Raises if they have none."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Choices(int(space.n))
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return bounds_of_env(name, space.low, space.high)
    raise InputError(
        f"{name} acts in {' '.join(str(space).split()):.80}, but the agents need a Discrete from "
        f"0, or a bounded Box with one axis."
    )
