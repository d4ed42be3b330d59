"""Where `jaxreplay train` trains: in JAX if an environment has the name, and else in Gymnasium."""

import argparse
from typing import NamedTuple

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import init_policy
from jaxreplay_agents._cli.evaluate import env_of, require_same_spaces
from jaxreplay_agents._cli.record import IN_GYMNASIUM, Record
from jaxreplay_agents._envs import gym
from jaxreplay_agents._envs.catalog import is_in_jax
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training import evaluators
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.policy import Policy

DEFAULT_ENV = "CartPole-v1"
_APEX_AGENTS = "dqn", "rainbow"


class TrainEnv(NamedTuple):
    """The environment of an online run."""

    evaluator: Evaluator  # It has the name and the spaces.
    in_gymnasium: bool
    is_atari: bool
    frames: int  # An observation stacks so many, if the environment is Atari.


def choose_env_and_agent(
    args: argparse.Namespace, resumed: Record | None, policy: Policy | None
) -> TrainEnv:
    """Returns the run's environment, and sets `args.env` and `args.agent` if they were left out.

    Args:
        policy: The policy of `--init`, which then gives the defaults.
    """
    if not args.env:
        args.env = DEFAULT_ENV if policy is None else env_of(policy)
    if not args.agent and policy is not None:
        args.agent = init_policy.default_agent(policy)
    in_gymnasium = _is_in_gymnasium(args, resumed, policy)
    _check_flags(args, in_gymnasium)

    env = describe_env(args.env, args.agent, in_gymnasium=in_gymnasium)
    if policy is not None:
        require_same_spaces(policy, env.evaluator)
        init_policy.tell_of_narrower_bounds(policy, env.evaluator.actions)
    args.agent = _agent_for(env.evaluator, args.agent)
    if args.actors and args.agent not in _APEX_AGENTS:
        raise InputError(f"--actors is for {' and '.join(_APEX_AGENTS)}, and not {args.agent}.")
    return env


def describe_env(name: str, agent: str, *, in_gymnasium: bool) -> TrainEnv:
    """Returns an environment as an agent of this name sees it."""
    frames = AGENTS.get(agent, AGENTS["dqn"]).frames
    evaluator = evaluators.for_training(name, in_gymnasium, frames)
    is_atari = in_gymnasium and gym.is_atari(name)
    return TrainEnv(evaluator, in_gymnasium, is_atari, frames)


def _is_in_gymnasium(
    args: argparse.Namespace, resumed: Record | None, policy: Policy | None
) -> bool:
    if resumed is not None:  # A run stays where it began, though gymnax has been installed since.
        return resumed.flags[IN_GYMNASIUM]
    if policy is not None and policy.gymnasium and policy.env_name == args.env:
        return True
    return args.storage != "device" or bool(args.actors) or not is_in_jax(args.env)


def _check_flags(args: argparse.Namespace, in_gymnasium: bool) -> None:
    """Raises if flags do not go together, or with the environment."""
    if args.actors and (args.offline_data or args.seeds > 1 or args.devices > 1):
        raise InputError("--actors cannot be used with --offline-data, --seeds or --devices.")
    if args.devices > 1 and (in_gymnasium or args.offline_data):
        raise InputError("--devices needs an environment in JAX, and no --offline-data.")
    if (args.low or args.high) and not args.offline_data:
        raise InputError("--low and --high are the limits of a robot's log, in --offline-data.")
    if args.storage == "device" and not args.actors:
        return
    if not in_gymnasium or (is_in_jax(args.env) and not gym.has_name(args.env)):
        flag = "--actors" if args.actors else f"--storage {args.storage}"
        raise InputError(
            f"{flag} needs an environment in Gymnasium, but this run's {args.env} is in JAX."
        )


def _agent_for(env: Evaluator, name: str | None) -> str:
    """Returns the named agent, or the default one. Raises if it does not suit the actions."""
    suited = agents_for("train", type(env.actions))
    if name not in (None, *suited):
        raise InputError(f"{env.name} has {env.actions}, so --agent must be {' or '.join(suited)}.")
    return name or suited[0]
