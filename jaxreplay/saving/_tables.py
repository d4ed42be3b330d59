"""Any buffer's state as named arrays, and back.

A *table* is a plain buffer with a stack of its states. The stack's axes are
those of the user's `vmap`, and then one of buckets or shards, if there are any.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks
from jaxreplay._base.stats import Count
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.snapshot import Snapshot, heads_for, index_of, snapshot_of
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import PyTree, leaf_names
from jaxreplay._storage.device import DeviceStorage, Layout, layout_of
from jaxreplay._storage.storage import Storage
from jaxreplay._wrappers.buckets import Buckets
from jaxreplay._wrappers.mesh import mapped
from jaxreplay._wrappers.shards import Shards
from jaxreplay.saving import _about, _arrays, _cuts
from jaxreplay.saving._about import About
from jaxreplay.saving._arrays import At, Streamed, Untiled
from jaxreplay.saving._cuts import Read
from jaxreplay.saving._redeal import Redeal
from jaxreplay.saving._team import Team
from jaxreplay.saving._used import used_rows

Fill = Callable[[PyTree], PyTree]
Used = Callable[[str, At], np.ndarray]  # Gives the rows in use of a role's storage, or of a part.


class Table:
    def __init__(self, buffer: Any) -> None:
        self.engine: Engine = engine_of(buffer)
        if not isinstance(self.engine, Engine):
            raise ValueError(f"buffer must be a buffer such as jxr.fifo(1000), but is {buffer!r}.")
        self.core, self.member_axis = self.engine.core, self.engine.member_axis
        self.settings = self.engine.settings()
        shared = isinstance(self.engine, Shards) and self.engine.mesh.is_multi_process
        self.team = Team.of_all() if shared else Team()

    def pack(self, state: PyTree, streamed: bool) -> tuple[About, dict[str, Any]]:
        """Returns a state's metadata and arrays. The items are not copied."""
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Index))
        lead = next((node.version.shape for node in nodes if isinstance(node, Index)), ())
        stack = lead[: len(lead) - len(self.member_axis)]
        self.engine.check(state, stack)
        inner, stores = self.engine.members(state), self.engine.stores(state)
        arrays = _stacked(
            _saved_snapshot, lead, _split(inner.index.version), self.core, inner.index
        )
        about: About = {"buffer": self.settings, "stack": list(stack)}
        about |= _about.fields(inner) | {"packing": _packing(stores)}
        if self.core.marks_of_rewrite and not lead and inner.index.table.counts[-1]:
            about["rewrites"] = int(inner.index.table.counts[-1])
        arrays |= self.engine.own_arrays(state)
        used = self._used(arrays)
        return about, arrays | (_streamed(stores, used) if streamed else _stored(stores, used))

    def copy_to_host(self, state: PyTree, into: PyTree) -> None:
        """Copies a state's items to those storages of the state `into` that are on the host."""
        stores = self.engine.stores(into).items()
        on_host = {role: store for role, store in stores if store and not store.traceable}
        if not on_host:
            return
        given = self.engine.stores(state)
        _, arrays = self.pack(state, streamed=False)
        used = self._used(arrays)
        for role, store in on_host.items():
            store.overwritten(given[role].read_block, used(role, ()))

    def check(self, about: About, example: PyTree, source: Any) -> None:
        saved = about["buffer"]
        if self._is_redealt(about) and not about["stack"]:
            sizes = saved.keys() & self.settings.keys() & {"num_shards", "capacity", "num_envs"}
            saved = saved | {name: self.settings[name] for name in sizes}
        _about.check_settings(saved, self.settings, source)
        _about.check_fields(about, self._unit.members(self._blank(example)), source)

    def unpack(self, about: About, example: PyTree, read: Read, source: Any) -> PyTree:
        blank = self._unit.stores(self._blank(example))
        arrays = self._arrays(about, example, read, source, _stored(blank))
        stores = jax.tree.unflatten(jax.tree.structure(blank), map(arrays.pop, _stored(blank)))
        return self._state(about, arrays, stores)

    def filler(self, about: About, example: PyTree, read: Read, source: Any) -> Fill:
        """Reads all but the items, and returns a function that streams them into a state."""
        if about["stack"]:
            raise ValueError(f"{source} holds a stack of {tuple(about['stack'])} states, not one.")
        arrays, lead = self._arrays(about, example, read, source, {}), self.member_axis.values()
        for name, spec in _stored(self._unit.stores(self._blank(example))).items():
            _check(read(name, ()), (*lead, *spec.shape), spec.dtype, name, source)

        def fill(state: PyTree) -> PyTree:
            old = self.engine.stores(state)
            used = self._used(arrays)
            stores = {role: old[role] and _refill(old[role], role, read, used) for role in old}
            return self._state(about, arrays, stores)

        return fill

    def _used(self, arrays: dict[str, Any]) -> Used:
        """Returns what tells the rows in use, from the arrays of a snapshot and a wrapper."""

        def used(role: str, at: At) -> np.ndarray:
            def fetch(name: str) -> Any:
                return _arrays.local_part(arrays[name], at)

            return used_rows(role, self.settings, fetch)

        return used

    def _state(self, about: About, arrays: dict[str, Any], stores: dict[str, Any]) -> PyTree:
        lead = (*about["stack"], *self.member_axis.values())
        snapshot = {name: array for name, array in arrays.items() if name != "strays"}
        if "rewrites" in about:  # Their place among the counts.
            snapshot["cuts"] = Count.of(about["rewrites"]).words()
        given = snapshot, heads_for(self.core, stores)
        index = _stacked(index_of, lead, self._sharding(about), self.core, *given)
        return self.engine.assemble(index, stores, arrays)

    def _sharding(self, about: About) -> Any:
        if not isinstance(self.engine, Shards):
            return None
        spec = P(*[None] * len(about["stack"]), self.engine.axis)
        return jax.NamedSharding(self.engine.mesh, spec)

    def _arrays(
        self, about: About, example: PyTree, read: Read, source: Any, more: dict[str, Any]
    ) -> dict[str, Any]:
        """On the device: the snapshot, a wrapper's own arrays, and `more`."""
        blank, lead = self._blank(example), (*about["stack"], *self.member_axis.values())
        specs = jax.eval_shape(snapshot_of, self._unit.core, self._unit.members(blank).index)
        specs |= jax.eval_shape(self._unit.own_arrays, blank) | more
        sharding, parts = self._sharding(about), read
        if sharding is not None:
            specs["deal"] = ShapeDtypeStruct((), jnp.uint32)
        if self._is_redealt(about):
            redeal = Redeal(
                about["buffer"], self.settings, lambda *at: _arrays.load(read(*at)), source
            )
            parts = _redealt(redeal, specs)

        def place(name: str) -> jax.Array:
            spec = specs[name]
            tiling = spec.tiling if isinstance(spec, Untiled) else None
            shape, held = (*lead, *spec.shape), (*lead, *(spec.array if tiling else spec).shape)

            def load(index: Any) -> np.ndarray:
                at = index[: len(lead)]
                part = parts(name, at)
                _check(part, np.broadcast_to(0, shape)[at].shape, spec.dtype, name, source)
                return _arrays.load(part, tiling)

            if sharding is None:
                return jax.device_put(load(()))
            return jax.make_array_from_callback(held, sharding, load)

        arrays = {name: place(name) for name in specs}
        if isinstance(self.engine, Buckets):  # It has no axis of buckets.
            arrays["strays"] = jnp.asarray(_arrays.load(read("strays", ...)))
        return arrays

    def _is_redealt(self, about: About) -> bool:
        return about["buffer"].get("num_shards") != self.member_axis.get("num_shards")

    @functools.cached_property
    def _unit(self) -> Engine:
        """The engine of one state in the stack. All of a sweep have states of the same shapes."""
        one = self.core if self.member_axis else self.engine
        return jax.tree.map(lambda value: np.ravel(value)[0], one)

    def _blank(self, example: PyTree) -> PyTree:
        return jax.eval_shape(_init, self._unit, checks.item_spec(example))


