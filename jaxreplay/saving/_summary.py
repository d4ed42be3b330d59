"""What a checkpoint or a journal holds, for people."""

from pathlib import Path
from typing import Any

from jaxreplay._base.count import words_to_int64
from jaxreplay._base.stats import STAT_NAMES
from jaxreplay._common.disk import PathLike, local_path
from jaxreplay.saving import _folder, _metadata
from jaxreplay.saving._folder import Folder
from jaxreplay.saving._history import History
from jaxreplay.saving._metadata import Metadata
from jaxreplay.saving._processes import ProcessGroup


def summary(path: PathLike) -> dict[str, Any]:
    """Verifies a checkpoint or a journal, and returns a description as a dict of JSON values.

    The keys are `format`, `version`, `bytes` and `buffers`, a list with each buffer's `settings`,
    `fields`, `size` and `counts`. Sizes and counts are summed over buckets and any `stack`. A
    checkpoint also has the names of its `extras`, and a journal has `appends` and `records`.
    """
    path = local_path(path)
    return _journal_summary(path) if path.is_file() else _checkpoint_summary(path)


def _checkpoint_summary(path: Path) -> Metadata:
    with _folder.opened(path) as folder:
        folder.verify(ProcessGroup())
        metadata = folder.metadata
        return {
            "format": metadata["format"],
            "version": metadata["version"],
            "bytes": sum(size for size, _ in metadata["files"].values()),
            "buffers": [
                _table_summary(folder, number) for number in range(len(metadata["tables"]))
            ],
            "extras": sorted({name.partition("/")[0] for name in metadata["extras"]}),
        }


def _journal_summary(path: Path) -> Metadata:
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    with open(path, "rb") as file:
        history = History(file, path)
    counts = dict(zip(STAT_NAMES, history.tally["counts"].tolist(), strict=True))
    return {
        "format": "jaxreplay-journal",
        "version": (history.metadata or _metadata.header("journal"))["version"],
        "bytes": history.end,
        "buffers": [_buffer_summary(history.metadata, counts)] if history.metadata else [],
        "appends": history.appends,
        "records": history.records,
    }


def _table_summary(folder: Folder, number: int) -> Metadata:
    metadata = folder.metadata["tables"][number]
    settings = metadata["buffer"]

    def total(name: str, *shape: int) -> Any:
        """Returns a saved array of counts with this shape, summed over the stack."""
        counts = words_to_int64(folder.read(f"table{number}_{name}"))
        return counts.reshape(-1, *shape).sum(0).tolist()

    counts = dict(zip(STAT_NAMES, total("counts", len(STAT_NAMES)), strict=True))
    if "num_buckets" in settings:
        counts["refused_invalid"] += total("strays")
    if "group_size" in settings:
        counts["open_rows"] = int(folder.read(f"table{number}_open_size").sum())
        counts["dropped_rows"], counts["invalid_rows"] = total("lost_rows", 2)
    if "view" in settings:
        counts["cuts"] = total("cuts")
    return _buffer_summary(metadata, counts) | {"stack": metadata["stack"]}


def _buffer_summary(metadata: Metadata, counts: dict[str, int]) -> Metadata:
    return {
        "settings": metadata["buffer"],
        "fields": {field["name"]: _metadata.field_type(field) for field in metadata["items"]},
        "size": counts["added"] - counts["displaced"] - counts["evicted"] - counts["popped"],
        "counts": counts,
    }
