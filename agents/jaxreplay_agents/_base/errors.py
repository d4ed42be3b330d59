"""The one error that the command line shows without a traceback."""

import contextlib
from collections.abc import Iterator

MISTAKE, INTERRUPTED = 2, 130  # The command line's exit statuses.


class InputError(ValueError):
    """A mistake in a name, a file or a folder that the user gave. The message is one line."""


@contextlib.contextmanager
def as_input_error() -> Iterator[None]:
    """Around a call whose `ValueError` tells of a user's file."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error
