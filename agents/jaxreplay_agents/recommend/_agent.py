"""DQN over item embeddings: Q(state, item) = base + prior[item] + gain(state, item).

The prior is the item's popularity, and the gain is bias[item] + taste . vector[item] + repeats.
A state gives `base`, `taste`, and what each place in its history adds to the item that is there.
Outside training, the differences between gains are scaled by `trust`, from 0 to 1.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import pytree_dataclass
from jaxreplay_agents._learners.updates import TrainState, anneal, as_transitions
from jaxreplay_agents.recommend._vocabulary import EMPTY, Vocabulary

Params = Mapping[str, Any]
State = Mapping[str, Any]

PRIOR_ROWS = 10  # As if every item had this many more rows, each of average value.
_TARGET_RATE = 0.05
_CANDIDATES = 16
_WEIGHTS = ("item_inputs", "item_vectors", "label_inputs", "hidden_kernel", "output_kernel")
_FIXED = ("item_priors", "reward_centre")  # Set from the log, and not by gradients.


def shapes(vocabulary: Vocabulary, history: int, width: int, hidden: int) -> dict[str, Any]:
    """The parameters, whose names are part of the model file's format."""
    items, labels = len(vocabulary.items), sum(map(len, vocabulary.categories.values()))
    inputs = 4 * width + 2 * history + 2 + len(vocabulary.numbers)
    return {
        "item_inputs": (items, width),
        "item_vectors": (items, width),
        "item_biases": (items,),
        "label_inputs": (max(labels, 1), width),
        "hidden_kernel": (inputs, hidden),
        "hidden_bias": (hidden,),
        "output_kernel": (hidden, 1 + width + history),
        "output_bias": (1 + width + history,),
        "item_priors": (items,),
        "item_shares": (items,),
        "trust": (1,),
        "reward_centre": (1,),
    }


