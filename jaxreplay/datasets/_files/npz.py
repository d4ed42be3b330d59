"""NPZ files as arrays, each checked against its header before it is read."""

import math
from collections.abc import Iterator, Mapping
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files.forward import Forward, block_rows


class Npz(Mapping[str, np.ndarray]):
    """An open archive."""

    def __init__(self, archive: ZipFile, allowance: Allowance) -> None:
        self._archive, self._allowance = archive, allowance
        self._names = [name.removesuffix(".npy") for name in archive.namelist()]
        self._members = dict(zip(self._names, archive.infolist(), strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> np.ndarray:
        self._header(name)
        with self._archive.open(self._members[name]) as stream:
            return npy.read_array(stream, allow_pickle=False)

    def forward(self, name: str) -> Forward:
        shape, by_column, dtype, start = self._header(name)

        def blocks() -> Iterator[np.ndarray]:
            step = shape[0] if by_column else block_rows(shape, dtype)
            with self._archive.open(self._members[name]) as stream:
                stream.read(start)
                for done in range(0, shape[0], step):
                    size = (min(step, shape[0] - done), *shape[1:])
                    values = np.frombuffer(stream.read(math.prod(size) * dtype.itemsize), dtype)
                    yield values.reshape(size, order="F" if by_column else "C").copy()

        return Forward(shape, blocks())

    def leaves(self, name: str) -> list[str]:
        return [name]

    def _header(self, name: str) -> tuple[tuple[int, ...], bool, np.dtype, int]:
        """The shape, whether it is stored by column, the type, and where the values start."""
        member = self._members[name]
        self._allowance.check(name, member.file_size)
        with self._archive.open(member) as stream:
            try:
                first = npy.read_magic(stream) == (1, 0)
                read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
                shape, by_column, dtype = read_header(stream)
            except ValueError as error:
                raise ValueError(f"{name} is damaged, or is no NumPy array.") from error
            if dtype.hasobject:
                raise ValueError(
                    f"{name} cannot be read: it holds pickled objects, which could run code."
                )
            self._allowance.spend(f"{name} of shape {shape}", shape, dtype.itemsize)
            # With bytes left over, the read would stop before the archive's checksum is tested.
            if (held := member.file_size - stream.tell()) != math.prod(shape) * dtype.itemsize:
                raise ValueError(
                    f"{name} is damaged: it declares {dtype}{list(shape)}, "
                    f"but holds {held:,} bytes."
                )
            return shape, by_column, dtype, stream.tell()
