"""Progress for a log file: without a terminal, a bar becomes a plain line now and then."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import TextIO, cast

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def plain_without_terminal() -> Iterator[None]:
    """Turns every bar on standard error into plain lines, unless that is a terminal."""
    stream = sys.stderr if sys.stderr.isatty() else cast(TextIO, _PlainLines(sys.stderr))
    with contextlib.redirect_stderr(stream):
        yield


class _PlainLines:
    """A stream that prints a bar's latest state now and then, and passes other writes through.

    A bar is redrawn by a write that starts with a carriage return.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown = ""
        self._shown_at = time.monotonic()
        self._latest: str | None = None  # It is None while there is no bar.

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            self._latest = re.sub(r"\|.*?\|", "", text, count=1).strip()  # The figures stay.
            if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
                self._show()
        elif text == "\n" and self._latest is not None:  # The bar has ended.
            self._show()
            self._latest = None
        elif text:
            self._latest = None
            self._stream.write(text)
        return len(text)

    def _show(self) -> None:
        if self._latest and self._latest != self._shown:
            self._shown = self._latest
            print(self._latest, file=self._stream, flush=True)
            self._shown_at = time.monotonic()
