"""A faulty network on loopback, certificates, and child processes, for the service's tests."""

import contextlib
import queue
import random
import socket
import subprocess
import sys
import threading
import time

TOKEN = "a token for tests"


def port_of(address):
    return int(address.rpartition(":")[2])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(predicate, seconds=60):
    """Returns once the predicate holds. The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not predicate():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.01)


def make_certificate(folder, name="server", host="127.0.0.1"):
    """Returns the paths of a certificate that signs itself, and of its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        "-subj",
        "/CN=replay",
    ]
    command += ["-addext", f"subjectAltName=IP:{host}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@contextlib.contextmanager
def child(*arguments):
    """Runs Python with pipes for its input and output, and kills it at the end of the block."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            run.kill()


class Proxy:
    """Forwards connections to a port, and cuts or stalls them when told to."""

    def __init__(self, port, scheme="grpc", seed=0):
        self._target = "127.0.0.1", port
        self._random = random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._cuts = {"request": queue.SimpleQueue(), "reply": queue.SimpleQueue()}
        self._flows = {"request": threading.Event(), "reply": threading.Event()}
        self._sockets = set()
        self.address = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.resume()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shut(self._listener, *self._sockets)
        self.resume()

    def cut(self, direction):
        """Cuts whichever connection next carries a "request" or a "reply", at a random byte."""
        is_done = threading.Event()
        self._cuts[direction].put(is_done)
        return is_done

    def stall(self, *directions):
        """Forwards nothing more in these directions, and tells neither side."""
        for direction in directions:
            self._flows[direction].clear()

    def resume(self):
        for flows in self._flows.values():
            flows.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.socket()
                if far.connect_ex(self._target):
                    self._shut(near, far)
                    continue
                self._sockets |= {near, far}
                for arguments in (near, far, "request"), (far, near, "reply"):
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _forward(self, source, target, direction):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                self._flows[direction].wait()
                with contextlib.suppress(queue.Empty):
                    self._cuts[direction].get_nowait().set()
                    target.sendall(data[: self._random.randrange(len(data))])
                    break
                target.sendall(data)
        self._shut(source, target)

    def _shut(self, *sockets):
        for each in sockets:
            self._sockets.discard(each)
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
