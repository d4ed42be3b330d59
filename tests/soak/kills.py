"""Kills child processes as they write, and checks what they leave against the model."""

import collections
import contextlib
import itertools
import multiprocessing
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
from helpers import counts
from model import Model

from soak import writers
from soak.writers import BUFFER, EXAMPLE

WRITERS = {writers.Save(): 0.4, writers.StatefulSave(): 0.2, writers.Append(): 0.4}
CALLS, ROWS = 6, 12  # A child's calls, and the rows added before each.
LIVES = 20  # Children that go on from one another at one path.

# The server imports JAX once and never runs it. So it has none of XLA's threads, and can fork.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jaxreplay", "tensorstore", "soak.writers"])


class Job:
    """A path, and the adds that it must hold. Each child goes on from what the last one left."""

    def __init__(self, writer, path):
        self.writer, self.path, self.names = writer, path, itertools.count(1)
        self.state, self.kept = BUFFER.init(EXAMPLE), []

    def kill(self, delay):
        """Kills a child so long after its first call begins, or with None, after its last.

        Returns the times at which its calls began and returned, in turn.
        """
        self.adds = [list(itertools.islice(self.names, ROWS)) for _ in range(CALLS)]
        job, (ours, theirs) = self.writer.prepare(self.state, self.adds), PROCESSES.Pipe()
        with ours, tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            arguments = self.writer, self.path, Path(scratch, "rehearsal"), job, theirs
            process = PROCESSES.Process(target=writers.child, args=arguments)
            with theirs:
                process.start()
            try:
                times = [ours.recv()]
                if delay is None:
                    times.extend(iter(ours.recv, None))
                else:
                    time.sleep(max(0, times[0] + delay - time.monotonic()))
            finally:
                process.kill()
                process.join()
            assert process.exitcode == -signal.SIGKILL, "a child ended by itself"
            process.close()
            with contextlib.suppress(EOFError):
                times.extend(iter(ours.recv, None))
        return times

    def check(self, times):
        """Opens what the kill left, and returns what is true of it."""
        acknowledged, within = divmod(len(times), 2)
        self.state, unfinished = self.writer.open(self.path)
        held = int(BUFFER.stats(self.state).added) // ROWS - len(self.kept)
        assert held >= acknowledged, "an acknowledged write was lost"
        assert held <= acknowledged + within, "a write that had not begun is there"
        self.kept += self.adds[:held]

        model = Model(BUFFER)
        for name in itertools.chain(*self.kept):
            model.add(name, 0, 0, lucky=False)
        items, per_row = writers.rows_of([entry.item for entry in model.entries])
        batch = BUFFER.contents(self.state).trim()
        found = batch.data, batch.priority, batch.version
        assert all(map(np.array_equal, found, (items, *per_row.values()))), "the items differ"
        assert counts(BUFFER.stats(self.state)) == +model.counts, "the counts differ"
        if not within:
            return ["between"]
        return ["within", "new" if held > acknowledged else "old"] + ["unfinished"] * unfinished


def soak(writer, wanted, rng, folder):
    """Kills until `wanted` kills have landed within a call, and counts the outcomes."""
    outcomes = collections.Counter()
    while outcomes["within"] < wanted:
        folder.mkdir()
        timed, job = Job(writer, folder / "timed"), Job(writer, folder / "killed")
        timed.check(times := timed.kill(None))
        duration = np.median(np.diff(times)[::2])
        for _ in range(LIVES):
            if outcomes["within"] < wanted:
                outcomes.update(job.check(job.kill(rng.uniform(0, 3 * duration))))
        shutil.rmtree(folder)
    return outcomes


def run(total, seed, folder):
    columns = {
        "within": "Kills within it",
        "old": "Last state opened",
        "new": "New state opened",
        "unfinished": "Left a partial write",
        "between": "Kills between calls",
    }
    print(f"{'Call':16}", *columns.values(), sep="  ")
    landed = 0
    for i, (writer, share) in enumerate(WRITERS.items()):
        print(f"{writer.name:16}", end="  ", flush=True)
        rng = np.random.default_rng([seed, i])
        outcomes = soak(writer, total * share, rng, folder / "kills")
        print(*(f"{outcomes[key]:{len(title)}}" for key, title in columns.items()), sep="  ")
        landed += outcomes["within"]
    print(f"\n{landed:,} kills within a save or append lost nothing that was acknowledged.\n")
