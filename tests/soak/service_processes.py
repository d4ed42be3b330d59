"""The server and the actors of `service.py`. Each runs until its input ends. Actors need no JAX."""

import random
import sys
import threading

import numpy as np
from network import TOKEN, eventually

import jaxreplay_client

CAPACITY = 2**18
PAYLOAD = 64  # Numbers in a row, besides its actor's and its own.


def rows_of(actor, numbers):
    numbers = np.asarray(numbers, np.int32)
    payload = numbers[:, None] * np.int32(31) + np.arange(PAYLOAD, dtype=np.int32) + actor
    return {"actor": np.full(len(numbers), actor, np.int32), "number": numbers, "payload": payload}


def new_buffer():
    import jaxreplay as jxr

    example = {name: field[0] for name, field in rows_of(0, [0]).items()}
    return jxr.Stateful(jxr.uniform(CAPACITY), example)


def end_of_input():
    has_ended = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), has_ended.set()), daemon=True).start()
    return has_ended


def server(port, checkpoint, *tls):
    """Says when it has added rows, and then saves again and again."""
    import jaxreplay as jxr

    options = {"port": int(port), "token": TOKEN, "tls": tls or None, "checkpoint": checkpoint}
    has_ended = end_of_input()
    with jxr.serve(new_buffer(), **options) as running:
        eventually(lambda: running.stats().rows)
        print("adding", flush=True)
        while not has_ended.wait(0.3):
            running.save()


def actor(number, address, ca=None):
    """Adds about a thousand rows a second, and at the end says how many they were."""
    lengths = random.Random(number)
    count = 0
    has_ended = end_of_input()
    with jaxreplay_client.connect(address, token=TOKEN, ca=ca) as client:
        while not has_ended.wait(0.01):
            end = count + lengths.randint(1, 20)
            client.add(rows_of(int(number), range(count, end)))
            count = end
    print(count, flush=True)


if __name__ == "__main__":
    {"server": server, "actor": actor}[sys.argv[1]](*sys.argv[2:])
