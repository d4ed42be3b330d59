"""From tables on disk to `Impressions`."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._impressions import Impressions
from jaxreplay_agents.recommend._vocabulary import Labels

File = str | os.PathLike[str]

_HOUR = 3600 * 10**6  # In microseconds.


def read_impressions(
    files: File | Iterable[File], columns: Columns, *, progress: bool = True
) -> Impressions:
    """One log, from one or more CSV, Parquet or JSON files. Every row is kept.

    With `progress`, a file that takes over two seconds shows a bar on standard error.
    """
    # Imported late, so that the other commands do not wait for PyArrow.
    from jaxreplay_agents.recommend import _ids, _log_file, _tables

    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"name one or more files, each once, not {list(map(str, paths))}.")
    parts: list[dict[Any, Any]] = []
    for path in paths:
        with _tables.naming(path):
            file = _log_file.LogFile(_tables.read_table(path, columns, progress), columns.decimal)
            if not parts:  # The first file settles which features are categories.
                columns = dataclasses.replace(columns, categories=file.categories(columns))
            parts.append(file.read(columns))
        del file  # Its cells take more memory than what was read from them.
        first, last = (_log_file.are_dates(part["time"]).any() for part in (parts[0], parts[-1]))
        if first != last:
            raise InputError(
                f"{paths[0]} and {path} do not go together: only one's times are dates."
            )

    def joined(key: Any) -> Any:
        pieces = [part[key] for part in parts]
        if pieces[0] is None:
            return None
        return (np.concatenate if isinstance(pieces[0], np.ndarray) else _ids.join_ids)(pieces)

    fields = {key: joined(key) for key in ("user", "item", "time", "reward", "propensity")}
    named = (*columns.user_features, *columns.context_features)
    features = {name: joined(("feature", name)) for name in named}
    if columns.clock:
        hours, names = fields["time"] // _HOUR, np.arange(24).astype(str).astype(object)
        features["hour"] = Labels(hours % 24, names)
        features["weekday"] = Labels((hours // 24 + 3) % 7, names)  # 1970 began on a Thursday.
    log = Impressions(columns, features=features, **fields)
    users = [] if log.user is None else [log.user.codes]
    return log._take(_ids.sort_order(*users, log.time, log.item.codes, log.reward))
