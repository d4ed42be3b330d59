"""A signal handler that raises, at any moment, loses neither a state nor an item."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import counts, held

import jaxreplay as jxr
from jaxreplay._common.disk import LockedFile
from jaxreplay._host import waits
from jaxreplay.saving import _folder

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
@pytest.mark.usefixtures("without_gc")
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


def test_a_signal_just_after_the_state_was_donated_loses_nothing():
    replay = jxr.Stateful(jxr.fifo(11), 0)
    (old, *_) = replay._monitor.deferred.donated._arrays
    assert interrupted(lambda: replay.offer([1, 2]), 0, lambda _: old.is_deleted())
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


@contextlib.contextmanager
def handling(handler):
    usual = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def signalled(call, moment):
    """Sends a signal at the moment-th call or return. Returns the result, and whether it did."""
    events = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and ours(frame) and next(events) == moment:
            signal.raise_signal(signal.SIGTERM)

    sys.setprofile(profile)
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return result, next(events) > moment


def test_a_handler_sees_the_items_of_a_pop_as_stored_at_each_of_its_moments():
    replay, seen = jxr.Stateful(jxr.fifo(4), 0), []
    with handling(lambda: seen.append(replay.contents().trim().data.tolist())):
        for moment in itertools.count():
            replay.add([1, 2])
            batch, was_sent = signalled(lambda: replay.pop(2), moment)
            assert (batch.data.tolist(), len(replay)) == ([1, 2], 0)
            if not was_sent:
                break
    assert seen == [[1, 2]] * moment
    assert moment > 20


def test_a_handler_that_pops_at_each_moment_of_a_pop_gets_other_items():
    replay, got = jxr.Stateful(jxr.fifo(4), 0), []
    with handling(lambda: got.extend(replay.pop(2).data.tolist())):
        for moment in itertools.count():
            got.clear()
            replay.add([1, 2, 3, 4])
            batch, was_sent = signalled(lambda: replay.pop(2), moment)
            if not was_sent:
                break
            assert got + batch.data.tolist() == [1, 2, 3, 4]
    assert moment > 20


def test_a_handler_that_saves_and_exits_during_a_pop_saves_its_items(tmp_path):
    replay, resumed = (jxr.Stateful(jxr.fifo(4), 0) for _ in range(2))
    replay.add([1, 2])

    def weights(priority, *_):
        signal.raise_signal(signal.SIGTERM)
        return priority

    def handler():
        replay.save(tmp_path)
        raise PreemptedError

    with handling(handler), pytest.raises(PreemptedError):
        replay.pop(2, by=jxr.Weighted(weights))
    resumed.load(tmp_path)
    assert len(replay) == len(resumed) == 2


@pytest.mark.parametrize("reader", ["Stateful.load", "jxr.load"])
def test_a_handler_may_save_to_the_folder_that_is_being_loaded(reader, tmp_path, monkeypatch):
    replay, verify, saves = jxr.Stateful(jxr.fifo(4), 0), _folder.Folder.verify, []
    replay.add([1, 2])
    replay.save(tmp_path)

    def signalled_verify(*args):
        signal.raise_signal(signal.SIGTERM)
        assert not saves
        verify(*args)

    def handler():
        with LockedFile(tmp_path / "jaxreplay-checkpoint.lock", wait=False):  # Or it would hang.
            saves.append(len(replay))
        replay.save(tmp_path)

    monkeypatch.setattr(_folder.Folder, "verify", signalled_verify)
    with handling(handler):
        replay.load(tmp_path) if reader == "Stateful.load" else jxr.load(tmp_path, replay.buffer, 0)
    assert saves == [2]


def test_a_handler_may_save_while_jax_traces_something_else(tmp_path):
    replay = jxr.Stateful(jxr.fifo(4), 0)
    replay.add(7)
    with handling(lambda: replay.save(tmp_path)):
        jax.make_jaxpr(lambda: signal.raise_signal(signal.SIGTERM))()
    assert held(replay.buffer, jxr.load(tmp_path, replay.buffer, 0)) == [7]


@pytest.mark.slow
def test_close_from_a_handler_ends_the_wait_that_it_interrupted_at_any_moment(monkeypatch):
    monkeypatch.setattr(waits, "_LONGEST_SLEEP", 60)
    replay = jxr.Stateful(jxr.fifo(4), 0)
    replay.pop(2)
    with handling(replay.close):
        for moment in range(150):
            replay._monitor.closed = False
            rescue = threading.Timer(0.2, replay.close)  # For a moment that comes after the sleep.
            rescue.start()
            start = time.monotonic()
            signalled(lambda: replay.pop(2, timeout=30), moment)
            assert time.monotonic() - start < 20
            rescue.cancel()


def test_a_handler_may_wait_for_a_thread_that_uses_the_buffer_at_each_moment_of_an_add():
    replay, sizes = jxr.Stateful(jxr.fifo(1000), 0), []
    replay.add(0, timeout=0)
    thread = ThreadPoolExecutor(1)
    with thread, handling(lambda: sizes.append(thread.submit(len, replay).result(30))):
        for timeout in (None, 0):
            for moment in itertools.count():
                if not signalled(lambda t=timeout: replay.add(0, timeout=t), moment)[1]:
                    break
    assert len(sizes) == len(replay) - 3


def test_handlers_are_as_before_after_an_interrupt_at_each_moment():
    replay = jxr.Stateful(jxr.fifo(4), 0)
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    for moment in itertools.count():
        raised = interrupted(lambda: len(replay), moment, ours)
        len(replay)
        assert list(map(signal.getsignal, signal.valid_signals())) == handlers
        if not raised:
            break
    assert moment > 20


CONVERTING_CALLS = {
    "add": lambda replay, ids: replay.add(np.float64(1), bucket=0, priority=2),
    "sample": lambda replay, ids: replay.sample(1, bucket=0),
    "update_priorities": lambda replay, ids: replay.update_priorities(ids, 2.0),
    "update_items": lambda replay, ids: replay.update_items(ids, [2.0]),
    "set_version": lambda replay, ids: replay.set_version(1),
    "can_sample": lambda replay, ids: replay.can_sample(1),
}


@pytest.mark.parametrize("name", CONVERTING_CALLS)
def test_no_handler_runs_within_the_dtype_checks_of_jax_where_its_error_would_change(
    name, monkeypatch
):
    replay = jxr.Stateful(jxr.Bucketed(jxr.fifo(4), 2), np.float16(0))
    ids, issubdtype, depths = replay.offer(1, bucket=0).ids, jnp.issubdtype, [0]

    def signalled_issubdtype(*args):
        depths[0] += 1
        signal.raise_signal(signal.SIGTERM)
        depths[0] -= 1
        return issubdtype(*args)

    monkeypatch.setattr(jnp, "issubdtype", signalled_issubdtype)
    with handling(lambda: depths.append(depths[0])):
        for _ in range(2):  # The second goes by a recipe.
            CONVERTING_CALLS[name](replay, ids)
    assert len(depths) > 1
    assert not any(depths)
