"""Saves and loads the extras: what a user keeps beside a state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._backend.versions import wrap_key_data
from jaxreplay._base import checks
from jaxreplay._common.pytrees import PyTree
from jaxreplay.saving import _metadata
from jaxreplay.saving._folder import Folder
from jaxreplay.saving._metadata import Metadata


def pack(extras: PyTree) -> tuple[dict[str, Metadata], dict[str, Any]]:
    """Returns a note on each leaf, by its path, and the arrays that the notes name."""
    notes: dict[str, Metadata] = {}
    arrays = {}
    for number, (name, leaf) in enumerate(_metadata.leaves_by_name(extras)):
        if name in notes:
            raise ValueError(f"Two leaves of extras have the path {name!r}. Rename one.")
        if isinstance(leaf, str):
            notes[name] = {"text": leaf}
            continue
        array = checks.as_array(leaf, f"extras/{name}")
        if _is_key(array):
            array = jax.random.key_data(array)
        notes[name] = {"array": number}
        arrays[f"extra_{number}"] = array
    return notes, arrays


def unpack(folder: Folder, like: PyTree) -> PyTree:
    """Returns the saved extras that `like` names, each as the kind of value that it has there."""
    leaves = [_load_leaf(folder, name, leaf) for name, leaf in _metadata.leaves_by_name(like)]
    return _metadata.with_leaves_by_name(like, leaves)


def _load_leaf(folder: Folder, name: str, like: Any) -> Any:
    note = folder.metadata["extras"].get(name)
    if note is None:
        saved = ", ".join(folder.metadata["extras"]) or "none"
        raise ValueError(f"{folder.path} has no extra called {name!r}. It has {saved:.300}.")
    if isinstance(like, str) != ("text" in note):
        raise ValueError(f"Of extra {name!r} in {folder.path} and in like, only one is a string.")
    if isinstance(like, str):
        return note["text"]
    if _is_key(like):
        words = jax.eval_shape(jax.random.key_data, like)
        words = jax.ShapeDtypeStruct(words.shape, words.dtype, sharding=like.sharding)
        return wrap_key_data(_load_leaf(folder, name, words), like.dtype)

    array = folder.read(f"extra_{int(note['array'])}")
    spec = like if hasattr(like, "dtype") else np.asarray(like)
    # A counter often starts as a Python number, and comes out of `jit` as an array. So a scalar
    # need only be of the same kind.
    has_same_type = array.dtype == spec.dtype if array.ndim else array.dtype.kind == spec.dtype.kind
    if array.shape != spec.shape or not has_same_type:
        raise ValueError(
            f"Extra {name!r} in {folder.path} is {array.dtype}{list(array.shape)}, but in like it "
            f"is {spec.dtype}{list(spec.shape)}."
        )
    return _convert_like(array, like, name)


def _convert_like(array: np.ndarray, like: Any, name: str) -> Any:
    """Returns an array as a Python number, a NumPy value or a JAX array, whichever `like` is."""
    if not hasattr(like, "dtype"):
        return array.item()
    if isinstance(like, np.ndarray):
        return array
    if isinstance(like, np.generic):
        return array[()]
    if array.ndim == 0:
        array = np.asarray(checks.typed(array, like.dtype, f"Extra {name!r}"))
    if isinstance(like.sharding, jax.NamedSharding):
        return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
    return jax.device_put(array)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
