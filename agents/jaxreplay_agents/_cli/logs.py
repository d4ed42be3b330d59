"""Reading a log, and matching it to the agent and the environment."""

import argparse
import contextlib
import dataclasses
import itertools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli import old_runs, sources, units
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents.robot import RobotEpisodes

_ADVICE = "Pass the --env that the log was recorded in."
_MOST_CHOICES = 100_000  # Past this the actions are ids, and an output for each would not fit.


class Reading(NamedTuple):
    log: Episodes  # As agents take it.
    actions: Actions  # The policy's.
    agent: str
    remarks: list[str]  # For the user.
    limits: Any  # A robot's, for which the actions -1 and 1 stand. None for other logs.


def read(
    files: list[Path],
    args: argparse.Namespace,
    env: Evaluator | None,
    agent: str | None,
    begun_with: str | None,
) -> Reading:
    """Returns the log, and prints what was concluded about it.

    Args:
        begun_with: The checksum of the log with which a resumed run began.
    """
    if begun_with is None:
        _check_limits(files, args, env)
    with sources.reporting():
        reading = _read(files, args, env, agent, env_limit=env.time_limit if env else None)
        if begun_with is not None and checksum(reading.log) != begun_with:
            reading = _read_as_begun(files, args, env, agent, begun_with) or reading
    log, actions = reading.log, reading.actions
    if AGENTS[reading.agent].needs_rewards:
        _refuse_dropped_rewards(log, reading.agent)
    if env is not None and begun_with is None:
        units.refuse_other_units(log, env)

    returns = f"mean return {log.mean_return:.1f}" if log.has_rewards else "no rewards"
    print(
        f"Read {log.rows:,} rows, {len(log):,} episodes, {returns}, "
        f"{log.transitions:,} transitions."
    )
    for remark in reading.remarks:
        print(remark)
    if unusable := log.rows - log.transitions:
        print(f"Rows that give no transition, such as a truncated episode's last: {unusable:,}.")
    if reading.limits is not None:
        actions = Bounds.of(*reading.limits)
    if env is None:
        print(f"Without --env nothing is evaluated, and the policy takes the log's {actions}.")
    if env is not None and isinstance(env.actions, Bounds):
        beyond = env.actions.beyond(log.steps.action).any(axis=1).sum()
        if beyond:
            print(f"Actions beyond the bounds of {env.name}, which count as on them: {beyond:,}.")
    return reading


def facts(files: list[Path], log: Episodes) -> dict[str, Any]:
    """Returns what a run's summary says of its log."""
    counts = {"rows": log.rows, "episodes": len(log), "transitions": log.transitions}
    return {"files": list(map(str, files)), **counts, "mean_return": log.mean_return}


def checksum(log: Episodes) -> str:
    crc = 0
    for column in jax.tree.leaves(log.steps):
        crc = zlib.crc32(np.ascontiguousarray(column).data, crc)
    return f"{crc:08x}"


def _read(
    files: list[Path],
    args: argparse.Namespace,
    env: Evaluator | None,
    agent: str | None,
    **changes: Any,
) -> Reading:
    log, remarks = sources.load(files, args, **changes)
    limits = log.limits if isinstance(log, RobotEpisodes) else None
    if not log.has_rewards:
        agent = _without_rewards(files, agent)
    if not isinstance(log.steps.action, np.ndarray):
        log, order = _with_flat_action(log)
        remarks.append(f"The policy's action is these fields, flattened and side by side: {order}.")
    log, actions, agent = _match(log, env, agent)
    if limits is not None and env is None:
        actions = Bounds.of([-1] * len(limits[0]), [1] * len(limits[0]))
    return Reading(log, actions, agent, remarks, limits)


def _read_as_begun(
    files: list[Path],
    args: argparse.Namespace,
    env: Evaluator | None,
    agent: str | None,
    begun_with: str,
) -> Reading | None:
    """Returns the reading that has a run's checksum, if some `--done` and `--split` give it.

    This is the migration of checkpoints whose runs took no time limit from `--env`, read every
    split of robomimic, did not tell by the lengths why an episode ended, or assumed a robot's
    limits.
    """
    dones = [args.done] if args.done else ["truncated", None, "terminated"]
    splits = [args.split] if args.split else [None, "all"]
    ways = [{"done": done, "split": split} for split, done in itertools.product(splits, dones)]
    if sources.is_robot_log(files):
        ways = [{"robot_options": old_runs.ROBOT_READING}]
    for way in ways:
        with contextlib.suppress(ValueError):
            reading = _read(files, args, env, agent, **way)
            if checksum(reading.log) == begun_with:
                remark = "This run goes on reading its log as it began to. A new one would not."
                return reading._replace(remarks=[*reading.remarks, remark])
    return None


def _imitators() -> list[str]:
    return [name for name, spec in AGENTS.items() if not spec.needs_rewards]


def _refuse_dropped_rewards(log: Episodes, agent: str) -> None:
    if log.returns.any() and not log.steps.reward.any():
        raise InputError(
            "the log's rewards all lie on the last rows of truncated episodes, which give no step, "
            f"so {agent} would learn from zeros. If those episodes terminated, start a run with "
            "--done terminated, or name their flag with --fields terminated=NAME. If not, log the "
            f"next observations, or use offline --agent {' or '.join(_imitators())}."
        )


def _check_limits(files: list[Path], args: argparse.Namespace, env: Evaluator | None) -> None:
    if not sources.is_robot_log(files):
        if args.low or args.high:
            raise InputError(
                "--low and --high are the limits of a robot's log, and this is none. Drop them."
            )
    elif env is not None and not (args.low and args.high):
        raise InputError(
            f"a robot's commands are scaled to [-1, 1]. Pass as --low and --high the commands for "
            f"which those actions stand in {env.name}."
        )


def _without_rewards(files: list[Path], agent: str | None) -> str:
    suited = _imitators()
    if agent not in (None, *suited):
        raise InputError(
            f"{files[0] if len(files) == 1 else 'a log'} has no rewards, which {agent} needs. "
            f"Use offline --agent {' or '.join(suited)}, or name them with --fields reward=NAME."
        )
    return agent or suited[0]


def _with_flat_action(log: Episodes) -> tuple[Episodes, str]:
    """Returns the log with its action's fields side by side, and their names in that order."""
    named = jax.tree_util.tree_leaves_with_path(log.steps.action)
    order = ", ".join("/".join(map(_field_name, path)) for path, _ in named)
    action = np.hstack([part.reshape(len(part), -1) for _, part in named])
    return dataclasses.replace(log, steps=log.steps._replace(action=action)), order


def _field_name(entry: Any) -> str:
    """Returns the key or the place of a field, in the dicts and tuples that a log's action has."""
    return str(entry.key if isinstance(entry, jax.tree_util.DictKey) else entry.idx)


def _match(
    log: Episodes, env: Evaluator | None, agent: str | None
) -> tuple[Episodes, Actions, str]:
    obs, action = log.steps.obs, log.steps.action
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

    spaces = [space for space in (Choices, Bounds) if agent is None or AGENTS[agent].takes(space)]
    if env is not None:
        if (space := type(env.actions)) not in spaces:
            raise InputError(f"{env.name} has {env.actions}, so {_agent_rule(space)}.")
    else:
        # Whole numbers can be either kind, so they decide only if the agent takes both.
        numbered = action.dtype.kind != "f" and action[0].size == 1 and action.min() >= 0
        space = spaces[0] if numbered else spaces[-1]
    agent = agent or agents_for("offline", space)[0]
    action = action.reshape(len(action), -1)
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
