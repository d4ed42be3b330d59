"""Reads a table's observations, actions and extras, a block of rows at a time."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import jax
import numpy as np

from jaxreplay._base.items import field_names
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import Roles, nest
from jaxreplay.datasets._files.column_file import ColumnFile
from jaxreplay.datasets._files.row_reader import RowReader
from jaxreplay.datasets._formats import d3rlpy
from jaxreplay.datasets._formats.table_roles import VECTOR_ROLES, component
from jaxreplay.datasets._messages import format_names

Block = dict[str, PyTree]  # Some rows of each role, as a `Step` has them.
# It returns the rows from `start` to `stop`. No call may start before the one before it.
ReadBlock = Callable[[int, int], Block]
_OpenColumns = dict[str, PyTree]  # One role's columns by name, with a `RowReader` for each array.

_ROLES = (*VECTOR_ROLES, "extras")


class _Sorted(NamedTuple):
    """A copy of all rows in temporary files, and the order in which to read them."""

    arrays: Block
    order: np.ndarray


class Vectors:
    """The columns of an open file that may be too large for the memory.

    Attributes:
        rows: How many rows each has.
        values_per_row: How many numbers a row of all of them holds.
    """

    def __init__(
        self, file: ColumnFile, roles: Roles, context: ReadContext, *, is_flat: bool
    ) -> None:
        self._file = file
        self._texts = context.texts
        self._roles = {role: roles[role] for role in _ROLES if role in roles}
        self._sorted: _Sorted | None = None

        # The columns are opened here for their shapes, and the first reader takes them over.
        self._unread = {role: self._open(role) for role in self._roles}
        self.rows = _count_rows(self._unread)
        shapes = [column.shape for column in jax.tree.leaves(self._unread)]
        self.values_per_row = sum(math.prod(shape[1:]) for shape in shapes)

        if roles.keys() & {"d3rlpy_end", "d3rlpy_discrete"} and len(roles["action"]) == 1:
            self._convert_d3rlpy_actions(roles)

        # These roles have a column for each component of a vector.
        self._spread_roles = {role for role in VECTOR_ROLES if is_flat and self._is_spread(role)}
        for role in ("obs", "action"):
            if role in self._spread_roles:
                self._order_as_in_first_file(role, context)

    def reader(self, roles: Sequence[str] = _ROLES) -> ReadBlock:
        """Returns a function that reads those of these roles that the file has, from row 0."""
        roles = [role for role in roles if role in self._roles]
        if self._sorted is not None:
            arrays = {role: self._sorted.arrays[role] for role in roles}
            order = self._sorted.order
            return lambda start, stop: _columns.take_rows(arrays, order[start:stop])
        columns = {role: self._unread.pop(role, {}) or self._open(role) for role in roles}
        return functools.partial(self._read_block, columns)

    def sort(self, order: np.ndarray, block_rows: int) -> None:
        """Has every later reader give the file's row `order[i]` as row `i`.

        A file can only be read forwards, so its values are copied to temporary files.
        """
        read_block = self.reader()
        starts = range(0, self.rows, block_rows)
        blocks = (read_block(start, min(start + block_rows, self.rows)) for start in starts)
        self._sorted = _Sorted(_copy_to_temporary_files(blocks, self.rows), order)

    def _open(self, role: str) -> _OpenColumns:
        return {name: self._file.row_reader(name) for name in self._roles[role]}

    def _convert_d3rlpy_actions(self, roles: Roles) -> None:
        """Reads all actions at once, since only all of them show whether they are discrete."""
        (name,) = roles["action"]
        is_discrete = None
        if "d3rlpy_discrete" in roles:
            is_discrete = self._file[roles["d3rlpy_discrete"][0]]
        logged = _columns.as_arrays(name, self._file[name], self.rows)
        action = d3rlpy.convert_actions(name, logged, is_discrete)
        self._unread["action"][name] = RowReader(action.shape, iter([action]))

    def _is_spread(self, role: str) -> bool:
        """Returns whether each of a role's columns has one number a row, and is in no struct."""
        columns = self._unread.get(role, {})
        return all(len(column.shape) == 1 and "/" not in name for name, column in columns.items())

    def _order_as_in_first_file(self, role: str, context: ReadContext) -> None:
        """Puts a vector's columns in the order that the first file has them in."""
        names = self._roles[role]
        components = [component(name) for name in names]
        if components == [""]:  # A column such as `obs` does not say what it holds.
            return
        first_names = context.vector_columns.setdefault(role, names)
        first_components = [component(name) for name in first_names]
        if components == first_components:
            return
        are_distinct = len(set(components)) == len(components)
        if sorted(components) != sorted(first_components) or not are_distinct:
            raise ValueError(
                f"its {role} is {format_names(names)}, but that of an earlier file is "
                f"{format_names(first_names)}. Give the columns the same names, or pick those that "
                "all have with fields."
            )
        order = [components.index(each) for each in first_components]
        self._roles[role] = [names[i] for i in order]
        next_names = self._roles.get("next_obs", [])
        if role == "obs" and len(next_names) == len(names):
            self._roles["next_obs"] = [next_names[i] for i in order]

    def _read_block(self, columns: dict[str, _OpenColumns], start: int, stop: int) -> Block:
        values = jax.tree.map(lambda column: column.read(start, stop), columns)
        with _columns.row_offset(start):
            return {role: self._assemble(role, values[role], stop - start) for role in columns}

    def _assemble(self, role: str, values: dict[str, PyTree], rows: int) -> PyTree:
        """Returns a role's checked columns as one array, or else as a dict."""
        names = self._roles[role]
        if role == "extras":
            values = self._texts.encode(values)
        columns = [_columns.as_arrays(name, values[name], rows) for name in names]
        if role in self._spread_roles and len(columns) > 1:
            return _columns.as_arrays(role, np.stack(columns, axis=1), rows)
        if role == "next_obs" and len(columns) == len(self._roles["obs"]):
            return nest("obs", dict(zip(self._roles["obs"], columns, strict=True)))
        return nest(role, dict(zip(names, columns, strict=True)))


