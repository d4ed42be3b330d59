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
from typing import NamedTuple

from jaxreplay._common import disk

File = io.FileIO | io.BufferedReader  # Only its descriptor is used.
# A payload gives the same pieces twice: for the checksum, and to be written.
Payload = Callable[[], Iterable[disk.Bytes]]

SIGNATURE = b"jaxreplay-journal 3\n"
_SIGNATURE_2 = b"jaxreplay-journal 2\n"
_SIGNATURE_1 = b"jaxreplay-journal\n"  # Its frames were written in one piece.
# A header is a mark, the frame's own offset, and the payload's length and CRC; and then a CRC of
# those. The offset is there so that no item's bytes can pass for a header.
_FACTS = struct.Struct("<4sQQI")
_MARK = b"JXRF"
HEADER = _FACTS.size + 4


class _Measure(NamedTuple):
    """What a header says of its payload."""

    length: int
    crc: int


class Frame(NamedTuple):
    """Where a payload is in the file."""

    start: int
    end: int

    def pieces(self, file: File, size: int = 2**20) -> Iterator[bytes]:
        for offset in range(self.start, self.end, size):
            yield os.pread(file.fileno(), min(size, self.end - offset), offset)


def read(file: File, path: Path, after: int = 0) -> Iterator[Frame]:
    """Yields the whole frames after an offset. It stops at a torn one, and raises at damage."""
    file_size = os.fstat(file.fileno()).st_size
    signature = _read_signature(file, path)
    offset = max(len(signature), after)
    while offset < file_size:
        header = _parse_header(os.pread(file.fileno(), HEADER, offset), offset)
        length = header.length if header else 0
        frame = Frame(offset + HEADER, offset + HEADER + length)
        if header and frame.end <= file_size and _measure(frame.pieces(file)) == header:
            yield frame
            offset = frame.end
            continue

        # This frame is bad. It is a torn write only if nothing was written after it.
        if header is None and signature == _SIGNATURE_1:
            is_last = not _has_frame_after(file, offset)
        else:
            is_last = frame.end >= file_size
        if not is_last:
            raise ValueError(
                f"{path} is damaged at byte {offset:,}, in a finished write. Truncating a copy to "
                "that length keeps what came earlier."
            )
        return


def _read_signature(file: File, path: Path) -> bytes:
    """Returns the signature with which a journal starts, even if its write was torn."""
    start = os.pread(file.fileno(), len(SIGNATURE), 0)
    if start.startswith(_SIGNATURE_1):
        return _SIGNATURE_1
    for signature in (SIGNATURE, _SIGNATURE_2):
        if signature.startswith(start):
            return signature
    if start.startswith(b"jaxreplay-journal "):
        raise ValueError(f"{path} is of a newer jaxreplay: upgrade to read it.")
    raise ValueError(f"{path} is not a jaxreplay journal.")


def append(file: File, end: int, payload: Payload) -> Frame:
    """Writes a frame after the first `end` bytes, and returns once it is on the disk."""
    truncate(file, end)
    try:
        if not end:
            # This is synced first, since a torn file must still be recognized as a journal.
            end = _write_synced(file, 0, [SIGNATURE])
        start = _write_synced(file, end, [_header(end, payload)])
        return Frame(start, _write_synced(file, start, payload()))
    except OSError:
        truncate(file, end)
        raise


def write_file(file: File, payloads: Iterable[Payload]) -> None:
    """Fills an empty file that nothing reads yet, and returns once all of it is on the disk."""
    end = _write(file, 0, [SIGNATURE])
    for payload in payloads:
        start = _write(file, end, [_header(end, payload)])
        end = _write(file, start, payload())
    disk.sync_descriptor(file.fileno())


def truncate(file: File, end: int) -> None:
    """Drops a torn write for good, so that its bytes cannot come back behind a later one."""
    if os.fstat(file.fileno()).st_size > end:
        os.ftruncate(file.fileno(), end)
        disk.sync_descriptor(file.fileno())


def _measure(pieces: Iterable[disk.Bytes]) -> _Measure:
    length = 0
    crc = 0
    for piece in pieces:
        length += len(piece)
        crc = zlib.crc32(piece, crc)
    return _Measure(length, crc)


def _header(offset: int, payload: Payload) -> bytes:
    facts = _FACTS.pack(_MARK, offset, *_measure(payload()))
    return facts + struct.pack("<I", zlib.crc32(facts))


def _write(file: File, offset: int, pieces: Iterable[disk.Bytes]) -> int:
    for piece in pieces:
        offset = disk.write_at(file.fileno(), offset, piece)
    return offset


def _write_synced(file: File, offset: int, pieces: Iterable[disk.Bytes]) -> int:
    end = _write(file, offset, pieces)
    disk.sync_descriptor(file.fileno())
    return end


def _parse_header(header: bytes, offset: int) -> _Measure | None:
    """Returns what a header says, or None unless it is intact and belongs at this offset."""
    facts = header[: _FACTS.size]
    crc = header[_FACTS.size :]
    if crc != struct.pack("<I", zlib.crc32(facts)):
        return None
    mark, own_offset, length, payload_crc = _FACTS.unpack(facts)
    return _Measure(length, payload_crc) if (mark, own_offset) == (_MARK, offset) else None


def _has_frame_after(file: File, offset: int) -> bool:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while (offset := data.find(_MARK, offset + 1)) >= 0:
            if _parse_header(data[offset : offset + HEADER], offset):
                return True
    return False
