"""Implicit Q-learning (Kostrikov et al., 2021)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._base.pytrees import register
from jaxreplay_agents._learners.actor_critic import ActorCritic, ActorCriticState, imitation_loss
from jaxreplay_agents._learners.agent import AgentSpec, Recipe
from jaxreplay_agents._learners.networks import ACTOR, Actor
from jaxreplay_agents._learners.updates import Data, TrainState


def expectile_loss(advantage: Array, expectile: ArrayLike) -> Array:
    """A squared error that weighs `expectile` where the value is too low, and else the rest."""
    return jnp.where(advantage > 0, expectile, 1 - expectile) * advantage**2


def advantage_weight(advantage: Array, temperature: ArrayLike) -> Array:
    """`exp(advantage / temperature)`, at most 100."""
    return jnp.exp(jnp.minimum(advantage / temperature, math.log(100)))


@register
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
        expectile: 0.5 values a state by its mean logged action, and near 1 by its best.
        temperature: The advantage, in units of reward, that makes an action count e times as
            much: 1 / beta in the paper. A high one imitates all actions alike.
    """

    expectile: ArrayLike = 0.7
    temperature: ArrayLike = 1 / 3

    def init(self, key: Array, obs: Any) -> ActorCriticState:
        """An untrained state. Its networks will standardize observations as this batch asks."""
        key, value_key = jax.random.split(key)
        value = TrainState.of(self._critic.init(value_key, obs), self.optimizer)
        return super().init(key, obs)._replace(value=value)

    def learn(
        self, state: ActorCriticState, key: Array, data: Data, weights: Array, progress: ArrayLike
    ) -> tuple[ActorCriticState, Array, Array]:
        """One update: the new state, the critics' loss, and each row's absolute TD error."""
        if state.value is None:
            raise ValueError("this state is from TD3BC, and lacks the value network of IQL.")
        data = self._transitions(data)
        q = self._twin_values(state.critics.target_params, data.obs, data.action).min(axis=1)
        advantage = q - self._value(state.value.params, data.obs)
        bc_weights = advantage_weight(advantage, self.temperature)
        next_value = self._value(state.value.params, data.next_obs)

        def value_losses(params: Any) -> Array:
            return expectile_loss(q - self._value(params, data.obs), self.expectile)

        def actor_losses(params: Any) -> Array:
            action = self._propose(params, data.obs)
            return bc_weights * jax.vmap(imitation_loss)(action, data.action)

        value = self._fit(state.value, value_losses, weights, progress)
        actor = self._fit(state.actor, actor_losses, weights, progress)
        critics, loss, priorities = self._fit_critics(
            state.critics, data, next_value, weights, progress
        )
        return ActorCriticState(actor, critics, value), loss, priorities


def _offline(obs_shape: Shape, actions: Bounds) -> Recipe:
    return Recipe("IQL", IQL(Actor(actions.low, actions.high)), steps=20_000, batch_size=128)


SPEC = AgentSpec("iql", IQL, (ACTOR,), {"offline": _offline})
