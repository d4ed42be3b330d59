"""The batches that one-step agents learn from, and how their values are read."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr

StepsOrTransitions = jxr.Step | jxr.Transition

# This is the agents' default. A trainer tells it by identity from a 0.99 that the user set.
DEFAULT_GAMMA = 0.99


def as_transitions(data: StepsOrTransitions, gamma: ArrayLike) -> jxr.Transition:
    """Returns a batch as transitions. A `Step` is discounted by `gamma` unless it terminated."""
    if isinstance(data, jxr.Transition):
        return data
    if isinstance(data, jxr.Chunk):
        raise ValueError(
            "this agent learns from single actions. Only BC takes the view jxr.Chunks."
        )
    discount = jnp.where(data.terminated, 0.0, gamma)
    return jxr.Transition(data.obs, data.action, data.reward, discount, data.next_obs, data.extras)


def action_value(values: jax.Array, action: jax.Array) -> jax.Array:
    """Returns `values[action]`. Unlike indexing, a mask has no scatter in its gradient."""
    is_chosen = jnp.expand_dims(jnp.arange(len(values)) == action, range(1, values.ndim))
    return jnp.where(is_chosen, values, 0).sum(axis=0)
