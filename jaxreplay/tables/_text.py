"""Turns a file's bytes into its text."""

import io
from collections.abc import Generator
from pathlib import Path

import numpy as np
import pyarrow as pa
import webencodings

UNDECODED = "\N{REPLACEMENT CHARACTER}"


def read_text(
    path: Path, block_bytes: int = 2**21, longest_line: int | None = None
) -> Generator[str, None, None]:
    """Yields a file's text in blocks of whole lines, with a line feed for any line ending.

    The file is UTF-8, or UTF-16 with a BOM. It is unpacked by its name's ending, such as `.gz`.
    Other bytes become U+FFFD, which is harmless in a title, and which `Column` refuses in a cell.

    Args:
        path: The file.
        block_bytes: How much to read at a time.
        longest_line: The most characters that a line may have, if that exceeds `block_bytes`.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished = ""  # The start of a line that goes on in the next text.
    line = 1  # The number of that line.
    with pa.input_stream(path) as stream:
        chunks = iter(lambda: stream.read(block_bytes), b"")
        texts, _ = webencodings.iter_decode(chunks, "utf-8")
        for text in map(newlines.decode, texts):
            if longest_line:
                rest_of_line, _, _ = text.partition("\n")
                if len(unfinished) + len(rest_of_line) > longest_line:
                    raise ValueError(f"line {line}: it has over {longest_line:,} characters.")
            line += _count_line_feeds(text)
            end_of_lines = text.rfind("\n") + 1
            if end_of_lines:
                yield unfinished + text[:end_of_lines]
                unfinished = ""
            unfinished += text[end_of_lines:]
    if unfinished:
        yield unfinished


def _count_line_feeds(text: str) -> int:
    """Returns `text.count("\\n")`, which NumPy finds several times as fast."""
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))
