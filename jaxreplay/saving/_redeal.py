"""Redistributes a sharded checkpoint's items over another number of shards, on the host.

Each new shard reads only the old ones from which it takes items, so no process holds them all.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._base.stats import NAMES, whole, words
from jaxreplay.saving._about import About

Fetch = Callable[[str, Any], np.ndarray]  # An old array of a name, at an index of shards.

_BY_SLOT = ("priority", "version", "weight", "clock", "first", "terminated", "truncated", "cut")


class Part(NamedTuple):
    """What a new shard takes from an old one: `new[to] = old[of]`, for slots and observations."""

    shard: int
    of: np.ndarray
    to: np.ndarray
    obs_of: np.ndarray
    obs_to: np.ndarray


class Redeal:
    def __init__(self, old: About, new: About, fetch: Fetch, source: Any) -> None:
        self.old, self.new, self.fetch, self.source = old, new, fetch, source
        self.counts = whole(fetch("counts", ...))
        added, *gone = (
            self.counts[:, NAMES.index(name)]
            for name in ("added", "displaced", "evicted", "popped")
        )
        self.added, self.old_ends = added, np.cumsum([0, *added - sum(gone)])
        shards, total = new["num_shards"], int(self.old_ends[-1])
        if "num_envs" not in new:
            self.ends = np.arange(shards + 1) * total // shards
            self._require_room("items", total, shards * new["capacity"])
            return
        if (envs := old["num_shards"] * old["num_envs"]) != shards * new["num_envs"]:
            raise ValueError(
                f"{source} has {envs} environments in all, but this buffer has {shards} shards of "
                f"{new['num_envs']}. Keep their total."
            )
        self.sizes = fetch("size", ...).reshape(shards, -1)
        self.ends = np.cumsum([0, *self.sizes.sum(axis=1)])

    def shard(self, number: int, blank: dict[str, Any]) -> dict[str, np.ndarray]:
        """A new shard's arrays, given their specs."""
        arrays = {name: np.zeros(like.shape, like.dtype) for name, like in blank.items()}
        parts = (self._rings if "num_envs" in self.new else self._items)(number, arrays)
        for part in parts:
            for name, array in arrays.items():
                if name in _BY_SLOT or name.startswith("store_"):
                    array[part.to] = self.fetch(name, part.shard)[part.of]
                elif re.fullmatch(r"obs_\d+", name):
                    array[part.obs_to] = self.fetch(name, part.shard)[part.obs_of]

        # The first shard takes all of the counts but the others' own items.
        size, counts = self.ends[number + 1] - self.ends[number], self.counts.sum(0) * (number == 0)
        counts[NAMES.index("added")] += size - self.ends[-1] * (number == 0)
        slots = np.concatenate([np.zeros(0, int), *(part.to for part in parts)])
        ages = np.concatenate([np.zeros(0), *(self._ages(part.shard)[part.of] for part in parts)])
        serials = counts[NAMES.index("added")] - np.arange(size)
        arrays["serial"][slots[np.argsort(ages, kind="stable")]] = words(serials)
        if "order" in arrays:
            arrays["order"][:] = np.arange(len(arrays["order"]))
        if "cuts" in arrays:
            arrays["cuts"][:] = words(whole(self.fetch("cuts", ...)).sum() * (number == 0))
        arrays["counts"][:] = words(counts)
        for name in ("default_priority", "current_version", "deal"):
            arrays[name][...] = self.fetch(name, ...).max() + (name == "deal")
        return arrays

    def _ages(self, shard: int) -> np.ndarray:
        """For each old slot, the share of its shard's capacity that was added after its item."""
        return (self.added[shard] - whole(self.fetch("serial", shard))) / self.old["capacity"]

    def _items(self, number: int, arrays: dict[str, np.ndarray]) -> list[Part]:
        """An equal run of all items, interleaved by age so that the oldest still leave first."""
        start, stop = self.ends[number : number + 2]
        taken = {}
        for shard, (first, last) in enumerate(zip(self.old_ends, self.old_ends[1:], strict=False)):
            if max(start, first) < min(stop, last):
                order = self.fetch("order", shard)
                taken[shard] = order[max(start, first) - first : min(stop, last) - first]
        ages = np.concatenate([np.zeros(0), *(self._ages(s)[of] for s, of in taken.items())])
        slots = np.argsort(np.argsort(ages, kind="stable")[::-1])
        targets = np.split(slots, np.cumsum([len(of) for of in taken.values()]))
        return [
            Part(s, of, to, of, to) for (s, of), to in zip(taken.items(), targets, strict=False)
        ]

    def _rings(self, number: int, arrays: dict[str, np.ndarray]) -> list[Part]:
        """Whole environments, with their steps and observations moved to the start of each ring."""
        old, new = (about["capacity"] // about["num_envs"] for about in (self.old, self.new))
        arrays["size"][:] = self.sizes[number]
        if "phase" in arrays:
            arrays["phase"][:] = self.fetch("phase", ...).reshape(self.sizes.shape)[number]
        first, parts = number * self.new["num_envs"], []
        shards, envs = np.divmod(first + np.arange(self.new["num_envs"]), self.old["num_envs"])
        for shard in np.unique(shards).tolist():
            head, pieces = self.fetch("head", shard), []
            rows = self.fetch("obs_row", shard) if "obs_row" in arrays else None
            for env in np.flatnonzero(shards == shard):
                turn, start = np.arange(self.sizes[number, env]), envs[env] * old
                of = start + (head[envs[env]] + turn) % old
                if rows is None:
                    self._require_room("records of one environment", len(turn), new)
                    pieces.append((of, env * new + turn) * 2)
                    continue
                row = (rows[of] - rows[of[:1]]) % old
                seen = np.arange(row[-1] + 2 if len(row) else 0)
                self._require_room("observations of one environment", len(seen), new)
                arrays["obs_row"][env * new + turn] = row
                obs_of = start + (rows[of[:1]] + seen) % old
                pieces.append((of, env * new + turn, obs_of, env * new + seen))
            parts.append(Part(shard, *map(np.concatenate, zip(*pieces, strict=True))))
        return parts

    def _require_room(self, what: str, needed: int, room: int) -> None:
        if needed > room:
            raise ValueError(
                f"{self.source} holds {needed:,} {what}, but this buffer has room for {room:,}. "
                "Give its shards more capacity."
            )
