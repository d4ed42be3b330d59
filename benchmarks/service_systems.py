"""One side of a replay service, for service.py to run: `python service_systems.py SYSTEM ROW ...`.

With no more arguments it is the server, and prints its port. With a port and a number of rows for
each add, it is a client. For each number of seconds that it reads, it then adds for so long, waits
until the server has all rows, and prints how many they were. Both end when their input does.

Each system runs in an environment of its own, so this imports only NumPy at the top.
"""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Row = dict[str, np.ndarray]

TOKEN = "benchmark"


class Writer(NamedTuple):
    add: Callable[[], object]
    flush: Callable[[], object]


def small_row() -> Row:
    obs, next_obs = np.random.default_rng(0).random((2, 17), np.float32)
    action = np.ones(6, np.float32)
    return {"obs": obs, "action": action, "reward": np.ones((), np.float32), "next_obs": next_obs}


def frame_row() -> Row:
    """Returns a row whose frame is mostly flat, as Atari's are, since Reverb compresses it."""
    frame = np.zeros((84, 84), np.uint8)
    frame[::7, ::3] = np.random.default_rng(0).integers(256, size=(12, 28))
    return {"obs": frame, "action": np.ones((), np.int32), "reward": np.ones((), np.float32)}


ROWS = {"small": (small_row, 2**20), "frame": (frame_row, 2**16)}  # With the buffer's capacity.


def stacked(row: Row, num_rows: int) -> Row:
    return {name: np.stack([field] * num_rows) for name, field in row.items()}


def serve_ours(row: Row, capacity: int) -> Any:
    import jaxreplay as jxr

    server = jxr.serve(jxr.Stateful(jxr.prioritized(capacity), row), token=TOKEN)
    return server, int(server.address.rpartition(":")[2])


def write_ours(row: Row, port: int, num_rows: int) -> Writer:
    import jaxreplay_client

    client = jaxreplay_client.connect(f"grpc://127.0.0.1:{port}", token=TOKEN)
    items = row if num_rows == 1 else stacked(row, num_rows)
    priority = 1.0 if num_rows == 1 else np.ones(num_rows, np.float32)
    return Writer(lambda: client.add(items, priority=priority), client.flush)


def serve_reverb(row: Row, capacity: int) -> Any:
    import reverb

    table = reverb.Table(
        "table",
        sampler=reverb.selectors.Prioritized(0.6),
        remover=reverb.selectors.Fifo(),
        max_size=capacity,
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    return server, server.port


def write_reverb(row: Row, port: int, num_rows: int) -> Writer:
    """Returns Reverb's `TrajectoryWriter`, which its manual recommends."""
    import reverb

    writer = reverb.Client(f"127.0.0.1:{port}").trajectory_writer(num_keep_alive_refs=1)

    def add() -> None:
        writer.append(row)
        step = {name: column[-1] for name, column in writer.history.items()}
        writer.create_item("table", priority=1.0, trajectory=step)

    return Writer(add, writer.end_episode)


def write_reverb_legacy(row: Row, port: int, num_rows: int) -> Writer:
    """Returns Reverb's older `Writer`, which spends less time in Python."""
    import reverb

    client = reverb.Client(f"127.0.0.1:{port}")
    writer = client.writer(max_sequence_length=1, max_in_flight_items=1000)

    def add() -> None:
        writer.append(row)
        writer.create_item("table", num_timesteps=1, priority=1.0)

    return Writer(add, writer.flush)


def serve_echo(row: Row, capacity: int) -> Any:
    """Returns a queue, which a thread empties as fast as it can."""
    import echo

    server = echo.Server(row, batch_size=256, transport=echo.TcpTransport(port=0))
    server.start()

    def drain() -> None:
        for _ in server.dataset_iter():
            pass

    threading.Thread(target=drain, daemon=True).start()
    return server, server.port


def write_echo(row: Row, port: int, num_rows: int) -> Writer:
    import echo

    client = echo.TcpClient("127.0.0.1", port, row)
    return Writer(lambda: client.send(row), client.wait)


def serve_flight(row: Row, capacity: int) -> Any:
    """Returns a server that stores nothing. It acknowledges each chunk, if the client asks so."""
    import pyarrow as pa
    from pyarrow import flight

    class Sink(flight.FlightServerBase):
        def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
            acknowledges = descriptor.command == b"acknowledge"
            for chunk in reader:
                if acknowledges:
                    for column in chunk.data.columns:
                        column.values.to_numpy()
                    writer.write(pa.py_buffer(b"done"))

    server = Sink("grpc://127.0.0.1:0")
    return server, server.port


def write_flight(row: Row, port: int, num_rows: int) -> Writer:
    """Returns a writer that goes from NumPy to NumPy, and waits for each acknowledgement."""
    from pyarrow import flight

    items = stacked(row, num_rows)
    client = flight.FlightClient(f"grpc://127.0.0.1:{port}")
    descriptor = flight.FlightDescriptor.for_command(b"acknowledge")
    stream, acknowledgements = client.do_put(descriptor, record_batch(items).schema)

    def add() -> None:
        stream.write_batch(record_batch(items))
        acknowledgements.read()

    return Writer(add, flush=lambda: None)


def write_flight_stream(row: Row, port: int, num_rows: int) -> Writer:
    """Returns a writer that streams one record batch again and again, which nobody looks at."""
    from pyarrow import flight

    batch = record_batch(stacked(row, num_rows))
    client = flight.FlightClient(f"grpc://127.0.0.1:{port}")
    streams = []

    def add() -> None:
        if not streams:
            stream, _ = client.do_put(flight.FlightDescriptor.for_command(b""), batch.schema)
            streams.append(stream)
        streams[0].write_batch(batch)

    return Writer(add, flush=lambda: streams.pop().close())


def record_batch(items: Row) -> Any:
    import pyarrow as pa

    columns = {
        name: pa.FixedSizeListArray.from_arrays(field.ravel(), field[0].size)
        for name, field in items.items()
    }
    return pa.RecordBatch.from_pydict(columns)


SYSTEMS = {
    "ours": (serve_ours, write_ours),
    "reverb": (serve_reverb, write_reverb),
    "reverb-legacy": (serve_reverb, write_reverb_legacy),
    "echo": (serve_echo, write_echo),
    "flight": (serve_flight, write_flight),
    "flight-stream": (serve_flight, write_flight_stream),
}


def main(system: str, row_name: str, *client_arguments: str) -> None:
    serve, write = SYSTEMS[system]
    make_row, capacity = ROWS[row_name]
    if not client_arguments:
        _server, port = serve(make_row(), capacity)
        print(port, flush=True)
        sys.stdin.read()
        return

    port, num_rows = map(int, client_arguments)
    writer = write(make_row(), port, num_rows)
    for seconds in sys.stdin:
        deadline = time.perf_counter() + float(seconds)
        num_adds = 0
        while num_adds == 0 or time.perf_counter() < deadline:
            writer.add()
            num_adds += 1
        writer.flush()
        print(num_adds * num_rows, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
