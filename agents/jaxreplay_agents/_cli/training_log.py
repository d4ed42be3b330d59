"""The log that a run trains on: it is read, checked, and described to the user."""

import argparse

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import logs, migration, sources, units
from jaxreplay_agents._cli.logs import LogRequest, Reading
from jaxreplay_agents._cli.record import LOG_CHECKSUM, Record
from jaxreplay_agents._learners.registry import AGENTS


def load(request: LogRequest, resumed: Record | None) -> Reading:
    """Returns the log, and prints what was concluded about it."""
    env = request.env
    recorded_checksum = resumed.flags.get(LOG_CHECKSUM) if resumed else None
    is_new = recorded_checksum is None
    if is_new:
        _check_limit_flags(request)
    if request.agent is not None:  # Reading may take long, so this refuses first if it can.
        check_keep_last_row(request.args, request.agent)
    with sources.reporting():
        reading = logs.read(request, env_limit=env.time_limit if env else None)
        if recorded_checksum is not None:
            reading = migration.reading_with_checksum(recorded_checksum, request, reading)
    check_keep_last_row(request.args, reading.agent)
    if AGENTS[reading.agent].needs_rewards:
        _refuse_dropped_rewards(reading.log, reading.agent)
    if is_new and env is not None:
        units.refuse_other_units(reading.log, env)
    _describe(reading, request)
    return reading


def check_keep_last_row(args: argparse.Namespace, agent: str) -> None:
    """Raises if `--keep-last-row` is given to an agent that learns from what follows an action."""
    if args.keep_last_row and AGENTS[agent].needs_rewards:
        raise InputError(
            f"--keep-last-row makes up a next observation, which {agent} would learn from. Drop "
            f"it, or use offline --agent {' or '.join(logs.imitators())}."
        )


def _check_limit_flags(request: LogRequest) -> None:
    """Raises if `--low` and `--high` are given where they mean nothing, or needed and left out."""
    low, high = request.args.low, request.args.high
    if not sources.is_robot_log(request.files):
        if low or high:
            raise InputError(
                "--low and --high are the limits of a robot's log, and this is none. Drop them."
            )
    elif request.env is not None and not (low and high):
        raise InputError(
            f"a robot's commands are scaled to [-1, 1]. Pass as --low and --high the commands for "
            f"which those actions stand in {request.env.name}."
        )


def _refuse_dropped_rewards(log: Episodes, agent: str) -> None:
    if log.returns.any() and not log.steps.reward.any():
        raise InputError(
            "the log's rewards all lie on the last rows of truncated episodes, which give no step, "
            f"so {agent} would learn from zeros. If those episodes terminated, start a run with "
            "--done terminated, or name their flag with --fields terminated=NAME. If not, log the "
            f"next observations, or use offline --agent {' or '.join(logs.imitators())}."
        )


def _describe(reading: Reading, request: LogRequest) -> None:
    env = request.env
    log = reading.log
    returns = f"mean return {log.mean_return:.1f}" if log.has_rewards else "no rewards"
    print(
        f"Read {log.rows:,} rows, {len(log):,} episodes, {returns}, "
        f"{log.transitions:,} transitions."
    )
    for note in reading.notes:
        print(note)
    unusable = log.rows - log.transitions
    if unusable:
        print(f"Rows that give no transition, such as a truncated episode's last: {unusable:,}.")
        takes_flag = reading.agent in logs.imitators() and not sources.is_robot_log(request.files)
        if takes_flag and not request.args.keep_last_row:
            print("To imitate the action that such a last row may hold, pass --keep-last-row.")

    if env is None:
        actions = reading.actions if reading.limits is None else Bounds.of(*reading.limits)
        print(f"Without --env nothing is evaluated, and the policy takes the log's {actions}.")
    elif isinstance(env.actions, Bounds):
        beyond = env.actions.beyond(log.steps.action).any(axis=1).sum()
        if beyond:
            print(f"Actions beyond the bounds of {env.name}, which count as on them: {beyond:,}.")
