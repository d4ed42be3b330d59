"""Stores a `SequenceBuffer`'s cuts in the top bit of its serial numbers, which no count reaches.

An array of their own would be plainer. But Orbax restores only into a tree with the same arrays,
so a user's checkpoint of format 1 would then no longer open.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay._buffers.state import Snapshot
from jaxreplay.saving import _arrays

Read = Callable[[str, Any], Any]  # It gives a saved array by name and index, for `_arrays.load`.

_CUT_BIT = np.array([2**31, 0], np.uint32)  # A serial is a high word and a low one.


def fold(snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot as it is stored."""
    if "cut" not in snapshot:
        return snapshot
    stored = dict(snapshot)
    bit = jnp.where(stored.pop("cut")[:, None], _CUT_BIT[None], 0)
    return stored | {"serial": stored["serial"] | bit}


def unfolding(read: Read) -> Read:
    """Returns a reader that gives `serial` and `cut` apart."""

    def read_unfolded(name: str, index: Any) -> Any:
        if name not in ("serial", "cut"):
            return read(name, index)
        stored = _arrays.load(read("serial", index))
        return (stored & _CUT_BIT).any(axis=-1) if name == "cut" else stored & ~_CUT_BIT

    return read_unfolded
