"""What `Hdf5`, `Npz`, `Parquet` and `Csv` have in common."""

from collections.abc import Iterator
from typing import Protocol

from jaxreplay._common.pytrees import PyTree


class ColumnFile(Protocol):
    """An open file of named columns. A column is an array, or in HDF5 a pytree of them."""

    def __iter__(self) -> Iterator[str]:
        """Yields the names of the columns."""

    def __contains__(self, name: object, /) -> bool:
        """Returns whether a column of this name can be read."""

    def __getitem__(self, name: str, /) -> PyTree:
        """Returns all rows of a column."""

    def row_reader(self, name: str, /) -> PyTree:
        """Returns a column with a `RowReader` in place of each array."""

    def leaves(self, name: str, /) -> list[str]:
        """Returns the name of each array in a column."""
