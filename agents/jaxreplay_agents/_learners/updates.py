"""What every update uses: a network's training state, schedules and discounts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import jaxreplay as jxr

Data = jxr.Step | jxr.Transition
GAMMA = 0.99  # The agents' default. A trainer tells it by identity from a 0.99 that the user set.

# The learning rate is applied apart from this, so that it can be traced. There is no clipping: it
# would mute the rare batches that hold a termination, whose large errors matter most.
_OPTIMIZER = optax.scale_by_adam()


class TrainState(NamedTuple):
    """A network in training. The field names are keys in a run's checkpoint."""

    params: Any
    target_params: Any
    optimizer: Any

    @classmethod
    def of(cls, params: Any) -> "TrainState":
        return cls(params, jax.tree.map(jnp.copy, params), _OPTIMIZER.init(params))

    def descend(self, grads: Any, learning_rate: ArrayLike, target_rate: ArrayLike) -> "TrainState":
        """One step of Adam, after which the target moves `target_rate` of the way to follow."""
        directions, optimizer = _OPTIMIZER.update(grads, self.optimizer)
        params = jax.tree.map(lambda p, d: p - learning_rate * d, self.params, directions)
        target_params = optax.incremental_update(params, self.target_params, target_rate)
        return TrainState(params, target_params, optimizer)


def anneal(start: ArrayLike, end: ArrayLike, progress: ArrayLike) -> jax.Array:
    """A straight line from `start` to `end`, as `progress` goes from 0 to 1."""
    return jnp.asarray((1 - progress) * start + progress * end)


def as_transitions(data: Data, gamma: ArrayLike) -> jxr.Transition:
    """A `Step` is discounted by `gamma` unless it terminated. A `Transition` brings its own."""
    if isinstance(data, jxr.Transition):
        return data
    discount = jnp.where(data.terminated, 0.0, gamma)
    return jxr.Transition(data.obs, data.action, data.reward, discount, data.next_obs, data.extras)
