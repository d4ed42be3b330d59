"""The `jaxreplay` command: its flags, and how a mistake is shown."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxreplay_agents._base.errors import INTERRUPTED, MISTAKE, InputError
from jaxreplay_agents._cli import commands, recommend, trainers
from jaxreplay_agents._cli.inspect import inspect
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training.evaluators import EPISODES

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    try:
        args = _parser().parse_args(argv)
        return args.command(args)
    except (InputError, OSError) as error:
        print(f"jaxreplay: error: {error}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def _count(text: str, most: int = 2**31 - 1) -> int:
    with contextlib.suppress(ValueError):
        if 1 <= int(text) <= most:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _command(
    group: Any, name: str, run: Callable[[argparse.Namespace], int] | None, purpose: str
) -> argparse.ArgumentParser:
    parser = group.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.set_defaults(command=run)
    return parser


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: `--seed 3` would silently mean three seeds.
    parser = _Parser("jaxreplay", description="Train and evaluate agents.", allow_abbrev=False)
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    count: dict[str, Any] = {"type": _count, "metavar": "N"}

    purpose = "Train DQN, or TD3 for continuous actions, online."
    train = _command(group, "train", commands.train, purpose)
    add = train.add_argument
    envs = "CartPole-v1 (the default), CartPole-v0, Pendulum-v1, or a gymnax name"
    add("--env", default="CartPole-v1", help=envs)
    add("--replay", choices=list(trainers.SAMPLERS), default="uniform", help="default: uniform")
    n_step = functools.partial(_count, most=trainers.LONGEST_N_STEP)
    add("--n-step", type=n_step, metavar="N", default=1, help="rewards in each target (default: 1)")
    steps = "environment steps for each seed (default: 400000, or 1000000 for images)"
    add("--steps", **count, help=steps)
    add("--devices", **count, default=1, help="how many share the work (default: 1)")

    offline = _command(group, "offline", commands.offline, "Train an agent on logged episodes.")
    add = offline.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="Minari, D4RL, d3rlpy or NPZ")
    add("--env", help="the Gymnasium environment to evaluate in (default: none)")
    agents = [name for name, spec in AGENTS.items() if "offline" in spec.recipes]
    add("--agent", choices=agents, help="default: dqn, or td3bc for continuous actions")
    add("--steps", **count, help="updates (default: 20000)")

    for add in (train.add_argument, offline.add_argument):
        add("--seeds", **count, default=1, help="how many seeds (default: 1)")
        add("--out", type=Path, metavar="DIR", help="where to write (default: a new one in runs/)")
        add("--resume", action="store_true", help="go on from the run's checkpoint, if it has one")
        add("--checkpoint-every", type=_seconds, default=60, metavar="SECONDS", help="default: 60")

    add = _command(group, "evaluate", commands.evaluate, "Play a saved policy.").add_argument
    add("folder", type=Path, metavar="DIR", help="the --out of a run")
    add("--env", help="default: the run's own")
    add("--episodes", **count, default=EPISODES, help=f"default: {EPISODES}")

    look = _command(group, "inspect", inspect, "Describe a checkpoint, a journal or a data set.")
    add = look.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="several are one data set")
    add("--json", action="store_true", help="print JSON")
    for add in (offline.add_argument, look.add_argument):
        add("--time-limit", **count, help="for files that do not flag theirs")

    outer = _command(group, "recommend", None, "Learn what to show from a log of impressions.")
    inner = outer.add_subparsers(title="commands", metavar="COMMAND", required=True)
    purpose = "Train a recommender, and report on the log's latest rows."
    recommend.add_flags(
        _command(inner, "train", recommend.train, purpose),
        _command(inner, "top", recommend.top, "Print the best items for a history, as CSV."),
    )
    return parser
