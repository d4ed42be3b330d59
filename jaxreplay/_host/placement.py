"""Makes and copies states whose items may be on the device, in host memory or on a disk."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base import checks
from jaxreplay._base.items import item_spec_of
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.replay import AnyBuffer
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import context
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._storage.disk import DiskStorage
from jaxreplay._storage.host import HostStorage
from jaxreplay._storage.stand_ins import PlaceholderStorage, StackedStorage
from jaxreplay._storage.storage import Storage, StorageConfig, is_storage
from jaxreplay._wrappers.mixed_engine import MixedEngine
from jaxreplay.saving._checkpoint import copy_to_host

StorageConfigs = Sequence[StorageConfig | None]  # One for each source. None is the device.


def checked_item_specs(engine: Router, example: PyTree) -> list[PyTree]:
    """Returns the spec of an item of each source."""
    if not isinstance(engine, MixedEngine):
        return [item_spec_of(example)]
    num_sources = len(engine.cores)
    if type(example) not in (tuple, list) or len(example) != num_sources:
        raise ValueError(
            f"For a Mixed, example must be a tuple with one for each of its {num_sources} buffers."
        )
    return [item_spec_of(one, f"example[{i}]") for i, one in enumerate(example)]


def checked_storages(engine: Router, storage: Any) -> StorageConfigs:
    """Returns where each source keeps its items."""
    num_sources = len(engine.sources())
    if not isinstance(engine, MixedEngine) or storage is None or isinstance(storage, HostStorage):
        storage = [storage] * num_sources
    if not isinstance(storage, tuple | list) or len(storage) != num_sources:
        raise ValueError(
            f"For a Mixed, storage must be a HostStorage, or a tuple with a storage or None for "
            f"each of its {num_sources} buffers, but is {storage!r}."
        )
    for config in storage:
        if config is not None:
            checks.part("storage", config, StorageConfig, "jxr.HostStorage()")
    folders = [config for config in storage if isinstance(config, DiskStorage)]
    if len(set(folders)) < len(folders):
        raise ValueError(f"Each source needs a folder of its own, but storage is {storage!r}.")
    return tuple(storage)


def checked_state(engine: Router, state: PyTree, state_spec: PyTree) -> PyTree:
    """Returns a state that a user assigns, once it is sure that all of it can be copied."""
    engine.check_state(state)
    if isinstance(engine, MixedEngine):
        state = tuple(state)
    if _shapes(state) != _shapes(state_spec):
        raise ValueError(f"state is a {state}, but this holds a {state_spec}.")
    context.refuse_tracers(state)
    return jax.block_until_ready(state)  # This raises if it was donated.


def state_spec_of(engine: Router, item_specs: list[PyTree]) -> PyTree:
    """Returns the shapes of a state whose items are all on the device."""
    return jax.eval_shape(lambda: empty_state(engine, item_specs, [None] * len(item_specs)))


def empty_state(engine: Router, item_specs: list[PyTree], configs: StorageConfigs) -> PyTree:
    """Returns an empty state, with each source's items where its config says."""
    each = zip(engine.sources(), item_specs, configs, strict=True)
    return engine.join([_empty_source(source, spec, config) for source, spec, config in each])


def emptied(engine: Router, item_specs: list[PyTree], state: PyTree) -> PyTree:
    """Returns an empty state that takes over those storages of `state` that are on the host."""

    def keep_or_renew(new: Any, old: Any) -> Any:
        if not is_storage(new):
            return new
        return old if not old.traceable else _zeroed(old)

    pairs = zip(engine.sources(), item_specs, strict=True)
    without_items = engine.join(
        [source.init(spec, PlaceholderStorage.empty) for source, spec in pairs]
    )
    return jax.tree.map(keep_or_renew, without_items, state, is_leaf=is_storage)


def copied_to_device(state: PyTree, state_spec: PyTree) -> PyTree:
    """Returns a copy of a state with all items on the device. That has the shapes of the spec."""

    def copy(part: Any, spec_part: Any) -> Any:
        if is_storage(part) and not part.traceable:
            return _zeroed(spec_part).overwritten(part.read_block, np.ones(part.capacity, bool))
        return jax.tree.map(jnp.array, part)

    return jax.tree.map(copy, state, state_spec, is_leaf=is_storage)


def copied_into(own: PyTree, given: PyTree, buffer: AnyBuffer) -> PyTree:
    """Returns a copy of `given` that overwrites the storages which `own` has on the host."""

    def copy(own_part: Any, part: Any) -> Any:
        if is_storage(own_part) and not own_part.traceable:
            return own_part
        return jax.tree.map(jnp.array, part)

    copy_to_host(buffer, given, own)
    return jax.tree.map(copy, own, given, is_leaf=is_storage)


def _empty_source(engine: Engine, spec: PyTree, config: StorageConfig | None) -> PyTree:
    if config is None:
        return engine.init(spec, DeviceStorage.empty)
    make_storage = config._open()

    def fill_placeholder(node: object) -> object:
        if not isinstance(node, Storage):
            return node
        if not engine.member_axis:
            return make_storage(node.item_spec, node.capacity)
        [num_members] = engine.member_axis.values()
        members = [make_storage(node.item_spec, node.capacity) for _ in range(num_members)]
        return StackedStorage(members)

    without_items = engine.init(spec, PlaceholderStorage.empty)
    return jax.tree.map(fill_placeholder, without_items, is_leaf=is_storage)


def _zeroed(store: Storage) -> Storage:
    return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), store)


def _shapes(state: PyTree) -> object:
    return jax.tree.structure(state), [(x.shape, x.dtype) for x in jax.tree.leaves(state)]
