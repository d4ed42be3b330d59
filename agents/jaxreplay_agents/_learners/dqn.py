"""DQN (Mnih et al., 2015), with Rainbow's options and, for logs, a conservative penalty."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.observations import Shape, count_rows
from jaxreplay_agents._learners.agent import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.images import Convolutions, has_large_images
from jaxreplay_agents._learners.layers import track_statistics
from jaxreplay_agents._learners.networks import Q_NETWORK, QNetwork, default_q_network
from jaxreplay_agents._learners.updates import (
    GAMMA,
    Data,
    Optimizer,
    TrainState,
    anneal,
    as_transitions,
    value_of,
)
from jaxreplay_agents._learners.warm_start import restarted


def td_target(reward: Array, discount: Array, next_q_chooser: Array, next_q: Array) -> Array:
    """One transition's target. One set of values selects the next action, the other values it."""
    return reward + discount * value_of(next_q, jnp.argmax(next_q_chooser))


def categorical_target(
    reward: Array, discount: Array, next_q_chooser: Array, next_logits: Array, support: Array
) -> Array:
    """The same as a distribution: each moved atom is split between the two that it falls among."""
    probabilities = jax.nn.softmax(value_of(next_logits, jnp.argmax(next_q_chooser)))
    moved = jnp.clip(reward + discount * support, support[0], support[-1])
    distances = jnp.abs(moved[None] - support[:, None]) / (support[1] - support[0])
    return (jnp.maximum(1 - distances, 0) * probabilities[None]).sum(axis=1)


def widened(support: Array, returns: Array, mask: Array) -> Array:
    """Returns the bounds that hold both `support` and the `returns` where `mask` is true."""
    lowest = jnp.min(returns, where=mask, initial=support[0])
    highest = jnp.max(returns, where=mask, initial=support[1])
    return jnp.stack([lowest, highest]).astype(support.dtype)


def kl_divergence(target: Array, logits: Array) -> Array:
    return jnp.sum(xlogy(target, target) - target * jax.nn.log_softmax(logits))


