"""Registers configuration dataclasses as pytrees, and names leaves."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax

C = TypeVar("C", bound=type)

PyTree = Any
Path = tuple[str, ...]  # The keys or attribute names that lead to a leaf.


def description(*static: str) -> Callable[[C], C]:
    """Makes a frozen dataclass a pytree whose fields are leaves, except those named.

    JAX rebuilds pytrees around tracers, axis numbers and placeholders. Unlike
    `register_dataclass`, this does so without running the constructor's checks on them. It
    also keeps classes apart: JAX takes two registered dataclasses with like fields for equal, and
    so may run the program that it compiled for the other.
    """

    def register(cls: C) -> C:
        traced = [f.name for f in dataclasses.fields(cast(Any, cls)) if f.name not in static]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, n) for n in traced], tuple(getattr(self, n) for n in static)

        def flatten_with_keys(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            leaves, fixed = flatten(self)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), leaves, strict=True)), fixed

        def unflatten(fixed: tuple[Any, ...], leaves: Iterable[Any]) -> Any:
            self: Any = object.__new__(cls)
            vars(self).update(zip((*static, *traced), (*fixed, *leaves), strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        return cls

    return register


def register_dataclass(cls: C) -> C:
    """Makes a dataclass a pytree. A field whose metadata has "static" is part of the structure."""
    fields = dataclasses.fields(cast(Any, cls))
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]
    jax.tree_util.register_dataclass(cls, data_fields=traced, meta_fields=static)
    return cls


def flatten(tree: PyTree) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose structure has methods that type checkers cannot see."""
    return jax.tree.flatten(tree)


def paths(tree: PyTree) -> list[str]:
    """The name of each leaf, such as "obs/image"."""
    return ["/".join(path) for path in leaf_paths(tree)]


def leaf_paths(tree: PyTree) -> list[Path]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return [tuple(map(_name, path)) for path, _ in leaves]


def children(tree: PyTree) -> dict[str, tuple[Any, PyTree]]:
    """By name, the path entry and the value of each child of a node."""
    nodes = jax.tree_util.tree_leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {_name(entry): (entry, child) for (entry,), child in nodes}


def _name(entry: Any) -> str:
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
