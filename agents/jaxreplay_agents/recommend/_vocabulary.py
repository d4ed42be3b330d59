"""How ids and features become the numbers of a state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.scaling import feature_scales

EMPTY, UNSEEN = -1, -2
UNKNOWN = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n")  # In lower case.
_CLIP = 5.0


class Labels(NamedTuple):
    """A column of ids."""

    codes: np.ndarray  # [rows] int32, or EMPTY
    names: np.ndarray  # [ids] str objects

    def take(self, rows: np.ndarray) -> "Labels":
        """Those rows, and only the names that they use."""
        codes = self.codes[rows]
        used = np.zeros(len(self.names) + 1, bool)
        used[codes] = True
        renumbered = np.append(np.cumsum(used[:-1]) - 1, EMPTY).astype(np.int32)
        return Labels(renumbered[codes], self.names[used[:-1]])

    def text(self, rows: np.ndarray) -> np.ndarray:
        return np.append(self.names, np.array(None))[self.codes[rows]]

    def among(self, names: Sequence[str]) -> np.ndarray:
        """Each row's place in `names`, or UNSEEN."""
        places = {name: place for place, name in enumerate(names)}
        renumbered = [*(places.get(name, UNSEEN) for name in self.names), EMPTY]
        return np.array(renumbered, np.int32)[self.codes]


Features = Mapping[str, np.ndarray | Labels]


class Vocabulary(NamedTuple):
    items: list[str]
    categories: dict[str, list[str]]  # The labels of each feature that has them.
    numbers: dict[str, list[float]]  # The mean and deviation of each other feature.

    @classmethod
    def of(cls, item: Labels, features: Features) -> "Vocabulary":
        categories, moments = {}, {}
        for name, values in features.items():
            if isinstance(values, Labels):
                categories[name] = values.names.tolist()
            else:
                known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
                moments[name] = known.mean(), known.std()
        means, deviations = np.reshape(list(moments.values()), (-1, 2)).T
        pairs = np.column_stack([means, feature_scales(means, deviations)]).tolist()
        numbers = dict(zip(moments, pairs, strict=True))
        return cls(item.names.tolist(), categories, numbers)

    def encode(self, features: Features, rows: int) -> dict[str, np.ndarray]:
        """Standard scores, 0 where empty; and labels as places in one list of all labels."""
        numbers = np.zeros((rows, len(self.numbers)), np.float32)
        categories = np.zeros((rows, len(self.categories)), np.int32)
        for column, (name, (mean, deviation)) in enumerate(self.numbers.items()):
            if not isinstance(values := features.get(name), np.ndarray):
                raise InputError(f"the model needs the feature {name!r}, as numbers.")
            numbers[:, column] = np.nan_to_num(np.clip((values - mean) / deviation, -_CLIP, _CLIP))
        offset = 0
        for column, (name, names) in enumerate(self.categories.items()):
            if not isinstance(values := features.get(name), Labels):
                raise InputError(f"the model needs the feature {name!r}, as a category.")
            codes = values.among(names)
            categories[:, column] = np.where(codes < 0, codes, codes + offset)
            offset += len(names)
        return {"numbers": numbers, "categories": categories}
