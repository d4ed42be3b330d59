"""What a kind of storage must do: read and write the rows at given slots."""

import abc
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._backend.indexing import iota
from jaxreplay._common.pytrees import PyTree, is_traced

_BLOCK = 2**28  # Bytes of items that a compiled pass over all of them holds at a time.
STREAM = 2**24  # The same, for a pass on the host.

Fields = dict[int, Any]  # Rows of some leaves of the items, by their numbers.
ReadBlock = Callable[[slice, tuple[int, ...]], list[Any]]  # As `Storage.read_block`.


class Storage(abc.ABC):
    """`capacity` rows. It knows nothing of which hold items: that is the index's job.

    Slot number `capacity` stands for no slot. It reads as zeros, and a write to it is dropped.
    """

    traceable: ClassVar[bool] = False  # Whether it is a pytree that compiled code can use.
    readable: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def like(self) -> PyTree:
        """The shape and dtype of each field of an item."""

    @property
    @abc.abstractmethod
    def capacity(self) -> int: ...

    @abc.abstractmethod
    def read_fields(self, slot: Any, numbers: tuple[int, ...]) -> list[Any]:
        """Some leaves, at slots of any shape. A number above `capacity` may read any row."""

    @abc.abstractmethod
    def write_fields(self, slot: Any, fields: Fields) -> "Storage":
        """Writes to distinct slots. Unless it is traceable, it does so in place."""

    def check(self) -> None:
        """Raises if rows have been lost, so that a read would fail."""
        return

    @property
    def has_unwritten_rows(self) -> bool:
        """Whether an earlier write has not reached its place, so that `flush` must try again."""
        return False

    def flush(self) -> None:
        """Raises if an earlier write has still not reached its place."""
        return

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(range(len(jax.tree.leaves(self.like))))

    def read(self, slot: Any) -> PyTree:
        fields = self.read_fields(slot, self.numbers)
        return jax.tree.unflatten(jax.tree.structure(self.like), fields)

    def write(self, slot: Any, items: PyTree) -> "Storage":
        return self.write_fields(slot, dict(enumerate(jax.tree.leaves(items))))

    def for_all(self, fn: Callable[..., Any], numbers: tuple[int, ...], widen: int = 1) -> Any:
        """[capacity]: `fn(*fields)` over blocks of rows, where it holds `widen` times as much."""
        nbytes = self.capacity * widen * self._row_bytes(numbers)
        blocks = 1 + nbytes // (_BLOCK if self.traceable else STREAM)
        size = -(-self.capacity // blocks)

        def block(number: Any) -> Any:
            result = fn(*self.read_fields(number * size + iota(size), numbers))
            return jnp.broadcast_to(result, size)

        if blocks == 1:
            return block(0)
        block_numbers = iota(blocks)
        # Outside compiled code, JAX would compile a loop anew on every call, and keep it.
        scan = self.scan if is_traced(block_numbers) else Storage.scan
        _, results = scan(lambda _, i: (None, block(i)), None, block_numbers)
        return results.ravel()[: self.capacity]

    # Passes from Python over all rows. These also work on the storage of a stack of states.

    @property
    def stack(self) -> tuple[int, ...]:
        """The axes with which the fields of a block lead."""
        return ()

    def blocks(self) -> Iterator[slice]:
        row = self._row_bytes(self.numbers) * int(np.prod(self.stack))
        size = max(STREAM // max(row, 1), 1)
        return (slice(i, min(i + size, self.capacity)) for i in range(0, self.capacity, size))

    def read_block(self, rows: slice, numbers: tuple[int, ...]) -> list[Any]:
        return self.read_fields(np.r_[rows].astype(np.int32), numbers)

    def write_block(self, slot: np.ndarray, fields: Fields) -> "Storage":
        """In place, so this one must not be used again."""
        self.write_fields(slot, fields).flush()
        return self

    def overwritten(self, read_block: ReadBlock, used: np.ndarray) -> "Storage":
        """Returns the storage with new contents in the rows that bool[..., rows] marks.

        The other rows are not touched, so that on the host they take no memory.
        """
        store = self
        used_by_any: Any = used.reshape(-1, used.shape[-1]).any(axis=0)
        for rows in self.blocks():
            if used_by_any[rows].any():
                slot = np.where(used_by_any[rows], np.r_[rows], self.capacity)
                store = store.write_block(slot, dict(enumerate(read_block(rows, self.numbers))))
        return store

    # Loops whose bodies read or write rows. A traceable storage has compiled ones in their place.

    @staticmethod
    def while_loop(more: Callable[..., Any], step: Callable[..., Any], carry: Any, /) -> Any:
        while more(carry):
            carry = step(carry)
        return carry

    @staticmethod
    def scan(step: Callable[..., Any], carry: Any, rows: PyTree, /) -> Any:
        results = []
        for i in range(len(jax.tree.leaves(rows)[0])):
            carry, result = step(carry, jax.tree.map(operator.itemgetter(i), rows))
            results.append(jax.block_until_ready(result))  # Or the blocks would pile up.
        return carry, jax.tree.map(lambda *each: jnp.stack(each), *results)

    def _row_bytes(self, numbers: tuple[int, ...]) -> int:
        fields = jax.tree.leaves(self.like)
        return sum(fields[i].size * fields[i].dtype.itemsize for i in numbers)


Maker = Callable[[PyTree, int], Storage]  # An empty storage, from `like` and `capacity`.


def is_storage(node: Any) -> bool:
    return isinstance(node, Storage)
