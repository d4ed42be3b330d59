"""The sleep of a call that waits."""

import math
import threading
import time

import pytest

from jaxreplay._host import waits


def ends(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


@pytest.mark.parametrize("seconds_left", [-1, 2e-6])
def test_a_sleep_ends_though_its_deadline_passes_as_it_begins(seconds_left):
    def sleep_often():
        for _ in range(30_000):
            waits.Wait(time.monotonic() + seconds_left).sleep()

    assert ends(sleep_often)


def test_a_wake_up_before_the_sleep_ends_it_and_may_come_twice(monkeypatch):
    monkeypatch.setattr(waits, "_LONGEST_SLEEP", 600)
    wait = waits.Wait(math.inf)
    wait.wake()
    wait.wake()
    assert ends(wait.sleep)
