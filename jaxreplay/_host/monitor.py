"""The lock around a `Stateful`'s state, and the waiting of adds and draws for each other."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxreplay._backend.versions import may_be_tracing
from jaxreplay._base.batch import Batch
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host import context, limit
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.draws import Delivery, Request
from jaxreplay._host.limit import RateLimit
from jaxreplay._host.prefetch import Prefetcher
from jaxreplay._host.writes import Write

T = TypeVar("T")
Waiter = queue.SimpleQueue[None]  # A call sleeps on its own, and anything put there wakes it.

# A wait looks again after so many seconds. The signal that should end it may have gone to another
# thread, or the add that should have woken it may have been interrupted just before it did.
_LONGEST_SLEEP = 0.1

# Stands for a call that timed out. It may be one of a loop of them, so its need stays on record.
_GAVE_UP = "gave up"


class Demand(NamedTuple):
    """The slots that an add needs."""

    source: int
    slots: np.ndarray  # in each bucket


class Monitor:
    """No signal handler runs while the lock is held, and nobody sleeps while holding it.

    So to the state, a handler is just another caller, and an exception from one can only come
    between two whole steps.

    A call that lacks what only the other side can give records its need, which lifts the rate limit
    for that side. Each call that gets through clears those records, and their owners look again.
    """

    def __init__(self, state: DeferredState, rate_limit: RateLimit | None) -> None:
        self.state = state
        self.limit = rate_limit
        self.closed = False
        self._process = context.Process()
        self._lock = threading.RLock()
        self._waiters: set[Waiter] = set()
        self._lacking_items: set[Any] = set()
        self._lacking_room: dict[Any, Demand] = {}
        # Counting the items that were added means waiting for the device, so bounds serve if they
        # can. The upper one assumes that no row since the last count was refused.
        self._added_at_least = 0
        self._added_at_most = 0
        self._sampleable_epoch: int | None = None  # In this epoch, no sample can be empty.

    @contextlib.contextmanager
    def locked(self) -> Iterator[DeferredState]:
        self.check_process()
        with SignalsHeld(), self._lock, self.state.donated.jax_settings():
            yield self.state

    @contextlib.contextmanager
    def changing(self, *, may_evict: bool) -> Iterator[DeferredState]:
        """Locks the state for a change, which may end a wait."""
        with self.locked() as state:
            state.settle()
            evicted = state.level().evicted if may_evict and self.limit else 0
            yield state
            if may_evict:
                state.epoch += 1
            if may_evict and self.limit and (level := state.level()).evicted > evicted:
                size = sum(int(sizes.sum()) for sizes in level.sizes)
                state.usage = limit.with_payable_debt(self.limit, state.usage, level.added, size)
            self._wake()

    @contextlib.contextmanager
    def keeping_debt(self) -> Iterator[DeferredState]:
        """Locks the state for a change whose items the limit must not count."""
        with self.locked() as state:
            state.settle()
            state.flush()
            before = self._count_added() if self.limit else 0
            try:
                yield state
            finally:
                if self.limit:
                    added = self._count_added()
                    state.usage = limit.with_same_debt(self.limit, state.usage, before, added)
                self._wake()

    def check_process(self) -> None:
        if self._process.is_other:
            raise RuntimeError(context.OTHER_PROCESS)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This buffer is closed, so nothing can be added.")

    def close(self) -> None:
        self.check_process()
        with SignalsHeld(), self._lock:
            self.closed = True
            self._wake()

    def defer(self, write: Write) -> None:
        """Queues a write that need not wait. It seldom needs the lock."""
        if self.state.fullness >= 1 or self._process.is_other or may_be_tracing():
            with self.locked() as state:  # This raises if the caller may not write.
                state.flush()
                if write.layout.is_add:
                    state.retry_failed_writes()
        self.state.defer(write)
        if self._waiters:
            self._wake()

    def add(self, add: Callable[[], T], demand: Callable[[], Demand], timeout: float | None) -> T:
        """Calls `add` under the lock, once its `demand` can be met. With no timeout, at once."""

        def attempt(waiter: Waiter, is_late: bool) -> tuple[T] | None:
            self.check_open()
            slots = 0
            if timeout is not None:
                needed = demand()
                obstacle = self._obstacle_to_add(needed, _GAVE_UP if is_late else waiter)
                if obstacle and is_late:
                    raise TimeoutError(f"After {timeout:g} s, the add still waits for {obstacle}.")
                if obstacle:
                    return None
                slots = int(needed.slots.sum())
            result = add()
            self._added_at_most += slots
            self._lacking_items.clear()
            self._lacking_room.pop(_GAVE_UP, None)
            self._wake()
            return (result,)

        return self._wait_until(attempt, time.monotonic() + (timeout or 0))[0]

    def draw(
        self, request: Request, prefetcher: Prefetcher | None = None, *, is_in_loop: bool = False
    ) -> Any:
        """Returns the result of a draw; or for a loop, None once it has ended."""
        attempt = functools.partial(self._try_draw, request, prefetcher, is_in_loop)
        deadline = time.monotonic() + request.timeout
        while True:
            result, delivery = self._wait_until(attempt, deadline)
            if delivery.claim():
                return result

    def sample_now(self, request: Request) -> Batch:
        """Returns a sample that has no limit or timeout to wait under."""
        while True:
            with self.locked() as state:
                state.settle()
                batch, found = self._draw(request, 0, None)
                if found == 0:
                    raise RuntimeError(_NOTHING_TO_SAMPLE)
                delivery = state.offer(Delivery())
            if delivery.claim():
                return batch

    def _wait_until(self, attempt: Callable[[Waiter, bool], T | None], deadline: float) -> T:
        """Repeats `attempt(waiter, is_late)` under the lock, until it gives a result or raises."""
        waiter = Waiter()
        try:
            while True:
                self._waiters.add(waiter)  # First, so that no add goes unnoticed.
                with self.locked() as state:
                    state.settle()
                    result = attempt(waiter, time.monotonic() >= deadline)
                if result is not None:
                    return result
                left = max(deadline - time.monotonic(), 0)
                with contextlib.suppress(queue.Empty):
                    waiter.get(timeout=min(left, _LONGEST_SLEEP))
        finally:
            self._waiters.discard(waiter)
            self._lacking_items.discard(waiter)
            self._lacking_room.pop(waiter, None)

    def _wake(self) -> None:
        for waiter in self._waiters.copy():
            self._waiters.discard(waiter)
            waiter.put(None)

    def _obstacle_to_add(self, demand: Demand, name: Any) -> str | None:
        """Returns what an add has to wait for, if anything."""
        core = self.state.donated.engine.sources()[demand.source].core
        slots = int(demand.slots.sum())
        if core.rejects and demand.slots.max() > core.capacity:
            raise ValueError(
                f"Waiting for room for {demand.slots.max()} items cannot end: the capacity is "
                "smaller."
            )
        self._expect(add=slots)
        if core.rejects and self._lacks_room(demand).any():
            if name not in self._lacking_room:
                self._wake()
            self._lacking_room[name] = demand
            return "room"
        self._lacking_room.pop(name, None)
        if self._lacking_items or self._limit_allows(limit.can_add, self._added_at_most, slots):
            return None
        return "more draws, as the rate limit asks"

    def _try_draw(
        self,
        request: Request,
        prefetcher: Prefetcher | None,
        is_in_loop: bool,
        waiter: Waiter,
        is_late: bool,
    ) -> tuple[Any, Delivery] | None:
        """Returns the result and its delivery, or None if the draw has to wait."""
        rows = request.kind.rows
        if is_in_loop and self.closed and not self._removes_items(request):
            return None, Delivery()
        is_allowed = self.closed or self._limit_allows_draw(rows)
        is_last_try = self.closed or (is_late and not request.raises_on_timeout)

        if is_allowed or is_last_try:
            blocked_adds = self._blocked_adds(request.where.get("bucket", ...))
            if not is_allowed:
                min_rows = rows + 1  # No draw has so many, so all rows are invalid.
            elif is_last_try or blocked_adds:
                min_rows = request.rows_required
            else:
                min_rows = request.rows_awaited
            batch, found = self._draw(request, min_rows, prefetcher)
            if found == 0 and is_in_loop and self.closed:
                return None, Delivery()
            if found or is_last_try:
                self._note_draw(found, is_short=is_allowed and found < request.rows_awaited)
                return self._offer(request, batch, found)
            if request.rows_required and blocked_adds - {_GAVE_UP}:
                raise ValueError(
                    f"This draw waits for {rows} items while an add waits for room, so neither "
                    "could end. The capacity must hold both together."
                )

        self._note_lack_of_items(_GAVE_UP if is_late and is_allowed else waiter, is_allowed)
        if is_late:
            obstacle = "items" if is_allowed else "more adds, as the rate limit asks"
            raise TimeoutError(f"After {request.timeout:g} s, the draw still waits for {obstacle}.")
        return None

    def _draw(
        self, request: Request, min_rows: int, prefetcher: Prefetcher | None
    ) -> tuple[Batch, int]:
        """Returns a batch and its valid rows, counted only if anything depends on it."""
        state = self.state
        batch = prefetcher.next_batch(state) if prefetcher else None
        if batch is None:
            batch = state.fetch(request, state.draw(request, min_rows))

        is_plain = request.kind.method == "sample" and request.by is None and not request.where
        if is_plain and self._sampleable_epoch == state.epoch and not self.limit:
            found = request.kind.rows  # To count them would be to wait for the device.
        else:
            found = int(np.count_nonzero(np.asarray(batch.valid)))
            if found and is_plain and state.stays_sampleable():
                self._sampleable_epoch = state.epoch
        if found and prefetcher:
            prefetcher.draw_ahead(state)
        return batch, found

    def _offer(self, request: Request, batch: Batch, found: int) -> tuple[Any, Delivery]:
        is_sample = request.kind.method == "sample"
        removal = None if is_sample or found == 0 else self.state.removal_of(request, batch)
        result = request.finish(batch) if request.finish else batch
        return result, self.state.offer(Delivery(found if self.limit else 0, removal))

    def _note_draw(self, found: int, *, is_short: bool) -> None:
        if self.limit:
            self._note_lack_of_items(_GAVE_UP, is_short)
        if found and (self.limit or self._lacking_room):
            self._lacking_room.clear()
            self._wake()

    def _note_lack_of_items(self, name: Any, lacks_items: bool) -> None:
        if not lacks_items:
            self._lacking_items.discard(name)
        elif self.limit and name not in self._lacking_items:
            self._lacking_items.add(name)
            self._wake()

    def _removes_items(self, request: Request) -> bool:
        if request.kind.method == "take":
            return self.state.donated.engine.core.wears_out
        return request.kind.method != "sample"

    def _blocked_adds(self, bucket: Any) -> set[Any]:
        """Returns the adds that still lack room in this bucket, or with `...` in any."""
        needs = self._lacking_room.copy()
        return {name for name, demand in needs.items() if self._lacks_room(demand)[bucket].any()}

    def _lacks_room(self, demand: Demand) -> np.ndarray:
        capacity = self.state.donated.engine.sources()[demand.source].core.capacity
        return self.state.level().sizes[demand.source] + demand.slots > capacity

    def _limit_allows_draw(self, rows: int) -> bool:
        if self.limit is None:
            return True
        self._expect(draw=rows)
        if self._blocked_adds(...):
            return True
        return self._limit_allows(limit.can_draw, self._added_at_least, rows)

    def _limit_allows(self, predicate: Callable[..., bool], added_bound: int, rows: int) -> bool:
        """Asks the limit: by a bound on the items added, and if that says no, by their count."""
        if self.limit is None or predicate(self.limit, self.state.usage, added_bound, rows):
            return True
        return predicate(self.limit, self.state.usage, self._count_added(), rows)

    def _expect(self, **size: int) -> None:
        if self.limit is None:
            return
        usage = limit.expecting(self.limit, self.state.usage, **size)
        if usage != self.state.usage:  # The slack may have grown.
            self.state.usage = usage
            self._wake()

    def _count_added(self) -> int:
        added = self.state.level().added
        self._added_at_least = added
        self._added_at_most = added
        return added


_NOTHING_TO_SAMPLE = (
    "Nothing can be sampled: the buffer is empty, its items have no weight, or no step has all "
    "that the view needs yet. Ask can_sample() first, or pass timeout= to wait for another thread."
)
