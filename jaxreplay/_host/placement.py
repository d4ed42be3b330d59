"""Makes and copies states whose items may be on the device, in host memory or on a disk."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base import checks
from jaxreplay._buffers.engine import Engine
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import context
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._storage.disk import DiskStorage
from jaxreplay._storage.host import HostStorage, Place, maker
from jaxreplay._storage.stand_ins import Elsewhere, Stack
from jaxreplay._storage.storage import Storage, is_storage
from jaxreplay._wrappers.sources import Sources
from jaxreplay.saving._checkpoint import copy_to_host

Places = Sequence[Place | None]  # One for each source. None is the device.


def checked_specs(engine: Any, example: PyTree) -> list[PyTree]:
    """Returns the spec of an item of each source."""
    if not isinstance(engine, Sources):
        return [checks.item_spec(example)]
    count = len(engine.cores)
    if type(example) not in (tuple, list) or len(example) != count:
        raise ValueError(
            f"For a Mixed, example must be a tuple with one for each of its {count} buffers."
        )
    return [checks.item_spec(one, f"example[{i}]") for i, one in enumerate(example)]


def checked_places(engine: Any, storage: Any) -> Places:
    count = len(engine.sources())
    if not isinstance(engine, Sources) or storage is None or isinstance(storage, HostStorage):
        storage = [storage] * count
    if not isinstance(storage, tuple | list) or len(storage) != count:
        raise ValueError(
            f"For a Mixed, storage must be a HostStorage, or a tuple with a storage or None for "
            f"each of its {count} buffers, but is {storage!r}."
        )
    for place in storage:
        if place is not None:
            checks.part("storage", place, Place, "jxr.HostStorage()")
    folders = [place for place in storage if isinstance(place, DiskStorage)]
    if len(set(folders)) < len(folders):
        raise ValueError(f"Each source needs a folder of its own, but storage is {storage!r}.")
    return tuple(storage)


def checked_state(engine: Any, state: PyTree, blank: PyTree) -> PyTree:
    """Returns a state that a user assigns, once it is sure that all of it can be copied."""
    engine.check(state)
    if isinstance(engine, Sources):
        state = tuple(state)
    if _shapes(state) != _shapes(blank):
        raise ValueError(f"state is a {state}, but this holds a {blank}.")
    context.refuse_tracers(state)
    return jax.block_until_ready(state)  # This raises if it was donated.


def joined(engine: Any, per_source: Sequence[Any]) -> Any:
    """Returns the sources' states or examples in the form that the buffer takes."""
    return tuple(per_source) if isinstance(engine, Sources) else per_source[0]


def blank_state(engine: Any, specs: list[PyTree]) -> PyTree:
    """Returns the shapes of a state whose items are all on the device."""
    return jax.eval_shape(lambda: empty_state(engine, specs, [None] * len(specs)))


def empty_state(engine: Any, specs: list[PyTree], places: Places) -> PyTree:
    each = zip(engine.sources(), specs, places, strict=True)
    return joined(engine, [_empty_source(source, spec, place) for source, spec, place in each])


def emptied(engine: Any, specs: list[PyTree], state: PyTree) -> PyTree:
    """Returns an empty state that takes over those storages of `state` that are on the host."""

    def keep_or_renew(new: Any, old: Any) -> Any:
        if not is_storage(new):
            return new
        return old if not old.traceable else _zeroed(old)

    pairs = zip(engine.sources(), specs, strict=True)
    bare = joined(engine, [source.init(spec, Elsewhere.empty) for source, spec in pairs])
    return jax.tree.map(keep_or_renew, bare, state, is_leaf=is_storage)


def copied_to_device(state: PyTree, blank: PyTree) -> PyTree:
    """Returns a copy of a state with all items on the device. `blank` has that state's shapes."""

    def copy(part: Any, blank_part: Any) -> Any:
        if is_storage(part) and not part.traceable:
            return _zeroed(blank_part).overwritten(part.read_block, np.ones(part.capacity, bool))
        return jax.tree.map(jnp.array, part)

    return jax.tree.map(copy, state, blank, is_leaf=is_storage)


def copied_into(own: PyTree, given: PyTree, buffer: Any) -> PyTree:
    """Returns a copy of `given` that overwrites the storages which `own` has on the host."""

    def copy(own_part: Any, part: Any) -> Any:
        if is_storage(own_part) and not own_part.traceable:
            return own_part
        return jax.tree.map(jnp.array, part)

    copy_to_host(buffer, given, own)
    return jax.tree.map(copy, own, given, is_leaf=is_storage)


def _empty_source(engine: Engine, spec: PyTree, place: Place | None) -> PyTree:
    if place is None:
        return engine.init(spec, DeviceStorage.empty)
    empty = maker(place)

    def storage_for(stand_in: Storage) -> Storage:
        if not engine.member_axis:
            return empty(stand_in.like, stand_in.capacity)
        (members,) = engine.member_axis.values()
        return Stack([empty(stand_in.like, stand_in.capacity) for _ in range(members)])

    bare = engine.init(spec, Elsewhere.empty)
    return jax.tree.map(lambda x: storage_for(x) if is_storage(x) else x, bare, is_leaf=is_storage)


def _zeroed(store: Any) -> Any:
    return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), store)


def _shapes(state: PyTree) -> Any:
    return jax.tree.structure(state), [(x.shape, x.dtype) for x in jax.tree.leaves(state)]
