"""The one error that the command line shows without a traceback."""


class InputError(ValueError):
    """A mistake in a name, a file or a folder that the user gave. The message is one line."""
