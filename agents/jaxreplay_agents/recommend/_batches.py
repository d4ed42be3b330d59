"""The network's outputs for any number of rows, in batches of one shape."""

from collections.abc import Callable

import jax
import numpy as np

from jaxreplay._common.integers import ceil_div
from jaxreplay_agents.recommend._network import States, Weights

_BATCH_SIZE = 1024


def in_batches(
    score: Callable[..., tuple[jax.Array, ...]],
    params: Weights,
    scale: float,
    obs: States,
    rows: np.ndarray,
    items: np.ndarray,
    *shared: np.ndarray,
) -> list[np.ndarray]:
    """Returns the outputs of `score` for each of `items`, in the state of the matching row.

    Each call is `score(params, scale, states, items, *shared)`.
    """
    params = jax.device_put(params)
    # The last batch is padded with repeats, so that one compiled program serves all.
    batches = np.resize(np.arange(len(rows)), (ceil_div(len(rows), _BATCH_SIZE), _BATCH_SIZE))
    results = []
    for batch in batches:
        states = {name: values[rows[batch]] for name, values in obs.items()}
        results.append(score(params, scale, states, items[batch], *shared))
    return [np.concatenate(output)[: len(rows)] for output in zip(*results, strict=True)]
