"""The agents that the command line and the policy file know by name."""

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._learners import bc, dqn, iql, r2d2, rainbow, sac, td3bc
from jaxreplay_agents._learners.agent import Agent, network_of
from jaxreplay_agents._learners.recipe import Command

# A command's default is the first agent here that suits it.
_SPECS = (
    dqn.SPEC,
    rainbow.SPEC,
    r2d2.SPEC,
    td3bc.SPEC,
    td3bc.TD3_SPEC,
    sac.SPEC,
    iql.SPEC,
    bc.SPEC,
)
AGENTS = {spec.name: spec for spec in _SPECS}


def agents_for(command: Command, space: type[Actions]) -> list[str]:
    """Returns the agents that a command can train on this kind of actions, the default first."""
    return [name for name, spec in AGENTS.items() if command in spec.recipes and spec.takes(space)]


def agent_name(agent: Agent) -> str:
    """Returns the name under which a policy file holds what this agent has learned."""
    for name, spec in AGENTS.items():
        if isinstance(spec.from_network, type) and isinstance(agent, spec.from_network):
            is_rainbow = name == "dqn" and getattr(network_of(agent), "atoms", 1) > 1
            return "rainbow" if is_rainbow else name
    raise ValueError(f"a Policy plays the package's own agents, and not a {type(agent).__name__}.")
