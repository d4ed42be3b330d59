"""A buffer as a plain list, written from the laws alone. It shares no code with the library."""

import collections
import math
from dataclasses import dataclass

import jaxreplay as jxr

FLOAT32_MAX = 3.4028234663852886e38


@dataclass(eq=False)
class Entry:
    item: tuple
    priority: float
    version: int
    serial: int
    uses: int = 0


class Model:
    def __init__(self, buffer, key_of=None, weight_of=None):
        self.buffer = buffer
        self.key_of = key_of or (lambda item: item)
        self.weight_of = weight_of  # Stands in for the function of a `Weighted`.
        self.entries = []  # Oldest first.
        self.counts = collections.Counter()
        self.largest = 1.0
        self.version = 0

    def add(self, item, priority, version, lucky):
        """Returns the new entry, or None. `lucky` is what a full reservoir decided."""
        buffer = self.buffer
        priority = self.largest if priority is None else priority
        version = self.version if version is None else version
        if not self.is_valid(priority):
            return self.refuse("invalid")
        if self.is_stale(version):
            return self.refuse("stale")
        if buffer.unique and self.find(item):
            return self.refuse("duplicate")
        if len(self.entries) >= buffer.capacity:
            match buffer.overflow:
                case jxr.DropOldest():
                    self.remove(self.entries[:1], "displaced")
                case jxr.DropLowest() if priority > self.in_order(jxr.Lowest())[0].priority:
                    self.remove(self.in_order(jxr.Lowest())[:1], "displaced")
                case jxr.Reservoir() if lucky:
                    pass  # Who left is for the caller to say.
                case _:
                    return self.refuse("full")
        self.counts["added"] += 1
        self.largest = max(self.largest, priority)
        self.entries.append(Entry(item, priority, version, self.counts["added"]))
        return self.entries[-1]

    def refuse(self, why):
        self.counts[f"refused_{why}"] += 1

    def remove(self, entries, how):
        kept = [entry for entry in self.entries if entry not in entries]
        self.counts[how] += len(self.entries) - len(kept)
        self.entries = kept

    def update(self, pairs):
        best = {}
        for entry, priority in pairs:
            if entry not in self.entries:
                continue
            if self.is_valid(priority):
                best[entry] = max(priority, best.get(entry, -math.inf))
            else:
                self.counts["ignored_updates"] += 1
        for entry, priority in best.items():
            entry.priority = priority
            self.largest = max(self.largest, priority)

    def rewrite(self, rows):
        """Rows of an entry, its new item, and whether that is good."""
        for entry, item, good in rows:
            if entry in self.entries and good:
                entry.item = item(entry.item)
            elif entry in self.entries:
                self.counts["ignored_updates"] += 1

    def use(self, entries):
        for entry in entries:
            entry.uses += 1
        self.remove([e for e in entries if e.uses == self.buffer.max_uses], "popped")

    def set_version(self, version):
        self.version = version
        self.remove([entry for entry in self.entries if self.is_stale(entry.version)], "evicted")

    def find(self, item):
        return next((e for e in self.entries if self.key_of(e.item) == self.key_of(item)), None)

    def is_stale(self, version):
        limit = self.buffer.max_staleness
        return limit is not None and version < self.version - limit

    def is_valid(self, priority):
        sampler = self.buffer.sampler
        if not (math.isfinite(priority) and isinstance(sampler, jxr.Prioritized)):
            return math.isfinite(priority)
        limit = FLOAT32_MAX / (2 * self.buffer.capacity)
        return priority >= 0 and (priority + sampler.epsilon) ** sampler.alpha <= limit

    def in_order(self, sampler):
        """The entries as an ordered sampler gives them; None for a random sampler."""
        match sampler:
            case jxr.Oldest():
                return self.entries
            case jxr.Newest():
                return self.entries[::-1]
            case jxr.Highest():
                return sorted(self.entries, key=lambda entry: -entry.priority)
            case jxr.Lowest():
                return sorted(self.entries, key=lambda entry: entry.priority)

    def probabilities(self, sampler):
        """Of each entry that can be drawn."""
        weights = self.weights(sampler)
        total = sum(weights.values()) if self.in_order(sampler) is None else 1
        return {entry: weight / total for entry, weight in weights.items()}

    def weights(self, sampler):
        match sampler:
            case jxr.Prioritized(alpha, epsilon):
                weights = {
                    e: (e.priority + epsilon) ** alpha for e in self.entries if e.priority >= 0
                }
            case jxr.Softmax(temperature):
                top = max((entry.priority for entry in self.entries), default=0)
                weights = {
                    e: max(math.exp((e.priority - top) / temperature), 1e-300) for e in self.entries
                }
            case jxr.Weighted():
                added = self.counts["added"]
                weights = {
                    e: self.weight_of(e.priority, added - e.serial, e.version) for e in self.entries
                }
            case jxr.LeastUsed():
                fewest = min((entry.uses for entry in self.entries), default=0)
                weights = {entry: int(entry.uses == fewest) for entry in self.entries}
            case _:
                weights = dict.fromkeys(self.entries, 1)
        return {entry: weight for entry, weight in weights.items() if weight > 0}
