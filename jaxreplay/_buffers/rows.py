"""Checks and casts the rows of an add."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks
from jaxreplay._common.pytrees import PyTree, flatten
from jaxreplay._rollouts.rollout import Rollout


class Rows(NamedTuple):
    """The checked arguments of an add. All but the items are scalars, or have one value per row."""

    items: PyTree
    mask: Any
    priority: Any  # None for the default, as is the version
    version: Any
    route: Any = None  # where a wrapper sends each row


def count_rows(items: PyTree, like: PyTree) -> int:
    field, spec = (jax.tree.leaves(tree)[0] for tree in (items, like))
    return math.prod(field.shape[: field.ndim - spec.ndim])


def with_rollout_version(rows: Rows, like: PyTree) -> Rows:
    """Returns the rows, whose version is by default the `generation_step` of their `Rollout`.

    An item that holds several rollouts has the lowest of theirs, as a group does.
    """
    if rows.version is not None:
        return rows
    steps = []
    for given, spec in zip(_rollouts(rows.items), _rollouts(like), strict=True):
        step = spec.generation_step
        if isinstance(step, jax.ShapeDtypeStruct) and jnp.issubdtype(step.dtype, jnp.integer):
            steps.append(given.generation_step.min(axis=tuple(range(-step.ndim, 0))))
    if not steps:
        return rows
    return rows._replace(version=functools.reduce(jnp.minimum, steps))


def cast(rows: Rows, like: PyTree) -> tuple[Rows, Array, int]:
    """Returns the rows flattened and cast, which of them fit the dtypes, and their number.

    A single row comes back with a second that is masked out. XLA makes a scatter of one row a
    slice update, which it may repeat inside later reads, and so have to copy the array.
    """
    rows = with_rollout_version(rows, like)
    fields, structure = flatten(like)
    items, mask, fits = _cast(rows.items, rows.mask, structure=structure, fields=tuple(fields))
    return rows._replace(items=items, mask=mask), fits, count_rows(rows.items, like)


def first_rows(tree: PyTree, n: int) -> PyTree:
    """Drops what `cast` added."""
    return _first_row(tree) if n == 1 else tree


def _rollouts(tree: PyTree) -> list[Rollout]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Rollout))
    return [node for node in nodes if isinstance(node, Rollout)]


@compiled("structure", "fields")
def _cast(items: PyTree, mask: Array, *, structure: Any, fields: Any) -> Any:
    items, fits = checks.cast_rows(items, structure.unflatten(fields))
    mask = jnp.broadcast_to(jnp.ravel(mask), fits.shape)
    if len(fits) == 1:
        items, fits = jax.tree.map(lambda field: jnp.concatenate([field, field]), (items, fits))
        mask &= iota(2) == 0
    return items, mask, fits


@compiled()
def _first_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda field: field[:1], tree)
