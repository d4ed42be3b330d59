"""What every update uses: a network's training state, schedules and discounts."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay_agents._learners.layers import with_statistics

Data = jxr.Step | jxr.Transition
GAMMA = 0.99  # The agents' default. A trainer tells it by identity from a 0.99 that the user set.

# The learning rate is applied apart from this, so that it can be traced. There is no clipping: it
# would mute the rare batches that hold a termination, whose large errors matter most.
_ADAM = optax.scale_by_adam()

# None is Adam at the agent's learning rate.
Optimizer: TypeAlias = optax.GradientTransformation | None


class Counted(NamedTuple):
    """The state of a user's optimizer, with the count of updates that Adam's has of its own."""

    count: Any
    inner: Any


class TrainState(NamedTuple):
    """A network in training. The field names are keys in a run's checkpoint."""

    params: Any
    target_params: Any  # None if no target reads this network.
    optimizer: Any
    support: Any = None  # float32[2]: a categorical `DQN`'s lowest and highest return.
    is_warm: Any = None  # True after `DQN.warm_start`, and else absent.

    @classmethod
    def of(
        cls, params: Any, optimizer: Optimizer = None, *, with_target: bool = True
    ) -> "TrainState":
        if optimizer is None:
            state = _ADAM.init(params)
        elif isinstance(optimizer, optax.GradientTransformation):
            state = Counted(jnp.int32(0), optimizer.init(params))
        else:
            raise ValueError(
                f"optimizer is {optimizer!r}, but must be an optax transformation, such as "
                f"optax.adamw(3e-4)."
            )
        target_params = jax.tree.map(jnp.copy, params) if with_target else None
        return cls(params, target_params, state)

    def descend(
        self,
        grads: Any,
        learning_rate: ArrayLike,
        target_rate: ArrayLike,
        optimizer: Optimizer = None,
    ) -> "TrainState":
        """One step of the optimizer, after which the target moves `target_rate` of the way."""
        if optimizer is None:
            directions, state = _ADAM.update(grads, self.optimizer)
            params = jax.tree.map(lambda p, d: p - learning_rate * d, self.params, directions)
        else:
            updates, inner = optimizer.update(grads, self.optimizer.inner, self.params)
            state = Counted(self.optimizer.count + 1, inner)
            params = with_statistics(optax.apply_updates(self.params, updates), of=self.params)
        target_params = self.target_params
        if target_params is not None:
            target_params = optax.incremental_update(params, target_params, target_rate)
        return self._replace(params=params, target_params=target_params, optimizer=state)


def anneal(start: ArrayLike, end: ArrayLike, progress: ArrayLike) -> jax.Array:
    """A straight line from `start` to `end`, as `progress` goes from 0 to 1."""
    return jnp.asarray((1 - progress) * start + progress * end)


def value_of(values: jax.Array, action: jax.Array) -> jax.Array:
    """`values[action]`. Unlike indexing, a mask has no scatter in its gradient."""
    chosen = jnp.expand_dims(jnp.arange(len(values)) == action, range(1, values.ndim))
    return jnp.where(chosen, values, 0).sum(axis=0)


def as_transitions(data: Data, gamma: ArrayLike) -> jxr.Transition:
    """A `Step` is discounted by `gamma` unless it terminated. A `Transition` brings its own."""
    if isinstance(data, jxr.Transition):
        return data
    discount = jnp.where(data.terminated, 0.0, gamma)
    return jxr.Transition(data.obs, data.action, data.reward, discount, data.next_obs, data.extras)
