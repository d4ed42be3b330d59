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
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.actor_critic import ActorCritic, ActorCriticState
from jaxreplay_agents._learners.images import Convolutions
from jaxreplay_agents._learners.networks import ACTOR, Actor, Critic, bounds_of, default_actor
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.train_state import TrainState
from jaxreplay_agents._learners.transitions import StepsOrTransitions

_WARM_LOG_STD = -1.5  # A deterministic actor gets so little noise that it keeps its return.


def squashed_gaussian(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """Returns one unit action, from standard normal `noise`, and the logarithm of its density."""
    x = mean + jnp.exp(log_std) * noise
    # This is log(1 - tanh(x)**2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
    action = jnp.tanh(x)
    log_normal = -(noise**2) / 2 - log_std - math.log(math.tau) / 2
    return action, jnp.sum(log_normal - log_slope)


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

    def init(self, key: Array, obs: Observation) -> ActorCriticState:
        """Returns an untrained state, whose networks standardize by this batch's statistics."""
        start = jnp.log(jnp.float32(self.temperature))
        log_temperature = TrainState.create(start, self.optimizer, with_target=False)
        return super().init(key, obs)._replace(log_temperature=log_temperature)

    def warm_start(self, untrained: ActorCriticState, params: Params) -> ActorCriticState:
        """Returns a state from `init` whose actor has the `params` of another agent's.

        A deterministic actor gains a small deviation. The critics stay untrained.
        """
        layer = untrained.params["params"]["log_std"]
        narrow = {
            "kernel": jnp.zeros_like(layer["kernel"]),
            "bias": jnp.full_like(layer["bias"], _WARM_LOG_STD),
        }
        layers = {"log_std": narrow, **params["params"]}  # An actor's own deviation stays.
        return super().warm_start(untrained, {"params": layers})

    def sample_actions(self, params: Params, key: Array, obs: Observation) -> Array:
        """Returns a draw from the policy for each observation. `act` squashes the mean instead."""
        unit_actions, _ = self._draw(params, key, obs)
        return bounds_of(self.network).from_unit(unit_actions)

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
        data = self._transitions(data)
        keys = jax.random.split(key)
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
        self, state: ActorCriticState, key: Array, data: StepsOrTransitions, weights: Array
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
        self,
        state: ActorCriticState,
        key: Array,
        obs: Observation,
        weights: Array,
        progress: ArrayLike,
    ) -> ActorCriticState:
        """Returns the state after one step of the actor and of the temperature."""

        def loss_fn(params: Params) -> tuple[Array, Array]:
            losses, entropies = self._actor_losses(state, params, key, obs)
            losses = self._add_anchor_loss(losses, state, params, obs, progress)
            return jnp.mean(weights * losses), entropies

        grads, entropies = jax.grad(loss_fn, has_aux=True)(state.params)
        target_entropy = self.target_entropy * len(self.network.low)
        # The temperature falls while the entropy is above its target, and rises while it is below.
        temperature_grad = jnp.mean(weights * (entropies - target_entropy))
        return state._replace(
            actor=self._descend(state.actor, grads, progress),
            log_temperature=self._descend(_log_temperature_of(state), temperature_grad, progress),
        )

    def _actor_losses(
        self, state: ActorCriticState, params: Params, key: Array, obs: Observation
    ) -> tuple[Array, Array]:
        """Returns each row's loss for one drawn action, and that draw's estimate of the entropy."""
        action, log_density = self._draw(params, key, obs)
        twin_q = self._twin_values(state.critics.params, obs, action)
        q = twin_q.mean(axis=1) if self.actor_follows_mean else lower_of(twin_q)
        temperature = jnp.exp(_log_temperature_of(state).params)
        return temperature * log_density - q, -log_density

    def _init_actor(self, key: Array, obs: Observation) -> Params:
        return self.network.init(key, obs, gaussian=True)

    @property
    def _critic(self) -> Critic:
        return Critic(self.network.hidden, self.layer_norm, Convolutions.of(self.network))

    def _draw(self, params: Params, key: Array, obs: Observation) -> tuple[Array, Array]:
        """Returns a unit action for each observation, and the logarithm of its density."""
        mean, log_std = map(jnp.asarray, self.network.apply(params, obs, gaussian=True))
        noise = jax.random.normal(key, mean.shape)
        return jax.vmap(squashed_gaussian)(mean, log_std, noise)


def _log_temperature_of(state: ActorCriticState) -> TrainState:
    if state.log_temperature is None:
        raise ValueError("this state is from another agent, and lacks the temperature of SAC.")
    return state.log_temperature


def _online_recipe(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = slower_on_images(SAC(default_actor(obs_shape, actions)))
    return Recipe(
        "SAC",
        agent,
        steps=20_000,
        batch_size=128,
        num_envs=1,
        warmup_steps=200,
        epsilon=0.0,
        final_epsilon=0.0,
    )


def _rlpd_recipe(obs_shape: Shape, actions: Bounds) -> Recipe:
    agent = slower_on_images(SAC.rlpd(default_actor(obs_shape, actions)))
    return _online_recipe(obs_shape, actions)._replace(title="RLPD", agent=agent)


SPEC = AgentSpec(
    "sac", SAC, (ACTOR,), {"train": _online_recipe, "train --offline-data": _rlpd_recipe}
)
