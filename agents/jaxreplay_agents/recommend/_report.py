"""How a model does on rows later than those it trained on, beside simpler policies."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._batches import in_batches
from jaxreplay_agents.recommend._estimates import (
    FEWEST_USERS,
    Estimate,
    auc,
    auc_within_users,
    off_policy,
    weighted_mean,
)
from jaxreplay_agents.recommend._impressions import Impressions, episode_of, to_episodes
from jaxreplay_agents.recommend._model import Model
from jaxreplay_agents.recommend._network import States, Weights, all_values, item_value
from jaxreplay_agents.recommend._vocabulary import UNSEEN

BY_POPULARITY = (
    "Nothing that the model learned beats popularity on validation rows, so it ranks items by "
    "popularity."
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What the held-out rows say. Printing it gives a table and the verdict.

    Attributes:
        rows: How many rows were later than training.
        responses: How many of them had a response.
        unseen: How many showed an item that the model does not know.
        logged_reward: Their mean reward, which is the logging policy's.
        auc: How well "model" and "popularity" rank the items that a user responded to above that
            user's others, and the "difference". In a log without users, all rows are compared.
        ips: The reward per impression of "model", "popularity" and "uniform", by inverse
            propensity scoring. Empty without propensities.
        snips: The same, self-normalized.
        gamma: The model's discount, or 0 for a log without users.
        by_popularity: Whether the model fell back to ranking items by their popularity.
    """

    rows: int
    responses: int
    unseen: int
    logged_reward: Estimate
    auc: dict[str, Estimate]
    ips: dict[str, Estimate]
    snips: dict[str, Estimate]
    gamma: float
    by_popularity: bool = False

    @property
    def verdict(self) -> str:
        """Returns one sentence on the model's AUC against popularity's."""
        if self.by_popularity:
            return BY_POPULARITY
        lead = self.auc["difference"]
        if lead.thin:
            return (
                f"The data is too thin to tell: it takes {FEWEST_USERS} users who each have "
                "held-out rows with a response and without, or with no user ids, "
                f"{FEWEST_USERS} rows of each."
            )
        if lead.low <= 0 <= lead.high:
            return "The data is too thin to tell the model from popularity."
        return f"The model ranks responses {'better' if lead.low > 0 else 'worse'} than popularity."

    def __str__(self) -> str:
        lines = [
            f"Held out: {self.rows:,} later rows, {self.responses:,} with a response, "
            f"{self.unseen:,} of unseen items. Intervals are 95%."
        ]
        for title, estimates in [
            ("Reward per impression, as logged", {"log": self.logged_reward}),
            ("Reward per impression, by IPS", self.ips),
            ("Reward per impression, self-normalized", self.snips),
            ("AUC of the ranking of items", self.auc),
        ]:
            if estimates:
                lines += [title, *(f"  {name:12}{value}" for name, value in estimates.items())]
        lines.append(self.verdict)
        if self.gamma and not self.by_popularity:
            lines.append(
                f"With gamma {self.gamma:g} it may also weigh later rewards, which these figures "
                "leave out. Use gamma 0 for a like-for-like test."
            )
        return "\n".join(lines)


