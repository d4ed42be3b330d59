"""A log file as runs of numbered records."""

import collections
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from jaxreplay_agents.robot import _yaml
from jaxreplay_agents.robot._record import Record

_QUIET_SECONDS = 2  # A file shows a progress bar only once it has taken this long.
_LAYOUT = "A log maps step numbers to records, or is a list of them. Put # before a title."


def read_runs(path: Path, progress: bool) -> Iterator[dict[int, Record]]:
    """Yields each YAML document's records by step number, in that order."""
    with tqdm(
        desc=path.name,
        total=path.stat().st_size,
        unit="B",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        disable=not progress,
    ) as bar:
        for document in _yaml.documents(path, bar.update):
            if document is not None:
                records = _numbered(document)
                _check_scans(records)
                yield records


def _numbered(document: object) -> dict[int, Record]:
    """Returns a document's records by step number, in that order."""
    if isinstance(document, list):
        records = dict(enumerate(document))
    elif isinstance(document, Record):
        records = {}
        for key, record in document.items():
            step = _step_number(key)
            if step in records:
                raise ValueError(f"record {step} is there twice.")
            records[step] = record
    else:
        raise ValueError(f"it holds only {reprlib.repr(document)}. {_LAYOUT}")
    for step, record in records.items():
        if not isinstance(record, Record):
            raise ValueError(f"record {step} is {reprlib.repr(record)}, but must be a mapping.")
    return {step: records[step] for step in sorted(records)}


def _step_number(key: str) -> int:
    match = re.fullmatch(r"([+-]?\d{1,20})(\.0*)?", key)
    if match is None:
        raise ValueError(f"the key {reprlib.repr(key)} is not a step number. {_LAYOUT}")
    return int(match[1])


def _check_scans(records: dict[int, Record]) -> None:
    """Raises unless all scans have one length. Binning would hide a scan that was cut short."""
    scans = {step: record.get("latest_scan") for step, record in records.items()}
    lengths = {step: len(scan) for step, scan in scans.items() if isinstance(scan, list)}
    if not lengths:
        return
    usual, _ = collections.Counter(lengths.values()).most_common(1)[0]
    for step, length in lengths.items():
        if length != usual:
            raise ValueError(
                f"record {step}: latest_scan has {length} ranges, but others have {usual}."
            )
