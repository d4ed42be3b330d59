"""What the user says about a log: which column is which, and how its values are spelled."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from jaxreplay_agents._base.errors import InputError

CLOCK = ("hour", "weekday")
DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")
_ROLES = ("user", "item", "time", "reward", "click", "conversion", "propensity")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """The names of a log's columns. Give `reward`, or else `click`, `conversion` or both.

    Attributes:
        item: The id of what was shown.
        time: When it was shown: a date, an epoch time or a counter.
        user: The id of who saw it. Without it, each row is its own episode.
        reward: What the impression earned.
        click: 0, 1 or a count, each worth `click_value`.
        conversion: The same, each worth `conversion_value`.
        propensity: The probability with which the logging policy chose the item.
        user_features: Columns that describe the user.
        context_features: Columns that describe the occasion.
        categories: The features that are labels even though they look like numbers.
        clock: Whether to add the context features `hour` and `weekday`, from `time` in UTC.
        decimal: "." or ",", for a file that does not show which it uses.
        date_order: "dmy" or "mdy", likewise.
        reward_values: What each label is worth, if `reward` holds labels such as "cart".
        header: False for a file with no header. Each name is then a column's number, from 1.
    """

    item: str
    time: str
    user: str | None = None
    reward: str | None = None
    click: str | None = None
    conversion: str | None = None
    click_value: float = 1.0
    conversion_value: float = 1.0
    propensity: str | None = None
    user_features: Sequence[str] = ()
    context_features: Sequence[str] = ()
    categories: Sequence[str] = ()
    clock: bool = False
    decimal: str | None = None
    date_order: str | None = None
    reward_values: Mapping[str, float] | None = dataclasses.field(default=None, hash=False)
    header: bool = True

    def __post_init__(self) -> None:
        self._convert_names_to_text()
        if not self.header:
            self._check_column_numbers()
        self._check_rewards()
        for field, choices in (("decimal", DECIMALS), ("date_order", DATE_ORDERS)):
            if getattr(self, field) not in (None, *choices):
                raise InputError(f"{field} is {getattr(self, field)!r}, not one of {choices}.")
        self._check_features()

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)  # The dataclass is frozen.

    def _convert_names_to_text(self) -> None:
        """Makes every name a string, and every group of names a tuple, even if it is one name."""
        for field in ("user_features", "context_features", "categories"):
            names = getattr(self, field)
            if isinstance(names, str | int):
                names = [names]
            self._set(field, tuple(str(name) for name in names))
        for field in _ROLES:
            if getattr(self, field) is not None:
                self._set(field, str(getattr(self, field)))

    def _check_column_numbers(self) -> None:
        for name in names_in(self):
            if not re.fullmatch("[1-9][0-9]{0,8}", name):
                raise InputError(f"with no header, columns go by number, from 1: not {name!r}.")

    def _check_rewards(self) -> None:
        """Raises unless the reward is defined in one way. It also makes each worth a float."""
        has_reward = self.reward is not None
        has_counts = self.click is not None or self.conversion is not None
        if has_reward == has_counts:
            raise InputError("name either a reward column, or a click or conversion column.")
        if self.reward_values is not None:
            if not has_reward:
                raise InputError("reward_values needs a reward column, which holds the labels.")
            worths = {str(label): _worth(label, x) for label, x in self.reward_values.items()}
            self._set("reward_values", worths)
        for field in ("click", "conversion"):
            worth = getattr(self, f"{field}_value")
            if not math.isfinite(worth) or (worth != 1 and getattr(self, field) is None):
                raise InputError(f"{field}_value is {worth}; it must be finite, and needs {field}.")
            self._set(f"{field}_value", float(worth))

    def _check_features(self) -> None:
        features = feature_names(self)
        for name in features:
            if name in (self.item, self.reward, self.click, self.conversion):
                raise InputError(f"{name!r} cannot be a feature: it is not known beforehand.")
            if self.clock and name in CLOCK:
                raise InputError(f"{name!r} is named as a feature, but clock adds its own.")
        for name in self.categories:
            if name not in features:
                raise InputError(f"{name!r} is named as a category, but not as a feature.")


def feature_names(columns: Columns) -> list[str]:
    """Returns the columns that are features: the user's, and then the context's."""
    return [*columns.user_features, *columns.context_features]


def names_in(columns: Columns) -> list[str]:
    """Returns each column that is to be read, once."""
    names = [getattr(columns, role) for role in _ROLES]
    names += feature_names(columns)
    return [name for name in dict.fromkeys(names) if name is not None]


def _worth(label: str, value: float) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise InputError(f"reward_values has {value!r} for {label!r}, but needs a finite number.")