def cql_penalty(q: Array, action: Array) -> Array:
    """How far the values of all actions stand above that of the logged one."""
    return jax.nn.logsumexp(q) - value_of(q, action)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class DQN:
    """Q-learning with a target network, on the loss `td_error**2 / 2 + cql_weight * penalty`.

    With a `QNetwork` that has `atoms`, the KL divergence from the target's distribution takes the
    place of the squared error. With its `noise` and `dueling` too, on a prioritized buffer of
    n-step transitions, this is Rainbow (Hessel et al., 2018).

    Attributes:
        network: A Flax module from observations `[batch, ...]` to values `[batch, actions]`.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of a `Step`. A `Transition` brings its own, so a trainer refuses a
            `gamma` that is set and differs from that of its buffer's view.
        target_rate: The share of the way to the online network that the target moves per update.
        cql_weight: The weight of the conservative penalty (Kumar et al., 2020), for logged data.
        double: Whether the online network picks the next action (van Hasselt et al., 2016).
        optimizer: Any optax transformation, in place of Adam and both learning rates.
        widen_support: Whether the atoms spread out to reach any target whose mean lies beyond them.
            The state's `support` then has their lowest and highest return. Otherwise such targets
            are clipped, as in the paper, and all returns beyond a bound look alike.
    """

    network: nn.Module = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 0.0
    gamma: ArrayLike = GAMMA
    target_rate: ArrayLike = 0.05
    cql_weight: ArrayLike = 0.0
    double: bool = dataclasses.field(default=True, metadata=STATIC)
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)
    widen_support: bool = dataclasses.field(default=True, metadata=STATIC)

    def init(self, key: Array, obs: Any) -> TrainState:
        """An untrained state, from a batch of observations."""
        state = TrainState.of(self.network.init(key, obs), self.optimizer)
        atoms = self._atoms()
        if atoms is None or not self.widen_support:
            return state
        return state._replace(support=jnp.stack([atoms[0], atoms[-1]]))

    def warm_start(self, untrained: TrainState, params: Any) -> TrainState:
        """Returns a state from `init` with the `params` of another agent, and a new optimizer.

        Its standardization then stays as it is.
        """
        return restarted(untrained, params, self.optimizer)._replace(is_warm=jnp.bool_(True))

    def act(self, params: Any, obs: Any) -> Array:
        """The greedy action for each of a batch of observations."""
        return self._best(self._outputs(params, obs))

    def sample_actions(self, params: Any, key: Array, obs: Any) -> Array:
        """`act`, but a noisy network draws its noise, and draws anew for each observation."""
        if not self._is_noisy:
            return self.act(params, obs)
        rows, keys = jax.tree.map(lambda x: x[:, None], obs), jax.random.split(key, count_rows(obs))
        return self._best(jax.vmap(self._outputs, (None, 0, 0))(params, rows, keys)[:, 0])

    def learn(
        self, state: TrainState, key: Array, data: Data, weights: Array, progress: ArrayLike
    ) -> tuple[TrainState, Array, Array]:
        """One update: the new state, the loss, and each row's priority.

        A priority is the absolute TD error, or the KL divergence. `weights` scales each row's
        loss, `progress` goes from 0 to 1 over the run, and `key` is for a noisy network.
        """
        keys: Any = jax.random.split(key, 3) if self._is_noisy else [None] * 3
        discount = as_transitions(data, self.gamma).discount
        following = self._outputs(state.target_params, data.next_obs, keys[0])
        chooser = self._outputs(state.params, data.next_obs, keys[1]) if self.double else following
        atoms = self._atoms(state.support)
        rows = data.reward, discount, _means(chooser, atoms)
        mean_target = jax.vmap(td_target)(*rows, _means(following, atoms))
        if atoms is None:
            target = mean_target
        else:
            target = jax.vmap(categorical_target, (0, 0, 0, 0, None))(*rows, following, atoms)

        def loss_fn(params: Any) -> tuple[Array, Array]:
            outputs = self._outputs(params, data.obs, keys[2])
            taken = jax.vmap(value_of)(outputs, data.action)
            if atoms is None:
                errors = target - taken
                losses = errors**2 / 2
            else:
                losses = errors = jax.vmap(kl_divergence)(target, taken)
            losses += self.cql_weight * jax.vmap(cql_penalty)(_means(outputs, atoms), data.action)
            return jnp.mean(weights * losses), jnp.abs(errors)

        (loss, priorities), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        state = state.descend(grads, rate, self.target_rate, self.optimizer)
        if state.support is not None:
            state = state._replace(support=widened(state.support, mean_target, weights > 0))
        fields = self._standardized_fields(data.obs)
        if fields and state.is_warm is None:
            tracked = track_statistics(state.params, fields, 1 / state.optimizer.count)
            state = state._replace(params=tracked)
        return state, loss, priorities

    def measure(
        self, state: TrainState, key: Array, data: Data, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name. `q_value` is the mean value of a batch's actions."""
        values = _means(self._outputs(state.params, data.obs), self._atoms(state.support))
        taken = jax.vmap(value_of)(values, data.action)
        figures = {"q_value": jnp.average(taken, weights=weights)}
        if state.support is not None:
            figures |= {"support_min": state.support[0], "support_max": state.support[1]}
        return figures

    @property
    def _is_noisy(self) -> bool:
        return isinstance(self.network, QNetwork) and self.network.noise > 0

    def _standardized_fields(self, obs: Any) -> list[Any]:
        if not isinstance(self.network, QNetwork) or not self.network.standardize:
            return []
        return Convolutions.of(self.network).other_fields(obs)

    def _atoms(self, support: Array | None = None) -> Array | None:
        """Returns each atom's value, or None if the network is not categorical."""
        network = self.network
        if not isinstance(network, QNetwork) or network.atoms == 1:
            return None
        lowest, highest = (network.min_value, network.max_value) if support is None else support
        return jnp.linspace(lowest, highest, network.atoms, dtype=jnp.float32)

    def _outputs(self, params: Any, obs: Any, key: Array | None = None) -> Array:
        streams: Any = {} if key is None else {"rngs": {"noise": key}}
        return jnp.asarray(self.network.apply(params, obs, **streams))

    def _best(self, outputs: Array) -> Array:
        # Widening the support keeps the order of the means, so acting need not know of it.
        return jnp.argmax(_means(outputs, self._atoms()), axis=-1).astype(jnp.int32)


def _means(outputs: Array, atoms: Array | None) -> Array:
    if atoms is None:
        return outputs
    return (jax.nn.softmax(outputs) * atoms[None, None]).sum(axis=-1)


def online_recipe(obs_shape: Shape, actions: Choices) -> Recipe:
    network = default_q_network(obs_shape, actions)
    if not network.channels:
        return Recipe("DQN", DQN(network), steps=400_000)
    if has_large_images(obs_shape):
        # The sizes of Mnih et al. (2015), with Adam and a moving target.
        return Recipe(
            "DQN",
            DQN(network, learning_rate=1e-4, final_learning_rate=1e-4, target_rate=0.001),
            steps=10_000_000,
            batch_size=32,
            curve_episodes=3,
            capacity=1_000_000,
            num_envs=4,
            warmup_steps=20_000,
            final_epsilon=0.01,
            exploration_share=0.1,
        )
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


def _offline(obs_shape: Shape, actions: Choices) -> Recipe:
    # The penalty competes with squared errors, so it needs more weight than beside a Huber loss.
    agent = DQN(default_q_network(obs_shape, actions), cql_weight=15.0)
    return Recipe("Offline DQN (CQL)", slower_on_images(agent), steps=20_000)


SPEC = AgentSpec("dqn", DQN, (Q_NETWORK,), {"train": online_recipe, "offline": _offline})
