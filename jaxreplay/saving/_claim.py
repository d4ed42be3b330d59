"""Lets one writer at a time change a journal, also on a file system whose locks do not work.

A writer creates a file of its own in a hidden folder beside the journal, and then lists the
folder. If it is alone there, it writes in place. It has succeeded if it can then delete its file.

Any other file there is a rival's, who may have been killed or may still be writing. The writer
revokes those claims by renaming them, so that their writes fail. Their bytes may still land in the
journal, so the writer goes on in a copy: its own file, which it renames over the journal. A revoked
claim stays in the folder until then, so that no later writer works in place.
"""

import contextlib
import errno
import os
import re
import secrets
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path

from typing_extensions import Self

from jaxreplay._common import disk

_REVOKED = ".revoked"
_NAME = re.compile(r"(?P<host>[0-9a-f]{8})-(?P<process>\d{1,9})-")


def another_writer(journal: Path) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, "Another writer has this journal open", str(journal))


class Claim:
    """One writer's claim on a journal, which is held within a `with` block.

    Attributes:
        file: The claim's own file, which is empty.
        rivals: The claims of other writers that may be alive.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._folder = journal.with_name(f".{journal.name}.writing")
        self._path = self._folder / f"{_host()}-{os.getpid()}-{secrets.token_hex(8)}"
        self._is_journal = False

    def __enter__(self) -> Self:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
        with self._losing_to_a_rival():
            self.file = disk.LockedFile(self._path)
            try:
                self.rivals = self._find_rivals()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_journal:
            self.file.close()
            self._path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It may hold other claims.
            self._folder.rmdir()

    def revoke_rivals(self) -> None:
        for path in self.rivals:
            with contextlib.suppress(FileNotFoundError):  # That writer has just finished.
                path.rename(_revoked(path))

    def finish_in_place(self) -> None:
        """Raises if the claim was revoked, so that what was written may not be in the journal."""
        self.file.close()
        with self._losing_to_a_rival():
            self._path.unlink()

    def replace_journal(self) -> None:
        """Makes `file` the journal, or raises if the claim was revoked. The file stays open."""
        with self._losing_to_a_rival():
            self._path.replace(self._journal)
        self._is_journal = True
        for path in self.rivals:
            with contextlib.suppress(OSError):
                _revoked(path).unlink()

    def _find_rivals(self) -> list[Path]:
        rivals = []
        for path in self._folder.iterdir():
            if _is_abandoned(path):
                path.unlink(missing_ok=True)
            elif path != self._path:
                rivals.append(path)
        return rivals

    @contextlib.contextmanager
    def _losing_to_a_rival(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise another_writer(self._journal) from None


def _revoked(claim: Path) -> Path:
    return claim.with_name(claim.name.removesuffix(_REVOKED) + _REVOKED)


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _is_abandoned(claim: Path) -> bool:
    """Returns whether the claim's process ran on this host, and has ended."""
    owner = _NAME.match(claim.name)
    if owner is None or owner["host"] != _host():
        return False
    try:
        os.kill(int(owner["process"]), 0)  # This sends no signal.
    except ProcessLookupError:
        return True
    except PermissionError:  # It is another user's.
        return False
    return False
