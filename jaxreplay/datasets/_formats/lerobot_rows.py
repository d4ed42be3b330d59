"""LeRobot's Parquet files: which one holds each episode, and how that episode ended."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._formats import outcomes, rlds_steps
from jaxreplay.datasets._formats.lerobot_meta import Entry, Meta
from jaxreplay.datasets._formats.named import Roles
from jaxreplay.datasets._formats.outcomes import Outcome
from jaxreplay.datasets._reading import Reading, ranges

# The names that each flag goes by, in order of preference. The last two come from RLDS.
FLAGS = {
    "done": ("next.done", "done"),
    "terminated": ("next.terminated", "terminated"),
    "truncated": ("next.truncated", "truncated"),
    "success": ("next.success",),
    "is_terminal": ("is_terminal",),
    "is_last": ("is_last",),
}


class Located(NamedTuple):
    """An episode whose rows are there. `entry.data` is the file that does hold them."""

    entry: Entry
    outcome: Outcome


def locate(folder: Path, meta: Meta, roles: Roles, reading: Reading) -> list[Located]:
    """Returns the listed episodes that are there, from a pass over flags and rewards alone.

    Some of LeRobot's scripts list an episode under the wrong file, so one that is not where it is
    said to be is looked for in the others.
    """
    listed = {entry.number: entry for entry in meta.entries}
    holders: dict[int, dict[str, Outcome]] = {number: {} for number in listed}

    def scan(name: str) -> None:
        if not metadata.is_downloaded(folder / name):
            return
        unlisted = []
        for number, outcome in _outcomes(folder, name, meta, roles, reading):
            if number in listed:
                holders[number][name] = outcome
            else:
                unlisted.append(number)
        if unlisted:
            reading.warn_missing(
                f"{name} has episodes {ranges(unlisted)}, which are not listed or read."
            )

    named_files = dict.fromkeys(entry.data for entry in meta.entries)
    for name in named_files:
        scan(name)
    if not all(holders.values()):
        for path in sorted(folder.glob(meta.data_pattern)):
            name = path.relative_to(folder).as_posix()
            if name not in named_files:
                scan(name)

    found = [_located(listed[number], files) for number, files in holders.items() if files]
    moved = [entry.number for entry, _ in found if entry.data != listed[entry.number].data]
    if moved:
        reading.note(f"episodes {ranges(moved)} are read from other files than its meta names.")
    return found


def tables(
    folder: Path, name: str, columns: Sequence[str], allowance: Allowance
) -> Iterator[tuple[int, Any]]:
    """Yields each episode's number and rows, of one Parquet file."""
    import pyarrow

    def runs() -> Iterator[tuple[int, Any]]:
        wanted = list(dict.fromkeys(["episode_index", *columns]))
        for batch in arrow.read_batches(file, name, wanted, allowance):
            ids = arrow.to_tree(f"episode_index in {name}", batch["episode_index"]).ravel()
            cuts = np.flatnonzero(ids[1:] != ids[:-1]) + 1
            for start, stop in itertools.pairwise([0, *cuts.tolist(), len(ids)]):
                yield int(ids[start]), batch[start:stop]

    seen = set()
    with arrow.open_parquet(folder / name, name) as file:
        for number, pieces in itertools.groupby(runs(), lambda run: run[0]):
            if number in seen:
                raise ValueError(f"in {name}, the rows of episode {number} are not together.")
            seen.add(number)
            yield number, pyarrow.Table.from_batches([batch for _, batch in pieces])


def _located(entry: Entry, files: dict[str, Outcome]) -> Located:
    if entry.data not in files:
        if len(files) > 1:
            raise ValueError(
                f"episode {entry.number} is not in {entry.data}, but in both "
                f"{' and '.join(list(files)[:2])}. Name the right one in meta/episodes."
            )
        entry = entry._replace(data=next(iter(files)))
    outcome = files[entry.data]
    if outcome.rows != entry.length:
        raise ValueError(
            f"episode {entry.number} has {outcome.rows:,} rows in {entry.data}, but its length in "
            f"the meta folder is {entry.length:,}. Download it again, or correct that length."
        )
    return Located(entry, outcome)


def _outcomes(
    folder: Path, name: str, meta: Meta, roles: Roles, reading: Reading
) -> Iterator[tuple[int, Outcome]]:
    """Yields the number and outcome of each episode in one file."""
    # A flag that is in the file counts, even if info.json does not describe it.
    with arrow.open_parquet(folder / name, name) as file:
        present = {*file.schema.names}
    flags = {}
    for flag, spellings in FLAGS.items():
        known = [column for column in spellings if column in present or column in meta.features]
        if known:
            flags[flag] = known[0]
    others = [column for column in ("frame_index", "discount") if column in present]
    columns = [*flags.values(), *roles["reward"], *others]
    for number, table in tables(folder, name, columns, Allowance([folder / name])):
        yield number, _outcome(f"episode {number}", table, flags, roles, reading)


def _outcome(
    place: str, table: Any, flags: dict[str, str], roles: Roles, reading: Reading
) -> Outcome:
    rows = len(table)

    def column(name: str) -> np.ndarray:
        values = arrow.to_tree(f"{place}/{name}", table[name])
        return _columns.scalars(f"{place}/{name}", values, rows)

    if "frame_index" in table.column_names:
        frame = column("frame_index")
        in_order = np.append(True, frame[1:] >= frame[:-1])
        _columns.require(f"{place}/frame_index", frame, in_order, "rows must be in order of time")
    ends = {
        flag: _columns.flags(f"{place}/{name}", column(name), rows) for flag, name in flags.items()
    }
    if "discount" in table.column_names:
        ends["zero_discount"] = rlds_steps.zero_discounts(
            f"{place}/discount", column("discount"), roles, reading
        )
    reward = column(roles["reward"][0]) if roles["reward"] else None
    return outcomes.from_flags(ends, reward, rows, is_rlds=False)