@compiled()
def _init(engine: Engine, example: PyTree) -> PyTree:
    return engine.init(checks.item_spec(example), DeviceStorage.empty)


def _saved_snapshot(core: Core, index: Index) -> Snapshot:
    return _cuts.fold(snapshot_of(core, index))


def _check(part: Any, shape: tuple[int, ...], dtype: Any, name: str, source: Any) -> None:
    if (part.shape, _arrays.dtype_of(part)) != (shape, dtype):
        raise ValueError(f"In {source}, {name} must be {dtype}{list(shape)}.")


def _layouts(stores: dict[str, Any]) -> dict[str, Layout]:
    return {role: layout_of(one.like, one.capacity) for role, one in sorted(stores.items()) if one}


def _stored(stores: dict[str, Any], used: Used | None = None) -> dict[str, Any]:
    """The arrays of storages on the device, in the order of their leaves."""
    return {
        f"{role}_{i}": Untiled(
            stores[role].arrays[i], tiling, used and functools.partial(used, role)
        )
        for role, layout in _layouts(stores).items()
        for i, tiling in enumerate(layout.tilings)
    }


def _streamed(stores: dict[str, Any], used: Used) -> dict[str, Any]:
    return {
        f"{role}_{i}": Streamed(stores[role], layout, i, row, used(role, ()))
        for role, layout in _layouts(stores).items()
        for i, row in enumerate(layout.rows())
    }


