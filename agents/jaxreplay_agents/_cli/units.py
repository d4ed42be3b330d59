"""Whether a log's numbers can be those that an environment gives and takes."""

import numpy as np

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import arrays_in, cast_exactly
from jaxreplay_agents._training.evaluators import Evaluator

_ROWS_AT_ONCE = 1024


def refuse_other_units(log: Episodes, env: Evaluator) -> None:
    """Raises if the log's actions or observations are clearly not in the environment's units."""
    if isinstance(env.actions, Bounds):
        _check_actions(log.steps.action, env.actions, env.name)
    for obs in (log.steps.obs, log.steps.next_obs):
        fields = zip(arrays_in(obs), arrays_in(env.obs), env.obs_limits, strict=True)
        for field, example, limit in fields:
            _check_field(field, example.dtype, limit, env.name)


def largest_size(field: np.ndarray) -> float:
    """Returns the largest absolute value, without a copy of the field."""
    return max(-float(field.min(initial=0)), float(field.max(initial=0)))


def _check_actions(actions: np.ndarray, bounds: Bounds, env_name: str) -> None:
    """Raises if most of the actions lie outside the bounds.

    Some may, since many loggers write an action before it is clipped.
    """
    shares = bounds.beyond(actions).mean(axis=0)
    part = shares.argmax()
    if shares[part] > 0.5:
        values = actions[:, part]
        raise InputError(
            f"{shares[part]:.0%} of the log's actions lie beyond the bounds: part {part} runs from "
            f"{values.min():g} to {values.max():g}, but {env_name} has {bounds}. Scale or clip "
            "them to those, or pass another --env."
        )


def _check_field(field: np.ndarray, dtype: np.dtype, limit: float, env_name: str) -> None:
    """Raises if the dtype cannot hold the field, or if its images go far beyond the limit.

    A vector is not held to its limit, since many environments overstep their own.
    """
    if field.dtype != dtype:
        for rows in np.array_split(field, len(field) // _ROWS_AT_ONCE + 1):
            cast_exactly("the log's observation", rows, dtype)
    if field.ndim <= 2:
        return
    largest = largest_size(field)
    if largest > 2 * limit:
        raise InputError(
            f"the log's frames reach {largest:g}, but those of {env_name} at most {limit:g}. "
            "Scale them to that, or pass another --env."
        )
