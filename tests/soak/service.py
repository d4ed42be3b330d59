"""Kills a server and cuts its connections, while actors in other processes add numbered rows."""

import contextlib
import os
import signal
import statistics
import time
from pathlib import Path

import numpy as np
from network import Proxy, child, free_port, make_certificate

from soak import service_processes
from soak.service_processes import CAPACITY, new_buffer, rows_of

ACTORS = 4
SECONDS_OF_LIFE = 1.2  # A server is killed within so long of its first add.
MOST_GROWTH = 0.1  # Of a process's memory, from the second quarter of its samples to the last.
CUTS_PER_CHECK = 100
PROGRAM = service_processes.__file__


class Checker:
    """Follows a checkpoint, and checks each row once, before the buffer overwrites it."""

    def __init__(self, path):
        self.path = path
        self.counts = [0] * ACTORS
        self._replay = new_buffer()

    def check(self):
        with contextlib.suppress(FileNotFoundError):
            self._replay.load(self.path)
        num_new = int(self._replay.stats().added) - sum(self.counts)
        assert 0 <= num_new <= CAPACITY, f"the checkpoint has {num_new} new rows"
        stored = self._replay.contents().trim().data
        new = {name: field[len(field) - num_new :] for name, field in stored.items()}
        for actor, count in enumerate(self.counts):
            own = {name: field[new["actor"] == actor] for name, field in new.items()}
            expected = rows_of(actor, range(count, count + len(own["number"])))
            is_right = all(np.array_equal(own[name], expected[name]) for name in own)
            assert is_right, f"a row of actor {actor} is missing, repeated or out of order"
            self.counts[actor] += len(own["number"])


def megabytes(process):
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def level(samples):
    """Returns the medians of the second quarter of the samples and of the last."""
    _, second, _, last = np.array_split(samples, 4)
    return statistics.median(second), statistics.median(last)


def check_level(name, samples):
    early, late = level(samples)
    assert late <= early * (1 + MOST_GROWTH), f"{name} grew from {early:.0f} to {late:.0f} MB"
    return f"{name} {early:.0f} to {late:.0f} MB"


def soak(kills, cuts, rng, folder, *, has_tls):
    """Returns the number of rows, the kills within a save, and samples of the memory in use."""
    folder.mkdir()
    tls = make_certificate(folder) if has_tls else ()
    port = free_port()
    checker = Checker(folder / "replay")
    memory = {"actors": [], "server": []}
    kills_within_a_save = 0
    with contextlib.ExitStack() as on_exit:
        scheme = "grpc+tls" if has_tls else "grpc"
        proxy = on_exit.enter_context(Proxy(port, scheme, seed=int(rng.integers(2**31))))
        actors = [
            on_exit.enter_context(child(PROGRAM, "actor", number, proxy.address, *tls[:1]))
            for number in range(ACTORS)
        ]

        for _ in range(kills):
            with child(PROGRAM, "server", port, checker.path, *tls) as server:
                assert server.stdout.readline() == "adding\n", "a server did not start"
                time.sleep(rng.uniform(0, SECONDS_OF_LIFE))
            assert server.returncode == -signal.SIGKILL, "a server ended by itself"
            kills_within_a_save += any(checker.path.glob("*.tmp"))
            checker.check()
            memory["actors"].append(max(map(megabytes, actors)))

        server = on_exit.enter_context(child(PROGRAM, "server", port, checker.path, *tls))
        assert server.stdout.readline() == "adding\n", "the last server did not start"
        for number in range(1, cuts + 1):
            time.sleep(rng.uniform(0, 0.1))
            assert proxy.cut(rng.choice(["request", "reply"])).wait(60), "the traffic has stopped"
            memory["server"].append(megabytes(server))
            memory["actors"].append(max(map(megabytes, actors)))
            if number % CUTS_PER_CHECK == 0:
                checker.check()

        # An actor's `close` waits for a save, so the server need not end in order.
        added = [int(actor.communicate()[0]) for actor in actors]
    checker.check()
    assert checker.counts == added, f"the actors added {added}, but there are {checker.counts}"
    return sum(added), kills_within_a_save, memory


def run(kills, cuts, seed, folder):
    for has_tls in False, True:
        rng = np.random.default_rng([seed, has_tls])
        name = "With TLS" if has_tls else "Without TLS"
        rows, within, memory = soak(kills // 2, cuts // 2, rng, folder / name, has_tls=has_tls)
        levels = ", ".join(check_level(who, samples) for who, samples in memory.items())
        print(
            f"{name}: all {rows:,} rows came once and in order, through {kills // 2} kills "
            f"({within} within a save) and {cuts // 2} cuts. Memory: {levels}.",
            flush=True,
        )
    print()
