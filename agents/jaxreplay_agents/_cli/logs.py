"""Reading a log into the form that agents train on."""

import argparse
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Actions, Bounds
from jaxreplay_agents._base.aliases import JsonObject, Limits
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import sources
from jaxreplay_agents._cli.log_matching import match_log, with_flat_action
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents.robot import RobotEpisodes


class LogRequest(NamedTuple):
    """A log that a command names, and what it is for."""

    files: list[Path]
    args: argparse.Namespace  # The command's flags say how to read it.
    env: Evaluator | None
    agent: str | None  # With None, the log decides.


class Reading(NamedTuple):
    """A log that has been read, and what was concluded from it."""

    log: Episodes  # It is in the form that agents take.
    actions: Actions  # This is the policy's action space.
    agent: str
    notes: list[str]  # These are for the user.
    limits: Limits | None  # The actions -1 and 1 stand for these, if the log is a robot's.


def read(request: LogRequest, **overrides: Any) -> Reading:
    """Returns the log, matched to the agent and the environment. `overrides` are for its reader."""
    files, args, env, agent = request
    log, notes = sources.load(files, args, **overrides)
    limits = log.limits if isinstance(log, RobotEpisodes) else None
    if not log.has_rewards:
        agent = _agent_without_rewards(files, agent)
    if not isinstance(log.steps.action, np.ndarray):
        log, order = with_flat_action(log)
        notes.append(f"The policy's action is these fields, flattened and side by side: {order}.")
    log, actions, agent = match_log(log, env, agent)
    if limits is not None and env is None:
        parts = len(limits[0])
        actions = Bounds.of([-1] * parts, [1] * parts)
    return Reading(log, actions, agent, notes, limits)


def facts(files: list[Path], log: Episodes) -> JsonObject:
    """Returns what a run's summary says of its log."""
    return {
        "files": [str(file) for file in files],
        "rows": log.rows,
        "episodes": len(log),
        "transitions": log.transitions,
        "mean_return": log.mean_return,
    }


def checksum(log: Episodes) -> str:
    """Returns a checksum of the log's steps, by which a resumed run knows them again."""
    crc = 0
    for column in jax.tree.leaves(log.steps):
        crc = zlib.crc32(np.ascontiguousarray(column).data, crc)
    return f"{crc:08x}"


def imitators() -> list[str]:
    """Returns the agents that need no rewards."""
    return [name for name, spec in AGENTS.items() if not spec.needs_rewards]


def _agent_without_rewards(files: list[Path], agent: str | None) -> str:
    """Returns the agent for a log that has no rewards. Raises if the user chose another."""
    suited = imitators()
    if agent not in (None, *suited):
        raise InputError(
            f"{files[0] if len(files) == 1 else 'a log'} has no rewards, which {agent} needs. "
            f"Use offline --agent {' or '.join(suited)}, or name them with --fields reward=NAME."
        )
    return agent or suited[0]
