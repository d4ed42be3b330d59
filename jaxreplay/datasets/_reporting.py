"""Puts a file's name into the errors, warnings and notes that come from reading it."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jaxreplay.datasets._messages import one_line
from jaxreplay.datasets._save import partial_error


@dataclass
class FileReporter:
    """Takes what a reader reports about one file, and adds it to the lists of a `Stream`.

    Attributes:
        path: The file or folder.
        allow_partial: Whether missing data gives a warning, or else an error.
        warned: The warnings that were issued. None is issued again on a later pass.
        notes: The stream's notes.
        missing: What this pass over the stream has found missing.
    """

    path: Path
    allow_partial: bool
    warned: set[str]
    notes: list[str]
    missing: list[str]
    _not_allowed_missing: list[str] = field(default_factory=list, init=False)

    def note(self, text: str) -> None:
        """Adds a note, unless it is there already."""
        message = f"{self.path}: {text}"
        if message not in self.notes:
            self.notes.append(message)

    def warn(self, text: str) -> None:
        """Issues a warning, unless it was issued before."""
        message = f"{self.path}: {text}"
        if message not in self.warned:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            self.warned.add(message)

    def warn_missing(self, text: str) -> None:
        """Warns of missing data and records it, or else keeps it for `raise_if_partial`."""
        if not self.allow_partial:
            self._not_allowed_missing.append(text)
            return
        self.warn(text)
        # A saved data set may be published, so it gets no more of the path than the last name.
        name = Path(os.path.abspath(self.path)).name
        self.missing.append(f"{name}: {text}")

    def raise_if_partial(self) -> None:
        """Raises one error for all that is missing so far, unless that is allowed."""
        if self._not_allowed_missing:
            raise partial_error(self._not_allowed_missing)


@contextlib.contextmanager
def errors_named_by(path: Path) -> Iterator[None]:
    """Turns any error into a `ValueError` of one line that starts with the path."""
    try:
        yield
    except Warning:  # The user has made it an error.
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).splitlines())}") from error
    except FileNotFoundError as error:
        raise ValueError(f"{path}: no such file.") from error
    except PermissionError as error:
        raise ValueError(f"{path}: permission to read it is denied.") from error
    except MemoryError as error:
        raise ValueError(f"{path}: it is damaged, or does not fit in memory.") from error
    except Exception as error:  # On damage, the libraries that parse raise almost any type.
        raise ValueError(f"{path}: it is damaged ({one_line(error)}).") from error
