"""What takes the place of storages on the host: in compiled code, and in a stack of states."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import jax
import numpy as np

from jaxreplay._base.checks import Shape, Values
from jaxreplay._common.pytrees import (
    STATIC,
    FieldNames,
    PyTree,
    Structure,
    flatten,
    pytree_dataclass,
)
from jaxreplay._storage.storage import FieldNumbers, FieldRows, Fields, Storage

RecordedWrites = tuple[tuple[Values, Fields], ...]  # The arguments of each `write_fields`.


@jax.tree_util.register_static
@dataclass(frozen=True)
class PlaceholderStorage(Storage):
    """A storage that holds nothing. A sample from a state that has one is a `PlannedBatch`."""

    structure: Structure
    fields: tuple[jax.ShapeDtypeStruct, ...]
    num_slots: int

    traceable = True
    readable = False

    @classmethod
    def empty(cls, item_spec: PyTree, capacity: int) -> "PlaceholderStorage":
        fields, structure = flatten(item_spec)
        return cls(structure, tuple(fields), capacity)

    @property
    def item_spec(self) -> PyTree:
        return self.structure.unflatten(self.fields)

    @property
    def capacity(self) -> int:
        return self.num_slots

    def read_fields(self, slot: Values, numbers: FieldNumbers) -> NoReturn:
        raise TypeError("Compiled code cannot read items that are on the host.")

    def write_fields(self, slot: Values, fields: Fields) -> NoReturn:
        raise TypeError("Compiled code cannot write items that are on the host.")


@pytree_dataclass
@dataclass(frozen=True)
class StagedStorage(Storage):
    """A placeholder that lets an add be compiled as one program.

    The host makes the add's one read before the program runs, and its writes afterwards.
    """

    placeholder: Storage = dataclasses.field(metadata=STATIC)
    rows_read: PyTree  # What the read gives, if the add makes one.
    writes: RecordedWrites = ()

    traceable = True
    readable = False

    @property
    def item_spec(self) -> PyTree:
        return self.placeholder.item_spec

    @property
    def capacity(self) -> int:
        return self.placeholder.capacity

    def read_fields(self, slot: Values, numbers: FieldNumbers) -> list[FieldRows]:
        fields = jax.tree.leaves(self.rows_read)
        return [fields[number] for number in numbers]

    def write_fields(self, slot: Values, fields: Fields) -> "StagedStorage":
        return dataclasses.replace(self, writes=(*self.writes, (slot, fields)))


@dataclass(frozen=True, eq=False)
class StackedStorage(Storage):
    """A storage on the host for each member of a wrapper. Its rows lead with an axis of members."""

    members: Sequence[Storage]

    @property
    def item_spec(self) -> PyTree:
        return self.members[0].item_spec

    @property
    def capacity(self) -> int:
        return self.members[0].capacity

    @property
    def stack_shape(self) -> Shape:
        return (len(self.members),)

    def read_fields(self, slot: Values, numbers: FieldNumbers) -> list[np.ndarray]:
        fields_by_member = [member.read_fields(slot, numbers) for member in self.members]
        return [np.stack(field) for field in zip(*fields_by_member, strict=True)]

    def write_fields(self, slot: Values, fields: Fields) -> "StackedStorage":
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

    def retry_writes(self) -> None:
        for member in self.members:
            member.retry_writes()

    def read_across(self, slot: np.ndarray, valid: np.ndarray, names: FieldNames | None) -> PyTree:
        """Returns the items at slots that are numbered through all members, or zeros if invalid."""
        member, own_slot = np.divmod(slot, self.capacity)
        first, *others = np.unique(member[valid]).tolist() or [0]
        # Usually all rows are one member's. It reads them all, and any others fill theirs in.
        is_of_first = valid & (member == first)
        items = self.members[first].read(np.where(is_of_first, own_slot, self.no_slot), names)
        for number in others:
            is_own = valid & (member == number)
            own_fields = jax.tree.leaves(self.members[number].read(own_slot[is_own], names))
            for field, rows in zip(jax.tree.leaves(items), own_fields, strict=True):
                field[is_own] = rows
        return items
