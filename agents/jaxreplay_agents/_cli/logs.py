"""Matching a log to the agent that learns from it and the environment that evaluates it."""

import dataclasses

import numpy as np

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training.evaluators import Evaluator

_ADVICE = "Pass the --env that the log was recorded in."
_MOST_CHOICES = 100_000  # Past this the actions are ids, and an output for each would not fit.


def match(log: Episodes, env: Evaluator | None, agent: str | None) -> tuple[Episodes, Actions, str]:
    """The log in the form that agents take, the policy's action space, and the agent's name."""
    obs, action = log.steps.obs, log.steps.action
    for name, column in [("observations", obs), ("actions", action)]:
        if not isinstance(column, np.ndarray):
            raise InputError(
                f"the log's {name} have several fields, but the agents need one array."
            )
    if env is not None and obs.shape[1:] != env.obs_shape:
        raise InputError(
            f"the log has observations of shape {obs.shape[1:]}, but {env.name} gives "
            f"{env.obs_shape}. {_ADVICE}"
        )

    spaces = [space for space in (Choices, Bounds) if agent is None or AGENTS[agent].takes(space)]
    if env is not None:
        if (space := type(env.actions)) not in spaces:
            raise InputError(f"{env.name} has {env.actions}, so {_agent_rule(space)}.")
    else:
        # Whole numbers can be either kind, so they decide only if the agent takes both.
        numbered = action.dtype.kind != "f" and action[0].size == 1 and action.min() >= 0
        space = spaces[0] if numbered else spaces[-1]
    agent = agent or agents_for("offline", space)[0]
    action = action.reshape(len(obs), -1)
    if space is Choices:
        action, actions = _discrete(action, env, agent)
    else:
        action, actions = _continuous(action, env)
    steps = log.steps._replace(action=action, extras=None)
    return dataclasses.replace(log, steps=steps), actions, agent


def _agent_rule(space: type[Actions]) -> str:
    return f"--agent must be {' or '.join(agents_for('offline', space))}"


def _discrete(action: np.ndarray, env: Evaluator | None, agent: str) -> tuple[np.ndarray, Actions]:
    if action.shape[1] != 1 or np.any(action != np.round(action)):
        raise InputError(
            f"the log's actions are continuous, but {env.name} has {env.actions}. {_ADVICE}"
            if env
            else f"the log's actions are continuous, so {_agent_rule(Bounds)}."
        )
    count = env.actions.count if env and isinstance(env.actions, Choices) else _MOST_CHOICES
    for extreme in (int(action.min()), int(action.max())):
        if not 0 <= extreme < count:
            raise InputError(
                f"the log has action {extreme}, but {env.name if env else agent} takes 0 to "
                f"{count - 1}. {_ADVICE if env else 'Number the actions from 0.'}"
            )
    return action[:, 0].astype(np.int32), Choices(count if env else int(action.max()) + 1)


def _continuous(action: np.ndarray, env: Evaluator | None) -> tuple[np.ndarray, Actions]:
    action = action.astype(np.float32)
    if env is None:
        return action, Bounds.of(action.min(axis=0), action.max(axis=0))
    if action.shape[1:] != env.actions.example().shape:
        raise InputError(
            f"the log has actions of shape {action.shape[1:]}, but {env.name} has "
            f"{env.actions}. {_ADVICE}"
        )
    return action, env.actions
