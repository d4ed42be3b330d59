"""The model that a call of `train` starts from."""

import numpy as np

from jaxreplay_agents.recommend._impressions import Impressions
from jaxreplay_agents.recommend._model import Model
from jaxreplay_agents.recommend._network import (
    PRIOR_ROWS,
    HostWeights,
    Sizes,
    initial_params,
    param_shapes,
)
from jaxreplay_agents.recommend._vocabulary import Vocabulary


def starting_model(
    old: Model | None, log: Impressions, held_out: np.ndarray, sizes: Sizes, seed: int
) -> Model:
    """Returns the model so far, with the log's new items and with the log's popularity.

    Args:
        held_out: bool[rows]. The trial network takes nothing from these rows.
    """
    reward = log.reward.astype(np.float64)
    vocabulary = Vocabulary.of(log.item, log.features)
    trained_until = int(log.time.max())
    if old is None:
        scale = _reward_scale(reward)
    else:
        scale = old.scale
        items = list(dict.fromkeys(old.vocabulary.items + vocabulary.items))
        vocabulary = old.vocabulary._replace(items=items)
        trained_until = max(trained_until, old.trained_until)

    shapes = param_shapes(vocabulary, sizes)
    action = log.item.among(vocabulary.items)
    params = initial_params(shapes, seed)
    trial = initial_params(shapes, seed)
    popularity = _fit_to_rows(params, old.params if old else {}, action, reward, scale)
    _fit_to_rows(trial, old.trial if old else {}, action[~held_out], reward[~held_out], scale)
    return Model(log.columns, vocabulary, scale, trained_until, params, trial, popularity)


def _reward_scale(reward: np.ndarray) -> float:
    """Returns the rewards' deviation, or their size if all are equal, or 1 if all are 0."""
    return float(reward.std()) or float(abs(reward[0])) or 1.0


def _fit_to_rows(
    params: HostWeights, learned: HostWeights, action: np.ndarray, reward: np.ndarray, scale: float
) -> np.ndarray:
    """Writes into new `params` what was `learned` before, and the popularity of these rows.

    Returns that popularity: each item's smoothed mean reward, and last that of all rows.
    """
    count = len(params["item_priors"]) + 1
    mean = reward.mean()
    shown = np.bincount(action, minlength=count)
    earned = np.bincount(action, reward, count)
    popularity = (earned + PRIOR_ROWS * mean) / (shown + PRIOR_ROWS)
    priors = ((popularity[:-1] - popularity[-1]) / scale).astype(np.float32)

    params["reward_centre"][0] = mean
    params["output_bias"][0] = mean / scale
    params["item_priors"][:] = priors
    for name, values in learned.items():
        params[name][: len(values)] = values
    # A known item's bias makes up for the change in its prior.
    params["item_biases"] += params["item_priors"] - priors
    params["item_priors"][:] = priors
    params["item_shares"][:] = shown[:-1] / shown.sum()
    return popularity
