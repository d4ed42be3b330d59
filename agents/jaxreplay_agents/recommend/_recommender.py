"""`Recommender`: trains by epochs, recommends, reports, and is saved."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend import _agent, _training
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._impressions import Impressions
from jaxreplay_agents.recommend._model import Model, load_model, save_model
from jaxreplay_agents.recommend._report import BY_POPULARITY, Report, report
from jaxreplay_agents.recommend._validation import Finding, validation_rows
from jaxreplay_agents.recommend._vocabulary import EMPTY, UNKNOWN, Labels, Vocabulary

Id = str | int

LOGGER = logging.getLogger("jaxreplay_agents.recommend")

_DISCOUNT = 0.9  # What validation tries, unless the user has chosen.

_values = jax.jit(_agent.values)


@dataclasses.dataclass(kw_only=True, eq=False)
class Recommender:
    """An offline DQN with item embeddings. Unlike a buffer it is an object that `train` changes.

    Attributes:
        gamma: The discount from one impression to the user's next. 0 learns the reward alone. By
            default the first `train` sets it: to 0.9 if that helps on validation rows, and else 0.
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

    gamma: float | None = None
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
        if self.gamma is not None:
            self.gamma = _bounded("gamma", self.gamma, 1)
        for name in ("epsilon", "epsilon_decay"):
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

        It starts from popularity, and keeps as much of the rest as holds on validation rows. It
        logs a warning if that is nothing, and one if a discount of yours only adds noise.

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

        settings = _training.Settings(
            gamma=_DISCOUNT,
            max_history=self.max_history,
            truncate=self.truncate,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
        )
        held = validation_rows(log)
        sizes = (self.max_history, self.embedding_size, self.hidden_size)
        start = _training.extended(self._model, log, held, sizes, self.seed)
        key = jax.random.fold_in(jax.random.key(self.seed), len(self.losses))
        if self.gamma is None:
            helps = _training.discount_helps(start, log, held, settings, key)
            self.gamma = _DISCOUNT if helps else 0.0
        gamma = 0.0 if log.user is None else self.gamma
        results = _training.run(start, log, held, settings._replace(gamma=gamma), key)
        for epoch, (model, loss, finding) in enumerate(results, 1):
            self._model = model
            self.losses.append(loss)
            self.epsilon *= self.epsilon_decay
            if callback is not None:
                callback(epoch, epochs, loss, self.epsilon, epoch / epochs)
            if epoch == epochs:
                _advise(finding, gamma)
        return list(self.losses)

    def top(
        self,
        history: Iterable[tuple[Id, float]] = (),
        features: Mapping[str, Any] | None = None,
        *,
        k: int = 10,
        epsilon: float | None = None,
        seed: int | None = None,
        unseen: bool = False,
    ) -> list[tuple[Id, float]]:
        """Up to `k` distinct items with their values, best first.

        Args:
            history: Pairs of an item and the reward that it earned, oldest first.
            features: Values by name. One that is left out, or a number that is NaN, is unknown.
            epsilon: The chance that a place goes to a random item. By default the model's own.
            seed: Repeats those choices. By default they are fresh.
            unseen: Leaves out every item of `history`, however long ago it was shown.
        """
        model, k = self._trained(), _whole("k", k)
        epsilon = _bounded("epsilon", self.epsilon if epsilon is None else epsilon, 1)
        pairs = list(history)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise InputError("history must hold pairs of an item and its reward, like ('hat', 1).")
        obs = _state(model.vocabulary, self.max_history, pairs, features or {})
        values = np.asarray(_values(model.params, model.scale, obs))[0]
        ranked = np.argsort(-values, kind="stable")
        if unseen and pairs:
            seen = _labels([item for item, _ in pairs]).among(model.vocabulary.items)
            ranked = ranked[~np.isin(ranked, seen)]
        waiting, rng = ranked.tolist(), np.random.default_rng(seed)
        chosen = [
            waiting.pop(rng.integers(len(waiting)) if explore else 0)
            for explore in rng.random(min(k, len(waiting))) < epsilon
        ]
        items = self.items
        return [(items[place], float(values[place])) for place in chosen]

    def evaluate(self, log: Impressions) -> Report:
        """Reports on the rows later than any it trained on. Earlier rows serve as history."""
        return report(self._trained(), log, self.max_history, self.gamma or 0.0, self.epsilon)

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


def _advise(finding: Finding, gamma: float) -> None:
    if not finding.trust:
        LOGGER.warning(BY_POPULARITY)
    if gamma and not finding.discount_helps:
        LOGGER.warning(
            "The discount of %g only adds noise: on validation rows, the items that it favours "
            "lead to no more reward later. Train with --gamma 0, or gamma=0 in Python.",
            gamma,
        )


def _state(
    vocabulary: Vocabulary, length: int, history: list[Any], features: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """A batch of one state."""
    pairs = ([(None, 0)] * length + history)[-length:]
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
