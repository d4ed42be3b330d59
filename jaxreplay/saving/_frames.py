"""A file that only grows, by whole frames, each with its own checksums.

A frame's header is on the disk before its payload is written. So a write that was torn leaves
either a good header, or no more bytes than a header has. Anything else is damage.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxreplay._base import disk

SIGNATURE = b"jaxreplay-journal 2\n"
_SIGNATURE_1 = b"jaxreplay-journal\n"  # Its frames were written in one piece.
# The frame's own offset, so that no item's bytes pass for a header; the payload's length and CRC.
_FACTS = struct.Struct("<4sQQI")
_MARK = b"JXRF"
HEADER = _FACTS.size + 4


class Frame(NamedTuple):
    """Where a payload is in the file."""

    start: int
    end: int

    def pieces(self, file: BinaryIO, size: int = 2**20) -> Iterator[bytes]:
        for at in range(self.start, self.end, size):
            yield os.pread(file.fileno(), min(size, self.end - at), at)


def read(file: BinaryIO, path: Path) -> Iterator[Frame]:
    """The whole frames. It stops before a torn last one, and raises at any other damage."""
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    start = file.read(len(SIGNATURE))
    if not ((old := start.startswith(_SIGNATURE_1)) or SIGNATURE.startswith(start)):
        newer = start.startswith(SIGNATURE[:-2])
        problem = (
            "is of a newer jaxreplay: upgrade to read it" if newer else "is not a jaxreplay journal"
        )
        raise ValueError(f"{path} {problem}.")
    at = len(_SIGNATURE_1 if old else SIGNATURE)
    while at < size:
        file.seek(at)
        if facts := _parse(file.read(HEADER), at):
            length, crc = facts
            frame = Frame(at + HEADER, at + HEADER + length)
            if frame.end <= size and _measure(frame.pieces(file)) == (length, crc):
                yield frame
                at = frame.end
                continue
        end = at + HEADER + (facts[0] if facts else 0)
        if _has_frame_after(file, at) if old and not facts else end < size:
            raise ValueError(
                f"{path} is damaged at byte {at:,}, in a finished write. Truncating a copy to that "
                "length keeps what came earlier."
            )
        return


def append(file: BinaryIO, end: int, payload: Callable[[], Iterable[Any]]) -> Frame:
    """Writes a frame after the first `end` bytes, and returns once it is on the disk.

    `payload` gives the same pieces twice: for the header's checksum, and to be written.
    """
    length, crc = _measure(payload())
    cut(file, end)
    try:
        if not end:
            # On the disk first: a torn file must still be recognized as a journal.
            end = _write(file, 0, [SIGNATURE])
        facts = _FACTS.pack(_MARK, end, length, crc)
        _write(file, _write(file, end, [facts + struct.pack("<I", zlib.crc32(facts))]), payload())
    except OSError:
        cut(file, end)
        raise
    return Frame(end + HEADER, end + HEADER + length)


def cut(file: BinaryIO, end: int) -> None:
    """Drops a torn write for good, so that its bytes cannot come back behind a later one."""
    if os.fstat(file.fileno()).st_size > end:
        os.ftruncate(file.fileno(), end)
        disk.flush(file.fileno())


def _measure(pieces: Iterable[Any]) -> tuple[int, int]:
    """Their length and CRC."""
    length = crc = 0
    for piece in pieces:
        length, crc = length + len(piece), zlib.crc32(piece, crc)
    return length, crc


def _write(file: BinaryIO, at: int, pieces: Iterable[Any]) -> int:
    for piece in pieces:
        at = disk.write_at(file.fileno(), at, piece)
    disk.flush(file.fileno())
    return at


def _parse(header: bytes, at: int) -> tuple[int, int] | None:
    facts, crc = header[: _FACTS.size], header[_FACTS.size :]
    if crc != struct.pack("<I", zlib.crc32(facts)):
        return None
    mark, offset, length, payload_crc = _FACTS.unpack(facts)
    return (length, payload_crc) if (mark, offset) == (_MARK, at) else None


def _has_frame_after(file: BinaryIO, at: int) -> bool:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while (at := data.find(_MARK, at + 1)) >= 0:
            if _parse(data[at : at + HEADER], at):
                return True
    return False
