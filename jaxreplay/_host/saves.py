"""A `Stateful` as a checkpoint: the state, and a note of its key, limit and hyperparameters."""

from typing import Any

import jax
import numpy as np

from jaxreplay._base.pytrees import PyTree, paths
from jaxreplay._base.signals import signals_held
from jaxreplay._host.keeper import Keeper
from jaxreplay.saving._about import About
from jaxreplay.saving._checkpoint import Source, pack


def packed(keeper: Keeper) -> tuple[About, dict[str, Any]]:
    """The arrays of the items are read as they are written, so hold the lock until then."""
    about, arrays = pack(keeper.buffer, keeper.owner.state, streamed=True)
    note = {
        "key": np.asarray(keeper.owner.key).tolist(),
        "hyperparameters": {
            name: np.asarray(x).tolist() for name, x in _leaves(keeper.buffer).items()
        },
        "limit": keeper.pace and keeper.pace.counts(),
    }
    return about | {"stateful": note}, arrays


def load(keeper: Keeper, source: Source) -> None:
    note = source.about.get("stateful", {})
    buffer = _adopted(keeper.buffer, source.about["tables"][0]["buffer"], note)
    fill = source.filler(buffer, keeper.spec)
    with keeper.lock:
        key = np.array(note.get("key", keeper.owner.key), np.uint32)
        if key.shape != keeper.owner.key.shape:
            raise ValueError(f"{source.name} holds a key of another jax_default_prng_impl.")

        def adopting(own: PyTree) -> PyTree:
            state = fill(own)
            keeper.describe(buffer)
            return state

        with signals_held():
            with keeper.unpaced():
                keeper.overwrite(adopting, key)
            if keeper.pace and note.get("limit"):
                keeper.pace.adopt(note["limit"])


def _leaves(buffer: Any) -> dict[str, Any]:
    """The hyperparameters by their paths, and None for those that are not set."""
    leaves = jax.tree.leaves(buffer, is_leaf=_is_none)
    return dict(
        zip(paths(jax.tree.map(lambda _: 0, buffer, is_leaf=_is_none)), leaves, strict=True)
    )


def _adopted(buffer: Any, settings: About, note: About) -> Any:
    """The buffer with the saved hyperparameters. `jxr.save` keeps none of a view's."""

    def adopted(path: str, own: Any) -> Any:
        name = path.rpartition("/")[2]
        saved = note.get("hyperparameters", {}).get(path, settings.get(name, own))
        # Whether uses are counted shapes the state, so that has to match.
        return own if name == "max_uses" and (saved is None or own is None) else saved

    leaves = [adopted(*each) for each in _leaves(buffer).items()]
    return jax.tree.unflatten(jax.tree.structure(buffer, is_leaf=_is_none), leaves)


def check_annealed(old: Any, new: Any) -> None:
    """Raises unless the two differ only in their hyperparameters."""
    if len({jax.tree.structure(each, is_leaf=_is_none) for each in (old, new)}) > 1:
        raise ValueError(
            f"buffer may differ from {old} only in hyperparameters such as alpha, but is {new}. "
            "For another size or part, use jxr.resize."
        )
    for path, value in _leaves(new).items():
        if np.ndim(value) or isinstance(value, jax.core.Tracer):
            raise ValueError(f"buffer.{path.replace('/', '.')} must be one number, but is {value}.")


def _is_none(node: Any) -> bool:
    return node is None
