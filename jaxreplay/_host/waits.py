"""A call that waits, and the set of all such calls."""

import contextlib
import enum
import threading
import time

# A wait looks again after so many seconds. The signal that should end it may have gone to another
# thread, or the add that should have woken it may have been interrupted just before it did.
_LONGEST_SLEEP = 0.1


class NotYet(enum.Enum):
    """The type of `NOT_YET`, which an attempt returns if its call must wait."""

    NOT_YET = enum.auto()


NOT_YET = NotYet.NOT_YET


class Wait:
    """One call's wait, until a deadline by `time.monotonic`.

    Attributes:
        is_late: Whether the deadline had passed when the present attempt began.
    """

    def __init__(self, deadline: float) -> None:
        self.is_late = False
        self._deadline = deadline
        # To release this lock is to wake the wait. A `Condition` or an `Event` is not safe in a
        # signal handler, and a `SimpleQueue` may sleep for ever if its timeout is very short.
        self._alarm = threading.Lock()
        self._alarm.acquire()

    def begin_attempt(self) -> None:
        self.is_late = time.monotonic() >= self._deadline

    def sleep(self) -> None:
        """Returns once this wait is woken, or its deadline has passed, or after a short time."""
        seconds_left = max(self._deadline - time.monotonic(), 0)
        self._alarm.acquire(timeout=min(seconds_left, _LONGEST_SLEEP))

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # It was woken already.
            self._alarm.release()


class Waits(set[Wait]):
    """The waits that want to be woken. It needs no lock, as each change to a set is one step."""

    def wake_all(self) -> None:
        """Has every waiting call make another attempt. One that must go on waiting adds itself."""
        for wait in self.copy():
            self.discard(wait)
            wait.wake()
