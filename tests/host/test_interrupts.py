"""A signal handler that raises, at any moment, loses neither a state nor an item."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading

import jax
import numpy as np
import pytest
from helpers import counts

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


class PreemptedError(Exception):
    pass


@contextlib.contextmanager
def raising_on(number):
    def handler(*_):
        raise PreemptedError

    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


def interrupted(call, moment, watched=lambda frame: True):
    """Sends a signal at the moment-th call or return, and says whether the handler raised."""
    events = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and watched(frame) and next(events) == moment:
            signal.raise_signal(signal.SIGTERM)

    with raising_on(signal.SIGTERM):
        sys.setprofile(profile)
        try:
            call()
        except PreemptedError:
            return True
        finally:
            sys.setprofile(None)
    return False


def ours(frame):
    """Not generator expressions, since Python swallows what is raised as one is finalized."""
    module = frame.f_globals["__name__"].partition(".")[0]
    return (
        module in ("jaxreplay", "threading", "contextlib") and frame.f_code.co_name != "<genexpr>"
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGALRM, max(signal.valid_signals())])
def test_a_real_signal_in_a_loop_of_calls_leaves_the_state_whole(number):
    replay, rng = jxr.Stateful(jxr.prioritized(4), 0), random.Random(0)

    def step():
        replay.add(7)
        replay.update_priorities(replay.sample(2).ids, 2.0)

    step()
    with raising_on(number):
        for _ in range(70):
            timer = threading.Timer(rng.uniform(0.001, 0.003), os.kill, (os.getpid(), number))
            try:
                timer.start()
                for _ in range(10_000):
                    step()
            except PreemptedError:
                timer.join()
            assert replay.stats().added == replay.stats().displaced + len(replay)
    assert replay.sample(2).data.tolist() == [7, 7]


@pytest.mark.parametrize("storage", [None, pytest.param(jxr.HostStorage(), marks=pytest.mark.slow)])
def test_an_add_interrupted_at_each_moment_happens_whole_or_not_at_all(storage):
    replay = jxr.Stateful(jxr.fifo(9000), 0, storage=storage)
    replay.add([1, 2])
    for moment in itertools.count():
        raised = interrupted(lambda: replay.add([1, 2]), moment, ours)
        stored = replay.contents().trim().data.tolist()
        assert stored == [1, 2] * (len(stored) // 2)
        if not raised:
            break
    assert moment > 20


def test_a_handler_may_itself_draw_at_each_moment_of_an_add():
    replay, events = jxr.Stateful(jxr.uniform(1000), 0), itertools.count()

    def handler(frame, event, _):
        if event in ("call", "c_return") and ours(frame) and next(events) == moment:
            assert replay.sample(1).data == 7

    replay.add(7), replay.sample(1)
    for moment in range(200):
        events = itertools.count()
        sys.setprofile(handler)
        try:
            replay.add(7)
        finally:
            sys.setprofile(None)
        assert len(replay) == moment + 2
    assert next(events) < moment


def test_a_first_call_is_safe_too_although_jax_runs_python_after_it_donates():
    replay = jxr.Stateful(jxr.fifo(11), 0)
    (old, *_) = jax.tree.leaves(replay._keeper.owner.state)
    assert interrupted(lambda: replay.add([1, 2]), 0, lambda _: old.is_deleted())
    assert replay.contents().trim().data.tolist() == [1, 2]


@pytest.mark.parametrize(
    "buffer",
    [jxr.fifo(4), jxr.Bucketed(jxr.roulette(4, unique=True), 2)],
    ids=["a queue", "buckets of wheels"],
)
def test_a_pop_interrupted_at_each_moment_leaves_its_items_stored(buffer):
    replay, where = jxr.Stateful(buffer, 0), {"bucket": 1} if hasattr(buffer, "buffer") else {}
    replay.add(np.arange(6), priority=np.arange(6.0), **where)
    start, popped = replay.state, []

    def pop():
        popped.append(replay.pop_ready(3)[1] if where else replay.pop(3))

    pop()
    replay.state = start
    for moment in itertools.count():
        popped.clear()
        if not interrupted(pop, moment, ours):
            break
        stored = replay.contents(**where)
        assert (stored.data.tolist(), stored.priority.tolist()) == ([2, 3, 4, 5],) * 2
        assert counts(replay.stats()) == {"added": 6, "displaced": 2}
    assert moment > 20
    rest = replay.pop(4, **where).trim().data.tolist()
    assert sorted(popped[0].data.tolist() + rest) == [2, 3, 4, 5]


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()])
def test_a_take_interrupted_at_each_moment_counts_no_use(storage):
    limit = jxr.RateLimit(1, slack=4)
    replay = jxr.Stateful(jxr.fifo(4, max_uses=2), 0, storage=storage, limit=limit)
    replay.add(np.arange(3)), replay.take(1), replay.take(1, by=jxr.Newest())
    for moment in itertools.count():
        if not interrupted(lambda: replay.take(2, timeout=0), moment, ours):
            break
        assert replay.contents().trim().data.tolist() == [0, 1, 2]
    assert moment > 20
    assert replay.contents().trim().data.tolist() == [1, 2]
