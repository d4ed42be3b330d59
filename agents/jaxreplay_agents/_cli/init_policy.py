"""`jaxreplay train --init RUN`: starting from the policy that another run saved."""

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.aliases import Params
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._cli.settings import Settings, network_settings, settings_of
from jaxreplay_agents._learners.agent import network_of
from jaxreplay_agents._learners.networks import Actor, bounds_of
from jaxreplay_agents._learners.recipe import Recipe
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._training.policy import Policy

_FINE_TUNING_TEMPERATURE = 0.01  # It then rises only as far as the target entropy needs.


def default_agent(policy: Policy) -> str:
    """Returns the policy's own agent if that trains online, and else one that takes its network."""
    if "train" in AGENTS[policy.agent_name].recipes:
        return policy.agent_name
    return "sac" if isinstance(policy.network, Actor) else "dqn"


def settings_for(policy: Policy, recipe: Recipe, changes: Settings) -> Settings:
    """Returns the policy's network as settings, and defaults that spare what it has learned."""
    settings = _network_settings(policy, recipe, changes)
    settings["epsilon"] = changes.get("final_epsilon", recipe.final_epsilon)
    if isinstance(recipe.agent, SAC):
        settings["temperature"] = _FINE_TUNING_TEMPERATURE
    if not isinstance(policy.network, Actor):
        defaults = settings_of(recipe, online=True)
        lower_rate = defaults["learning_rate"] / 10
        settings["learning_rate"] = max(lower_rate, defaults["final_learning_rate"])
    settings["limits"] = policy.limits
    return settings


def _network_settings(policy: Policy, recipe: Recipe, changes: Settings) -> Settings:
    """Returns the arguments of the policy's network. Raises unless this run can train that."""
    network = network_of(recipe.agent)
    usual = network_settings(network)
    saved = network_settings(policy.network)
    is_same_class = type(network) is type(policy.network)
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
    return saved


def tell_of_narrower_bounds(policy: Policy, actions: Actions) -> None:
    """Prints a note if the policy does not use the environment's whole range of actions."""
    if isinstance(policy.network, Actor) and bounds_of(policy.network) != actions:
        print(f"The policy keeps its narrower {bounds_of(policy.network)}.")


def params_for(policy: Policy, seed: int) -> Params:
    """Returns the parameters of the same seed. The policy's seeds repeat where it has too few."""
    index = (seed - policy.first_seed) % policy.num_seeds
    return tree_index(policy.params, index)
