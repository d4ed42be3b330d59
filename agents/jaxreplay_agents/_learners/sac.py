"""Soft actor-critic (Haarnoja et al., 2018), and RLPD (Ball et al., 2023) with a log beside it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._base.pytrees import STATIC, register
from jaxreplay_agents._learners.actor_critic import ActorCritic, ActorCriticState
from jaxreplay_agents._learners.agent import AgentSpec, Recipe
from jaxreplay_agents._learners.networks import ACTOR, Actor, Critic, bounds_of
from jaxreplay_agents._learners.updates import Data, TrainState


def squashed_gaussian(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """One unit action, from standard normal `noise`, and the logarithm of its density."""
    x = mean + jnp.exp(log_std) * noise
    # This is log(1 - tanh(x)**2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
    return jnp.tanh(x), jnp.sum(-(noise**2) / 2 - log_std - math.log(math.tau) / 2 - log_slope)


def soft_value(q: Array, log_density: Array, temperature: ArrayLike) -> Array:
    """The lower of the critics' values `q` for one drawn action, plus its entropy bonus."""
    # The gradient of `min` divides by how many values equal the result. That is 0 wherever XLA
    # computes `q` a second time, and rounds it otherwise.
    return jnp.where(q[0] < q[1], q[0], q[1]) - temperature * log_density


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(ActorCritic):
    """A Gaussian actor, squashed by `tanh`, that maximizes return plus entropy.

    It explores by its own draws, so give its trainer `epsilon=0.0, final_epsilon=0.0`. The
    trainer's `updates` sets the update ratio. With `layer_norm`, on a `Mixed` of new steps and a
    log, this is RLPD with two critics.

    Attributes:
        network: The `Actor`, which gains a layer for the log deviation. The critics take their
            widths from it.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of a `Step`. A `Transition` brings its own, as for `DQN`.
        target_rate: The share of the way to its network that a target moves per update.
        optimizer: Any optax transformation, in place of Adam and both learning rates.
        temperature: The weight of the entropy at the start. It is then learned.
        target_entropy: What the temperature steers the entropy to, for each part of an action.
        layer_norm: Whether the critics normalize each hidden layer, which bounds their values for
            actions far from the data.
    """

    temperature: ArrayLike = 1.0
    target_entropy: ArrayLike = -1.0
    layer_norm: bool = dataclasses.field(default=False, metadata=STATIC)

    def init(self, key: Array, obs: Any) -> ActorCriticState:
        """An untrained state. Its networks will standardize observations as this batch asks."""
        start = TrainState.of(jnp.log(jnp.float32(self.temperature)), self.optimizer)
        return super().init(key, obs)._replace(log_temperature=start)

    def sample_actions(self, params: Any, key: Array, obs: Any) -> Array:
        """A draw from the policy for each of a batch of observations. `act` squashes the mean."""
        return bounds_of(self.network).from_unit(self._draw(params, key, obs)[0])

    def learn(
        self, state: ActorCriticState, key: Array, data: Data, weights: Array, progress: ArrayLike
    ) -> tuple[ActorCriticState, Array, Array]:
        """One update: the new state, the critics' loss, and each row's absolute TD error."""
        if state.log_temperature is None:
            raise ValueError("this state is from another agent, and lacks the temperature of SAC.")
        data, keys = self._transitions(data), jax.random.split(key)
        temperature = jnp.exp(state.log_temperature.params)

        def soft_values(actor: Any, critics: Any, key: Array, obs: Any) -> tuple[Array, Array]:
            action, log_density = self._draw(actor, key, obs)
            q = self._twin_values(critics, obs, action)
            return jax.vmap(soft_value, (0, 0, None))(q, log_density, temperature), log_density

        next_value, _ = soft_values(
            state.actor.params, state.critics.target_params, keys[0], data.next_obs
        )
        critics, loss, priorities = self._fit_critics(
            state.critics, data, next_value, weights, progress
        )

        def actor_loss(params: Any) -> tuple[Array, Array]:
            values, log_density = soft_values(params, critics.params, keys[1], data.obs)
            return -jnp.mean(weights * values), -log_density

        grads, entropies = jax.grad(actor_loss, has_aux=True)(state.actor.params)
        surplus = jnp.mean(weights * (entropies - self.target_entropy * len(self.network.low)))
        actor = self._descend(state.actor, grads, progress)
        log_temperature = self._descend(state.log_temperature, surplus, progress)
        return ActorCriticState(actor, critics, log_temperature=log_temperature), loss, priorities

    def _init_actor(self, key: Array, obs: Any) -> Any:
        return self.network.init(key, obs, gaussian=True)

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden, self.layer_norm)

    def _draw(self, params: Any, key: Array, obs: Any) -> tuple[Array, Array]:
        mean, log_std = map(jnp.asarray, self.network.apply(params, obs, gaussian=True))
        return jax.vmap(squashed_gaussian)(mean, log_std, jax.random.normal(key, mean.shape))


def _online(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = SAC(Actor(actions.low, actions.high))
    sizes: Any = {"batch_size": 128, "num_envs": 1, "warmup_steps": 200}
    return Recipe("SAC", agent, steps=20_000, epsilon=0.0, final_epsilon=0.0, **sizes)


def _with_a_log(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = SAC(Actor(actions.low, actions.high), layer_norm=True)
    return _online(obs_shape, actions)._replace(title="RLPD", agent=agent)


SPEC = AgentSpec("sac", SAC, (ACTOR,), {"train": _online, "train --offline-data": _with_a_log})
