"""The lock around a `Stateful`'s state, and the one loop in which every call waits."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from jaxreplay._backend.versions import may_be_tracing
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host import context, limit
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.flow import FlowControl
from jaxreplay._host.limit import RateLimit
from jaxreplay._host.waits import NOT_YET, NotYet, Wait, Waits
from jaxreplay._host.writes import Write

T = TypeVar("T")

_CLOSED = "This buffer is closed, so nothing can be added."


class Monitor:
    """No signal handler runs while the lock is held, and its holder waits for no other call.

    So to the state, a handler is just another caller, and an exception from one can only come
    between two whole changes. The lock itself is awaited without a deadline, and another call may
    hold it while it compiles or saves.
    """

    def __init__(self, deferred: DeferredState, rate_limit: RateLimit | None) -> None:
        self.deferred = deferred
        self.limit = rate_limit
        self.closed = False
        self._waits = Waits()
        self.flow = FlowControl(deferred, rate_limit, self._waits)
        self._process = context.Process()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def locked(self) -> Iterator[DeferredState]:
        """Locks the state. It raises in another process, and in traced code."""
        self.check_process()
        with SignalsHeld(), self._lock, self.deferred.donated.safe_jax_settings():
            yield self.deferred

    def wait_until(self, attempt: Callable[[Wait], T | NotYet], deadline: float) -> T:
        """Calls `attempt` under the lock until it returns a result, and sleeps between the calls.

        This loop does not end at the deadline by itself. An attempt that finds `wait.is_late` must
        return a result or raise.
        """
        wait = Wait(deadline)
        try:
            while True:
                # The wait is registered before the attempt. `defer` takes no lock, so its wake-up
                # could otherwise fall between the attempt and the sleep.
                self._waits.add(wait)
                with self.locked() as deferred:
                    deferred.resolve_delivery()
                    wait.begin_attempt()
                    result = attempt(wait)
                if result is not NOT_YET:
                    return result
                wait.sleep()
        finally:
            self._waits.discard(wait)
            self.flow.forget(wait)

    def defer(self, write: Write) -> None:
        """Queues a write that need not wait.

        It takes the lock only if the queue is full, or to raise in a fork or in traced code.
        """
        may_be_forbidden = self._process.is_other or may_be_tracing()
        if self.deferred.queue_load >= 1 or may_be_forbidden:
            with self.locked() as deferred:  # This raises if the caller may not write.
                deferred.flush()
                if write.layout.is_add:
                    deferred.retry_failed_writes()
        self.deferred.defer(write)
        if self._waits:
            self._waits.wake_all()

    @contextlib.contextmanager
    def changing(self, *, may_evict: bool) -> Iterator[DeferredState]:
        """Locks the state for a change of its items, and then wakes all calls that wait."""
        with self.locked() as deferred:
            deferred.resolve_delivery()
            rate_limit = self.limit if may_evict else None  # Only an eviction concerns the limit.
            evicted_before = deferred.occupancy().evicted if rate_limit else 0
            yield deferred
            if may_evict:
                deferred.epoch += 1
            if rate_limit and deferred.occupancy().evicted > evicted_before:
                now = deferred.occupancy()
                deferred.usage = limit.with_payable_debt(
                    rate_limit, deferred.usage, now.added, now.size
                )
            self._waits.wake_all()

    @contextlib.contextmanager
    def keeping_debt(self) -> Iterator[DeferredState]:
        """Locks the state for a change whose items the limit must not count, such as a load."""
        with self.locked() as deferred:
            deferred.resolve_delivery()
            deferred.flush()
            added_before = self.flow.count_added() if self.limit else 0
            try:
                yield deferred
            finally:
                if self.limit:
                    added = self.flow.count_added()
                    deferred.usage = limit.with_same_debt(
                        self.limit, deferred.usage, added_before, added
                    )
                self._waits.wake_all()

    def close(self) -> None:
        self.check_process()
        with SignalsHeld(), self._lock:
            self.closed = True  # This comes first, so an add that still finds it false is in time.
            self.deferred.close()
            self._waits.wake_all()

    def check_process(self) -> None:
        if self._process.is_other:
            raise RuntimeError(context.OTHER_PROCESS)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(_CLOSED)

    def check_was_in_time(self, add: Write) -> None:
        """Raises if the buffer was closed before this add was queued, which voided it."""
        with self.locked() as deferred:
            if deferred.is_late_add(add):
                raise RuntimeError(_CLOSED)
