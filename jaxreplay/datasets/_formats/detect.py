"""Tells a data set's format from its contents, and keeps its file open while it is read."""

import contextlib
import dataclasses
import functools
import zipfile
from collections.abc import Generator
from pathlib import Path

import jax
import numpy as np

from jaxreplay.datasets._columns import BadValue
from jaxreplay.datasets._context import Parts, ReadContext
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._fields import all_columns
from jaxreplay.datasets._files import arrow, metadata, tfrecord
from jaxreplay.datasets._files.column_file import ColumnFile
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
    splits,
    table,
    table_roles,
    tfds,
)
from jaxreplay.datasets._frames import holds_images
from jaxreplay.datasets._minari_layout import MAIN_FILE, METADATA_FILE
from jaxreplay.datasets._size_limit import SizeLimit

_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")  # The second is that of an empty archive.
_PARQUET_SIGNATURE = b"PAR1"
_SIGNATURE_BYTES = 64  # So many bytes tell any of the formats.


def read(path: Path, context: ReadContext) -> Generator[tuple[str, Episodes], None, None]:
    """Yields the episodes of a file or folder of any format, a few at a time."""
    has_nonzero_return = False
    has_rewarded_step = False
    has_image = False
    with contextlib.closing(_read_any_format(path, context)) as parts:
        for name, part in parts:
            if "reward" in context.fields.excluded:
                part = _without_rewards(part)
            has_image |= any(map(holds_images, jax.tree.leaves(part.steps)))
            part = dataclasses.replace(part, steps=context.frames.apply(part.steps))
            has_nonzero_return |= bool(part.returns.any())
            has_rewarded_step |= bool(part.steps.reward.any())
            yield name, part
    if has_nonzero_return and not has_rewarded_step:
        context.note("its rewards all lie on rows that give no step, so each step's reward is 0.")
    if context.frames.size and not has_image:
        context.note("none of the fields that are read is an image, so image_size does nothing.")


def _without_rewards(part: Episodes) -> Episodes:
    steps = part.steps._replace(reward=np.zeros_like(part.steps.reward))
    returns = np.zeros_like(part.returns)
    return dataclasses.replace(part, steps=steps, returns=returns, has_rewards=False)


def _read_any_format(
    path: Path, context: ReadContext
) -> Generator[tuple[str, Episodes], None, None]:
    import h5py

    if path.is_dir():
        yield from _read_folder(path, context)
        return
    size_limit = SizeLimit([path])  # This raises if there is no such file.
    if not path.is_file():
        raise ValueError("this is a pipe or a device, and not a file.")
    with path.open("rb") as stream:
        start = stream.read(_SIGNATURE_BYTES)

    if start.startswith(_ZIP_SIGNATURES):
        yield from _read_npz(path, size_limit, context)
    elif start.startswith(_PARQUET_SIGNATURE):
        yield from _read_parquet(path, size_limit, context)
    elif h5py.is_hdf5(path):
        with h5py.File(path, "r") as opened:
            yield from _read_hdf5(Hdf5(opened, size_limit), path, size_limit, context)
    elif start.startswith(metadata.LFS_POINTER):
        raise ValueError("this is a pointer to a file in Git LFS. Fetch it with git lfs pull.")
    elif tfrecord.starts_with_record(start):
        yield from rlds.read_shard(path, context)
    else:
        yield from _read_csv(path, size_limit, context)


