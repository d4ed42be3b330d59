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
        for field in ("user_features", "context_features", "categories"):
            names = getattr(self, field)
            names = (names,) if isinstance(names, str | int) else names
            object.__setattr__(self, field, tuple(map(str, names)))
        for field in _ROLES:
            if getattr(self, field) is not None:
                object.__setattr__(self, field, str(getattr(self, field)))
        for name in () if self.header else names_in(self):
            if not re.fullmatch("[1-9][0-9]{0,8}", name):
                raise InputError(f"with no header, columns go by number, from 1: not {name!r}.")
        if (self.reward is None) == (self.click is None and self.conversion is None):
            raise InputError("name either a reward column, or a click or conversion column.")
        if self.reward_values is not None:
            if self.reward is None:
                raise InputError("reward_values needs a reward column, which holds the labels.")
            worths = {str(label): _worth(label, x) for label, x in self.reward_values.items()}
            object.__setattr__(self, "reward_values", worths)
        for field in ("click", "conversion"):
            worth = getattr(self, f"{field}_value")
            if not math.isfinite(worth) or (worth != 1 and getattr(self, field) is None):
                raise InputError(f"{field}_value is {worth}; it must be finite, and needs {field}.")
            object.__setattr__(self, f"{field}_value", float(worth))
        for field, choices in (("decimal", DECIMALS), ("date_order", DATE_ORDERS)):
            if getattr(self, field) not in (None, *choices):
                raise InputError(f"{field} is {getattr(self, field)!r}, not one of {choices}.")
        features = (*self.user_features, *self.context_features)
        for name in features:
            if name in (self.item, self.reward, self.click, self.conversion):
                raise InputError(f"{name!r} cannot be a feature: it is not known beforehand.")
            if self.clock and name in CLOCK:
                raise InputError(f"{name!r} is named as a feature, but clock adds its own.")
        for name in self.categories:
            if name not in features:
                raise InputError(f"{name!r} is named as a category, but not as a feature.")


def names_in(columns: Columns) -> list[str]:
    """Each column that is to be read, once."""
    names = [getattr(columns, role) for role in _ROLES]
    names += [*columns.user_features, *columns.context_features]
    return [name for name in dict.fromkeys(names) if name is not None]


def _worth(label: str, value: float) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(float(value)):
            return float(value)
    raise InputError(f"reward_values has {value!r} for {label!r}, but needs a finite number.")