def _count_rows(columns_by_role: dict[str, _OpenColumns]) -> int:
    """Returns the observations' rows, and raises unless every column has as many."""
    shapes: dict[str, tuple[int, ...]] = {}
    for columns in columns_by_role.values():
        for name, column in columns.items():
            leaves = jax.tree.leaves(column)
            if not leaves:
                raise ValueError(f"{name} holds no array.")
            for leaf_name, leaf in zip(field_names(column, name), leaves, strict=True):
                shapes[leaf_name] = leaf.shape

    rows = _columns.rows_of_shape(next(iter(shapes.values())))  # The observations come first.
    if not rows:
        raise ValueError(f"{next(iter(columns_by_role['obs']))} has no rows.")
    for name, shape in shapes.items():
        _columns.require_rows(name, shape, rows)
    return rows


def _copy_to_temporary_files(blocks: Iterator[Block], rows: int) -> Block:
    """Returns the blocks end to end, as arrays that are mapped from temporary files."""
    first_block = next(blocks)
    with contextlib.ExitStack() as stack:
        files = jax.tree.map(lambda _: stack.enter_context(tempfile.TemporaryFile()), first_block)
        jax.tree.map(_append, files, first_block)
        for block in blocks:
            jax.tree.map(_append, files, block)
        return jax.tree.map(functools.partial(_map_file, rows), files, first_block)


def _append(file: IO[bytes], values: np.ndarray) -> None:
    try:
        file.write(values.tobytes())
        file.flush()
    except OSError as error:
        raise ValueError(
            f"its rows are interleaved, and cannot be sorted in {tempfile.gettempdir()} "
            f"({error.strerror}). Set TMPDIR to a folder with room for them."
        ) from error


def _map_file(rows: int, file: IO[bytes], first_rows: np.ndarray) -> np.ndarray:
    """Returns the array in a file that starts with `first_rows`, without reading it."""
    shape = (rows, *first_rows.shape[1:])
    if not first_rows.size:  # An empty file cannot be mapped.
        return np.empty(shape, first_rows.dtype)
    return np.asarray(np.memmap(file, first_rows.dtype, "r", shape=shape))
