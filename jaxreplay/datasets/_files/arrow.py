"""Reads Arrow and Parquet files within a size limit, and turns their columns into pytrees."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._columns import BadValue
from jaxreplay.datasets._messages import one_line
from jaxreplay.datasets._minari_layout import METADATA_FILE
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

# Values of varying length show their size only when unpacked, so few rows are read at a time.
# Parquet's footer has the size, but PyArrow aborts the process if asked about a damaged column.
_SMALL_BATCH_ROWS = 256
_LARGE_BATCH_ROWS = 2**14  # This serves for columns of one number a row.
_OFFSET_BYTES = 4  # Each value of varying length takes at least an offset.


class OpenParquet(NamedTuple):
    """A Parquet file that is open, and what its footer says."""

    source: "pa.NativeFile"
    metadata: "pq.FileMetaData"
    schema: "pa.Schema"


def table_files(folder: Path) -> list[Path]:
    """Returns the files that hold the table of one Minari episode."""
    ignored = ("_", ".", METADATA_FILE)
    return [
        file for file in folder.iterdir() if file.is_file() and not file.name.startswith(ignored)
    ]


def read_table(
    folder: Path, file_format: str, wanted: Sequence[str], size_limit: SizeLimit
) -> "pa.Table":
    """Returns those of the wanted columns that a folder's "arrow" or "parquet" files have."""
    import pyarrow.dataset

    files = [str(file) for file in table_files(folder)]
    files.sort(key=lambda file: (len(file), file))  # This puts part-10 after part-9.
    name = f"episode {folder.name}"
    batches = []
    with _errors_named(name):
        source = pyarrow.dataset.dataset(files, format=file_format)
        schema = pyarrow.schema(field for field in source.schema if field.name in wanted)
        size_limit.check(name, source.count_rows() * _min_row_bytes(pyarrow.struct(schema)))
        scan = source.to_batches(schema.names, batch_size=_SMALL_BATCH_ROWS, use_threads=False)
        for batch in scan:
            batch.validate(full=True)
            size_limit.add(name, [batch.nbytes])
            batches.append(batch)
    return pyarrow.Table.from_batches(batches, schema)


@contextlib.contextmanager
def open_parquet(path: Path, name: str) -> Iterator[OpenParquet]:
    """Opens a Parquet file, which errors call `name`."""
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as source:
        with _errors_named(name):
            file = pyarrow.parquet.ParquetFile(source)
            opened = OpenParquet(source, file.metadata, file.schema_arrow)
        yield opened


def read_batches(
    file: OpenParquet, name: str, columns: Sequence[str], size_limit: SizeLimit
) -> Iterator["pa.RecordBatch"]:
    """Yields some columns of a Parquet file, a few rows at a time."""
    import pyarrow.parquet

    for column in columns:
        if column not in file.schema.names:
            raise ValueError(f"{name} lacks {column}.")
    types = [file.schema.field(column).type for column in columns]
    size_limit.check(name, file.metadata.num_rows * sum(map(_min_row_bytes, types)))
    all_primitive = all(map(pyarrow.types.is_primitive, types))
    batch_rows = _LARGE_BATCH_ROWS if all_primitive else _SMALL_BATCH_ROWS
    with _errors_named(name):
        # Each call has its own reader, since all batches of one have the size last asked for.
        # With a buffer, it reads a column page by page, and not a row group at once.
        reader = pyarrow.parquet.ParquetFile(
            file.source, metadata=file.metadata, buffer_size=2**16, pre_buffer=False
        )
        for batch in reader.iter_batches(batch_rows, columns=columns, use_threads=False):
            batch.validate(full=True)
            size_limit.add(name, [batch.nbytes])
            yield batch


def to_tree(name: str, column: "pa.Array | pa.ChunkedArray") -> PyTree:
    """Returns a column as NumPy arrays. A struct becomes a dict, and lists become an axis."""
    import pyarrow

    if column.null_count:
        first_null = column.is_null().index(True).as_py()
        raise BadValue(name, (first_null,), "is missing.")
    if isinstance(column.type, pyarrow.BaseExtensionType):  # A tensor is one of these.
        if isinstance(column, pyarrow.ChunkedArray):
            column = column.combine_chunks()
        if isinstance(column.type, pyarrow.FixedShapeTensorType):
            return column.to_numpy_ndarray()
        return to_tree(name, column.storage)
    if pyarrow.types.is_struct(column.type):
        children = zip(column.type, column.flatten(), strict=True)
        return {field.name: to_tree(f"{name}/{field.name}", child) for field, child in children}
    if column.type.num_fields:  # Every kind of list has a field, for its elements.
        return _lists_to_array(name, column)
    return column.to_numpy(zero_copy_only=False)


def _lists_to_array(name: str, column: "pa.Array | pa.ChunkedArray") -> np.ndarray:
    """Returns [rows, length, ...], or an array of objects if the lists differ in length."""
    import pyarrow.compute

    lengths = pyarrow.compute.list_value_length(column).to_numpy()
    try:
        elements = to_tree(name, pyarrow.compute.list_flatten(column))
    except BadValue as error:
        element, *within_element = error.index
        row = int(np.searchsorted(np.cumsum(lengths), element, "right"))
        within_row = element - int(lengths[:row].sum())
        raise BadValue(error.name, (row, within_row, *within_element), error.problem) from None
    if isinstance(elements, dict):
        raise ValueError(f"{name} must hold numbers, but its type is {column.type}.")
    if (lengths != lengths[:1]).any():
        return np.fromiter(np.split(elements, np.cumsum(lengths[:-1])), object)
    return elements.reshape(len(lengths), lengths.max(initial=0), *elements.shape[1:])


@contextlib.contextmanager
def _errors_named(name: str) -> Iterator[None]:
    """Turns PyArrow's errors into a `ValueError` that names what was being read."""
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} cannot be read ({one_line(error)}).") from error


def _min_row_bytes(data_type: "pa.DataType") -> int:
    """Returns the fewest bytes that a value of this type takes in memory, and at least 1."""
    import pyarrow

    if pyarrow.types.is_struct(data_type):
        nbytes = sum(_min_row_bytes(field.type) for field in data_type)
    elif pyarrow.types.is_fixed_size_list(data_type):
        nbytes = data_type.list_size * _min_row_bytes(data_type.value_type)
    elif pyarrow.types.is_primitive(data_type):
        nbytes = data_type.bit_width // 8
    else:
        nbytes = _OFFSET_BYTES
    return max(nbytes, 1)
