"""Checkpoints: in a folder of their own, or as arrays for a user's."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreplay._base.pytrees import PyTree, is_traced
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay.saving import _about, _extras, _folder
from jaxreplay.saving._about import About
from jaxreplay.saving._arrays import Untiled
from jaxreplay.saving._disk import PathLike, local_path
from jaxreplay.saving._tables import Read, Table
from jaxreplay.saving._team import Team


def save(path: PathLike, buffer: Any, state: PyTree, *, extras: PyTree = None) -> None:
    """Writes a state, or a stack of them from `vmap`, to the folder `path`.

    An earlier checkpoint there is replaced atomically, and any other folder is refused. Once this
    returns, the checkpoint is on the disk.

    Args:
        extras: What else must be saved at the same instant, such as parameters and a key: any
            pytree of arrays, numbers and strings. `saving.load_extras` reads it.
    """
    about, arrays = _pack(buffer, state)
    about["extras"], more = _extras.pack(extras)
    arrays |= more
    _folder.write(local_path(path), about | _about.shapes(arrays), arrays)


def load(path: PathLike, buffer: Any, example: PyTree) -> PyTree:
    """The state that was saved at `path`, by a buffer like this one and with such items.

    A `Mixed` takes a tuple with an example for each buffer. A `Sharded` may have another number of
    shards than the one that saved, if it has the room.

    Raises:
        FileNotFoundError: No save has finished there.
        ValueError: The checkpoint is damaged, newer than this release, or does not match.
    """
    with _folder.opened(local_path(path)) as folder:
        team = _match(folder.about, buffer, example, folder.path)
        folder.verify(team)
        return _unpack(folder.about, buffer, example, folder.open, folder.path)


def load_extras(path: PathLike, like: PyTree) -> PyTree:
    """The `extras` that were saved at `path`, as a pytree like `like`, which may leave some out."""
    with _folder.opened(local_path(path)) as folder:
        folder.verify(Team.holding(like), "extra")
        return _extras.unpack(folder, like)


def to_arrays(buffer: Any, state: PyTree) -> dict[str, Any]:
    """A state in the checkpoint format, to be saved by other means: arrays and one string.

    Unlike the state's own fields, these stay readable in later releases. The items take no more of
    the device's memory: they are shared with the state or copied to the host. So do not donate the
    state until they are written.
    """
    about, arrays = _pack(buffer, state)
    text = _about.encode(about | _about.shapes(arrays)).decode()
    return {"about": text} | {
        name: array.whole() if isinstance(array, Untiled) else array
        for name, array in arrays.items()
        if array.size
    }


def from_arrays(arrays: Mapping[str, Any], buffer: Any, example: PyTree) -> PyTree:
    """The state that `to_arrays` was given."""

    def read(name: str, at: Any) -> np.ndarray:
        shape, dtype = about["shapes"][name]
        if 0 not in shape and name not in arrays:
            raise ValueError(f'arrays["{name}"] is missing.')
        array: Any = np.zeros(shape, dtype) if 0 in shape else arrays[name]
        if not Team.is_shared(array):
            return np.asarray(array)[at]
        for part in array.addressable_shards:
            if at is not ... and part.index[: len(at)] == at:
                return np.asarray(part.data)
        raise ValueError(f'arrays["{name}"] spans processes, so it must be split as buffer is.')

    about = json.loads(str(arrays.get("about", "null")))
    _about.check_version(about, "checkpoint", "arrays")
    _match(about, buffer, example, "arrays")
    return _unpack(about, buffer, example, read, "arrays")


def _tables(buffer: Any, each: PyTree, name: str) -> list[tuple[Table, PyTree]]:
    """Each table of a buffer, with its state or example."""
    if not isinstance(buffer, Mixed):
        return [(Table(buffer), each)]
    if not isinstance(each, list | tuple) or len(each) != len(buffer.buffers):
        raise ValueError(f"For a Mixed, {name} must be a tuple with one for each of its buffers.")
    return list(zip(map(Table, buffer.buffers), each, strict=True))


def _pack(buffer: Any, state: PyTree) -> tuple[About, dict[str, Any]]:
    if is_traced(state):
        raise ValueError("A state cannot be saved in traced code. Return it, and save it then.")
    about: About = _about.header("checkpoint") | {"tables": []}
    arrays: dict[str, Any] = {}
    for i, (table, one) in enumerate(_tables(buffer, state, "state")):
        told, own = table.pack(one)
        about["tables"].append(told)
        arrays |= {f"table{i}_{name}": array for name, array in own.items()}
    return about, arrays


def _match(about: About, buffer: Any, example: PyTree, source: Any) -> Team:
    tables = _tables(buffer, example, "example")
    if len(tables) != len(about["tables"]):
        raise ValueError(f"{source} holds {len(about['tables'])} buffers, not {len(tables)}.")
    for (table, one), told in zip(tables, about["tables"], strict=True):
        table.check(told, one, source)
    return table.team


def _unpack(about: About, buffer: Any, example: PyTree, read: Read, source: Any) -> PyTree:
    def within(i: int) -> Read:
        return lambda name, at: read(f"table{i}_{name}", at)

    states = tuple(
        table.unpack(about["tables"][i], one, within(i), source)
        for i, (table, one) in enumerate(_tables(buffer, example, "example"))
    )
    return states if isinstance(buffer, Mixed) else states[0]
