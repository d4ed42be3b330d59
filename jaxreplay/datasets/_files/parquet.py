"""A Parquet file as named arrays. A struct's parts are named as in `obs/position`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._columns import counting_from
from jaxreplay.datasets._files import arrow
from jaxreplay.datasets._files.forward import Forward


class Parquet(Mapping[str, np.ndarray]):
    """An open file."""

    def __init__(self, file: arrow.OpenParquet, allowance: Allowance) -> None:
        self._file, self._allowance = file, allowance
        self._paths = list(_paths(file.schema))
        self._by_name = {"/".join(path): path for path in self._paths}

    def __iter__(self) -> Iterator[str]:
        return map("/".join, self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> np.ndarray:
        return self.forward(name).whole()

    def forward(self, name: str) -> Forward:
        blocks = self._blocks(name)
        first = next(blocks, np.zeros(0))
        shape = (self._file.metadata.num_rows, *first.shape[1:])
        return Forward(shape, itertools.chain([first], blocks))

    def leaves(self, name: str) -> list[str]:
        return [name]

    def _blocks(self, name: str) -> Iterator[np.ndarray]:
        top, *inner = self._by_name[name]
        done, shape = 0, None
        for batch in arrow.read_batches(self._file, name, [top], self._allowance):
            column = batch[top]
            for part in inner:
                column = column.flatten()[column.type.get_field_index(part)]
            with counting_from(done):
                block = arrow.to_tree(name, column)
            shapes = map(np.shape, block) if block.dtype == object else [block.shape[1:]]
            for row, found in enumerate(shapes, done):
                if found != (shape := found if shape is None else shape):
                    raise ValueError(f"{name}[{row}] has shape {found}, but {name}[0] has {shape}.")
            done += len(block)
            yield block
        if done < (rows := self._file.metadata.num_rows):
            raise ValueError(f"{name} is damaged: it stops after {done:,} of {rows:,} rows.")


def _paths(fields: Any) -> Iterator[tuple[str, ...]]:
    import pyarrow

    for field in fields:
        inner = _paths(field.type) if pyarrow.types.is_struct(field.type) else [()]
        yield from ((field.name, *path) for path in inner)
