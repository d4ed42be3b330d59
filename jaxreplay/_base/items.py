"""Checks items against a buffer's *item spec*: a pytree with each field's shape and dtype."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxreplay._backend.versions import flatten_up_to, require_dtype
from jaxreplay._base import checks
from jaxreplay._base.checks import Shape, Values
from jaxreplay._common.pytrees import LeafPath, PyTree, Structure, flatten, named_children

ShapePattern = tuple[int | str, ...]  # A name, such as "batch", stands for any length.
KeyPath = tuple[object, ...]  # JAX's own path to a leaf.

_ONE_OR_A_BATCH: Sequence[ShapePattern] = (), ("batch",)


def item_spec_of(example: PyTree, name: str = "example") -> PyTree:
    """Returns the shape and dtype in which each field of one item is stored."""

    def field_spec(path: KeyPath, leaf: object) -> ShapeDtypeStruct:
        field = _field_name(name, path)
        array = leaf if isinstance(leaf, ShapeDtypeStruct) else checks.as_array(leaf, field)
        checks.dtype_rank(array.dtype, field)  # This raises unless it holds numbers.
        require_dtype(array.dtype, field)
        return ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))

    if not jax.tree.leaves(example):
        raise ValueError(f"{name} must hold at least one array or scalar, but is {example!r}.")
    return jax.tree_util.tree_map_with_path(field_spec, example)


def checked_items(
    items: PyTree,
    item_spec: PyTree,
    name: str = "items",
    *,
    batch_shapes: Sequence[ShapePattern] = _ONE_OR_A_BATCH,
) -> tuple[PyTree, Shape]:
    """Returns one item or a batch, and its batch shape, which must be one of `batch_shapes`.

    Fields on the host are converted to the stored dtypes. Raises if a field does not fit the spec.
    """
    specs, structure = flatten(item_spec)
    try:
        given = flatten_up_to(structure, items)
    except (TypeError, ValueError):
        raise ValueError(_describe_other_fields(items, item_spec, name)) from None
    if any(value is None for value in given):
        raise ValueError(_describe_other_fields(items, item_spec, name))
    names = _cached_field_names(name, structure)
    fields = [
        checks.typed(value, spec.dtype, field_name)
        for value, spec, field_name in zip(given, specs, names, strict=True)
    ]
    batch_shape = _batch_shape(fields[0], specs[0])
    all_agree = all(
        field.shape == batch_shape + spec.shape for field, spec in zip(fields, specs, strict=True)
    )
    is_allowed = any(_matches(batch_shape, pattern) for pattern in batch_shapes)
    if not (all_agree and is_allowed):
        _raise_for_first_bad_shape(fields, specs, names, batch_shapes)
    return structure.unflatten(fields), batch_shape


def checked_fields(
    items: PyTree, item_spec: PyTree, batch_shape: Shape, name: str = "items", path: LeafPath = ()
) -> dict[LeafPath, Values]:
    """Returns the fields of a batch that may omit some, by their paths.

    A dict may stand for any record, and None for any field.
    """
    if items is None:
        return {}
    if isinstance(item_spec, ShapeDtypeStruct):
        batch_shapes = [batch_shape, ()] if batch_shape == (1,) else [batch_shape]
        rows, _ = checked_items(items, item_spec, name, batch_shapes=batch_shapes)
        return {path: rows if rows.ndim > item_spec.ndim else rows[None]}

    if not (isinstance(items, dict) or type(items) is type(item_spec)):
        stored = ", ".join(field_names(item_spec, name)) or "nothing there"
        raise ValueError(f"{name} is a {type(items).__name__}, but this buffer stores {stored}.")
    child_specs = {key: spec for key, (_, spec) in named_children(item_spec).items()}
    fields: dict[LeafPath, Values] = {}
    for key, (entry, child) in named_children(items).items():
        if child is None:
            continue
        child_name = _field_name(name, (entry,))
        if child_specs.get(key) is None:
            raise ValueError(
                f"{child_name} cannot be written. The fields that can are "
                f"{', '.join(field_names(item_spec, name))}."
            )
        fields |= checked_fields(child, child_specs[key], batch_shape, child_name, (*path, key))
    return fields


def cast_items(items: PyTree, item_spec: PyTree) -> tuple[PyTree, Array]:
    """Returns checked items as [n, ...] in the stored dtypes, and bool[n]: which rows fit those."""
    specs, structure = flatten(item_spec)
    fields = []
    fits_by_field = []
    for given, spec in zip(structure.flatten_up_to(items), specs, strict=True):
        n = math.prod(_batch_shape(given, spec))
        rows = jnp.asarray(given).reshape(n, *spec.shape)  # Under `disable_jit` it may be NumPy's.
        field, fits = checks.cast(rows, spec.dtype)
        if fits.ndim:
            fits = fits.all(axis=range(1, fits.ndim))
        fields.append(field)
        fits_by_field.append(fits)
    row_fits = functools.reduce(jnp.logical_and, fits_by_field, jnp.ones(len(fields[0]), bool))
    return structure.unflatten(fields), row_fits


def batch_shape_of(items: PyTree, item_spec: PyTree) -> Shape:
    """Returns the axes with which every field of checked items leads."""
    return _batch_shape(jax.tree.leaves(items)[0], jax.tree.leaves(item_spec)[0])


def count_items(items: PyTree, item_spec: PyTree) -> int:
    """Returns how many rows checked items have."""
    return math.prod(batch_shape_of(items, item_spec))


def field_names(tree: PyTree, name: str) -> list[str]:
    """Returns how a user would spell each leaf of a pytree called `name`."""
    return [_field_name(name, path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]


def _field_name(name: str, path: KeyPath) -> str:
    return name + jax.tree_util.keystr(path).replace("'", '"')


@functools.lru_cache(maxsize=128)
def _cached_field_names(name: str, structure: Structure) -> list[str]:
    return field_names(structure.unflatten(range(structure.num_leaves)), name)


def _batch_shape(field: Values, spec: ShapeDtypeStruct) -> Shape:
    return field.shape[: max(field.ndim - spec.ndim, 0)]


def _matches(shape: Shape, pattern: ShapePattern) -> bool:
    if len(shape) != len(pattern):
        return False
    pairs = zip(shape, pattern, strict=True)
    return all(isinstance(wanted, str) or size == wanted for size, wanted in pairs)


def _raise_for_first_bad_shape(
    fields: list[Values],
    specs: list[ShapeDtypeStruct],
    names: list[str],
    batch_shapes: Sequence[ShapePattern],
) -> None:
    first_batch_shape = _batch_shape(fields[0], specs[0])
    for field, spec, name in zip(fields, specs, names, strict=True):
        patterns = [(*batch_shape, *spec.shape) for batch_shape in batch_shapes]
        if not any(_matches(field.shape, pattern) for pattern in patterns):
            allowed = " or ".join(str(pattern).replace("'", "") for pattern in patterns)
            raise ValueError(
                f"{name} has shape {field.shape}, but that does not fit a buffer which "
                f"stores {spec.shape} for each item. Pass {allowed}."
            )
        batch_shape = _batch_shape(field, spec)
        if batch_shape != first_batch_shape:
            raise ValueError(
                f"{name} has shape {field.shape}, which is {_describe_batch(batch_shape)}, but "
                f"{names[0]} has shape {fields[0].shape}, which is "
                f"{_describe_batch(first_batch_shape)}. "
                "Give every field the same rows: none is broadcast."
            )


def _describe_batch(batch_shape: Shape) -> str:
    return f"a batch of {' by '.join(map(str, batch_shape))}" if batch_shape else "one item"


def _describe_other_fields(items: PyTree, item_spec: PyTree, name: str) -> str:
    """Returns the message for items whose structure is not the spec's."""

    def is_list_of_numbers(node: object) -> bool:  # That is one field, and not several.
        return isinstance(node, list) and node is not items

    given = field_names(jax.tree.map(lambda _: 0, items, is_leaf=is_list_of_numbers), name)
    stored = field_names(item_spec, name)
    if type(items) is type(item_spec):
        if missing := [field for field in stored if not field.startswith(tuple(given))]:
            return f"{missing[0]} is missing. This buffer stores {', '.join(stored)}."
        if extra := [field for field in given if not field.startswith(tuple(stored))]:
            return f"{extra[0]} is not a field of this buffer, which stores {', '.join(stored)}."
    return (
        f"{name} has the structure {jax.tree.structure(items)!s:.200}, but this buffer stores "
        f"{jax.tree.structure(item_spec)}. A batch has that structure too, with rows in each field."
    )
