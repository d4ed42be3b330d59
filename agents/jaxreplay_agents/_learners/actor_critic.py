"""What TD3+BC, IQL and SAC share: an actor, twin critics, and the step that fits the critics."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay_agents._base.observations import count_rows
from jaxreplay_agents._base.pytrees import STATIC
from jaxreplay_agents._learners.networks import Actor, Critic, bounds_of
from jaxreplay_agents._learners.updates import (
    GAMMA,
    Data,
    Optimizer,
    TrainState,
    anneal,
    as_transitions,
)


class ActorCriticState(NamedTuple):
    actor: TrainState
    critics: TrainState  # Every array has a leading axis of 2.
    value: TrainState | None = None  # IQL's alone.
    log_temperature: TrainState | None = None  # SAC's alone.

    @property
    def params(self) -> Any:
        return self.actor.params


def critic_loss(q: Array, target: Array) -> Array:
    """One transition's loss, summed over the critics' values `q`."""
    return jnp.sum((target - q) ** 2) / 2


def imitation_loss(action: Array, logged: Array) -> Array:
    """The mean squared distance between the parts of two actions."""
    return jnp.mean((action - logged) ** 2)


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """Abstract: a subclass adds `learn`. Below `act`, all actions are in unit form."""

    network: Actor = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 1e-4
    gamma: ArrayLike = GAMMA
    target_rate: ArrayLike = 0.02
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)

    def init(self, key: Array, obs: Any) -> ActorCriticState:
        """An untrained state. Its networks will standardize observations as this batch asks."""
        keys = jax.random.split(key, 3)
        action = jnp.zeros((count_rows(obs), len(self.network.low)))
        critics = jax.vmap(lambda key: self._critic.init(key, obs, action))(keys[1:])
        actor = TrainState.of(self._init_actor(keys[0], obs), self.optimizer)
        return ActorCriticState(actor, TrainState.of(critics, self.optimizer))

    def act(self, params: Any, obs: Any) -> Array:
        """The action for each of a batch of observations, within the actor's bounds."""
        return jnp.asarray(self.network.apply(params, obs))

    def _init_actor(self, key: Array, obs: Any) -> Any:
        return self.network.init(key, obs)

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden)

    def _transitions(self, data: Data) -> jxr.Transition:
        action = bounds_of(self.network).to_unit(data.action)
        return as_transitions(data, self.gamma)._replace(action=action)

    def _propose(self, params: Any, obs: Array) -> Array:
        return jnp.asarray(self.network.apply(params, obs, unit=True))

    def _value(self, params: Any, obs: Array, action: Array | None = None) -> Array:
        """One critic's values, `[batch]`."""
        return jnp.asarray(self._critic.apply(params, obs, action))

    def _twin_values(self, params: Any, obs: Array, action: Array) -> Array:
        """The twin critics' values, `[batch, 2]`."""
        return jax.vmap(self._value, (0, None, None), 1)(params, obs, action)

    def _fit_critics(
        self,
        critics: TrainState,
        data: jxr.Transition,
        next_value: Array,
        weights: Array,
        progress: ArrayLike,
    ) -> tuple[TrainState, Array, Array]:
        """The new critics, their loss, and each row's mean absolute TD error."""
        target = data.reward + data.discount * next_value

        def loss_fn(params: Any) -> tuple[Array, Array]:
            q = self._twin_values(params, data.obs, data.action)
            losses = jax.vmap(critic_loss)(q, target)
            return jnp.mean(weights * losses), jnp.abs(target[:, None] - q).mean(axis=1)

        (loss, errors), grads = jax.value_and_grad(loss_fn, has_aux=True)(critics.params)
        return self._descend(critics, grads, progress), loss, errors

    def _fit(
        self,
        network: TrainState,
        losses: Callable[[Any], Array],
        weights: Array,
        progress: ArrayLike,
    ) -> TrainState:
        """One step down the weighted mean of `losses(params)`, which has one for each row."""
        grads = jax.grad(lambda params: jnp.mean(weights * losses(params)))(network.params)
        return self._descend(network, grads, progress)

    def _descend(self, network: TrainState, grads: Any, progress: ArrayLike) -> TrainState:
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        return network.descend(grads, rate, self.target_rate, self.optimizer)
