"""The states of the buffers."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay import _checks
from jaxreplay._jax import PyTree, paths
from jaxreplay._lanes import Lanes
from jaxreplay._records import Step
from jaxreplay._ring import Ring
from jaxreplay._slots import Books
from jaxreplay._store import Store
from jaxreplay._unique import Chains


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BufferState:
    """All that a `Buffer` holds: a pytree of fixed-shape arrays, whose fields are private."""

    store: Store
    books: Books
    ring: Ring
    version: Array  # int32[], the current one
    # Results of a `unique` function are stored, since computing them again may round differently.
    keys: Store | None
    chains: Chains | None

    @property
    def size(self) -> Array:
        return self.ring.size

    @property
    def like(self) -> PyTree:
        return self.store.like

    @property
    def stores(self) -> dict[str, Store | None]:
        return {"store": self.store, "keys": self.keys}

    def __repr__(self) -> str:
        return describe(self, self.like, self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class TrajectoryState:
    """All that a `TrajectoryBuffer` holds: a pytree of fixed-shape arrays with private fields."""

    store: Store  # steps, less their observations, and their flags, which `lanes` holds
    obs: Store
    books: Books
    lanes: Lanes
    version: Array  # int32[], the current one

    @property
    def size(self) -> Array:
        return self.lanes.size.sum(-1, dtype=self.lanes.size.dtype)

    @property
    def like(self) -> Step:
        obs, flag = self.obs.like, jax.ShapeDtypeStruct((), bool)
        return self.store.like._replace(obs=obs, next_obs=obs, terminated=flag, truncated=flag)

    @property
    def stores(self) -> dict[str, Store | None]:
        return {"store": self.store, "obs": self.obs}

    def __repr__(self) -> str:
        return describe(self, self.store.like._replace(obs=self.obs.like), self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class ShardedState:
    """All that a `Sharded` holds. Its fields are private, and each is split over the mesh."""

    shards: Any  # a state, each leaf [num_shards, ...]
    # uint32[num_shards]; how often the items were dealt to new shards. Older ids then name nothing.
    deal: Array

    def __repr__(self) -> str:
        if not getattr(self.deal, "is_fully_addressable", True):
            return "ShardedState(on several processes)"
        return f"ShardedState({self.shards})"


def describe(state: Any, like: PyTree, inner: BufferState | TrajectoryState) -> str:
    """A state's size and fields, instead of its arrays."""
    if not isinstance(inner.version, Array | np.ndarray):
        return f"{type(state).__name__}({vars(state)})"
    known = not isinstance(inner.version, jax.core.Tracer) and not _is_deleted(inner.version)
    fields = ", ".join(
        f"{name.replace('/', '.') or 'items'}: {field.dtype}{list(field.shape)}"
        for name, field in zip(paths(like), jax.tree.leaves(like), strict=True)
    )
    return f"{type(state).__name__}(size={inner.size if known else '?'}, {fields})"


def _is_deleted(array: Any) -> bool:
    return getattr(array, "is_deleted", bool)()


def nbytes(buffer: Any, example: PyTree) -> int:
    """The size of `buffer.init(example)`, with nothing allocated."""
    state = jax.eval_shape(buffer.init, _checks.item_spec(example))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
