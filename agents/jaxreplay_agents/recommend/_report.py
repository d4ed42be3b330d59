"""How a model does on rows later than those it trained on, beside simpler policies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend import _agent
from jaxreplay_agents.recommend._estimates import (
    FEWEST,
    Estimate,
    auc,
    auc_within_users,
    mean,
    off_policy,
)
from jaxreplay_agents.recommend._impressions import Impressions, episode_of, episodes
from jaxreplay_agents.recommend._model import Model
from jaxreplay_agents.recommend._scan import scan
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
        """One sentence on the model's AUC against popularity's."""
        if self.by_popularity:
            return BY_POPULARITY
        lead = self.auc["difference"]
        if lead.thin:
            return (
                f"The data is too thin to tell: it takes {FEWEST} users who each have held-out "
                f"rows with a response and without, or with no user ids, {FEWEST} rows of each."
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


def report(
    model: Model, log: Impressions, max_history: int, gamma: float, epsilon: float
) -> Report:
    rows = np.flatnonzero(log.time > model.trained_until)
    if not rows.size:
        raise InputError("no row is later than those the model trained on. Use log.earliest(0.8).")
    steps = episodes(log, model.vocabulary, max_history, truncate=False).steps
    later, action = log._take(rows), steps.action[rows]
    users, reward, known = episode_of(later), later.reward, action >= 0
    # Where every row earns something, as with ratings, a response is more than the mean.
    responded = reward > (reward.mean() if (reward > 0).all() else 0)
    place = np.where(known, action, len(model.vocabulary.items))  # Unseen items share the last.
    shares = np.bincount(place, minlength=len(model.popularity)) / len(rows)
    best, percentiles = scan(_rank, model.params, model.scale, steps.obs, rows, place, shares)

    # A value also tells who responds and when, which is no help in choosing an item. So items are
    # only ever compared in one state: the row's own, or the first that is held out of its user.
    if log.user is None:
        _, rank, ties = np.unique(model.popularity[place], return_inverse=True, return_counts=True)
        ours = auc(percentiles, responded, users)
        theirs = auc((np.cumsum(ties) - ties / 2)[rank] / len(rows), responded, users)
    else:
        firsts = rows[np.searchsorted(users, users)]
        (values,) = scan(_value, model.params, model.scale, steps.obs, firsts, action)
        ours = auc_within_users(values, responded, users)
        theirs = auc_within_users(model.popularity[place], responded, users)
    by_popularity = not model.params["trust"][0]
    if by_popularity:
        # It ranks by popularity. Rounding alone differs, and would pass for a significant lead.
        ours = theirs
    ranking = {"model": ours, "popularity": theirs, "difference": ours.minus(theirs)}

    uniform = known / len(model.vocabulary.items)
    policies = {
        "model": (1 - epsilon) * (action == best) + epsilon * uniform,
        "popularity": action == model.popularity[:-1].argmax(),
        "uniform": uniform,
    }
    pairs = {} if log.propensity is None else {n: off_policy(later, p) for n, p in policies.items()}
    return Report(
        rows=len(rows),
        responses=int(responded.sum()),
        unseen=int((~known).sum()),
        logged_reward=mean(reward, np.ones(len(rows)), users).estimate(users),
        auc={name: sample.estimate(users) for name, sample in ranking.items()},
        ips={name: ips for name, (ips, _) in pairs.items()},
        snips={name: snips for name, (_, snips) in pairs.items()},
        gamma=0.0 if log.user is None else gamma,
        by_popularity=by_popularity,
    )


@jax.jit
def _value(params: _agent.Params, scale: float, obs: _agent.State, item: jax.Array) -> Any:
    return (_agent.value_of(params, scale, obs, item),)


@jax.jit
def _rank(
    params: _agent.Params, scale: float, obs: _agent.State, place: jax.Array, shares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each state's best item, and the share of shown items that it ranks below the row's own."""
    values = _agent.values(params, scale, obs)
    unseen = _agent.value_of(params, scale, obs, jnp.full_like(place, UNSEEN))
    table = jnp.column_stack([values, unseen])
    own = jnp.take_along_axis(table, place[:, None], axis=1)
    return jnp.argmax(values, axis=1), ((jnp.sign(own - table) + 1) / 2 * shares[None]).sum(axis=1)
