"""Turns any buffer's state into named arrays, and back.

A checkpoint has a *table* for each source of a mix, and for any other buffer just one. A table
holds a stack of states of one core. The stack's axes are those of the user's `vmap`, and then one
of buckets or shards, if there are any.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxreplay._backend.jit import compiled
from jaxreplay._base.checks import Shape
from jaxreplay._base.count import Count
from jaxreplay._base.items import item_spec_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.snapshot import heads_of_stored_keys, index_of, snapshot_of
from jaxreplay._buffers.state import Index, Snapshot, Stores
from jaxreplay._common.pytrees import PyTree
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._wrappers.mesh import map_over_mesh
from jaxreplay.saving import _arrays, _cuts, _metadata, _stores
from jaxreplay.saving._arrays import Part, Untiled
from jaxreplay.saving._cuts import Read
from jaxreplay.saving._metadata import Metadata
from jaxreplay.saving._processes import ProcessGroup
from jaxreplay.saving._reshard import Reshard
from jaxreplay.saving._stores import UsedRows
from jaxreplay.saving._used import used_rows

Fill = Callable[[PyTree], PyTree]  # It makes a state in the memory of the one that it is given.


class SavedTable(NamedTuple):
    """One table of a checkpoint that is being read."""

    metadata: Metadata
    read: Read
    source: object  # It names the checkpoint, for errors.


class Table:
    """Saves and loads the states of one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = engine.settings()
        self._member_shape = tuple(engine.member_axis.values())

    @property
    def processes(self) -> ProcessGroup:
        """The processes that hold a state between them."""
        sharding = self._engine.sharding(0)
        if sharding is None or sharding.is_fully_addressable:
            return ProcessGroup()
        return ProcessGroup.of_all()

    # Saving.

    def pack(self, state: PyTree, *, streamed: bool) -> tuple[Metadata, dict[str, Any]]:
        """Returns a state's metadata and arrays. The items are not copied.

        Args:
            streamed: Whether the items are to be read a block at a time, as from any storage.
        """
        engine = self._engine
        full_shape = _stack_shape_of(state)
        user_shape = full_shape[: len(full_shape) - len(self._member_shape)]
        engine.check_state(state, user_shape)
        core_state = engine.core_state(state)
        index = core_state.index
        stores = engine.stores(state)

        metadata: Metadata = {"buffer": self._settings, "stack": list(user_shape)}
        metadata |= _metadata.describe_fields(core_state)
        metadata["packing"] = _stores.describe_packing(stores)
        # Only a journal asks for this count, and that takes no stack of states.
        rewrites = 0 if full_shape else int(index.table.counter("rewrites"))
        if rewrites:
            metadata["rewrites"] = rewrites

        sharding = _mesh_sharding_of(index.version)
        arrays = _map_over_stack(_saved_snapshot, full_shape, sharding, engine.core, index)
        arrays |= engine.own_arrays(state)
        used = self._used_rows(arrays)
        if streamed:
            return metadata, arrays | _stores.streamed_arrays(stores, used)
        return metadata, arrays | _stores.device_arrays(stores, used)

    def copy_to_host(self, state: PyTree, into: PyTree) -> None:
        """Copies a state's items to those storages of the state `into` that are on the host."""
        targets = self._engine.stores(into).items()
        on_host = {role: store for role, store in targets if store and not store.traceable}
        if not on_host:
            return
        given = self._engine.stores(state)
        _, arrays = self.pack(state, streamed=False)
        used = self._used_rows(arrays)
        for role, store in on_host.items():
            store.overwritten(given[role].read_block, used(role, ()))

    def _used_rows(self, arrays: dict[str, Any]) -> UsedRows:
        """Returns what tells the rows in use, from the arrays of a snapshot and a wrapper."""

        def used(role: str, part: Part) -> np.ndarray:
            def fetch(name: str) -> Any:
                return _arrays.local_part(arrays[name], part)

            return used_rows(role, self._settings, fetch)

        return used

    # Loading.

    def check(self, saved: SavedTable, example: PyTree) -> None:
        """Raises unless a table was saved by this buffer, with items like the example."""
        settings = saved.metadata["buffer"]
        if self._is_resharded(saved) and not saved.metadata["stack"]:
            may_differ = (
                {"num_shards", "capacity", "num_envs"} & settings.keys() & self._settings.keys()
            )
            settings = settings | {name: self._settings[name] for name in may_differ}
        _metadata.check_settings(settings, self._settings, saved.source)
        core_state = self._member_engine.core_state(self._member_spec(example))
        _metadata.check_fields(saved.metadata, core_state, saved.source)

    def unpack(self, saved: SavedTable, example: PyTree) -> PyTree:
        """Returns the saved state, with its items on the device."""
        store_specs = self._member_engine.stores(self._member_spec(example))
        item_specs = _stores.device_arrays(store_specs)
        arrays = self._load_arrays(saved, self._array_specs(example) | item_specs)
        item_arrays = [arrays.pop(name) for name in item_specs]
        stores = jax.tree.unflatten(jax.tree.structure(store_specs), item_arrays)
        return self._assemble(saved, arrays, stores)

    def filler(self, saved: SavedTable, example: PyTree) -> Fill:
        """Reads all but the items, and returns a function that streams those into a state."""
        if saved.metadata["stack"]:
            stack_shape = tuple(saved.metadata["stack"])
            raise ValueError(f"{saved.source} holds a stack of {stack_shape} states, not one.")
        arrays = self._load_arrays(saved, self._array_specs(example))
        store_specs = self._member_engine.stores(self._member_spec(example))
        for name, spec in _stores.device_arrays(store_specs).items():
            shape = (*self._member_shape, *spec.shape)
            _check_array(saved.read(name, ()), shape, spec.dtype, name, saved.source)

        def fill(state: PyTree) -> PyTree:
            used = self._used_rows(arrays)
            stores = {
                role: store and _stores.refill(store, role, saved.read, used(role, ()))
                for role, store in self._engine.stores(state).items()
            }
            return self._assemble(saved, arrays, stores)

        return fill

    def _array_specs(self, example: PyTree) -> dict[str, Any]:
        """Returns the shapes that one member has of the snapshot and the wrapper's own arrays."""
        member = self._member_engine
        index = member.core_state(self._member_spec(example)).index
        return jax.eval_shape(snapshot_of, member.core, index) | self._engine.member_array_specs()

    def _load_arrays(self, saved: SavedTable, specs: dict[str, Any]) -> dict[str, Array]:
        """Returns the arrays with these specs, and the wrapper's shared ones, on their devices."""
        stack_shape = self._full_shape(saved)
        sharding = self._engine.sharding(len(saved.metadata["stack"]))
        read = self._resharding_reader(saved, specs) if self._is_resharded(saved) else saved.read

        def load(name: str) -> Array:
            spec = specs[name]
            is_tiled = isinstance(spec, Untiled)
            saved_shape = (*stack_shape, *spec.shape)

            def load_part(index: Any) -> np.ndarray:
                part = index[: len(stack_shape)]
                array = read(name, part)
                part_shape = np.broadcast_to(0, saved_shape)[part].shape
                _check_array(array, part_shape, spec.dtype, name, saved.source)
                return _arrays.load(array, spec.tiling if is_tiled else None)

            if sharding is None:
                return jax.device_put(load_part(()))
            device_shape = (*stack_shape, *spec.array.shape) if is_tiled else saved_shape
            return jax.make_array_from_callback(device_shape, sharding, load_part)

        arrays = {name: load(name) for name in specs}
        for name in self._engine.shared_arrays:
            arrays[name] = jnp.asarray(_arrays.load(saved.read(name, ...)))
        return arrays

    def _assemble(self, saved: SavedTable, arrays: dict[str, Array], stores: Stores) -> PyTree:
        engine = self._engine
        own_names = {*engine.member_array_specs(), *engine.shared_arrays}
        snapshot = {name: array for name, array in arrays.items() if name not in own_names}
        if "rewrites" in saved.metadata:
            snapshot["rewrites"] = Count.of(saved.metadata["rewrites"]).words()
        heads = heads_of_stored_keys(engine.core, stores)
        sharding = engine.sharding(len(saved.metadata["stack"]))
        index = _map_over_stack(
            index_of, self._full_shape(saved), sharding, engine.core, snapshot, heads
        )
        return engine.assemble(index, stores, {name: arrays[name] for name in own_names})

    def _full_shape(self, saved: SavedTable) -> Shape:
        return (*saved.metadata["stack"], *self._member_shape)

    def _is_resharded(self, saved: SavedTable) -> bool:
        return saved.metadata["buffer"].get("num_shards") != self._settings.get("num_shards")

    def _resharding_reader(self, saved: SavedTable, specs: dict[str, Any]) -> Read:
        """Returns what reads a table as if it had this buffer's number of shards."""

        def fetch_old(name: str, index: Any) -> np.ndarray:
            return _arrays.load(saved.read(name, index))

        reshard = Reshard(saved.metadata["buffer"], self._settings, fetch_old, saved.source)
        new_shard = functools.cache(lambda number: reshard.new_shard(number, specs))

        def read(name: str, part: Part) -> np.ndarray:
            number = part[0].start or 0
            return new_shard(number)[name][None]

        return read

    @functools.cached_property
    def _member_engine(self) -> Engine:
        """The engine of one state in the stack. All of a sweep have states of the same shapes."""
        engine = Engine(self._engine.core) if self._member_shape else self._engine
        return jax.tree.map(lambda values: np.ravel(values)[0], engine)

    def _member_spec(self, example: PyTree) -> PyTree:
        """Returns the shapes of one state in the stack."""
        return jax.eval_shape(_init, self._member_engine, item_spec_of(example))


