"""What the online and the offline loop have in common."""

from typing import Any, NamedTuple

import jax


class Run(NamedTuple):
    """Everything that changes during training."""

    agent_state: Any
    buffer_state: Any
    episodes: Any  # One under way for each environment; None offline.
    key: jax.Array
    iteration: jax.Array  # [] int32

    @property
    def params(self) -> Any:
        """The parameters to act with."""
        return self.agent_state.params


class Metrics(NamedTuple):
    """What happened in each iteration. Every field has shape [iterations]."""

    learned: jax.Array  # Whether there was an update.
    loss: jax.Array  # Its loss, or the mean of several, or 0.
    episodes: jax.Array  # How many episodes ended.
    total_return: jax.Array  # The sum of their returns.
