"""Registers dataclasses as pytrees, and names the leaves of a pytree."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import jax

C = TypeVar("C", bound=type)

PyTree = Any  # Nested tuples, dicts and records of arrays. Python's types cannot express this.
Structure = Any  # A `PyTreeDef`, whose methods type checkers cannot see.
LeafPath = tuple[str, ...]  # The keys or attribute names that lead to a leaf.
FieldNames = tuple[str, ...]  # The keys or attribute names of some children of a tree's root.

# As a field's metadata, this makes the field part of the pytree's structure, and not a leaf.
STATIC = {"static": True}


def pytree_dataclass(cls: C) -> C:
    """Makes a frozen dataclass of settings a pytree, such as a buffer, a sampler or an agent.

    JAX's own registration does not suit those. It calls the constructor to rebuild an instance,
    whose checks would then meet tracers, axis numbers and placeholders. It also takes two classes
    with like fields for equal, and so may run the program that it compiled for the other.
    """
    traced, static = _split_fields(cls)

    def flatten(instance: object) -> tuple[list[PyTree], tuple[object, ...]]:
        children = [getattr(instance, name) for name in traced]
        settings = tuple(getattr(instance, name) for name in static)
        return children, settings

    def flatten_with_keys(instance: object) -> tuple[list[PyTree], tuple[object, ...]]:
        children, settings = flatten(instance)
        keys = [jax.tree_util.GetAttrKey(name) for name in traced]
        return list(zip(keys, children, strict=True)), settings

    def unflatten(settings: tuple[object, ...], children: Iterable[PyTree]) -> object:
        instance: object = object.__new__(cls)
        vars(instance).update(zip(static, settings, strict=True))
        vars(instance).update(zip(traced, children, strict=True))
        return instance

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def register_dataclass(cls: C) -> C:
    """Makes a dataclass that only holds arrays a pytree, by JAX's own registration.

    That flattens in C++, so it is quicker than `pytree_dataclass` for the states and batches that
    every call passes. Older versions of JAX need to be told the fields.
    """
    traced, static = _split_fields(cls)
    jax.tree_util.register_dataclass(cls, data_fields=traced, meta_fields=static)
    return cls


def _split_fields(cls: type) -> tuple[list[str], list[str]]:
    """Returns the names of a dataclass's traced fields, and those of its static ones."""
    fields = dataclasses.fields(cast(Any, cls))
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]
    return traced, static


def flatten(tree: PyTree) -> tuple[list[Any], Structure]:
    """Returns a pytree's leaves, and its structure as a type whose methods can be called."""
    return jax.tree.flatten(tree)


def leaf_names(tree: PyTree) -> list[str]:
    """Returns the name of each leaf, such as "obs/image"."""
    return ["/".join(path) for path in leaf_paths(tree)]


def leaf_paths(tree: PyTree) -> list[LeafPath]:
    """Returns the path of each leaf, such as ("obs", "image")."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return [tuple(map(_entry_name, path)) for path, _ in leaves]


def named_children(tree: PyTree) -> dict[str, tuple[object, PyTree]]:
    """Returns, by name, the path entry and the value of each child of the tree's root."""
    nodes = jax.tree_util.tree_leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {_entry_name(entry): (entry, child) for (entry,), child in nodes}


def only_children(tree: PyTree, names: FieldNames | None) -> PyTree:
    """Returns the tree with None for each child of its root that is not named. None keeps all."""
    if names is None:
        return tree

    def keep_if_named(path: tuple[object, ...], child: PyTree) -> PyTree:
        is_child = len(path) > 0  # Otherwise the tree is a single array.
        return child if is_child and _entry_name(path[0]) in names else None

    return jax.tree_util.tree_map_with_path(
        keep_if_named, tree, is_leaf=lambda node: node is not tree
    )


def _entry_name(entry: object) -> str:
    """Returns the key, index or attribute name of a path's entry, without brackets or a dot."""
    match entry:
        case jax.tree_util.DictKey() | jax.tree_util.FlattenedIndexKey():
            return str(entry.key)
        case jax.tree_util.SequenceKey():
            return str(entry.idx)
        case jax.tree_util.GetAttrKey():
            return entry.name
    return str(entry)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
