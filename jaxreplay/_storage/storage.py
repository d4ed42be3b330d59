"""What a kind of storage must do: read and write the rows at given slots."""

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._base.checks import Shape, Values
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import (
    FieldNames,
    PyTree,
    Structure,
    flatten,
    is_traced,
    only_children,
)

T = TypeVar("T")

# A pass over all items holds about this many bytes of them at a time.
_COMPILED_BLOCK_BYTES = 2**28
HOST_BLOCK_BYTES = 2**24

FieldRows = Any  # [n, ...] of one field: a JAX array, or on the host a NumPy one.
FieldNumbers = tuple[int, ...]  # Fields are numbered in the order of an item's leaves.
Fields = dict[int, FieldRows]  # Rows of some fields, by their numbers.
# This is called as `Storage.read_block` is.
ReadBlock = Callable[[slice, FieldNumbers], list[FieldRows]]


class Storage(abc.ABC):
    """`capacity` rows. It knows nothing of which hold items: that is the index's job.

    `no_slot`, the number `capacity`, reads as zeros, and a write to it is dropped.
    """

    traceable: ClassVar[bool] = False  # Whether it is a pytree that compiled code can use.
    readable: ClassVar[bool] = True  # Whether it holds the items, and is not a stand-in.

    @property
    @abc.abstractmethod
    def item_spec(self) -> PyTree:
        """The shape and dtype of each field of an item."""

    @property
    @abc.abstractmethod
    def capacity(self) -> int: ...

    @abc.abstractmethod
    def read_fields(self, slot: Values, numbers: FieldNumbers) -> list[FieldRows]:
        """Returns some fields at slots of any shape. A number above `no_slot` may read any row."""

    @abc.abstractmethod
    def write_fields(self, slot: Values, fields: Fields) -> "Storage":
        """Returns the storage with fields written to distinct slots. The host does so in place."""

    @property
    def no_slot(self) -> int:
        return self.capacity

    @property
    def all_fields(self) -> FieldNumbers:
        return tuple(range(len(jax.tree.leaves(self.item_spec))))

    def read(self, slot: Values, names: FieldNames | None = None) -> PyTree:
        """Returns the items at slots of any shape, or only their top-level fields of some names."""
        numbers, structure = _named_fields(jax.tree.structure(self.item_spec), names)
        return structure.unflatten(self.read_fields(slot, numbers))

    def write(self, slot: Values, items: PyTree) -> "Storage":
        """Returns the storage with [n, ...] items written to n distinct slots."""
        return self.write_fields(slot, dict(enumerate(jax.tree.leaves(items))))

    def map_rows(self, fn: Callable[..., Array], numbers: FieldNumbers, growth: int = 1) -> Array:
        """Returns [capacity]: `fn(*fields)` of all rows, which it is given a block at a time.

        `growth` is how many times a block's bytes `fn` holds while it works.
        """
        total_bytes = self.capacity * growth * self._row_bytes(numbers)
        block_bytes = _COMPILED_BLOCK_BYTES if self.traceable else HOST_BLOCK_BYTES
        num_blocks = 1 + total_bytes // block_bytes
        block_size = ceil_div(self.capacity, num_blocks)

        def map_block(number: Array | int) -> Array:
            slot = number * block_size + iota(block_size)
            result = fn(*self.read_fields(slot, numbers))
            return jnp.broadcast_to(result, block_size)

        if num_blocks == 1:
            return map_block(0)
        block_numbers = iota(num_blocks)
        # Outside compiled code, JAX would compile a loop anew on every call, and keep it.
        scan = self.scan if is_traced(block_numbers) else Storage.scan
        _, results = scan(lambda _, number: (None, map_block(number)), None, block_numbers)
        return results.ravel()[: self.capacity]

    def _row_bytes(self, numbers: FieldNumbers) -> int:
        specs = jax.tree.leaves(self.item_spec)
        return sum(specs[number].size * specs[number].dtype.itemsize for number in numbers)

    # Failures, which only a storage on the host can have.

    def check(self) -> None:
        """Raises if rows have been lost, so that a read would fail."""
        return

    @property
    def has_unwritten_rows(self) -> bool:
        """Whether an earlier write has failed, so that `retry_writes` must try it again."""
        return False

    def retry_writes(self) -> None:
        """Repeats the writes that have failed, and raises if one fails again."""
        return

    # Passes from Python over all rows. These also work on the storage of a stack of states.

    @property
    def stack_shape(self) -> Shape:
        """The axes with which the fields of a block lead."""
        return ()

    def blocks(self) -> Iterator[slice]:
        """Yields ranges of slots that cover the storage, each small enough to hold in memory."""
        row_bytes = self._row_bytes(self.all_fields) * math.prod(self.stack_shape)
        block_size = max(HOST_BLOCK_BYTES // max(row_bytes, 1), 1)
        for start in range(0, self.capacity, block_size):
            yield slice(start, min(start + block_size, self.capacity))

    def read_block(self, block: slice, numbers: FieldNumbers) -> list[FieldRows]:
        """Returns some fields of a range of slots."""
        return self.read_fields(np.arange(block.start, block.stop, dtype=np.int32), numbers)

    def write_block(self, slot: np.ndarray, fields: Fields) -> "Storage":
        """Returns the storage with fields written in place, so this one must not be used again."""
        self.write_fields(slot, fields).retry_writes()
        return self

    def overwritten(self, read_block: ReadBlock, used: np.ndarray) -> "Storage":
        """Returns the storage with new contents in the rows that bool[..., rows] marks.

        The other rows are not touched, so that on the host they take no memory.
        """
        store = self
        used_by_any: Any = used.reshape(-1, used.shape[-1]).any(axis=0)
        for block in self.blocks():
            if used_by_any[block].any():
                slot = np.where(
                    used_by_any[block], np.arange(block.start, block.stop), self.no_slot
                )
                fields = read_block(block, self.all_fields)
                store = store.write_block(slot, dict(enumerate(fields)))
        return store

    # Loops whose bodies read or write rows. They run in Python here, and a traceable storage
    # replaces them with JAX's.

    @staticmethod
    def while_loop(is_unfinished: Callable[[T], Any], step: Callable[[T], T], carry: T, /) -> T:
        while is_unfinished(carry):
            carry = step(carry)
        return carry

    @staticmethod
    def scan(step: Callable[..., Any], carry: Any, rows: PyTree, /) -> Any:
        results = []
        for i in range(len(jax.tree.leaves(rows)[0])):
            carry, result = step(carry, jax.tree.map(operator.itemgetter(i), rows))
            results.append(jax.block_until_ready(result))  # Otherwise the blocks would pile up.
        return carry, jax.tree.map(lambda *each: jnp.stack(each), *results)


@functools.lru_cache(maxsize=128)
def _named_fields(structure: Structure, names: FieldNames | None) -> tuple[FieldNumbers, Structure]:
    """Returns the numbers of the fields under some names, and the structure of only those."""
    numbered = structure.unflatten(range(structure.num_leaves))
    numbers, named_structure = flatten(only_children(numbered, names))
    return tuple(numbers), named_structure


StorageFactory = Callable[[PyTree, int], Storage]  # It maps an item spec and a capacity to one.


class StorageConfig(abc.ABC):
    """Says where a `Stateful` keeps its items. Its index stays on the device."""

    _can_be_copied: ClassVar[bool] = True

    @abc.abstractmethod
    def _open(self) -> StorageFactory:
        """Returns what makes the empty storages of one buffer."""


def is_storage(node: object) -> bool:
    return isinstance(node, Storage)
