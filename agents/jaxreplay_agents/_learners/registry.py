"""The agents that the command line and the policy file know by name."""

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._learners import bc, dqn, iql, r2d2, rainbow, sac, td3bc
from jaxreplay_agents._learners.agent import Command

_SPECS = (dqn.SPEC, rainbow.SPEC, r2d2.SPEC, td3bc.SPEC, td3bc.TD3_SPEC, sac.SPEC, iql.SPEC)
AGENTS = {spec.name: spec for spec in (*_SPECS, bc.SPEC)}


def agents_for(command: Command, space: type[Actions]) -> list[str]:
    """The agents that a command can train on this kind of action space, the default first."""
    return [name for name, spec in AGENTS.items() if command in spec.recipes and spec.takes(space)]