def make_report(
    model: Model, log: Impressions, max_history: int, gamma: float, epsilon: float
) -> Report:
    """Returns the report on the log's rows that are later than those the model trained on."""
    rows = np.flatnonzero(log.time > model.trained_until)
    if not rows.size:
        raise InputError("no row is later than those the model trained on. Use log.earliest(0.8).")
    steps = to_episodes(log, model.vocabulary, max_history, truncate=False).steps
    later = log._take(rows)
    users = episode_of(later)
    action = steps.action[rows]
    # Where every row earns something, as with ratings, a response is more than the mean.
    threshold = later.reward.mean() if (later.reward > 0).all() else 0
    responded = later.reward > threshold
    scores = _scores(model, steps.obs, rows, action, users=None if log.user is None else users)

    compare = auc if log.user is None else auc_within_users
    popularity_auc = compare(scores.popularity, responded, users)
    by_popularity = not model.params["trust"][0]
    # A model that ranks by popularity differs from it by rounding, which would pass for a lead.
    model_auc = popularity_auc if by_popularity else compare(scores.model, responded, users)

    ips, snips = _off_policy_rewards(model, later, action, scores.best_item, epsilon)
    return Report(
        rows=len(rows),
        responses=int(responded.sum()),
        unseen=int((action < 0).sum()),
        logged_reward=weighted_mean(later.reward, np.ones(len(rows)), users).estimate(users),
        auc={
            "model": model_auc.estimate(users),
            "popularity": popularity_auc.estimate(users),
            "difference": model_auc.minus(popularity_auc).estimate(users),
        },
        ips=ips,
        snips=snips,
        gamma=0.0 if log.user is None else gamma,
        by_popularity=by_popularity,
    )


class _Scores(NamedTuple):
    """How each held-out row's item is rated. In a log without users, the scores are percentiles."""

    model: np.ndarray
    popularity: np.ndarray
    best_item: np.ndarray  # The model would have shown this one.


def _scores(
    model: Model, obs: States, rows: np.ndarray, action: np.ndarray, users: np.ndarray | None
) -> _Scores:
    """Returns the scores of the items that these rows of the log showed.

    A value also tells who responds and when, which is no help in choosing an item. So items are
    only ever compared in one state: the row's own, or the first that is held out of its user.
    """
    # Unseen items share the last index of the popularity.
    item_index = np.where(action >= 0, action, len(model.vocabulary.items))
    popularity = model.popularity[item_index]
    shares = np.bincount(item_index, minlength=len(model.popularity)) / len(rows)
    best, percentiles = in_batches(_rank, model.params, model.scale, obs, rows, item_index, shares)
    if users is None:
        return _Scores(percentiles, _percentiles(popularity), best)
    first_rows = rows[np.searchsorted(users, users)]
    (values,) = in_batches(_value, model.params, model.scale, obs, first_rows, action)
    return _Scores(values, popularity, best)


def _off_policy_rewards(
    model: Model, log: Impressions, action: np.ndarray, best: np.ndarray, epsilon: float
) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
    """Returns three policies' IPS and self-normalized estimates, or none without propensities.

    Args:
        action: The item that each row showed.
        best: The item that the model would have shown.
    """
    if log.propensity is None:
        return {}, {}
    uniform = (action >= 0) / len(model.vocabulary.items)
    probabilities = {
        "model": (1 - epsilon) * (action == best) + epsilon * uniform,
        "popularity": action == model.popularity[:-1].argmax(),
        "uniform": uniform,
    }
    ips = {}
    snips = {}
    for name, probability in probabilities.items():
        ips[name], snips[name] = off_policy(log, probability)
    return ips, snips


def _percentiles(scores: np.ndarray) -> np.ndarray:
    """Returns the share of the scores that lie below each, where a tie counts half."""
    _, rank, ties = np.unique(scores, return_inverse=True, return_counts=True)
    return (np.cumsum(ties) - ties / 2)[rank] / len(scores)


@jax.jit
def _value(params: Weights, scale: float, obs: States, item: jax.Array) -> tuple[jax.Array]:
    return (item_value(params, scale, obs, item),)


@jax.jit
def _rank(
    params: Weights, scale: float, obs: States, item_index: jax.Array, shares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each state's best item, and the share of shown items that rank below its row's."""
    values = all_values(params, scale, obs)
    unseen_value = item_value(params, scale, obs, jnp.full_like(item_index, UNSEEN))
    table = jnp.column_stack([values, unseen_value])
    own_value = jnp.take_along_axis(table, item_index[:, None], axis=1)
    best = jnp.argmax(values, axis=1)
    wins = (jnp.sign(own_value - table) + 1) / 2  # A tie counts half.
    return best, (wins * shares[None]).sum(axis=1)
