"""Matching a log's observations and actions to the agent and the environment."""

import dataclasses
from typing import cast

import jax
import numpy as np

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.aliases import Observation, ObservationSpec
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training.evaluators import Evaluator

_ADVICE = "Pass the --env that the log was recorded in."
_MOST_CHOICES = 100_000  # Past this the actions are ids, and an output for each would not fit.


def with_flat_action(log: Episodes) -> tuple[Episodes, str]:
    """Returns the log with its action's fields side by side, and their names in that order."""
    named = jax.tree_util.tree_leaves_with_path(log.steps.action)
    order = ", ".join("/".join(map(_field_name, path)) for path, _ in named)
    action = np.hstack([part.reshape(len(part), -1) for _, part in named])
    return dataclasses.replace(log, steps=log.steps._replace(action=action)), order


def _field_name(entry: jax.tree_util.DictKey | jax.tree_util.SequenceKey) -> str:
    """Returns the key or the place of a field, in the dicts and tuples that a log's action has."""
    return str(entry.key if isinstance(entry, jax.tree_util.DictKey) else entry.idx)


def with_dtypes_of(log: Episodes, example: ObservationSpec) -> Episodes:
    """Returns the log with its observations in the environment's dtypes, which can hold them."""

    def convert(obs: Observation) -> Observation:
        return jax.tree.map(lambda rows, field: np.asarray(rows, field.dtype), obs, example)

    steps = log.steps._replace(obs=convert(log.steps.obs), next_obs=convert(log.steps.next_obs))
    return dataclasses.replace(log, steps=steps)


def match_log(
    log: Episodes, env: Evaluator | None, agent: str | None
) -> tuple[Episodes, Actions, str]:
    """Returns the log as agents take it, the policy's action space, and the agent's name."""
    _check_observations(log.steps.obs, env)
    space = _kind_of_actions(log.steps.action, env, agent)
    agent = agent or agents_for("offline", space)[0]
    action = log.steps.action.reshape(len(log.steps.action), -1)
    if space is Choices:
        action, actions = _discrete(action, env, agent)
    else:
        action, actions = _continuous(action, env)
    steps = log.steps._replace(action=action, extras=None)
    return dataclasses.replace(log, steps=steps), actions, agent


def _check_observations(obs: Observation, env: Evaluator | None) -> None:
    fields = jax.tree.leaves(obs, is_leaf=lambda part: not isinstance(part, dict))
    if not all(isinstance(field, np.ndarray) for field in fields):
        raise InputError(
            "the log's observations have a tuple, but the agents need arrays or dicts."
        )
    if env is not None and shape_of(obs, skip=1) != env.obs_shape:
        raise InputError(
            f"the log has observations of shape {shape_of(obs, skip=1)}, but {env.name} gives "
            f"{env.obs_shape}. {_ADVICE}"
        )


def _kind_of_actions(action: np.ndarray, env: Evaluator | None, agent: str | None) -> type[Actions]:
    """Returns `Choices` or `Bounds`. The environment decides, or the agent, or else the log."""
    spaces = [space for space in (Choices, Bounds) if agent is None or AGENTS[agent].takes(space)]
    if env is not None:
        space = type(env.actions)
        if space not in spaces:
            raise InputError(f"{env.name} has {env.actions}, so {_agent_rule(space)}.")
        return space
    if len(spaces) == 1:
        return spaces[0]
    # Whole numbers can be either kind, so they decide only if the agent takes both.
    is_numbered = action.dtype.kind != "f" and action[0].size == 1 and action.min() >= 0
    return Choices if is_numbered else Bounds


def _agent_rule(space: type[Actions]) -> str:
    return f"--agent must be {' or '.join(agents_for('offline', space))}"


def _discrete(action: np.ndarray, env: Evaluator | None, agent: str) -> tuple[np.ndarray, Actions]:
    """Returns the actions as int32[rows], and their space."""
    if action.shape[1] != 1 or np.any(action != np.round(action)):
        if env is None:
            raise InputError(f"the log's actions are continuous, so {_agent_rule(Bounds)}.")
        raise InputError(
            f"the log's actions are continuous, but {env.name} has {env.actions}. {_ADVICE}"
        )

    if env is None:
        _require_below(action, _MOST_CHOICES, agent, "Number the actions from 0.")
        choices = Choices(int(action.max()) + 1)
    else:
        choices = cast(Choices, env.actions)
        _require_below(action, choices.count, env.name, _ADVICE)
    return action[:, 0].astype(np.int32), choices


def _require_below(action: np.ndarray, count: int, taker: str, advice: str) -> None:
    for extreme in (int(action.min()), int(action.max())):
        if not 0 <= extreme < count:
            raise InputError(
                f"the log has action {extreme}, but {taker} takes 0 to {count - 1}. {advice}"
            )


def _continuous(action: np.ndarray, env: Evaluator | None) -> tuple[np.ndarray, Actions]:
    """Returns the actions as float32[rows, parts], and their space."""
    action = action.astype(np.float32)
    if env is None:
        return action, Bounds.of(action.min(axis=0), action.max(axis=0))
    if action.shape[1:] != env.actions.example().shape:
        raise InputError(
            f"the log has actions of shape {action.shape[1:]}, but {env.name} has "
            f"{env.actions}. {_ADVICE}"
        )
    return action, env.actions
