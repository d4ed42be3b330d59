"""A table's observations, actions and extras, which are read a block of rows at a time."""

import contextlib
import functools
import math
import operator
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._base.items import field_names
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._fields import listed, nest
from jaxreplay.datasets._files.forward import Forward
from jaxreplay.datasets._formats import d3rlpy, roles
from jaxreplay.datasets._reading import Reading

# From `start` and `stop` to those rows of each role. No call may start before the one before it.
ReadBlock = Callable[[int, int], dict[str, PyTree]]

ROLES = (*roles.VECTORS, "extras")


class Vectors:
    """The columns of `ROLES` in an open file.

    Attributes:
        rows: How many rows each has.
        row_values: How many numbers a row of all of them holds.
    """

    def __init__(self, file: Any, names: roles.Roles, reading: Reading, *, flat: bool) -> None:
        self._file = file
        self._names = {role: names[role] for role in ROLES if role in names}
        self._unread = {role: self._open(role) for role in self._names}
        self._sorted: tuple[dict[str, PyTree], np.ndarray] | None = None
        self.rows = _count_rows(self._unread)
        shapes = [column.shape for column in jax.tree.leaves(self._unread)]
        self.row_values = sum(math.prod(shape[1:]) for shape in shapes)

        if names.keys() & {"d3rlpy_end", "d3rlpy_discrete"} and len(names["action"]) == 1:
            (name,) = names["action"]
            discrete = file[names["d3rlpy_discrete"][0]] if "d3rlpy_discrete" in names else None
            action = d3rlpy.actions(name, _columns.fields(name, file[name], self.rows), discrete)
            self._unread["action"][name] = Forward(action.shape, iter([action]))

        self._scalars = {role for role in roles.VECTORS if flat and self._are_scalars(role)}
        for role in ("obs", "action"):
            if role in self._scalars:
                self._follow_first_file(role, reading)

    def reader(self, wanted: Sequence[str] = ROLES) -> ReadBlock:
        """Returns a function that reads those of these roles that the file has, from row 0."""
        wanted = [role for role in wanted if role in self._names]
        if self._sorted is not None:
            spooled, order = self._sorted
            arrays = {role: spooled[role] for role in wanted}
            return lambda start, stop: jax.tree.map(operator.itemgetter(order[start:stop]), arrays)
        columns = {role: self._unread.pop(role, {}) or self._open(role) for role in wanted}
        return functools.partial(self._read, columns)

    def sort(self, order: np.ndarray, block_rows: int) -> None:
        """Has every later reader give the file's row `order[i]` as row `i`.

        A file can only be read forwards, so its values are copied to temporary files.
        """
        read = self.reader()
        starts = range(0, self.rows, block_rows)
        blocks = (read(start, min(start + block_rows, self.rows)) for start in starts)
        self._sorted = (_spool(blocks, self.rows), order)

    def _open(self, role: str) -> dict[str, PyTree]:
        return {name: self._file.forward(name) for name in self._names[role]}

    def _are_scalars(self, role: str) -> bool:
        columns = self._unread.get(role, {})
        return all(len(column.shape) == 1 and "/" not in name for name, column in columns.items())

    def _follow_first_file(self, role: str, reading: Reading) -> None:
        """Puts a vector's columns in the order that the first file has them in."""
        names = self._names[role]
        parts = [roles.part(name) for name in names]
        if parts == [""]:  # A column such as `obs` does not say what it holds.
            return
        first = reading.vector_columns.setdefault(role, names)
        first_parts = [roles.part(name) for name in first]
        if parts == first_parts:
            return
        if sorted(parts) != sorted(first_parts) or len(set(parts)) < len(parts):
            raise ValueError(
                f"its {role} is {listed(names)}, but that of an earlier file is {listed(first)}. "
                "Give the columns the same names, or pick those that all have with fields."
            )
        places = [parts.index(part) for part in first_parts]
        self._names[role] = [names[place] for place in places]
        if role == "obs" and len(self._names.get("next_obs", ())) == len(names):
            self._names["next_obs"] = [self._names["next_obs"][place] for place in places]

    def _read(self, columns: dict[str, PyTree], start: int, stop: int) -> dict[str, PyTree]:
        block = jax.tree.map(lambda column: column.rows(start, stop), columns)
        with _columns.counting_from(start):
            return {role: self._assemble(role, block[role], stop - start) for role in columns}

    def _assemble(self, role: str, block: dict[str, PyTree], rows: int) -> PyTree:
        """Returns a role's checked columns as one array, or else as a dict."""
        names = self._names[role]
        found = [_columns.fields(name, block[name], rows) for name in names]
        if role in self._scalars and len(found) > 1:
            return _columns.fields(role, np.stack(found, axis=1), rows)
        if role == "next_obs" and len(found) == len(self._names["obs"]):
            return nest("obs", dict(zip(self._names["obs"], found, strict=True)))
        return nest(role, dict(zip(names, found, strict=True)))


def _count_rows(columns: dict[str, dict[str, PyTree]]) -> int:
    """Returns the observations' rows, which every column must have."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tree in (item for named in columns.values() for item in named.items()):
        if not (leaves := jax.tree.leaves(tree)):
            raise ValueError(f"{name} holds no array.")
        shapes |= zip(field_names(tree, name), (leaf.shape for leaf in leaves), strict=True)
    if not (rows := (*next(iter(shapes.values())), 1)[0]):
        raise ValueError(f"{next(iter(columns['obs']))} has no rows.")
    for name, shape in shapes.items():
        _columns.require_rows(name, shape, rows)
    return rows


def _spool(blocks: Iterator[PyTree], rows: int) -> PyTree:
    """Returns the blocks end to end, as arrays that are mapped from temporary files."""
    first = next(blocks)
    with contextlib.ExitStack() as opened:
        files = jax.tree.map(lambda _: opened.enter_context(tempfile.TemporaryFile()), first)
        jax.tree.map(_append, files, first)
        for block in blocks:
            jax.tree.map(_append, files, block)
        return jax.tree.map(functools.partial(_mapped, rows), files, first)


def _append(file: Any, block: np.ndarray) -> None:
    try:
        file.write(block.tobytes())
        file.flush()
    except OSError as error:
        raise ValueError(
            f"its rows are interleaved, and cannot be sorted in {tempfile.gettempdir()} "
            f"({error.strerror}). Set TMPDIR to a folder with room for them."
        ) from error


def _mapped(rows: int, file: Any, like: np.ndarray) -> np.ndarray:
    shape = (rows, *like.shape[1:])
    if not like.size:  # An empty file cannot be mapped.
        return np.empty(shape, like.dtype)
    return np.asarray(np.memmap(file, like.dtype, "r", shape=shape))
