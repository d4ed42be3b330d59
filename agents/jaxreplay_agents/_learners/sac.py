"""Soft actor-critic (Haarnoja et al., 2018), and RLPD (Ball et al., 2023) with a log beside it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._base.pytrees import require_at_least
from jaxreplay_agents._learners.actor_critic import ActorCritic, ActorCriticState
from jaxreplay_agents._learners.agent import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.images import Convolutions
from jaxreplay_agents._learners.networks import ACTOR, Actor, Critic, bounds_of, default_actor
from jaxreplay_agents._learners.updates import Data, TrainState

_WARM_LOG_STD = -1.5  # A deterministic actor gets so little noise that it keeps its return.


def squashed_gaussian(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """One unit action, from standard normal `noise`, and the logarithm of its density."""
    x = mean + jnp.exp(log_std) * noise
    # This is log(1 - tanh(x)**2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
    return jnp.tanh(x), jnp.sum(-(noise**2) / 2 - log_std - math.log(math.tau) / 2 - log_slope)


def lower_of(q: Array) -> Array:
    """Returns the lower of the two critics' values `[batch, 2]`."""
    # The gradient of `min` divides by how many values equal the result. That is 0 wherever XLA
    # computes `q` a second time, and rounds it otherwise.
    return jnp.where(q[:, 0] < q[:, 1], q[:, 0], q[:, 1])


