"""A `Stateful` at the limits of its process: in another one, and with no memory left."""

import multiprocessing
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


class PicklesByItself:
    """As the wrappers with which vector environments send functions to their workers."""

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return multiprocessing.reduction.pickle.dumps(self.value)


def test_multiprocessing_refuses_to_send_a_stateful():
    replay = jxr.Stateful(jxr.fifo(4), 0)
    with pytest.raises(RuntimeError, match=r"jaxreplay_client\.connect in this one"):
        ForkingPickler.dumps(replay)
    for argument in (replay, PicklesByItself(replay)):
        with pytest.raises(RuntimeError, match=r"jaxreplay_client\.connect in this one"):
            multiprocessing.get_context("spawn").Process(target=len, args=[argument]).start()


FORK = """
import os
import jaxreplay as jxr

replay = jxr.Stateful(jxr.fifo(4), 0)
ids = replay.offer(1).ids
calls = [lambda: replay.add(2), lambda: replay.update_priorities(ids, 1.0), lambda: len(replay)]
for call in calls:
    call()
if os.fork() == 0:
    for call in [*calls, lambda: replay.pop(1), replay.close, lambda: replay.closed]:
        try:
            call()
        except RuntimeError as error:
            print("belongs to the process" in str(error), flush=True)
    os._exit(0)
os.wait()
print(len(replay))
"""


def test_every_call_raises_after_a_fork():
    assert run(FORK) == ["True"] * 6 + ["2"]


NO_MEMORY = """
import resource
import jax
import numpy as np
import jaxreplay as jxr

row = np.ones(10**5, np.float32)
buffer = jxr.uniform(16, max_uses=9)
replays = [jxr.Stateful(buffer, row, storage=each) for each in (None, jxr.HostStorage())]
for replay in replays:
    replay.add(row), replay.sample(1), replay.take(1)
# It fits once, so that it fails later as a known kind of draw. Keeping it keeps its memory taken.
kept = replays[0].sample(5000)
many = np.zeros((2**11, 10**5), np.float32)
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 3 * 2**29, -1))

for replay in replays:
    draws = [("sample", 5000), ("sample", 20_000), ("take", 20_000), ("pop", 20_000)]
    for method, argument in [*draws, ("add", many)]:
        replay.add(row)
        try:
            jax.block_until_ready(getattr(replay, method)(argument))
        except (MemoryError, RuntimeError):
            print(len(replay), replay.sample(1).data.min())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_call_that_runs_out_of_memory_raises_and_changes_nothing():
    assert run(NO_MEMORY) == [f"{size} 1.0" for size in (2, 3, 4, 5, 6)] * 2
