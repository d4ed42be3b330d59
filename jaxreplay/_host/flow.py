"""Decides whether an add or a draw may go ahead now. It never waits: `Monitor` does that.

| A call of | Is held back by                         | Until                           |
|-----------|-----------------------------------------|---------------------------------|
| An add    | A full buffer under `Reject`            | A draw or an eviction makes room|
| An add    | The rate limit, if adds are ahead       | Enough rows have been drawn     |
| A draw    | Too few items that it can draw          | An add brings them              |
| A draw    | The rate limit, if draws are ahead      | Enough items have been added    |

The limit alone never holds both sides. But it could hold the adds while a draw lacks items, or the
draws while an add lacks room, and then both would wait for ever. So a call that lacks items or room
records that, and for as long as such a record stands, the limit lets the other side through.

Each call that gets through clears the other side's records, and wakes their owners. Those try
again, and record their lack anew if it remains. So the limit is lifted for one call at a time.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from jaxreplay._host import limit
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.limit import RateLimit, Usage
from jaxreplay._host.waits import Wait, Waits

# A call that times out leaves its record under this owner. Otherwise a caller that retries in a
# loop would never have the limit lifted for it.
TIMED_OUT: Final = "timed out"

Owner = Wait | str  # Of a record: a call that is waiting, a server's client, or `TIMED_OUT`.


class SlotsNeeded(NamedTuple):
    """The slots that an add needs."""

    source: int
    per_bucket: np.ndarray  # A buffer without buckets counts as one.

    @property
    def total(self) -> int:
        return int(self.per_bucket.sum())


class FlowControl:
    """Use it only under the lock, except for `forget`."""

    def __init__(self, deferred: DeferredState, rate_limit: RateLimit | None, waits: Waits) -> None:
        self._deferred = deferred
        self._limit = rate_limit
        self._waits = waits
        self._draws_lacking_items: set[Owner] = set()
        self._adds_lacking_room: dict[Owner, SlotsNeeded] = {}
        # To count the items that were added is to wait for the device, so these bounds serve if
        # they can. The upper one assumes that no row since the last count was refused.
        self._added_at_least = 0
        self._added_at_most = 0

    # Adds.

    def obstacle_to_add(self, needed: SlotsNeeded, owner: Owner) -> str | None:
        """Returns in words what an add must wait for, or None if it may go ahead."""
        core = self._deferred.sources[needed.source].core
        if core.rules.rejects and needed.per_bucket.max() > core.capacity:
            raise ValueError(
                f"Waiting for room for {needed.per_bucket.max()} items cannot end: the capacity is "
                "smaller."
            )
        self._note_call_size(add=needed.total)

        if core.rules.rejects and self._lacks_room(needed).any():
            self._record_lack_of_room(owner, needed)
            return "room"
        self._adds_lacking_room.pop(owner, None)

        if self._draws_lacking_items:
            return None
        if self._limit_allows(limit.can_add, self._added_at_most, needed.total):
            return None
        return "more draws, as the rate limit asks"

    def note_add(self, num_slots: int) -> None:
        """Notes that an add has gone ahead."""
        self._added_at_most += num_slots
        self._draws_lacking_items.clear()
        self._adds_lacking_room.pop(TIMED_OUT, None)
        self._waits.wake_all()

    def adds_lacking_room(self, bucket: int | None = None) -> set[Owner]:
        """Returns the recorded adds that still lack room, in this bucket or in any."""
        owners = set()
        for owner, needed in self._adds_lacking_room.copy().items():  # `forget` may run meanwhile.
            lacks_room = self._lacks_room(needed)
            if lacks_room.any() if bucket is None else lacks_room[bucket]:
                owners.add(owner)
        return owners

    def _lacks_room(self, needed: SlotsNeeded) -> np.ndarray:
        """Returns for each bucket whether the rows of an add would not fit."""
        return needed.per_bucket > self._free_slots(needed.source)

    def _free_slots(self, source: int) -> np.ndarray:
        sizes = self._deferred.occupancy().sizes[source]
        return self._deferred.sources[source].core.capacity - sizes

    def _record_lack_of_room(self, owner: Owner, needed: SlotsNeeded) -> None:
        if owner not in self._adds_lacking_room:
            self._waits.wake_all()  # The limit may be holding a draw that can now go ahead.
        self._adds_lacking_room[owner] = needed

    # Adds that may be split anywhere, as a server's may. They count as adds of one row each, or
    # the limit's slack would grow with them, and so admit ever larger ones.

    def rows_within_limit(self, num_rows: int) -> int:
        """Returns how many of so many rows the limit lets through now."""
        if self._limit is None:
            return num_rows
        self._note_call_size(add=1)
        allowed = limit.rows_to_add(self._limit, self._deferred.usage, self._added_at_most)
        if allowed < num_rows:
            allowed = limit.rows_to_add(self._limit, self._deferred.usage, self.count_added())
        if self._draws_lacking_items:
            allowed = max(allowed, 1)
        return min(allowed, num_rows)

    def rows_with_room(self, source: int, buckets: np.ndarray, owner: Owner) -> int:
        """Returns how many of the rows for these buckets fit, before the first that does not."""
        if not self._deferred.sources[source].core.rules.rejects:
            return len(buckets)
        free_slots = self._free_slots(source)
        num_rows = len(buckets)
        for bucket in np.flatnonzero(free_slots < len(buckets)):
            surplus_rows = np.flatnonzero(buckets == bucket)[free_slots[bucket] :]
            num_rows = int(surplus_rows.min(initial=num_rows))
        if num_rows == 0:
            one_slot = np.arange(len(free_slots)) == buckets[0]
            self._record_lack_of_room(owner, SlotsNeeded(source, one_slot.astype(int)))
        return num_rows

    # Draws.

    def limit_allows_draw(self, num_rows: int) -> bool:
        if self._limit is None:
            return True
        self._note_call_size(draw=num_rows)
        if self.adds_lacking_room():
            return True
        return self._limit_allows(limit.can_draw, self._added_at_least, num_rows)

    def record_lack_of_items(self, owner: Owner) -> None:
        """Lifts the limit for adds, until one has gone ahead."""
        if self._limit is not None and owner not in self._draws_lacking_items:
            self._draws_lacking_items.add(owner)
            self._waits.wake_all()

    def erase_lack_of_items(self, owner: Owner) -> None:
        self._draws_lacking_items.discard(owner)

    def note_draw(self, num_valid: int, *, lacked_items: bool) -> None:
        """Notes that a draw has ended with so many rows. It may have given up on more."""
        if lacked_items:
            self.record_lack_of_items(TIMED_OUT)
        else:
            self.erase_lack_of_items(TIMED_OUT)
        adds_may_be_waiting = self._limit is not None or bool(self._adds_lacking_room)
        if num_valid and adds_may_be_waiting:
            self._adds_lacking_room.clear()
            self._waits.wake_all()

    # Both.

    def forget(self, owner: Owner) -> None:
        """Erases the records of a call that has returned or raised."""
        self._draws_lacking_items.discard(owner)
        self._adds_lacking_room.pop(owner, None)

    def count_added(self) -> int:
        """Returns how many items were ever added. This waits for the device."""
        added = self._deferred.occupancy().added
        self._added_at_least = added
        self._added_at_most = added
        return added

    def _limit_allows(
        self, predicate: Callable[[RateLimit, Usage, int, int], bool], added_bound: int, rows: int
    ) -> bool:
        """Asks the limit: by a bound on the items added, and if that says no, by their count."""
        if self._limit is None or predicate(self._limit, self._deferred.usage, added_bound, rows):
            return True
        return predicate(self._limit, self._deferred.usage, self.count_added(), rows)

    def _note_call_size(self, *, add: int = 0, draw: int = 0) -> None:
        """Notes the rows of a call, since the limit's slack grows to suit the largest ones."""
        if self._limit is None:
            return
        usage = limit.with_call_size(self._limit, self._deferred.usage, add=add, draw=draw)
        if usage != self._deferred.usage:
            self._deferred.usage = usage
            self._waits.wake_all()
