"""Makes the draws of a `Stateful`, each once it may go ahead. `Adder` does the same for adds.

A draw finds out whether there are enough items by drawing, since only the sampler can tell. That
costs nothing but time, because a draw has no effect until its `Delivery` is claimed.
"""

import functools
import time
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._base.batch import Batch
from jaxreplay._host.delivery import Delivery
from jaxreplay._host.flow import TIMED_OUT
from jaxreplay._host.monitor import Monitor
from jaxreplay._host.prefetch import Prefetcher
from jaxreplay._host.requests import Request
from jaxreplay._host.waits import NOT_YET, NotYet, Wait

_NOTHING_TO_SAMPLE = (
    "Nothing can be sampled: the buffer is empty, its items have no weight, or no step has all "
    "that the view needs yet. Ask can_sample() first, or pass timeout= to wait for another thread."
)


class _Outcome(NamedTuple):
    result: Any  # A batch, what the request's `finish` made of one, or None at the end of a loop.
    delivery: Delivery


class Drawer:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._deferred = monitor.deferred
        self._flow = monitor.flow
        # While the state is in this epoch, each sample by the own sampler has a valid row.
        self._sampleable_epoch: int | None = None

    def sample_now(self, request: Request) -> Batch:
        """Returns a sample that has no limit or timeout to wait under."""
        while True:
            with self._monitor.locked() as deferred:
                deferred.resolve_delivery()
                batch, num_valid = self._draw(request, min_rows=0)
                if num_valid == 0:
                    raise RuntimeError(_NOTHING_TO_SAMPLE)
                delivery = deferred.start_delivery(Delivery())
            if delivery.claim():
                return batch

    def wait_and_draw(self, request: Request, prefetcher: Prefetcher | None = None) -> Any:
        """Returns the result of a draw, after waiting as the request says."""
        deadline = time.monotonic() + request.timeout
        attempt = functools.partial(self._attempt, request, prefetcher)
        while True:
            result, delivery = self._monitor.wait_until(attempt, deadline)
            if delivery.claim():  # Otherwise another call has cancelled this draw, so it is redone.
                return result
            # Freeing a JAX array lets other threads run. If that came just before the next claim,
            # an add that the draw has woken would cancel it again, and so on without end.
            del result, delivery

    def _attempt(
        self, request: Request, prefetcher: Prefetcher | None, wait: Wait
    ) -> _Outcome | NotYet:
        if self._monitor.closed:
            return self._draw_after_close(request, prefetcher)
        if self._flow.limit_allows_draw(request.kind.num_rows):
            return self._draw_if_enough_items(request, prefetcher, wait)
        return self._wait_for_limit(request, wait)

    def _draw_after_close(self, request: Request, prefetcher: Prefetcher | None) -> _Outcome:
        """Draws what there is, whatever the limit says, since no more adds will come."""
        end_of_loop = _Outcome(None, Delivery())
        if request.ends_on_close and not self._removes_items(request):
            return end_of_loop  # Otherwise it would never end.
        batch, num_valid = self._draw(request, request.min_rows_at_end, prefetcher)
        if request.ends_on_close and num_valid == 0:
            return end_of_loop
        return self._deliver(request, batch, num_valid, num_valid < request.rows_to_wait_for)

    def _draw_if_enough_items(
        self, request: Request, prefetcher: Prefetcher | None, wait: Wait
    ) -> _Outcome | NotYet:
        is_last_attempt = wait.is_late and not request.raises_on_timeout
        # If an add lacks room, no more items can come until this draw has made some.
        stuck_adds = self._flow.adds_lacking_room(request.where.get("bucket"))
        is_wait_over = is_last_attempt or bool(stuck_adds)
        min_rows = request.min_rows_at_end if is_wait_over else request.rows_to_wait_for
        batch, num_valid = self._draw(request, min_rows, prefetcher)
        if num_valid > 0 or is_last_attempt:
            return self._deliver(request, batch, num_valid, num_valid < request.rows_to_wait_for)

        needs_all_rows = request.min_rows_at_end > 0
        is_add_waiting = bool(stuck_adds - {TIMED_OUT})
        if is_add_waiting and needs_all_rows:
            raise ValueError(
                f"This draw waits for {request.kind.num_rows} items while an add waits for room, "
                "so neither could end. The capacity must hold both together."
            )
        if wait.is_late:
            self._flow.record_lack_of_items(TIMED_OUT)
            raise _timeout_error(request, "items")
        self._flow.record_lack_of_items(wait)
        return NOT_YET

    def _wait_for_limit(self, request: Request, wait: Wait) -> _Outcome | NotYet:
        if wait.is_late and not request.raises_on_timeout:
            # No draw has more rows than it asks for, so this gives a batch of invalid ones.
            batch, num_valid = self._draw(request, min_rows=request.kind.num_rows + 1)
            return self._deliver(request, batch, num_valid, lacked_items=False)
        self._flow.erase_lack_of_items(wait)  # An earlier attempt may have lacked them.
        if wait.is_late:
            raise _timeout_error(request, "more adds, as the rate limit asks")
        return NOT_YET

    def _draw(
        self, request: Request, min_rows: int, prefetcher: Prefetcher | None = None
    ) -> tuple[Batch, int]:
        """Returns a batch, and how many of its rows are valid. It has no effect on the buffer.

        A `take` or `pop` has only invalid rows if it finds fewer than `min_rows` items.
        """
        deferred = self._deferred
        batch = prefetcher.next_batch(deferred) if prefetcher else None
        if batch is None:
            batch = deferred.fetch(request, deferred.draw(request, min_rows))
        num_valid = self._count_valid(request, batch)
        if prefetcher and num_valid > 0:
            prefetcher.draw_ahead(deferred)
        return batch, num_valid

    def _count_valid(self, request: Request, batch: Batch) -> int:
        """Returns how many rows are valid.

        To look is to wait for the device. Without a limit, a sample only needs to know that there
        is a valid row. So if there must be one, this reports them all as valid.
        """
        deferred = self._deferred
        is_own_sample = request.kind.method == "sample" and request.by is None and not request.where
        if is_own_sample and self._sampleable_epoch == deferred.epoch and not self._monitor.limit:
            return request.kind.num_rows
        num_valid = int(np.count_nonzero(np.asarray(batch.valid)))
        if is_own_sample and num_valid > 0 and deferred.stays_sampleable():
            self._sampleable_epoch = deferred.epoch
        return num_valid

    def _deliver(
        self, request: Request, batch: Batch, num_valid: int, lacked_items: bool
    ) -> _Outcome:
        """Ends the wait, and returns the result with a delivery that holds the draw's effects."""
        self._flow.note_draw(num_valid, lacked_items=lacked_items)
        write = None
        if request.kind.method != "sample" and num_valid > 0:
            write = self._deferred.write_to_finish(request, batch)
        result = request.finish(batch) if request.finish else batch
        num_drawn = num_valid if self._monitor.limit else 0
        return _Outcome(result, self._deferred.start_delivery(Delivery(num_drawn, write)))

    def _removes_items(self, request: Request) -> bool:
        if request.kind.method == "take":
            [source] = self._deferred.sources
            return source.core.rules.has_max_uses
        return request.kind.method != "sample"


def _timeout_error(request: Request, obstacle: str) -> TimeoutError:
    return TimeoutError(f"After {request.timeout:g} s, the draw still waits for {obstacle}.")
