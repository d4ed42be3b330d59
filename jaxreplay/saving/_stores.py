"""A state's storages as a checkpoint's arrays, which are named by role and number, as "obs_0".

Whatever the storage, the arrays have the rows of a `DeviceStorage`. So any can load any other's.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxreplay._buffers.state import Stores
from jaxreplay._common.pytrees import leaf_names
from jaxreplay._storage.device import Layout, layout_of
from jaxreplay._storage.storage import FieldNumbers, FieldRows, Storage
from jaxreplay.saving import _arrays
from jaxreplay.saving._arrays import Part, Streamed, Untiled
from jaxreplay.saving._cuts import Read

UsedRows = Callable[[str, Part], np.ndarray]  # It gives the rows in use of a part of a role.


def device_arrays(stores: Stores, used: UsedRows | None = None) -> dict[str, Untiled]:
    """Returns the arrays of storages on the device, in the order of their leaves."""
    arrays = {}
    for role, layout in _layouts(stores).items():
        own_used = None if used is None else functools.partial(used, role)
        for number, tiling in enumerate(layout.tilings):
            arrays[f"{role}_{number}"] = Untiled(stores[role].arrays[number], tiling, own_used)
    return arrays


def streamed_arrays(stores: Stores, used: UsedRows) -> dict[str, Streamed]:
    """Returns the arrays of any storages, which are read a block at a time as they are written."""
    return {
        f"{role}_{number}": Streamed(stores[role], layout, number, row_spec, used(role, ()))
        for role, layout in _layouts(stores).items()
        for number, row_spec in enumerate(layout.row_specs())
    }


def describe_packing(stores: Stores) -> dict[str, list[str]]:
    """Returns the names of the fields in each array."""
    packing = {}
    for role, layout in _layouts(stores).items():
        names = leaf_names(stores[role].item_spec)
        for number, group in enumerate(layout.groups):
            packing[f"{role}_{number}"] = [names[field] for field in group]
    return packing


def refill(store: Storage, role: str, read: Read, used: np.ndarray) -> Storage:
    """Returns the storage with its `used` rows overwritten by the saved ones, a block at a time."""
    layout = layout_of(store.item_spec, store.capacity)
    saved_arrays = [read(f"{role}_{number}", ()) for number in range(len(layout.groups))]
    whole_stack = [slice(None)] * len(store.stack_shape)

    def read_block(block: slice, numbers: FieldNumbers) -> list[FieldRows]:
        rows = [_arrays.load(array[(*whole_stack, block)]) for array in saved_arrays]
        return [layout.unpack(rows, number) for number in numbers]

    return store.overwritten(read_block, used)


def _layouts(stores: Stores) -> dict[str, Layout]:
    present = sorted(role for role, store in stores.items() if store is not None)
    return {role: layout_of(stores[role].item_spec, stores[role].capacity) for role in present}
