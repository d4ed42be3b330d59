"""What TD3+BC and IQL share: an actor, twin critics, and the step that fits the critics."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay_agents._networks import Actor, Critic
from jaxreplay_agents._pytrees import STATIC
from jaxreplay_agents._run import anneal, as_transitions
from jaxreplay_agents._weights import Weights


class ActorCriticState(NamedTuple):
    actor: Weights
    critics: Weights  # Every array has a leading axis of 2.
    value: Weights | None = None  # IQL's alone.

    @property
    def params(self) -> Any:
        return self.actor.params


def critic_loss(q: jax.Array, target: jax.Array) -> jax.Array:
    """One transition's loss, summed over the critics' values `q`."""
    return jnp.sum((target - q) ** 2) / 2


def imitation_loss(action: jax.Array, logged: jax.Array) -> jax.Array:
    """The mean squared distance between the parts of two actions."""
    return jnp.mean((action - logged) ** 2)


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """Abstract: a subclass adds `learn`. Below `act`, all actions are in unit form."""

    network: Actor = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 1e-4
    gamma: ArrayLike = 0.99
    target_rate: ArrayLike = 0.02

    def init(self, key: jax.Array, obs: jax.Array) -> ActorCriticState:
        """An untrained state. Its networks will standardize observations as this batch asks."""
        keys = jax.random.split(key, 3)
        action = jnp.zeros((len(obs), len(self.network.low)))
        critics = jax.vmap(lambda key: self._critic.init(key, obs, action))(keys[1:])
        return ActorCriticState(Weights.of(self.network.init(keys[0], obs)), Weights.of(critics))

    def act(self, params: Any, obs: jax.Array) -> jax.Array:
        """The action for each of a batch of observations, within the actor's bounds."""
        return jnp.asarray(self.network.apply(params, obs))

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden)

    def _transitions(self, data: jxr.Step | jxr.Transition) -> jxr.Transition:
        action = self.network._bounds.to_unit(data.action)
        return as_transitions(data, self.gamma)._replace(action=action)

    def _propose(self, params: Any, obs: jax.Array) -> jax.Array:
        return jnp.asarray(self.network.apply(params, obs, unit=True))

    def _rate(self, params: Any, obs: jax.Array, action: jax.Array | None = None) -> jax.Array:
        """One critic's values, `[batch]`."""
        return jnp.asarray(self._critic.apply(params, obs, action))

    def _rate_twice(self, params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        """The twin critics' values, `[batch, 2]`."""
        return jax.vmap(self._rate, (0, None, None), 1)(params, obs, action)

    def _fit_critics(
        self,
        critics: Weights,
        data: jxr.Transition,
        next_value: jax.Array,
        weights: jax.Array,
        progress: ArrayLike,
    ) -> tuple[Weights, jax.Array, jax.Array]:
        """The new critics, their loss, and each row's mean absolute TD error."""
        target = data.reward + data.discount * next_value

        def loss_fn(params: Any) -> tuple[jax.Array, jax.Array]:
            q = self._rate_twice(params, data.obs, data.action)
            losses = jax.vmap(critic_loss)(q, target)
            return jnp.mean(weights * losses), jnp.abs(target[:, None] - q).mean(axis=1)

        (loss, errors), grads = jax.value_and_grad(loss_fn, has_aux=True)(critics.params)
        return self._descend(critics, grads, progress), loss, errors

    def _fit(
        self,
        network: Weights,
        losses: Callable[[Any], jax.Array],
        weights: jax.Array,
        progress: ArrayLike,
    ) -> Weights:
        """One step down the weighted mean of `losses(params)`, which has one for each row."""
        grads = jax.grad(lambda params: jnp.mean(weights * losses(params)))(network.params)
        return self._descend(network, grads, progress)

    def _descend(self, network: Weights, grads: Any, progress: ArrayLike) -> Weights:
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        return network.descend(grads, rate, self.target_rate)
