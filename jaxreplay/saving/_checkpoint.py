"""Checkpoints: in a folder of their own, or as arrays for a user's."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._common.disk import PathLike, local_path
from jaxreplay._common.pytrees import PyTree, is_traced
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay.saving import _about, _extras, _folder
from jaxreplay.saving._about import About
from jaxreplay.saving._arrays import Streamed, Untiled, local_part
from jaxreplay.saving._cuts import Read, unfolding
from jaxreplay.saving._tables import Fill, Table
from jaxreplay.saving._team import Team


def save(path: PathLike, buffer: Any, state: PyTree, *, extras: PyTree = None) -> None:
    """Writes a state, or a stack of states from `vmap`, to the folder `path`.

    An earlier checkpoint there is replaced atomically, and a folder with other contents is refused.
    The checkpoint is on disk when this returns, and has no bytes of items that have left.

    Args:
        extras: A pytree of arrays, numbers and strings to save in the same atomic step, such as
            parameters and a key. `saving.load_extras` reads it.
    """
    write(path, *pack(buffer, state), extras)


def load(path: PathLike, buffer: Any, example: PyTree) -> PyTree:
    """Returns the state saved at `path`. `buffer` and `example` must match the saved ones.

    A `Mixed` takes a tuple with an example for each buffer. A `Sharded` may have another number of
    shards than the saved one, if it has room for the items.

    Raises:
        FileNotFoundError: No save has finished there.
        ValueError: The checkpoint is damaged, newer than this release, or does not match.
    """
    with opened(path) as source:
        return source.unpack(buffer, example)


def load_extras(path: PathLike, like: PyTree) -> PyTree:
    """Returns the `extras` saved at `path`, structured as `like`, which may omit some."""
    with _folder.opened(local_path(path)) as folder:
        folder.verify(Team.holding(like), "extra")
        return _extras.unpack(folder, like)


def to_arrays(buffer: Any, state: PyTree) -> dict[str, Any]:
    """Returns a state in the checkpoint format, as a dict that you can save by other means.

    Unlike the state's own fields, it stays readable in later releases. The items use no extra
    device memory: they are copied to the host, or on a CPU may be shared with the state. So do not
    donate the state until the dict is written.
    """
    return as_arrays(*pack(buffer, state))


def from_arrays(arrays: Mapping[str, Any], buffer: Any, example: PyTree) -> PyTree:
    """Returns the state that `to_arrays` was given."""
    return Source.of(arrays).unpack(buffer, example)


def write(path: PathLike, about: About, arrays: dict[str, Any], extras: PyTree) -> None:
    notes, more = _extras.pack(extras)
    arrays = arrays | more
    _folder.write(local_path(path), about | {"extras": notes} | _about.shapes(arrays), arrays)


def as_arrays(about: About, arrays: dict[str, Any]) -> dict[str, Any]:
    return {"about": _about.encode(about | _about.shapes(arrays)).decode()} | {
        name: array.whole() if isinstance(array, Untiled | Streamed) else array
        for name, array in arrays.items()
        if array.size
    }


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator["Source"]:
    with _folder.opened(local_path(path)) as folder:
        yield Source(folder.about, folder.open, folder.path, folder.verify)


class Source(NamedTuple):
    """A checkpoint that can be read."""

    about: About
    read: Read
    name: Any  # for errors
    verify: Callable[[Team], None]

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Source":
        def read(name: str, at: Any) -> np.ndarray:
            shape, dtype = about["shapes"][name]
            if 0 not in shape and name not in arrays:
                raise ValueError(f'arrays["{name}"] is missing.')
            array: Any = np.zeros(shape, dtype) if 0 in shape else arrays[name]
            part = local_part(array, at)
            if part is None:
                raise ValueError(
                    f'arrays["{name}"] spans processes, so it must be split as buffer is.'
                )
            return part

        about = json.loads(str(arrays.get("about", "null")))
        _about.check_version(about, "checkpoint", "arrays")
        return cls(about, read, "arrays", lambda _: None)

    def unpack(self, buffer: Any, example: PyTree) -> PyTree:
        states = tuple(table.unpack(*given) for table, given in self._matched(buffer, example))
        return states if isinstance(buffer, Mixed) else states[0]

    def filler(self, buffer: Any, example: PyTree) -> Fill:
        """Reads all but the items, and returns a function that streams them into a state."""
        fills = [table.filler(*given) for table, given in self._matched(buffer, example)]

        def fill_sources(states: PyTree) -> PyTree:
            return tuple(fill(state) for fill, state in zip(fills, states, strict=True))

        return fill_sources if isinstance(buffer, Mixed) else fills[0]

    def _matched(self, buffer: Any, example: PyTree) -> list[tuple[Table, Any]]:
        """Each table with the arguments of its `unpack`, once all is checked and verified."""

        def within(i: int) -> Read:
            return unfolding(lambda name, at: self.read(f"table{i}_{name}", at))

        tables, told = _tables(buffer, example, "example"), self.about["tables"]
        if len(tables) != len(told):
            raise ValueError(f"{self.name} holds {len(told)} buffers, not {len(tables)}.")
        for (table, one), about in zip(tables, told, strict=True):
            table.check(about, one, self.name)
        self.verify(table.team)
        return [(t, (told[i], one, within(i), self.name)) for i, (t, one) in enumerate(tables)]


def _tables(buffer: Any, each: PyTree, name: str) -> list[tuple[Table, PyTree]]:
    """Each table of a buffer, with its state or example."""
    if not isinstance(buffer, Mixed):
        return [(Table(buffer), each)]
    if not isinstance(each, list | tuple) or len(each) != len(buffer.buffers):
        raise ValueError(f"For a Mixed, {name} must be a tuple with one for each of its buffers.")
    return list(zip(map(Table, buffer.buffers), each, strict=True))


def copy_to_host(buffer: Any, state: PyTree, into: PyTree) -> None:
    """Copies a state's items to those storages of the state `into` that are on the host."""
    pairs = zip(_tables(buffer, state, "state"), _tables(buffer, into, "state"), strict=True)
    for (table, given), (_, own) in pairs:
        table.copy_to_host(given, own)


def pack(buffer: Any, state: PyTree, *, streamed: bool = False) -> tuple[About, dict[str, Any]]:
    if is_traced(state):
        raise ValueError("A state cannot be saved in traced code. Return it, and save it then.")
    about: About = _about.header("checkpoint") | {"tables": []}
    arrays: dict[str, Any] = {}
    for i, (table, one) in enumerate(_tables(buffer, state, "state")):
        told, own = table.pack(one, streamed)
        about["tables"].append(told)
        arrays |= {f"table{i}_{name}": array for name, array in own.items()}
    return about, arrays
