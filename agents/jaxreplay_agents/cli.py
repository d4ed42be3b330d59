"""The `jaxreplay` command: its flags, and how a mistake is shown."""

import argparse
import contextlib
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jaxreplay as jxr
from jaxreplay_agents._base.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, InputError
from jaxreplay_agents._base.integers import INT32_MAX
from jaxreplay_agents._cli import recommend
from jaxreplay_agents._cli.convert import convert
from jaxreplay_agents._cli.evaluate import evaluate
from jaxreplay_agents._cli.inspect import inspect
from jaxreplay_agents._cli.offline import offline
from jaxreplay_agents._cli.plain_progress import plain_without_terminal
from jaxreplay_agents._cli.record import absolute
from jaxreplay_agents._cli.settings import LONGEST_N_STEP, REPLAYS
from jaxreplay_agents._cli.train import train
from jaxreplay_agents._cli.train_settings import MOST_APEX_ENVS
from jaxreplay_agents._cli.trainers import STORAGES
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training.evaluators import EPISODES

__all__ = ["main"]

_LOG_KINDS = "Minari, LeRobot, RLDS, HDF5, NPZ, CSV, Parquet, or a robot's YAML"
_LARGEST_SEED = 10**9


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    try:
        args = _parser().parse_args(argv)
        with plain_without_terminal():
            return args.command(args)
    except (InputError, OSError) as error:
        print(f"jaxreplay: error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake as an `InputError`, and so in one line."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


class _Version(argparse.Action):
    """Prints the version.

    Unlike argparse's own action, it makes its text only when asked, since that tries the kernels.
    """

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        version = importlib.metadata.version("jaxreplay")
        jax_version = importlib.metadata.version("jax")
        try:
            print(f"jaxreplay {version}, JAX {jax_version}, {jxr.kernel_status()}")
        except ValueError as error:
            raise InputError(str(error)) from None
        parser.exit()


def _count(text: str, least: int = 1, most: int = INT32_MAX) -> int:
    with contextlib.suppress(ValueError):
        if least <= int(text) <= most:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _add_command(
    commands: "argparse._SubParsersAction[_Parser]",
    name: str,
    run: Callable[[argparse.Namespace], int] | None,
    purpose: str,
) -> _Parser:
    parser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.set_defaults(command=run)
    return parser


def _parser() -> argparse.ArgumentParser:
    # A flag that `--resume` can take from a run has its default in `record.py`, and None here.
    parser = _Parser("jaxreplay", description="Train and evaluate agents.", allow_abbrev=False)
    about = "print the version, and whether a CPU uses the native kernels"
    parser.add_argument("--version", action=_Version, nargs=0, help=about)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    command = _add_command(commands, "train", train, "Train an agent in an environment.")
    _add_train_flags(command)
    _add_run_flags(command)
    _add_log_flags(command)

    command = _add_command(commands, "offline", offline, "Train an agent on logged episodes.")
    _add_offline_flags(command)
    _add_run_flags(command)
    _add_log_flags(command)

    command = _add_command(commands, "evaluate", evaluate, "Play a saved policy.")
    _add_evaluate_flags(command)

    purpose = "Describe a checkpoint, a journal or a data set."
    command = _add_command(commands, "inspect", inspect, purpose)
    _add_inspect_flags(command)
    _add_log_flags(command)

    purpose = "Write logged episodes as a Minari data set."
    command = _add_command(commands, "convert", convert, purpose)
    _add_convert_flags(command)
    _add_log_flags(command)

    purpose = "Learn what to show from a log of impressions."
    command = _add_command(commands, "recommend", None, purpose)
    subcommands = command.add_subparsers(title="commands", metavar="COMMAND", required=True)
    purpose = "Train a recommender, and report on the log's latest rows."
    recommend.add_train_flags(_add_command(subcommands, "train", recommend.train, purpose))
    purpose = "Print the best items for a history, as CSV."
    recommend.add_top_flags(_add_command(subcommands, "top", recommend.top, purpose))
    return parser


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", help="CartPole-v1 (the default), any name of gymnax or Gymnasium, or MODULE:NAME")
    agents = [name for name, spec in AGENTS.items() if "train" in spec.recipes]
    add("--agent", choices=agents, help="default: dqn, or td3 for continuous actions")
    add("--replay", choices=REPLAYS, help="default: the agent's")
    n_step = functools.partial(_count, most=LONGEST_N_STEP)
    add("--n-step", type=n_step, metavar="N", help="rewards in each target (default: the agent's)")
    add(
        "--steps",
        type=_count,
        metavar="N",
        help="environment steps for each seed (default: the agent's)",
    )
    add(
        "--offline-data",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="a log that gives half of each batch; with sac, this is RLPD",
    )
    add(
        "--storage",
        choices=STORAGES,
        help="where the buffer lies (default: device); host and disk train in Gymnasium",
    )
    add("--devices", type=_count, metavar="N", help="how many share the work (default: 1)")
    actors = functools.partial(_count, most=MOST_APEX_ENVS)
    add("--actors", type=actors, metavar="N", help="act in so many other processes, as Ape-X does")
    add("--init", type=absolute, metavar="RUN", help="start from this run's policy and scaling")


def _add_offline_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help=_LOG_KINDS)
    add("--env", help="the Gymnasium environment to evaluate in (default: none)")
    agents = [name for name, spec in AGENTS.items() if "offline" in spec.recipes]
    add(
        "--agent",
        choices=agents,
        help="default: dqn, or td3bc for continuous actions, or bc without rewards",
    )
    add("--steps", type=_count, metavar="N", help="updates (default: 20000)")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `train` and `offline` share."""
    add = parser.add_argument
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change a setting, as in hidden=256,256; repeat it for more; a wrong name lists all",
    )
    seed = functools.partial(_count, least=0, most=_LARGEST_SEED)
    add("--seed", type=seed, metavar="N", help="the first seed (default: 0)")
    add("--seeds", type=_count, metavar="N", help="how many seeds (default: 1)")
    add("--out", type=Path, metavar="DIR", help="where to write (default: a new one in runs/)")
    add(
        "--resume",
        action="store_true",
        help="go on with the run in --out, by its own flags; a larger --steps extends it",
    )
    add("--checkpoint-every", type=_seconds, metavar="SECONDS", help="default: 60")
    add(
        "--tensorboard",
        action="store_true",
        default=None,
        help="also write the metrics for TensorBoard",
    )
    for flag, end in [("--low", "least"), ("--high", "greatest")]:
        meaning = f"a robot's {end} command, as V W (default: its log's)"
        add(flag, nargs="+", type=float, metavar="X", help=meaning)


def _add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the --out of a run")
    add("--env", help="default: the run's own")
    add("--episodes", type=_count, metavar="N", default=EPISODES, help=f"default: {EPISODES}")


def _add_inspect_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="several are one data set")
    add("--json", action="store_true", help="print JSON")


def _add_convert_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="IN", help=_LOG_KINDS)
    add("out", type=Path, metavar="OUT", help="a new or empty folder")
    add(
        "--allow-partial",
        action="store_true",
        help="write what is there, though IN lacks some of its data",
    )


def _add_log_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how to read a log."""
    add = parser.add_argument
    add(
        "--time-limit",
        type=_count,
        metavar="N",
        help="for files that do not flag theirs (default: that of --env, if there is one)",
    )
    add(
        "--done",
        choices=["terminated", "truncated"],
        help="what a flag that only says 'ended' means (default: the lengths tell)",
    )
    add("--split", metavar="NAME", help="of RLDS or robomimic, or all (default: train)")
    add(
        "--fields",
        nargs="+",
        action="extend",
        metavar="[ROLE=]NAME",
        help="the observation's columns in the log, or another role's, as in action=force",
    )
    add(
        "--keep-last-row",
        action="store_true",
        default=None,
        help="keep a truncated episode's last action, for imitation; only bc trains with it",
    )
    add(
        "--image-size",
        nargs=2,
        type=_count,
        metavar=("HEIGHT", "WIDTH"),
        help="resize frames as they are decoded (default: as logged)",
    )
