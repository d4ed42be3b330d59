"""One file's columns as ids, times, rewards and features."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay import tables
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._ids import join_ids, read_ids
from jaxreplay_agents.recommend._tables import Table
from jaxreplay_agents.recommend._vocabulary import UNKNOWN

_LARGEST = float(np.finfo(np.float32).max)


def are_dates(time: np.ndarray) -> np.ndarray:
    """Whether each time is from 1973 to 2223. Any other is a counter, such as 45322.5."""
    return (time >= 1e14) & (time < 8e15)


class LogFile:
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
            for name in (*columns.user_features, *columns.context_features)
            if name in columns.categories or not self._numbers.is_numeric(self._known(name))
        ]

    def read(self, columns: Columns) -> dict[Any, Any]:
        """Returns the fields of `Impressions`, with each feature under `("feature", name)`."""
        fields: dict[Any, Any] = {
            "user": None if columns.user is None else read_ids(self._cells[columns.user].filled()),
            "item": read_ids(self._cells[columns.item].filled()),
            "time": self._times(columns),
            "reward": self._rewards(columns),
            "propensity": None,
        }
        if columns.propensity is not None:
            fields["propensity"] = self._propensities(self._cells[columns.propensity].filled())
        for name in (*columns.user_features, *columns.context_features):
            if name in columns.categories:
                fields["feature", name] = read_ids(self._cells[name])
            else:
                fields["feature", name] = self._numeric_feature(name)
        try:
            self._numbers.finish()
        except ValueError as error:
            raise ValueError(f"{error} Set decimal to '.' or ',' to read it as it is.") from None
        return fields

    def _times(self, columns: Columns) -> np.ndarray:
        column = self._cells[columns.time]
        times = tables.read_times(column, self._numbers, columns.date_order)
        if columns.clock:
            column.require(are_dates(times), "which is not a date, as clock needs")
        return times

    def _rewards(self, columns: Columns) -> np.ndarray:
        worths = {columns.reward: 1.0, columns.click: columns.click_value}
        worths[columns.conversion] = worths.get(columns.conversion, 0) + columns.conversion_value
        reward = np.zeros(self._rows)
        for name, worth in worths.items():
            if name is None:
                continue
            column = self._cells[name].filled()
            values = self._earnings(column, columns)
            with np.errstate(over="ignore", invalid="ignore"):
                reward += worth * values
            column.require(abs(reward) <= _LARGEST, "but a reward must be finite in float32")
            if columns.reward is None:
                column.require(values >= 0, "but it must be 0, 1 or a count")
        return reward.astype(np.float32)

    def _earnings(self, column: tables.Column, columns: Columns) -> np.ndarray:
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
            values = self._scalars(self._known(name))
        except ValueError as error:
            raise ValueError(f"{error} If it holds labels, name it in categories.") from None
        self._cells[name].require(~(abs(values) > _LARGEST), "but it must be finite in float32")
        return values

    def _scalars(self, column: tables.Column) -> np.ndarray:
        values = self._numbers.read(column)
        column.require(np.array([values.ndim == 1]), "but it must be one number")
        return values

    def _known(self, name: str) -> tables.Column:
        """Returns a column with null for each word, such as NA, that means no value among numbers.

        Among labels, NA may be Namibia.
        """
        column = self._cells[name]
        if not pa.types.is_large_string(column.values.type):
            return column
        unknown = pc.is_in(pc.ascii_lower(column.values), pa.array(UNKNOWN, column.values.type))
        return dataclasses.replace(column, values=pc.if_else(unknown, None, column.values))
