"""Defers signal handlers for a moment, since any of them may raise."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = sorted(signal.valid_signals())


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """The handlers of signals that come within the block run at its end."""
    runs_handlers = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in _SIGNALS if runs_handlers}
    handlers: dict[int, Any] = {number: each for number, each in found.items() if callable(each)}
    caught: dict[int, Any] = {}
    holding = True

    def hold(number: int, frame: Any) -> None:
        # It passes signals on afterwards, in case a handler raises before all are restored.
        caught.setdefault(number, frame) if holding else handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        holding = False
        with contextlib.ExitStack() as each_even_if_one_raises:
            for number, frame in reversed(caught.items()):
                each_even_if_one_raises.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                each_even_if_one_raises.callback(signal.signal, number, handler)
