"""What takes the place of storages on the host: in compiled code, and in a stack of states."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np

from jaxreplay._common.pytrees import STATIC, PyTree, flatten, pytree_dataclass
from jaxreplay._storage.storage import Fields, Storage


@jax.tree_util.register_static
@dataclass(frozen=True)
class Elsewhere(Storage):
    """Holds nothing. A draw from a state with this gives the slots to read, in place of data."""

    structure: Any
    fields: tuple[jax.ShapeDtypeStruct, ...]
    rows: int

    traceable = True
    readable = False

    @classmethod
    def empty(cls, like: PyTree, capacity: int) -> "Elsewhere":
        fields, structure = flatten(like)
        return cls(structure, tuple(fields), capacity)

    @property
    def like(self) -> PyTree:
        return self.structure.unflatten(self.fields)

    @property
    def capacity(self) -> int:
        return self.rows

    def read_fields(self, slot: Any, numbers: tuple[int, ...]) -> NoReturn:
        raise TypeError("Compiled code cannot read items that are on the host.")

    def write_fields(self, slot: Any, fields: Fields) -> NoReturn:
        raise TypeError("Compiled code cannot write items that are on the host.")


@pytree_dataclass
@dataclass(frozen=True)
class Staged(Storage):
    """Lets an add be compiled whole. The host reads its rows before, and writes them after."""

    stand_in: Elsewhere = dataclasses.field(metadata=STATIC)
    rows_read: PyTree  # What the add's one read gives, if it makes any.
    writes: tuple[tuple[Any, Fields], ...] = ()  # The slots and fields that it writes.

    traceable = True
    readable = False

    @property
    def like(self) -> PyTree:
        return self.stand_in.like

    @property
    def capacity(self) -> int:
        return self.stand_in.capacity

    def read_fields(self, slot: Any, numbers: tuple[int, ...]) -> list[Any]:
        fields = jax.tree.leaves(self.rows_read)
        return [fields[number] for number in numbers]

    def write_fields(self, slot: Any, fields: Fields) -> "Staged":
        return Staged(self.stand_in, self.rows_read, (*self.writes, (slot, fields)))


@dataclass(frozen=True, eq=False)
class Stack(Storage):
    """A storage for each member of a wrapper. Its rows lead with an axis of members."""

    members: Sequence[Storage]

    @property
    def like(self) -> PyTree:
        return self.members[0].like

    @property
    def capacity(self) -> int:
        return self.members[0].capacity

    @property
    def stack(self) -> tuple[int, ...]:
        return (len(self.members),)

    def read_fields(self, slot: Any, numbers: tuple[int, ...]) -> list[np.ndarray]:
        each = (member.read_fields(slot, numbers) for member in self.members)
        return [np.stack(field) for field in zip(*each, strict=True)]

    def write_fields(self, slot: Any, fields: Fields) -> "Stack":
        fields = jax.device_get(fields)
        for i, member in enumerate(self.members):
            member.write_fields(slot, {number: rows[i] for number, rows in fields.items()})
        return self

    def check(self) -> None:
        for member in self.members:
            member.check()

    @property
    def has_unwritten_rows(self) -> bool:
        return any(member.has_unwritten_rows for member in self.members)

    def flush(self) -> None:
        for member in self.members:
            member.flush()

    def read_across(self, slot: np.ndarray, where: np.ndarray) -> PyTree:
        """The items at slots that are numbered through all members, and zeros elsewhere."""
        member, slot = np.divmod(slot, self.capacity)
        first, *others = np.unique(member[where]).tolist() or [0]
        items = self.members[first].read(np.where(where & (member == first), slot, self.capacity))
        for number in others:
            own = where & (member == number)
            read = self.members[number].read(slot[own])
            for field, rows in zip(*map(jax.tree.leaves, (items, read)), strict=True):
                field[own] = rows
        return items
