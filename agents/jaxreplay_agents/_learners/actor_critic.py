"""What TD3+BC, IQL and SAC share: an actor, twin critics, and the step that fits the critics."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import STATIC
from jaxreplay_agents._base.observations import count_rows
from jaxreplay_agents._learners.images import Convolutions
from jaxreplay_agents._learners.networks import Actor, Critic, bounds_of
from jaxreplay_agents._learners.updates import (
    GAMMA,
    Data,
    Optimizer,
    TrainState,
    anneal,
    as_transitions,
)
from jaxreplay_agents._learners.warm_start import restarted

_SHORTEST_FADE = 20_000  # In updates. In a shorter run, the critics have learned too little.


class ActorCriticState(NamedTuple):
    actor: TrainState
    critics: TrainState  # Every array has a leading axis of 2.
    value: TrainState | None = None  # IQL's alone.
    log_temperature: TrainState | None = None  # SAC's alone.
    anchor: Any = None  # After `warm_start`: the actor's parameters as they were then.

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
    anchor_weight: ArrayLike = 0.5

    _actor_has_target: ClassVar[bool] = False

    def init(self, key: Array, obs: Any) -> ActorCriticState:
        """An untrained state. Its networks will standardize observations as this batch asks."""
        keys = jax.random.split(key, 3)
        action = jnp.zeros((count_rows(obs), len(self.network.low)))
        critics = jax.vmap(lambda key: self._critic.init(key, obs, action))(keys[1:])
        params = self._init_actor(keys[0], obs)
        actor = TrainState.of(params, self.optimizer, with_target=self._actor_has_target)
        return ActorCriticState(actor, TrainState.of(critics, self.optimizer))

    def warm_start(self, untrained: ActorCriticState, params: Any) -> ActorCriticState:
        """Returns a state from `init` whose actor has the `params` of another agent's.

        The critics stay untrained, but standardize observations as that actor does.
        """
        actor = restarted(untrained.actor, params, self.optimizer)
        critics = self._with_scaling(untrained.critics, params)
        value = untrained.value and self._with_scaling(untrained.value, params)
        anchor = jax.tree.map(jnp.copy, actor.params)
        return untrained._replace(actor=actor, critics=critics, value=value, anchor=anchor)

    def act(self, params: Any, obs: Any) -> Array:
        """The action for each of a batch of observations, within the actor's bounds."""
        return jnp.asarray(self.network.apply(params, obs))

    def _init_actor(self, key: Array, obs: Any) -> Any:
        return self.network.init(key, obs)

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden, convolutions=Convolutions.of(self.network))

    def _with_scaling(self, critic: TrainState, actor_params: Any) -> TrainState:
        layers = critic.params["params"]
        if "obs" not in layers:  # Every field is an image.
            return critic
        # Twin critics each get a copy.
        scaling = jax.tree.map(jnp.full_like, layers["obs"], actor_params["params"]["obs"])
        return restarted(critic, {"params": layers | {"obs": scaling}}, self.optimizer)

    def _anchored(
        self, losses: Array, state: ActorCriticState, params: Any, obs: Any, progress: ArrayLike
    ) -> Array:
        """Returns the actor's losses, plus a pull towards the `anchor` if there is one."""
        if state.anchor is None:
            return losses
        actions, anchors = self._propose(params, obs), self._propose(state.anchor, obs)
        faded = jnp.minimum(progress, state.critics.optimizer.count / _SHORTEST_FADE)
        # The pull never reaches 0: the critics stay wrong about states that a good policy avoids.
        weight = anneal(self.anchor_weight, self.anchor_weight / 20, faded)
        # In units of the losses' spread, it depends on no scale or shift of the rewards.
        spread = jax.lax.stop_gradient(losses.std())
        return losses + weight * spread * jax.vmap(imitation_loss)(actions, anchors)

    def _mean_q(self, state: ActorCriticState, data: jxr.Transition, weights: Array) -> Array:
        q = self._twin_values(state.critics.params, data.obs, data.action)
        return jnp.average(q.mean(axis=1), weights=weights)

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
