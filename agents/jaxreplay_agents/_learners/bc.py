"""Behaviour cloning (Pomerleau, 1988): supervised learning of the logged actions."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Actions, Choices
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.actor_critic import imitation_loss
from jaxreplay_agents._learners.dqn import cql_penalty
from jaxreplay_agents._learners.networks import (
    ACTOR,
    Q_NETWORK,
    Actor,
    QNetwork,
    bounds_of,
    default_actor,
    default_q_network,
)
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.train_state import Optimizer, TrainState, anneal
from jaxreplay_agents._learners.transitions import StepsOrTransitions


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class BC:
    """A policy that imitates every logged action alike. It reads no reward.

    Attributes:
        network: An `Actor`, fitted by squared error. Or for discrete actions a `QNetwork`, whose
            outputs are fitted as logits by cross-entropy.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        optimizer: Any optax transformation, in place of Adam and both learning rates.
    """

    network: Actor | QNetwork = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 0.0
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)

    def init(self, key: Array, obs: Observation) -> TrainState:
        """Returns an untrained state, from a batch of observations."""
        if isinstance(self.network, QNetwork) and (self.network.atoms > 1 or self.network.noise):
            raise ValueError("behaviour cloning takes a network with no atoms and no noise.")
        return TrainState.create(self.network.init(key, obs), self.optimizer, with_target=False)

    def act(self, params: Params, obs: Observation) -> Array:
        """Returns the likeliest action, or the mean one, for each of a batch of observations."""
        outputs = jnp.asarray(self.network.apply(params, obs))
        if isinstance(self.network, Actor):
            return outputs
        return outputs.argmax(axis=1).astype(jnp.int32)

    def learn(
        self,
        state: TrainState,
        key: Array,
        data: StepsOrTransitions,
        weights: Array,
        progress: ArrayLike,
    ) -> tuple[TrainState, Array, Array]:
        """Makes one update, and returns the new state, the loss, and each row's own loss."""

        def loss_fn(params: Params) -> tuple[Array, Array]:
            losses = self.losses(params, data)
            return jnp.mean(weights * losses), losses

        (loss, losses), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        state = state.descend(grads, rate, target_rate=1.0, optimizer=self.optimizer)
        return state, loss, losses

    def losses(self, params: Params, data: StepsOrTransitions) -> Array:
        """Returns each row's loss, without an update, as for rows that were held out."""
        if isinstance(self.network, Actor):
            actions = jnp.asarray(self.network.apply(params, data.obs, unit=True))
            logged = bounds_of(self.network).to_unit(data.action)
            return jax.vmap(imitation_loss)(actions, logged)
        logits = jnp.asarray(self.network.apply(params, data.obs))
        # CQL's penalty is the cross-entropy of the logged action.
        return jax.vmap(cql_penalty)(logits, data.action)


def _default_network(obs_shape: Shape, actions: Actions) -> Actor | QNetwork:
    if not isinstance(actions, Choices):
        return default_actor(obs_shape, actions)
    network = default_q_network(obs_shape, actions)
    if network.channels:
        return network
    return QNetwork(actions.count, standardize=True)


def _offline_recipe(obs_shape: Shape, actions: Actions) -> Recipe:
    agent = slower_on_images(BC(_default_network(obs_shape, actions)))
    return Recipe("Behaviour cloning", agent, steps=20_000, batch_size=128, holdout=0.1)


SPEC = AgentSpec("bc", BC, (Q_NETWORK, ACTOR), {"offline": _offline_recipe}, needs_rewards=False)
