"""From tables on disk to `Impressions`."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._columns import Columns, names_in
from jaxreplay_agents.recommend._impressions import Impressions
from jaxreplay_agents.recommend._vocabulary import Labels

File = str | os.PathLike[str]

_LARGEST = float(np.finfo(np.float32).max)


def read_impressions(
    files: File | Iterable[File], columns: Columns, *, progress: bool = True
) -> Impressions:
    """One log, from one or more CSV, Parquet or JSON files. Every row is kept.

    With `progress`, a file that takes over two seconds shows a bar on standard error.
    """
    # Imported late, so that the other commands do not wait for PyArrow.
    from jaxreplay_agents.recommend import _cells

    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"name one or more files, each once, not {list(map(str, paths))}.")
    parts: list[dict[Any, Any]] = []
    for path in paths:
        # The first file settles which features are categories.
        columns, part = _read_file(path, columns, first=not parts, progress=progress)
        parts.append(part)
        if _dated(part["time"]).any() != _dated(parts[0]["time"]).any():
            raise InputError(
                f"{paths[0]} and {path} do not go together: only one's times are dates."
            )

    def joined(key: Any) -> Any:
        pieces = [part[key] for part in parts]
        if pieces[0] is None:
            return None
        return (np.concatenate if isinstance(pieces[0], np.ndarray) else _cells.labels)(pieces)

    fields = {key: joined(key) for key in ("user", "item", "time", "reward", "propensity")}
    named = (*columns.user_features, *columns.context_features)
    features = {name: joined(("feature", name)) for name in named}
    if columns.clock:
        hours, names = fields["time"] // _cells.HOUR, np.arange(24).astype(str).astype(object)
        features["hour"] = Labels(hours % 24, names)
        features["weekday"] = Labels((hours // 24 + 3) % 7, names)  # 1970 began on a Thursday.
    log = Impressions(columns, features=features, **fields)
    users = [] if log.user is None else [log.user.codes]
    return log._take(_cells.order(*users, log.time, log.item.codes, log.reward))


def _dated(time: np.ndarray) -> np.ndarray:
    """From 1973 to 2223. Any other number is a counter, such as 45322.5."""
    return (time >= 1e14) & (time < 8e15)


def _read_file(
    path: Path, columns: Columns, *, first: bool, progress: bool
) -> tuple[Columns, dict[Any, Any]]:
    from jaxreplay_agents.recommend import _cells, _tables

    worths = {columns.reward: 1.0, columns.click: columns.click_value}
    worths[columns.conversion] = worths.get(columns.conversion, 0) + columns.conversion_value
    features = (*columns.user_features, *columns.context_features)
    table = _tables.read_table(
        path, names_in(columns), header=columns.header, decimal=columns.decimal, progress=progress
    )
    cells = functools.cache(lambda name: _cells.Cells.of(table, name, columns.decimal))

    part: dict[Any, Any] = {
        "user": None if columns.user is None else _cells.ids(cells(columns.user).present()),
        "item": _cells.ids(cells(columns.item).present()),
        "time": _cells.times(cells(columns.time).present(), columns.date_order),
        "propensity": None,
    }
    if columns.clock:
        cells(columns.time).require(_dated(part["time"]), "which is not a date, as clock needs")

    reward = np.zeros(len(table.cells))
    for name, worth in worths.items():
        if name is not None:
            values = _earnings(cells(name).present(), columns)
            with np.errstate(over="ignore", invalid="ignore"):
                reward += worth * values
            cells(name).require(abs(reward) <= _LARGEST, "but a reward must be finite in float32")
            if columns.reward is None:
                cells(name).require(values >= 0, "but it must be 0, 1 or a count")
    part["reward"] = reward.astype(np.float32)

    if columns.propensity is not None:
        part["propensity"] = values = _cells.numbers(cells(columns.propensity).present())
        rule = "but it must be above 0 and at most 1"
        cells(columns.propensity).require((values > 0) & (values <= 1), rule)

    # Among numbers NA is no value, but among labels it may be Namibia.
    numeric = functools.cache(lambda name: cells(name).without_unknowns())
    if first:
        text = [
            n for n in features if n in columns.categories or not _cells.looks_numeric(numeric(n))
        ]
        columns = dataclasses.replace(columns, categories=text)
    for name in features:
        if name in columns.categories:
            part["feature", name] = _cells.ids(cells(name))
            continue
        try:
            part["feature", name] = values = _cells.numbers(numeric(name))
        except InputError as error:
            raise InputError(f"{error} If it holds labels, name it in categories.") from None
        cells(name).require(~(abs(values) > _LARGEST), "but it must be finite in float32")
    return columns, part


def _earnings(cells: Any, columns: Columns) -> np.ndarray:
    from jaxreplay_agents.recommend import _cells

    if columns.reward_values is not None:
        return _cells.looked_up(cells, columns.reward_values)
    try:
        return _cells.numbers(cells)
    except InputError as error:
        if _cells.looks_numeric(cells):
            raise
        hint = "If it holds labels, name it as the reward, and give their worth in reward_values"
        raise InputError(f"{error} {hint}.") from None
