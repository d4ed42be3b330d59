"""DQN (Mnih et al., 2015), with Rainbow's options and, for logs, a conservative penalty."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._base.trees import count_rows
from jaxreplay_agents._learners.images import Convolutions, has_large_images
from jaxreplay_agents._learners.layers import track_statistics
from jaxreplay_agents._learners.networks import Q_NETWORK, QNetwork, default_q_network
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe, slower_on_images
from jaxreplay_agents._learners.train_state import Optimizer, TrainState, anneal
from jaxreplay_agents._learners.transitions import (
    DEFAULT_GAMMA,
    StepsOrTransitions,
    action_value,
    as_transitions,
)
from jaxreplay_agents._learners.warm_start import with_trained_params


def td_target(reward: Array, discount: Array, next_q_chooser: Array, next_q: Array) -> Array:
    """Returns one transition's target.

    One set of values selects the next action, and the other values it.
    """
    return reward + discount * action_value(next_q, jnp.argmax(next_q_chooser))


def categorical_target(
    reward: Array, discount: Array, next_q_chooser: Array, next_logits: Array, support: Array
) -> Array:
    """Returns `td_target` as a distribution.

    Each moved atom is split between the two that it falls among.
    """
    probabilities = jax.nn.softmax(action_value(next_logits, jnp.argmax(next_q_chooser)))
    moved = jnp.clip(reward + discount * support, support[0], support[-1])
    distances = jnp.abs(moved[None] - support[:, None]) / (support[1] - support[0])
    return (jnp.maximum(1 - distances, 0) * probabilities[None]).sum(axis=1)


def widened_support(support: Array, returns: Array, mask: Array) -> Array:
    """Returns the bounds that hold both `support` and the `returns` where `mask` is true."""
    lowest = jnp.min(returns, where=mask, initial=support[0])
    highest = jnp.max(returns, where=mask, initial=support[1])
    return jnp.stack([lowest, highest]).astype(support.dtype)


def kl_divergence(target: Array, logits: Array) -> Array:
    """Returns the divergence of the distribution with these logits from the target's."""
    return jnp.sum(xlogy(target, target) - target * jax.nn.log_softmax(logits))


