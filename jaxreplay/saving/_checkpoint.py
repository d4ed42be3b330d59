"""Checkpoints: in a folder of their own, or as arrays for a user's."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._buffers.engine import Router
from jaxreplay._buffers.replay import AnyBuffer
from jaxreplay._common.disk import PathLike, local_path
from jaxreplay._common.pytrees import PyTree, is_traced
from jaxreplay.saving import _extras, _folder, _metadata
from jaxreplay.saving._arrays import Streamed, Untiled, local_part
from jaxreplay.saving._cuts import Read, unfolding
from jaxreplay.saving._metadata import Metadata
from jaxreplay.saving._processes import ProcessGroup
from jaxreplay.saving._tables import Fill, SavedTable, Table


def save(path: PathLike, buffer: AnyBuffer, state: PyTree, *, extras: PyTree = None) -> None:
    """Writes a state, or a stack of states from `vmap`, to the folder `path`.

    An earlier checkpoint there is replaced atomically, and a folder with other contents is refused.
    The checkpoint is on disk when this returns, and has no bytes of items that have left.

    Args:
        extras: A pytree of arrays, numbers and strings to save in the same atomic step, such as
            parameters and a key. `saving.load_extras` reads it.
    """
    metadata, arrays = pack(buffer, state)
    write(path, metadata, arrays, extras)


def load(path: PathLike, buffer: AnyBuffer, example: PyTree) -> PyTree:
    """Returns the state saved at `path`. `buffer` and `example` must match the saved ones.

    A `Mixed` takes a tuple with an example for each buffer. A `Sharded` may have another number of
    shards than the saved one, if it has room for the items.

    Raises:
        FileNotFoundError: No save has finished there.
        ValueError: The checkpoint is damaged, newer than this release, or does not match.
    """
    with opened(path) as checkpoint:
        return checkpoint.unpack(buffer, example)


def load_extras(path: PathLike, like: PyTree) -> PyTree:
    """Returns the `extras` saved at `path`, structured as `like`, which may omit some."""
    with _folder.opened(local_path(path)) as folder:
        folder.verify(ProcessGroup.holding(like), "extra")
        return _extras.unpack(folder, like)


def to_arrays(buffer: AnyBuffer, state: PyTree) -> dict[str, Any]:
    """Returns a state in the checkpoint format, as a dict that you can save by other means.

    Unlike the state's own fields, it stays readable in later releases. The items use no extra
    device memory: they are copied to the host, or on a CPU may be shared with the state. So do not
    donate the state until the dict is written.
    """
    metadata, arrays = pack(buffer, state)
    return as_arrays(metadata, arrays)


def from_arrays(arrays: Mapping[str, Any], buffer: AnyBuffer, example: PyTree) -> PyTree:
    """Returns the state that `to_arrays` was given."""
    return Checkpoint.of_arrays(arrays).unpack(buffer, example)


def pack(
    buffer: AnyBuffer, state: PyTree, *, streamed: bool = False
) -> tuple[Metadata, dict[str, Any]]:
    """Returns a state's metadata and arrays, for `write` or `as_arrays`. It copies no items."""
    if is_traced(state):
        raise ValueError("A state cannot be saved in traced code. Return it, and save it then.")
    tables = []
    arrays: dict[str, Any] = {}
    for number, (engine, own_state) in enumerate(_engine_of(buffer).split(state, "state")):
        table, own_arrays = Table(engine).pack(own_state, streamed=streamed)
        tables.append(table)
        arrays |= {f"table{number}_{name}": array for name, array in own_arrays.items()}
    return _metadata.header("checkpoint") | {"tables": tables}, arrays


def write(path: PathLike, metadata: Metadata, arrays: dict[str, Any], extras: PyTree) -> None:
    """Writes what `pack` gave to a folder, with a user's extras."""
    extra_notes, extra_arrays = _extras.pack(extras)
    arrays = arrays | extra_arrays
    metadata = metadata | {"extras": extra_notes} | _metadata.describe_shapes(arrays)
    _folder.write(local_path(path), metadata, arrays)


