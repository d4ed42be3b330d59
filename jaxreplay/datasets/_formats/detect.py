"""Tells a data set's format from its contents, and keeps its file open while it is read."""

import contextlib
import dataclasses
import functools
import zipfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._columns import BadValue
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._files import arrow, metadata, tfrecord
from jaxreplay.datasets._files.delimited import Csv
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._files.npz import Npz
from jaxreplay.datasets._files.parquet import Parquet
from jaxreplay.datasets._formats import (
    d3rlpy,
    imitation,
    lerobot,
    lerobot_meta,
    minari,
    rlds,
    robomimic,
    roles,
    table,
    tfds,
)
from jaxreplay.datasets._reading import Parts, Reading
from jaxreplay.datasets._save import MAIN_FILE, METADATA

_UNKNOWN = (
    "this is not an HDF5, NPZ, Parquet or TFRecord file, nor CSV in UTF-8 with a header. "
    "If it is a table, save it so."
)


def read(path: Path, reading: Reading) -> Generator[tuple[str, Episodes], None, None]:
    """Yields the episodes of a file or folder of any format, a few at a time."""
    has_return = has_rewarded_step = False
    with contextlib.closing(_read(path, reading)) as parts:
        for name, part in parts:
            if "reward" in reading.fields.declined:
                part = _without_rewards(part)
            has_return |= bool(part.returns.any())
            has_rewarded_step |= bool(part.steps.reward.any())
            yield name, part
    if has_return and not has_rewarded_step:
        reading.note("its rewards all lie on rows that give no step, so each step's reward is 0.")


def _without_rewards(part: Episodes) -> Episodes:
    steps = part.steps._replace(reward=np.zeros_like(part.steps.reward))
    returns = np.zeros_like(part.returns)
    return dataclasses.replace(part, steps=steps, returns=returns, has_rewards=False)


def _refuse_split(reading: Reading) -> None:
    if reading.split not in (None, "all"):
        raise ValueError(
            f"split is {reading.split!r}, but only RLDS and robomimic have splits. Leave it out."
        )


def _read(path: Path, reading: Reading) -> Generator[tuple[str, Episodes], None, None]:
    import h5py

    if path.is_dir():
        yield from _folder(path, reading)
        return
    allowance = Allowance([path])
    if not path.is_file():
        raise ValueError("this is a pipe or a device, and not a file.")
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        _refuse_split(reading)
        # An archive would keep a file of its own open for as long as any column is half read.
        with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
            if names and not any(name.endswith(".npy") for name in names):
                raise ValueError(
                    "this is a ZIP archive with no NumPy arrays. Unpack it, or if it is a "
                    "spreadsheet, save it as CSV."
                )
            file = Npz(archive, allowance)
            rollouts = all(name in file for name in imitation.NAMES)
            yield from imitation.read(file, reading) if rollouts else _table(file, reading)
    elif start.startswith(b"PAR1"):
        _refuse_split(reading)
        with arrow.open_parquet(path, "it") as opened:
            yield from _table(Parquet(opened, allowance), reading, flat=True)
    elif h5py.is_hdf5(path):
        with h5py.File(path, "r") as opened:
            yield from _hdf5(Hdf5(opened, allowance), path, allowance, reading)
    elif start.startswith(metadata.LFS_POINTER):
        raise ValueError("this is a pointer to a file in Git LFS. Fetch it with git lfs pull.")
    elif tfrecord.is_tfrecord(start):
        yield from rlds.read_shards(path.parent, {path.name: 0}, reading)
    else:
        _refuse_split(reading)
        yield from _csv(path, allowance, reading)


def _folder(path: Path, reading: Reading) -> Parts:
    if (path / lerobot_meta.INFO).is_file():
        _refuse_split(reading)
        return lerobot.read(path, reading)
    data = path / "data" if (path / "data").is_dir() else path
    if (data / MAIN_FILE).is_file():
        return _read(data / MAIN_FILE, reading)
    if (path / tfds.INFO).is_file():
        return rlds.read_folder(path, reading)
    if (data / METADATA).is_file():
        _refuse_split(reading)
        reading.fields.allow("obs")
        return minari.read_arrow(data, reading)
    versions = sorted(info.parent for info in path.glob(f"*/{tfds.INFO}"))
    if len(versions) == 1:
        return rlds.read_folder(versions[0], reading)
    if versions:
        raise ValueError(f"it holds {', '.join(v.name for v in versions)}. Pass one of them.")
    raise ValueError(
        f"this is a folder with no {METADATA} of Minari, {lerobot_meta.INFO} of LeRobot or "
        f"{tfds.INFO} of RLDS. To read the files in it, pass those."
    )


def _hdf5(file: Hdf5, path: Path, allowance: Allowance, reading: Reading) -> Parts:
    if "actions" not in file and (demos := minari.episode_names(file.children("data"), "demo_")):
        return robomimic.read(file, demos, reading)
    _refuse_split(reading)
    if minari.episode_names(file, "episode_"):
        reading.fields.allow("obs")
        return minari.read_hdf5(file, path, allowance, reading)
    if "num_episodes" in file and "columns" in file:
        reading.fields.allow()
        return d3rlpy.read(file)
    return _table(file, reading)


def _table(file: Any, reading: Reading, *, flat: bool = False) -> Parts:
    names = roles.find(list(file), reading, file.leaves, flat=flat)
    return table.read(file, names, reading, flat=flat)


def _csv(path: Path, allowance: Allowance, reading: Reading) -> Parts:
    score = functools.partial(roles.score, fields=reading.fields)
    with contextlib.closing(Csv(path, allowance, score)) as file:
        if (
            len(file) < 2
            or "\0" in "".join(file)
            or (not score(list(file)) and "\ufffd" in "".join(file))
        ):
            raise ValueError(_UNKNOWN)
        names = roles.find(list(file), reading, file.leaves, flat=True)
        used = list(dict.fromkeys(name for columns in names.values() for name in columns))
        file.parse(used, [name for role in roles.LABELS for name in names.get(role, [])])
        # Text has no types. One column of whole numbers holds discrete states, or discrete actions.
        for role, also in (("obs", names.get("next_obs", [])), ("action", [])):
            if len(names[role]) == 1:
                file.as_integers(names[role] + also)
        try:
            yield from table.read(file, names, reading, flat=True)
        except BadValue as error:
            line = file.line_of(error.where[0])
            raise ValueError(f"line {line}: {error.name} {error.fault}") from error
