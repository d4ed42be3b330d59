"""A run's folder: the check before training, and the files after it."""

import io
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import is_archive, replace_atomically
from jaxreplay_agents._learners.policy import POLICY_FILE, POLICY_FORMAT, Policy
from jaxreplay_agents._training.driver import Point

_METRICS, _CURVE, _SUMMARY = "metrics.csv", "learning_curve.png", "summary.json"


def default_folder(name: str, *, latest: bool) -> Path:
    """Of `runs/name`, `runs/name-2`, ...: the first that does not exist, or the one before it."""
    previous = folder = Path("runs", name)
    number = 1
    while os.path.lexists(folder):
        number += 1
        previous, folder = folder, Path("runs", f"{name}-{number}")
    return previous if latest else folder


def prepare_folder(folder: Path) -> bool:
    """Makes sure that a run can be written here, and says whether it replaces an earlier one."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but --out needs a folder.")
    earlier_run = is_archive(folder / POLICY_FILE, POLICY_FORMAT)
    for name in (POLICY_FILE, _METRICS, _CURVE, _SUMMARY):
        path = folder / name
        if path.is_dir() or (os.path.lexists(path) and not earlier_run):
            raise InputError(
                f"{path} exists and is not from a jaxreplay run. Move it, or pass another --out."
            )
    require_writable(folder, out=folder)
    return earlier_run


def require_writable(folder: Path, *, out: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Pass another --out.") from error


def write_run(
    folder: Path, policy: Policy, points: list[Point], summary: object, *, title: str, unit: str
) -> None:
    # The policy goes first: it is the one file that cannot be spared, and it marks the folder.
    policy.save(folder)
    for name, content in [
        (_SUMMARY, (json.dumps(summary, indent=2) + "\n").encode()),
        (_METRICS, _table(points).encode()),
        (_CURVE, _plot(points, title, unit)),
    ]:
        with replace_atomically(folder / name) as file:
            file.write(content)


def _table(points: Sequence[Point]) -> str:
    lines = ["step,seed,greedy_return,training_return,loss"]
    for point in points:
        rows = zip(point.greedy_return, point.training_return, point.loss, strict=True)
        for seed, values in enumerate(rows):
            cells = ",".join("" if np.isnan(value) else f"{value:g}" for value in values)
            lines.append(f"{point.step},{seed},{cells}")
    return "\n".join(lines) + "\n"


def _plot(points: Sequence[Point], title: str, unit: str) -> bytes:
    # Imported late, as it takes half a second. A bare Figure needs no display.
    from matplotlib.figure import Figure

    steps = [point.step for point in points]
    values, label = np.stack([point.greedy_return for point in points]), "mean greedy return"
    if np.isnan(values).all():
        values, label = np.stack([point.loss for point in points]), "loss"
    seeds = values.shape[1]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, np.median(values, axis=1), "o-", markersize=3, label=f"median of {seeds}")
    if seeds > 1:
        each = axes.plot(steps, values, color="0.7", linewidth=0.8, zorder=1)
        each[0].set_label("each seed")
        axes.legend()
    axes.set(title=title, xlabel=unit, ylabel=label)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
