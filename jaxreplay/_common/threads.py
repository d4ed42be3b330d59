"""Runs a function in new threads, even while the program is ending.

`ThreadPoolExecutor` refuses all work once the main thread has returned. A learner in another
thread, or a function that `atexit` calls, must still be able to save.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 8


def map_in_threads(function: Callable[[T], R], arguments: Sequence[T]) -> list[R]:
    """Returns the function's result for each argument, or raises the error of the first that fails.

    After an error or Ctrl-C, it waits for the calls that have begun, and makes no more.
    """
    futures: list[Future[R]] = [Future() for _ in arguments]
    calls = iter(list(zip(arguments, futures, strict=True)))  # Each goes to one of the threads.

    def work() -> None:
        for argument, future in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(argument))
                except BaseException as error:
                    future.set_exception(error)

    threads = []
    try:
        for _ in range(min(len(arguments), _MAX_THREADS)):
            thread = threading.Thread(target=work, name="jaxreplay-map")
            thread.start()
            threads.append(thread)
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
        for thread in threads:
            thread.join()
