"""The `jaxreplay` command: its flags, and how a mistake is shown."""

import argparse
import contextlib
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jaxreplay as jxr
from jaxreplay_agents._base.errors import INTERRUPTED, MISTAKE, InputError
from jaxreplay_agents._cli import recommend
from jaxreplay_agents._cli.convert import convert
from jaxreplay_agents._cli.evaluate import evaluate
from jaxreplay_agents._cli.inspect import inspect
from jaxreplay_agents._cli.offline import offline as train_offline
from jaxreplay_agents._cli.plain_progress import plain_without_terminal
from jaxreplay_agents._cli.record import absolute
from jaxreplay_agents._cli.settings import LONGEST_N_STEP, REPLAYS
from jaxreplay_agents._cli.train import train as train_online
from jaxreplay_agents._cli.trainers import STORAGES
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training.evaluators import EPISODES

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    try:
        args = _parser().parse_args(argv)
        with plain_without_terminal():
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


class _Version(argparse.Action):
    """Unlike argparse's own, it makes its text only when asked, since that tries the kernels."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        ours, jax_version = map(importlib.metadata.version, ("jaxreplay", "jax"))
        try:
            print(f"jaxreplay {ours}, JAX {jax_version}, {jxr.kernel_status()}")
        except ValueError as error:
            raise InputError(str(error)) from None
        parser.exit()


def _count(text: str, least: int = 1, most: int = 2**31 - 1) -> int:
    with contextlib.suppress(ValueError):
        if least <= int(text) <= most:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")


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
    # A flag that `--resume` can take from a run has its default in `record.py`, and None here.
    parser = _Parser("jaxreplay", description="Train and evaluate agents.", allow_abbrev=False)
    about = "print the version, and whether a CPU uses the native kernels"
    parser.add_argument("--version", action=_Version, nargs=0, help=about)
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    count: dict[str, Any] = {"type": _count, "metavar": "N"}

    train = _command(group, "train", train_online, "Train an agent in an environment.")
    add = train.add_argument
    envs = "CartPole-v1 (the default), any name of gymnax or Gymnasium, or MODULE:NAME"
    add("--env", help=envs)
    agents = [name for name, spec in AGENTS.items() if "train" in spec.recipes]
    add("--agent", choices=agents, help="default: dqn, or td3 for continuous actions")
    add("--replay", choices=REPLAYS, help="default: the agent's")
    n_step = functools.partial(_count, most=LONGEST_N_STEP)
    add("--n-step", type=n_step, metavar="N", help="rewards in each target (default: the agent's)")
    add("--steps", **count, help="environment steps for each seed (default: the agent's)")
    logs = "a log that gives half of each batch; with sac, this is RLPD"
    add("--offline-data", nargs="+", type=Path, metavar="FILE", help=logs)
    where = "where the buffer lies (default: device); host and disk train in Gymnasium"
    add("--storage", choices=STORAGES, help=where)
    add("--devices", **count, help="how many share the work (default: 1)")
    add("--init", type=absolute, metavar="RUN", help="start from this run's policy and scaling")

    offline = _command(group, "offline", train_offline, "Train an agent on logged episodes.")
    add = offline.add_argument
    kinds = "Minari, LeRobot, RLDS, HDF5, NPZ, CSV, Parquet, or a robot's YAML"
    add("files", nargs="*", type=Path, metavar="FILE", help=kinds)
    add("--env", help="the Gymnasium environment to evaluate in (default: none)")
    agents = [name for name, spec in AGENTS.items() if "offline" in spec.recipes]
    default = "default: dqn, or td3bc for continuous actions, or bc without rewards"
    add("--agent", choices=agents, help=default)
    add("--steps", **count, help="updates (default: 20000)")

    for add in (train.add_argument, offline.add_argument):
        change = "change a setting, as in hidden=256,256; a wrong name lists them all"
        add("--set", action="append", default=[], metavar="NAME=VALUE", help=change)
        seed = functools.partial(_count, least=0, most=10**9)
        add("--seed", type=seed, metavar="N", help="the first seed (default: 0)")
        add("--seeds", **count, help="how many seeds (default: 1)")
        add("--out", type=Path, metavar="DIR", help="where to write (default: a new one in runs/)")
        resume = "go on with the run in --out, by its own flags; a larger --steps extends it"
        add("--resume", action="store_true", help=resume)
        add("--checkpoint-every", type=_seconds, metavar="SECONDS", help="default: 60")
        board = "also write the metrics for TensorBoard"
        add("--tensorboard", action="store_true", default=None, help=board)
        for flag, end in [("--low", "least"), ("--high", "greatest")]:
            limit = f"a robot's {end} command, as V W (default: its log's)"
            add(flag, nargs="+", type=float, metavar="X", help=limit)

    add = _command(group, "evaluate", evaluate, "Play a saved policy.").add_argument
    add("folder", type=Path, metavar="DIR", help="the --out of a run")
    add("--env", help="default: the run's own")
    add("--episodes", **count, default=EPISODES, help=f"default: {EPISODES}")

    look = _command(group, "inspect", inspect, "Describe a checkpoint, a journal or a data set.")
    add = look.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="several are one data set")
    add("--json", action="store_true", help="print JSON")

    copy = _command(group, "convert", convert, "Write logged episodes as a Minari data set.")
    copy.add_argument("files", nargs="+", type=Path, metavar="IN", help=kinds)
    copy.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    partial = "write what is there, though IN lacks some of its data"
    copy.add_argument("--allow-partial", action="store_true", help=partial)

    for add in (each.add_argument for each in (train, offline, look, copy)):
        limit = "for files that do not flag theirs (default: that of --env, if there is one)"
        add("--time-limit", **count, help=limit)
        meaning = "what a flag that only says 'ended' means (default: the lengths tell)"
        add("--done", choices=["terminated", "truncated"], help=meaning)
        add("--split", metavar="NAME", help="of RLDS or robomimic, or all (default: train)")
        columns = "the observation's columns in the log, or another role's, as in action=force"
        add("--fields", nargs="+", action="extend", metavar="[ROLE=]NAME", help=columns)

    outer = _command(group, "recommend", None, "Learn what to show from a log of impressions.")
    inner = outer.add_subparsers(title="commands", metavar="COMMAND", required=True)
    purpose = "Train a recommender, and report on the log's latest rows."
    recommend.add_flags(
        _command(inner, "train", recommend.train, purpose),
        _command(inner, "top", recommend.top, "Print the best items for a history, as CSV."),
    )
    return parser
