"""What TD3+BC, IQL and SAC share: an actor, twin critics, and the step that fits the critics."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import STATIC
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.trees import count_rows
from jaxreplay_agents._learners.images import Convolutions
from jaxreplay_agents._learners.networks import Actor, Critic, bounds_of
from jaxreplay_agents._learners.train_state import Optimizer, TrainState, anneal
from jaxreplay_agents._learners.transitions import DEFAULT_GAMMA, StepsOrTransitions, as_transitions
from jaxreplay_agents._learners.warm_start import with_trained_params

# The anchor fades over at least this many updates, since the critics learn too little in fewer.
_SHORTEST_FADE = 20_000
_ANCHOR_FADES_BY = 20  # The anchor's weight is divided by this, at most.


class ActorCriticState(NamedTuple):
    """All that an actor-critic agent learns. The field names are keys in a run's checkpoint."""

    actor: TrainState
    critics: TrainState  # Every array has a leading axis of 2.
    value: TrainState | None = None  # Only IQL has one.
    log_temperature: TrainState | None = None  # Only SAC has one.
    anchor: Params = None  # `warm_start` keeps the actor's first parameters here.

    @property
    def params(self) -> Params:
        return self.actor.params


def critic_loss(q: Array, target: Array) -> Array:
    """Returns one transition's loss, summed over the critics' values `q`."""
    return jnp.sum((target - q) ** 2) / 2


def imitation_loss(action: Array, logged: Array) -> Array:
    """Returns the mean squared distance between the parts of two actions."""
    return jnp.mean((action - logged) ** 2)


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """The base of the actor-critic agents. A subclass adds `learn`.

    The private methods take and return actions in unit form, where the bounds are -1 and 1.
    """

    network: Actor = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 1e-4
    gamma: ArrayLike = DEFAULT_GAMMA
    target_rate: ArrayLike = 0.02
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)
    anchor_weight: ArrayLike = 0.5

    _actor_has_target: ClassVar[bool] = False

    def init(self, key: Array, obs: Observation) -> ActorCriticState:
        """Returns an untrained state, whose networks standardize by this batch's statistics."""
        keys = jax.random.split(key, 3)
        action = jnp.zeros((count_rows(obs), len(self.network.low)))
        critic_params = jax.vmap(lambda key: self._critic.init(key, obs, action))(keys[1:])
        actor_params = self._init_actor(keys[0], obs)
        actor = TrainState.create(actor_params, self.optimizer, with_target=self._actor_has_target)
        critics = TrainState.create(critic_params, self.optimizer)
        return ActorCriticState(actor, critics)

    def warm_start(self, untrained: ActorCriticState, params: Params) -> ActorCriticState:
        """Returns a state from `init` whose actor has the `params` of another agent's.

        The critics stay untrained, but standardize observations as that actor does.
        """
        actor = with_trained_params(untrained.actor, params, self.optimizer)
        critics = self._with_scaling(untrained.critics, params)
        value = None
        if untrained.value is not None:
            value = self._with_scaling(untrained.value, params)
        anchor = jax.tree.map(jnp.copy, actor.params)
        return untrained._replace(actor=actor, critics=critics, value=value, anchor=anchor)

    def act(self, params: Params, obs: Observation) -> Array:
        """Returns the action for each of a batch of observations, within the actor's bounds."""
        return jnp.asarray(self.network.apply(params, obs))

    def _init_actor(self, key: Array, obs: Observation) -> Params:
        return self.network.init(key, obs)

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden, convolutions=Convolutions.of(self.network))

    def _with_scaling(self, critic: TrainState, actor_params: Params) -> TrainState:
        """Returns the critic's state with the actor's standardization of observations."""
        layers = critic.params["params"]
        if "obs" not in layers:  # Every field is an image.
            return critic
        # Twin critics each get a copy.
        scaling = jax.tree.map(jnp.full_like, layers["obs"], actor_params["params"]["obs"])
        return with_trained_params(critic, {"params": layers | {"obs": scaling}}, self.optimizer)

    def _add_anchor_loss(
        self,
        losses: Array,
        state: ActorCriticState,
        params: Params,
        obs: Observation,
        progress: ArrayLike,
    ) -> Array:
        """Returns the actor's losses, plus a pull towards the `anchor` if there is one."""
        if state.anchor is None:
            return losses
        actions = self._unit_actions(params, obs)
        anchor_actions = self._unit_actions(state.anchor, obs)
        faded = jnp.minimum(progress, state.critics.optimizer.count / _SHORTEST_FADE)
        # The pull never reaches 0: the critics stay wrong about states that a good policy avoids.
        weight = anneal(self.anchor_weight, self.anchor_weight / _ANCHOR_FADES_BY, faded)
        # In units of the losses' spread, the pull depends on no scale or shift of the rewards.
        spread = jax.lax.stop_gradient(losses.std())
        return losses + weight * spread * jax.vmap(imitation_loss)(actions, anchor_actions)

    def _mean_q(self, state: ActorCriticState, data: jxr.Transition, weights: Array) -> Array:
        """Returns the critics' mean value of the batch's actions."""
        q = self._twin_values(state.critics.params, data.obs, data.action)
        return jnp.average(q.mean(axis=1), weights=weights)

    def _transitions(self, data: StepsOrTransitions) -> jxr.Transition:
        """Returns the batch as transitions, with its actions in unit form."""
        transitions = as_transitions(data, self.gamma)
        return transitions._replace(action=bounds_of(self.network).to_unit(data.action))

    def _unit_actions(self, params: Params, obs: Observation) -> Array:
        return jnp.asarray(self.network.apply(params, obs, unit=True))

    def _value(self, params: Params, obs: Observation, action: Array | None = None) -> Array:
        """Returns one critic's values, `[batch]`."""
        return jnp.asarray(self._critic.apply(params, obs, action))

    def _twin_values(self, params: Params, obs: Observation, action: Array) -> Array:
        """Returns the twin critics' values, `[batch, 2]`."""
        return jax.vmap(self._value, in_axes=(0, None, None), out_axes=1)(params, obs, action)

    def _fit_critics(
        self,
        critics: TrainState,
        data: jxr.Transition,
        next_value: Array,
        weights: Array,
        progress: ArrayLike,
    ) -> tuple[TrainState, Array, Array]:
        """Returns the updated critics, their loss, and each row's mean absolute TD error."""
        target = data.reward + data.discount * next_value

        def loss_fn(params: Params) -> tuple[Array, Array]:
            q = self._twin_values(params, data.obs, data.action)
            losses = jax.vmap(critic_loss)(q, target)
            loss = jnp.mean(weights * losses)
            errors = jnp.abs(target[:, None] - q).mean(axis=1)
            return loss, errors

        (loss, errors), grads = jax.value_and_grad(loss_fn, has_aux=True)(critics.params)
        return self._descend(critics, grads, progress), loss, errors

    def _fit(
        self,
        network: TrainState,
        losses: Callable[[Params], Array],
        weights: Array,
        progress: ArrayLike,
    ) -> TrainState:
        """Returns the network after one step down the weighted mean of each row's loss."""
        grads = jax.grad(lambda params: jnp.mean(weights * losses(params)))(network.params)
        return self._descend(network, grads, progress)

    def _descend(self, network: TrainState, grads: Params, progress: ArrayLike) -> TrainState:
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        return network.descend(grads, rate, self.target_rate, self.optimizer)
