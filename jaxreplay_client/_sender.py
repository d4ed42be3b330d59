"""The thread that sends a client's rows and heartbeats, and the calls that wait for it.

It sends one chunk, and waits until the server has applied that. Meanwhile the next one gathers. So
chunks are small and prompt while the server is idle, and grow as it gets busy.
"""

import math
import threading
import time
from collections.abc import Callable

from jaxreplay_client import _protocol
from jaxreplay_client._connection import CLOSED, LONGEST_SLEEP, Connection
from jaxreplay_client._fields import Rows
from jaxreplay_client._outbox import Chunk, Outbox
from jaxreplay_client._protocol import Progress, Sync

# A chunk that is not full goes out so long after the last. Each request takes the learner's GIL, so
# many clients wait for longer.
_GATHER_SECONDS = 0.02
_GATHER_SECONDS_PER_CLIENT = 0.004
# A client that holds no rows has nothing to lose, and waits only so long for a silent server.
_SECONDS_TO_LEAVE = 2 * _protocol.MAX_WAIT

_BUFFER_IS_CLOSED = "The server's buffer is closed, so nothing can be added."


class Sender:
    """Owns an outbox. Any number of threads may call it."""

    def __init__(self, connection: Connection, outbox: Outbox, *, drops: bool) -> None:
        self.outbox = outbox
        self._connection = connection
        self._drops = drops
        self._lock = threading.RLock()  # A signal handler may call the client too.
        self._has_work = threading.Condition(self._lock)
        self._has_news = threading.Condition(self._lock)
        self._progress = Progress()
        self._applied_at = time.monotonic()  # When the server last applied rows.
        self._sent_at = time.monotonic()
        self._flush_until = 0  # Rows with a lower number go out without delay.
        self._is_closing = False
        self._failure: Exception | None = None  # What ended the thread.
        threading.Thread(target=self._run, name="jaxreplay-sender", daemon=True).start()

    # The callers' side.

    def add(self, rows: Rows, timeout: float) -> None:
        outbox = self.outbox
        with self._lock:
            self._check_can_add()
            if outbox.is_full:
                self._make_room(timeout)
            num_before = outbox.num_waiting
            outbox.add(rows)
            fills_a_chunk = num_before < outbox.chunk_rows <= num_before + rows.length
            if num_before == 0 or fills_a_chunk:
                self._has_work.notify()

    def flush(self, timeout: float) -> None:
        with self._lock:
            end = self.outbox.end
            self._flush_until = end
            self._has_work.notify()
            self._wait_or_raise(lambda: self.outbox.first_unapplied >= end, timeout)

    def leave(self, timeout: float) -> None:
        """Hands over all rows, and leaves. Raises if some may be lost, or if time runs out."""
        began = time.monotonic()

        def is_over() -> bool:
            return self._progress.has_left or self._should_give_up(began)

        with self._lock:
            self._is_closing = True
            self._flush_until = self.outbox.end
            self._has_work.notify()
            try:
                self._wait(is_over, timeout)
            except Exception:
                if self.outbox.num_held:
                    raise
            if self.outbox.num_held:
                raise TimeoutError(
                    f"The client has closed with {self.outbox.num_held:,} rows, some or all of "
                    "which the server will never get. To wait for longer, call flush() first."
                )

    def _make_room(self, timeout: float) -> None:
        if self._drops:
            self.outbox.drop_until_there_is_room()
            return
        self._wait_or_raise(lambda: not self.outbox.is_full or self._is_closing, timeout)
        self._check_can_add()

    def _check_can_add(self) -> None:
        if self._is_closing:
            raise RuntimeError(CLOSED)
        if self._progress.is_closed:
            raise RuntimeError(_BUFFER_IS_CLOSED)
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._progress.is_closed and self.outbox.first_unapplied < self.outbox.end:
            raise RuntimeError(_BUFFER_IS_CLOSED)
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        if self._progress.trouble is not None:
            raise RuntimeError(self._progress.trouble)

    def _wait_or_raise(self, predicate: Callable[[], bool], timeout: float) -> None:
        if not self._wait(predicate, timeout):
            raise TimeoutError(f"After {timeout:g} s, the server still holds rows back.")

    def _wait(self, predicate: Callable[[], bool], timeout: float) -> bool:
        """Returns whether the predicate came to hold in time. Call it under the lock."""
        deadline = time.monotonic() + timeout
        while not predicate():
            self._raise_failure()
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return False
            self._has_news.wait(min(seconds_left, LONGEST_SLEEP))
        return True

    def _should_give_up(self, began: float) -> bool:
        """Returns whether to stop waiting to leave. A save is awaited for as long as it takes."""
        now = time.monotonic()
        connection = self._connection
        if self.outbox.has_chunk_under_way and not connection.is_failing:
            return now - max(began, self._applied_at) > connection.timeout
        is_silent = now - max(began, connection.answered_at) > _SECONDS_TO_LEAVE
        return (is_silent or connection.is_failing) and not self.outbox.num_held

    # The thread's side.

    def _run(self) -> None:
        try:
            while not self._progress.has_left:
                self._sync(*self._next_request())
        except Exception as error:
            with self._lock:
                self._failure = error
                self._has_news.notify_all()

    def _next_request(self) -> tuple[Sync, Chunk | None]:
        outbox = self.outbox
        with self._lock:
            while (seconds := self._sent_at + self._pause() - time.monotonic()) > 0:
                self._has_work.wait(seconds)
            self._sent_at = time.monotonic()
            chunk = None if self._progress.has_chunk else outbox.next_chunk()
            self._has_news.notify_all()  # There may be room now.
            sync = Sync(
                start=self._progress.start,
                applied=self._progress.applied,
                first=None if chunk is None else chunk.first,
                source=0 if chunk is None else chunk.rows.layout.source,
                wants_save=not outbox.can_keep_more,
                is_leaving=self._is_closing and outbox.first_unapplied == outbox.end,
            )
            return sync, chunk

    def _pause(self) -> float:
        """Returns how long after the last request the next one is due."""
        outbox = self.outbox
        waits_for_server = outbox.has_chunk_under_way or not outbox.can_keep_more
        is_awaited = self._is_closing or outbox.first_unapplied < self._flush_until
        if waits_for_server or is_awaited or outbox.num_waiting >= outbox.chunk_rows:
            return -math.inf  # The server holds back its reply until it has news.
        heartbeat_seconds = self._connection.heartbeat_seconds
        if not outbox.num_waiting:
            return heartbeat_seconds
        seconds = max(_GATHER_SECONDS, _GATHER_SECONDS_PER_CLIENT * self._progress.num_clients)
        return min(seconds, heartbeat_seconds)

    def _sync(self, sync: Sync, chunk: Chunk | None) -> None:
        arrays = None if chunk is None else chunk.arrays()
        reply = self._connection.request("sync", {"sync": sync._asdict()}, arrays)
        progress = _protocol.read(Progress, reply.header)
        with self._lock:
            if progress.applied != self._progress.applied:
                self._applied_at = time.monotonic()
            self._progress = progress
            self._connection.run_is_over = progress.is_closed
            self.outbox.note_progress(progress.applied, progress.settled)
            self._has_news.notify_all()
