"""Where the items lie: in a few arrays, with a row for each slot.

Small fields of one dtype lie side by side in one array, so that reading an item costs one miss of
the caches and page tables instead of one a field. A spare last row stays zero. Slot number
`capacity`, which stands for no slot, reads it, so invalid rows need no masking afterwards.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxreplay._backend.cpu import fence, settle
from jaxreplay._backend.tiling import Tiling
from jaxreplay._jax import PyTree, compiled, description, paths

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
class Store:
    arrays: tuple[Array, ...]
    layout: Layout

    @classmethod
    def empty(cls, like: PyTree, capacity: int) -> "Store":
        fields, structure = jax.tree.flatten(like)
        layout = _layout(structure, tuple(fields), capacity)
        rows = jax.tree.map(lambda x: ShapeDtypeStruct((1, *x.shape), x.dtype), like)
        pairs = zip(layout.tilings, jax.eval_shape(layout.pack, rows), strict=True)
        return cls(tuple(tiling.zeros(row.dtype) for tiling, row in pairs), layout)

    @staticmethod
    @compiled()
    def of(items: PyTree) -> "Store":
        """The store with these items in its `capacity + 1` rows."""
        rows, structure = jax.tree.flatten(items)
        fields = tuple(ShapeDtypeStruct(field.shape[1:], field.dtype) for field in rows)
        layout = _layout(structure, fields, len(rows[0]) - 1)
        return Store(tuple(map(Tiling.tile, layout.tilings, layout.pack(items))), layout)

    @property
    def like(self) -> PyTree:
        """The shape and dtype of each field of an item."""
        return self.layout.structure.unflatten(self.layout.fields)

    def rows(self, slot: Array) -> list[Array]:
        """The rows of each array at some slots."""
        pairs = zip(self.layout.tilings, self.arrays, strict=True)
        return [tiling.peek(array, slot) for tiling, array in pairs]

    def read(self, slot: Array) -> PyTree:
        pairs = zip(self.rows(settle(slot)), self.layout.groups, strict=True)
        # Or XLA would fetch each field's part of a shared row in a loop of its own.
        rows = [fence(array) if group[1:] else array for array, group in pairs]
        return self.layout.structure.unflatten(self._fields(rows, range(len(self.layout.fields))))

    def read_fields(self, slot: Array, numbers: Iterable[int]) -> list[Array]:
        """Some fields of the items, at the cost of those alone."""
        return self._fields(self.rows(slot), numbers)

    def write(self, slot: Array, items: PyTree) -> "Store":
        """Writes rows to distinct slots, and drops those for no slot."""
        slot = jnp.where(slot < self.layout.capacity, slot, -1)
        parts = zip(self.layout.tilings, self.arrays, self.layout.pack(items), strict=True)
        arrays = (tiling.put(array, slot, rows, unique=True) for tiling, array, rows in parts)
        return Store(tuple(arrays), self.layout)

    def _fields(self, rows: Sequence[Array], numbers: Iterable[int]) -> list[Array]:
        return [self.layout.unpack(rows, number) for number in numbers]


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
