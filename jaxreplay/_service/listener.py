"""The Arrow Flight server: it checks each call's token, and hands its bytes to a function."""

import hmac
import ipaddress
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any

import pyarrow
from pyarrow import flight

from jaxreplay_client import _forks, _messages, _protocol
from jaxreplay_client._protocol import Pem

Responder = Callable[[str, Any], bytes]  # It maps an action and its body to the reply.

# Flight's `shutdown` waits until each reply was read, which a stalled client never does.
_SECONDS_TO_SHUT_DOWN = 1.0


class Listener:
    """Holds a port until `close`. Clients are told to come back until `open` is called.

    Attributes:
        address: Where clients reach it.
    """

    def __init__(self, host: str, port: int, token: str, tls: tuple[Pem, Pem] | None) -> None:
        _forks.register(self)
        _messages.prepare_allocator()
        scheme = "grpc" if tls is None else "grpc+tls"
        location = _address(scheme, host, port)
        certificates = None if tls is None else [_read_tls(tls)]
        try:
            self._server = _FlightServer(location, certificates, token)
        except pyarrow.ArrowException:  # It does not say why.
            causes = "the port is taken, or the host is not this machine"
            if tls is not None:
                causes += ", or the key is not the certificate's"
            raise OSError(f"The server cannot listen at {location}. Either {causes}.") from None
        _cancel_finalizers(self._server)
        public_host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self.address = _address(scheme, public_host, self._server.port)
        # It starts now, since Python starts no thread once the program is ending.
        self._should_stop = threading.Event()
        self._stopper = threading.Thread(target=self._stop, name="jaxreplay-stop", daemon=True)
        self._stopper.start()

    def open(self, respond: Responder) -> None:
        self._server.respond = respond

    def close(self) -> None:
        """Frees the port. A call whose client has stalled ends later, at its deadline."""
        self._server.respond = None  # PyArrow never frees a server, and this leads to the buffer.
        self._should_stop.set()
        self._stopper.join(_SECONDS_TO_SHUT_DOWN)

    def _stop(self) -> None:
        self._should_stop.wait()
        self._server.shutdown()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _FlightServer(flight.FlightServerBase):
    def __init__(
        self,
        location: str,
        certificates: list[tuple[bytes, bytes]] | None,
        token: str,
    ) -> None:
        self.respond: Responder | None = None
        middleware = {"token": _TokenCheck(token)}
        super().__init__(location, tls_certificates=certificates, middleware=middleware)

    def do_action(self, context: object, action: flight.Action) -> list[pyarrow.Buffer]:
        respond = self.respond
        if respond is None:
            raise flight.FlightUnavailableError("The server is starting or stopping.")
        return [pyarrow.py_buffer(respond(action.type, action.body))]


class _TokenCheck(flight.ServerMiddlewareFactory):
    """Refuses a call of any kind that lacks the token."""

    def __init__(self, token: str) -> None:
        super().__init__()
        self._expected = _protocol.authorization(token).encode()

    def start_call(self, info: object, headers: dict[str, list[str]]) -> None:
        given = "".join(headers.get("authorization", []))
        if not hmac.compare_digest(given.encode(), self._expected):
            raise flight.FlightUnauthenticatedError("The token is wrong.")


def _address(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _read_tls(tls: tuple[Pem, Pem]) -> tuple[bytes, bytes]:
    if not isinstance(tls, tuple | list) or len(tls) != 2:
        raise ValueError("tls must be a pair: a certificate and its private key.")
    certificate = _protocol.read_pem(tls[0], "tls[0]", "CERTIFICATE")
    key = _protocol.read_pem(tls[1], "tls[1]", "PRIVATE KEY")
    return certificate, key


def _cancel_finalizers(server: flight.FlightServerBase) -> None:
    """Keeps PyArrow from calling `shutdown` at exit, where a stalled client or a fork hangs it."""
    for reference in weakref.getweakrefs(server):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
