"""Checks on logged columns. Each takes the name that the user knows the column by."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxreplay._base.items import field_names
from jaxreplay._common.pytrees import PyTree


class BadValue(ValueError):
    """Keeps its place apart, for a reader that checks a block of rows, or that counts in lines."""

    def __init__(self, name: str, where: tuple[int, ...], fault: str) -> None:
        super().__init__(name, where, fault)
        self.name, self.where, self.fault = name, where, fault

    def __str__(self) -> str:
        return f"{self.name}[{', '.join(map(str, self.where))}] {self.fault}"


@contextlib.contextmanager
def counting_from(row: int) -> Iterator[None]:
    """Around the check of a block that starts at `row`, so that errors name the file's rows."""
    try:
        yield
    except BadValue as error:
        raise BadValue(error.name, (error.where[0] + row, *error.where[1:]), error.fault) from None


def fields(name: str, columns: PyTree, rows: int) -> PyTree:
    """An array or a pytree of them, each with `rows` rows, in the dtypes that JAX would store."""

    def check(field: str, leaf: Any) -> np.ndarray:
        column = numbers(field, leaf)
        require_rows(field, column.shape, rows)
        return convert(field, column, jax.dtypes.canonicalize_dtype(column.dtype.newbyteorder("=")))

    if not jax.tree.leaves(outline := jax.tree.map(lambda _: 0, columns, is_leaf=_is_list)):
        raise ValueError(f"{name} holds no array.")
    names = jax.tree.unflatten(jax.tree.structure(outline), field_names(outline, name))
    return jax.tree.map(check, names, columns)


def require_rows(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape[:1] != (rows,):
        raise ValueError(f"{name} has shape {shape}, but it needs {rows} rows.")


def count_rows(name: str, columns: PyTree) -> int:
    leaves = jax.tree.leaves(columns, is_leaf=_is_list)
    rows = len(np.atleast_1d(numbers(name, leaves[0]))) if leaves else 0
    if rows == 0:
        raise ValueError(f"{name} has no rows.")
    return rows


def scalars(name: str, values: Any, rows: int) -> np.ndarray:
    column = numbers(name, values)
    if column.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{name} has shape {column.shape}, but it needs one value for each of {rows} rows."
        )
    return column.reshape(rows)


def rewards(name: str, values: Any, rows: int) -> np.ndarray:
    return convert(name, scalars(name, values, rows), np.float32)


def flags(name: str, values: Any, rows: int) -> np.ndarray:
    column = scalars(name, values, rows)
    require(name, column, (column == 0) | (column == 1), "a flag must be 0 or 1")
    return column == 1


def squeeze_discrete(action: PyTree) -> PyTree:
    """Integers of shape `(rows, 1)` become `(rows,)`."""
    return jax.tree.map(
        lambda part: part[:, 0] if part.dtype.kind != "f" and part.shape[1:] == (1,) else part,
        action,
    )


def could_be_discrete(column: np.ndarray) -> bool:
    """Whether it holds one whole number a row. Negative ones are torques or the like."""
    return column.shape[1:] in ((), (1,)) and bool(np.all(column == np.abs(np.round(column))))


def numbers(name: str, values: Any) -> np.ndarray:
    try:
        column = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different shapes.") from None
    if column.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, but its type is {column.dtype}.")
    return column


def convert(name: str, column: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        result = column.astype(dtype, copy=False)
    if result.dtype.kind == "f":
        require(name, column, np.isfinite(result), f"values must be finite in {result.dtype}")
    elif result is not column:
        require(name, column, result == column, f"values must be whole and fit {result.dtype}")
    return result


def require(name: str, column: np.ndarray, holds: np.ndarray, rule: str) -> None:
    if not holds.all():
        where = np.unravel_index(np.argmin(holds), holds.shape)
        raise BadValue(name, tuple(map(int, where)), f"is {column[where]}, but {rule}.")


def _is_list(node: Any) -> bool:
    """A list is one column, and not a pytree of its rows."""
    return isinstance(node, list)
