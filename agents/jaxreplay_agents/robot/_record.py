"""A record of a log, and checked ways to read its fields."""

import functools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Fields = Mapping[str, Any]  # A user's function sees a record as this.

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class MissingField(KeyError):
    """A record lacks a field that was asked for."""

    def __str__(self) -> str:
        return f"{self.args[0]} is missing."


class Record(Mapping[str, Any]):
    """A mapping in which `Latest Scan`, `latest-scan` and `latest_scan` name the same field."""

    __slots__ = ("_fields",)

    def __init__(self, fields: dict[str, Any]) -> None:
        """Takes fields whose keys have been through `normalize_name`."""
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[normalize_name(name)]
        except KeyError:
            raise MissingField(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return reprlib.repr(self._fields)


@functools.lru_cache(maxsize=1024)
def normalize_name(name: object) -> str:
    """Returns a key in lower case, with underscores for spaces and hyphens."""
    text = str(name).strip().lower()
    # A leading hyphen is a step number's sign.
    return text[:1] + text[1:].replace(" ", "_").replace("-", "_")


def flag(name: str, value: object) -> bool:
    """Returns a field's value as a bool."""
    # It goes by the text, since a quoted "false" would be true to Python.
    result = _FLAGS.get(str(value).lower())
    if result is None:
        raise ValueError(f"{name} is {reprlib.repr(value)}, but must be true or false.")
    return result


def number(name: str, value: object) -> float:
    """Returns a field's value as one finite number."""
    result = floats(name, value)
    if result.size != 1:
        raise ValueError(f"{name} is {reprlib.repr(value)}, but must be one number.")
    return finite(name, result).item()


def vector(name: str, value: object, length: int | None = None) -> np.ndarray:
    """Returns a field's value as an array with one axis, and with this length if one is given."""
    result = floats(name, value)
    if result.ndim != 1 or length not in (None, len(result)):
        numbers = f"{length} numbers" if length else "numbers"
        raise ValueError(f"{name} is {reprlib.repr(value)}, but must be a list of {numbers}.")
    return result


def floats(name: str, value: object) -> np.ndarray:
    """Returns a field's value as an array of float64, of any shape."""
    if value is None:
        raise ValueError(f"{name} is empty, but must hold numbers.")
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, list):
            for i, item in enumerate(value):
                floats(f"{name}[{i}]", item)  # This raises for the item at fault, if one is.
    hint = " Write decimals with a point." if isinstance(value, str) and "," in value else ""
    raise ValueError(f"{name} is {reprlib.repr(value)}, but must hold numbers.{hint}")


def finite(name: str, values: np.ndarray) -> np.ndarray:
    """Returns the values. Raises unless all are finite in float32."""
    require(name, values, abs(values) <= np.finfo(np.float32).max, "must be finite in float32")
    return values


def require(name: str, values: np.ndarray, holds: np.ndarray, rule: str) -> None:
    """Raises for the first of the values where `holds` is false, and states the `rule`."""
    if not holds.all():
        where = np.argwhere(~holds)[0].tolist()
        raise ValueError(f"{name}{where or ''} is {values[tuple(where)]}, but {rule}.")
