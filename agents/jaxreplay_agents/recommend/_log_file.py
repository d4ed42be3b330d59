"""One file's columns as ids, times, rewards and features."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay import tables
from jaxreplay_agents.recommend._columns import Columns, feature_names
from jaxreplay_agents.recommend._ids import join_ids, read_ids
from jaxreplay_agents.recommend._tables import Table
from jaxreplay_agents.recommend._vocabulary import MISSING_WORDS

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# In microseconds, these are in the years 1973 and 2223.
_FIRST_DATE = 1e14
_LAST_DATE = 8e15


class FileRows(NamedTuple):
    """One file's part of the fields of `Impressions`. Its ids are not yet numbered across files."""

    user: pa.DictionaryArray | None
    item: pa.DictionaryArray
    time: np.ndarray
    reward: np.ndarray
    propensity: np.ndarray | None
    features: dict[str, np.ndarray | pa.DictionaryArray]


def are_dates(time: np.ndarray) -> np.ndarray:
    """Returns whether each time is from 1973 to 2223. Any other is a counter, such as 45322.5."""
    return (time >= _FIRST_DATE) & (time < _LAST_DATE)


class LogFile:
    """Interprets the cells of one file."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._rows = len(table.cells)
        self._numbers = tables.NumberReader(table.usual_decimal, decimal)
        self._cells = {
            name: tables.Column.of(name, table.cells[name], table.locate)
            for name in table.cells.column_names
        }

    def categories(self, columns: Columns) -> list[str]:
        """Returns the features that are labels, because the user says so or their cells do."""
        return [
            name
            for name in feature_names(columns)
            if name in columns.categories or not self._numbers.is_numeric(self._with_nulls(name))
        ]

    def read(self, columns: Columns) -> FileRows:
        """Returns the file's rows. Raises for the first cell that does not suit its column."""
        user = None
        if columns.user is not None:
            user = read_ids(self._cells[columns.user].filled())
        item = read_ids(self._cells[columns.item].filled())
        time = self._times(columns)
        reward = self._rewards(columns)
        propensity = None
        if columns.propensity is not None:
            propensity = self._propensities(self._cells[columns.propensity].filled())
        features = {}
        for name in feature_names(columns):
            if name in columns.categories:
                features[name] = read_ids(self._cells[name])
            else:
                features[name] = self._numeric_feature(name)
        try:
            self._numbers.finish()
        except ValueError as error:
            raise ValueError(f"{error} Set decimal to '.' or ',' to read it as it is.") from None
        return FileRows(user, item, time, reward, propensity, features)

    def _times(self, columns: Columns) -> np.ndarray:
        column = self._cells[columns.time]
        times = tables.read_times(column, self._numbers, columns.date_order)
        if columns.clock:
            column.require(are_dates(times), "which is not a date, as clock needs")
        return times

    def _rewards(self, columns: Columns) -> np.ndarray:
        """Returns each row's reward: its own column, or the worth of its clicks and conversions."""
        worths = {columns.reward: 1.0, columns.click: columns.click_value}
        # One column may count as both a click and a conversion.
        worths[columns.conversion] = worths.get(columns.conversion, 0) + columns.conversion_value
        reward = np.zeros(self._rows)
        for name, worth in worths.items():
            if name is None:
                continue
            column = self._cells[name].filled()
            values = self._reward_values(column, columns)
            with np.errstate(over="ignore", invalid="ignore"):
                reward += worth * values
            column.require(abs(reward) <= _FLOAT32_MAX, "but a reward must be finite in float32")
            if columns.reward is None:
                column.require(values >= 0, "but it must be 0, 1 or a count")
        return reward.astype(np.float32)

    def _reward_values(self, column: tables.Column, columns: Columns) -> np.ndarray:
        """Returns a column's numbers, or the worth of its labels."""
        worths = columns.reward_values
        if worths is not None:
            places = join_ids([read_ids(column)]).among(list(worths))
            listing = ", ".join(map(repr, worths))
            column.require(places >= 0, f"but reward_values has only {listing}")
            return np.array(list(worths.values()))[places]
        try:
            return self._scalars(column)
        except ValueError as error:
            if self._numbers.is_numeric(column):
                raise
            hint = "name it as the reward, and give their worth in reward_values"
            raise ValueError(f"{error} If it holds labels, {hint}.") from None

    def _propensities(self, column: tables.Column) -> np.ndarray:
        values = self._scalars(column)
        column.require((values > 0) & (values <= 1), "but it must be above 0 and at most 1")
        return values

    def _numeric_feature(self, name: str) -> np.ndarray:
        try:
            values = self._scalars(self._with_nulls(name))
        except ValueError as error:
            raise ValueError(f"{error} If it holds labels, name it in categories.") from None
        self._cells[name].require(~(abs(values) > _FLOAT32_MAX), "but it must be finite in float32")
        return values

    def _scalars(self, column: tables.Column) -> np.ndarray:
        values = self._numbers.read(column)
        column.require(np.array([values.ndim == 1]), "but it must be one number")
        return values

    def _with_nulls(self, name: str) -> tables.Column:
        """Returns a column with null for each word, such as NA, that means no value among numbers.

        Among labels, NA may be Namibia.
        """
        column = self._cells[name]
        if not pa.types.is_large_string(column.values.type):
            return column
        unknown = pc.is_in(
            pc.ascii_lower(column.values), pa.array(MISSING_WORDS, column.values.type)
        )
        return dataclasses.replace(column, values=pc.if_else(unknown, None, column.values))