@pytree_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(ActorCritic):
    """A Gaussian actor, squashed by `tanh`, that maximizes return plus entropy.

    It explores by its own draws, so a trainer adds no epsilon unless you set one. The trainer's
    `updates` sets the update ratio.

    Attributes:
        network: The `Actor`, which gains a layer for the log deviation. The critics take their
            widths from it.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of a `Step`. A `Transition` brings its own, as for `DQN`.
        target_rate: The share of the way to its network that a target moves per update.
        optimizer: Any optax transformation, in place of Adam and both learning rates.
        anchor_weight: After `warm_start`, the pull towards the policy that it started from. It
            fades as the run goes. Without it, untrained critics mislead the actor.
        temperature: The weight of the entropy at the start. It is then learned.
        target_entropy: What the temperature steers the entropy to, for each part of an action.
        layer_norm: Whether the critics normalize each hidden layer, which bounds their values for
            actions far from the data.
        actor_period: The critics' updates for each one of the actor and the temperature.
        actor_follows_mean: Whether the actor climbs the critics' mean, and not the lower of them.
    """

    temperature: ArrayLike = 1.0
    target_entropy: ArrayLike = -1.0
    layer_norm: bool = dataclasses.field(default=False, metadata=STATIC)
    actor_period: int = dataclasses.field(default=1, metadata=STATIC)
    actor_follows_mean: bool = dataclasses.field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        require_at_least(1, actor_period=self.actor_period)

    @classmethod
    def rlpd(cls, network: Actor, *, updates: int = 1, **settings: Any) -> "SAC":
        """Returns the learner of RLPD (Ball et al., 2023), though with two critics and not ten.

        Train it on a `Mixed` of new steps and a log. `updates` is the trainer's: of so many
        updates of the critics, the last also moves the actor. `settings` override the paper's.
        """
        from_paper: dict[str, Any] = {
            "layer_norm": True,
            "target_entropy": -0.5,
            "actor_period": updates,
            "actor_follows_mean": True,
        }
        return cls(network, **from_paper | settings)

    def init(self, key: Array, obs: Any) -> ActorCriticState:
        """An untrained state. Its networks will standardize observations as this batch asks."""
        start = jnp.log(jnp.float32(self.temperature))
        log_temperature = TrainState.of(start, self.optimizer, with_target=False)
        return super().init(key, obs)._replace(log_temperature=log_temperature)

    def warm_start(self, untrained: ActorCriticState, params: Any) -> ActorCriticState:
        """Returns a state from `init` whose actor has the `params` of another agent's.

        A deterministic actor gains a small deviation. The critics stay untrained.
        """
        layer = untrained.params["params"]["log_std"]
        narrow = {
            "kernel": jnp.zeros_like(layer["kernel"]),
            "bias": jnp.full_like(layer["bias"], _WARM_LOG_STD),
        }
        return super().warm_start(untrained, {"params": {"log_std": narrow, **params["params"]}})

    def sample_actions(self, params: Any, key: Array, obs: Any) -> Array:
        """A draw from the policy for each of a batch of observations. `act` squashes the mean."""
        return bounds_of(self.network).from_unit(self._draw(params, key, obs)[0])

    def learn(
        self, state: ActorCriticState, key: Array, data: Data, weights: Array, progress: ArrayLike
    ) -> tuple[ActorCriticState, Array, Array]:
        """One update: the new state, the critics' loss, and each row's absolute TD error."""
        data, keys = self._transitions(data), jax.random.split(key)
        temperature = jnp.exp(_log_temperature_of(state).params)
        next_action, log_density = self._draw(state.params, keys[0], data.next_obs)
        next_q = self._twin_values(state.critics.target_params, data.next_obs, next_action)
        next_value = lower_of(next_q) - temperature * log_density
        critics, loss, priorities = self._fit_critics(
            state.critics, data, next_value, weights, progress
        )
        state = state._replace(critics=critics)

        def fit_actor() -> ActorCriticState:
            return self._fit_actor(state, keys[1], data.obs, weights, progress)

        if self.actor_period == 1:
            return fit_actor(), loss, priorities
        is_due = critics.optimizer.count % self.actor_period == 0
        return jax.lax.cond(is_due, fit_actor, lambda: state), loss, priorities

    def measure(
        self, state: ActorCriticState, key: Array, data: Data, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name: `q_value`, `actor_loss`, `entropy` and `temperature`."""
        data = self._transitions(data)
        losses, entropies = self._actor_losses(state, state.params, key, data.obs)
        return {
            "q_value": self._mean_q(state, data, weights),
            "actor_loss": jnp.average(losses, weights=weights),
            "entropy": jnp.average(entropies, weights=weights),
            "temperature": jnp.exp(_log_temperature_of(state).params),
        }

    def _fit_actor(
        self, state: ActorCriticState, key: Array, obs: Any, weights: Array, progress: ArrayLike
    ) -> ActorCriticState:
        """Returns the state after one step of the actor and of the temperature."""

        def loss_fn(params: Any) -> tuple[Array, Array]:
            losses, entropies = self._actor_losses(state, params, key, obs)
            losses = self._anchored(losses, state, params, obs, progress)
            return jnp.mean(weights * losses), entropies

        grads, entropies = jax.grad(loss_fn, has_aux=True)(state.params)
        surplus = jnp.mean(weights * (entropies - self.target_entropy * len(self.network.low)))
        return state._replace(
            actor=self._descend(state.actor, grads, progress),
            log_temperature=self._descend(_log_temperature_of(state), surplus, progress),
        )

    def _actor_losses(
        self, state: ActorCriticState, params: Any, key: Array, obs: Any
    ) -> tuple[Array, Array]:
        """Returns each row's loss for one drawn action, and that draw's estimate of the entropy."""
        action, log_density = self._draw(params, key, obs)
        both = self._twin_values(state.critics.params, obs, action)
        q = both.mean(axis=1) if self.actor_follows_mean else lower_of(both)
        temperature = jnp.exp(_log_temperature_of(state).params)
        return temperature * log_density - q, -log_density

    def _init_actor(self, key: Array, obs: Any) -> Any:
        return self.network.init(key, obs, gaussian=True)

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden, self.layer_norm, Convolutions.of(self.network))

    def _draw(self, params: Any, key: Array, obs: Any) -> tuple[Array, Array]:
        mean, log_std = map(jnp.asarray, self.network.apply(params, obs, gaussian=True))
        return jax.vmap(squashed_gaussian)(mean, log_std, jax.random.normal(key, mean.shape))


def _log_temperature_of(state: ActorCriticState) -> TrainState:
    if state.log_temperature is None:
        raise ValueError("this state is from another agent, and lacks the temperature of SAC.")
    return state.log_temperature


def _online(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = slower_on_images(SAC(default_actor(obs_shape, actions)))
    sizes: Any = {"batch_size": 128, "num_envs": 1, "warmup_steps": 200}
    return Recipe("SAC", agent, steps=20_000, epsilon=0.0, final_epsilon=0.0, **sizes)


def _with_a_log(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = slower_on_images(SAC.rlpd(default_actor(obs_shape, actions)))
    return _online(obs_shape, actions)._replace(title="RLPD", agent=agent)


SPEC = AgentSpec("sac", SAC, (ACTOR,), {"train": _online, "train --offline-data": _with_a_log})
