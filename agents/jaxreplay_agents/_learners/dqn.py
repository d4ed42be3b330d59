"""DQN (Mnih et al., 2015), online and, with a conservative penalty, offline."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.pytrees import STATIC
from jaxreplay_agents._learners.agent import AgentSpec, Recipe
from jaxreplay_agents._learners.networks import Q_NETWORK, QNetwork, has_channels_first
from jaxreplay_agents._learners.updates import GAMMA, Data, TrainState, anneal, as_transitions


def td_target(reward: Array, discount: Array, next_q_chooser: Array, next_q: Array) -> Array:
    """One transition's target. One set of values selects the next action, the other values it."""
    return reward + discount * _value_of(next_q, jnp.argmax(next_q_chooser))


def cql_penalty(q: Array, action: Array) -> Array:
    """How far the values of all actions stand above that of the logged one."""
    return jax.nn.logsumexp(q) - _value_of(q, action)


def _value_of(q: Array, action: Array) -> Array:
    # Unlike indexing, a mask has no scatter in its gradient.
    return jnp.where(jnp.arange(len(q)) == action, q, 0).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DQN:
    """Q-learning with a target network, on the loss `td_error**2 / 2 + cql_weight * penalty`.

    Attributes:
        network: A Flax module from observations `[batch, ...]` to values `[batch, actions]`.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of a `Step`. A `Transition` brings its own, so a trainer refuses a
            `gamma` that is set and differs from that of its buffer's view.
        target_rate: The share of the way to the online network that the target moves per update.
        cql_weight: The weight of the conservative penalty (Kumar et al., 2020), for logged data.
        double: Whether the online network picks the next action (van Hasselt et al., 2016).
    """

    network: nn.Module = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 0.0
    gamma: ArrayLike = GAMMA
    target_rate: ArrayLike = 0.05
    cql_weight: ArrayLike = 0.0
    double: bool = dataclasses.field(default=True, metadata=STATIC)

    def init(self, key: Array, obs: Array) -> TrainState:
        """An untrained state, from a batch of observations."""
        return TrainState.of(self.network.init(key, obs))

    def act(self, params: Any, obs: Array) -> Array:
        """The greedy action for each of a batch of observations."""
        return jnp.argmax(self._values(params, obs), axis=-1).astype(jnp.int32)

    def learn(
        self, state: TrainState, key: Array, data: Data, weights: Array, progress: ArrayLike
    ) -> tuple[TrainState, Array, Array]:
        """One update: the new state, the loss, and each row's priority, its absolute TD error.

        `weights` scales each row's loss, and `progress` goes from 0 to 1 over the run. DQN has
        no use for `key`, which the loops give to every agent.
        """
        discount = as_transitions(data, self.gamma).discount
        next_q = self._values(state.target_params, data.next_obs)
        chooser = self._values(state.params, data.next_obs) if self.double else next_q
        target = jax.vmap(td_target)(data.reward, discount, chooser, next_q)

        def loss_fn(params: Any) -> tuple[Array, Array]:
            q = self._values(params, data.obs)
            errors = target - jax.vmap(_value_of)(q, data.action)
            losses = errors**2 / 2 + self.cql_weight * jax.vmap(cql_penalty)(q, data.action)
            return jnp.mean(weights * losses), jnp.abs(errors)

        (loss, priorities), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        return state.descend(grads, rate, self.target_rate), loss, priorities

    def _values(self, params: Any, obs: Array) -> Array:
        return jnp.asarray(self.network.apply(params, obs))


def _online(obs_shape: tuple[int, ...], actions: Choices) -> Recipe:
    network = default_network(obs_shape, actions)
    if not network.channels:
        return Recipe("DQN", DQN(network), steps=400_000)
    # After Young and Tian (2019), but with Adam, and an update for every four frames.
    return Recipe(
        "DQN",
        DQN(network, learning_rate=5e-4, final_learning_rate=1e-4, target_rate=0.004),
        steps=1_000_000,
        batch_size=32,
        capacity=100_000,
        num_envs=4,
        warmup_steps=5000,
        exploration_share=0.1,
    )


def _offline(obs_shape: tuple[int, ...], actions: Choices) -> Recipe:
    # The penalty competes with squared errors, so it needs more weight than beside a Huber loss.
    agent = DQN(default_network(obs_shape, actions), cql_weight=15.0)
    return Recipe("Offline DQN (CQL)", agent, steps=20_000)


def default_network(
    obs_shape: tuple[int, ...], actions: Choices, *, last: bool = False
) -> QNetwork:
    """With `last`, an image's channels are taken to be last whatever its shape."""
    first = not last and has_channels_first(obs_shape)
    if first or (len(obs_shape) == 3 and min(obs_shape[:2]) >= 3):  # An image.
        return QNetwork(actions.count, hidden=(128,), channels=(16,), channels_first=first)
    return QNetwork(actions.count, layer_norm=True, dueling=True, value_scale=10.0)


SPEC = AgentSpec("dqn", DQN, (Q_NETWORK,), {"train": _online, "offline": _offline})
