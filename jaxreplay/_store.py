"""Where the items lie: in a few arrays, with a row for each slot.

Small fields of one dtype lie side by side in one array, so that reading an item costs one miss of
the caches and page tables instead of one a field. A spare last row stays zero. Slot number
`capacity`, which stands for no slot, reads it, so invalid rows need no masking afterwards.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxreplay._jax import PyTree, description, paths, peek, put, settle

_SMALL = 512  # Bytes. A larger field costs more to copy out of a shared row than to fetch alone.


class Layout(NamedTuple):
    """Checkpoints hold the arrays as they are, so a change to this needs a migration."""

    structure: Any
    fields: tuple[ShapeDtypeStruct, ...]
    groups: tuple[tuple[int, ...], ...]  # for each array, which fields it holds


@description("layout")
@dataclass(frozen=True)
class Store:
    arrays: tuple[Array, ...]  # each [capacity + 1, ...]
    layout: Layout

    @classmethod
    def empty(cls, like: PyTree, capacity: int) -> "Store":
        fields, structure = jax.tree.flatten(like)
        rows = jax.tree.map(lambda x: ShapeDtypeStruct((capacity + 1, *x.shape), x.dtype), like)
        specs = jax.eval_shape(cls((), _layout(structure, tuple(fields))).pack, rows)
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), specs)

    @property
    def like(self) -> PyTree:
        """The shape and dtype of each field of an item."""
        return self.layout.structure.unflatten(self.layout.fields)

    def read(self, slot: Array) -> PyTree:
        def rows(array: Array, group: tuple[int, ...]) -> Array:
            # Or XLA would fetch each field's part of the rows in a loop of its own.
            return lax.optimization_barrier(peek(array, slot)) if group[1:] else peek(array, slot)

        slot = settle(slot)
        return Store(tuple(map(rows, self.arrays, self.layout.groups)), self.layout).unpack()

    def write(self, slot: Array, items: PyTree) -> "Store":
        """Writes rows to distinct slots, and drops those for no slot."""

        def one(array: Array, rows: Array) -> Array:
            return put(array, jnp.where(slot < len(array) - 1, slot, -1), rows)

        return jax.tree.map(one, self, self.pack(items))

    def pack(self, items: PyTree) -> "Store":
        """A store of this layout that holds these rows."""
        fields = list(map(_encode, self.layout.structure.flatten_up_to(items)))

        def join(group: tuple[int, ...]) -> Array:
            if not group[1:]:
                return fields[group[0]]
            shapes = [(len(fields[i]), self.layout.fields[i].size) for i in group]
            columns = [fields[i].reshape(shape) for i, shape in zip(group, shapes, strict=True)]
            return jnp.concatenate(columns, axis=1, dtype=fields[group[0]].dtype)

        return Store(tuple(map(join, self.layout.groups)), self.layout)

    def unpack(self) -> PyTree:
        """All rows, with any leading axes that the arrays have."""
        return self.layout.structure.unflatten(map(self.field, range(len(self.layout.fields))))

    def field(self, number: int) -> Array:
        """All rows of one field."""
        _, fields, groups = self.layout
        array, group = next(
            each for each in zip(self.arrays, groups, strict=True) if number in each[1]
        )
        if not group[1:]:
            return _decode(array, fields[number].dtype)
        start = sum(fields[i].size for i in itertools.takewhile(number.__ne__, group))
        columns = _decode(array[..., start : start + fields[number].size], fields[number].dtype)
        return columns.reshape((*array.shape[:-1], *fields[number].shape))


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
def _layout(structure: Any, fields: tuple[ShapeDtypeStruct, ...]) -> Layout:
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
    return Layout(structure, fields, tuple(map(tuple, groups.values())))
