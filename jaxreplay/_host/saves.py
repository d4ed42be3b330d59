"""A `Stateful` as a checkpoint: the state, and a note of all else that it goes on from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._buffers.replay import AnyBuffer
from jaxreplay._common.pytrees import PyTree, leaf_names
from jaxreplay._host import placement
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.keys import Keys
from jaxreplay._host.limit import RateLimit, Usage
from jaxreplay._host.monitor import Monitor
from jaxreplay._wrappers.resize import can_resize
from jaxreplay.saving._checkpoint import Checkpoint, pack
from jaxreplay.saving._metadata import Metadata


def packed(deferred: DeferredState, limit: RateLimit | None) -> tuple[Metadata, dict[str, Any]]:
    """Returns the metadata and the arrays. Those are lazy, so write them under the lock."""
    deferred.flush()
    metadata, arrays = pack(deferred.buffer, deferred.donated.state, streamed=True)
    hyperparameters = _hyperparameters(deferred.buffer)
    note = {
        "key": deferred.keys.key.tolist(),
        "seed_key": deferred.keys.seed_key.tolist(),
        "hyperparameters": {path: np.asarray(x).tolist() for path, x in hyperparameters.items()},
        "limit": limit and _saved_usage(limit, deferred.usage),
        "clients": deferred.ledger.to_json(),
    }
    return metadata | {"stateful": note}, arrays


def load(monitor: Monitor, item_specs: list[PyTree], checkpoint: Checkpoint) -> None:
    """Resumes from a checkpoint. Call it under the lock."""
    deferred = monitor.deferred
    limit = monitor.limit
    note = checkpoint.metadata.get("stateful", {})
    buffer = _with_saved_hyperparameters(deferred.buffer, checkpoint.metadata["tables"], note)
    fill = checkpoint.filler(buffer, buffer._engine.join(item_specs))
    with monitor.keeping_debt():
        keys = _saved_keys(deferred.keys, note, checkpoint.name)
        overwrite(deferred, item_specs, fill, buffer, keys)
    deferred.ledger.load(note.get("clients", {}))
    saved = note.get("limit")
    # Under other terms, the counts would be a debt that was never run up.
    if limit and saved and saved["under"] == _terms(limit):
        deferred.usage = Usage(saved["drawn"], *saved["largest"])


def overwrite(
    deferred: DeferredState,
    item_specs: list[PyTree],
    fill: Callable[[PyTree], PyTree],
    buffer: AnyBuffer,
    keys: Keys,
) -> None:
    """Has `fill` make a state in the present one's memory. If that fails, the buffer is empty."""
    deferred.retry_failed_writes()
    old = deferred.donated.state
    try:
        deferred.replace(buffer, fill(old), keys)
    except BaseException:
        deferred.replace(deferred.buffer, placement.emptied(buffer._engine, item_specs, old), keys)
        raise


def check_annealed(old: AnyBuffer, new: AnyBuffer) -> None:
    """Raises unless the two buffers differ only in their hyperparameters."""
    structures = {jax.tree.structure(buffer, is_leaf=_is_none) for buffer in (old, new)}
    if len(structures) > 1:
        advice = " For another size or part, use jxr.resize." if can_resize(old, new) else ""
        raise ValueError(
            f"buffer may differ from {old} only in hyperparameters such as alpha, but is {new}."
            + advice
        )
    for path, value in _hyperparameters(new).items():
        is_sweep = np.ndim(value) > 0 and path != "shares"
        if is_sweep or isinstance(value, jax.core.Tracer):
            raise ValueError(f"buffer.{path.replace('/', '.')} must be one number, but is {value}.")


def _saved_keys(own: Keys, note: Metadata, checkpoint_name: object) -> Keys:
    key = np.array(note.get("key", own.key), np.uint32)
    if key.shape != own.key.shape:
        raise ValueError(f"{checkpoint_name} holds a key of another jax_default_prng_impl.")
    seed_key = np.array(note.get("seed_key", note.get("key", own.seed_key)), np.uint32)
    return Keys(key, seed_key, own.impl)


def _saved_usage(limit: RateLimit, usage: Usage) -> Metadata:
    largest = [usage.largest_add, usage.largest_draw]
    return {"under": _terms(limit), "drawn": usage.drawn, "largest": largest}


def _terms(limit: RateLimit) -> list[float]:
    return [limit.samples_per_insert, limit.min_size]


def _hyperparameters(buffer: AnyBuffer) -> dict[str, Any]:
    """Returns the hyperparameters by their paths, with None for those that are not set."""
    names = leaf_names(jax.tree.map(lambda _: 0, buffer, is_leaf=_is_none))
    return dict(zip(names, jax.tree.leaves(buffer, is_leaf=_is_none), strict=True))


def _with_saved_hyperparameters(
    buffer: AnyBuffer, tables: list[Metadata], note: Metadata
) -> AnyBuffer:
    """Returns the buffer with saved values. `jxr.save` keeps none of a view's, and no shares."""

    def saved_value(path: str, own: Any) -> Any:
        steps = path.split("/")
        name = steps[-1]
        source = int(steps[1]) if steps[0] == "buffers" else 0
        settings = tables[source]["buffer"] if source < len(tables) else {}
        in_settings = settings.get(name, own)
        saved = note.get("hyperparameters", {}).get(path, in_settings)
        if name == "max_uses" and (saved is None or own is None):
            return own  # Whether uses are counted shapes the state, so that has to match.
        return np.float32(saved) if name == "shares" else saved

    leaves = [saved_value(path, own) for path, own in _hyperparameters(buffer).items()]
    return jax.tree.unflatten(jax.tree.structure(buffer, is_leaf=_is_none), leaves)


def _is_none(node: object) -> bool:
    return node is None
