"""What a client and a server say to each other, and the limits on that.

Every exchange is one Flight action, with a `Message` each way. The server answers it within the
request's `wait`, and the client asks again if it needs more. So neither side ever waits on an open
stream, for which Flight has no timeout. Any request may be repeated without harm.

| Action    | Request                         | Reply                                            |
|-----------|---------------------------------|--------------------------------------------------|
| `join`    | A `Caller`                      | A `Source` for each buffer that it may add to    |
| `sync`    | A `Sync`, and perhaps a chunk   | The client's `Progress`. It is the heartbeat too |
| `query`   | A `Query`, with its arguments   | A `Piece` of the answer, which is a message too  |

A client numbers its rows in the order of their adds. A gap in the numbers stands for rows that
were dropped, and ends the episode.
"""

import functools
import hashlib
import math
import os
import pathlib
import typing
from typing import Any, Final, Literal, NamedTuple, TypeVar

from jaxreplay_client._messages import Header

R = TypeVar("R", bound=tuple)

VERSION: Final = 1
TOKEN_VARIABLE: Final = "JAXREPLAY_TOKEN"

MAX_CLIENTS = 1024
MAX_MESSAGE_BYTES = 2**26  # Of a request.
MAX_ROW_BYTES = MAX_MESSAGE_BYTES - 2**20  # The rest is for the header.
MAX_SAMPLE_BYTES = 2**28
MAX_TIMEOUT = 86_400  # Seconds.
MAX_WAIT = 1.0  # The seconds within which a request is answered.
MAX_CHUNK_ROWS = 2**13
PIECE_BYTES = 2**22  # A chunk of rows is cut to this size, and so is an answer.

# A reply names one of these in place of its result. Any other error becomes the last.
ERRORS = (
    ValueError,
    TypeError,
    TimeoutError,
    ConnectionRefusedError,
    ConnectionAbortedError,
    RuntimeError,
)

Pem = bytes | str | os.PathLike[str]  # A certificate or a key, or the path of a file with one.


class Caller(NamedTuple):
    """Who makes a request. Every request says so, since the server may have been restarted."""

    client: str  # A random name.
    timeout: float  # The server gives the client up after so many seconds of silence.
    wait: float
    env: int | None  # The environment that it asks for, or None for any.


class Sync(NamedTuple):
    """The news from a client.

    Attributes:
        start: The mark of the server that last told the client its progress.
        applied: What the client believes `Progress.applied` to be. If it is wrong, the server
            ignores the rest, so that no row comes twice or out of turn.
        first: The number of the first row of the chunk that comes with this, or None.
        source: The buffer that the chunk is for.
        wants_save: Whether the client waits for a checkpoint.
        is_leaving: Whether it will send no more.
    """

    start: int | None
    applied: int
    first: int | None
    source: int
    wants_save: bool
    is_leaving: bool


class Progress(NamedTuple):
    """What has become of a client's rows.

    Attributes:
        start: A random mark, which changes when the server is restarted.
        applied: Every row with a lower number has been offered to the buffer, or was dropped.
        settled: No row with a lower number will be needed again, even after a restart.
        has_chunk: Whether the server holds a chunk that is not yet applied. It takes only one.
        has_left: Whether the client's episode is ended, and any save that it wanted is done.
        is_closed: Whether the buffer is closed, and so will take no more rows.
        trouble: Why the server cannot add the chunk or save for now, if it has tried and failed.
        num_clients: How many the server has. The more there are, the less often each should call.
    """

    start: int | None = None
    applied: int = 0
    settled: int = 0
    has_chunk: bool = False
    has_left: bool = False
    is_closed: bool = False
    trouble: str | None = None
    num_clients: int = 1


class Query(NamedTuple):
    """Asks for the parameters, a sample or an update. Its `ticket` is the same until answered."""

    method: str
    arguments: dict
    ticket: int
    offset: int  # How many bytes of the answer the client has.


class Piece(NamedTuple):
    """Describes the bytes that come with it. Until the answer is ready, its `size` is None."""

    offset: int
    size: int | None


def read(kind: type[R], header: Any) -> R:
    """Returns a part of a header as one of the records above. Raises if a field does not fit."""
    values = []
    for name, annotation in _annotations(kind).items():
        if not isinstance(header, dict) or not isinstance(header.get(name, ...), annotation):
            raise ValueError(f"The message has no valid {name}.")
        values.append(header[name])
    return kind(*values)


def rows_per_chunk(row_bytes: int) -> int:
    """Returns the rows of a full chunk. They are a power of two, which an add need not pad."""
    num_rows = min(max(PIECE_BYTES // row_bytes, 1), MAX_CHUNK_ROWS)
    return 1 << (num_rows.bit_length() - 1)


def check_size(num_bytes: int) -> None:
    """Raises unless a request of this size may be sent."""
    if num_bytes > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"This takes a message of {num_bytes:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}."
        )


def check_version(header: Header) -> None:
    """Raises on the server, unless a request is of its own protocol."""
    if header.get("protocol") != VERSION:
        raise ValueError(
            f"The client speaks protocol {header.get('protocol')!r:.20}, and the server {VERSION}. "
            "Install the same release of jaxreplay for both."
        )


def describe_error(error: Exception) -> Header:
    kind = next((kind for kind in ERRORS if isinstance(error, kind)), RuntimeError)
    return {"error": kind.__name__, "message": str(error)}


def raise_if_error(header: Header) -> None:
    if "error" in header:
        kinds = {kind.__name__: kind for kind in ERRORS}
        raise kinds.get(header["error"], RuntimeError)(header["message"])


def checked_timeout(timeout: Any) -> float:
    """Returns how long a client may be out of reach. It is finite, so that a dead one leaves."""
    seconds = checked_wait(timeout)
    if not 0 < seconds <= MAX_TIMEOUT:
        raise ValueError(f"timeout must be above 0 and at most {MAX_TIMEOUT}, but is {timeout!r}.")
    return seconds


def checked_wait(timeout: Any) -> float:
    """Returns how long a call may wait. None means for ever."""
    if timeout is None:
        return math.inf
    if not hasattr(timeout, "__float__") or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, at least 0, but is {timeout!r}.")
    return float(timeout)


def find_token(token: str | None) -> str | None:
    """Returns the argument, or else the environment's token, or else None."""
    if token is None:
        return os.environ.get(TOKEN_VARIABLE) or None
    if not isinstance(token, str) or not token:
        raise ValueError("token must be a string that is not empty.")
    return token


def authorization(token: str) -> str:
    """Returns the call header that proves a token. gRPC would log one that is not plain ASCII."""
    return "Bearer " + hashlib.sha256(token.encode(errors="surrogateescape")).hexdigest()


def read_pem(pem: Pem, name: str, label: Literal["CERTIFICATE", "PRIVATE KEY"]) -> bytes:
    """Returns the contents of a PEM file that has this label, given those or its path."""
    if isinstance(pem, str) and "-----BEGIN " in pem:
        pem = pem.encode()
    contents = pem if isinstance(pem, bytes) else pathlib.Path(pem).expanduser().read_bytes()
    if f"{label}-----".encode() not in contents:
        raise ValueError(f"{name} holds no {label.lower()} in the PEM format.")
    return contents


@functools.cache
def _annotations(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)
