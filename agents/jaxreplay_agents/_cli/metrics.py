"""A run's points as they are measured: in `metrics.csv`, and if wanted for TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import remove_matching
from jaxreplay_agents._training.curve import Point

METRICS = "metrics.csv"
EARLIER_METRICS = "metrics-earlier.csv"  # A replaced run's, until the new one's policy is written.
_TENSORBOARD = "tensorboard"
_FIRST_FIGURES = ("greedy_return", "training_return", "loss")
_HEADER_START = ",".join(["step", "seed", *_FIRST_FIGURES]).encode()


def is_metrics_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER_START)) == _HEADER_START


def require_tensorboard() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs: pip install 'jaxreplay[tensorboard]'") from error
    return SummaryWriter


class MetricsLog:
    """Its first write replaces what the folder has, which may go beyond a resumed checkpoint."""

    def __init__(self, folder: Path, seeds: range, *, tensorboard: bool, replaces: bool) -> None:
        self._folder, self._seeds = folder, seeds
        self._tensorboard, self._replaces = tensorboard, replaces
        self._columns: list[str] = []
        self._written = 0
        self._writers: list[Any] = []

    def write(self, points: Sequence[Point]) -> None:
        """Writes those of the run's points that are new."""
        new = points[self._written :]
        if not new:
            return
        if not self._written:
            self._begin()
        self._write_table(points, new)
        for place, writer in enumerate(self._writers):
            _write_events(writer, new, place)
        self._written = len(points)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _begin(self) -> None:
        table, earlier = self._folder / METRICS, self._folder / EARLIER_METRICS
        if self._replaces and table.exists() and not earlier.exists():
            table.rename(earlier)
        remove_matching(self._folder / _TENSORBOARD, "seed-*/events.out.tfevents.*")
        if self._tensorboard:
            # It takes a path with a colon for a URL of cloud storage, unless that is absolute.
            folder = (self._folder / _TENSORBOARD).absolute()
            make_writer = require_tensorboard()
            self._writers = [make_writer(str(folder / f"seed-{seed}")) for seed in self._seeds]

    def _write_table(self, points: Sequence[Point], new: Sequence[Point]) -> None:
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
            for place, seed in enumerate(self._seeds):
                cells = [_cell(figures.get(name), place) for name in self._columns]
                lines.append(f"{step},{seed},{','.join(cells)}\n")
        return "".join(lines).encode()


def _columns(points: Sequence[Point]) -> list[str]:
    """Returns the usual three figures, then the agent's, and then the buffer's counters."""
    names = dict.fromkeys(name for point in points for name in point.figures)
    counters = [name for name in names if name.startswith("buffer_")]
    return [*_FIRST_FIGURES, *sorted(names.keys() - {*_FIRST_FIGURES, *counters}), *counters]


def _cell(values: np.ndarray | None, place: int) -> str:
    if values is None or np.isnan(values[place]):
        return ""
    return str(values[place]) if values.dtype.kind == "i" else f"{values[place]:g}"


def _write_events(writer: Any, points: Sequence[Point], place: int) -> None:
    for step, figures in points:
        for name, values in figures.items():
            if not np.isnan(values[place]):
                writer.add_scalar(name, float(values[place]), step)
    writer.flush()
