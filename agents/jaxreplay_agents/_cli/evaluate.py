"""`jaxreplay evaluate`: playing a saved policy."""

import argparse

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli.fit import report
from jaxreplay_agents._envs.catalog import is_in_jax
from jaxreplay_agents._learners.policy import agent_of, load_policy, network_spec
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training import evaluators


def evaluate(args: argparse.Namespace) -> int:
    policy = load_policy(args.folder)
    name = args.env or policy.env_name
    if name is None:
        raise InputError("this policy was trained without an environment. Name one with --env.")
    if ":" in name.removeprefix("gymnasium:") and not args.env:
        # Gymnasium imports the module before the colon, and a file must never choose code to run.
        raise InputError(f"{name!r} imports a module. If you trust it, pass it as --env.")
    if policy.offline:
        evaluator = evaluators.for_logs(name)
    else:
        hosted = policy.gymnasium if name == policy.env_name else not is_in_jax(name)
        evaluator = evaluators.for_training(name, hosted, AGENTS[policy.agent_name].frames)
    actions = network_spec(policy).actions(policy.network)
    if policy.obs_shape != evaluator.obs_shape or not actions.within(evaluator.actions):
        raise InputError(
            f"the policy is for observations of shape {policy.obs_shape} and {actions}, "
            f"but {name} has {evaluator.obs_shape} and {evaluator.actions}."
        )
    returns = evaluator.mean_returns(agent_of(policy), policy.params, args.episodes, final=True)
    report(name, returns, args.episodes)
    return 0
