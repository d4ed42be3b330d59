"""Items on the device: a few arrays, with a row for each slot.

Small fields of one dtype lie side by side in one array, so that reading an item costs one miss of
the caches and page tables instead of one per field. A spare last row stays zero, for slot number
`capacity` to read.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxreplay._backend.cpu import fence, settle
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.tiling import Tiling
from jaxreplay._base.pytrees import PyTree, description, paths
from jaxreplay._storage.storage import Storage

_SMALL = 512  # Bytes. A larger field costs more to copy out of a shared row than to fetch alone.


class Layout(NamedTuple):
    """Checkpoints hold the rows of each array, so a change to the groups needs a migration."""

    structure: Any
    fields: tuple[ShapeDtypeStruct, ...]
    groups: tuple[tuple[int, ...], ...]  # for each array, which fields it holds
    tilings: tuple[Tiling, ...]  # for each array, how its capacity + 1 rows lie
    capacity: int

    def pack(self, items: PyTree) -> list[Array]:
        """A batch of items as rows of each array."""
        fields = list(map(_encode, self.structure.flatten_up_to(items)))

        def join(group: tuple[int, ...]) -> Array:
            if not group[1:]:
                return fields[group[0]]
            columns = [fields[i].reshape(len(fields[i]), self.fields[i].size) for i in group]
            return jnp.concatenate(columns, axis=1, dtype=fields[group[0]].dtype)

        return list(map(join, self.groups))

    def unpack(self, rows: Sequence[Array], number: int) -> Array:
        """One field, from rows of each array."""
        field = self.fields[number]
        array, group = next(
            each for each in zip(rows, self.groups, strict=True) if number in each[1]
        )
        if not group[1:]:
            return _decode(array, field.dtype)
        start = sum(self.fields[i].size for i in itertools.takewhile(number.__ne__, group))
        columns = _decode(array[..., start : start + field.size], field.dtype)
        return columns.reshape((*array.shape[:-1], *field.shape))


@description("layout")
@dataclass(frozen=True)
class DeviceStorage(Storage):
    arrays: tuple[Array, ...]
    layout: Layout

    traceable = True
    while_loop = staticmethod(lax.while_loop)
    scan = staticmethod(lax.scan)

    @classmethod
    def empty(cls, like: PyTree, capacity: int) -> "DeviceStorage":
        fields, structure = jax.tree.flatten(like)
        layout = _layout(structure, tuple(fields), capacity)
        rows = jax.tree.map(lambda x: ShapeDtypeStruct((1, *x.shape), x.dtype), like)
        pairs = zip(layout.tilings, jax.eval_shape(layout.pack, rows), strict=True)
        return cls(tuple(tiling.zeros(row.dtype) for tiling, row in pairs), layout)

    @staticmethod
    @compiled()
    def of(items: PyTree) -> "DeviceStorage":
        """The store with these items in its `capacity + 1` rows."""
        rows, structure = jax.tree.flatten(items)
        fields = tuple(ShapeDtypeStruct(field.shape[1:], field.dtype) for field in rows)
        layout = _layout(structure, fields, len(rows[0]) - 1)
        return DeviceStorage(tuple(map(Tiling.tile, layout.tilings, layout.pack(items))), layout)

    @classmethod
    def copy_of(cls, other: Storage) -> Storage:
        return jax.tree.map(jnp.array, other) if other.traceable else super().copy_of(other)

    @property
    def like(self) -> PyTree:
        return self.layout.structure.unflatten(self.layout.fields)

    @property
    def capacity(self) -> int:
        return self.layout.capacity

    def read(self, slot: Array) -> PyTree:
        pairs = zip(self._rows(settle(slot)), self.layout.groups, strict=True)
        # Or XLA would fetch each field's part of a shared row in a loop of its own.
        rows = [fence(array) if group[1:] else array for array, group in pairs]
        fields = (self.layout.unpack(rows, number) for number in range(len(self.layout.fields)))
        return self.layout.structure.unflatten(fields)

    @compiled("numbers")
    def read_fields(self, slot: Array, numbers: tuple[int, ...]) -> list[Array]:
        rows = self._rows(slot)
        return [self.layout.unpack(rows, number) for number in numbers]

    def write(self, slot: Array, items: PyTree) -> "DeviceStorage":
        slot = jnp.where(slot < self.capacity, slot, -1)
        parts = zip(self.layout.tilings, self.arrays, self.layout.pack(items), strict=True)
        arrays = (tiling.put(array, slot, rows, unique=True) for tiling, array, rows in parts)
        return DeviceStorage(tuple(arrays), self.layout)

    def _rows(self, slot: Array) -> list[Array]:
        pairs = zip(self.layout.tilings, self.arrays, strict=True)
        return [tiling.peek(array, slot) for tiling, array in pairs]


def _encode(field: Array) -> Array:
    """To write a row of a dtype that a CPU lacks, XLA would convert the whole array and back."""
    return _bits(field) if _is_foreign(field.dtype) else field


def _decode(stored: Array, dtype: np.dtype) -> Array:
    if not _is_foreign(dtype):
        return stored.astype(dtype)
    return lax.bitcast_convert_type(stored.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def _is_foreign(dtype: np.dtype) -> bool:
    """Whether it is no dtype of NumPy's own: bfloat16, float8, int4 and the like."""
    return dtype.isbuiltin == 2


@jax.custom_jvp
def _bits(field: Array) -> Array:
    width = jax.dtypes.itemsize_bits(field.dtype)
    return lax.bitcast_convert_type(field, f"uint{width}").astype(f"uint{max(width, 8)}")


@_bits.defjvp
def _no_gradient(primals: Any, _: Any) -> NoReturn:
    raise TypeError(
        f"A {primals[0].dtype} field is stored as bits, so no gradient can flow through it. "
        "Add jax.lax.stop_gradient(items), or store float32."
    )


@functools.lru_cache(maxsize=128)  # Equal layouts are then one object, and quick to compare.
def _layout(structure: Any, fields: tuple[ShapeDtypeStruct, ...], capacity: int) -> Layout:
    """It goes by the fields' names, so it is the same whatever containers they are in."""
    names = paths(structure.unflatten(fields))
    groups: dict[np.dtype | int, list[int]] = {}
    flags = []
    for i in sorted(range(len(fields)), key=names.__getitem__):
        dtype, size = fields[i].dtype, fields[i].size
        if dtype.kind == "b" and size == 1:
            flags.append(i)
        else:
            groups.setdefault(dtype if 0 < size * dtype.itemsize <= _SMALL else i, []).append(i)
    if flags:  # They join the floats, as 0 and 1.
        host = np.dtype(np.float32 if np.dtype(np.float32) in groups else bool)
        groups.setdefault(host, []).extend(flags)

    def tiling(first: ShapeDtypeStruct, *others: ShapeDtypeStruct) -> Tiling:
        shape = (sum(field.size for field in (first, *others)),) if others else first.shape
        return Tiling.of(capacity + 1, shape, complex=first.dtype.kind == "c")

    tilings = tuple(tiling(*(fields[i] for i in group)) for group in groups.values())
    return Layout(structure, fields, tuple(map(tuple, groups.values())), tilings, capacity)
