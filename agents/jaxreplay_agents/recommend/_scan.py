"""The network's outputs for any number of rows, in batches of one shape."""

from typing import Any

import jax
import numpy as np

from jaxreplay_agents.recommend._agent import Params, State

_BATCH = 1024


def scan(
    score: Any,
    params: Params,
    scale: float,
    obs: State,
    rows: np.ndarray,
    items: np.ndarray,
    *more: Any,
) -> list[np.ndarray]:
    """The results of `score` for each of `items`, in the state of the matching one of `rows`."""
    params, parts = jax.device_put(params), []
    for batch in np.resize(np.arange(len(rows)), (-(-len(rows) // _BATCH), _BATCH)):
        states = {name: values[rows[batch]] for name, values in obs.items()}
        parts.append(score(params, scale, states, items[batch], *more))
    return [np.concatenate(part)[: len(rows)] for part in zip(*parts, strict=True)]
