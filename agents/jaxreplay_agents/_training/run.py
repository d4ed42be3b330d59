"""The state that every training loop carries, and the metrics that it returns."""

from typing import Any, NamedTuple

import jax

from jaxreplay_agents._base.aliases import AgentState, Params, ReplayState


class Run(NamedTuple):
    """Everything that changes during training."""

    agent_state: AgentState
    buffer_state: ReplayState  # A `GymnasiumTrainer` has a `jxr.Stateful` here.
    # These are the episodes under way: a batch of `Episode`s, a `VectorEpisodes`, an `ActorPool`,
    # or offline None.
    episodes: Any
    key: jax.Array
    iteration: jax.Array  # int32[]

    @property
    def params(self) -> Params:
        """Returns the parameters to act with."""
        return self.agent_state.params


class Metrics(NamedTuple):
    """What happened in each iteration. Every field has shape [iterations]."""

    learned: jax.Array  # Whether there was an update.
    loss: jax.Array  # Its loss, or the mean of several, or 0.
    episodes: jax.Array  # How many episodes ended.
    total_return: jax.Array  # The sum of their returns.
