"""Redistributes a sharded checkpoint's items over another number of shards, on the host.

A `Buffer`'s items are split evenly. Other buffers keep each environment in one piece. Each new
shard reads only the old ones from which it takes items, so no process holds them all.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._base.count import int64_to_words, words_to_int64
from jaxreplay._base.stats import STAT_NAMES
from jaxreplay.saving._metadata import Metadata

Fetch = Callable[[str, Any], np.ndarray]  # It gives the old array of a name, for a shard or `...`.
Arrays = dict[str, np.ndarray]

_BY_SLOT = ("priority", "version", "weight", "clock", "first", "terminated", "truncated", "cut")
_ADDED = STAT_NAMES.index("added")
_REMOVED = [STAT_NAMES.index(name) for name in ("displaced", "evicted", "popped")]


class _Move(NamedTuple):
    """The rows that a new shard takes from an old one, as `new[new_slot] = old[old_slot]`."""

    old_shard: int
    old_slot: np.ndarray
    new_slot: np.ndarray
    old_obs_slot: np.ndarray  # Only a trajectory buffer uses these two.
    new_obs_slot: np.ndarray


class Reshard:
    """Makes the arrays of new shards. `old` and `new` are the two buffers' settings."""

    def __init__(self, old: Metadata, new: Metadata, fetch: Fetch, source: object) -> None:
        self._old = old
        self._new = new
        self._fetch = fetch
        self._source = source
        self._has_envs = "num_envs" in new
        self._counts = words_to_int64(fetch("counts", ...))  # [old shards, counters]

        # With all items numbered in the order of their shards, these are where each shard starts.
        old_sizes = self._counts[:, _ADDED] - self._counts[:, _REMOVED].sum(axis=1)
        self._old_starts = np.cumsum([0, *old_sizes])
        num_shards = new["num_shards"]
        if self._has_envs:
            self._check_same_envs()
            self._ring_sizes = fetch("size", ...).reshape(num_shards, -1)
            self._new_starts = np.cumsum([0, *self._ring_sizes.sum(axis=1)])
        else:
            num_items = int(self._old_starts[-1])
            self._require_room("items", num_items, num_shards * new["capacity"])
            self._new_starts = np.arange(num_shards + 1) * num_items // num_shards

    def new_shard(self, number: int, specs: dict[str, Any]) -> Arrays:
        """Returns a new shard's arrays, given their shapes and dtypes."""
        arrays = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
        moves = self._place_rings(number, arrays) if self._has_envs else self._place_items(number)
        for move in moves:
            for name, array in arrays.items():
                if name in _BY_SLOT or name.startswith("store_"):
                    array[move.new_slot] = self._fetch(name, move.old_shard)[move.old_slot]
                elif re.fullmatch(r"obs_\d+", name):
                    array[move.new_obs_slot] = self._fetch(name, move.old_shard)[move.old_obs_slot]

        counts = self._new_counts(number)
        arrays["counts"][:] = int64_to_words(counts)
        self._number_by_age(arrays["serial"], moves, newest_serial=counts[_ADDED])
        if "order" in arrays:
            arrays["order"][:] = np.arange(len(arrays["order"]))
        if "cuts" in arrays and number == 0:
            arrays["cuts"][:] = int64_to_words(words_to_int64(self._fetch("cuts", ...)).sum())
        for name in ("default_priority", "current_version"):
            arrays[name][...] = self._fetch(name, ...).max()
        arrays["deal"][...] = self._fetch("deal", ...).max() + 1  # This voids the old ids.
        return arrays

    def _new_counts(self, number: int) -> np.ndarray:
        """Returns a new shard's counters. The first has all old counts but the others' items."""
        size = self._new_starts[number + 1] - self._new_starts[number]
        if number == 0:
            counts = self._counts.sum(axis=0)
            counts[_ADDED] -= self._new_starts[-1]
        else:
            counts = np.zeros_like(self._counts[0])
        counts[_ADDED] += size
        return counts

    def _number_by_age(self, serial: np.ndarray, moves: list[_Move], newest_serial: int) -> None:
        """Writes new serial numbers, by the ages that the items had in their old shards."""
        if not moves:
            return
        slots = np.concatenate([move.new_slot for move in moves])
        ages = np.concatenate([self._ages(move.old_shard)[move.old_slot] for move in moves])
        newest_first = slots[np.argsort(ages, kind="stable")]
        serial[newest_first] = int64_to_words(newest_serial - np.arange(len(slots)))

    def _ages(self, old_shard: int) -> np.ndarray:
        """Returns for each slot how much of the shard's capacity was added after its item."""
        serial = words_to_int64(self._fetch("serial", old_shard))
        return (self._counts[old_shard, _ADDED] - serial) / self._old["capacity"]

    def _place_items(self, number: int) -> list[_Move]:
        """Takes an equal range of all items, interleaved by age so that the oldest leave first."""
        start, stop = self._new_starts[number : number + 2]
        taken = {}
        for old_shard, (old_start, old_stop) in enumerate(itertools.pairwise(self._old_starts)):
            first = max(start, old_start) - old_start
            last = min(stop, old_stop) - old_start
            if first < last:
                taken[old_shard] = self._fetch("order", old_shard)[first:last]
        if not taken:
            return []

        ages = np.concatenate([self._ages(shard)[slots] for shard, slots in taken.items()])
        oldest_first = np.argsort(ages, kind="stable")[::-1]
        new_slots = np.argsort(oldest_first)
        moves = []
        for old_shard, old_slot in taken.items():
            new_slot, new_slots = np.split(new_slots, [len(old_slot)])
            moves.append(_Move(old_shard, old_slot, new_slot, old_slot, new_slot))
        return moves

    def _place_rings(self, number: int, arrays: Arrays) -> list[_Move]:
        """Takes environments in one piece, and moves their rows to the start of each ring."""
        arrays["size"][:] = self._ring_sizes[number]
        if "phase" in arrays:
            arrays["phase"][:] = self._fetch("phase", ...).reshape(self._ring_sizes.shape)[number]
        num_envs = self._new["num_envs"]
        old_shards, old_envs = np.divmod(
            number * num_envs + np.arange(num_envs), self._old["num_envs"]
        )

        moves = []
        for old_shard in np.unique(old_shards).tolist():
            heads = self._fetch("head", old_shard)
            obs_index = self._fetch("obs_row", old_shard) if "obs_row" in arrays else None
            rings = [
                self._place_ring(old_envs[env], env, heads[old_envs[env]], obs_index, arrays)
                for env in np.flatnonzero(old_shards == old_shard).tolist()
            ]
            moves.append(_Move(old_shard, *map(np.concatenate, zip(*rings, strict=True))))
        return moves

    def _place_ring(
        self, old_env: int, new_env: int, head: int, obs_index: np.ndarray | None, arrays: Arrays
    ) -> tuple[np.ndarray, ...]:
        """Returns the four arrays of slots of one environment's `_Move`, and sets its "obs_row"."""
        old_length = self._old["capacity"] // self._old["num_envs"]
        new_length = self._new["capacity"] // self._new["num_envs"]
        offset = np.arange(arrays["size"][new_env])
        old_slot = old_env * old_length + (head + offset) % old_length
        new_slot = new_env * new_length + offset
        if obs_index is None:
            self._require_room("records of one environment", len(offset), new_length)
            return old_slot, new_slot, old_slot, new_slot

        oldest_obs_index = obs_index[old_slot[:1]]
        new_obs_index = (obs_index[old_slot] - oldest_obs_index) % old_length
        num_obs = new_obs_index[-1] + 2 if len(offset) else 0
        self._require_room("observations of one environment", num_obs, new_length)
        arrays["obs_row"][new_slot] = new_obs_index
        obs_offset = np.arange(num_obs)
        old_obs_slot = old_env * old_length + (oldest_obs_index + obs_offset) % old_length
        return old_slot, new_slot, old_obs_slot, new_env * new_length + obs_offset

    def _check_same_envs(self) -> None:
        num_envs = self._old["num_shards"] * self._old["num_envs"]
        if num_envs != self._new["num_shards"] * self._new["num_envs"]:
            raise ValueError(
                f"{self._source} has {num_envs} environments in all, but this buffer has "
                f"{self._new['num_shards']} shards of {self._new['num_envs']}. Keep their total."
            )

    def _require_room(self, what: str, needed: int, room: int) -> None:
        if needed > room:
            raise ValueError(
                f"{self._source} holds {needed:,} {what}, but this buffer has room for {room:,}. "
                "Give its shards more capacity."
            )
