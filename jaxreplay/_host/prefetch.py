"""Makes the next few samples of a loop before the loop asks for them."""

import concurrent.futures
from concurrent.futures import Future

from jaxreplay._base.batch import Batch
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.requests import Request


class Prefetcher:
    """Keeps batches for keys that are not spent yet, so dropping them loses nothing.

    The draws start in the loop's own thread, which makes them repeatable, and JAX runs them in the
    background. Only the reading of items from the host needs a thread. Use it under the lock.
    """

    def __init__(self, request: Request, depth: int) -> None:
        self._request = request
        self._depth = depth
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jaxreplay-prefetch")
        # They are kept by the state's epoch, and the position of their key. In a new epoch they
        # are out of date, since their items may have left.
        self._batches: dict[tuple[int, int], Batch | Future[Batch]] = {}
        self._last_epoch: int | None = None

    def next_batch(self, deferred: DeferredState) -> Batch | None:
        """Returns the batch of the next draw, if it was made ahead."""
        batch = self._batches.pop((deferred.epoch, deferred.keys.position), None)
        return batch.result() if isinstance(batch, Future) else batch

    def draw_ahead(self, deferred: DeferredState) -> None:
        """Starts the draws that come after the next one."""
        items_have_left = self._last_epoch not in (None, deferred.epoch)
        self._last_epoch = deferred.epoch
        if items_have_left:  # A loop that evicts in every step would drop all that is drawn ahead.
            self._batches = {}
            return
        batches = {}
        for ahead in range(1, self._depth + 1):
            epoch_and_position = deferred.epoch, deferred.keys.position + ahead
            batch = self._batches.get(epoch_and_position)
            if batch is None:
                batch = self._start(deferred, ahead)
            batches[epoch_and_position] = batch
        self._batches = batches

    def close(self) -> None:
        with SignalsHeld():
            self._thread.shutdown()

    def _start(self, deferred: DeferredState, ahead: int) -> Batch | Future[Batch]:
        batch = deferred.draw(self._request, min_rows=0, ahead=ahead)
        if not deferred.donated.host_stores:
            return batch
        engine = self._request.engine_to_draw_from(deferred.donated.engine)
        return deferred.donated.fetch_in_background(self._thread, engine, batch)
