"""Progress for a log file: without a terminal, a bar becomes a plain line now and then."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def plain_without_terminal() -> Iterator[None]:
    """Around a command. It covers every bar that is drawn on standard error, the library's too."""
    stream: Any = sys.stderr if sys.stderr.isatty() else _PlainLines(sys.stderr)
    with contextlib.redirect_stderr(stream):
        yield


class _PlainLines:
    """A bar is redrawn by a write that starts with a carriage return. Other writes pass through."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown, self._shown_at = "", time.monotonic()
        self._latest: str | None = None  # The bar's latest state, or None if there is no bar.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            self._latest = re.sub(r"\|.*?\|", "", text, count=1).strip()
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