def _packing(stores: dict[str, Any]) -> dict[str, list[str]]:
    """The names of the fields in each of those."""
    return {
        f"{role}_{i}": [leaf_names(stores[role].like)[field] for field in group]
        for role, layout in _layouts(stores).items()
        for i, group in enumerate(layout.groups)
    }


def _refill(store: Storage, role: str, read: Read, used: Used) -> Storage:
    layout = layout_of(store.like, store.capacity)
    saved = [read(f"{role}_{i}", ()) for i in range(len(layout.groups))]

    def read_block(rows: slice, numbers: tuple[int, ...]) -> list[Any]:
        at = (*[slice(None)] * len(store.stack), rows)
        arrays: Any = [_arrays.load(each[at]) for each in saved]
        return [layout.unpack(arrays, number) for number in numbers]

    return store.overwritten(read_block, used(role, ()))


def _redealt(redeal: Redeal, specs: dict[str, Any]) -> Read:
    shard = functools.cache(lambda number: redeal.shard(number, specs))
    return lambda name, at: shard(at[0].start or 0)[name][None]


def _split(version: Any) -> Any:
    """How a stack is split over a mesh, if it is."""
    sharding = getattr(version, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


@compiled("fn", "lead", "sharding")
def _stacked(
    fn: Callable[..., Any], lead: tuple[int, ...], sharding: Any, buffer: Core, *args: PyTree
) -> PyTree:
    """`fn(buffer, *args)`, mapped over leading axes. A hyperparameter may have the first."""

    def spread(value: jax.Array) -> jax.Array:
        value = jnp.asarray(value)  # Under `disable_jit` it may be a Python number.
        if value.shape != lead[: value.ndim]:
            raise ValueError(
                f"buffer is a sweep of shape {value.shape}, but state is a stack of {lead} states."
            )
        return jax.lax.broadcast_in_dim(value, lead, range(value.ndim))

    for _ in lead:
        fn = jax.vmap(fn)
    if sharding is not None:
        fn = mapped(fn, sharding.mesh, (sharding.spec,) * (1 + len(args)), sharding.spec)
    return fn(jax.tree.map(spread, buffer), *args)
