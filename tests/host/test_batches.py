"""`Stateful.batches`, and its thread."""

import itertools
import signal
import threading

import jax
import numpy as np
import pytest
from helpers import bits
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay._backend.versions import enable_x64
from jaxreplay._storage import columns

pytestmark = pytest.mark.usefixtures("quick_compile")


def workers():
    return [
        thread for thread in threading.enumerate() if thread.name.startswith("jaxreplay-prefetch")
    ]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    assert not workers()


def holding(buffer, n, **options):
    replay = jxr.Stateful(buffer, 0, **options)
    replay.add(np.arange(n))
    return replay


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_are_the_draws_of_sample_and_lie_on_the_device(prefetch):
    one, other = (holding(jxr.uniform(50), 50, storage=s) for s in (jxr.HostStorage(), None))
    batches = list(itertools.islice(one.batches(4, prefetch=prefetch), 5))
    assert bits(batches) == bits([other.sample(4) for _ in range(5)])
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batches))


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()])
def test_a_sample_is_prefetch_draws_old(storage):
    replay, seen = holding(jxr.uniform(1), 1, storage=storage), []
    for step, batch in enumerate(itertools.islice(replay.batches(1, prefetch=3), 8), 1):
        seen += batch.data.tolist()
        replay.add(step)
    assert seen == [0, 0, 0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()])
def test_a_sample_never_holds_an_item_that_was_evicted(storage):
    replay = holding(jxr.uniform(8), 8, storage=storage)
    for least, batch in zip(range(8), replay.batches(16), strict=False):
        assert batch.data.min() >= least
        replay.evict(lambda item, least=least: item == least)


@pytest.mark.parametrize("how", ["pop", "take"])
def test_leaving_the_loop_and_entering_again_loses_no_item(how):
    replay, seen = holding(jxr.fifo(50, max_uses=1), 48), []
    replay.close()
    for _ in range(6):
        for batch in itertools.islice(replay.batches(4, how=how), 2):
            seen += batch.data.tolist()
            assert len(replay) == 48 - len(seen)
    assert seen == list(range(48))


def test_samples_that_were_only_drawn_ahead_spend_no_key_and_no_debt():
    looping, plain = (
        holding(jxr.uniform(50), 13, limit=jxr.RateLimit(1, 13, 12)) for _ in range(2)
    )
    drawn = [next(looping.batches(4)), next(looping.batches(4)), looping.sample(4, timeout=0)]
    assert bits(drawn) == bits([plain.sample(4) for _ in range(3)])
    with pytest.raises(TimeoutError):
        looping.sample(1, timeout=0)


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()])
@pytest.mark.parametrize("how", ["sample", "take", "pop"])
def test_a_checkpoint_inside_the_loop_resumes_with_the_next_batch(how, storage, tmp_path):
    replay, resumed = (holding(jxr.uniform(50, max_uses=2), n, storage=storage) for n in (32, 0))
    loop = replay.batches(4, how=how)
    next(loop), next(loop)
    replay.save(tmp_path)
    resumed.load(tmp_path)
    assert bits(next(resumed.batches(4, how=how))) == bits(next(loop))
    assert bits((resumed.contents(), resumed.stats())) == bits((replay.contents(), replay.stats()))
    loop.close()


def test_two_loops_and_other_draws_share_one_chain_of_keys():
    shared, plain = (holding(jxr.uniform(50), 50, storage=jxr.HostStorage()) for _ in range(2))
    one, other = shared.batches(4), shared.batches(4)
    drawn = [[next(one), next(other), shared.sample(4), next(one)] for _ in range(3)]
    assert bits(drawn) == bits([plain.sample(4) for _ in range(12)])
    one.close(), other.close()


def test_the_kind_of_key_is_the_one_that_the_buffer_was_made_with():
    with jax.default_prng_impl("rbg"):
        one, other = (holding(jxr.uniform(50), 50) for _ in range(2))
        expected = one.sample(4)
    assert bits(next(other.batches(4))) == bits(expected)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(("how", "times"), [("pop", 1), ("take", 2)])
def test_batches_wait_for_items_and_drain_the_buffer_after_close(how, times, prefetch):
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


def test_an_error_in_a_draw_reaches_the_consumer():
    batches = holding(jxr.uniform(8), 5).batches(2, by=jxr.Weighted(lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_an_error_in_the_thread_reaches_the_consumer(monkeypatch):
    def get(*args):
        return 1 / 0 if threading.current_thread() in workers() else usual(*args)

    usual = columns.MemoryColumn.get
    monkeypatch.setattr(columns.MemoryColumn, "get", get)
    batches = holding(jxr.uniform(8), 5, storage=jxr.HostStorage()).batches(2)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.usefixtures("without_gc")
def test_ctrl_c_ends_a_loop_that_is_waiting():
    replay, usual = jxr.Stateful(jxr.uniform(8), 0), signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            list(replay.batches(2))
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_sharded_batch_updates_priorities():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), P("data"))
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
def test_a_bad_argument_of_batches_is_named_before_the_loop_starts(options, message):
    with pytest.raises(ValueError, match=message):
        jxr.Stateful(jxr.uniform(8), 0).batches(2, **options)


def test_the_prefetch_thread_keeps_64_bits_and_a_thread_without_them_is_refused():
    with enable_x64(True):
        for storage in (None, jxr.HostStorage()):
            replay = jxr.Stateful(jxr.uniform(4), np.int64(0), storage=storage)
            replay.add(np.int64(2**40))
            assert next(replay.batches(1)).data.tolist() == [2**40]
            with enable_x64(False), pytest.raises(ValueError, match="holds 64-bit numbers"):
                replay.sample(1)


def test_a_sharding_that_cannot_split_the_batch_is_refused_before_a_pop():
    replay, mesh = holding(jxr.fifo(8), 8), jax.make_mesh((2,), "x")
    with pytest.raises(ValueError, match="cannot split a batch of 3 rows"):
        replay.batches(3, how="pop", sharding=jax.NamedSharding(mesh, P("x")))
    assert len(replay) == 8


def test_an_iterator_that_has_ended_does_not_keep_the_folder(tmp_path):
    batches = holding(jxr.uniform(8), 8, storage=jxr.DiskStorage(tmp_path)).batches(2)
    next(batches), batches.close()
    assert len(holding(jxr.uniform(8), 3, storage=jxr.DiskStorage(tmp_path))) == 3
