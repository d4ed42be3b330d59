"""What a kind of storage must do: read and write the rows at given slots."""

import abc
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._base.pytrees import PyTree

_BLOCK = 2**28  # Bytes of items that a pass over all of them holds at a time.


class Storage(abc.ABC):
    """`capacity` rows. It knows nothing of which hold items: that is the index's job.

    Slot number `capacity` stands for no slot. It reads as zeros, and a write to it is dropped.
    """

    traceable: ClassVar[bool] = False  # Whether it is a pytree that compiled code can use.

    @classmethod
    @abc.abstractmethod
    def empty(cls, like: PyTree, capacity: int) -> "Storage": ...

    @property
    @abc.abstractmethod
    def like(self) -> PyTree:
        """The shape and dtype of each field of an item."""

    @property
    @abc.abstractmethod
    def capacity(self) -> int: ...

    @abc.abstractmethod
    def read(self, slot: Array) -> PyTree:
        """The items at slots of any shape. A number above `capacity` may read any row."""

    @abc.abstractmethod
    def write(self, slot: Array, items: PyTree) -> "Storage":
        """Writes rows to distinct slots. Unless it is traceable, it may do so in place."""

    @classmethod
    def copy_of(cls, other: "Storage") -> "Storage":
        slot = iota(other.capacity)
        return cls.empty(other.like, other.capacity).write(slot, other.read(slot))

    def read_fields(self, slot: Array, numbers: tuple[int, ...]) -> list[Array]:
        """Some leaves of the items."""
        fields = jax.tree.leaves(self.read(slot))
        return [fields[number] for number in numbers]

    def for_all(self, fn: Callable[..., Array], numbers: tuple[int, ...], widen: int = 1) -> Array:
        """[capacity]: `fn(*fields)` over blocks of rows, where it holds `widen` times as much."""
        fields = jax.tree.leaves(self.like)
        row = widen * sum(fields[i].size * fields[i].dtype.itemsize for i in numbers)
        blocks = 1 + self.capacity * row // _BLOCK
        size = -(-self.capacity // blocks)

        def block(number: Any) -> Array:
            result = fn(*self.read_fields(number * size + iota(size), numbers))
            return jnp.broadcast_to(result, size)

        if blocks == 1:
            return block(0)
        return self.scan(lambda _, i: (None, block(i)), None, iota(blocks))[1].ravel()[
            : self.capacity
        ]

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
            results.append(result)
        return carry, jax.tree.map(lambda *each: jnp.stack(each), *results)
