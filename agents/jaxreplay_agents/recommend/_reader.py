"""From tables on disk to `Impressions`. This module imports PyArrow only once it is needed."""

import dataclasses
from collections.abc import Iterable

from jaxreplay._common.disk import PathLike
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import as_paths
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._impressions import Impressions


def read_impressions(
    files: PathLike | Iterable[PathLike], columns: Columns, *, progress: bool = True
) -> Impressions:
    """Returns one log, from one or more CSV, Parquet or JSON files. Every row is kept.

    With `progress`, a file that takes over two seconds shows a bar on standard error.
    """
    # These are imported late, so that the other commands do not wait for PyArrow.
    from jaxreplay_agents.recommend._join import join_files
    from jaxreplay_agents.recommend._log_file import FileRows, LogFile, are_dates
    from jaxreplay_agents.recommend._tables import errors_in, read_table

    paths = as_paths(files)
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"name one or more files, each once, not {list(map(str, paths))}.")
    parts: list[FileRows] = []
    for path in paths:
        with errors_in(path):
            file = LogFile(read_table(path, columns, progress), columns.decimal)
            if not parts:  # The first file settles which features are categories.
                columns = dataclasses.replace(columns, categories=file.categories(columns))
            parts.append(file.read(columns))
        del file  # Its cells take more memory than what was read from them.
        if are_dates(parts[0].time).any() != are_dates(parts[-1].time).any():
            raise InputError(
                f"{paths[0]} and {path} do not go together: only one's times are dates."
            )
    return join_files(parts, columns)
