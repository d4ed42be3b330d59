"""A Parquet file as named arrays. A struct's parts are named as in `obs/position`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay.datasets._columns import row_offset
from jaxreplay.datasets._files import arrow
from jaxreplay.datasets._files.row_reader import RowReader
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    import pyarrow as pa


class Parquet(Mapping[str, np.ndarray]):
    """A `ColumnFile` of an open Parquet file."""

    def __init__(self, file: arrow.OpenParquet, size_limit: SizeLimit) -> None:
        self._file = file
        self._size_limit = size_limit
        self._paths = list(_leaf_paths(file.schema))
        self._path_by_name = {"/".join(path): path for path in self._paths}

    def __iter__(self) -> Iterator[str]:
        return map("/".join, self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __contains__(self, name: object) -> bool:
        return name in self._path_by_name

    def __getitem__(self, name: str) -> np.ndarray:
        return self.row_reader(name).read_all()

    def row_reader(self, name: str) -> RowReader:
        blocks = self._read_blocks(name)
        first_block = next(blocks, np.zeros(0))  # Only the values show the length of a list.
        shape = (self._file.metadata.num_rows, *first_block.shape[1:])
        return RowReader(shape, itertools.chain([first_block], blocks))

    def leaves(self, name: str) -> list[str]:
        return [name]

    def _read_blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yields a column's rows, and raises at one whose shape is not that of the first."""
        column_name, *struct_keys = self._path_by_name[name]
        rows_read = 0
        first_shape = None
        for batch in arrow.read_batches(self._file, name, [column_name], self._size_limit):
            column = batch[column_name]
            for key in struct_keys:
                column = column.flatten()[column.type.get_field_index(key)]
            with row_offset(rows_read):
                block = arrow.to_tree(name, column)
            for row, shape in enumerate(_row_shapes(block), rows_read):
                if first_shape is None:
                    first_shape = shape
                if shape != first_shape:
                    raise ValueError(
                        f"{name}[{row}] has shape {shape}, but {name}[0] has {first_shape}."
                    )
            rows_read += len(block)
            yield block

        rows = self._file.metadata.num_rows
        if rows_read < rows:
            raise ValueError(f"{name} is damaged: it stops after {rows_read:,} of {rows:,} rows.")


def _row_shapes(block: np.ndarray) -> Iterable[tuple[int, ...]]:
    """Returns the shape of each row, or only of the first if the rows cannot differ."""
    if block.dtype == object:
        return map(np.shape, block)
    return [block.shape[1:]]


def _leaf_paths(fields: "Iterable[pa.Field]") -> Iterator[tuple[str, ...]]:
    """Yields the names that lead to each field that is no struct."""
    import pyarrow

    for field in fields:
        if pyarrow.types.is_struct(field.type):
            yield from ((field.name, *path) for path in _leaf_paths(field.type))
        else:
            yield (field.name,)