def _read_folder(path: Path, context: ReadContext) -> Parts:
    if (path / lerobot_meta.INFO_FILE).is_file():
        splits.require_none_chosen(context)
        return lerobot.read(path, context)
    minari_data = path / "data" if (path / "data").is_dir() else path
    if (minari_data / MAIN_FILE).is_file():
        return _read_any_format(minari_data / MAIN_FILE, context)
    if (path / tfds.INFO_FILE).is_file():
        return rlds.read_folder(path, context)
    if (minari_data / METADATA_FILE).is_file():
        splits.require_none_chosen(context)
        return minari.read_arrow(minari_data, context)

    # TFDS keeps each version of a data set in a folder of its own.
    versions = sorted(info.parent for info in path.glob(f"*/{tfds.INFO_FILE}"))
    if len(versions) == 1:
        return rlds.read_folder(versions[0], context)
    if versions:
        names = ", ".join(version.name for version in versions)
        raise ValueError(f"it holds {names}. Pass one of them.")
    raise ValueError(
        f"this is a folder with no {METADATA_FILE} of Minari, {lerobot_meta.INFO_FILE} of LeRobot "
        f"or {tfds.INFO_FILE} of RLDS. To read the files in it, pass those."
    )


def _read_hdf5(file: Hdf5, path: Path, size_limit: SizeLimit, context: ReadContext) -> Parts:
    if "actions" not in file:
        demos = minari.numbered_names(file.children("data"), "demo_")
        if demos:
            return robomimic.read(file, demos, context)
    splits.require_none_chosen(context)
    if minari.numbered_names(file, "episode_"):
        return minari.read_hdf5(file, path, size_limit, context)
    if "num_episodes" in file and "columns" in file:
        return d3rlpy.read(file, context)
    return _read_table(file, context, is_flat=False)


def _read_npz(path: Path, size_limit: SizeLimit, context: ReadContext) -> Parts:
    splits.require_none_chosen(context)
    # An archive would keep a file of its own open for as long as any column is half read.
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if names and not any(name.endswith(".npy") for name in names):
            raise ValueError(
                "this is a ZIP archive with no NumPy arrays. Unpack it, or if it is a "
                "spreadsheet, save it as CSV."
            )
        file = Npz(archive, size_limit)
        if all(name in file for name in imitation.REQUIRED_ARRAYS):
            yield from imitation.read(file, context)
        else:
            yield from _read_table(file, context, is_flat=False)


def _read_parquet(path: Path, size_limit: SizeLimit, context: ReadContext) -> Parts:
    splits.require_none_chosen(context)
    with arrow.open_parquet(path, "it") as opened:
        yield from _read_table(Parquet(opened, size_limit), context, is_flat=True)


def _read_table(file: ColumnFile, context: ReadContext, *, is_flat: bool) -> Parts:
    roles = table_roles.find(file, context, is_flat=is_flat)
    return table.read(file, roles, context, is_flat=is_flat)


def _read_csv(path: Path, size_limit: SizeLimit, context: ReadContext) -> Parts:
    splits.require_none_chosen(context)
    score = functools.partial(table_roles.score_header, fields=context.fields)
    with contextlib.closing(Csv(path, size_limit, score)) as file:
        header = list(file)
        _require_text_header(header, score(header))
        roles = table_roles.find(file, context, is_flat=True)
        labels = [name for role in table_roles.LABEL_ROLES for name in roles.get(role, [])]
        file.parse(all_columns(roles), labels, roles.get("extras", []))

        # Text has no types. One column of whole numbers holds discrete states, or discrete actions.
        if len(roles["obs"]) == 1:
            file.use_integers_if_discrete(roles["obs"] + roles.get("next_obs", []))
        if len(roles["action"]) == 1:
            file.use_integers_if_discrete(roles["action"])
        try:
            yield from table.read(file, roles, context, is_flat=True)
        except BadValue as error:
            line = file.line_of(error.index[0])
            raise ValueError(f"line {line}: {error.name} {error.problem}") from error


def _require_text_header(header: list[str], score: int) -> None:
    """Raises if the best header of a file that is of no other format shows it to be no CSV."""
    text = "".join(header)
    is_binary = "\0" in text or (not score and "\N{REPLACEMENT CHARACTER}" in text)
    if len(header) < 2 or is_binary:
        raise ValueError(
            "this is not an HDF5, NPZ, Parquet or TFRecord file, nor CSV in UTF-8 with a header. "
            "If it is a table, save it so."
        )
