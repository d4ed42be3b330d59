"""Runs an iterator ahead of its consumer, in a thread."""

import queue
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")

Next = Callable[[Callable[[], bool]], T | None]  # Given `cancelled`, the next value or None.

_PATIENCE = 60  # Seconds. The collector may close the iterator while it holds the thread's lock.


def prefetched(draw: Next[T], wake: Callable[[], None], depth: int) -> Generator[T, None, None]:
    """At most `depth` values are drawn ahead. `wake` has a waiting `draw` look at `cancelled`."""
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room, ended = threading.Semaphore(depth), threading.Event()

    def work() -> None:
        try:
            while room.acquire() and not ended.is_set() and (value := draw(ended.is_set)):
                ready.put(value)
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=work, name="jaxreplay-prefetch", daemon=True)

    def stop() -> None:
        ended.set()
        room.release()
        wake()
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_PATIENCE)

    def values() -> Generator[T, None, None]:
        try:
            thread.start()
            while (value := ready.get()) is not None:
                if isinstance(value, BaseException):
                    raise value
                room.release()
                yield value
        finally:
            value = None  # An error would hold this frame, and so the buffer, in a cycle.
            stop_once()

    if not depth:
        return (value for value in iter(lambda: draw(bool), None) if value)
    stop_once = weakref.finalize(result := values(), stop)  # Also at exit, before JAX is gone.
    return result
