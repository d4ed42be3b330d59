"""Behaviour cloning (Pomerleau, 1988): supervised learning of the logged actions."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Actions, Choices
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.actor_critic import imitation_loss
from jaxreplay_agents._learners.agent import Agent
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

LONGEST_HORIZON = 1000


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
        horizon: How many actions it predicts from one observation (Zhao et al., 2023). Above 1, it
            learns from the view `jxr.Chunks(horizon)`. `network` is still that for one action, and
            the parameters are those of a copy with `horizon` times the outputs.
    """

    network: Actor | QNetwork = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 0.0
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)
    horizon: int = dataclasses.field(default=1, metadata=STATIC)

    def __post_init__(self) -> None:
        is_whole = isinstance(self.horizon, numbers.Integral)
        if not (is_whole and 1 <= self.horizon <= LONGEST_HORIZON):
            raise ValueError(
                f"horizon is {self.horizon!r}, but must be a whole number from 1 to "
                f"{LONGEST_HORIZON}."
            )
        if self.horizon > 1 and not isinstance(self.network, Actor | QNetwork):
            raise ValueError(
                f"a horizon above 1 needs an Actor or a QNetwork, and not a "
                f"{type(self.network).__name__}."
            )

    def init(self, key: Array, obs: Observation) -> TrainState:
        """Returns an untrained state, from a batch of observations."""
        if isinstance(self.network, QNetwork) and (self.network.atoms > 1 or self.network.noise):
            raise ValueError("behaviour cloning takes a network with no atoms and no noise.")
        params = self._chunk_network.init(key, obs)
        return TrainState.create(params, self.optimizer, with_target=False)

    def act(self, params: Params, obs: Observation) -> Array:
        """Returns the likeliest action, or the mean one, for each of a batch of observations.

        With a `horizon`, that is the first action of the chunk.
        """
        actions = self._actions(params, obs)
        return actions if self.horizon == 1 else actions[:: self.horizon]

    def chunk(self, params: Params, obs: Observation) -> Array:
        """Returns the next actions from each observation, as `[batch, horizon, ...]`."""
        actions = self._actions(params, obs)
        return actions.reshape(-1, self.horizon, *actions.shape[1:])

    def learn(
        self,
        state: TrainState,
        key: Array,
        data: StepsOrTransitions | jxr.Chunk,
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

    def losses(self, params: Params, data: StepsOrTransitions | jxr.Chunk) -> Array:
        """Returns each row's loss, without an update, as for rows that were held out.

        A chunk's loss is the mean over its real actions.
        """
        length = data.mask.shape[1] if isinstance(data, jxr.Chunk) else 1
        if length != self.horizon:
            raise ValueError(
                f"horizon is {self.horizon}, but this batch's is {length}. Draw it from a "
                f"jxr.TrajectoryBuffer with view=jxr.Chunks({self.horizon})."
            )
        if not isinstance(data, jxr.Chunk):
            return self._action_losses(params, data.obs, data.action)
        logged = data.action.reshape(-1, *data.action.shape[2:])
        losses = self._action_losses(params, data.obs, logged).reshape(data.mask.shape)
        num_real = jnp.maximum(data.mask.sum(axis=1), 1)  # An invalid row has no real action.
        return jnp.where(data.mask, losses, 0).sum(axis=1) / num_real

    # Below, the chunks of a batch lie end to end, as `[batch * horizon, ...]`.

    def _action_losses(self, params: Params, obs: Observation, logged: Array) -> Array:
        if isinstance(self.network, Actor):
            actions = self._outputs(params, obs, unit=True)
            return jax.vmap(imitation_loss)(actions, bounds_of(self.network).to_unit(logged))
        # CQL's penalty is the cross-entropy of the logged action.
        return jax.vmap(cql_penalty)(self._outputs(params, obs), logged)

    def _actions(self, params: Params, obs: Observation) -> Array:
        outputs = self._outputs(params, obs)
        if isinstance(self.network, Actor):
            return outputs
        return outputs.argmax(axis=1).astype(jnp.int32)

    def _outputs(self, params: Params, obs: Observation, **options: Any) -> Array:
        outputs = jnp.asarray(self._chunk_network.apply(params, obs, **options))
        return outputs.reshape(-1, outputs.shape[1] // self.horizon)

    @property
    def _chunk_network(self) -> Actor | QNetwork:
        """Returns the network whose outputs are those for each action of a chunk, in order."""
        network = self.network
        if self.horizon == 1:
            return network
        if isinstance(network, Actor):
            low = tuple(network.low) * self.horizon
            high = tuple(network.high) * self.horizon
            return network.clone(low=low, high=high)
        return network.clone(num_actions=network.num_actions * self.horizon)


def horizon_of(agent: Agent) -> int:
    """Returns how many actions an agent predicts from one observation."""
    return agent.horizon if isinstance(agent, BC) else 1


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
