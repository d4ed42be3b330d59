"""A child process saves and appends without pause, and is killed. Run as a script, this is it."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from quick import quick

import jaxreplay as jxr

BUFFER, EXAMPLE = jxr.fifo(8), np.zeros(20_000, np.int32)


def child(folder):
    def grow(name, state, keep):
        with open(folder / f"{name}.acknowledged", "ab", buffering=0) as acknowledged:
            for number in range(int(BUFFER.stats(state).added) + 1, 10**6):
                state = BUFFER.add(state, EXAMPLE + number)
                keep(BUFFER, state)
                acknowledged.write(b"%d\n" % number)
                time.sleep(0.005 * (name == "journal"))

    state, journal = BUFFER.init(EXAMPLE), jxr.Journal(folder / "journal")
    with contextlib.suppress(FileNotFoundError):
        state = jxr.load(folder / "checkpoint", BUFFER, EXAMPLE)
    arguments = ("journal", journal.restore(BUFFER, EXAMPLE), journal.append)
    grow_journal = threading.Thread(target=grow, args=arguments, daemon=True)

    def save(*both):
        jxr.save(folder / "checkpoint", *both)
        if not grow_journal.ident:
            grow_journal.start()

    grow("checkpoint", state, save)


def acknowledged(folder, name):
    file = folder / f"{name}.acknowledged"
    return int([0, *file.read_text().split()][-1]) if file.exists() else 0


def check(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was torn")
        with jxr.Journal(folder / "journal") as journal:
            states = {"journal": journal.restore(BUFFER, EXAMPLE)}
    states["checkpoint"] = jxr.load(folder / "checkpoint", BUFFER, EXAMPLE)
    for name, state in states.items():
        added = int(BUFFER.stats(state).added)
        assert added >= acknowledged(folder, name) > 0
        expected = np.arange(max(1, added - 7), added + 1)[:, None] + EXAMPLE
        np.testing.assert_array_equal(BUFFER.contents(state).trim().data, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_sigkill_in_the_middle_of_saves_and_appends_loses_nothing_acknowledged(tmp_path):
    rng, folder, in_mid_save = random.Random(0), tmp_path / "run", 0
    folder.mkdir()
    for _ in range(2):
        before = acknowledged(folder, "journal")
        process = subprocess.Popen([sys.executable, __file__, folder])
        try:
            while acknowledged(folder, "journal") <= before:
                assert process.poll() is None
                time.sleep(0.02)
            with pytest.raises(BlockingIOError):
                jxr.Journal(folder / "journal")
            # A copy of a stopped process's files is what a kill at that moment would leave.
            for _ in range(10):
                time.sleep(rng.uniform(0, 0.08))
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                check(copy := shutil.copytree(folder, tmp_path / "copy"))
                in_mid_save += len(list(copy.glob("checkpoint/arrays-*"))) > 1
                shutil.rmtree(copy)
                process.send_signal(signal.SIGCONT)
            while len(list(folder.glob("checkpoint/arrays-*"))) < 2:
                assert process.poll() is None
        finally:
            process.kill()
            assert process.wait() == -signal.SIGKILL
        check(folder)
    assert in_mid_save


if __name__ == "__main__":
    with quick():
        child(Path(sys.argv[1]))
