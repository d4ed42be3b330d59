"""What a user saves beside a state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._backend.versions import wrap_key_data
from jaxreplay._base import checks
from jaxreplay._common.pytrees import PyTree
from jaxreplay.saving import _about
from jaxreplay.saving._about import About
from jaxreplay.saving._folder import Folder


def pack(extras: PyTree) -> tuple[dict[str, About], dict[str, Any]]:
    """A note on each leaf, by its path, and the arrays that the notes name."""
    notes: dict[str, About] = {}
    arrays = {}
    for number, (name, leaf) in enumerate(_about.named(extras)):
        if name in notes:
            raise ValueError(f"Two leaves of extras have the path {name!r}. Rename one.")
        if isinstance(leaf, str):
            notes[name] = {"text": leaf}
            continue
        array = checks.as_array(leaf, f"extras/{name}")
        array = jax.random.key_data(array) if _is_key(array) else array
        notes[name] = {"array": number}
        arrays[f"extra_{number}"] = array
    return notes, arrays


def unpack(folder: Folder, like: PyTree) -> PyTree:
    leaves = [_leaf(folder, name, leaf) for name, leaf in _about.named(like)]
    return _about.refill(like, leaves)


def _leaf(folder: Folder, name: str, like: Any) -> Any:
    if (note := folder.about["extras"].get(name)) is None:
        saved = ", ".join(folder.about["extras"]) or "none"
        raise ValueError(f"{folder.path} has no extra called {name!r}. It has {saved:.300}.")
    if isinstance(like, str) != ("text" in note):
        raise ValueError(f"Of extra {name!r} in {folder.path} and in like, only one is a string.")
    if isinstance(like, str):
        return note["text"]
    if _is_key(like):
        data = jax.eval_shape(jax.random.key_data, like)
        data = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=like.sharding)
        return wrap_key_data(_leaf(folder, name, data), like.dtype)

    spec = like if hasattr(like, "dtype") else np.asarray(like)
    array = folder.read(f"extra_{int(note['array'])}")
    dtype, shape = array.dtype, array.shape
    # A counter often starts as a Python number, and comes out of `jit` as an array.
    if shape != spec.shape or (dtype != spec.dtype if shape else dtype.kind != spec.dtype.kind):
        raise ValueError(
            f"Extra {name!r} in {folder.path} is {dtype}{list(shape)}, but in like it is "
            f"{spec.dtype}{list(spec.shape)}."
        )
    if not hasattr(like, "dtype"):
        return array.item()
    if isinstance(like, np.ndarray | np.generic):
        return array if isinstance(like, np.ndarray) else array[()]
    array = array if shape else np.asarray(checks.typed(array, like.dtype, f"Extra {name!r}"))
    if isinstance(like.sharding, jax.NamedSharding):
        return jax.make_array_from_callback(shape, like.sharding, array.__getitem__)
    return jax.device_put(array)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
