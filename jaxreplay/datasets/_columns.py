"""Checks and converts logged columns. Each function takes the column's name, for its errors."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxreplay._base.items import field_names
from jaxreplay._base.matching import observations_match
from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _frames

NUMBER_KINDS = "biuf"  # The values of `dtype.kind` for bools, integers and floats.


class BadValue(ValueError):
    """An error about one value in a column.

    It keeps the index apart from the text, so that a reader can turn a row of a block into a row of
    the file, or into a line.
    """

    def __init__(self, name: str, index: tuple[int, ...], problem: str) -> None:
        super().__init__(name, index, problem)
        self.name = name
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.name}[{', '.join(map(str, self.index))}] {self.problem}"


@contextlib.contextmanager
def row_offset(first_row: int) -> Iterator[None]:
    """Adds `first_row` to the row of a `BadValue`, so that errors name the file's own rows."""
    try:
        yield
    except BadValue as error:
        row, *within_row = error.index
        raise BadValue(error.name, (first_row + row, *within_row), error.problem) from None


def require(name: str, column: np.ndarray, holds: np.ndarray, rule: str) -> None:
    """Raises a `BadValue` for the first value of `column` where `holds` is false."""
    if not holds.all():
        index = np.unravel_index(np.argmin(holds), holds.shape)
        raise BadValue(name, tuple(map(int, index)), f"is {column[index]}, but {rule}.")


def require_rows(name: str, shape: tuple[int, ...], rows: int) -> None:
    """Raises unless the first axis of `shape` is `rows`."""
    if shape[:1] != (rows,):
        raise ValueError(f"{name} has shape {shape}, but it needs {rows} rows.")


def rows_of_shape(shape: tuple[int, ...]) -> int:
    """Returns the length of the first axis. A scalar counts as one row."""
    return shape[0] if shape else 1


def count_rows(name: str, columns: PyTree) -> int:
    """Returns the rows of the first array in a pytree, and raises if there are none."""
    leaves = jax.tree.leaves(columns, is_leaf=_is_list)
    rows = rows_of_shape(as_numbers(name, leaves[0]).shape) if leaves else 0
    if rows == 0:
        raise ValueError(f"{name} has no rows.")
    return rows


def as_numbers(name: str, values: ArrayLike) -> np.ndarray:
    """Returns the values as an array, and raises unless they are numbers of one shape."""
    try:
        column = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different shapes.") from None
    if column.dtype.kind not in NUMBER_KINDS:
        raise ValueError(f"{name} must hold numbers, but its type is {column.dtype}.")
    return column


def as_dtype(name: str, column: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Returns the column in `dtype`, and raises for a value that is not finite or does not fit."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = column.astype(dtype, copy=False)
    if result.dtype.kind == "f":
        require(name, column, np.isfinite(result), f"values must be finite in {result.dtype}")
    elif result is not column:
        require(name, column, result == column, f"values must be whole and fit {result.dtype}")
    return result


def as_arrays(name: str, columns: PyTree, rows: int) -> PyTree:
    """Returns an array or a pytree of them, each [rows, ...], in the dtypes that JAX stores."""

    def as_array(leaf_name: str, leaf: ArrayLike) -> np.ndarray:
        column = as_numbers(leaf_name, leaf)
        require_rows(leaf_name, column.shape, rows)
        native_dtype = column.dtype.newbyteorder("=")
        return as_dtype(leaf_name, column, jax.dtypes.canonicalize_dtype(native_dtype))

    placeholders = jax.tree.map(lambda _: 0, columns, is_leaf=_is_list)
    if not jax.tree.leaves(placeholders):
        raise ValueError(f"{name} holds no array.")
    names = jax.tree.unflatten(jax.tree.structure(placeholders), field_names(placeholders, name))
    return jax.tree.map(as_array, names, columns)


def as_scalars(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    """Returns [rows], from numbers of shape [rows] or [rows, 1]."""
    column = as_numbers(name, values)
    if column.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{name} has shape {column.shape}, but it needs one value for each of {rows} rows."
        )
    return column.reshape(rows)


def as_floats(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    """Returns float32[rows], from one finite number a row, such as a reward."""
    return as_dtype(name, as_scalars(name, values, rows), np.float32)


def as_flags(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    """Returns bool[rows], from a 0 or a 1 in each row."""
    column = as_scalars(name, values, rows)
    require(name, column, (column == 0) | (column == 1), "a flag must be 0 or 1")
    return column == 1


def last_row_flag(rows: int) -> np.ndarray:
    """Returns bool[rows], true on the last row alone."""
    return np.arange(rows) == rows - 1


def take_rows(columns: PyTree, rows: np.ndarray | slice) -> PyTree:
    """Returns the given rows of each array in a pytree."""
    return jax.tree.map(lambda column: column[rows], columns)


def squeeze_discrete(action: PyTree) -> PyTree:
    """Returns the action with its integers of shape [rows, 1] as [rows]."""

    def squeeze(column: np.ndarray) -> np.ndarray:
        is_one_integer = column.dtype.kind != "f" and column.shape[1:] == (1,)
        return column[:, 0] if is_one_integer else column

    return jax.tree.map(squeeze, action)


def could_be_discrete(column: np.ndarray) -> bool:
    """Returns whether each row is one whole number from 0. Negative ones may be torques."""
    is_scalar = column.shape[1:] in ((), (1,))
    return is_scalar and bool(np.all(column == np.abs(np.round(column))))


def field_types(columns: Step | dict[str, PyTree]) -> dict[str, str]:
    """Returns each field's type in one row, as in `{"obs": "float32[4]", "reward": "float32"}`."""
    trees = columns._asdict() if isinstance(columns, Step) else columns
    types = {}
    for name, tree in trees.items():
        for field, leaf in zip(field_names(tree, name), jax.tree.leaves(tree), strict=True):
            row_shape = list(_frames.row_shape(leaf))
            types[field] = f"{leaf.dtype}{row_shape}" if row_shape else str(leaf.dtype)
    return types


def first_difference(left: dict[str, str], right: dict[str, str]) -> tuple[str, str] | None:
    """Returns what each of two results of `field_types` has for the first field that differs."""

    def describe(field: str, types: dict[str, str]) -> str:
        return f"{field} as {types[field]}" if field in types else f"no {field}"

    for field in left | right:
        if left.get(field) != right.get(field):
            return describe(field, left), describe(field, right)
    return None


def find_jumps(obs: PyTree, next_obs: PyTree) -> np.ndarray:
    """Returns bool[rows - 1], true where a row's `next_obs` is not the next row's `obs`."""
    difference = first_difference(field_types({"obs": next_obs}), field_types({"obs": obs}))
    if difference is not None:
        found, expected = difference
        raise ValueError(f"the next observations have {found}, but not {expected}.")
    reached = take_rows(next_obs, np.s_[:-1])
    following = take_rows(obs, np.s_[1:])
    return ~observations_match(reached, following, np)


def _is_list(node: object) -> bool:
    """Returns whether a node is a list, which is one column and not a pytree of its rows."""
    return isinstance(node, list)
