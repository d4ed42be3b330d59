"""The state of a `Buffer`."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay import _checks
from jaxreplay._jax import PyTree
from jaxreplay._ring import Ring
from jaxreplay._slots import Books
from jaxreplay._unique import Chains


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class BufferState:
    """All that a `Buffer` holds: a pytree of fixed-shape arrays, whose fields are private."""

    store: PyTree  # the item's structure, each field [capacity + 1, ...]
    books: Books
    ring: Ring
    version: Array  # int32[], the current one
    # Results of a `unique` function are stored, since computing them again may round differently.
    keys: PyTree | None  # each field [capacity + 1, ...]
    chains: Chains | None

    def __repr__(self) -> str:
        return describe(self, self.store, self.ring.size)


def describe(state: Any, store: PyTree, size: Any) -> str:
    """A state's size and fields, instead of its arrays."""
    if not isinstance(size, Array | np.ndarray):
        return f"{type(state).__name__}({vars(state)})"
    known = not isinstance(size, jax.core.Tracer) and not getattr(size, "is_deleted", bool)()
    fields = ", ".join(
        f"{jax.tree_util.keystr(path, simple=True, separator='.') or 'items'}: "
        f"{field.dtype}{list(field.shape[size.ndim + 1 :])}"
        for path, field in jax.tree_util.tree_leaves_with_path(store)
    )
    return f"{type(state).__name__}(size={size if known else '?'}, {fields})"


def nbytes(buffer: Any, example: PyTree) -> int:
    """The size of `buffer.init(example)`, with nothing allocated."""
    state = jax.eval_shape(buffer.init, _checks.item_spec(example))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