def initial(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    params = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name in _WEIGHTS:
        params[name] += rng.normal(0, 0.1, shapes[name])
    return params


def decays(weight_decay: float, gamma: float, counts: np.ndarray) -> dict[str, Any]:
    """The weight of each parameter's square in the loss, for items with `counts` rows."""
    rows, items = int(counts.sum()), np.count_nonzero(counts)
    # The noise that a network could fit falls as the root of the rows, and so does its decay.
    network = dict.fromkeys(_WEIGHTS, weight_decay / rows**0.5)
    # An item's vectors stay at zero until the signal outweighs their decay. Noise alone pulls on
    # them in proportion to the item's share of the rows, and to the root of items over rows.
    item = weight_decay * (items / rows) ** 0.5 * (counts / rows + 1 / items)
    # A return is noisier than a reward, and what an item's few rows fit of that noise comes back
    # in the targets. So the discount holds items back, the more the fewer rows each has.
    item = np.maximum(item, weight_decay * gamma * items / rows)[:, None].astype(np.float32)
    bias = PRIOR_ROWS / rows / max(1 - gamma**2, 0.1)
    return network | {"item_inputs": item, "item_vectors": item, "item_biases": bias}


def values(params: Params, scale: ArrayLike, obs: State) -> jax.Array:
    """[batch, items]: the value of every item."""
    base, taste, repeats = _heads(params, scale, obs)
    trust = params["trust"][0]
    base += (1 - trust) * _mean_gain(params, obs, taste, repeats)
    own = params["item_priors"] + trust * params["item_biases"]
    q = base[:, None] + own[None] + (trust * taste) @ params["item_vectors"].T
    # An index past the end is dropped; a negative one would wrap.
    places = jnp.where(obs["items"] < 0, q.shape[1], obs["items"])
    return scale * q.at[jnp.arange(len(q))[:, None], places].add(trust * repeats, mode="drop")


def value_of(params: Params, scale: ArrayLike, obs: State, item: jax.Array) -> jax.Array:
    """[batch]: the value of one item each."""
    plain, lead = parts(params, scale, obs, item)
    return plain + params["trust"][0] * lead


def parts(
    params: Params, scale: ArrayLike, obs: State, item: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each [batch]: an item's value at a trust of 0, and what a trust of 1 adds."""
    base, taste, repeats = _heads(params, scale, obs)
    mean = _mean_gain(params, obs, taste, repeats)
    plain = base + mean + _rows(params["item_priors"], item)
    return plain * scale, (_gain(params, obs, taste, repeats, item) - mean) * scale


def _whole_value(params: Params, scale: ArrayLike, obs: State, item: jax.Array) -> jax.Array:
    """`value_of` at a trust of 1, at a cost that does not grow with the catalogue."""
    base, taste, repeats = _heads(params, scale, obs)
    gain = _gain(params, obs, taste, repeats, item)
    return (base + _rows(params["item_priors"], item) + gain) * scale


def _gain(
    params: Params, obs: State, taste: jax.Array, repeats: jax.Array, item: jax.Array
) -> jax.Array:
    match = (taste * _rows(params["item_vectors"], item)).sum(axis=1)
    again = (obs["items"] == item[:, None]) & (obs["items"] >= 0)
    return _rows(params["item_biases"], item) + match + (again * repeats).sum(axis=1)


def _mean_gain(params: Params, obs: State, taste: jax.Array, repeats: jax.Array) -> jax.Array:
    """Over the log's rows. It is part of the state's value, and so is kept at any trust."""
    shares = params["item_shares"]
    again = (_rows(shares, obs["items"]) * repeats).sum(axis=1)
    return shares @ params["item_biases"] + taste @ (shares @ params["item_vectors"]) + again


def _heads(params: Params, scale: ArrayLike, obs: State) -> tuple[jax.Array, ...]:
    shown = (obs["items"] != EMPTY).astype(jnp.float32)
    rewards = (obs["rewards"] - shown * params["reward_centre"][0]) / scale
    rewards = jnp.arcsinh(rewards)  # A rare, large reward must not swamp the other inputs.
    count = shown.sum(axis=1, keepdims=True)
    items = _rows(params["item_inputs"], obs["items"])
    labels = _rows(params["label_inputs"], obs["categories"]).sum(axis=1)
    liked = (items * rewards[..., None]).sum(axis=1) / (count + 1)
    inputs = [
        items.sum(axis=1) / jnp.sqrt(count + 1),
        items[:, -1],
        liked,
        labels,
        shown,
        rewards,
        rewards.sum(axis=1, keepdims=True) / (count + 1),
        1 / (count + 1),
        obs["numbers"],
    ]
    x = jax.nn.relu(jnp.hstack(inputs) @ params["hidden_kernel"] + params["hidden_bias"][None])
    x = x @ params["output_kernel"] + params["output_bias"][None]
    width = items.shape[-1]
    # Without the short way from ids to taste, the decay would hold the long one at zero.
    # Without a bound, taste would grow to make up for the decay of the items' vectors.
    return x[:, 0], jnp.tanh(x[:, 1 : 1 + width] + labels + liked), x[:, 1 + width :]


def _rows(table: jax.Array, codes: jax.Array) -> jax.Array:
    """Zeros for an empty place or an unseen id."""
    rows = jnp.where(codes < 0, len(table), codes)
    return jnp.asarray(table).at[rows].get(mode="fill", fill_value=0)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class ItemDQN:
    """Double Q-learning that goes on from `params`.

    Most items have few rows, which the network would learn by heart. So unlike `DQN` it penalizes
    the squares of its parameters. And the largest of thousands of values is mostly noise, on which
    the targets would diverge. So the next item is the best of a few that the log shows, as in EMaQ
    (Ghasemipour et al., 2021).
    """

    params: Params
    scale: ArrayLike  # The spread of the rewards, and the network's unit.
    span: tuple[ArrayLike, ArrayLike]  # The least and the greatest return that is possible.
    gamma: ArrayLike
    learning_rate: ArrayLike
    decays: Mapping[str, ArrayLike]
    row_weights: ArrayLike  # [2]: for a row whose `extras` is false, and for one where it is true.

    def init(self, key: jax.Array, obs: Any) -> TrainState:
        return TrainState.of(self.params)

    def act(self, params: Params, obs: Any) -> jax.Array:
        return jnp.argmax(values(params, self.scale, obs), axis=1).astype(jnp.int32)

    def learn(
        self, state: TrainState, key: jax.Array, data: jxr.Step, weights: jax.Array, progress: Any
    ) -> tuple[TrainState, jax.Array, jax.Array]:
        def next_value(item: jax.Array) -> jax.Array:
            items = jnp.full_like(data.action, item)
            return _whole_value(state.params, self.scale, data.next_obs, items)

        candidates = data.action[:_CANDIDATES]
        best = candidates[jax.vmap(next_value)(candidates).argmax(axis=0)]
        ahead = _whole_value(state.target_params, self.scale, data.next_obs, best)
        ahead = jnp.clip(ahead, *self.span)
        target = data.reward + as_transitions(data, self.gamma).discount * ahead

        weights *= jnp.asarray(self.row_weights)[data.extras.astype(jnp.int32)]

        def loss_fn(params: Params) -> tuple[jax.Array, jax.Array]:
            params = {**params, **{name: jax.lax.stop_gradient(params[name]) for name in _FIXED}}
            errors = (target - _whole_value(params, self.scale, data.obs, data.action)) / self.scale
            # The prior is already shrunk, and a penalty on the bias alone would undo some of that.
            sizes = {**params, "item_biases": params["item_biases"] + params["item_priors"]}
            penalty = sum(jnp.sum(decay * sizes[name] ** 2) for name, decay in self.decays.items())
            return (jnp.mean(weights * errors**2) + penalty) / 2, errors

        grads, errors = jax.grad(loss_fn, has_aux=True)(state.params)
        state = state.descend(grads, anneal(self.learning_rate, 0.0, progress), _TARGET_RATE)
        return state, jnp.mean(errors**2) / 2, jnp.abs(errors)
