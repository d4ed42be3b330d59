"""Frame stacking: how many frames each field of an observation has, and how those are read."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxreplay._base import checks
from jaxreplay._common.pytrees import STATIC, LeafPath, PyTree, leaf_paths, register_dataclass
from jaxreplay._storage.storage import FieldRows, Storage

History = int | Mapping[Any, Any]  # One length for all fields, or a history for each of some keys.


class _HashableDict(dict[Any, History]):
    """A view's own copy of a history by key. It is static under `jit`, and so must be hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@register_dataclass
@dataclass(frozen=True)
class FramesByKey:
    """The slots of a stacked observation whose fields differ in their numbers of frames."""

    history: History = dataclasses.field(metadata=STATIC)
    slots: dict[int, Array]  # By the number of frames. Those for a single frame have no time axis.


Frames = Array | FramesByKey  # The slots of an observation.


def checked_history(history: object, name: str = "history") -> History:
    """Returns a view's `history` in a hashable form. Raises for a length that is below 1."""
    if not isinstance(history, Mapping):
        return checks.whole_number(name, history)
    return _HashableDict(
        (key, checked_history(value, f"{name}[{key!r}]")) for key, value in history.items()
    )


def longest(history: History) -> int:
    """Returns the most frames that any field has."""
    return max((length for _, length in _lengths_by_path(history)), default=1)


def frames_of(history: History, slots: Array) -> Frames:
    """Returns what to read for one observation, given the slots of its `longest` history."""

    def newest(length: int) -> Array:
        return slots[-length:] if length > 1 else slots[-1]

    if isinstance(history, int):
        return newest(history)
    lengths = {1, *(length for _, length in _lengths_by_path(history))}
    return FramesByKey(history, {length: newest(length) for length in lengths})


def read_frames(store: Storage, frames: Frames) -> PyTree:
    """Returns observations. Of each field, it reads only the frames that are returned."""
    if not isinstance(frames, FramesByKey):
        return store.read(frames)
    lengths = field_lengths(frames.history, store.item_spec)
    fields: dict[int, FieldRows] = {}
    for length in sorted(set(lengths)):
        numbers = tuple(number for number in store.all_fields if lengths[number] == length)
        fields.update(zip(numbers, store.read_fields(frames.slots[length], numbers), strict=True))
    in_order = [fields[number] for number in store.all_fields]
    return jax.tree.unflatten(jax.tree.structure(store.item_spec), in_order)


def field_lengths(history: History, obs_spec: PyTree) -> list[int]:
    """Returns how many frames each field of an observation has. Raises for a key that it lacks."""
    paths = leaf_paths(obs_spec)
    lengths = [1] * len(paths)
    for prefix, length in _lengths_by_path(history):
        numbers = [number for number, path in enumerate(paths) if path[: len(prefix)] == prefix]
        if not numbers:
            stored = ", ".join(map(_subscripts, paths))
            has = f"has only {stored}" if stored else "is one array, and has no keys"
            raise ValueError(f"history names {_subscripts(prefix)}, but the observation {has}.")
        for number in numbers:
            lengths[number] = length
    return lengths


def _lengths_by_path(history: History, path: LeafPath = ()) -> Iterator[tuple[LeafPath, int]]:
    if isinstance(history, int):
        yield path, history
        return
    for key, value in history.items():
        yield from _lengths_by_path(value, (*path, str(key)))


def _subscripts(path: LeafPath) -> str:
    return "".join(f'["{key}"]' for key in path)
