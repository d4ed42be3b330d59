"""`serve` and `Server`, which have the public methods.

A request comes in at `listener.py`, is checked in `requests.py`, and is noted in `roster.py`. Then
`feeder.py` adds its rows, or `answers.py` answers its query.
"""

import atexit
import contextlib
import pathlib
import secrets
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from jaxreplay._base import checks
from jaxreplay._common.disk import PathLike, local_path
from jaxreplay._common.pytrees import PyTree
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host import context
from jaxreplay._host.stateful import Stateful
from jaxreplay._service.answers import Answers
from jaxreplay._service.feeder import Feeder
from jaxreplay._service.intake import Intake
from jaxreplay._service.requests import Requests
from jaxreplay._service.roster import Roster
from jaxreplay.saving import _checkpoint, _folder
from jaxreplay_client import _forks, _protocol
from jaxreplay_client._protocol import Pem

if TYPE_CHECKING:
    from jaxreplay._service.listener import Listener

_SECONDS_TO_TELL_CLIENTS = 1.5 * _protocol.MAX_WAIT  # Each that is alive calls within this time.


class ServerStats(NamedTuple):
    """What a server has done since it started.

    Attributes:
        clients: How many are connected. One that has died counts until its timeout is up.
        rows: How many it has offered to the buffer, whose own `stats` say what became of them.
        adds: The adds into which it has merged or split those.
        waiting: The rows that it has received, and that the buffer has yet to take.
        saves: The checkpoints that it has written.
        version: That of the latest parameters, or None.
    """

    clients: int
    rows: int
    adds: int
    waiting: int
    saves: int
    version: int | None


def serve(
    replay: Stateful,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    tls: tuple[Pem, Pem] | None = None,
    insecure: bool = False,
    checkpoint: PathLike | None = None,
) -> "Server":
    """Returns a running `Server`, by which other processes add to `replay` and sample from it.

    This process goes on using `replay` as before. The others call `jaxreplay_client.connect`.

    Args:
        host: The address to listen at, or "0.0.0.0" for all. Any but a loopback one needs `tls`,
            or `insecure=True`.
        port: By default it takes a free one.
        token: Every call needs it. By default it is that of `JAXREPLAY_TOKEN`, or else random.
        tls: A certificate and its private key. Each is a PEM file, or its contents.
        insecure: Whether other machines may connect without TLS. Whoever can read that traffic can
            then read and change the buffer.
        checkpoint: A folder, which is loaded first if a save has finished there. Clients keep their
            rows until a save there has them, so that killing the server loses none.
    """
    from jaxreplay._service import listener  # It imports PyArrow.

    _forks.check()
    if not isinstance(replay, Stateful):
        raise ValueError(f"replay must be a jxr.Stateful, but is {replay!r}.")
    if not isinstance(host, str) or not host:
        raise ValueError(f"host must be an address such as '127.0.0.1', but is {host!r}.")
    port = checks.whole_number("port", port, least=0, most=65_535)
    checks.choice("insecure", insecure, False, True)
    if tls is None and not insecure and not listener.is_loopback(host):
        raise ValueError(
            f"Other machines can reach {host}, so pass tls=(certificate, key). On a network that "
            "you trust, insecure=True will do."
        )
    token = _protocol.find_token(token) or secrets.token_urlsafe(32)
    path = None if checkpoint is None else local_path(checkpoint)

    # The port and the folder come first, so that a failure there leaves `replay` as it was.
    with SignalsHeld(), contextlib.ExitStack() as on_close:
        if path is not None:
            on_close.enter_context(_folder.reserve_for_server(path))
        listening = listener.Listener(host, port, token, tls)
        on_close.callback(listening.close)
        server = Server(replay, listening, token, path)
        server._on_close = on_close.pop_all()
    return server


