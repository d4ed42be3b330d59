"""`Recommender`: trains by epochs, recommends, reports, and is saved."""

import contextlib
import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._common.disk import PathLike
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.integers import INT32_MAX
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._impressions import Impressions
from jaxreplay_agents.recommend._model import Model, load_model, save_model
from jaxreplay_agents.recommend._network import Sizes, all_values
from jaxreplay_agents.recommend._report import BY_POPULARITY, Report, make_report
from jaxreplay_agents.recommend._starting_model import starting_model
from jaxreplay_agents.recommend._training import TrainSettings, discount_helps, train_epochs
from jaxreplay_agents.recommend._validation import Finding, validation_rows
from jaxreplay_agents.recommend._vocabulary import EMPTY, MISSING_WORDS, Labels, Vocabulary

Id = str | int

LOGGER = logging.getLogger("jaxreplay_agents.recommend")

_TRIED_GAMMA = 0.9  # Validation tries this discount, unless the user has chosen one.
_LARGEST_RATE = 1e6  # This bounds the learning rate and the weight decay.

_all_values = jax.jit(all_values)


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
            self.gamma = _checked_float("gamma", self.gamma, 1)
        for name in ("epsilon", "epsilon_decay"):
            setattr(self, name, _checked_float(name, getattr(self, name), 1))
        for name in ("learning_rate", "weight_decay"):
            setattr(self, name, _checked_float(name, getattr(self, name), _LARGEST_RATE))
        for name in ("max_history", "embedding_size", "hidden_size"):
            setattr(self, name, _checked_int(name, getattr(self, name)))
        self.seed = _checked_int("seed", self.seed, least=0)
        self.truncate = bool(self.truncate)

    @property
    def columns(self) -> Columns:
        """Returns what the model's log was read with, and so how to read more."""
        return self._trained().columns

    @property
    def items(self) -> list[Id]:
        """Returns the items that it can recommend: integers if all of them are, or else text."""
        return _as_ids(tuple(self._trained().vocabulary.items)).copy()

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
        settings = self._train_settings(len(log), epochs, max_steps_per_epoch, batch_size)
        held_out = validation_rows(log)
        sizes = Sizes(self.max_history, self.embedding_size, self.hidden_size)
        start = starting_model(self._model, log, held_out, sizes, self.seed)
        key = jax.random.fold_in(jax.random.key(self.seed), len(self.losses))

        if self.gamma is None:
            helps = discount_helps(start, log, held_out, settings, key)
            self.gamma = _TRIED_GAMMA if helps else 0.0
        gamma = 0.0 if log.user is None else self.gamma

        results = train_epochs(start, log, held_out, settings._replace(gamma=gamma), key)
        for epoch, (model, loss, finding) in enumerate(results, 1):
            self._model = model
            self.losses.append(loss)
            self.epsilon *= self.epsilon_decay
            if callback is not None:
                callback(epoch, settings.epochs, loss, self.epsilon, epoch / settings.epochs)
            if epoch == settings.epochs:
                _log_warnings(finding, gamma)
        return list(self.losses)

    def top(
        self,
        history: Iterable[tuple[Id, float]] = (),
        features: Mapping[str, object] | None = None,
        *,
        k: int = 10,
        epsilon: float | None = None,
        seed: int | None = None,
        unseen: bool = False,
    ) -> list[tuple[Id, float]]:
        """Returns up to `k` distinct items with their values, best first.

        Args:
            history: Pairs of an item and the reward that it earned, oldest first.
            features: Values by name. One that is left out, or a number that is NaN, is unknown.
            epsilon: The chance that a place goes to a random item. By default the model's own.
            seed: Repeats those choices. By default they are fresh.
            unseen: Leaves out every item of `history`, however long ago it was shown.
        """
        model = self._trained()
        k = _checked_int("k", k)
        epsilon = _checked_float("epsilon", self.epsilon if epsilon is None else epsilon, 1)
        pairs = list(history)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise InputError("history must hold pairs of an item and its reward, like ('hat', 1).")
        obs = _one_state(model.vocabulary, self.max_history, pairs, features or {})
        values = np.asarray(_all_values(model.params, model.scale, obs))[0]
        ranked = np.argsort(-values, kind="stable")
        if unseen and pairs:
            seen = _labels([item for item, _ in pairs]).among(model.vocabulary.items)
            ranked = ranked[~np.isin(ranked, seen)]
        chosen = _epsilon_greedy(ranked.tolist(), k, epsilon, seed)
        items = self.items
        return [(items[place], float(values[place])) for place in chosen]

    def evaluate(self, log: Impressions) -> Report:
        """Reports on the rows later than any it trained on. Earlier rows serve as history."""
        return make_report(self._trained(), log, self.max_history, self.gamma or 0.0, self.epsilon)

    def save(self, path: PathLike) -> None:
        """Writes one file, which replaces any at `path` atomically."""
        fields = [field.name for field in dataclasses.fields(self) if field.init]
        settings = {name: getattr(self, name) for name in fields}
        save_model(Path(path), settings, self.losses, self._trained())

    @classmethod
    def load(cls, path: PathLike) -> "Recommender":
        """Returns a saved model, ready to recommend or to train further."""
        settings, losses, model = load_model(Path(path))
        try:
            recommender = cls(**settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        recommender.losses = losses
        recommender._model = model
        return recommender

    def _trained(self) -> Model:
        if self._model is None:
            raise InputError("this recommender is untrained. Call train first.")
        return self._model

    def _train_settings(
        self, rows: int, epochs: int, max_steps_per_epoch: int | None, batch_size: int | None
    ) -> TrainSettings:
        """Returns the checked settings of a call of `train`, with the discount to validate."""
        epochs = _checked_int("epochs", epochs)
        if batch_size is None:
            batch_size = min(max(rows // 200, 16), 1024)
        batch_size = _checked_int("batch_size", batch_size)
        steps = math.ceil(rows / batch_size)
        if max_steps_per_epoch is not None:
            steps = min(steps, _checked_int("max_steps_per_epoch", max_steps_per_epoch))
        return TrainSettings(
            gamma=_TRIED_GAMMA,
            max_history=self.max_history,
            truncate=self.truncate,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            epochs=epochs,
            steps_per_epoch=steps,
            batch_size=batch_size,
        )


def _epsilon_greedy(ranked: list[int], k: int, epsilon: float, seed: int | None) -> list[int]:
    """Returns up to `k` items: each the best that is left, or with probability `epsilon` any."""
    rng = np.random.default_rng(seed)
    remaining = list(ranked)
    chosen = []
    for explores in rng.random(min(k, len(remaining))) < epsilon:
        index = rng.integers(len(remaining)) if explores else 0
        chosen.append(remaining.pop(index))
    return chosen


def _log_warnings(finding: Finding, gamma: float) -> None:
    """Warns if validation found no use in what was learned, or in the discount."""
    if not finding.trust:
        LOGGER.warning(BY_POPULARITY)
    if gamma and not finding.discount_helps:
        LOGGER.warning(
            "The discount of %g only adds noise: on validation rows, the items that it favours "
            "lead to no more reward later. Train with --gamma 0, or gamma=0 in Python.",
            gamma,
        )


def _one_state(
    vocabulary: Vocabulary,
    max_history: int,
    history: Sequence[tuple[Id, float]],
    features: Mapping[str, object],
) -> dict[str, np.ndarray]:
    """Returns a user's state, as a batch of one."""
    padding = [(None, 0)] * max_history
    pairs = [*padding, *history][-max_history:]
    rewards = [_finite(f"the reward of {item!r}", reward) for item, reward in pairs]

    known = [*vocabulary.numbers, *vocabulary.categories]
    for name in features:
        if name not in known:
            raise InputError(f"the model has no feature {name!r}. It has {known or 'none'}.")
    columns: dict[str, np.ndarray | Labels] = {}
    for name in vocabulary.categories:
        columns[name] = _labels([features.get(name)])
    for name in vocabulary.numbers:
        value = features.get(name)
        is_missing = str(value).strip().lower() in MISSING_WORDS  # None and NaN are among them.
        columns[name] = np.array([np.nan if is_missing else _finite(repr(name), value)])

    return {
        "items": _labels([item for item, _ in pairs]).among(vocabulary.items)[None],
        "rewards": np.array([rewards], np.float32),
        **vocabulary.encode(columns, 1),
    }


def _labels(ids: Sequence[object]) -> Labels:
    """Returns the user's ids as a column, in which None is an empty cell."""
    codes = [EMPTY if value is None else place for place, value in enumerate(ids)]
    return Labels(np.array(codes), np.array([str(value).strip() for value in ids], object))


@functools.lru_cache(maxsize=4)
def _as_ids(names: tuple[str, ...]) -> list[Id]:
    """Returns the names as integers if all of them spell one, and else as they are."""
    all_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,19}", name) for name in names)
    return [int(name) if all_integers else name for name in names]


def _finite(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if abs(float(value)) <= float(np.finfo(np.float32).max):
            return float(value)
    raise InputError(f"{name} is {value!r}, but it must be a finite number.")


def _checked_float(name: str, value: object, most: float) -> float:
    number = _finite(name, value)
    if not 0 <= number <= most:
        raise InputError(f"{name} is {value}, but it must be from 0 to {most:g}.")
    return number


def _checked_int(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or not least <= int(value) <= INT32_MAX:
        raise InputError(f"{name} is {value!r}, but it must be a whole number from {least} up.")
    return int(value)
