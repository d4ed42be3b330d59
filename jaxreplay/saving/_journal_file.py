"""A journal's open file. It takes new frames only while no other writer has changed it."""

import os
import stat
from pathlib import Path

from jaxreplay._common import disk
from jaxreplay._common.signals import SignalsHeld
from jaxreplay.saving import _frames
from jaxreplay.saving._claim import Claim, another_writer
from jaxreplay.saving._frames import Payload
from jaxreplay.saving._history import History


class JournalFile:
    """A locked journal, with the `history` of its frames. Opening it drops a torn last write."""

    def __init__(self, path: Path) -> None:
        disk.require_posix("A Journal")
        disk.make_folder(path.parent)
        self.path = path
        self._target = path.resolve()  # A copy must replace the file, and not a link to it.
        try:
            self._file = disk.LockedFile(self._target, wait=False)
        except BlockingIOError:
            raise another_writer(path) from None
        try:
            disk.sync(self._target.parent)
            self.history = History(self._file, path)
            self._check_unchanged()
            self._drop_torn_write()
        except BaseException:
            self._file.close()
            raise

    @property
    def closed(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        self._file.close()

    def append(self, payload: Payload) -> None:
        """Writes a frame, and returns once it is on the disk."""
        # A signal handler that raised could leave the history between two appends.
        with SignalsHeld(), Claim(self._target) as claim:
            claim.revoke_rivals()
            self._check_unchanged()
            if claim.rivals or self.history.is_of_older_format:
                self._append_to_copy(claim, payload)
                return
            frame = _frames.append(self._file, self.history.end, payload)
            claim.finish_in_place()
            self.history.add_frame(frame)

    def _append_to_copy(self, claim: Claim, payload: Payload) -> None:
        """Writes the journal anew in the present format, and replaces it in one atomic step."""
        _frames.write_file(claim.file, [*self.history.payloads(), payload])
        os.fchmod(claim.file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
        history = History(claim.file, self.path)
        claim.replace_journal()
        self._file.close()
        self._file = claim.file
        self.history = history
        disk.sync(self._target.parent)

    def _check_unchanged(self) -> None:
        """Raises unless the path still names this file, with no frames but the known ones."""
        end = self.history.end
        with open(self._target, "rb") as file:  # NFS refreshes its cache when a file is opened.
            found = os.fstat(file.fileno())
            is_same = os.path.samestat(found, os.fstat(self._file.fileno()))
            if not is_same or found.st_size < end or any(_frames.read(file, self.path, end)):
                raise another_writer(self.path)

    def _drop_torn_write(self) -> None:
        if os.fstat(self._file.fileno()).st_size == self.history.end:
            return
        with Claim(self._target) as claim:
            if not claim.rivals:  # Otherwise the write may still be going on.
                self._check_unchanged()
                _frames.truncate(self._file, self.history.end)
