"""The recommender's network: Q(state, item) = base + prior[item] + gain(state, item).

The prior is the item's popularity, and the gain is bias[item] + taste . vector[item] + repeats.
A state gives `base`, `taste`, and what each place in its history adds to the item that is there.
Outside training, the differences between gains are scaled by `trust`, from 0 to 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay_agents.recommend._vocabulary import EMPTY, Vocabulary

# These are the arrays that `param_shapes` names. They are NumPy's, except while they train.
Weights = Mapping[str, Any]
HostWeights = dict[str, np.ndarray]
# A batch of states has "items" and "rewards" as [batch, history], and "numbers" and "categories".
States = Mapping[str, Any]

# These parameters start at random. The others start at zero, or are set from the log.
RANDOM_PARAMS = ("item_inputs", "item_vectors", "label_inputs", "hidden_kernel", "output_kernel")
PRIOR_ROWS = 10  # Popularity is smoothed as if every item had so many more rows, of average value.
_INITIAL_DEVIATION = 0.1


class Sizes(NamedTuple):
    """The sizes of a network that the user chooses."""

    max_history: int
    embedding_size: int
    hidden_size: int


class _Heads(NamedTuple):
    """What the network makes of a batch of states."""

    base: jax.Array  # [batch]
    taste: jax.Array  # [batch, embedding_size]
    repeats: jax.Array  # [batch, max_history]


def param_shapes(vocabulary: Vocabulary, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each parameter. The names are part of the model file's format."""
    history, width, hidden = sizes
    items = len(vocabulary.items)
    labels = sum(len(names) for names in vocabulary.categories.values())
    inputs = 4 * width + 2 * history + 2 + len(vocabulary.numbers)  # `_heads` lists them.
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


def initial_params(shapes: Mapping[str, tuple[int, ...]], seed: int) -> HostWeights:
    """Returns untrained parameters of these shapes."""
    rng = np.random.default_rng(seed)
    params = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name in RANDOM_PARAMS:
        params[name] += rng.normal(0, _INITIAL_DEVIATION, shapes[name])
    return params


def all_values(params: Weights, scale: ArrayLike, obs: States) -> jax.Array:
    """Returns the value of every item in each state, as [batch, items]."""
    heads = _heads(params, scale, obs)
    trust = params["trust"][0]
    base = heads.base + (1 - trust) * _mean_gain(params, obs, heads)
    by_item = params["item_priors"] + trust * params["item_biases"]
    q = base[:, None] + by_item[None] + (trust * heads.taste) @ params["item_vectors"].T
    # An index past the end is dropped, where a negative one would wrap.
    shown = jnp.where(obs["items"] < 0, q.shape[1], obs["items"])
    rows = jnp.arange(len(q))[:, None]
    return scale * q.at[rows, shown].add(trust * heads.repeats, mode="drop")


def item_value(params: Weights, scale: ArrayLike, obs: States, item: jax.Array) -> jax.Array:
    """Returns the value of one item in each state, as [batch]."""
    untrusted, added = value_parts(params, scale, obs, item)
    return untrusted + params["trust"][0] * added


def value_parts(
    params: Weights, scale: ArrayLike, obs: States, item: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns an item's value at a trust of 0, and what a trust of 1 adds, each as [batch]."""
    heads = _heads(params, scale, obs)
    mean_gain = _mean_gain(params, obs, heads)
    untrusted = (heads.base + mean_gain + _lookup(params["item_priors"], item)) * scale
    added = (_gain(params, obs, heads, item) - mean_gain) * scale
    return untrusted, added


def fully_trusted_value(
    params: Weights, scale: ArrayLike, obs: States, item: jax.Array
) -> jax.Array:
    """Returns `item_value` at a trust of 1, at a cost that does not grow with the catalogue."""
    heads = _heads(params, scale, obs)
    gain = _gain(params, obs, heads, item)
    return (heads.base + _lookup(params["item_priors"], item) + gain) * scale


def _gain(params: Weights, obs: States, heads: _Heads, item: jax.Array) -> jax.Array:
    """Returns what one item in each state is worth beyond its popularity."""
    match = (heads.taste * _lookup(params["item_vectors"], item)).sum(axis=1)
    is_repeat = (obs["items"] == item[:, None]) & (obs["items"] >= 0)
    return _lookup(params["item_biases"], item) + match + (is_repeat * heads.repeats).sum(axis=1)


def _mean_gain(params: Weights, obs: States, heads: _Heads) -> jax.Array:
    """Returns each state's mean gain over the items, weighted by their shares of the log's rows.

    This is part of the state's value, and so is kept at any trust.
    """
    shares = params["item_shares"]
    repeats = (_lookup(shares, obs["items"]) * heads.repeats).sum(axis=1)
    bias = shares @ params["item_biases"]
    match = heads.taste @ (shares @ params["item_vectors"])
    return bias + match + repeats


def _heads(params: Weights, scale: ArrayLike, obs: States) -> _Heads:
    shown = (obs["items"] != EMPTY).astype(jnp.float32)
    rewards = (obs["rewards"] - shown * params["reward_centre"][0]) / scale
    rewards = jnp.arcsinh(rewards)  # A rare, large reward must not swamp the other inputs.
    count = shown.sum(axis=1, keepdims=True)
    items = _lookup(params["item_inputs"], obs["items"])
    labels = _lookup(params["label_inputs"], obs["categories"]).sum(axis=1)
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
    base = x[:, 0]
    # Without the short way from ids to taste, the decay would hold the long one at zero.
    # Without a bound, taste would grow to make up for the decay of the items' vectors.
    taste = jnp.tanh(x[:, 1 : 1 + width] + labels + liked)
    repeats = x[:, 1 + width :]
    return _Heads(base, taste, repeats)


def _lookup(table: jax.Array, codes: jax.Array) -> jax.Array:
    """Returns the table's row for each code, or zeros for an empty place or an unseen id."""
    rows = jnp.where(codes < 0, len(table), codes)
    return jnp.asarray(table).at[rows].get(mode="fill", fill_value=0)
