"""The methods that the training loops call on an agent."""

from typing import Protocol, cast, runtime_checkable

import flax.linen as nn
import jax
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import AgentState, Memory, Observation, Params


class Feedforward(Protocol):
    """An agent without a memory, which is a pytree. `DQN` documents the methods."""

    def init(self, key: jax.Array, obs: Observation) -> AgentState: ...

    def act(self, params: Params, obs: Observation) -> jax.Array: ...

    def learn(
        self,
        state: AgentState,
        key: jax.Array,
        data: PyTree,
        weights: jax.Array,
        progress: ArrayLike,
    ) -> tuple[AgentState, jax.Array, jax.Array]:
        """Returns the new state, the loss, and each row's priority."""


@runtime_checkable
class ActsWithMemory(Protocol):
    """What acts with a memory, which is zeros at an episode's start. `R2D2` documents it."""

    def initial_memory(self, count: int) -> jax.Array: ...

    def act(
        self, params: Params, obs: Observation, memory: jax.Array
    ) -> tuple[jax.Array, jax.Array]: ...


@runtime_checkable
class Recurrent(ActsWithMemory, Protocol):
    """An agent that learns with a memory too. `R2D2` documents it."""

    def init(self, key: jax.Array, obs: Observation) -> AgentState: ...

    def learn(
        self,
        state: AgentState,
        key: jax.Array,
        data: jxr.Window,
        weights: jax.Array,
        progress: ArrayLike,
    ) -> tuple[AgentState, jax.Array, jax.Array, jax.Array]:
        """Returns the new state, the loss, each window's priority, and its new memories."""


Agent = Feedforward | Recurrent
Player = Feedforward | ActsWithMemory  # It acts in an environment, and need not learn.


@runtime_checkable
class SupportsSampling(Protocol):
    """An agent that draws its actions while it trains, before a trainer adds any epsilon."""

    def sample_actions(self, params: Params, key: jax.Array, obs: Observation) -> jax.Array: ...


@runtime_checkable
class SupportsMeasure(Protocol):
    """An agent that reports on its networks. `DQN` documents the method."""

    def measure(
        self, state: AgentState, key: jax.Array, data: PyTree, weights: jax.Array
    ) -> dict[str, jax.Array]: ...


@runtime_checkable
class SupportsWarmStart(Protocol):
    """An agent that can go on from another kind's networks. `DQN` documents the method."""

    def warm_start(self, untrained: AgentState, params: Params) -> AgentState: ...


class SupportsLosses(Protocol):
    """An agent that can score steps which it did not train on. `BC` documents the method."""

    def losses(self, params: Params, data: jxr.Step | jxr.Chunk) -> jax.Array: ...


class _HasNetwork(Protocol):
    network: nn.Module


def network_of(agent: Agent) -> nn.Module:
    """Returns the network of one of the package's own agents. The loops ask for none."""
    return cast(_HasNetwork, agent).network


def initial_memory(agent: Player, count: int) -> jax.Array | None:
    """Returns the memory at the start of `count` episodes, or None if the agent has none."""
    return agent.initial_memory(count) if isinstance(agent, ActsWithMemory) else None


def choose_actions(
    agent: Player, params: Params, obs: Observation, memory: Memory, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns any agent's actions and next memory. Without a key, the actions are greedy."""
    if isinstance(agent, ActsWithMemory):
        return agent.act(params, obs, cast(jax.Array, memory))
    if key is not None and isinstance(agent, SupportsSampling):
        return agent.sample_actions(params, key, obs), None
    return agent.act(params, obs), None
