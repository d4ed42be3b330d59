"""The one error that the command line shows without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

# These are the command line's exit statuses.
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


class InputError(ValueError):
    """A mistake in a name, a file or a folder that the user gave. The message is one line."""


@contextlib.contextmanager
def as_input_error() -> Iterator[None]:
    """Turns a `ValueError` in the block into an `InputError`, where it tells of a user's file."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


def suggest(name: str, known: Iterable[str]) -> str | None:
    """Returns a sentence that offers the known name closest to a mistyped one, if any is close."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"Did you mean {close[0]}?" if close else None
