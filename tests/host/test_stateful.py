"""`Stateful` serves threads, waits as it is asked to, and changes its state in place."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, counts, held, still_waiting

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_with_four_producers_and_two_consumers_each_item_is_popped_once_or_displaced():
    queue = jxr.Stateful(jxr.fifo(64), 0)

    def produce(first):
        for start in range(first, first + 2000, 10):
            queue.add(np.arange(start, start + 10))

    def consume():
        taken = []
        while (batch := queue.pop(8, timeout=None).trim()).data.size:
            taken += batch.data.tolist()
        return taken

    with ThreadPoolExecutor(6) as threads:
        consumers = [threads.submit(consume) for _ in range(2)]
        try:
            list(threads.map(produce, range(0, 8000, 2000)))
        finally:
            queue.close()
        taken = [item for consumer in consumers for item in consumer.result()]
    stats = queue.stats()
    assert len(taken) == len(set(taken)) == int(stats.popped) > 0
    assert set(taken) <= set(range(8000))
    assert (len(queue), len(taken) + int(stats.displaced)) == (0, 8000)


@pytest.fixture
def queue():
    """It holds the item 1, and has compiled its adds and pops."""
    queue = jxr.Stateful(jxr.fifo(64), 0)
    for partial in (False, True):
        queue.pop(2, partial=partial)
    queue.add(1)
    yield queue
    queue.close()


def test_pop_waits_for_n_items(queue):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(queue.pop, 2, timeout=60)
        assert still_waiting(waiting)
        queue.add(2)
        assert waiting.result(timeout=30).data.tolist() == [1, 2]


def test_pop_ready_waits_for_one_bucket_to_have_n():
    pools = jxr.Stateful(jxr.Bucketed(jxr.fifo(8), 2), 0)
    pools.add([1, 2], bucket=[0, 1])
    assert pools.pop_ready(2)[0] == -1
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(pools.pop_ready, 2, timeout=60)
        assert still_waiting(waiting)
        pools.add(3, bucket=1)
        bucket, batch = waiting.result(timeout=30)
    assert (bucket, batch.data.tolist()) == (1, [2, 3])


def test_a_wait_that_runs_out_gives_what_partial_allows(queue):
    start = time.monotonic()
    assert not queue.pop(2, partial=False, timeout=0.2).valid.any()
    assert queue.pop(2, timeout=0.2).trim().data.tolist() == [1]
    assert time.monotonic() - start >= 0.4
    with pytest.raises(ValueError, match="Waiting for 65 items cannot end"):
        queue.pop(65, timeout=None)


@pytest.mark.parametrize("timeout", [1e10, 1e300, np.inf])
def test_any_long_timeout_waits(timeout):
    queue = jxr.Stateful(jxr.fifo(4), 0)
    queue.add(1), queue.pop(1, partial=False)
    threading.Timer(0.1, queue.add, [2]).start()
    assert queue.pop(1, timeout=timeout).data.tolist() == [2]


def test_a_wrong_keyword_or_timeout_is_named(queue):
    with pytest.raises(TypeError, match=r"^add takes mask, priority and version, but got colour="):
        queue.add(1, colour="red")
    for timeout in (-1, np.nan, "1"):
        with pytest.raises(ValueError, match="timeout must be None or a number of seconds"):
            queue.pop(1, timeout=timeout)


def test_close_wakes_a_waiter_and_refuses_adds(queue):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(queue.pop, 2, timeout=60)
        assert still_waiting(waiting)
        queue.close()
        assert waiting.result(timeout=30).trim().data.tolist() == [1]
    with pytest.raises(RuntimeError, match="closed"):
        queue.add(2)


@pytest.mark.parametrize("is_read_meanwhile", [False, True])
def test_an_add_that_close_overtakes_raises_and_adds_nothing(queue, monkeypatch, is_read_meanwhile):
    def defer_after_close(write):
        queue.close()
        drained.extend(batch.trim().data.tolist() for batch in queue.batches(4, how="pop"))
        defer(write)
        if is_read_meanwhile:
            len(queue)

    drained = []
    defer = queue._monitor.deferred.defer
    monkeypatch.setattr(queue._monitor.deferred, "defer", defer_after_close)
    with pytest.raises(RuntimeError, match="closed"):
        queue.add(2)
    assert drained == [[1]]
    assert counts(queue.stats()) == {"added": 1, "popped": 1}


@pytest.mark.parametrize("is_read_meanwhile", [False, True])
def test_an_add_that_is_queued_just_before_close_counts(queue, monkeypatch, is_read_meanwhile):
    def defer_before_close(write):
        defer(write)
        if is_read_meanwhile:
            len(queue)
        queue.close()

    defer = queue._monitor.deferred.defer
    monkeypatch.setattr(queue._monitor.deferred, "defer", defer_before_close)
    queue.add(2)
    assert queue.pop(4).trim().data.tolist() == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("array", [np.asarray, jax.device_put])
def test_batches_of_a_hundred_lengths_compile_a_few_times(array):
    buffer, total = jxr.Stateful(jxr.uniform(10_000), 0), 0
    with compilations() as compiled:
        for n in range(1, 101):
            rows = np.arange(total, total := total + n, dtype=np.int32)
            receipt = buffer.offer(array(rows))
            buffer.update_priorities(receipt.ids, array(rows))
            assert np.array_equal(buffer.get(receipt.ids).priority, rows)
    assert len(compiled) <= 3 * 7  # For each method: lengths 1 and 2, and widths 8 to 128.
    assert buffer.contents().trim().data.tolist() == list(range(total))


def test_the_store_is_updated_in_place_and_a_snapshot_stays_valid():
    buffer = jxr.Stateful(jxr.prioritized(1000), 0)
    buffer.add(1)
    snapshot, stats = buffer.state, buffer.stats()
    address = buffer._monitor.deferred.donated.state.store.arrays[0].unsafe_buffer_pointer()
    buffer.add(2)
    buffer.update_priorities(buffer.sample(4).ids, 3.0)
    assert len(buffer) == 2
    assert buffer._monitor.deferred.donated.state.store.arrays[0].unsafe_buffer_pointer() == address
    assert (held(buffer.buffer, snapshot), stats.added) == ([1], 1)

    buffer.state = snapshot
    buffer.add(3)
    assert (buffer.contents().trim().data.tolist(), held(buffer.buffer, snapshot)) == ([1, 3], [1])
    with pytest.raises(ValueError, match="float32"):
        buffer.state = buffer.buffer.init(0.0)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda buffer: buffer.add(1.5), ValueError),
        (lambda buffer: buffer.add(1, priority=np.nan), ValueError),
        (lambda buffer: buffer.add(1, colour="red"), TypeError),
        (lambda buffer: buffer.pop(1, bucket=0), TypeError),
        (lambda buffer: buffer.evict(lambda item: 1 / 0), ZeroDivisionError),
        (lambda buffer: buffer.pop(1, by=jxr.Weighted(lambda *_: 1 / 0)), ZeroDivisionError),
        (lambda buffer: jax.jit(lambda: buffer.add(1))(), ValueError),
        (lambda buffer: jax.jit(lambda: buffer.sample(1))(), ValueError),
        (lambda buffer: jax.vmap(buffer.add)(jnp.arange(2)), ValueError),
    ],
)
def test_a_failed_call_changes_nothing(call, error):
    buffer = jxr.Stateful(jxr.uniform(4), 0)
    buffer.add(7)
    with pytest.raises(error):
        call(buffer)
    buffer.add(8)
    assert set(buffer.sample(64).data.tolist()) == {7, 8}


@pytest.mark.usefixtures("without_gc")
def test_ctrl_c_in_a_loop_of_adds_leaves_the_buffer_usable():
    buffer = jxr.Stateful(jxr.uniform(4), 0)
    for _ in range(3):
        buffer.add(0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(100):
            timer = threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                for _ in range(100_000):
                    buffer.add(0)
            except KeyboardInterrupt:
                timer.join()
            assert buffer.stats().added == buffer.stats().displaced + len(buffer)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_an_array_may_be_reused_as_soon_as_add_returns():
    buffer, frame = (
        jxr.Stateful(jxr.fifo(50), np.zeros(2**16, np.float32)),
        np.zeros(2**16 + 16, "f4"),
    )
    frame = frame[-frame.ctypes.data % 64 // 4 :][: 2**16]  # Aligned, so JAX would not copy it.
    for value in range(50):
        frame[:] = value
        buffer.add(frame)
    assert (buffer.contents().data == np.arange(50)[:, None]).all()


def test_the_seed_fixes_the_draws_and_each_draw_is_new():
    def draws(seed):
        buffer = jxr.Stateful(jxr.uniform(100), 0, seed=seed)
        buffer.add(np.arange(100))
        return [buffer.sample(8).data.tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] != draws(1)[1]


def test_stateful_serves_the_methods_of_a_bucketed():
    pools = jxr.Stateful(jxr.Bucketed(jxr.fifo(8, unique=True), 2), 0)
    for n in (1, 2, 3):  # The third length is padded.
        pools.add(np.arange(n) + 10 * n, bucket=np.arange(n) % 2)
    assert (len(pools), pools.size(1), pools.can_sample(3, bucket=1)) == (6, 2, False)
    assert pools.find([21, 20], bucket=1).valid.tolist() == [True, False]
    assert pools.pop(1, bucket=1).data.tolist() == [21]
    bucket, batch = pools.pop_ready(4, timeout=5)
    assert (bucket, batch.data.tolist()) == (0, [10, 20, 30, 32])
    assert pools.pop_ready(4)[0] == -1


def test_assigning_a_buffer_anneals_it_with_no_new_compilation():
    replay = jxr.Stateful(jxr.prioritized(4, alpha=1, epsilon=0), 0)
    replay.add([0, 1], priority=[9, 16])
    replay.buffer = jxr.prioritized(4, alpha=2, epsilon=0)
    assert (replay.total_weight(), replay.sample(1).valid) == (337, True)
    with compilations() as compiled:
        replay.buffer = jxr.prioritized(4, alpha=0.5, epsilon=0)
        assert (replay.total_weight(), replay.sample(1).valid) == (7, True)
    assert (replay.buffer.sampler.alpha, compiled) == (0.5, [])


def test_a_tighter_limit_on_staleness_or_uses_evicts_at_once():
    replay = jxr.Stateful(jxr.fifo(4, max_uses=3), 0)
    replay.add([0, 1, 2], version=[5, 1, 5]), replay.set_version(5), replay.take(1)
    replay.buffer = jxr.fifo(4, max_uses=1, max_staleness=2)
    assert replay.contents().trim().data.tolist() == [2]
    assert counts(replay.stats()) == {"added": 3, "evicted": 2}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (jxr.prioritized(5), "only in hyperparameters"),
        (jxr.uniform(4), "only in hyperparameters"),
        (None, "only in hyperparameters"),
        (jxr.prioritized(4, max_uses=2), "max_uses=2"),
        (jxr.prioritized(4, alpha=np.ones(2)), r"buffer\.sampler\.alpha must be one number"),
    ],
)
def test_assigning_a_buffer_that_differs_in_more_than_hyperparameters_is_refused(other, message):
    replay = jxr.Stateful(jxr.prioritized(4), 0)
    with pytest.raises(ValueError, match=message):
        replay.buffer = other
    assert replay.buffer == jxr.prioritized(4)


@pytest.mark.parametrize(
    "empty",
    [
        lambda replay: replay.pop(4),
        lambda replay: replay.evict(lambda item: item >= 0),
        lambda replay: replay.set_version(9),
        lambda replay: setattr(replay, "state", replay.buffer.init(0)),
    ],
    ids=["pop", "evict", "staleness", "assignment"],
)
def test_sample_raises_whenever_the_buffer_is_empty(empty):
    replay = jxr.Stateful(jxr.uniform(4, max_staleness=1), 0)
    with pytest.raises(RuntimeError, match="Nothing can be sampled"):
        replay.sample(2)
    replay.add(7)
    assert all(replay.sample(2).valid.all() for _ in range(2))
    empty(replay)
    with pytest.raises(RuntimeError, match="Nothing can be sampled"):
        replay.sample(2)


@pytest.mark.parametrize(("alpha", "epsilon"), [(1, 0), (10, 1e-6)])
def test_sample_raises_once_updates_have_left_no_weight(alpha, epsilon):
    replay = jxr.Stateful(jxr.prioritized(4, alpha, epsilon), 0)
    replay.add(7)
    replay.update_priorities(replay.sample(2).ids, 0.0)
    with pytest.raises(RuntimeError, match="Nothing can be sampled"):
        replay.sample(2)


def test_sample_raises_once_an_open_episode_has_displaced_all_whole_windows():
    buffer = jxr.TrajectoryBuffer(4, view=jxr.NStep(3))
    replay = jxr.Stateful(buffer, jxr.Step(0, 0, 0.0, 0, False, False))
    replay.add(jxr.Step(0, 0, 0.0, 1, True, False))
    assert replay.sample(2).valid.all()
    replay.add(jxr.Step(5, 0, 0.0, 6, False, False))
    replay.add(jxr.Step(6, 0, 0.0, 7, False, False))
    with pytest.raises(RuntimeError, match="Nothing can be sampled"):
        replay.sample(2)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
        lambda: jax.transfer_guard("disallow"),
    ],
    ids=["nans", "infs", "transfers"],
)
def test_the_debugging_settings_of_jax_neither_raise_nor_harm_the_state(setting):
    replay, rows = jxr.Stateful(jxr.fifo(4), 0.0), np.float32([np.nan, np.inf])
    with setting():
        replay.add(rows)
        replay.offer(rows)
        batch = replay.pop(3)
    np.testing.assert_array_equal(batch.data, [np.nan, np.inf, np.nan])
    assert len(replay) == 1