@compiled()  # This way, it is traced once for all calls of `eval_shape`.
def _init(engine: Engine, example: PyTree) -> PyTree:
    return engine.init(item_spec_of(example), DeviceStorage.empty)


def _saved_snapshot(core: Core, index: Index) -> Snapshot:
    return _cuts.fold(snapshot_of(core, index))


def _check_array(array: Any, shape: Shape, dtype: np.dtype, name: str, source: object) -> None:
    if array.shape != shape or _arrays.dtype_of(array) != dtype:
        raise ValueError(f"In {source}, {name} must be {dtype}{list(shape)}.")


def _stack_shape_of(state: PyTree) -> Shape:
    """Returns the axes with which a state's arrays lead. It is not yet known to be a state."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Index)):
        if isinstance(node, Index):
            return node.version.shape
    return ()


def _mesh_sharding_of(array: Array) -> NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


@compiled("fn", "stack_shape", "sharding")
def _map_over_stack(
    fn: Callable[..., PyTree],
    stack_shape: Shape,
    sharding: NamedSharding | None,
    core: Core,
    *args: PyTree,
) -> PyTree:
    """Returns `fn(core, *args)` for each state of a stack. The core may be a sweep over it."""

    def for_each_state(hyperparameter: Array) -> Array:
        value = jnp.asarray(hyperparameter)  # Under `disable_jit` it may be a Python number.
        if value.shape != stack_shape[: value.ndim]:
            raise ValueError(
                f"buffer is a sweep of shape {value.shape}, but state is a stack of {stack_shape} "
                "states."
            )
        return jax.lax.broadcast_in_dim(value, stack_shape, range(value.ndim))

    for _ in stack_shape:
        fn = jax.vmap(fn)
    if sharding is not None:
        in_specs = (sharding.spec,) * (1 + len(args))
        fn = map_over_mesh(fn, sharding.mesh, in_specs, sharding.spec)
    return fn(jax.tree.map(for_each_state, core), *args)
