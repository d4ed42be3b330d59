"""The JSON metadata of a checkpoint or journal, and checks against it."""

import json
from typing import Any

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree, leaf_names

VERSIONS = {"checkpoint": 2, "journal": 3}

About = dict[str, Any]

_FIXED = {"kind", "view", "length", "period", "num_buckets", "num_shards", "group_size", "max_open"}


def check_version(about: About, kind: str, source: Any) -> None:
    if not isinstance(about, dict) or about.get("format") != f"jaxreplay-{kind}":
        raise ValueError(f"{source} is not a jaxreplay {kind}.")
    if about.get("version") not in range(1, VERSIONS[kind] + 1):
        raise ValueError(
            f"{source} has format version {about.get('version')}, but this release reads up to "
            f"{VERSIONS[kind]}. It was written by a newer jaxreplay: upgrade to read it."
        )


def header(kind: str) -> About:
    return {"format": f"jaxreplay-{kind}", "version": VERSIONS[kind]}


def check_settings(saved: About, given: About, source: Any) -> None:
    other = [name for name in saved | given if saved.get(name) != given.get(name)]
    if other:
        movable = not _FIXED & set(other)
        advice = "; jxr.resize can then move the items to another" * movable
        raise ValueError(
            f"{source} is from a buffer with {other[0]}={saved.get(other[0])}, but this one has "
            f"{other[0]}={given.get(other[0])}. Open it with the buffer that wrote it{advice}."
        )


def named(tree: PyTree) -> list[tuple[str, Any]]:
    """The leaves with their paths, such as "obs/image", in the order of those."""
    return sorted(
        zip(leaf_names(tree), jax.tree.leaves(tree), strict=True), key=lambda pair: pair[0]
    )


def refill(tree: PyTree, leaves: list[Any]) -> PyTree:
    """A tree like `tree` around other leaves, which are in the order of `named`."""
    names = leaf_names(tree)
    order = sorted(range(len(names)), key=names.__getitem__)
    return jax.tree.unflatten(jax.tree.structure(tree), [leaves[i] for i in np.argsort(order)])


def likes(state: Any) -> dict[str, PyTree]:
    """The specs of an item, and of what a `unique` function makes of it."""
    keys = state.stores.get("keys")
    return {"items": state.like, "keys": keys and keys.like}


def fields(state: Any) -> dict[str, list[About]]:
    """The name, dtype and shape of each field of those."""
    return {
        role: [
            {"name": name, "dtype": str(x.dtype), "shape": list(x.shape)} for name, x in named(like)
        ]
        for role, like in likes(state).items()
    }


def check_fields(about: About, state: Any, source: Any) -> None:
    for role, given in fields(state).items():
        if about[role] != given:
            old, new = (
                ", ".join(spell(field) for field in these if field not in those) or "no such field"
                for these, those in ((about[role], given), (given, about[role]))
            )
            what = "the example" if role == "items" else "the result of unique"
            raise ValueError(f"{source} holds {old}, but {what} has {new}.")


def shapes(arrays: dict[str, Any]) -> About:
    return {"shapes": {name: [list(x.shape), str(x.dtype)] for name, x in arrays.items()}}


def type_of(field: About) -> str:
    return f"{field['dtype']}{field['shape']}"


def spell(field: About) -> str:
    return f"{field['name']}: {type_of(field)}".removeprefix(": ")


def encode(about: About) -> bytes:
    return json.dumps(about, sort_keys=True, separators=(",", ":")).encode()
