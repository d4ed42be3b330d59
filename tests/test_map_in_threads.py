import threading
import time

import pytest

from jaxreplay._common.threads import map_in_threads


@pytest.mark.parametrize("length", [0, 1, 100])
def test_each_argument_is_used_once_and_the_results_are_in_order(length):
    used = []

    def square(number):
        used.append(number)
        return number**2

    assert map_in_threads(square, range(length)) == [number**2 for number in range(length)]
    assert sorted(used) == list(range(length))


def test_the_calls_run_side_by_side():
    barrier = threading.Barrier(3)
    assert sorted(map_in_threads(barrier.wait, [30] * 3)) == [0, 1, 2]


def test_an_error_is_raised_once_the_calls_that_began_have_ended_and_no_more_begin():
    began = []
    ended = []

    def fail_first(number):
        if number == 0:
            raise OSError("The disk is full.")
        began.append(number)
        time.sleep(0.05)
        ended.append(number)

    with pytest.raises(OSError, match="full"):
        map_in_threads(fail_first, range(2000))
    assert sorted(began) == sorted(ended)
    assert len(began) < 1999
