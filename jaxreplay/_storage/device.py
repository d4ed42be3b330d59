"""Items on the device: a few arrays, with a row for each slot.

Small fields of one dtype lie side by side in one array, so that reading an item costs one miss of
the caches and page tables instead of one per field. A spare last row stays zero, for `no_slot` to
read.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxreplay._backend.barriers import materialize_off_cpu
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import bit_width
from jaxreplay._backend.rows import RowPart, gather_parts, scatter_rows
from jaxreplay._backend.tiling import Tiling
from jaxreplay._backend.versions import while_loop
from jaxreplay._base.checks import Shape
from jaxreplay._common.pytrees import STATIC, PyTree, Structure, leaf_names, pytree_dataclass
from jaxreplay._storage.storage import FieldNumbers, FieldRows, Fields, Storage

_SMALL_FIELD = 512  # Bytes. A larger field costs more to copy out of a shared row than to fetch.


class Layout(NamedTuple):
    """Which fields share each array. Checkpoints hold those rows, so a change needs a migration."""

    structure: Structure
    fields: tuple[ShapeDtypeStruct, ...]
    groups: tuple[FieldNumbers, ...]  # For each array, the fields that it holds.
    tilings: tuple[Tiling, ...]  # For each array, how its capacity + 1 rows lie.
    capacity: int

    def row_specs(self) -> list[ShapeDtypeStruct]:
        """Returns the shape and dtype of a row of each array."""

        def join_all(fields: Fields) -> list[Array]:
            return [self.join(group, fields) for group in self.groups]

        one_row = {i: ShapeDtypeStruct((1, *x.shape), x.dtype) for i, x in enumerate(self.fields)}
        arrays = jax.eval_shape(join_all, one_row)
        return [ShapeDtypeStruct(array.shape[1:], array.dtype) for array in arrays]

    def join(self, group: FieldNumbers, fields: Fields) -> Array:
        """Returns rows of the array that holds a group, made of rows of its fields."""
        encoded = [_encode(fields[number]) for number in group]
        if len(group) == 1:
            return encoded[0]
        columns = [
            rows.reshape(len(rows), self.fields[number].size)
            for number, rows in zip(group, encoded, strict=True)
        ]
        return jnp.concatenate(columns, axis=1, dtype=encoded[0].dtype)

    def part(self, number: int) -> RowPart:
        """Returns where a field lies in the rows of its array."""
        group = self.groups[self._array_of(number)]
        earlier_fields = group[: group.index(number)]
        start = sum(self.fields[earlier].size for earlier in earlier_fields)
        return RowPart(start, self.fields[number].shape)

    def unpack(self, rows: Sequence[FieldRows], number: int) -> FieldRows:
        """Returns one field, given rows of each array."""
        array = self._array_of(number)
        stored = self.part(number).of(rows[array], self.tilings[array].shape)
        return _decode(stored, self.fields[number].dtype)

    def _array_of(self, number: int) -> int:
        return next(array for array, group in enumerate(self.groups) if number in group)


@pytree_dataclass
@dataclass(frozen=True)
class DeviceStorage(Storage):
    arrays: tuple[Array, ...]
    layout: Layout = field(metadata=STATIC)

    traceable = True
    while_loop = staticmethod(while_loop)
    scan = staticmethod(lax.scan)

    @classmethod
    def empty(cls, item_spec: PyTree, capacity: int) -> "DeviceStorage":
        layout = layout_of(item_spec, capacity)
        pairs = zip(layout.tilings, layout.row_specs(), strict=True)
        return cls(tuple(tiling.zeros(row.dtype) for tiling, row in pairs), layout)

    @property
    def item_spec(self) -> PyTree:
        return self.layout.structure.unflatten(self.layout.fields)

    @property
    def capacity(self) -> int:
        return self.layout.capacity

    @compiled("numbers")
    def read_fields(self, slot: Any, numbers: FieldNumbers) -> list[Array]:
        layout = self.layout
        stored: dict[int, Array] = {}
        for array, tiling, group in zip(self.arrays, layout.tilings, layout.groups, strict=True):
            wanted = [number for number in group if number in numbers]
            if wanted:
                parts = gather_parts(tiling, array, slot, [layout.part(i) for i in wanted])
                stored.update(zip(wanted, parts, strict=True))
        return [_decode(stored[number], layout.fields[number].dtype) for number in numbers]

    def write_fields(self, slot: Any, fields: Fields) -> "DeviceStorage":
        layout = self.layout

        def write_array(array: Array, tiling: Tiling, group: FieldNumbers) -> Array:
            untouched = tuple(number for number in group if number not in fields)
            if untouched == group:
                return array
            # A row is written in full, so the other fields that share it are read first.
            old_rows = materialize_off_cpu(self.read_fields(slot, untouched)) if untouched else []
            rows = layout.join(group, fields | dict(zip(untouched, old_rows, strict=True)))
            return scatter_rows(tiling, array, slot, rows, stop=layout.capacity)

        arrays = tuple(map(write_array, self.arrays, layout.tilings, layout.groups))
        return DeviceStorage(arrays, layout)

    @property
    def stack_shape(self) -> Shape:
        if not self.arrays:
            return ()
        own_axes = len(self.layout.tilings[0].array_shape)
        return self.arrays[0].shape[:-own_axes]

    def read_block(self, block: slice, numbers: FieldNumbers) -> list[Array]:
        slot = np.arange(block.start, block.stop, dtype=np.int32)
        return self._read_block(slot, numbers=numbers)

    def write_block(self, slot: np.ndarray, fields: Fields) -> "DeviceStorage":
        return jax.block_until_ready(self._write_block(slot.astype(np.int32), fields))

    @compiled("numbers")
    def _read_block(self, slot: np.ndarray, *, numbers: FieldNumbers) -> list[Array]:
        read = self._map_over_stack(lambda store: store.read_fields(slot, numbers))
        return read(self)

    @compiled(donate="self")
    def _write_block(self, slot: np.ndarray, fields: Fields) -> "DeviceStorage":
        write = self._map_over_stack(lambda store, fields: store.write_fields(slot, fields))
        return write(self, fields)

    def _map_over_stack(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        for _ in self.stack_shape:
            fn = jax.vmap(fn)
        return fn


def _encode(field: Array) -> Array:
    """Returns a field as it is stored, which is as bits if a CPU lacks its dtype.

    To write a row of such a dtype, XLA would convert the whole array and back.
    """
    return _as_bits(field) if _is_stored_as_bits(field.dtype) else field


def _decode(stored: Array, dtype: np.dtype) -> Array:
    if _is_stored_as_bits(dtype):
        return lax.bitcast_convert_type(stored.astype(f"uint{bit_width(dtype)}"), dtype)
    return stored if stored.dtype == dtype else stored.astype(dtype)  # A flag may be a float.


def _is_stored_as_bits(dtype: np.dtype) -> bool:
    """Returns whether a dtype is none of NumPy's own: bfloat16, float8, int4 and the like."""
    return dtype.isbuiltin == 2


