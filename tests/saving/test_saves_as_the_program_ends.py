"""A child process saves after its main thread has returned. Run as a script, this is it."""

import atexit
import subprocess
import sys
import threading

import pytest

import jaxreplay as jxr

BUFFER = jxr.prioritized(8)


def child(way, folder):
    replay = jxr.Stateful(BUFFER, 0)
    replay.add([1, 2])

    def finish():
        replay.add([3])
        replay.save(folder)

    def finish_after_the_main_thread():
        threading.main_thread().join()
        finish()

    if way == "thread":
        threading.Thread(target=finish_after_the_main_thread).start()
    elif way == "atexit":
        atexit.register(finish)
    else:
        server = jxr.serve(replay, checkpoint=folder)
        atexit.register(server.close)
        replay.add([3])


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="It starts no thread by then.")
@pytest.mark.parametrize("way", ["thread", "atexit", "server"])
def test_a_save_after_the_main_thread_has_returned_keeps_every_row(tmp_path, way):
    subprocess.run([sys.executable, __file__, way, tmp_path], check=True, timeout=120)
    replay = jxr.Stateful(BUFFER, 0)
    replay.load(tmp_path)
    assert sorted(replay.pop(3).data.tolist()) == [1, 2, 3]


if __name__ == "__main__":
    child(*sys.argv[1:])
