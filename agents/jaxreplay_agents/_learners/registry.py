"""The agents that the command line and the policy file know by name."""

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._learners import dqn, iql, td3bc
from jaxreplay_agents._learners.agent import Command

AGENTS = {spec.name: spec for spec in (dqn.SPEC, td3bc.SPEC, iql.SPEC)}


def agents_for(command: Command, space: type[Actions]) -> list[str]:
    """The agents that a command can train on this kind of action space, the default first."""
    return [name for name, spec in AGENTS.items() if command in spec.recipes and spec.takes(space)]
