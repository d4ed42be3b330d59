"""A run's points as they are measured: in `metrics.csv`, and if wanted for TensorBoard."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import remove_matching
from jaxreplay_agents._training.curve import Point

METRICS = "metrics.csv"
# A replaced run's metrics are kept here until the new run's policy is written.
EARLIER_METRICS = "metrics-earlier.csv"
_TENSORBOARD = "tensorboard"
_FIRST_FIGURES = ("greedy_return", "training_return", "loss")
_HEADER_START = ",".join(["step", "seed", *_FIRST_FIGURES]).encode()


class _EventWriter(Protocol):
    """What is used of tensorboardX's `SummaryWriter`."""

    def add_scalar(self, name: str, value: float, step: int, /) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


def is_metrics_file(path: Path) -> bool:
    """Returns whether a file begins as the metrics of a run do."""
    with path.open("rb") as file:
        return file.read(len(_HEADER_START)) == _HEADER_START


def require_tensorboard() -> Callable[[str], _EventWriter]:
    """Returns the class that writes TensorBoard's files. Raises if it is not installed."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs: pip install 'jaxreplay[tensorboard]'") from error
    return SummaryWriter


class MetricsLog:
    """Writes a run's points to its folder as they come.

    The first write replaces what the folder has, which may go beyond a resumed checkpoint.
    """

    def __init__(self, folder: Path, seeds: range, *, tensorboard: bool, replaces: bool) -> None:
        self._folder = folder
        self._seeds = seeds
        self._tensorboard = tensorboard
        self._replaces = replaces
        self._columns: list[str] = []
        self._written = 0
        self._writers: list[_EventWriter] = []

    def write(self, points: Sequence[Point]) -> None:
        """Writes those of the run's points that are new."""
        new = points[self._written :]
        if not new:
            return
        if not self._written:
            self._begin()
        self._write_table(points, new)
        for seed_index, writer in enumerate(self._writers):
            _write_events(writer, new, seed_index)
        self._written = len(points)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _begin(self) -> None:
        """Clears away the metrics of any earlier run, and opens TensorBoard's files."""
        table = self._folder / METRICS
        earlier = self._folder / EARLIER_METRICS
        if self._replaces and table.exists() and not earlier.exists():
            table.rename(earlier)
        remove_matching(self._folder / _TENSORBOARD, "seed-*/events.out.tfevents.*")
        if self._tensorboard:
            # The writer takes a relative path with a colon for a URL of cloud storage.
            folder = (self._folder / _TENSORBOARD).absolute()
            make_writer = require_tensorboard()
            self._writers = [make_writer(str(folder / f"seed-{seed}")) for seed in self._seeds]

    def _write_table(self, points: Sequence[Point], new: Sequence[Point]) -> None:
        """Appends the new points, or writes the whole table again if it gains a column."""
        columns = _columns(points)
        if columns == self._columns:
            with (self._folder / METRICS).open("ab") as file:
                file.write(self._rows(new))
            return
        self._columns = columns
        header = ",".join(["step", "seed", *columns]) + "\n"
        with replace_atomically(self._folder / METRICS) as draft:
            draft.write(header.encode() + self._rows(points))

    def _rows(self, points: Sequence[Point]) -> bytes:
        lines = []
        for step, figures in points:
            for seed_index, seed in enumerate(self._seeds):
                cells = [_cell(figures.get(name), seed_index) for name in self._columns]
                lines.append(f"{step},{seed},{','.join(cells)}\n")
        return "".join(lines).encode()


def _columns(points: Sequence[Point]) -> list[str]:
    """Returns the usual three figures, then the agent's, and then the buffer's counters."""
    names = dict.fromkeys(name for point in points for name in point.figures)
    counters = [name for name in names if name.startswith("buffer_")]
    from_agent = sorted(names.keys() - {*_FIRST_FIGURES, *counters})
    return [*_FIRST_FIGURES, *from_agent, *counters]


def _cell(values: np.ndarray | None, seed_index: int) -> str:
    if values is None or np.isnan(values[seed_index]):
        return ""
    value = values[seed_index]
    return str(value) if values.dtype.kind == "i" else f"{value:g}"


def _write_events(writer: _EventWriter, points: Sequence[Point], seed_index: int) -> None:
    for step, figures in points:
        for name, values in figures.items():
            if not np.isnan(values[seed_index]):
                writer.add_scalar(name, float(values[seed_index]), step)
    writer.flush()
