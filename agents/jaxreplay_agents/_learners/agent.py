"""What an agent is: the methods that the loops call, and the spec that registers it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
from jax.typing import ArrayLike

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._learners.networks import NetworkSpec

Command = Literal["train", "offline"]


class Agent(Protocol):
    """A pytree that learns from batches. `DQN` documents the methods."""

    def init(self, key: jax.Array, obs: jax.Array) -> Any:
        """A state whose `params` are what `act` takes."""

    def act(self, params: Any, obs: jax.Array) -> jax.Array: ...

    def learn(
        self, state: Any, key: jax.Array, data: Any, weights: jax.Array, progress: ArrayLike
    ) -> tuple[Any, jax.Array, jax.Array]: ...


class Recipe(NamedTuple):
    """The agent and the hyperparameters of a command's run. docs/agents.md lists them."""

    title: str
    agent: Agent
    steps: int
    batch_size: int = 64
    # The rest apply online only.
    capacity: int = 400_000
    num_envs: int = 16
    warmup_steps: int = 1000
    exploration_share: float = 0.2


class AgentSpec(NamedTuple):
    """All that the command line and the policy file know of an agent."""

    name: str  # In `--agent`, the policy file and the summary.
    from_network: Callable[[Any], Agent]  # The agent that plays a saved `agent.network`.
    networks: tuple[NetworkSpec, ...]  # One for each kind of action space that it takes.
    # For each command that trains it: from an observation's shape and the action space.
    recipes: Mapping[Command, Callable[[tuple[int, ...], Any], Recipe]]

    def takes(self, space: type[Actions]) -> bool:
        return any(network.space is space for network in self.networks)
