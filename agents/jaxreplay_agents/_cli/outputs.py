"""A run's folder: the check before training, and the files after it."""

import contextlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import is_archive, remove_matching
from jaxreplay_agents._cli.metrics import EARLIER_METRICS, METRICS, is_metrics_file
from jaxreplay_agents._cli.plot import plot_curve
from jaxreplay_agents._training.curve import Point
from jaxreplay_agents._training.policy import POLICY_FILE, POLICY_FORMAT, Policy

_CURVE = "learning_curve.png"
_SUMMARY = "summary.json"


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


def _numbered(name: str) -> Iterator[Path]:
    """Yields `runs/name`, `runs/name-2`, and so on without end."""
    yield Path("runs", name)
    for number in itertools.count(2):
        yield Path("runs", f"{name}-{number}")


def prepare_folder(folder: Path) -> bool:
    """Raises unless a run can be written here. Returns whether an earlier run's policy is here."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but --out needs a folder.")
    has_policy = is_archive(folder / POLICY_FILE, POLICY_FORMAT)
    for name in (POLICY_FILE, METRICS, EARLIER_METRICS, _CURVE, _SUMMARY):
        path = folder / name
        # A run that was killed has left its metrics, and no policy.
        is_ours = path.is_file() and (has_policy or (name == METRICS and is_metrics_file(path)))
        if os.path.lexists(path) and not is_ours:
            raise InputError(
                f"{path} exists and is not from a jaxreplay run. Move it, or pass another --out."
            )
    require_writable(folder, out=folder)
    return has_policy


def require_writable(folder: Path, *, out: Path) -> None:
    """Makes the folder, and raises unless it takes a file. The message names `out`."""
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
    folder: Path, policy: Policy, points: list[Point], summary: JsonObject, *, title: str, unit: str
) -> None:
    """Writes a run's policy, its summary and the plot of its learning curve."""
    # The policy goes first: it is the one file that cannot be spared, and it marks the folder.
    policy.save(folder)
    contents = {
        _SUMMARY: (json.dumps(summary, indent=2) + "\n").encode(),
        _CURVE: plot_curve(points, title, unit),
    }
    for name, content in contents.items():
        with replace_atomically(folder / name) as file:
            file.write(content)
