"""A file that only grows, by whole frames, each with its own checksums.

A frame's header is on the disk before its payload is written. So a write that was torn leaves
either a good header, or no more bytes than a header has. Anything else is damage.
"""

import io
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxreplay._common import disk

File = io.FileIO | io.BufferedReader  # Only its descriptor is used.
Payload = Callable[[], Iterable[Any]]  # Gives the same pieces for the checksum and to be written.

SIGNATURE = b"jaxreplay-journal 3\n"
_SIGNATURE_2 = b"jaxreplay-journal 2\n"
_SIGNATURE_1 = b"jaxreplay-journal\n"  # Its frames were written in one piece.
# The frame's own offset, so that no item's bytes pass for a header; the payload's length and CRC.
_FACTS = struct.Struct("<4sQQI")
_MARK = b"JXRF"
HEADER = _FACTS.size + 4


class Frame(NamedTuple):
    """Where a payload is in the file."""

    start: int
    end: int

    def pieces(self, file: File, size: int = 2**20) -> Iterator[bytes]:
        for at in range(self.start, self.end, size):
            yield os.pread(file.fileno(), min(size, self.end - at), at)


def read(file: File, path: Path, after: int = 0) -> Iterator[Frame]:
    """Yields the whole frames after an offset. It stops at a torn one, and raises at damage."""
    size = os.fstat(file.fileno()).st_size
    start = os.pread(file.fileno(), len(SIGNATURE), 0)
    old = start.startswith(_SIGNATURE_1)
    if not (old or _SIGNATURE_2.startswith(start) or SIGNATURE.startswith(start)):
        newer = start.startswith(SIGNATURE[:-2])
        problem = (
            "is of a newer jaxreplay: upgrade to read it" if newer else "is not a jaxreplay journal"
        )
        raise ValueError(f"{path} {problem}.")
    at = max(len(_SIGNATURE_1 if old else SIGNATURE), after)
    while at < size:
        if facts := _parse(os.pread(file.fileno(), HEADER, at), at):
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


def append(file: File, end: int, payload: Payload) -> Frame:
    """Writes a frame after the first `end` bytes, and returns once it is on the disk."""
    cut(file, end)
    try:
        if not end:
            # On the disk first: a torn file must still be recognized as a journal.
            end = _write_synced(file, 0, [SIGNATURE])
        start = _write_synced(file, end, [_header(end, payload)])
        return Frame(start, _write_synced(file, start, payload()))
    except OSError:
        cut(file, end)
        raise


def write_file(file: File, payloads: Iterable[Payload]) -> None:
    """Fills an empty file that nothing reads yet, and returns once all of it is on the disk."""
    end = _write(file, 0, [SIGNATURE])
    for payload in payloads:
        start = _write(file, end, [_header(end, payload)])
        end = _write(file, start, payload())
    disk.flush(file.fileno())


def cut(file: File, end: int) -> None:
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


def _header(at: int, payload: Payload) -> bytes:
    facts = _FACTS.pack(_MARK, at, *_measure(payload()))
    return facts + struct.pack("<I", zlib.crc32(facts))


def _write(file: File, at: int, pieces: Iterable[Any]) -> int:
    for piece in pieces:
        at = disk.write_at(file.fileno(), at, piece)
    return at


def _write_synced(file: File, at: int, pieces: Iterable[Any]) -> int:
    end = _write(file, at, pieces)
    disk.flush(file.fileno())
    return end


def _parse(header: bytes, at: int) -> tuple[int, int] | None:
    facts, crc = header[: _FACTS.size], header[_FACTS.size :]
    if crc != struct.pack("<I", zlib.crc32(facts)):
        return None
    mark, offset, length, payload_crc = _FACTS.unpack(facts)
    return (length, payload_crc) if (mark, offset) == (_MARK, at) else None


def _has_frame_after(file: File, at: int) -> bool:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while (at := data.find(_MARK, at + 1)) >= 0:
            if _parse(data[at : at + HEADER], at):
                return True
    return False
