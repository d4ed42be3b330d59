"""The agent that trains the recommender's network."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._learners.train_state import TrainState, anneal
from jaxreplay_agents._learners.transitions import as_transitions
from jaxreplay_agents.recommend._network import (
    PRIOR_ROWS,
    RANDOM_PARAMS,
    States,
    Weights,
    all_values,
    fully_trusted_value,
)

_TARGET_RATE = 0.05
_CANDIDATES = 16  # The next item is the best of so many from the batch.
_FIXED_PARAMS = ("item_priors", "reward_centre")  # They are set from the log, and not by gradients.


def weight_decays(weight_decay: float, gamma: float, counts: np.ndarray) -> dict[str, ArrayLike]:
    """Returns the weight of each parameter's square in the loss, for items with `counts` rows."""
    rows = int(counts.sum())
    items = np.count_nonzero(counts)
    # The noise that a network could fit falls as the root of the rows, and so does its decay.
    decays: dict[str, ArrayLike] = dict.fromkeys(RANDOM_PARAMS, weight_decay / rows**0.5)
    # An item's vectors stay at zero until the signal outweighs their decay. Noise alone pulls on
    # them in proportion to the item's share of the rows, and to the root of items over rows.
    by_item = weight_decay * (items / rows) ** 0.5 * (counts / rows + 1 / items)
    # A return is noisier than a reward, and what an item's few rows fit of that noise comes back
    # in the targets. So the discount holds items back, the more the fewer rows each has.
    by_item = np.maximum(by_item, weight_decay * gamma * items / rows)
    decays["item_inputs"] = decays["item_vectors"] = by_item[:, None].astype(np.float32)
    decays["item_biases"] = PRIOR_ROWS / rows / max(1 - gamma**2, 0.1)
    return decays


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class ItemDQN:
    """Double Q-learning that goes on from `params`.

    Most items have few rows, which the network would learn by heart. So unlike `DQN` it penalizes
    the squares of its parameters. And the largest of thousands of values is mostly noise, on which
    the targets would diverge. So the next item is the best of a few that the log shows, as in EMaQ
    (Ghasemipour et al., 2021).

    Attributes:
        params: The network to start from.
        scale: The spread of the rewards, which is the network's unit.
        return_range: The least and the greatest return that is possible.
        gamma: The discount.
        learning_rate: Adam's step size at the start. It falls to 0.
        decays: What `weight_decays` returns.
        row_weights: The weight of a row whose `extras` is false, and of one where it is true.
    """

    params: Weights
    scale: ArrayLike
    return_range: tuple[ArrayLike, ArrayLike]
    gamma: ArrayLike
    learning_rate: ArrayLike
    decays: Mapping[str, ArrayLike]
    row_weights: ArrayLike

    def init(self, key: jax.Array, obs: States) -> TrainState:
        return TrainState.create(self.params)

    def act(self, params: Weights, obs: States) -> jax.Array:
        return jnp.argmax(all_values(params, self.scale, obs), axis=1).astype(jnp.int32)

    def learn(
        self,
        state: TrainState,
        key: jax.Array,
        data: jxr.Step,
        weights: jax.Array,
        progress: ArrayLike,
    ) -> tuple[TrainState, jax.Array, jax.Array]:
        """Makes one update. Returns the new state, the loss without its penalty, and the errors."""
        target = self._target(state, data)
        weights *= jnp.asarray(self.row_weights)[data.extras.astype(jnp.int32)]

        def loss_fn(params: Weights) -> tuple[jax.Array, jax.Array]:
            fixed = {name: jax.lax.stop_gradient(params[name]) for name in _FIXED_PARAMS}
            params = {**params, **fixed}
            value = fully_trusted_value(params, self.scale, data.obs, data.action)
            errors = (target - value) / self.scale
            penalty = self._penalty(params)
            return (jnp.mean(weights * errors**2) + penalty) / 2, errors

        grads, errors = jax.grad(loss_fn, has_aux=True)(state.params)
        state = state.descend(grads, anneal(self.learning_rate, 0.0, progress), _TARGET_RATE)
        return state, jnp.mean(errors**2) / 2, jnp.abs(errors)

    def _target(self, state: TrainState, data: jxr.Step) -> jax.Array:
        """Returns each row's reward, plus the discounted value of its best next candidate."""

        def value_in_next_states(item: jax.Array) -> jax.Array:
            items = jnp.full_like(data.action, item)
            return fully_trusted_value(state.params, self.scale, data.next_obs, items)

        candidates = data.action[:_CANDIDATES]
        best = candidates[jax.vmap(value_in_next_states)(candidates).argmax(axis=0)]
        next_value = fully_trusted_value(state.target_params, self.scale, data.next_obs, best)
        next_value = jnp.clip(next_value, *self.return_range)
        return data.reward + as_transitions(data, self.gamma).discount * next_value

    def _penalty(self, params: Weights) -> ArrayLike:
        """Returns the weighted sum of the parameters' squares."""
        # The prior is already shrunk, and a penalty on the bias alone would undo some of that.
        penalized = {**params, "item_biases": params["item_biases"] + params["item_priors"]}
        return sum(jnp.sum(decay * penalized[name] ** 2) for name, decay in self.decays.items())
