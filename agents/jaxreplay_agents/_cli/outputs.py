"""A run's folder: the check before training, and the files after it."""

import contextlib
import io
import itertools
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import is_archive, remove_matching
from jaxreplay_agents._cli.metrics import EARLIER_METRICS, METRICS, is_metrics_file
from jaxreplay_agents._training.curve import Point
from jaxreplay_agents._training.policy import POLICY_FILE, POLICY_FORMAT, Policy

_CURVE, _SUMMARY = "learning_curve.png", "summary.json"


def default_name(subject: str, seed: int | None) -> str:
    """Returns a folder's name. The jobs of an array differ by their seed, and so do their names."""
    name = re.sub("[/:]", "-", subject)
    return f"{name}-seed{seed}" if seed else name


def latest_folder(name: str) -> Path | None:
    """Returns the last of `runs/name`, `runs/name-2`, ... that exists."""
    existing = list(itertools.takewhile(os.path.lexists, _numbered(name)))
    return existing[-1] if existing else None


def new_folder(name: str) -> Path:
    """Makes the first of `runs/name`, `runs/name-2`, ... that is free. No other job can get it."""
    Path("runs").mkdir(exist_ok=True)
    folders = _numbered(name)
    while True:
        folder = next(folders)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def _numbered(name: str) -> "itertools.chain[Path]":
    later = (Path("runs", f"{name}-{number}") for number in itertools.count(2))
    return itertools.chain([Path("runs", name)], later)


def prepare_folder(folder: Path) -> bool:
    """Makes sure that a run can be written here, and says whether it replaces an earlier one."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but --out needs a folder.")
    earlier_run = is_archive(folder / POLICY_FILE, POLICY_FORMAT)
    for name in (POLICY_FILE, METRICS, EARLIER_METRICS, _CURVE, _SUMMARY):
        path = folder / name
        # A run that was killed has left its metrics, and no policy.
        is_ours = path.is_file() and (earlier_run or (name == METRICS and is_metrics_file(path)))
        if os.path.lexists(path) and not is_ours:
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


def remove_storage(folder: Path) -> None:
    """Removes the working space of `--storage disk`, which a killed run leaves too."""
    for path in folder.glob("storage-*"):
        if re.fullmatch(r"storage-\d+", path.name):
            remove_matching(path, "**/jaxreplay-*")


def write_run(
    folder: Path, policy: Policy, points: list[Point], summary: object, *, title: str, unit: str
) -> None:
    # The policy goes first: it is the one file that cannot be spared, and it marks the folder.
    policy.save(folder)
    for name, content in [
        (_SUMMARY, (json.dumps(summary, indent=2) + "\n").encode()),
        (_CURVE, _plot(points, title, unit)),
    ]:
        with replace_atomically(folder / name) as file:
            file.write(content)


def _plot(points: Sequence[Point], title: str, unit: str) -> bytes:
    # Imported late, as it takes half a second. A bare Figure needs no display.
    from matplotlib.figure import Figure

    def column(name: str) -> np.ndarray:
        return np.stack([point.figures[name] for point in points])

    steps = [point.step for point in points]
    curves, label = {"": column("greedy_return")}, "mean greedy return"
    if np.isnan(curves[""]).all():
        curves, label = {"": column("loss")}, "loss"
        if "holdout_loss" in points[0].figures:
            curves = {"training": column("loss"), "held out": column("holdout_loss")}

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        seeds = values.shape[1]
        legend = ", ".join(filter(None, [name, f"median of {seeds}" if seeds > 1 else ""]))
        axes.plot(steps, np.median(values, axis=1), "o-", markersize=3, label=legend)
        if seeds > 1:
            each_seed = axes.plot(steps, values, color="0.7", linewidth=0.8, zorder=1)
    if seeds > 1:
        each_seed[0].set_label("each seed")
    if seeds > 1 or len(curves) > 1:
        axes.legend()
    axes.set(title=title, xlabel=unit, ylabel=label)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
