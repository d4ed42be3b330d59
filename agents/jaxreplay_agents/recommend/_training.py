"""One call of `train`: the model that it starts from, and its epochs."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents.recommend import _agent
from jaxreplay_agents.recommend._impressions import Impressions, episodes
from jaxreplay_agents.recommend._model import Model
from jaxreplay_agents.recommend._validation import Finding, Validation
from jaxreplay_agents.recommend._vocabulary import Vocabulary

_advance = jax.jit(OfflineTrainer.advance, static_argnums=2, donate_argnums=1)


class Settings(NamedTuple):
    gamma: float
    max_history: int
    truncate: bool
    learning_rate: float
    weight_decay: float
    epochs: int
    steps: int  # In an epoch.
    batch_size: int


def extended(
    old: Model | None, log: Impressions, held: np.ndarray, sizes: tuple[int, int, int], seed: int
) -> Model:
    """The model so far, with the log's new items, and with the log's popularity."""
    reward = log.reward.astype(np.float64)
    vocabulary, until = Vocabulary.of(log.item, log.features), int(log.time.max())
    scale = float(reward.std()) or float(abs(reward[0])) or 1.0
    if old is not None:
        items = list(dict.fromkeys(old.vocabulary.items + vocabulary.items))
        vocabulary = old.vocabulary._replace(items=items)
        scale, until = old.scale, max(until, old.trained_until)
    action, count = log.item.among(vocabulary.items), len(vocabulary.items) + 1

    def network(
        learned: dict[str, np.ndarray], rows: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        shown, mean = np.bincount(action[rows], minlength=count), reward[rows].mean()
        earned = np.bincount(action[rows], reward[rows], count) + _agent.PRIOR_ROWS * mean
        popularity = earned / (shown + _agent.PRIOR_ROWS)
        priors = ((popularity[:-1] - popularity[-1]) / scale).astype(np.float32)

        params = _agent.initial(_agent.shapes(vocabulary, *sizes), seed)
        params["reward_centre"][0], params["output_bias"][0] = mean, mean / scale
        params["item_priors"][:] = priors
        for name, values in learned.items():
            params[name][: len(values)] = values
        # A known item's bias makes up for the change in its prior.
        params["item_biases"] += params["item_priors"] - priors
        params["item_priors"][:], params["item_shares"][:] = priors, shown[:-1] / shown.sum()
        return params, popularity

    params, popularity = network(old.params if old else {}, np.ones_like(held))
    trial, _ = network(old.trial if old else {}, ~held)
    return Model(log.columns, vocabulary, scale, until, params, trial, popularity)


def run(
    model: Model, log: Impressions, held: np.ndarray, settings: Settings, key: jax.Array
) -> Iterator[tuple[Model, float, Finding]]:
    """After each epoch: the model, its loss, and what the `held` rows say of its trial network."""
    data = _episodes(model, log, held, settings)
    validation = Validation.of(log, data.steps, held, settings.gamma)
    trainers = [_trainer(model, data, settings, is_trial=is_trial) for is_trial in (False, True)]
    for (params, trial), losses in _epochs(trainers, data, settings, key):
        finding = validation.judge(trial, model.scale, float(model.params["trust"][0]))
        params["trust"][0], trial["trust"][0] = finding.trust, 1
        yield model._replace(params=params, trial=trial), losses[0], finding


def discount_helps(
    model: Model, log: Impressions, held: np.ndarray, settings: Settings, key: jax.Array
) -> bool:
    """Returns whether the items that a trial network favours lead to more reward later."""
    if log.user is None:  # Each row is its own episode.
        return False
    data = _episodes(model, log, held, settings)
    trainer = _trainer(model, data, settings, is_trial=True)
    for networks, _ in _epochs([trainer], data, settings, key):
        (trial,) = networks
    validation = Validation.of(log, data.steps, held, settings.gamma)
    return validation.judge(trial, model.scale, 0.0).discount_helps


def _episodes(model: Model, log: Impressions, held: np.ndarray, settings: Settings) -> Episodes:
    """Returns the log's episodes. A step's `extras` says whether it is for validation."""
    data = episodes(log, model.vocabulary, settings.max_history, settings.truncate)
    return dataclasses.replace(data, steps=data.steps._replace(extras=held))


def _trainer(model: Model, data: Episodes, settings: Settings, *, is_trial: bool) -> OfflineTrainer:
    steps, gamma = data.steps, settings.gamma
    horizon = 1 / max(1 - gamma, 1 / data.transitions)
    rows = ~steps.extras | (not is_trial)
    counts = np.bincount(steps.action[rows], minlength=len(model.vocabulary.items))
    agent = _agent.ItemDQN(
        params=model.trial if is_trial else model.params,
        scale=model.scale,
        span=(horizon * steps.reward.min(initial=0), horizon * steps.reward.max(initial=0)),
        gamma=gamma,
        learning_rate=settings.learning_rate,
        decays=_agent.decays(settings.weight_decay, gamma, counts),
        row_weights=(np.array([1, not is_trial]) / rows.mean()).astype(np.float32),
    )
    updates = settings.epochs * settings.steps
    buffer = jxr.uniform(data.transitions)
    return OfflineTrainer(agent, buffer, steps=updates, batch_size=settings.batch_size)


def _epochs(
    trainers: list[OfflineTrainer], data: Episodes, settings: Settings, key: jax.Array
) -> Iterator[tuple[list[dict[str, np.ndarray]], list[float]]]:
    """Yields each trainer's parameters and loss after each epoch. They share one buffer."""
    filled = data.fill(trainers[0].buffer)
    runs = [each.init(key, filled)._replace(buffer_state=None) for each in trainers]
    for epoch in range(1, settings.epochs + 1):
        losses = []
        for turn, each in enumerate(trainers):
            done, metrics = _advance(each, runs[turn]._replace(buffer_state=filled), settings.steps)
            runs[turn], filled = done._replace(buffer_state=None), done.buffer_state
            losses.append(float(np.mean(np.asarray(metrics.loss))))
        if not np.isfinite(losses).all():
            raise InputError(
                f"the loss overflowed in epoch {epoch}. Lower gamma or the learning rate."
            )
        # Copies, since the next epoch donates them.
        yield [jax.tree.map(np.array, each.params) for each in runs], losses
