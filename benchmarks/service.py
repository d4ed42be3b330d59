"""Times how fast other processes can fill a buffer, beside Reverb, echo and bare Flight.

`make bench-service` runs it in a network namespace, since the peers listen on every interface.
REVERB_PYTHON and ECHO_PYTHON name the Pythons that have them.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from race import Result, show

SECONDS = 1.0  # Of each turn.
WARM_UP_TURNS = 3  # In these, our server compiles its adds, and every buffer touches its memory.
TURNS = 7
CHUNK = 256
CLIENT_COUNTS = 1, 2, 4, 32


class Setup(NamedTuple):
    system: str
    row: str
    rows_per_add: int = 1
    num_clients: int = 1


class Service:
    """A server and its clients, each in a process of its own."""

    def __init__(self, setup: Setup, on_exit: contextlib.ExitStack) -> None:
        self._setup = setup
        self._on_exit = on_exit
        port = self._start().stdout.readline().strip()
        self._clients = [
            self._start(port, str(setup.rows_per_add)) for _ in range(setup.num_clients)
        ]

    def microseconds_per_row(self) -> float:
        """Has all clients add for a turn, which lasts until the server has their last row."""
        start = time.perf_counter()
        for client in self._clients:
            print(SECONDS, file=client.stdin, flush=True)
        num_rows = sum(int(client.stdout.readline()) for client in self._clients)
        return (time.perf_counter() - start) / num_rows * 1e6

    def _start(self, *arguments: str) -> subprocess.Popen:
        system, row, *_ = self._setup
        package = system.partition("-")[0].upper()
        python = (
            os.environ[f"{package}_PYTHON"] if package in ("REVERB", "ECHO") else sys.executable
        )
        command = [python, Path(__file__).with_name("service_systems.py"), system, row, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self._on_exit.enter_context(subprocess.Popen(command, text=True, **pipes))
        self._on_exit.callback(process.kill)
        return process


def race(*setups: Setup) -> list[float]:
    """Returns each setup's median microseconds a row. They take turns, in alternating order."""
    with contextlib.ExitStack() as on_exit:
        services = [Service(setup, on_exit) for setup in setups]
        times: dict[Service, list[float]] = {service: [] for service in services}
        for turn in range(WARM_UP_TURNS + TURNS):
            for service in reversed(services) if turn % 2 else services:
                times[service].append(service.microseconds_per_row())
    return [statistics.median(times[service][WARM_UP_TURNS:]) for service in services]


def single_adds(row: str, limit: float) -> Iterator[Result]:
    systems = "ours", "reverb", "reverb-legacy", "echo"
    ours, reverb, legacy, echo = race(*(Setup(system, row) for system in systems))
    case = f"Service, a {row} row in each add"
    yield Result(case, "µs", ours, "Reverb's TrajectoryWriter", reverb, limit)
    yield Result(case, "µs", ours, "Reverb's older Writer", legacy, limit)
    yield Result(case, "µs", ours, "echo's queue", echo, None)


def chunks(row: str, limit: float | None) -> Iterator[Result]:
    systems = "ours", "flight", "flight-stream"
    ours, flight, stream = race(*(Setup(system, row, CHUNK) for system in systems))
    case = f"Service, {CHUNK} {row} rows in each add"
    yield Result(case, "µs", ours, "bare Flight, acknowledged", flight, limit)
    yield Result(case, "µs", ours, "bare Flight, streamed and discarded", stream, limit)


def many_clients(rows_per_add: int) -> Result:
    times = race(*(Setup("ours", "small", rows_per_add, count) for count in CLIENT_COUNTS))
    case = f"Service, {CLIENT_COUNTS[-1]} clients, adds of {rows_per_add}"
    return Result(case, "µs", times[-1], "the best number of clients", min(times), limit=2)


def results() -> Iterator[Result]:
    yield from single_adds("small", limit=1 / 5)
    yield from single_adds("frame", limit=1 / 2)
    yield from chunks("small", limit=3)
    yield from chunks("frame", limit=None)
    yield many_clients(rows_per_add=1)
    yield many_clients(rows_per_add=CHUNK)


if __name__ == "__main__":
    show(results())
