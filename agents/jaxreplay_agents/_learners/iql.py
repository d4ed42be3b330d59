"""Implicit Q-learning (Kostrikov et al., 2021)."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.actor_critic import ActorCritic, ActorCriticState, imitation_loss
from jaxreplay_agents._learners.networks import ACTOR, default_actor
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.train_state import TrainState
from jaxreplay_agents._learners.transitions import StepsOrTransitions

_MAX_ADVANTAGE_WEIGHT = 100


def expectile_loss(advantage: Array, expectile: ArrayLike) -> Array:
    """Returns a squared error, weighted by `expectile` where the value is too low."""
    return jnp.where(advantage > 0, expectile, 1 - expectile) * advantage**2


def advantage_weight(advantage: Array, temperature: ArrayLike) -> Array:
    """Returns `exp(advantage / temperature)`, up to a limit."""
    return jnp.exp(jnp.minimum(advantage / temperature, math.log(_MAX_ADVANTAGE_WEIGHT)))


@pytree_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(ActorCritic):
    """An actor that imitates the better of the logged actions. No other action is ever rated.

    A state's value is an upper expectile of its logged actions' values. Two critics learn from
    it, and the actor, which is deterministic, weighs each action by its advantage over it.

    Attributes:
        network: The `Actor`. The critics and the value network take their widths from it.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of a `Step`. A `Transition` brings its own, as for `DQN`.
        target_rate: The share of the way to its network that a target moves per update.
        optimizer: Any optax transformation, in place of Adam and both learning rates.
        anchor_weight: After `warm_start`, the pull towards the policy that it started from. It
            fades as the run goes. Without it, untrained critics mislead the actor.
        expectile: 0.5 values a state by its mean logged action, and near 1 by its best.
        temperature: The advantage, in units of reward, that makes an action count e times as
            much: 1 / beta in the paper. A high one imitates all actions alike.
    """

    expectile: ArrayLike = 0.7
    temperature: ArrayLike = 1 / 3

    def init(self, key: Array, obs: Observation) -> ActorCriticState:
        """Returns an untrained state, whose networks standardize by this batch's statistics."""
        key, value_key = jax.random.split(key)
        value_params = self._critic.init(value_key, obs)
        value = TrainState.create(value_params, self.optimizer, with_target=False)
        return super().init(key, obs)._replace(value=value)

    def learn(
        self,
        state: ActorCriticState,
        key: Array,
        data: StepsOrTransitions,
        weights: Array,
        progress: ArrayLike,
    ) -> tuple[ActorCriticState, Array, Array]:
        """Makes one update on a batch.

        Returns the new state, the critics' loss, and each row's absolute TD error.
        """
        value = _value_network(state)
        data = self._transitions(data)
        q = self._target_q(state, data)
        next_value = self._value(value.params, data.next_obs)
        value_losses = functools.partial(self._value_losses, q, data)

        def actor_losses(params: Params) -> Array:
            losses = self._actor_losses(q, value.params, data, params)
            return self._add_anchor_loss(losses, state, params, data.obs, progress)

        new_value = self._fit(value, value_losses, weights, progress)
        actor = self._fit(state.actor, actor_losses, weights, progress)
        critics, loss, priorities = self._fit_critics(
            state.critics, data, next_value, weights, progress
        )
        return state._replace(actor=actor, critics=critics, value=new_value), loss, priorities

    def measure(
        self, state: ActorCriticState, key: Array, data: StepsOrTransitions, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name: a batch's mean `q_value`, and the other two losses."""
        value = _value_network(state)
        data = self._transitions(data)
        q = self._target_q(state, data)
        actor_losses = self._actor_losses(q, value.params, data, state.params)
        return {
            "q_value": self._mean_q(state, data, weights),
            "actor_loss": jnp.average(actor_losses, weights=weights),
            "value_loss": jnp.average(self._value_losses(q, data, value.params), weights=weights),
        }

    def _target_q(self, state: ActorCriticState, data: jxr.Transition) -> Array:
        """Returns the lower of the target critics' values of the logged actions."""
        return self._twin_values(state.critics.target_params, data.obs, data.action).min(axis=1)

    def _value_losses(self, q: Array, data: jxr.Transition, params: Params) -> Array:
        return expectile_loss(q - self._value(params, data.obs), self.expectile)

    def _actor_losses(
        self, q: Array, value_params: Params, data: jxr.Transition, params: Params
    ) -> Array:
        advantage = q - self._value(value_params, data.obs)
        errors = jax.vmap(imitation_loss)(self._unit_actions(params, data.obs), data.action)
        return advantage_weight(advantage, self.temperature) * errors


def _value_network(state: ActorCriticState) -> TrainState:
    if state.value is None:
        raise ValueError("this state is from TD3BC, and lacks the value network of IQL.")
    return state.value


def _offline_recipe(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = IQL(default_actor(obs_shape, actions))
    return Recipe("IQL", slower_on_images(agent), steps=20_000, batch_size=128)


SPEC = AgentSpec("iql", IQL, (ACTOR,), {"offline": _offline_recipe})
