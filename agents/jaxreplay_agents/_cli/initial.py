"""`jaxreplay train --init RUN`: starting from the policy that another run saved."""

import operator
from typing import Any

import jax

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli.settings import Settings, network_settings
from jaxreplay_agents._learners.agent import Recipe
from jaxreplay_agents._learners.networks import Actor, bounds_of
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._training.policy import Policy


def default_agent(policy: Policy) -> str:
    """Returns the policy's own agent if that trains online, and else one that takes its network."""
    if "train" in AGENTS[policy.agent_name].recipes:
        return policy.agent_name
    return "sac" if isinstance(policy.network, Actor) else "dqn"


def settings_for(policy: Policy, recipe: Recipe, changes: Settings) -> Settings:
    """Returns the policy's network as settings, and defaults that spare what it has learned."""
    agent: Any = recipe.agent
    usual = network_settings(agent.network)
    saved = network_settings(policy.network)
    is_same_class = type(agent.network) is type(policy.network)
    needs_atoms = usual.get("atoms", 1) > 1
    has_atoms = saved.get("atoms", 1) > 1
    if not is_same_class or needs_atoms != has_atoms:
        raise InputError(
            f"--init has a policy of {policy.agent_name}, whose network {recipe.title} cannot "
            f"train. Use --agent {default_agent(policy)}."
        )
    if saved.pop("num_actions", None) != usual.get("num_actions"):
        raise InputError("--init has a policy for fewer actions than the environment has.")
    for name in saved.keys() & changes.keys():
        if changes[name] != saved[name]:
            raise InputError(f"--init decides the network, whose {name} is {saved[name]}.")

    fine_tuning: Settings = {"epsilon": changes.get("final_epsilon", recipe.final_epsilon)}
    if isinstance(agent, SAC):
        fine_tuning["temperature"] = 0.01  # It rises only as far as the target entropy needs.
    if not isinstance(policy.network, Actor):
        fine_tuning["learning_rate"] = max(agent.learning_rate / 10, agent.final_learning_rate)
    return saved | fine_tuning | {"limits": policy.limits}


def tell_of_narrower_bounds(policy: Policy, actions: Actions) -> None:
    if isinstance(policy.network, Actor) and bounds_of(policy.network) != actions:
        print(f"The policy keeps its narrower {bounds_of(policy.network)}.")


def params_for(policy: Policy, seed: int) -> Any:
    """Returns the parameters of the same seed. The policy's seeds repeat where it has too few."""
    place = (seed - policy.first_seed) % policy.num_seeds
    return jax.tree.map(operator.itemgetter(place), policy.params)
