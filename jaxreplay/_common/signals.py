"""Defers signal handlers for a moment, since any of them may raise or call back into the library.

Python runs a handler in the main thread, between any two steps of the program. A signal mask cannot
prevent that, since another thread then receives the signal on its behalf. So the handlers are
swapped for one that only takes note.
"""

# `signal` wraps this module, and converts each result to an enum. That takes 15 times as long.
import _signal  # type: ignore[import-not-found]
import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


class SignalsHeld:
    """A block in which no signal handler runs. A signal that arrives is handled at its end.

    It holds signals only while all handlers are swapped. At other times its stand-in forwards them,
    so one that an exception leaves behind does no harm.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[..., Any]] = {}  # The real ones.
        self._arrived: dict[int, FrameType | None] = {}  # The frame in which each signal arrived.
        self._is_holding = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Stands in for the real handlers."""
        if self._is_holding:
            self._arrived.setdefault(number, frame)
        else:
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        try:
            has_handler = map(callable, map(_signal.getsignal, _SIGNALS))
            for number in itertools.compress(_SIGNALS, has_handler):
                self._swap(number)
        except BaseException:
            self._restore()
            raise
        self._is_holding = True

    def __exit__(self, *_: object) -> None:
        try:
            self._is_holding = False
            self._restore()
        except BaseException:  # A handler has raised before the others were restored.
            self._restore()
            raise
        finally:
            if self._arrived:
                self._run_handlers()

    def _swap(self, number: int) -> None:
        handler = _signal.getsignal(number)
        if isinstance(handler, SignalsHeld) and not handler._is_holding:
            handler = handler._handlers[number]  # An interrupted block left its stand-in behind.
        if callable(handler):
            self._handlers[number] = handler
            _signal.signal(number, self)

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:  # Otherwise a handler has set a new one.
                _signal.signal(number, handler)

    def _run_handlers(self) -> None:
        with contextlib.ExitStack() as each_even_if_one_raises:
            for number, frame in reversed(self._arrived.items()):
                each_even_if_one_raises.callback(self._handlers[number], number, frame)


@contextlib.contextmanager
def stop_flag() -> Iterator[threading.Event]:
    """Makes Ctrl-C and SIGTERM set a flag within the block, so that a long job can stop cleanly.

    Unlike `SignalsHeld`, this consumes the two signals, and leaves all others alone.
    """
    should_stop = threading.Event()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda *_: should_stop.set())
            stack.callback(signal.signal, number, previous)
        yield should_stop
