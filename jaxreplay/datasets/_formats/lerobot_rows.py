"""LeRobot's Parquet files: which one holds each episode, and how that episode ended."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import Roles
from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._formats import outcomes, rlds_steps
from jaxreplay.datasets._formats.lerobot_meta import Entry, Meta
from jaxreplay.datasets._formats.outcomes import Outcome
from jaxreplay.datasets._messages import format_ranges
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    import pyarrow as pa

# The names that each flag's column goes by, in order of preference. The last two come from RLDS.
_FLAG_NAMES = {
    "done": ("next.done", "done"),
    "terminated": ("next.terminated", "terminated"),
    "truncated": ("next.truncated", "truncated"),
    "success": ("next.success",),
    "is_terminal": ("is_terminal",),
    "is_last": ("is_last",),
}


class LocatedEpisode(NamedTuple):
    """An episode whose rows are there. `entry.file` is the file that does hold them."""

    entry: Entry
    outcome: Outcome


def locate_episodes(
    folder: Path, meta: Meta, roles: Roles, context: ReadContext
) -> list[LocatedEpisode]:
    """Returns the listed episodes that are there, from a pass over flags and rewards alone.

    Some of LeRobot's scripts list an episode under the wrong file, so one that is not where it is
    said to be is looked for in the others.
    """
    listed = {entry.number: entry for entry in meta.entries}
    # For each listed episode, the files that hold rows of it, and the outcome in each.
    found_in: dict[int, dict[str, Outcome]] = {number: {} for number in listed}

    def scan(file: str) -> None:
        if not metadata.is_downloaded(folder / file):
            return
        unlisted = []
        for number, outcome in _read_outcomes(folder, file, meta, roles, context):
            if number in listed:
                found_in[number][file] = outcome
            else:
                unlisted.append(number)
        if unlisted:
            context.warn_missing(
                f"{file} has episodes {format_ranges(unlisted)}, which are not listed or read."
            )

    listed_files = dict.fromkeys(entry.file for entry in meta.entries)
    for file in listed_files:
        scan(file)
    if not all(found_in.values()):
        for path in sorted(folder.glob(meta.data_glob)):
            file = path.relative_to(folder).as_posix()
            if file not in listed_files:
                scan(file)

    located = [_choose_file(listed[number], files) for number, files in found_in.items() if files]
    moved = [entry.number for entry, _ in located if entry.file != listed[entry.number].file]
    if moved:
        context.note(
            f"episodes {format_ranges(moved)} are read from other files than its meta names."
        )
    return located


def read_tables(
    folder: Path, file: str, columns: Sequence[str], size_limit: SizeLimit
) -> Iterator[tuple[int, "pa.Table"]]:
    """Yields the number and the rows of each episode in one Parquet file."""
    import pyarrow

    columns = list(dict.fromkeys(["episode_index", *columns]))
    seen = set()
    with arrow.open_parquet(folder / file, file) as opened:
        batches = arrow.read_batches(opened, file, columns, size_limit)
        pieces = _cut_between_episodes(batches, file)
        for number, episode_pieces in itertools.groupby(pieces, lambda piece: piece[0]):
            if number in seen:
                raise ValueError(f"in {file}, the rows of episode {number} are not together.")
            seen.add(number)
            yield number, pyarrow.Table.from_batches([batch for _, batch in episode_pieces])


def _cut_between_episodes(
    batches: Iterator["pa.RecordBatch"], file: str
) -> Iterator[tuple[int, "pa.RecordBatch"]]:
    """Yields pieces of the batches that are each of one episode, after that episode's number."""
    for batch in batches:
        numbers = arrow.to_tree(f"episode_index in {file}", batch["episode_index"]).ravel()
        cuts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(numbers)]):
            yield int(numbers[start]), batch[start:stop]


def _choose_file(entry: Entry, outcome_by_file: dict[str, Outcome]) -> LocatedEpisode:
    """Returns the episode in its listed file, or else in the only file that has it."""
    if entry.file not in outcome_by_file:
        files = list(outcome_by_file)
        if len(files) > 1:
            raise ValueError(
                f"episode {entry.number} is not in {entry.file}, but in both "
                f"{files[0]} and {files[1]}. Name the right one in meta/episodes."
            )
        entry = entry._replace(file=files[0])
    outcome = outcome_by_file[entry.file]
    if outcome.rows != entry.length:
        raise ValueError(
            f"episode {entry.number} has {outcome.rows:,} rows in {entry.file}, but its length in "
            f"the meta folder is {entry.length:,}. Download it again, or correct that length."
        )
    return LocatedEpisode(entry, outcome)


def _read_outcomes(
    folder: Path, file: str, meta: Meta, roles: Roles, context: ReadContext
) -> Iterator[tuple[int, Outcome]]:
    """Yields the number and the outcome of each episode in one file."""
    with arrow.open_parquet(folder / file, file) as opened:
        present = set(opened.schema.names)
    flag_columns = {}
    for flag, names in _FLAG_NAMES.items():
        # A flag that is in the file counts, even if info.json does not describe it.
        known = [name for name in names if name in present or name in meta.features]
        if known:
            flag_columns[flag] = known[0]
    optional = [name for name in ("frame_index", "discount") if name in present]
    columns = [*flag_columns.values(), *roles["reward"], *optional]
    for number, table in read_tables(folder, file, columns, SizeLimit([folder / file])):
        yield number, _outcome(f"episode {number}", table, flag_columns, roles, context)


def _outcome(
    place: str, table: "pa.Table", flag_columns: dict[str, str], roles: Roles, context: ReadContext
) -> Outcome:
    """Returns the outcome of one episode's rows, and raises if they are out of order."""
    rows = len(table)

    def read_column(name: str) -> np.ndarray:
        values = arrow.to_tree(f"{place}/{name}", table[name])
        return _columns.as_scalars(f"{place}/{name}", values, rows)

    if "frame_index" in table.column_names:
        frame = read_column("frame_index")
        in_order = np.append(True, frame[1:] >= frame[:-1])
        _columns.require(f"{place}/frame_index", frame, in_order, "rows must be in order of time")
    flags = {
        flag: _columns.as_flags(f"{place}/{name}", read_column(name), rows)
        for flag, name in flag_columns.items()
    }
    if "discount" in table.column_names:
        flags["zero_discount"] = rlds_steps.find_zero_discounts(
            f"{place}/discount", read_column("discount"), roles, context
        )
    reward = read_column(roles["reward"][0]) if roles["reward"] else None
    return outcomes.from_flags(flags, reward, rows, is_rlds=False)
