"""Makes requests of a server over Arrow Flight, and connects anew whenever one fails."""

import contextlib
import math
import queue
import secrets
import threading
import time
import urllib.parse
from typing import Any

from jaxreplay_client import _forks, _messages, _protocol
from jaxreplay_client._messages import Arrays, Header, Message
from jaxreplay_client._protocol import Caller

CLOSED = "This client is closed."
LONGEST_SLEEP = 0.1  # Seconds. The signal that should end a wait may have gone to another thread.

_FIRST_PAUSE = 0.01  # Seconds between two attempts. It doubles up to the longest.
_LONGEST_PAUSE = 0.5
# gRPC reports these as it does a server that is down. But trying again cannot mend them.
_TLS_FAULTS = ("certificate verify failed", "not in peer certificate", "wrong version number")


class Connection:
    """Any number of threads may use it. Ctrl-C ends a request at once.

    Attributes:
        answered_at: When a request was last answered, by `time.monotonic`.
        is_failing: Whether the latest attempt has failed.
        run_is_over: Whether the server's buffer is closed. A query then waits for no restart.
    """

    def __init__(
        self, address: str, token: str, ca: bytes | None, env: int | None, timeout: float
    ) -> None:
        _check_address(address, has_ca=ca is not None)
        _forks.register(self)
        _messages.prepare_allocator()
        self.address = address
        self.timeout = timeout
        # A heartbeat, a failed attempt and the next one must all fit in the timeout.
        self.heartbeat_seconds = min(timeout / 4, _protocol.MAX_WAIT)
        self._attempt_seconds = timeout / 2
        self.answered_at = time.monotonic()
        self.is_failing = False
        self.is_closed = False
        self.run_is_over = False
        self._was_ever_answered = False
        self._name = secrets.token_hex(16)
        self._env = env
        self._authorization = _protocol.authorization(token).encode()
        self._ca = ca
        self._flight: Any = None

    def request(
        self, action: str, header: Header, arrays: Arrays | None = None, deadline: float = math.inf
    ) -> Message:
        """Returns the server's reply, or raises the error that it names.

        Args:
            deadline: An attempt that fails after this, by `time.monotonic`, is the last.
        """
        caller = Caller(self._name, self.timeout, self.heartbeat_seconds, self._env)
        header = {"protocol": _protocol.VERSION, "caller": caller._asdict()} | header
        body = _messages.encode(header, arrays)
        _protocol.check_size(len(body))
        reply = _messages.decode(self._send_until_answered(action, body, deadline))
        _protocol.raise_if_error(reply.header)
        return reply

    def close(self) -> None:
        self.is_closed = True
        self._flight = None

    def _send_until_answered(self, action: str, body: bytes, deadline: float) -> Any:
        seconds_tried = 0.0
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            outcome = self._attempt(action, body)
            self.is_failing = isinstance(outcome, Exception)
            if not self.is_failing:
                self.answered_at = time.monotonic()
                self._was_ever_answered = True
                return outcome
            self._raise_if_permanent(outcome)
            if self.run_is_over and action == "query":
                raise RuntimeError("The server's buffer is closed, and the server has gone.")
            # An attempt takes longer only if this process was suspended, which is no time tried.
            seconds_tried += min(time.monotonic() - began, self._attempt_seconds)
            if seconds_tried >= self.timeout:
                raise ConnectionError(self._describe_silence(outcome))
            if time.monotonic() >= deadline:
                raise TimeoutError(f"no server answers at {self.address}.")
            time.sleep(pause)
            seconds_tried += pause
            pause = min(2 * pause, _LONGEST_PAUSE, self.heartbeat_seconds)

    def _attempt(self, action: str, body: bytes) -> Any:
        """Returns a reply's bytes, or Flight's error.

        Ctrl-C cannot interrupt a call of Flight's. So the main thread has another make it.
        """
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def call() -> None:
            try:
                outcomes.put(self._call(action, body))
            except Exception as error:
                self._flight = None  # It may be stuck, and waits ever longer to connect again.
                outcomes.put(error.with_traceback(None))  # That would keep the client alive.

        if self.is_closed:
            raise RuntimeError(CLOSED)
        if threading.current_thread() is threading.main_thread():
            threading.Thread(target=call, name="jaxreplay-call", daemon=True).start()
        else:
            call()
        while True:
            with contextlib.suppress(queue.Empty):
                return outcomes.get(timeout=LONGEST_SLEEP)

    def _call(self, action: str, body: bytes) -> Any:
        from pyarrow import flight

        client = self._flight
        if client is None:
            no_proxy = [("grpc.enable_http_proxy", 0)]  # A proxy for the web would see the token.
            client = flight.FlightClient(
                self.address, tls_root_certs=self._ca, generic_options=no_proxy
            )
            self._flight = client
        options = flight.FlightCallOptions(
            timeout=self._attempt_seconds, headers=[(b"authorization", self._authorization)]
        )
        [result] = client.do_action(flight.Action(action, body), options)
        return result.body

    def _describe_silence(self, error: Exception) -> str:
        is_listening = "refused" not in str(error)
        lacks_tls = self.address.startswith("grpc:")
        may_need_tls = is_listening and lacks_tls and not self._was_ever_answered
        hint = " A server with TLS has the scheme grpc+tls." if may_need_tls else ""
        return (
            f"No server has answered at {self.address} for {self.timeout:g} s, so the client has "
            f"given up.{hint} {error}"
        )

    def _raise_if_permanent(self, error: Exception) -> None:
        if isinstance(error, ImportError):
            raise error
        from pyarrow import flight

        if isinstance(error, flight.FlightUnauthenticatedError):
            raise PermissionError(f"The server at {self.address} has another token.")
        if isinstance(error, NotImplementedError):
            raise ConnectionError(f"The server at {self.address} is not one of jaxreplay's.")
        if fault := next((fault for fault in _TLS_FAULTS if fault in str(error)), None):
            raise ConnectionError(
                f"TLS with {self.address} failed: {fault}. The server must use TLS, and its "
                "certificate must name that host and be signed by ca."
            )


def _check_address(address: str, *, has_ca: bool) -> None:
    parts = urllib.parse.urlsplit(address if isinstance(address, str) else "")
    if parts.scheme not in ("grpc", "grpc+tls") or not parts.hostname or not parts.port:
        raise ValueError(
            f"address must be grpc://host:port or grpc+tls://host:port, but is {address!r}."
        )
    if has_ca and parts.scheme != "grpc+tls":
        raise ValueError(f"ca is given, but {address} has no TLS. Start it with grpc+tls://.")