def as_arrays(metadata: Metadata, arrays: dict[str, Any]) -> dict[str, Any]:
    """Returns what `pack` gave in the form of `to_arrays`. Empty arrays are left out."""
    metadata = metadata | _metadata.describe_shapes(arrays)
    result: dict[str, Any] = {"about": _metadata.encode(metadata).decode()}
    for name, array in arrays.items():
        if array.size:
            result[name] = array.in_memory() if isinstance(array, Untiled | Streamed) else array
    return result


def copy_to_host(buffer: AnyBuffer, state: PyTree, into: PyTree) -> None:
    """Copies a state's items to those storages of the state `into` that are on the host."""
    given = buffer._engine.split(state, "state")
    targets = buffer._engine.split(into, "state")
    for (engine, own_state), (_, own_target) in zip(given, targets, strict=True):
        Table(engine).copy_to_host(own_state, own_target)


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator["Checkpoint"]:
    with _folder.opened(local_path(path)) as folder:
        yield Checkpoint(folder.metadata, folder.open, folder.path, folder.verify)


class Checkpoint(NamedTuple):
    """A checkpoint that can be read, from a folder or from a dict of arrays."""

    metadata: Metadata
    read: Read
    name: object  # It is for errors.
    verify: Callable[[ProcessGroup], None]  # It raises if the arrays are damaged.

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, Any]) -> "Checkpoint":
        metadata = json.loads(str(arrays.get("about", "null")))
        _metadata.check_version(metadata, "checkpoint", "arrays")

        def read(name: str, index: Any) -> np.ndarray:
            shape, dtype = metadata["shapes"][name]
            is_empty = 0 in shape
            if not is_empty and name not in arrays:
                raise ValueError(f'arrays["{name}"] is missing.')
            part = local_part(np.zeros(shape, dtype) if is_empty else arrays[name], index)
            if part is None:
                raise ValueError(
                    f'arrays["{name}"] spans processes, so it must be split as buffer is.'
                )
            return part

        return cls(metadata, read, "arrays", verify=lambda _: None)

    def unpack(self, buffer: AnyBuffer, example: PyTree) -> PyTree:
        """Returns the saved state, with its items on the device."""
        tables = self._checked_tables(buffer, example)
        return buffer._engine.join([table.unpack(saved, own) for table, saved, own in tables])

    def filler(self, buffer: AnyBuffer, example: PyTree) -> Fill:
        """Reads all but the items, and returns a function that streams those into a state."""
        tables = self._checked_tables(buffer, example)
        fills = [table.filler(saved, own) for table, saved, own in tables]
        engine = buffer._engine

        def fill_all(state: PyTree) -> PyTree:
            states = [own_state for _, own_state in engine.split(state, "state")]
            return engine.join([fill(own) for fill, own in zip(fills, states, strict=True)])

        return fill_all

    def _checked_tables(
        self, buffer: AnyBuffer, example: PyTree
    ) -> list[tuple[Table, SavedTable, PyTree]]:
        """Returns each table with its saved form and its example, once all is checked."""
        sources = _engine_of(buffer).split(example, "example")
        num_saved = len(self.metadata["tables"])
        if len(sources) != num_saved:
            raise ValueError(f"{self.name} holds {num_saved} buffers, not {len(sources)}.")
        tables = []
        for number, (engine, own_example) in enumerate(sources):
            table = Table(engine)
            saved = self._saved_table(number)
            table.check(saved, own_example)
            tables.append((table, saved, own_example))
        self.verify(table.processes)  # Only a `Sharded` spans processes, and that has one table.
        return tables

    def _saved_table(self, number: int) -> SavedTable:
        def read(name: str, index: Any) -> Any:
            return self.read(f"table{number}_{name}", index)

        return SavedTable(self.metadata["tables"][number], unfolding(read), self.name)


def _engine_of(buffer: object) -> Router:
    if not isinstance(buffer, AnyBuffer):
        raise ValueError(f"buffer must be a buffer such as jxr.fifo(1000), but is {buffer!r}.")
    return buffer._engine
