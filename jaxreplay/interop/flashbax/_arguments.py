"""Checks of sizes and of added batches, whose messages use flashbax's names and order of axes."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.interop.flashbax._results import PyTree

# The leading axes of a batch, by name. Each has a fixed size, or None for any.
Axes = dict[str, int | None]


def check_sizes(least: int = 1, **sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, but is {size!r}.")


def check_at_most(name: str, size: int, limit_name: str, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{name} is {size}, but must be at most {limit_name}, which is {limit}.")


class Fields(NamedTuple):
    """The structure of one step's experience, and the shape and dtype of each leaf."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, experience: PyTree) -> "Fields":
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda given: given, experience))
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def checked(self, batch: PyTree, axes: Axes) -> tuple[PyTree, tuple[int, ...]]:
        """Returns the batch as arrays, and the sizes of its leading axes.

        As in flashbax, each dtype must be the stored one. So no row can be refused for a value that
        does not fit, and all environments always hold equally many steps.
        """
        named, structure = jax.tree_util.tree_flatten_with_path(batch)
        if structure != self.structure:
            raise ValueError(f"batch is a {structure}, but init was given a {self.structure}.")
        arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for _, x in named]
        first_sizes = zip(axes.values(), arrays[0].shape, strict=False)
        lead = tuple(fixed or size for fixed, size in first_sizes)

        for (path, _), array, stored in zip(named, arrays, self.leaves, strict=True):
            name = f"batch{jax.tree_util.keystr(path)}"
            if len(lead) != len(axes) or array.shape != (*lead, *stored.shape):
                sizes = [f"{axis}={size}" for axis, size in zip(axes, lead, strict=False)]
                expected = ", ".join([*sizes, *list(axes)[len(lead) :], *map(str, stored.shape)])
                raise ValueError(f"{name} has shape {array.shape}, but must have ({expected}).")
            if jax.dtypes.canonicalize_dtype(array.dtype) != stored.dtype:
                raise ValueError(f"{name} is {array.dtype}, but init was given {stored.dtype}.")
        return self.structure.unflatten(arrays), lead
