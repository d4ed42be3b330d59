"""What the command line needs to know of an agent: its name, its networks and its defaults."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, cast

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.agent import Agent, network_of
from jaxreplay_agents._learners.networks import NetworkSpec

Command = Literal["train", "train --offline-data", "offline"]

_LEARNING_RATE_ON_IMAGES = 3e-4


class Recipe(NamedTuple):
    """The agent and the hyperparameters of a command's run. docs/agents.md has the main ones."""

    title: str
    agent: Agent
    steps: int
    batch_size: int = 64
    curve_episodes: int = 20
    curve_points: int = 20
    holdout: float = 0.0  # It applies to an agent that only imitates.
    # The rest apply online only.
    capacity: int = 400_000
    num_envs: int = 16
    updates: int = 1
    warmup_steps: int = 1000
    epsilon: float = 1.0
    final_epsilon: float = 0.1
    exploration_share: float = 0.2
    noise_steps: int = 1
    reward_clip: float = 0.0
    replay: str = "uniform"
    alpha: float = 0.6
    beta: float = 0.4
    n_step: int = 1
    # These three apply to a recurrent agent only.
    length: int = 16
    period: int = 8
    burn_in: int = 4


# It takes an observation's shape, and an action space of a kind that the agent takes.
RecipeFactory = Callable[[Shape, Any], Recipe]


class AgentSpec(NamedTuple):
    """All that the command line and the policy file know of an agent.

    Attributes:
        name: Its name in `--agent`, the policy file and the summary.
        from_network: Returns the agent that plays a saved network.
        networks: One network for each kind of action space that it takes.
        recipes: Its defaults, for each command that trains it.
        frames: How many of Atari's frames it sees at once.
        settings_for_log: Returns the defaults that suit a log, from its steps and action space.
        needs_rewards: Whether it cannot learn from a log that has no rewards.
    """

    name: str
    from_network: Callable[..., Agent]
    networks: tuple[NetworkSpec, ...]
    recipes: Mapping[Command, RecipeFactory]
    frames: int = 4
    settings_for_log: Callable[..., Mapping[str, float]] = lambda steps, actions: {}
    needs_rewards: bool = True

    def takes(self, space: type[Actions]) -> bool:
        """Returns whether the agent can act in this kind of action space."""
        return any(network.space is space for network in self.networks)


def replace_fields(agent: Agent, **changes: object) -> Agent:
    """Returns a copy of one of the package's own agents, which are dataclasses, with changes."""
    return dataclasses.replace(cast(Any, agent), **changes)


def slower_on_images(agent: Agent) -> Agent:
    """Returns the agent, with a lower learning rate if it convolves images."""
    if not network_of(agent).channels:
        return agent
    return replace_fields(agent, learning_rate=_LEARNING_RATE_ON_IMAGES)
