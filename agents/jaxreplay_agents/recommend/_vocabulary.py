"""How ids and features become the numbers of a state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.scaling import feature_scales

EMPTY = -1  # This code marks an empty cell. As an index, it picks an entry that is appended last.
UNSEEN = -2  # This code marks an id that the vocabulary lacks.
# In lower case, these words stand for a missing number.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n")
_LARGEST_SCORE = 5.0  # A standardized number is clipped to this size.


class Labels(NamedTuple):
    """A column of ids."""

    codes: np.ndarray  # [rows] int32, or EMPTY
    names: np.ndarray  # [ids] str objects

    def take(self, rows: np.ndarray) -> "Labels":
        """Returns those rows, with only the names that they use."""
        codes = self.codes[rows]
        used = np.zeros(len(self.names) + 1, bool)
        used[codes] = True
        renumbered = np.append(np.cumsum(used[:-1]) - 1, EMPTY).astype(np.int32)
        return Labels(renumbered[codes], self.names[used[:-1]])

    def text(self, rows: np.ndarray) -> np.ndarray:
        """Returns the names in those rows, with None for an empty cell."""
        return np.append(self.names, np.array(None))[self.codes[rows]]

    def among(self, names: Sequence[str]) -> np.ndarray:
        """Returns each row's place in `names`, or UNSEEN, or EMPTY."""
        places = {name: place for place, name in enumerate(names)}
        renumbered = [*(places.get(name, UNSEEN) for name in self.names), EMPTY]
        return np.array(renumbered, np.int32)[self.codes]


Features = Mapping[str, np.ndarray | Labels]
FeatureValue = str | float | None  # This is one user's value of a feature. None means unknown.


class Vocabulary(NamedTuple):
    """The items and features that a model knows. The field names are keys in its file."""

    items: list[str]
    categories: dict[str, list[str]]  # These are the labels of each feature that has them.
    numbers: dict[str, list[float]]  # These are the mean and deviation of each other feature.

    @classmethod
    def of(cls, item: Labels, features: Features) -> "Vocabulary":
        """Returns the vocabulary of a log's columns."""
        categories = {}
        moments = {}
        for name, values in features.items():
            if isinstance(values, Labels):
                categories[name] = values.names.tolist()
            else:
                moments[name] = _mean_and_deviation(values)
        means, deviations = np.reshape(list(moments.values()), (-1, 2)).T
        pairs = np.column_stack([means, feature_scales(means, deviations)]).tolist()
        numbers = dict(zip(moments, pairs, strict=True))
        return cls(item.names.tolist(), categories, numbers)

    def encode(self, features: Features, rows: int) -> dict[str, np.ndarray]:
        """Returns the features of so many rows as the "numbers" and "categories" of states."""
        return {
            "numbers": self._standard_scores(features, rows),
            "categories": self._label_codes(features, rows),
        }

    def _standard_scores(self, features: Features, rows: int) -> np.ndarray:
        """Returns the numeric features standardized, with 0 for an empty cell."""
        scores = np.zeros((rows, len(self.numbers)), np.float32)
        for column, (name, (mean, deviation)) in enumerate(self.numbers.items()):
            values = features.get(name)
            if not isinstance(values, np.ndarray):
                raise InputError(f"the model needs the feature {name!r}, as numbers.")
            clipped = np.clip((values - mean) / deviation, -_LARGEST_SCORE, _LARGEST_SCORE)
            scores[:, column] = np.nan_to_num(clipped)
        return scores

    def _label_codes(self, features: Features, rows: int) -> np.ndarray:
        """Returns the other features as places in one list of all their labels."""
        all_codes = np.zeros((rows, len(self.categories)), np.int32)
        offset = 0
        for column, (name, names) in enumerate(self.categories.items()):
            values = features.get(name)
            if not isinstance(values, Labels):
                raise InputError(f"the model needs the feature {name!r}, as a category.")
            codes = values.among(names)
            all_codes[:, column] = np.where(codes < 0, codes, codes + offset)
            offset += len(names)
        return all_codes


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    """Returns the mean and the deviation of the values that are not NaN, or zeros if all are."""
    known = values[~np.isnan(values)]
    if not known.size:
        return 0.0, 0.0
    return known.mean(), known.std()
