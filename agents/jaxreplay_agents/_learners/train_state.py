"""A network in training: its parameters, its target, its optimizer and their schedules."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxreplay_agents._base.aliases import Params
from jaxreplay_agents._learners.layers import with_statistics

# The learning rate is applied apart from this, so that it can be traced. There is no clipping: it
# would mute the rare batches that hold a termination, whose large errors matter most.
_ADAM = optax.scale_by_adam()

# None stands for Adam at the agent's learning rate.
Optimizer: TypeAlias = optax.GradientTransformation | None


class CountingState(NamedTuple):
    """The state of a user's optimizer, with the count of updates that Adam's has of its own."""

    # The name hides `tuple.count`, so a type checker would refuse `jax.Array`.
    count: Any  # int32[]
    inner: optax.OptState


class TrainState(NamedTuple):
    """A network in training. The field names are keys in a run's checkpoint."""

    params: Params
    target_params: Params  # It is None if no target reads this network.
    optimizer: optax.OptState  # Adam's state, or a `CountingState`. Both have a `count` of updates.
    support: jax.Array | None = None  # float32[2]: a categorical `DQN`'s lowest and highest return.
    is_warm: jax.Array | None = None  # It is True after `DQN.warm_start`, and None otherwise.

    @classmethod
    def create(
        cls, params: Params, optimizer: Optimizer = None, *, with_target: bool = True
    ) -> "TrainState":
        """Returns the state before any update. Its target is a copy of `params`."""
        if optimizer is None:
            state = _ADAM.init(params)
        elif isinstance(optimizer, optax.GradientTransformation):
            state = CountingState(jnp.int32(0), optimizer.init(params))
        else:
            raise ValueError(
                f"optimizer is {optimizer!r}, but must be an optax transformation, such as "
                f"optax.adamw(3e-4)."
            )
        target_params = jax.tree.map(jnp.copy, params) if with_target else None
        return cls(params, target_params, state)

    def descend(
        self,
        grads: Params,
        learning_rate: ArrayLike,
        target_rate: ArrayLike,
        optimizer: Optimizer = None,
    ) -> "TrainState":
        """Returns the state after one step of the optimizer.

        The target then moves `target_rate` of the way to the new parameters.
        """
        if optimizer is None:
            directions, state = _ADAM.update(grads, self.optimizer)
            params = jax.tree.map(lambda p, d: p - learning_rate * d, self.params, directions)
        else:
            updates, inner = optimizer.update(grads, self.optimizer.inner, self.params)
            state = CountingState(self.optimizer.count + 1, inner)
            params = with_statistics(optax.apply_updates(self.params, updates), source=self.params)
        target_params = self.target_params
        if target_params is not None:
            target_params = optax.incremental_update(params, target_params, target_rate)
        return self._replace(params=params, target_params=target_params, optimizer=state)


def anneal(start: ArrayLike, end: ArrayLike, progress: ArrayLike) -> jax.Array:
    """Returns the value that goes linearly from `start` to `end` as `progress` goes from 0 to 1."""
    return jnp.asarray((1 - progress) * start + progress * end)
