"""The epochs of one call of `train`.

Two networks train side by side. One sees every row, and recommends. The trial network never sees
the rows that are held out, so those can tell how far to trust what both have learned.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents.recommend._agent import ItemDQN, weight_decays
from jaxreplay_agents.recommend._impressions import Impressions, to_episodes
from jaxreplay_agents.recommend._model import Model
from jaxreplay_agents.recommend._network import HostWeights
from jaxreplay_agents.recommend._validation import Finding, Validation

_advance = jax.jit(OfflineTrainer.advance, static_argnums=2, donate_argnums=1)


class TrainSettings(NamedTuple):
    """The settings of one call of `train`. `Recommender` documents them."""

    gamma: float
    max_history: int
    truncate: bool
    learning_rate: float
    weight_decay: float
    epochs: int
    steps_per_epoch: int
    batch_size: int


def train_epochs(
    model: Model, log: Impressions, held_out: np.ndarray, settings: TrainSettings, key: jax.Array
) -> Iterator[tuple[Model, float, Finding]]:
    """Yields after each epoch the model, its loss, and what validation found."""
    data = _episodes(model, log, held_out, settings)
    validation = Validation.of(log, data.steps, held_out, settings.gamma)
    trainers = [
        _trainer(model, data, settings, is_trial=False),
        _trainer(model, data, settings, is_trial=True),
    ]
    earlier_trust = float(model.params["trust"][0])
    for (params, trial), (loss, _) in _epochs(trainers, data, settings, key):
        finding = validation.judge(trial, model.scale, earlier_trust)
        params["trust"][0] = finding.trust
        trial["trust"][0] = 1
        yield model._replace(params=params, trial=trial), loss, finding


def discount_helps(
    model: Model, log: Impressions, held_out: np.ndarray, settings: TrainSettings, key: jax.Array
) -> bool:
    """Returns whether the items that a trial network favours lead to more reward later."""
    if log.user is None:  # Each row is its own episode.
        return False
    data = _episodes(model, log, held_out, settings)
    trainer = _trainer(model, data, settings, is_trial=True)
    for networks, _ in _epochs([trainer], data, settings, key):
        (trial,) = networks  # Only the last epoch's is judged.
    validation = Validation.of(log, data.steps, held_out, settings.gamma)
    return validation.judge(trial, model.scale, earlier_trust=0.0).discount_helps


def _episodes(
    model: Model, log: Impressions, held_out: np.ndarray, settings: TrainSettings
) -> Episodes:
    """Returns the log's episodes. A step's `extras` says whether it is held out."""
    data = to_episodes(log, model.vocabulary, settings.max_history, settings.truncate)
    return dataclasses.replace(data, steps=data.steps._replace(extras=held_out))


def _trainer(
    model: Model, data: Episodes, settings: TrainSettings, *, is_trial: bool
) -> OfflineTrainer:
    """Returns the loop for one of the two networks. The trial's gives held-out rows no weight."""
    steps = data.steps
    is_used = ~steps.extras if is_trial else np.ones(data.transitions, bool)
    counts = np.bincount(steps.action[is_used], minlength=len(model.vocabulary.items))
    held_out_weight = 0 if is_trial else 1
    horizon = 1 / max(1 - settings.gamma, 1 / data.transitions)
    least_return = horizon * steps.reward.min(initial=0)
    greatest_return = horizon * steps.reward.max(initial=0)
    agent = ItemDQN(
        params=model.trial if is_trial else model.params,
        scale=model.scale,
        return_range=(least_return, greatest_return),
        gamma=settings.gamma,
        learning_rate=settings.learning_rate,
        decays=weight_decays(settings.weight_decay, settings.gamma, counts),
        row_weights=(np.array([1, held_out_weight]) / is_used.mean()).astype(np.float32),
    )
    updates = settings.epochs * settings.steps_per_epoch
    buffer = jxr.uniform(data.transitions)
    return OfflineTrainer(agent, buffer, steps=updates, batch_size=settings.batch_size)


def _epochs(
    trainers: list[OfflineTrainer], data: Episodes, settings: TrainSettings, key: jax.Array
) -> Iterator[tuple[list[HostWeights], list[float]]]:
    """Yields each trainer's parameters and loss after each epoch.

    The trainers share one buffer. Each call donates it, so it is handed from one run to the next.
    """
    buffer_state = data.fill(trainers[0].buffer)
    runs = [trainer.init(key, buffer_state)._replace(buffer_state=None) for trainer in trainers]
    for epoch in range(1, settings.epochs + 1):
        losses = []
        for i, trainer in enumerate(trainers):
            run = runs[i]._replace(buffer_state=buffer_state)
            run, metrics = _advance(trainer, run, settings.steps_per_epoch)
            buffer_state = run.buffer_state
            runs[i] = run._replace(buffer_state=None)
            losses.append(float(np.mean(np.asarray(metrics.loss))))
        if not np.isfinite(losses).all():
            raise InputError(
                f"the loss overflowed in epoch {epoch}. Lower gamma or the learning rate."
            )
        # These are copies, since the next epoch donates the originals.
        yield [jax.tree.map(np.array, run.params) for run in runs], losses
