"""The states of the buffers: storage for the items, and an index over its slots."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array
from typing_extensions import Self

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree, leaf_names, register_dataclass
from jaxreplay._index.hash_table import HashTable
from jaxreplay._index.record_rings import RecordRings
from jaxreplay._index.ring import Ring
from jaxreplay._index.step_rings import StepRings
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.storage import Storage

R = TypeVar("R", Ring, StepRings, RecordRings)

Stores = dict[str, Any]  # Each `Storage` of a state by its role, or None if it is not needed.
Snapshot = dict[str, Array]  # An index as plain arrays. See `snapshot.py`.


@register_dataclass
@dataclass(frozen=True)
class Index(Generic[R]):
    """All of a state except its items. It stays on the device, wherever the items are stored."""

    table: SlotTable
    ring: R
    version: Array  # int32[]; the current policy version.
    hashes: HashTable | None = None  # Only a buffer with `unique` has one.

    def replace(self, **fields: Any) -> "Index[R]":
        return dataclasses.replace(self, **fields)


class State(abc.ABC):
    """What the states of the three plain buffers share."""

    store: Storage
    index: Index

    @property
    def item_spec(self) -> PyTree:
        """The shape and dtype of each field of a row that is added."""
        return self.store.item_spec

    @property
    @abc.abstractmethod
    def stores(self) -> Stores:
        """Each storage by its role, which is the name of its field."""

    def replace(self, **fields: Any) -> Self:
        return type(self)(**(vars(self) | fields))

    def __repr__(self) -> str:
        return describe_state(self, self.item_spec, self.index)


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BufferState(State):
    """The state of a `Buffer`: a pytree of fixed-shape arrays, whose fields are private."""

    store: Storage
    # Results of a `unique` function are stored, since computing them again may round differently.
    keys: Storage | None
    index: Index[Ring]

    @property
    def stores(self) -> Stores:
        return {"store": self.store, "keys": self.keys}


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class TrajectoryState(State):
    """The state of a `TrajectoryBuffer`: a pytree of fixed-shape arrays with private fields."""

    store: Storage  # Steps without their observations, and without the flags that the index has.
    obs: Storage
    index: Index[StepRings]

    @property
    def item_spec(self) -> Step:
        obs = self.obs.item_spec
        flag = jax.ShapeDtypeStruct((), bool)
        return self.store.item_spec._replace(obs=obs, next_obs=obs, terminated=flag, truncated=flag)

    @property
    def stores(self) -> Stores:
        return {"store": self.store, "obs": self.obs}

    def __repr__(self) -> str:
        stored_fields = self.store.item_spec._replace(obs=self.obs.item_spec)
        return describe_state(self, stored_fields, self.index)


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class SequenceState(State):
    """The state of a `SequenceBuffer`: a pytree of fixed-shape arrays with private fields."""

    store: Storage
    index: Index[RecordRings]

    @property
    def stores(self) -> Stores:
        return {"store": self.store}


def describe_state(state: object, item_spec: PyTree, index: Index) -> str:
    """Returns a state's `repr`, which shows its size and its fields instead of its arrays."""
    class_name = type(state).__name__
    any_leaf = index.version
    if not isinstance(any_leaf, Array | np.ndarray):  # JAX has put specs or axis numbers there.
        return f"{class_name}({vars(state)})"
    is_traced = isinstance(any_leaf, jax.core.Tracer)
    is_unknown = is_traced or (isinstance(any_leaf, Array) and any_leaf.is_deleted())
    size = "?" if is_unknown else index.ring.size
    fields = ", ".join(
        f"{name.replace('/', '.') or 'items'}: {field.dtype}{list(field.shape)}"
        for name, field in zip(leaf_names(item_spec), jax.tree.leaves(item_spec), strict=True)
    )
    return f"{class_name}(size={size}, {fields})"
