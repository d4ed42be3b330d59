"""The folder in which Minari looks for data sets. One wrong name there breaks its whole list."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_NAMESPACE_FILE = "namespace_metadata.json"
_NAME_WITH_VERSION = r"[-\w]+-v(0|[1-9][0-9]*)"


class Location(NamedTuple):
    """What Minari calls a data set, and the folders of the namespaces that it lies in."""

    dataset_id: str
    namespaces: list[Path]


def locate(path: Path) -> Location:
    """Returns the location of a data set at `path`. Raises if Minari would look there and fail."""
    found = _find_root(path)
    if found is None:
        return Location(_with_version(path.resolve().name), namespaces=[])
    root, names = found

    namespaces = [root.joinpath(*names[:depth]) for depth in range(1, len(names))]
    for folder in namespaces:
        # Minari takes any folder that has a `data` for a data set, and looks no deeper.
        if (folder / "data").exists():
            outer_id = folder.relative_to(root).as_posix()
            raise ValueError(
                f"{path} lies inside the Minari data set {outer_id}, where Minari "
                f"would not list it. Use {root / _with_version(names[-1])}."
            )
    valid_names = _nearest_valid_names(names)
    if valid_names != names:
        raise ValueError(
            f"{path} is among Minari's data sets, but is not named like (namespace/)name-v0, so "
            f"Minari could not list it. Use {root.joinpath(*valid_names)}."
        )
    return Location("/".join(names), namespaces)


def mark_namespaces(location: Location) -> None:
    """Writes the file by which Minari knows a namespace, where there is none."""
    for folder in location.namespaces:
        if not (folder / _NAMESPACE_FILE).exists():
            (folder / _NAMESPACE_FILE).write_text("{}")


def _find_root(path: Path) -> tuple[Path, tuple[str, ...]] | None:
    """Returns the root that `path` lies in, and the names below it. Either may be behind a link."""
    # The default counts even while the variable is set, since the next program may not set it.
    roots = [os.environ.get("MINARI_DATASETS_PATH"), os.path.expanduser("~/.minari/datasets")]
    for root in filter(None, roots):
        for absolute_path in (Path(os.path.abspath(path)), path.resolve()):
            for folder in (absolute_path, *absolute_path.parents):
                if os.path.realpath(folder) == os.path.realpath(root):
                    return folder, absolute_path.relative_to(folder).parts
    return None


def _nearest_valid_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the nearest names that make an id, which are the given ones if those do."""
    namespaces = [_with_valid_characters(name) for name in names[:-1]]
    namespaces = ["data_" if name == "data" else name for name in namespaces]
    if len("/".join(namespaces)) == 1:  # A namespace needs two characters.
        namespaces[0] += "_"
    name = names[-1] if names else "name"
    return (*namespaces, _with_version(name))


def _with_version(name: str) -> str:
    """Returns a valid name for a data set, which ends in a version such as `-v0`."""
    name = _with_valid_characters(name)
    return name if re.fullmatch(_NAME_WITH_VERSION, name) else f"{name}-v0"


def _with_valid_characters(name: str) -> str:
    return re.sub(r"[^-\w]", "_", name)
