"""The states of the buffers: storage for the items, and an index over its slots."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree, leaf_names, register_dataclass
from jaxreplay._index.hash_table import HashTable
from jaxreplay._index.record_rings import RecordRings
from jaxreplay._index.ring import Ring
from jaxreplay._index.step_rings import StepRings
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.storage import Storage

R = TypeVar("R", Ring, StepRings, RecordRings)


@register_dataclass
@dataclass(frozen=True)
class Index(Generic[R]):
    """All of a state except its items. It stays on the device, wherever the items are stored."""

    table: SlotTable
    ring: R
    version: Array  # int32[], the current one
    hashes: HashTable | None = None

    def having(self, **fields: Any) -> "Index[R]":
        return dataclasses.replace(self, **fields)


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BufferState:
    """The state of a `Buffer`: a pytree of fixed-shape arrays, whose fields are private."""

    store: Storage
    # Results of a `unique` function are stored, since computing them again may round differently.
    keys: Storage | None
    index: Index[Ring]

    @property
    def like(self) -> PyTree:
        return self.store.like

    @property
    def stores(self) -> dict[str, Any]:
        return {"store": self.store, "keys": self.keys}

    def __repr__(self) -> str:
        return describe(self, self.like, self.index)


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class TrajectoryState:
    """The state of a `TrajectoryBuffer`: a pytree of fixed-shape arrays with private fields."""

    store: Storage  # steps, without observations or flags; the flags are in the index
    obs: Storage
    index: Index[StepRings]

    @property
    def like(self) -> Step:
        obs, flag = self.obs.like, jax.ShapeDtypeStruct((), bool)
        return self.store.like._replace(obs=obs, next_obs=obs, terminated=flag, truncated=flag)

    @property
    def stores(self) -> dict[str, Any]:
        return {"store": self.store, "obs": self.obs}

    def __repr__(self) -> str:
        return describe(self, self.store.like._replace(obs=self.obs.like), self.index)


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class SequenceState:
    """The state of a `SequenceBuffer`: a pytree of fixed-shape arrays with private fields."""

    store: Storage
    index: Index[RecordRings]

    @property
    def like(self) -> PyTree:
        return self.store.like

    @property
    def stores(self) -> dict[str, Any]:
        return {"store": self.store}

    def __repr__(self) -> str:
        return describe(self, self.like, self.index)


State = BufferState | TrajectoryState | SequenceState


def describe(state: Any, like: PyTree, index: Index) -> str:
    """A state's size and fields, instead of its arrays."""
    if not isinstance(index.version, Array | np.ndarray):
        return f"{type(state).__name__}({vars(state)})"
    known = not isinstance(index.version, jax.core.Tracer) and not _is_deleted(index.version)
    fields = ", ".join(
        f"{name.replace('/', '.') or 'items'}: {field.dtype}{list(field.shape)}"
        for name, field in zip(leaf_names(like), jax.tree.leaves(like), strict=True)
    )
    return f"{type(state).__name__}(size={index.ring.size if known else '?'}, {fields})"


def _is_deleted(array: Any) -> bool:
    return getattr(array, "is_deleted", bool)()
