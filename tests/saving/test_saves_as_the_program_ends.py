"""A child process saves after its main thread has returned. Run as a script, this is it."""

import atexit
import subprocess
import sys
import threading

import pytest
from helpers import slow_but

import jaxreplay as jxr

BUFFER = jxr.prioritized(8)
WAYS = ["thread", "save at exit", "close at exit", "server left open"]


def child(way, folder):
    checkpoint = f"{folder}/checkpoint"

    def save_after_the_main_thread():
        threading.main_thread().join()
        replay.save(checkpoint)

    # These come first, so that they run after the handlers of the storage and the server.
    if way == "save at exit":
        atexit.register(lambda: replay.save(checkpoint))
    if way == "close at exit":
        atexit.register(lambda: server.close())

    replay = jxr.Stateful(BUFFER, 0, storage=jxr.DiskStorage(f"{folder}/storage"))
    if way in ("close at exit", "server left open"):
        server = jxr.serve(replay, checkpoint=checkpoint)
    replay.add([1, 2, 3])
    if way == "thread":
        threading.Thread(target=save_after_the_main_thread).start()
    return replay


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="It starts no thread by then.")
@pytest.mark.parametrize("way", slow_but(WAYS, "server left open"))
def test_a_save_after_the_main_thread_has_returned_keeps_every_row(tmp_path, way):
    subprocess.run([sys.executable, __file__, way, tmp_path], check=True, timeout=120)
    replay = jxr.Stateful(BUFFER, 0)
    replay.load(tmp_path / "checkpoint")
    assert sorted(replay.pop(3).data.tolist()) == [1, 2, 3]
    assert not list((tmp_path / "storage").glob("jaxreplay-rows-*"))


if __name__ == "__main__":
    alive_at_exit = child(*sys.argv[1:])
