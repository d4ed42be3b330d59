"""`jaxreplay evaluate`: playing a saved policy."""

import argparse

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli.results import print_returns
from jaxreplay_agents._envs import gym
from jaxreplay_agents._envs.catalog import is_in_jax
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training import evaluators
from jaxreplay_agents._training.policy import Policy, agent_of, load_policy, network_spec


def evaluate(args: argparse.Namespace) -> int:
    """Runs the command, and returns its exit status."""
    policy = load_policy(args.folder)
    name = args.env or env_of(policy)
    if policy.offline:
        evaluator = evaluators.for_logs(name)
    else:
        in_gymnasium = policy.gymnasium if name == policy.env_name else not is_in_jax(name)
        evaluator = evaluators.for_training(name, in_gymnasium, AGENTS[policy.agent_name].frames)
    require_same_spaces(policy, evaluator)
    returns = evaluator.mean_returns(agent_of(policy), policy.params, args.episodes, final=True)
    print_returns(name, args.episodes, policy.seeds, returns.tolist())
    return 0


def env_of(policy: Policy) -> str:
    """Returns the name of a policy's environment. Raises if it has none that is safe to open."""
    if policy.env_name is None:
        raise InputError("this policy does not name its environment. Name one with --env.")
    gym.refuse_to_import(policy.env_name)
    return policy.env_name


def require_same_spaces(policy: Policy, env: evaluators.Evaluator) -> None:
    """Raises unless the policy can play in this environment."""
    actions = network_spec(policy).actions(policy.network)
    if policy.obs_shape != env.obs_shape or not actions.within(env.actions):
        raise InputError(
            f"the policy is for observations of shape {policy.obs_shape} and {actions}, "
            f"but {env.name} has {env.obs_shape} and {env.actions}."
        )
