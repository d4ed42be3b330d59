"""`connect` and `Client`, which have the public methods. Rows go on to `_sender.py`."""

import atexit
import contextlib
import itertools
import logging
import math
import multiprocessing.util
import operator
import sys
import time
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from jaxreplay_client import _forks, _messages, _protocol
from jaxreplay_client._batch import ID, ID_PARTS, Batch, batch_in
from jaxreplay_client._connection import Connection
from jaxreplay_client._fields import PRIORITY, Source
from jaxreplay_client._messages import Arrays, Header, Message
from jaxreplay_client._outbox import Outbox
from jaxreplay_client._protocol import Pem, Piece, Query
from jaxreplay_client._sender import Sender

_SECONDS_TO_HURRY = 1.0  # After Ctrl-C, a client has so long to hand over its rows.


def connect(
    address: str,
    *,
    token: str | None = None,
    ca: Pem | None = None,
    env: int | None = None,
    when_full: Literal["wait", "drop"] = "wait",
    timeout: float = 60,
) -> "Client":
    """Returns a `Client` of the server at `address`, such as `"grpc://127.0.0.1:8815"`.

    Args:
        token: The server's. By default it is that of `JAXREPLAY_TOKEN`.
        ca: For a `grpc+tls://` address, the certificate to trust: a PEM file, or its contents. By
            default the system's are trusted.
        env: The environment of a trajectory or sequence buffer to write to. By default the first
            rows take any free one.
        when_full: What `add` does while the server holds rows back and the client has no more room.
            With "drop" it never waits, and drops the oldest rows that were not sent.
        timeout: For so many seconds the client tries to reach the server, now and later. After as
            long a silence, the server ends the client's episode and frees its environment.

    Raises:
        PermissionError: The token is wrong.
        ConnectionError: No server answered in time, TLS failed, or the server has too many clients.
        ValueError: The environment is taken, or the server speaks another protocol version.
    """
    token = _protocol.find_token(token)
    if token is None:
        raise ValueError(f"Pass the server's token as token=, or set {_protocol.TOKEN_VARIABLE}.")
    if when_full not in ("wait", "drop"):
        raise ValueError(f"when_full must be 'wait' or 'drop', but is {when_full!r}.")
    connection = Connection(
        address,
        token,
        ca=None if ca is None else _protocol.read_pem(ca, "ca", "CERTIFICATE"),
        env=None if env is None else _integer("env", env),
        timeout=_protocol.checked_timeout(timeout),
    )
    return Client(connection, when_full == "drop")


