"""What the user says about a log: which column is which, and how its values are spelled."""

import dataclasses
import math
from collections.abc import Sequence

from jaxreplay_agents._base.errors import InputError

CLOCK = ("hour", "weekday")
DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")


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

    def __post_init__(self) -> None:
        for field in ("user_features", "context_features", "categories"):
            names = getattr(self, field)
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(names))
        if (self.reward is None) == (self.click is None and self.conversion is None):
            raise InputError("name either a reward column, or a click or conversion column.")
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