@jax.custom_jvp
def _as_bits(field: Array) -> Array:
    width = bit_width(field.dtype)
    return lax.bitcast_convert_type(field, f"uint{width}").astype(f"uint{max(width, 8)}")


@_as_bits.defjvp
def _refuse_gradient(primals: tuple[Array], _: tuple[Array]) -> NoReturn:
    raise TypeError(
        f"A {primals[0].dtype} field is stored as bits, so no gradient can flow through it. "
        "Add jax.lax.stop_gradient(items), or store float32."
    )


def layout_of(item_spec: PyTree, capacity: int) -> Layout:
    """Returns how `capacity` items of this spec lie on a device."""
    fields, structure = jax.tree.flatten(item_spec)
    return _cached_layout(structure, tuple(fields), capacity)


@functools.lru_cache(maxsize=128)  # Equal layouts are then one object, and quick to compare.
def _cached_layout(
    structure: Structure, fields: tuple[ShapeDtypeStruct, ...], capacity: int
) -> Layout:
    def tiling_of(group: FieldNumbers) -> Tiling:
        first = fields[group[0]]
        shape = first.shape if len(group) == 1 else (sum(fields[i].size for i in group),)
        return Tiling.of(capacity + 1, shape, complex=first.dtype.kind == "c")

    groups = _group_fields(fields, leaf_names(structure.unflatten(fields)))
    return Layout(structure, fields, groups, tuple(map(tiling_of, groups)), capacity)


def _group_fields(fields: Sequence[ShapeDtypeStruct], names: list[str]) -> tuple[FieldNumbers, ...]:
    """Returns the fields that share each array. Only their names count, not their containers."""
    groups: dict[np.dtype | int, list[int]] = {}  # By dtype, or by the number of a lone field.
    flags = []
    for number in sorted(range(len(fields)), key=names.__getitem__):
        spec = fields[number]
        if spec.dtype.kind == "b" and spec.size == 1:
            flags.append(number)
        elif 0 < spec.size * spec.dtype.itemsize <= _SMALL_FIELD:
            groups.setdefault(spec.dtype, []).append(number)
        else:
            groups[number] = [number]
    if flags:  # They join the floats as 0 and 1, if there are any.
        flag_dtype = np.dtype(np.float32 if np.dtype(np.float32) in groups else bool)
        groups.setdefault(flag_dtype, []).extend(flags)
    return tuple(tuple(group) for group in groups.values())