class Server:
    """Serves a `Stateful` from threads of its own, until `close`. `serve` makes one.

    Any thread or signal handler may call it. Use it in a `with` statement, or close it.

    Attributes:
        address: For `jaxreplay_client.connect`, such as "grpc://127.0.0.1:8815".
        token: The secret that clients need.
    """

    def __init__(
        self, _replay: Stateful, _listener: "Listener", _token: str, _path: pathlib.Path | None
    ) -> None:
        self.address = _listener.address
        self.token = _token
        self._on_close = contextlib.ExitStack()  # It frees the port and the folder.
        self._checkpoint = _path
        self._is_closed = False
        self._closing = threading.Lock()
        with _replay._monitor.locked() as deferred:
            self._ledger = deferred.ledger
            if self._ledger.is_served:
                raise RuntimeError("This buffer has a server already. Close that first.")
            sources = enumerate(deferred.sources)
            intakes = [Intake(number, engine, _replay._state_spec) for number, engine in sources]
            saved = None if _path is None else _resume(_replay, _path)
            self._ledger.is_served = True
            self._ledger.server_folder = _path
        self._roster = Roster(_replay._monitor, [intake.num_envs for intake in intakes], saved)
        self._answers = Answers(_replay, self._roster)
        self._feeder = Feeder(_replay, intakes, self._roster, _path)
        self._feeder.start()
        _listener.open(Requests(intakes, self._roster, self._answers).respond)
        atexit.register(self.close)  # Python would abort if a thread ran while it is finalized.

    def __repr__(self) -> str:
        return f"Server({self.address!r})"

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self, params: PyTree, version: int) -> None:
        """Copies a pytree of arrays, for `Client.parameters` to return from now on.

        It does not set the buffer's version. For that, call `replay.set_version`.
        """
        self._check_open()
        context.refuse_tracers(params)
        version = checks.whole_number("version", version, least=-checks.MAX_INT32)
        with SignalsHeld():
            self._answers.publish(params, version)

    def save(self) -> None:
        """Writes the checkpoint, after which clients forget the rows that it has."""
        self._check_open()
        if self._checkpoint is None:
            raise ValueError("This server has no checkpoint. Pass checkpoint= to serve.")
        self._feeder.save()

    def stats(self) -> ServerStats:
        """Returns `ServerStats`, without waiting for the buffer."""
        _forks.check()
        roster = self._roster
        feeder = self._feeder
        with SignalsHeld(), roster.lock:
            waiting = sum(
                chunk.end - max(chunk.first, self._ledger.applied(client))
                for client, chunk in roster.chunks.items()
            )
            return ServerStats(
                clients=len(roster.sessions),
                rows=feeder.num_rows,
                adds=feeder.num_adds,
                waiting=waiting,
                saves=feeder.num_saves,
                version=self._answers.version,
            )

    def close(self) -> None:
        """Stops adding, saves if there is a checkpoint, and frees the port. `replay` stays open.

        It waits for no slow client. Those keep the rows that were not taken, for another server.
        """
        if _forks.is_forked():
            return
        with SignalsHeld(), self._closing:
            if self._is_closed:
                return
            try:
                self._feeder.stop()
                if self._checkpoint is not None:
                    self._feeder.save()
                self._tell_clients()
            finally:
                self._stop()

    def _check_open(self) -> None:
        _forks.check()
        if self._is_closed:
            raise RuntimeError("This server is closed.")

    def _tell_clients(self) -> None:
        """Gives clients a moment to learn that their rows are safe, or the buffer is closed."""
        deadline = time.monotonic() + _SECONDS_TO_TELL_CLIENTS
        while time.monotonic() < deadline:
            with self._roster.lock:
                if self._roster.has_told_all():
                    return
            time.sleep(0.01)

    def _stop(self) -> None:
        """Ends all threads, and lets go of the port, the folder and the buffer."""
        self._is_closed = True
        self._feeder.stop()
        with self._roster.lock:
            self._roster.stop()
        self._on_close.close()
        self._answers.close()
        self._ledger.is_served = False
        self._ledger.server_folder = None
        atexit.unregister(self.close)


def _resume(replay: Stateful, path: pathlib.Path) -> dict[str, int]:
    """Loads the checkpoint, if there is one. Returns how far it has each client's rows."""
    try:
        with _checkpoint.opened(path) as checkpoint:
            has_extras = bool(checkpoint.metadata.get("extras"))
    except FileNotFoundError:
        return {}
    if has_extras:
        raise ValueError(
            f"{path} has extras, which the server's saves would delete. Load it with replay.load, "
            "and give the server a folder of its own."
        )
    replay.load(path)
    return replay._monitor.deferred.ledger.applied_by_client()
