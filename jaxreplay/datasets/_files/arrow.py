"""Arrow and Parquet files as pytrees."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._columns import BadValue


def read_table(folder: Path, kind: str, wanted: Sequence[str], allowance: Allowance) -> Any:
    """Those of the wanted columns that a folder's files have. `kind` is "arrow" or "parquet"."""
    import pyarrow.dataset

    ignored = ("_", ".", "metadata.json")
    files = [str(f) for f in folder.iterdir() if f.is_file() and not f.name.startswith(ignored)]
    files.sort(key=lambda file: (len(file), file))  # So that part-10 follows part-9.
    name, batches = f"episode {folder.name}", []
    with naming(name):
        source = pyarrow.dataset.dataset(files, format=kind)
        schema = pyarrow.schema(field for field in source.schema if field.name in wanted)
        allowance.check(name, source.count_rows() * _least_row_bytes(pyarrow.struct(schema)))
        # Values of varying length show their size only when unpacked, so take few rows at a time.
        # Parquet's footer has it, but PyArrow aborts the process if asked about a damaged column.
        for batch in source.to_batches(schema.names, batch_size=256, use_threads=False):
            batch.validate(full=True)
            allowance.spend(name, [batch.nbytes])
            batches.append(batch)
    return pyarrow.Table.from_batches(batches, schema)


class OpenParquet(NamedTuple):
    source: Any
    metadata: Any
    schema: Any


@contextlib.contextmanager
def open_parquet(path: Path, name: str) -> Iterator[OpenParquet]:
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as source:
        with naming(name):
            file = pyarrow.parquet.ParquetFile(source)
            opened = OpenParquet(source, file.metadata, file.schema_arrow)
        yield opened


def read_batches(
    file: OpenParquet, name: str, columns: Sequence[str], allowance: Allowance
) -> Iterator[Any]:
    """Some columns, a few rows at a time."""
    import pyarrow.parquet

    if lacking := [column for column in columns if column not in file.schema.names]:
        raise ValueError(f"{name} lacks {lacking[0]}.")
    kinds = [file.schema.field(column).type for column in columns]
    allowance.check(name, file.metadata.num_rows * sum(map(_least_row_bytes, kinds)))
    size = 2**14 if all(map(pyarrow.types.is_primitive, kinds)) else 256
    with naming(name):
        # A reader of its own, since all batches of one have the size that was last asked for.
        # With a buffer, it reads a column page by page, and not a row group at once.
        reader = pyarrow.parquet.ParquetFile(
            file.source, metadata=file.metadata, buffer_size=2**16, pre_buffer=False
        )
        for batch in reader.iter_batches(size, columns=columns, use_threads=False):
            batch.validate(full=True)
            allowance.spend(name, [batch.nbytes])
            yield batch


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} cannot be read ({' '.join(str(error).split())}).") from error


def to_tree(name: str, column: Any) -> PyTree:
    """A struct as a dict, lists of one length as an axis, and ragged rows as objects."""
    import pyarrow.compute

    if column.null_count:
        raise BadValue(name, (column.is_null().index(True).as_py(),), "is missing.")
    if isinstance(column.type, pyarrow.BaseExtensionType):  # Such as a tensor.
        if isinstance(column, pyarrow.ChunkedArray):
            column = column.combine_chunks()
        if isinstance(column.type, pyarrow.FixedShapeTensorType):
            return column.to_numpy_ndarray()
        return to_tree(name, column.storage)
    if pyarrow.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return {field.name: to_tree(f"{name}/{field.name}", part) for field, part in parts}
    if not column.type.num_fields:  # It is no kind of list.
        return column.to_numpy(zero_copy_only=False)
    lengths = pyarrow.compute.list_value_length(column).to_numpy()
    try:
        values = to_tree(name, pyarrow.compute.list_flatten(column))
    except BadValue as error:
        row = int(np.searchsorted(np.cumsum(lengths), at := error.where[0], "right"))
        where = (row, at - int(lengths[:row].sum()), *error.where[1:])
        raise BadValue(error.name, where, error.fault) from None
    if isinstance(values, dict):
        raise ValueError(f"{name} must hold numbers, but its type is {column.type}.")
    if (lengths != lengths[:1]).any():
        return np.fromiter(np.split(values, np.cumsum(lengths[:-1])), object)
    return values.reshape(len(lengths), lengths.max(initial=0), *values.shape[1:])


def _least_row_bytes(kind: Any) -> int:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return max(sum(_least_row_bytes(field.type) for field in kind), 1)
    if pyarrow.types.is_fixed_size_list(kind):
        return max(kind.list_size * _least_row_bytes(kind.value_type), 1)
    return max(kind.bit_width // 8, 1) if pyarrow.types.is_primitive(kind) else 4  # An offset.
