"""Checks of sizes and of added batches, whose messages use flashbax's names and order of axes."""

import numbers
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay.interop._types import PyTree

# The leading axes of a batch, by name. Each has a fixed size, or None for any.
Axes = dict[str, int | None]
Shape = tuple[int, ...]


def check_sizes(minimum: int = 1, **sizes: object) -> None:
    """Raises unless each of the named sizes is a whole number of at least `minimum`."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < minimum:
            raise ValueError(
                f"{name} must be a whole number of at least {minimum}, but is {size!r}."
            )


def check_at_most(name: str, size: int, limit_name: str, limit: int) -> None:
    """Raises if a size exceeds a limit, and names both."""
    if size > limit:
        raise ValueError(f"{name} is {size}, but must be at most {limit_name}, which is {limit}.")


class ExperienceSpec(NamedTuple):
    """The structure of one step's experience, and the shape and dtype of each leaf."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, experience: PyTree) -> "ExperienceSpec":
        """Returns the spec of the example that `init` was given."""
        shapes, structure = jax.tree.flatten(jax.eval_shape(lambda given: given, experience))
        leaves = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in shapes)
        return cls(structure, leaves)

    def check_batch(self, batch: PyTree, axes: Axes) -> tuple[PyTree, Shape]:
        """Returns the batch as arrays, and the sizes of its leading axes.

        As in flashbax, each dtype must be the stored one. So no row can be refused for a value that
        does not fit, and all environments always hold equally many steps.
        """
        leaves_with_paths, structure = jax.tree_util.tree_flatten_with_path(batch)
        if structure != self.structure:
            raise ValueError(f"batch is a {structure}, but init was given a {self.structure}.")
        names = [f"batch{jax.tree_util.keystr(path)}" for path, _ in leaves_with_paths]
        arrays = [_as_array(leaf) for _, leaf in leaves_with_paths]

        # The first array gives the sizes that are not fixed. It may have too few axes.
        sizes = zip(axes.values(), arrays[0].shape, strict=False)
        batch_shape = tuple(fixed_size or size for fixed_size, size in sizes)
        for name, array, spec in zip(names, arrays, self.leaves, strict=True):
            if len(batch_shape) != len(axes) or array.shape != (*batch_shape, *spec.shape):
                expected = _describe_shape(axes, batch_shape, spec.shape)
                raise ValueError(f"{name} has shape {array.shape}, but must have ({expected}).")
            if jax.dtypes.canonicalize_dtype(array.dtype) != spec.dtype:
                raise ValueError(f"{name} is {array.dtype}, but init was given {spec.dtype}.")
        return jax.tree.unflatten(self.structure, arrays), batch_shape


def _as_array(leaf: object) -> jax.Array | np.ndarray:
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)


def _describe_shape(axes: Axes, batch_shape: Shape, step_shape: Shape) -> str:
    """Returns a text such as "add_batch_size=2, time, 4", where `batch_shape` lacks the time."""
    known_axes = [f"{axis}={size}" for axis, size in zip(axes, batch_shape, strict=False)]
    unknown_axes = list(axes)[len(batch_shape) :]
    return ", ".join([*known_axes, *unknown_axes, *map(str, step_shape)])
