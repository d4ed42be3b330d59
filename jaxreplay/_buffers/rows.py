"""The rows of an add, on their way in: they are checked, then cast, and then validated.

`check_per_row` runs in Python, and raises for a bad value. `cast_rows` and `validate_rows` run in
compiled code, and mark the bad rows.
"""

import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.checks import Shape
from jaxreplay._base.items import cast_items
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import PyTree, Structure, flatten
from jaxreplay._parts.overflow import Overflow
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._rollouts.rollout import Rollout

T = TypeVar("T")

PerRow = Any  # A scalar, or an array with one value for each row. None stands for the default.


class Rows(NamedTuple):
    """The arguments of an add."""

    items: PyTree
    mask: PerRow
    priority: PerRow
    version: PerRow
    route: PerRow = None  # The bucket, the group or the environment to which each row goes.

    def without_items(self) -> "Rows":
        """Returns all that the work on the index needs."""
        return self._replace(items=None)


class ValidatedRows(NamedTuple):
    """The rows of an add without their items, with one value for each row and no defaults."""

    offered: Array  # bool[n]; the mask.
    is_valid: Array  # bool[n]; whether a row's fields, priority and version can all be stored.
    priority: Array  # float32[n]
    version: Array  # int32[n]

    @property
    def usable(self) -> Array:
        """Whether each row is offered and valid."""
        return self.offered & self.is_valid

    @property
    def num_invalid(self) -> Array:
        return count(self.offered & ~self.is_valid)


def check_per_row(rows: Rows, batch_shape: Shape, sampler: Sampler, overflow: Overflow) -> Rows:
    """Returns the rows with their mask, priority and version as arrays. Raises for a bad one."""
    mask = checks.mask(rows.mask, batch_shape)
    priority = rows.priority
    if priority is not None:
        signed = sampler._traits.signed
        priority = checks.priorities(priority, "priority", batch_shape, where=mask, signed=signed)
    elif overflow._traits.scored or sampler._traits.scored:
        part = overflow if overflow._traits.scored else sampler
        raise ValueError(f"{part} goes by each item's score, so add needs priority=.")
    version = rows.version
    if version is not None:
        version = checks.per_row(version, np.int32, "version", batch_shape)
    return Rows(rows.items, mask, priority, version, rows.route)


def cast_rows(rows: Rows, item_spec: PyTree) -> tuple[Rows, Array]:
    """Returns the rows along one axis and in the stored dtypes, and bool[n]: which fit those.

    A single row comes back with a second one that is masked out, and `drop_padding` takes that
    from the results. XLA makes a scatter of one row a slice update, which it may repeat inside
    later reads, and so have to copy the array.
    """
    rows = with_rollout_version(rows, item_spec)
    specs, structure = flatten(item_spec)
    items, mask, fits = _cast_and_pad(
        rows.items, rows.mask, structure=structure, specs=tuple(specs)
    )
    return rows._replace(items=items, mask=mask), fits


def drop_padding(results: T, num_rows: int) -> T:
    """Returns the results of an add of `num_rows`, without the row that `cast_rows` may add."""
    return _first_row(results) if num_rows == 1 else results


def validate_rows(sampler: Sampler, index: Index, rows: Rows, fits: Array) -> ValidatedRows:
    """Fills in the defaults of cast rows, and finds which are valid."""

    def for_each_row(value: Array) -> Array:
        return jnp.broadcast_to(jnp.ravel(value), fits.shape)

    offered = for_each_row(rows.mask)
    priority = for_each_row(index.table.max_priority if rows.priority is None else rows.priority)
    version = for_each_row(index.version if rows.version is None else rows.version)
    priority = priority.astype(jnp.float32)
    version, is_valid = checks.cast(version, jnp.int32)
    # The check is skipped if the priority is the default, and the sampler asks only that it be
    # finite.
    if rows.priority is not None or not sampler._traits.signed:
        is_valid &= sampler._accepts(priority, index.table.capacity)
    return ValidatedRows(offered, is_valid & fits, priority, version)


def with_rollout_version(rows: Rows, item_spec: PyTree) -> Rows:
    """Returns the rows, whose version is by default the `generation_step` of their `Rollout`.

    An item that holds several rollouts has the lowest of theirs, as a group does.
    """
    if rows.version is not None:
        return rows
    versions = []
    for rollout, rollout_spec in zip(_rollouts(rows.items), _rollouts(item_spec), strict=True):
        spec = rollout_spec.generation_step
        if isinstance(spec, ShapeDtypeStruct) and jnp.issubdtype(spec.dtype, jnp.integer):
            axes_of_one_item = tuple(range(-spec.ndim, 0))
            versions.append(rollout.generation_step.min(axis=axes_of_one_item))
    if not versions:
        return rows
    return rows._replace(version=functools.reduce(jnp.minimum, versions))


def _rollouts(tree: PyTree) -> list[Rollout]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Rollout))
    return [node for node in nodes if isinstance(node, Rollout)]


@compiled("structure", "specs")
def _cast_and_pad(
    items: PyTree, mask: Array, *, structure: Structure, specs: tuple[ShapeDtypeStruct, ...]
) -> tuple[PyTree, Array, Array]:
    items, fits = cast_items(items, structure.unflatten(specs))
    mask = jnp.broadcast_to(jnp.ravel(mask), fits.shape)
    if len(fits) == 1:
        items, fits = jax.tree.map(lambda field: jnp.concatenate([field, field]), (items, fits))
        mask &= iota(2) == 0
    return items, mask, fits


@compiled()
def _first_row(tree: T) -> T:
    return jax.tree.map(lambda field: field[:1], tree)
