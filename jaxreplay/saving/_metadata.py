"""The JSON metadata of a checkpoint or a journal, and checks of a buffer against it."""

import json
from typing import Any

import jax
import numpy as np

from jaxreplay._buffers.state import State
from jaxreplay._common.pytrees import PyTree, leaf_names

VERSIONS = {"checkpoint": 2, "journal": 3}

Metadata = dict[str, Any]  # A JSON object.

_UNRESIZABLE = {
    "kind",
    "view",
    "length",
    "period",
    "num_buckets",
    "num_shards",
    "group_size",
    "max_open",
}


def header(kind: str) -> Metadata:
    """Returns the format and the version in which a "checkpoint" or "journal" is written."""
    return {"format": f"jaxreplay-{kind}", "version": VERSIONS[kind]}


def encode(metadata: Metadata) -> bytes:
    """Returns the metadata as JSON, always with the same bytes."""
    return json.dumps(metadata, sort_keys=True, separators=(",", ":")).encode()


def check_version(metadata: object, kind: str, source: object) -> None:
    """Raises unless this release can read the metadata. `source` names their file, for errors."""
    if not isinstance(metadata, dict) or metadata.get("format") != f"jaxreplay-{kind}":
        raise ValueError(f"{source} is not a jaxreplay {kind}.")
    if metadata.get("version") not in range(1, VERSIONS[kind] + 1):
        raise ValueError(
            f"{source} has format version {metadata.get('version')}, but this release reads up to "
            f"{VERSIONS[kind]}. It was written by a newer jaxreplay: upgrade to read it."
        )


def check_settings(saved: Metadata, given: Metadata, source: object) -> None:
    """Raises unless a buffer has the settings with which a state was saved."""
    differing = [name for name in saved | given if saved.get(name) != given.get(name)]
    if not differing:
        return
    name = differing[0]
    moves_streams = "num_envs" in differing and saved.get("kind") == "SequenceBuffer"
    advice = ""
    if moves_streams and "num_shards" not in saved:
        advice = "; a jxr.Mixed can then sample it beside a new one, of any num_envs"
    elif not moves_streams and _UNRESIZABLE.isdisjoint(differing):
        advice = "; jxr.resize can then move the items to another"
    raise ValueError(
        f"{source} is from a buffer with {_describe_setting(name, saved.get(name))}, but this one "
        f"has {_describe_setting(name, given.get(name))}. Open it with the buffer that wrote "
        f"it{advice}."
    )


def _describe_setting(name: str, value: Any) -> str:
    """Returns a setting in a user's words. Of a view, only the steps that it needs are saved."""
    if name != "view" or not isinstance(value, dict):
        return f"{name}={value}"
    later = "all" if value.get("after") is None else value["after"]
    return (
        f"a view that needs {value.get('before')} earlier steps and {later} later ones "
        f"(period={value.get('period')}, across_episodes={value.get('across')})"
    )


def describe_fields(state: State) -> dict[str, list[Metadata]]:
    """Returns the name, dtype and shape of each field of the "items", and of their "keys"."""

    def describe(item_spec: PyTree) -> list[Metadata]:
        return [
            {"name": name, "dtype": str(spec.dtype), "shape": list(spec.shape)}
            for name, spec in leaves_by_name(item_spec)
        ]

    keys = state.stores.get("keys")
    key_spec = None if keys is None else keys.item_spec
    return {"items": describe(state.item_spec), "keys": describe(key_spec)}


def check_fields(metadata: Metadata, state: State, source: object) -> None:
    """Raises unless a state's items and keys have the fields that were saved."""
    for role, given in describe_fields(state).items():
        saved = metadata[role]
        if saved != given:
            what = "the example" if role == "items" else "the result of unique"
            raise ValueError(
                f"{source} holds {_list_unmatched(saved, given)}, but {what} has "
                f"{_list_unmatched(given, saved)}."
            )


def describe_shapes(arrays: dict[str, Any]) -> Metadata:
    """Returns the metadata that lists each array's shape and dtype."""
    shapes = {name: [list(array.shape), str(array.dtype)] for name, array in arrays.items()}
    return {"shapes": shapes}


def field_type(field: Metadata) -> str:
    """Returns a described field's type in words such as "float32[4]"."""
    return f"{field['dtype']}{field['shape']}"


def leaves_by_name(tree: PyTree) -> list[tuple[str, Any]]:
    """Returns each leaf with its name, such as "obs/image", sorted by those names."""
    named_leaves = zip(leaf_names(tree), jax.tree.leaves(tree), strict=True)
    return sorted(named_leaves, key=lambda pair: pair[0])


def with_leaves_by_name(tree: PyTree, leaves: list[Any]) -> PyTree:
    """Returns a pytree like `tree` around other leaves, which are sorted by their names."""
    names = leaf_names(tree)
    by_name = sorted(range(len(names)), key=names.__getitem__)
    return jax.tree.unflatten(jax.tree.structure(tree), [leaves[i] for i in np.argsort(by_name)])


def _list_unmatched(fields: list[Metadata], others: list[Metadata]) -> str:
    spelled = [
        f"{field['name']}: {field_type(field)}" if field["name"] else field_type(field)
        for field in fields
        if field not in others
    ]
    return ", ".join(spelled) or "no such field"
