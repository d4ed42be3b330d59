"""What an agent is: the methods that the loops call, and the spec that registers it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax
from jax.typing import ArrayLike

from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.networks import NetworkSpec

Command = Literal["train", "train --offline-data", "offline"]


class Feedforward(Protocol):
    """A pytree that learns from batches. `DQN` documents the methods."""

    def init(self, key: jax.Array, obs: Any) -> Any:
        """A state whose `params` are what `act` takes."""

    def act(self, params: Any, obs: Any) -> jax.Array: ...

    def learn(
        self, state: Any, key: jax.Array, data: Any, weights: jax.Array, progress: ArrayLike
    ) -> tuple[Any, jax.Array, jax.Array]: ...


@runtime_checkable
class Stochastic(Protocol):
    """An agent that draws its actions while it trains, before a trainer adds any epsilon."""

    def sample_actions(self, params: Any, key: jax.Array, obs: Any) -> jax.Array: ...


@runtime_checkable
class Recurrent(Protocol):
    """An agent with a memory, which is zeros at an episode's start. `R2D2` documents it."""

    def init(self, key: jax.Array, obs: Any) -> Any: ...

    def initial_memory(self, count: int) -> jax.Array: ...

    def act(self, params: Any, obs: Any, memory: jax.Array) -> tuple[jax.Array, jax.Array]: ...

    def learn(
        self, state: Any, key: jax.Array, data: Any, weights: jax.Array, progress: ArrayLike
    ) -> tuple[Any, jax.Array, jax.Array, jax.Array]: ...


@runtime_checkable
class Measuring(Protocol):
    """An agent that reports on its networks. `DQN` documents the method."""

    def measure(
        self, state: Any, key: jax.Array, data: Any, weights: jax.Array
    ) -> dict[str, jax.Array]: ...


@runtime_checkable
class WarmStarting(Protocol):
    """An agent that can go on from another kind's networks. `DQN` documents the method."""

    def warm_start(self, untrained: Any, params: Any) -> Any: ...


Agent = Feedforward | Recurrent


def initial_memory(agent: Agent, count: int) -> Any:
    return agent.initial_memory(count) if isinstance(agent, Recurrent) else None


def choose(
    agent: Agent, params: Any, obs: Any, memory: Any, key: jax.Array | None = None
) -> tuple[jax.Array, Any]:
    """Any agent's actions and next memory. Without a key, the actions are greedy."""
    if isinstance(agent, Recurrent):
        return agent.act(params, obs, memory)
    if key is not None and isinstance(agent, Stochastic):
        return agent.sample_actions(params, key, obs), None
    return agent.act(params, obs), None


def slower_on_images(agent: Any) -> Any:
    """Returns the agent, with a lower learning rate if it convolves images."""
    if not agent.network.channels:
        return agent
    return dataclasses.replace(agent, learning_rate=3e-4)


class Recipe(NamedTuple):
    """The agent and the hyperparameters of a command's run. docs/agents.md lists them."""

    title: str
    agent: Agent
    steps: int
    batch_size: int = 64
    curve_episodes: int = 20
    curve_points: int = 20
    holdout: float = 0.0  # For an agent that only imitates.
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
    # And these to a recurrent agent only.
    length: int = 16
    period: int = 8
    burn_in: int = 4


class AgentSpec(NamedTuple):
    """All that the command line and the policy file know of an agent."""

    name: str  # In `--agent`, the policy file and the summary.
    from_network: Callable[[Any], Agent]  # The agent that plays a saved `agent.network`.
    networks: tuple[NetworkSpec, ...]  # One for each kind of action space that it takes.
    # For each command that trains it: from an observation's shape and the action space.
    recipes: Mapping[Command, Callable[[Shape, Any], Recipe]]
    frames: int = 4  # How many of Atari's it sees at once.
    # Defaults that suit a log, from its steps and the action space.
    for_log: Callable[[Any, Any], Mapping[str, Any]] = lambda steps, actions: {}
    needs_rewards: bool = True

    def takes(self, space: type[Actions]) -> bool:
        return any(network.space is space for network in self.networks)
