"""Items on the device: a few arrays, with a row for each slot.

Small fields of one dtype lie side by side in one array, so that reading an item costs one miss of
the caches and page tables instead of one per field. A spare last row stays zero, for slot number
`capacity` to read.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxreplay._backend.cpu import pin_off_cpu
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import bit_width
from jaxreplay._backend.rows import RowPart, gather_parts, scatter_rows
from jaxreplay._backend.tiling import Tiling
from jaxreplay._backend.versions import while_loop
from jaxreplay._common.pytrees import STATIC, PyTree, leaf_names, pytree_dataclass
from jaxreplay._storage.storage import Fields, Storage

_SMALL = 512  # Bytes. A larger field costs more to copy out of a shared row than to fetch alone.


class Layout(NamedTuple):
    """Checkpoints hold the rows of each array, so a change to the groups needs a migration."""

    structure: Any
    fields: tuple[ShapeDtypeStruct, ...]
    groups: tuple[tuple[int, ...], ...]  # for each array, which fields it holds
    tilings: tuple[Tiling, ...]  # for each array, how its capacity + 1 rows lie
    capacity: int

    def rows(self) -> list[ShapeDtypeStruct]:
        """The shape and dtype of a row of each array."""
        fields = {i: ShapeDtypeStruct((1, *x.shape), x.dtype) for i, x in enumerate(self.fields)}
        joined = jax.eval_shape(lambda each: [self.join(g, each) for g in self.groups], fields)
        return [ShapeDtypeStruct(array.shape[1:], array.dtype) for array in joined]

    def join(self, group: tuple[int, ...], fields: Fields) -> Array:
        """The rows of one array, from its fields by their numbers."""
        first, *others = parts = [_encode(fields[i]) for i in group]
        if not others:
            return first
        columns = [
            x.reshape(len(x), self.fields[i].size) for i, x in zip(group, parts, strict=True)
        ]
        return jnp.concatenate(columns, axis=1, dtype=first.dtype)

    def part(self, number: int) -> RowPart:
        """Returns where a field lies in the rows of its array."""
        group = next(group for group in self.groups if number in group)
        start = sum(self.fields[i].size for i in group[: group.index(number)])
        return RowPart(start, self.fields[number].shape)

    def unpack(self, rows: Sequence[Array], number: int) -> Array:
        """One field, from rows of each array."""
        place = next(i for i, group in enumerate(self.groups) if number in group)
        stored = self.part(number).of(rows[place], self.tilings[place].shape)
        return _decode(stored, self.fields[number].dtype)


@pytree_dataclass
@dataclass(frozen=True)
class DeviceStorage(Storage):
    arrays: tuple[Array, ...]
    layout: Layout = field(metadata=STATIC)

    traceable = True
    while_loop = staticmethod(while_loop)
    scan = staticmethod(lax.scan)

    @classmethod
    def empty(cls, like: PyTree, capacity: int) -> "DeviceStorage":
        layout = layout_of(like, capacity)
        pairs = zip(layout.tilings, layout.rows(), strict=True)
        return cls(tuple(tiling.zeros(row.dtype) for tiling, row in pairs), layout)

    @property
    def like(self) -> PyTree:
        return self.layout.structure.unflatten(self.layout.fields)

    @property
    def capacity(self) -> int:
        return self.layout.capacity

    def read(self, slot: Array) -> PyTree:
        every_field = tuple(range(len(self.layout.fields)))
        return self.layout.structure.unflatten(self.read_fields(slot, every_field))

    @compiled("numbers")
    def read_fields(self, slot: Array, numbers: tuple[int, ...]) -> list[Array]:
        layout = self.layout
        stored: dict[int, Array] = {}
        for array, tiling, group in zip(self.arrays, layout.tilings, layout.groups, strict=True):
            if wanted := [number for number in group if number in numbers]:
                parts = gather_parts(tiling, array, slot, [layout.part(i) for i in wanted])
                stored.update(zip(wanted, parts, strict=True))
        return [_decode(stored[number], layout.fields[number].dtype) for number in numbers]

    def write_fields(self, slot: Array, fields: Fields) -> "DeviceStorage":
        layout = self.layout

        def write(array: Array, tiling: Tiling, group: tuple[int, ...]) -> Array:
            if not fields.keys() & group:
                return array
            others = tuple(i for i in group if i not in fields)  # They share the row.
            old = pin_off_cpu(self.read_fields(slot, others)) if others else []
            kept = dict(zip(others, old, strict=True))
            rows = layout.join(group, fields | kept)
            return scatter_rows(tiling, array, slot, rows, stop=layout.capacity)

        return DeviceStorage(tuple(map(write, self.arrays, layout.tilings, layout.groups)), layout)

    @property
    def stack(self) -> tuple[int, ...]:
        return (
            self.arrays[0].shape[: -len(self.layout.tilings[0].array_shape)] if self.arrays else ()
        )

    def read_block(self, rows: slice, numbers: tuple[int, ...]) -> list[Array]:
        return self._read_block(np.r_[rows].astype(np.int32), numbers=numbers)

    def write_block(self, slot: np.ndarray, fields: Fields) -> "DeviceStorage":
        return jax.block_until_ready(self._write_block(slot.astype(np.int32), fields))

    @compiled("numbers")
    def _read_block(self, slot: Array, *, numbers: tuple[int, ...]) -> list[Array]:
        return self._mapped(lambda one: one.read_fields(slot, numbers))(self)

    @compiled(donate="self")
    def _write_block(self, slot: Any, fields: Fields) -> "DeviceStorage":
        return self._mapped(lambda one, own: one.write_fields(slot, own))(self, fields)

    def _mapped(self, fn: Any) -> Any:
        return functools.reduce(lambda fn, _: jax.vmap(fn), self.stack, fn)


def _encode(field: Array) -> Array:
    """To write a row of a dtype that a CPU lacks, XLA would convert the whole array and back."""
    return _bits(field) if _is_foreign(field.dtype) else field


def _decode(stored: Array, dtype: np.dtype) -> Array:
    if not _is_foreign(dtype):
        return stored if stored.dtype == dtype else stored.astype(dtype)
    return lax.bitcast_convert_type(stored.astype(f"uint{bit_width(dtype)}"), dtype)


def _is_foreign(dtype: np.dtype) -> bool:
    """Whether it is no dtype of NumPy's own: bfloat16, float8, int4 and the like."""
    return dtype.isbuiltin == 2


@jax.custom_jvp
def _bits(field: Array) -> Array:
    width = bit_width(field.dtype)
    return lax.bitcast_convert_type(field, f"uint{width}").astype(f"uint{max(width, 8)}")


@_bits.defjvp
def _no_gradient(primals: Any, _: Any) -> NoReturn:
    raise TypeError(
        f"A {primals[0].dtype} field is stored as bits, so no gradient can flow through it. "
        "Add jax.lax.stop_gradient(items), or store float32."
    )


def layout_of(like: PyTree, capacity: int) -> Layout:
    fields, structure = jax.tree.flatten(like)
    return _layout(structure, tuple(fields), capacity)


@functools.lru_cache(maxsize=128)  # Equal layouts are then one object, and quick to compare.
def _layout(structure: Any, fields: tuple[ShapeDtypeStruct, ...], capacity: int) -> Layout:
    """It goes by the fields' names, so it is the same whatever containers they are in."""
    names = leaf_names(structure.unflatten(fields))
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