class Client:
    """Adds to a buffer in another process, and reads from it. `connect` makes one.

    Each row that is not dropped is offered to the buffer exactly once, and in order. Any number of
    threads may use a client, but no other process. Close it, or use it in a `with` statement.
    """

    def __init__(self, _connection: Connection, _drops: bool) -> None:
        self._connection = _connection
        welcome = _connection.request("join", {}).header
        self._sources = dict(enumerate(map(Source.of, welcome["sources"])))
        outbox = Outbox(max(source.row_bytes for source in self._sources.values()))
        self._sender = Sender(_connection, outbox, drops=_drops)
        self._tickets = itertools.count()
        atexit.register(self._close_at_exit)
        # A process that `multiprocessing` has forked runs only these, and not those of `atexit`.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def __repr__(self) -> str:
        return f"Client({self._connection.address!r})"

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._close_after(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Client cannot be copied or sent. Connect in the process that needs one.")

    @property
    def dropped(self) -> int:
        """How many rows were given up under `when_full="drop"`."""
        return self._sender.outbox.dropped

    def add(
        self,
        items: Any,
        *,
        mask: ArrayLike | None = None,
        source: int = 0,
        timeout: float | None = None,
        **per_row: ArrayLike | None,
    ) -> None:
        """Checks one item or a batch, copies it, and returns before the server has it.

        Fields are matched by name, so a dict serves for a `Step`. For a trajectory or sequence
        buffer, a batch is consecutive steps of one environment. A call that raises adds nothing.

        Args:
            mask: Rows where it is false are skipped.
            source: For a `Mixed`, the buffer to add to.
            timeout: If the client has no room, it raises `TimeoutError` after so many seconds.
            per_row: `priority`, `version`, `bucket` or `group`, as for `Stateful.add`.
        """
        _forks.check()
        if type(source) is not int or source not in self._sources:
            source = self._checked_source(source)
        rows = self._sources[source].copy(items, mask, per_row)
        self._sender.add(rows, _protocol.checked_wait(timeout))

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the server has applied all rows so far, or raises `TimeoutError`."""
        _forks.check()
        self._sender.flush(_protocol.checked_wait(timeout))

    def close(self) -> None:
        """Flushes, ends the episode, and waits for a save if the server has a checkpoint.

        It raises `TimeoutError` if the server takes none of its rows for the client's `timeout`.
        The client is closed even if this raises.
        """
        self._close(math.inf)

    def parameters(
        self, newer_than: int | None = None, timeout: float | None = None
    ) -> tuple[Any, int]:
        """Returns the latest `(params, version)` that was published, as nested dicts of arrays.

        It waits for the first, or for a version above `newer_than`. After `timeout` seconds, it
        raises `TimeoutError`.
        """
        if newer_than is not None:
            newer_than = _integer("newer_than", newer_than)
        answer = self._ask_until_timeout("parameters", {"newer_than": newer_than}, timeout)
        return _messages.nested(answer.arrays), answer.header["version"]

    def sample(
        self, n: int | tuple[int, ...], *, bucket: int | None = None, timeout: float | None = None
    ) -> Batch:
        """Returns a `Batch` of `n` rows. It waits or raises as `Stateful.sample` does.

        It does not wait for this client's own rows. For those, call `flush` first.
        """
        shape = n if isinstance(n, tuple) else (n,)
        arguments = {
            "shape": [_integer("n", length) for length in shape],
            "bucket": None if bucket is None else _integer("bucket", bucket),
            "has_timeout": timeout is not None,
        }
        return batch_in(self._ask_until_timeout("sample", arguments, timeout))

    def update_priorities(self, ids: np.ndarray, priorities: ArrayLike) -> None:
        """Sets the priorities of the items that are still stored, and returns once that is done.

        Ids from before a restart of the server name nothing.
        """
        ids = np.asarray(ids)
        if ids.dtype != ID:
            raise ValueError("ids must be the ids of a batch that a client has sampled.")
        fields = {name: ids[name] for name in ID_PARTS}
        fields["priorities"] = PRIORITY.convert(priorities)
        self._ask("update_priorities", {}, {(name,): array for name, array in fields.items()})

    def _checked_source(self, source: Any) -> int:
        if _integer("source", source) not in self._sources:
            raise ValueError(f"source must be from 0 to {len(self._sources) - 1}, but is {source}.")
        return int(source)

    def _ask_until_timeout(self, method: str, arguments: Header, timeout: float | None) -> Message:
        """Returns the answer to a query that may wait. The server waits only briefly each time."""
        deadline = time.monotonic() + _protocol.checked_wait(timeout)
        while True:
            seconds = min(max(deadline - time.monotonic(), 0), _protocol.MAX_WAIT)
            try:
                return self._ask(method, arguments | {"seconds": seconds}, deadline=deadline)
            except TimeoutError as obstacle:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"After {timeout:g} s, {obstacle}") from None

    def _ask(
        self,
        method: str,
        arguments: Header,
        arrays: Arrays | None = None,
        deadline: float = math.inf,
    ) -> Message:
        """Returns the answer to a query, which comes piece by piece."""
        _forks.check()
        query = Query(method, arguments, next(self._tickets), offset=0)
        answer = np.empty(0, np.uint8)
        while True:
            reply = self._connection.request("query", {"query": query._asdict()}, arrays, deadline)
            offset, size = _protocol.read(Piece, reply.header)
            if size is None:
                query = query._replace(offset=0)
                continue
            if offset == 0:  # It may begin again, as after a restart of the server.
                answer = np.empty(size, np.uint8)
            piece = reply.arrays[()]
            end = offset + len(piece)
            answer[offset:end] = piece
            if end == size:
                return _messages.decode(answer)
            query = query._replace(offset=end)

    def _close(self, timeout: float) -> None:
        if self._connection.is_closed or _forks.is_forked():
            return
        try:
            self._sender.leave(timeout)
        except KeyboardInterrupt:
            self._warn_of_lost_rows()
            raise
        finally:
            self._connection.close()
            atexit.unregister(self._close_at_exit)
            self._finalizer.cancel()

    def _close_at_exit(self) -> None:
        cause_of_exit = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self._close_after(cause_of_exit)

    def _close_after(self, error: BaseException | None) -> None:
        """Closes without raising, since the program is on its way out already."""
        is_interrupted = isinstance(error, KeyboardInterrupt | SystemExit)
        try:
            self._close(_SECONDS_TO_HURRY if is_interrupted else math.inf)
        except Exception:
            self._warn_of_lost_rows()

    def _warn_of_lost_rows(self) -> None:
        if num_rows := self._sender.outbox.num_held:
            message = "%r has stopped with %d rows that may be lost."
            logging.getLogger("jaxreplay").warning(message, self, num_rows)


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise ValueError(f"{name} must be an integer, but is {value!r}.")