def cql_penalty(q: Array, action: Array) -> Array:
    """Returns how far the values of all actions stand above that of the logged one."""
    return jax.nn.logsumexp(q) - action_value(q, action)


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
    gamma: ArrayLike = DEFAULT_GAMMA
    target_rate: ArrayLike = 0.05
    cql_weight: ArrayLike = 0.0
    double: bool = dataclasses.field(default=True, metadata=STATIC)
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)
    widen_support: bool = dataclasses.field(default=True, metadata=STATIC)

    def init(self, key: Array, obs: Observation) -> TrainState:
        """Returns an untrained state, from a batch of observations."""
        state = TrainState.create(self.network.init(key, obs), self.optimizer)
        atoms = self._atoms()
        if atoms is None or not self.widen_support:
            return state
        return state._replace(support=jnp.stack([atoms[0], atoms[-1]]))

    def warm_start(self, untrained: TrainState, params: Params) -> TrainState:
        """Returns a state from `init` with the `params` of another agent, and a new optimizer.

        Its standardization then stays as it is.
        """
        state = with_trained_params(untrained, params, self.optimizer)
        return state._replace(is_warm=jnp.bool_(True))

    def act(self, params: Params, obs: Observation) -> Array:
        """Returns the greedy action for each of a batch of observations."""
        return self._greedy(self._outputs(params, obs))

    def sample_actions(self, params: Params, key: Array, obs: Observation) -> Array:
        """Returns what `act` does, but a noisy network draws new noise for each observation."""
        if not self._is_noisy:
            return self.act(params, obs)
        batches_of_one = jax.tree.map(lambda field: field[:, None], obs)
        keys = jax.random.split(key, count_rows(obs))
        outputs = jax.vmap(self._outputs, in_axes=(None, 0, 0))(params, batches_of_one, keys)
        return self._greedy(outputs[:, 0])

    def learn(
        self,
        state: TrainState,
        key: Array,
        data: StepsOrTransitions,
        weights: Array,
        progress: ArrayLike,
    ) -> tuple[TrainState, Array, Array]:
        """Makes one update, and returns the new state, the loss, and each row's priority.

        A priority is the absolute TD error, or the KL divergence. `weights` scales each row's
        loss, `progress` goes from 0 to 1 over the run, and `key` is for a noisy network.
        """
        target_key = chooser_key = online_key = None
        if self._is_noisy:
            target_key, chooser_key, online_key = jax.random.split(key, 3)

        discount = as_transitions(data, self.gamma).discount
        next_outputs = self._outputs(state.target_params, data.next_obs, target_key)
        chooser_outputs = next_outputs
        if self.double:
            chooser_outputs = self._outputs(state.params, data.next_obs, chooser_key)
        atoms = self._atoms(state.support)
        chooser_q = _q_values(chooser_outputs, atoms)
        next_q = _q_values(next_outputs, atoms)
        mean_target = jax.vmap(td_target)(data.reward, discount, chooser_q, next_q)
        if atoms is None:
            target = mean_target
        else:
            for_each_row = jax.vmap(categorical_target, in_axes=(0, 0, 0, 0, None))
            target = for_each_row(data.reward, discount, chooser_q, next_outputs, atoms)

        def loss_fn(params: Params) -> tuple[Array, Array]:
            outputs = self._outputs(params, data.obs, online_key)
            taken = jax.vmap(action_value)(outputs, data.action)
            if atoms is None:
                errors = target - taken
                losses = errors**2 / 2
            else:
                errors = jax.vmap(kl_divergence)(target, taken)
                losses = errors
            penalties = jax.vmap(cql_penalty)(_q_values(outputs, atoms), data.action)
            losses += self.cql_weight * penalties
            return jnp.mean(weights * losses), jnp.abs(errors)

        (loss, priorities), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        state = state.descend(grads, rate, self.target_rate, self.optimizer)
        if state.support is not None:
            state = state._replace(support=widened_support(state.support, mean_target, weights > 0))
        return self._track_statistics(state, data.obs), loss, priorities

    def measure(
        self, state: TrainState, key: Array, data: StepsOrTransitions, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name. `q_value` is the mean value of a batch's actions."""
        values = _q_values(self._outputs(state.params, data.obs), self._atoms(state.support))
        taken = jax.vmap(action_value)(values, data.action)
        figures = {"q_value": jnp.average(taken, weights=weights)}
        if state.support is not None:
            figures |= {"support_min": state.support[0], "support_max": state.support[1]}
        return figures

    @property
    def _is_noisy(self) -> bool:
        return isinstance(self.network, QNetwork) and self.network.noise > 0

    def _track_statistics(self, state: TrainState, obs: Observation) -> TrainState:
        """Returns the state with this batch averaged into the network's standardization."""
        standardizes = isinstance(self.network, QNetwork) and self.network.standardize
        if not standardizes or state.is_warm is not None:
            return state
        fields = Convolutions.of(self.network).other_fields(obs)
        if not fields:
            return state
        rate = 1 / state.optimizer.count
        return state._replace(params=track_statistics(state.params, fields, rate))

    def _atoms(self, support: Array | None = None) -> Array | None:
        """Returns each atom's value, or None if the network is not categorical."""
        network = self.network
        if not isinstance(network, QNetwork) or network.atoms == 1:
            return None
        lowest, highest = (network.min_value, network.max_value) if support is None else support
        return jnp.linspace(lowest, highest, network.atoms, dtype=jnp.float32)

    def _outputs(self, params: Params, obs: Observation, key: Array | None = None) -> Array:
        """Returns each action's value, or the logits of its atoms. A key draws the noise."""
        if key is None:
            return jnp.asarray(self.network.apply(params, obs))
        return jnp.asarray(self.network.apply(params, obs, rngs={"noise": key}))

    def _greedy(self, outputs: Array) -> Array:
        # Widening the support keeps the order of the means, so acting need not know of it.
        return jnp.argmax(_q_values(outputs, self._atoms()), axis=-1).astype(jnp.int32)


def _q_values(outputs: Array, atoms: Array | None) -> Array:
    """Returns each action's value, which for a categorical network is the mean of its atoms."""
    if atoms is None:
        return outputs
    return (jax.nn.softmax(outputs) * atoms[None, None]).sum(axis=-1)


def online_recipe(obs_shape: Shape, actions: Choices) -> Recipe:
    """Returns DQN's defaults for vectors, large images or small images."""
    network = default_q_network(obs_shape, actions)
    if not network.channels:
        return Recipe("DQN", DQN(network), steps=400_000)
    if has_large_images(obs_shape):
        # These are the sizes of Mnih et al. (2015), with Adam and a moving target.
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
    # These follow Young and Tian (2019), but with Adam, and an update for every four frames.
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


def _offline_recipe(obs_shape: Shape, actions: Choices) -> Recipe:
    # The penalty competes with squared errors, so it needs more weight than beside a Huber loss.
    agent = DQN(default_q_network(obs_shape, actions), cql_weight=15.0)
    return Recipe("Offline DQN (CQL)", slower_on_images(agent), steps=20_000)


SPEC = AgentSpec("dqn", DQN, (Q_NETWORK,), {"train": online_recipe, "offline": _offline_recipe})
