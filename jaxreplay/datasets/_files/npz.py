"""NPZ files as arrays, each checked against its header before it is read."""

import math
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from jaxreplay.datasets._files.row_reader import RowReader, rows_per_block
from jaxreplay.datasets._size_limit import SizeLimit


class _Header(NamedTuple):
    """What the start of an NPY file says of its array."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    nbytes: int  # The size of the header itself, after which the values start.


class Npz(Mapping[str, np.ndarray]):
    """A `ColumnFile` of an open archive."""

    def __init__(self, archive: ZipFile, size_limit: SizeLimit) -> None:
        self._archive = archive
        self._size_limit = size_limit
        self._names = [name.removesuffix(".npy") for name in archive.namelist()]
        self._members = dict(zip(self._names, archive.infolist(), strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> np.ndarray:
        self._check_header(name)
        with self._archive.open(self._members[name]) as stream:
            return npy.read_array(stream, allow_pickle=False)

    def row_reader(self, name: str) -> RowReader:
        header = self._check_header(name)
        return RowReader(header.shape, self._read_blocks(name, header))

    def leaves(self, name: str) -> list[str]:
        return [name]

    def _check_header(self, name: str) -> _Header:
        """Returns an array's header, and raises if the array is damaged, pickled or too large."""
        member = self._members[name]
        self._size_limit.check(name, member.file_size)
        with self._archive.open(member) as stream:
            header = _read_header(name, stream)
        if header.dtype.hasobject:
            raise ValueError(
                f"{name} cannot be read: it holds pickled objects, which could run code."
            )
        self._size_limit.add(f"{name} of shape {header.shape}", header.shape, header.dtype.itemsize)

        # With bytes left over, the read would stop before the archive's checksum is tested.
        held_bytes = member.file_size - header.nbytes
        if held_bytes != math.prod(header.shape) * header.dtype.itemsize:
            raise ValueError(
                f"{name} is damaged: it declares {header.dtype}{list(header.shape)}, "
                f"but holds {held_bytes:,} bytes."
            )
        return header

    def _read_blocks(self, name: str, header: _Header) -> Iterator[np.ndarray]:
        """Yields an array's rows. In Fortran's order, they can only be read all at once."""
        rows = header.shape[0]
        block_rows = rows if header.fortran_order else rows_per_block(header.shape, header.dtype)
        with self._archive.open(self._members[name]) as stream:
            stream.read(header.nbytes)
            for start in range(0, rows, block_rows):
                shape = (min(block_rows, rows - start), *header.shape[1:])
                stored = stream.read(math.prod(shape) * header.dtype.itemsize)
                values = np.frombuffer(stored, header.dtype)
                yield values.reshape(shape, order="F" if header.fortran_order else "C").copy()


def _read_header(name: str, stream: IO[bytes]) -> _Header:
    try:
        if npy.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
    except ValueError as error:
        raise ValueError(f"{name} is damaged, or is no NumPy array.") from error
    return _Header(shape, fortran_order, dtype, nbytes=stream.tell())
