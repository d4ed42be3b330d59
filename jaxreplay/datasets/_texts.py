"""Columns of text among the extras. A step holds an index into the list of a column's texts."""

from collections.abc import Callable, Iterable

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns

Texts = dict[str, list[str]]  # Each column's texts, by the column's path in the extras.


class TextTable:
    """Numbers each column's texts in the order in which they are first read.

    Every pass over a stream's files begins with the first row, so all give the same numbers.

    Attributes:
        texts: The texts so far. Its lists only ever grow.
        is_complete: Whether a pass has reached the end of the files.
    """

    def __init__(self) -> None:
        self.texts: Texts = {}
        self.is_complete = False
        self._indices: dict[str, dict[str, int]] = {}
        self._is_text: dict[str, bool] = {}

    def add(self, name: str, texts: Iterable[str]) -> list[int]:
        """Returns the index of each text in a column's list, to which new ones are appended."""
        known = self._indices.setdefault(name, {})
        listed = self.texts.setdefault(name, [])
        indices = []
        for text in texts:
            if text not in known:
                known[text] = len(known)
                listed.append(text)
            indices.append(known[text])
        return indices

    def encode(self, columns: PyTree, name: str = "") -> PyTree:
        """Returns the extras, or those at the path `name`, with int32 indices in place of text."""
        return _map_named_columns(self._encode_column, name, columns)

    def _encode_column(self, name: str, values: PyTree) -> PyTree:
        column = _as_text_column(values)
        is_text = column is not None
        if self._is_text.setdefault(name, is_text) != is_text:
            raise ValueError(f"{name} holds text in some files or episodes, and numbers in others.")
        if column is None:
            return values
        texts = (_as_text(name, index, cell) for index, cell in np.ndenumerate(column))
        return np.array(self.add(name, texts), np.int32).reshape(column.shape)


def decode(extras: PyTree, texts: Texts) -> PyTree:
    """Returns the extras with text in place of indices, and raises for one that has no text."""

    def decode_column(name: str, column: PyTree) -> PyTree:
        if name not in texts:
            return column
        listed = texts[name]
        indices = _columns.as_dtype(name, _columns.as_numbers(name, column), np.int32)
        is_listed = (indices >= 0) & (indices < len(listed))
        _columns.require(name, indices, is_listed, f"there are only {len(listed):,} texts")
        return np.array([listed[index] for index in indices.flat], object).reshape(indices.shape)

    return _map_named_columns(decode_column, "", extras)


def _map_named_columns(
    function: Callable[[str, PyTree], PyTree], name: str, tree: PyTree
) -> PyTree:
    """Returns nested dicts with `function(path, column)` in place of each column."""
    if type(tree) is not dict:
        return function(name, tree) if name else tree
    prefix = f"{name}/" if name else ""
    return {
        key: _map_named_columns(function, f"{prefix}{key}", child) for key, child in tree.items()
    }


def _as_text_column(values: PyTree) -> np.ndarray | None:
    """Returns a list or an array that starts with text as an array, and None for anything else."""
    if isinstance(values, list) and values and isinstance(values[0], str | bytes):
        return np.array(values, object)
    if isinstance(values, np.ndarray) and values.size and isinstance(values.flat[0], str | bytes):
        return values
    return None


def _as_text(name: str, index: tuple[int, ...], cell: object) -> str:
    if isinstance(cell, str):
        return str(cell)  # NumPy has a subclass of its own.
    if not isinstance(cell, bytes):
        raise _columns.BadValue(name, index, "is no text, unlike the rows before it.")
    try:
        return cell.decode()
    except UnicodeDecodeError:
        raise _columns.BadValue(name, index, "is not text in UTF-8.") from None
