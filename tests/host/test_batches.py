"""`Stateful.batches`, and its thread."""

import itertools
import signal
import threading
import time

import jax
import numpy as np
import pytest
from helpers import bits

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "jaxreplay-prefetch"]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    assert not workers()


def holding(buffer, n, **options):
    replay = jxr.Stateful(buffer, 0, **options)
    replay.add(np.arange(n))
    return replay


@pytest.mark.parametrize("prefetch", [0, 2])
def test_they_are_the_draws_of_sample_and_lie_on_the_device(prefetch):
    one, other = (holding(jxr.uniform(50), 50, storage=s) for s in (jxr.HostStorage(), None))
    batches = list(itertools.islice(one.batches(4, prefetch=prefetch), 5))
    assert bits(batches) == bits([other.sample(4) for _ in range(5)])
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batches))


def test_no_more_than_prefetch_are_drawn_ahead():
    replay = holding(jxr.fifo(50), 50)
    for batch in replay.batches(1, how="pop", prefetch=3):
        while len(replay) > 46:
            time.sleep(0.01)
        time.sleep(0.1)
        assert (batch.data.tolist(), len(replay), len(workers())) == ([0], 46, 1)
        break


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(("how", "times"), [("pop", 1), ("take", 2)])
def test_they_wait_for_items_and_drain_the_buffer_after_close(how, times, prefetch):
    replay = jxr.Stateful(jxr.fifo(50, max_uses=2), 0, limit=jxr.RateLimit(1, min_size=5))

    def produce():
        for first in range(0, 30, 3):
            replay.add(np.arange(first, first + 3))
        replay.close()

    threading.Timer(0.1, produce).start()
    drawn = [batch.trim().data for batch in replay.batches(4, how=how, prefetch=prefetch)]
    assert sorted(np.concatenate(drawn)) == sorted(list(range(30)) * times)
    assert all(map(len, drawn))


@pytest.mark.parametrize("size", [0, 5])
def test_close_ends_draws_that_remove_nothing(size):
    replay = holding(jxr.uniform(8), size)
    threading.Timer(0.1, replay.close).start()
    assert all(batch.valid.all() for batch in replay.batches(2))


def test_an_error_in_the_thread_reaches_the_consumer():
    batches = holding(jxr.uniform(8), 5).batches(2, by=jxr.Weighted(lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_ctrl_c_ends_a_thread_that_is_waiting():
    replay, usual = jxr.Stateful(jxr.uniform(8), 0), signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            list(replay.batches(2))
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_sharded_batch_updates_priorities():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    replay = holding(jxr.prioritized(8, alpha=1, epsilon=0), 1, storage=jxr.HostStorage())
    for batch in itertools.islice(replay.batches(4, sharding=sharding), 2):
        assert {leaf.sharding for leaf in jax.tree.leaves(batch)} == {sharding}
        replay.update_priorities(batch.ids, batch.data + 3.0)
    assert replay.total_weight() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"how": "peek"}, "how must be"),
        ({"how": "take"}, "take goes by"),
        ({"prefetch": -1}, "prefetch must be"),
        ({"view": jxr.NStep()}, "view= is for"),
        ({"sharding": "gpu"}, "sharding must be"),
    ],
)
def test_a_mistake_is_named_before_the_loop_starts(options, message):
    with pytest.raises(ValueError, match=message):
        jxr.Stateful(jxr.uniform(8), 0).batches(2, **options)


def test_the_thread_keeps_64_bits_and_another_that_would_cut_them_is_refused():
    with jax.enable_x64(True):
        for storage in (None, jxr.HostStorage()):
            replay = jxr.Stateful(jxr.uniform(4), np.int64(0), storage=storage)
            replay.add(np.int64(2**40))
            assert next(replay.batches(1)).data.tolist() == [2**40]
            with jax.enable_x64(False), pytest.raises(ValueError, match="holds 64-bit numbers"):
                replay.sample(1)


def test_a_sharding_that_cannot_split_the_batch_is_refused_before_a_pop():
    replay, mesh = holding(jxr.fifo(8), 8), jax.make_mesh((2,), "x")
    with pytest.raises(ValueError, match="cannot split a batch of 3 rows"):
        replay.batches(3, how="pop", sharding=jax.NamedSharding(mesh, jax.P("x")))
    assert len(replay) == 8


def test_an_iterator_that_has_ended_does_not_keep_the_folder(tmp_path):
    batches = holding(jxr.uniform(8), 8, storage=jxr.DiskStorage(tmp_path)).batches(2)
    next(batches), batches.close()
    assert len(holding(jxr.uniform(8), 3, storage=jxr.DiskStorage(tmp_path))) == 3
