"""Acting by chunks: a policy plays all the actions that it predicted before it looks again."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._learners.agent import Agent, Player
from jaxreplay_agents._learners.bc import BC
from jaxreplay_agents._learners.networks import Actor


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class ChunkPlayer:
    """Plays a `BC`'s chunks one action at a time.

    Its memory is float32[batch, 1 + horizon * parts]: how many actions are left, and then their
    queue. So it is zeros at an episode's start, as a recurrent agent's is.
    """

    agent: BC

    def initial_memory(self, count: int) -> Array:
        """Returns the empty queues of `count` episodes."""
        return jnp.zeros((count, 1 + self.agent.horizon * self._parts), jnp.float32)

    def act(self, params: Params, obs: Observation, memory: Array) -> tuple[Array, Array]:
        """Returns each queue's next action, and the new memory. An empty queue gets a new chunk."""
        chunks = self.agent.chunk(params, obs)
        num_left, queue = jnp.split(memory, [1], axis=1)
        is_empty = num_left == 0
        queue = jnp.where(is_empty, chunks.reshape(queue.shape).astype(queue.dtype), queue)
        num_left = jnp.where(is_empty, self.agent.horizon, num_left)

        actions = queue.reshape(chunks.shape)[:, 0].astype(chunks.dtype)
        later_actions = jnp.roll(queue, -self._parts, axis=1)
        return actions, jnp.hstack([num_left - 1, later_actions])

    @property
    def _parts(self) -> int:
        """Returns how many numbers one action has."""
        network = self.agent.network
        return len(network.low) if isinstance(network, Actor) else 1


def player_of(agent: Agent) -> Player:
    """Returns what acts for a trained agent, which is the agent itself unless it has chunks."""
    if isinstance(agent, BC) and agent.horizon > 1:
        return ChunkPlayer(agent)
    return agent
