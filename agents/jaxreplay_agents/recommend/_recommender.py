"""`Recommender`: trains by epochs, recommends, reports, and is saved."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents.recommend import _agent
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._impressions import Impressions, episodes
from jaxreplay_agents.recommend._model import Model, load_model, save_model
from jaxreplay_agents.recommend._report import Report, report
from jaxreplay_agents.recommend._vocabulary import EMPTY, UNKNOWN, Labels, Vocabulary

Id = str | int

_values = jax.jit(_agent.values)
_advance = jax.jit(OfflineTrainer.advance, static_argnums=2, donate_argnums=1)


@dataclasses.dataclass(kw_only=True, eq=False)
class Recommender:
    """An offline DQN with item embeddings. Unlike a buffer it is an object that `train` changes.

    Attributes:
        gamma: The discount from one impression to the user's next. 0 learns the reward alone.
        max_history: How many earlier impressions a state holds.
        truncate: Whether a user's last row is cut short, rather than terminal.
        embedding_size: The length of an item's vector.
        hidden_size: The width of the hidden layer.
        learning_rate: Adam's step size, which falls to 0 over each call of `train`.
        weight_decay: Weighs the penalty on the network's size, over the root of the log's rows.
        epsilon: The exploration rate of `top`. Training, being offline, does not explore.
        epsilon_decay: Multiplies `epsilon` after each epoch.
        seed: Sets the first parameters and the batches.
        losses: The mean loss of every epoch so far.
    """

    gamma: float = 0.9
    max_history: int = 10
    truncate: bool = False
    embedding_size: int = 16
    hidden_size: int = 64
    learning_rate: float = 0.01
    weight_decay: float = 0.25
    epsilon: float = 0.0
    epsilon_decay: float = 1.0
    seed: int = 0
    losses: list[float] = dataclasses.field(default_factory=list, init=False, repr=False)
    _model: Model | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("gamma", "epsilon", "epsilon_decay"):
            setattr(self, name, _bounded(name, getattr(self, name), 1))
        for name in ("learning_rate", "weight_decay"):
            setattr(self, name, _bounded(name, getattr(self, name), 1e6))
        for name in ("max_history", "embedding_size", "hidden_size"):
            setattr(self, name, _whole(name, getattr(self, name)))
        self.seed, self.truncate = _whole("seed", self.seed, least=0), bool(self.truncate)

    @property
    def columns(self) -> Columns:
        """What its log was read with, and so how to read more."""
        return self._trained().columns

    @property
    def items(self) -> list[Id]:
        """The items that it can recommend: integers if all of them are, or else text."""
        return _typed(tuple(self._trained().vocabulary.items)).copy()

    def train(
        self,
        log: Impressions,
        *,
        epochs: int = 10,
        max_steps_per_epoch: int | None = None,
        batch_size: int | None = None,
        callback: Callable[[int, int, float, float, float], object] | None = None,
    ) -> list[float]:
        """Trains on every row of `log`, going on from any earlier training. Returns `losses`.

        Args:
            epochs: An epoch draws as many rows as the log has.
            max_steps_per_epoch: Caps an epoch's updates.
            batch_size: By default a 200th of the rows, from 16 to 1,024.
            callback: Called after each epoch with its number (from 1), `epochs`, its loss,
                `epsilon`, and the share of this call that is done.
        """
        epochs = _whole("epochs", epochs)
        default = min(max(len(log) // 200, 16), 1024)
        batch_size = _whole("batch_size", default if batch_size is None else batch_size)
        steps = math.ceil(len(log) / batch_size)
        if max_steps_per_epoch is not None:
            steps = min(steps, _whole("max_steps_per_epoch", max_steps_per_epoch))

        model = self._extended(log)
        gamma = 0.0 if log.user is None else self.gamma
        horizon = 1 / max(1 - gamma, 1 / len(log))
        agent = _agent.ItemDQN(
            params=model.params,
            scale=model.scale,
            span=(horizon * log.reward.min(initial=0), horizon * log.reward.max(initial=0)),
            gamma=gamma,
            learning_rate=self.learning_rate,
            decays=_agent.decays(self.weight_decay, gamma, len(log), len(log.item.names)),
        )
        buffer = jxr.uniform(len(log))
        trainer = OfflineTrainer(agent, buffer, steps=epochs * steps, batch_size=batch_size)
        filled = episodes(log, model.vocabulary, self.max_history, self.truncate).fill(buffer)
        run = trainer.init(jax.random.fold_in(jax.random.key(self.seed), len(self.losses)), filled)
        del filled
        for epoch in range(1, epochs + 1):
            run, metrics = _advance(trainer, run, steps)
            loss = float(np.mean(np.asarray(metrics.loss)))
            if not math.isfinite(loss):
                raise InputError(
                    f"the loss overflowed in epoch {epoch}. Lower gamma or the learning rate."
                )
            # A copy, since the next epoch donates them.
            self._model = model._replace(params=jax.tree.map(np.array, run.params))
            self.losses.append(loss)
            self.epsilon *= self.epsilon_decay
            if callback is not None:
                callback(epoch, epochs, loss, self.epsilon, epoch / epochs)
        return list(self.losses)

    def top(
        self,
        history: Iterable[tuple[Id, float]] = (),
        features: Mapping[str, Any] | None = None,
        *,
        k: int = 10,
        epsilon: float | None = None,
        seed: int | None = None,
    ) -> list[tuple[Id, float]]:
        """Up to `k` distinct items with their values, best first.

        Args:
            history: Pairs of an item and the reward that it earned, oldest first.
            features: Values by name. One that is left out, or a number that is NaN, is unknown.
            epsilon: The chance that a place goes to a random item. By default the model's own.
            seed: Repeats those choices. By default they are fresh.
        """
        model, k = self._trained(), _whole("k", k)
        epsilon = _bounded("epsilon", self.epsilon if epsilon is None else epsilon, 1)
        obs = _state(model.vocabulary, self.max_history, history, features or {})
        values = np.asarray(_values(model.params, model.scale, obs))[0]
        waiting, rng = np.argsort(-values, kind="stable").tolist(), np.random.default_rng(seed)
        chosen = [
            waiting.pop(rng.integers(len(waiting)) if explore else 0)
            for explore in rng.random(min(k, len(waiting))) < epsilon
        ]
        items = self.items
        return [(items[place], float(values[place])) for place in chosen]

    def evaluate(self, log: Impressions) -> Report:
        """Reports on the rows later than any it trained on. Earlier rows serve as history."""
        return report(self._trained(), log, self.max_history, self.gamma, self.epsilon)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any at `path` atomically."""
        fields = [field.name for field in dataclasses.fields(self) if field.init]
        settings = {name: getattr(self, name) for name in fields}
        save_model(Path(path), settings, self.losses, self._trained())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recommender":
        """A saved model, ready to recommend or to train further."""
        settings, losses, model = load_model(Path(path))
        try:
            self = cls(**settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        self.losses, self._model = losses, model
        return self

    def _trained(self) -> Model:
        if self._model is None:
            raise InputError("this recommender is untrained. Call train first.")
        return self._model

    def _extended(self, log: Impressions) -> Model:
        """The model so far, with the log's new items, and with the log's popularity."""
        old, reward = self._model, log.reward.astype(np.float64)
        vocabulary, until = Vocabulary.of(log.item, log.features), int(log.time.max())
        scale = float(np.sqrt(np.mean(reward**2))) or 1.0
        if old is not None:
            items = list(dict.fromkeys(old.vocabulary.items + vocabulary.items))
            vocabulary = old.vocabulary._replace(items=items)
            scale, until = old.scale, max(until, old.trained_until)
        shapes = _agent.shapes(vocabulary, self.max_history, self.embedding_size, self.hidden_size)
        params = _agent.initial(shapes, self.seed)
        for name, learned in (old.params if old else {}).items():
            params[name][: len(learned)] = learned

        action, count = log.item.among(vocabulary.items), len(vocabulary.items) + 1
        earned = np.bincount(action, reward, count) + _agent.PRIOR_ROWS * reward.mean()
        popularity = earned / (np.bincount(action, minlength=count) + _agent.PRIOR_ROWS)
        return Model(log.columns, vocabulary, scale, until, params, popularity)


def _state(
    vocabulary: Vocabulary, length: int, history: Iterable[Any], features: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """A batch of one state."""
    pairs = list(history)[-length:]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("history must hold pairs of an item and its reward, such as ('hat', 1).")
    pairs = [(None, 0)] * (length - len(pairs)) + pairs
    rewards = [_number(f"the reward of {item!r}", reward) for item, reward in pairs]
    known = [*vocabulary.numbers, *vocabulary.categories]
    if unknown := [name for name in features if name not in known]:
        raise InputError(f"the model has no feature {unknown[0]!r}. It has {known or 'none'}.")
    columns: dict[str, Any] = {name: _labels([features.get(name)]) for name in known}
    for name in vocabulary.numbers:
        value = features.get(name)
        unknown_value = str(value).strip().lower() in UNKNOWN  # Such as None and NaN.
        columns[name] = np.array([np.nan if unknown_value else _number(repr(name), value)])
    return {
        "items": _labels([item for item, _ in pairs]).among(vocabulary.items)[None],
        "rewards": np.array([rewards], np.float32),
        **vocabulary.encode(columns, 1),
    }


def _labels(ids: list[Any]) -> Labels:
    codes = [EMPTY if value is None else place for place, value in enumerate(ids)]
    return Labels(np.array(codes), np.array([str(value).strip() for value in ids], object))


@functools.lru_cache(maxsize=4)
def _typed(names: tuple[str, ...]) -> list[Id]:
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,19}", name) for name in names)
    return [int(name) if whole else name for name in names]


def _number(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if abs(float(value)) <= float(np.finfo(np.float32).max):
            return float(value)
    raise InputError(f"{name} is {value!r}, but it must be a finite number.")


def _bounded(name: str, value: Any, most: float) -> float:
    if not 0 <= _number(name, value) <= most:
        raise InputError(f"{name} is {value}, but it must be from 0 to {most:g}.")
    return float(value)


def _whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or not least <= value < 2**31:
        raise InputError(f"{name} is {value!r}, but it must be a whole number from {least} up.")
    return int(value)
