"""What a checkpoint or a journal holds, for people."""

from typing import Any

from jaxreplay._base.stats import NAMES, whole
from jaxreplay._common.disk import PathLike, local_path
from jaxreplay.saving import _about, _folder
from jaxreplay.saving._about import About
from jaxreplay.saving._folder import Folder
from jaxreplay.saving._history import History
from jaxreplay.saving._team import Team


def summary(path: PathLike) -> dict[str, Any]:
    """Verifies a checkpoint or a journal, and returns a description as a dict of JSON values.

    The keys are `format`, `version`, `bytes` and `buffers`, a list with each buffer's `settings`,
    `fields`, `size` and `counts`. Sizes and counts are summed over buckets and any `stack`. A
    checkpoint also has the names of its `extras`, and a journal has `appends` and `records`.
    """
    path = local_path(path)
    if not path.is_file():
        with _folder.opened(path) as folder:
            folder.verify(Team())
            about = folder.about
            return {
                "format": about["format"],
                "version": about["version"],
                "bytes": sum(size for size, _ in about["files"].values()),
                "buffers": [_table(folder, i) for i in range(len(about["tables"]))],
                "extras": sorted({name.partition("/")[0] for name in about["extras"]}),
            }
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    with open(path, "rb") as file:
        history = History(file, path)
    counts = dict(zip(NAMES, history.tally["counts"].tolist(), strict=True))
    return {
        "format": "jaxreplay-journal",
        "version": (history.about or _about.header("journal"))["version"],
        "bytes": history.end,
        "buffers": [_buffer(history.about, counts)] if history.about else [],
        "appends": history.appends,
        "records": history.records,
    }


def _table(folder: Folder, number: int) -> About:
    about = folder.about["tables"][number]
    settings = about["buffer"]

    def total(name: str, *shape: int) -> Any:
        return whole(folder.read(f"table{number}_{name}")).reshape(-1, *shape).sum(0).tolist()

    counts = dict(zip(NAMES, total("counts", len(NAMES)), strict=True))
    if "num_buckets" in settings:
        counts["refused_invalid"] += total("strays")
    if "group_size" in settings:
        counts["open_rows"] = int(folder.read(f"table{number}_open_size").sum())
        counts["dropped_rows"], counts["invalid_rows"] = total("lost_rows", 2)
    if "view" in settings:
        counts["cuts"] = total("cuts")
    return _buffer(about, counts) | {"stack": about["stack"]}


def _buffer(about: About, counts: dict[str, int]) -> About:
    return {
        "settings": about["buffer"],
        "fields": {field["name"]: _about.type_of(field) for field in about["items"]},
        "size": counts["added"] - counts["displaced"] - counts["evicted"] - counts["popped"],
        "counts": counts,
    }
