"""A `Stateful` that is saved, pickled or copied goes on as it would have."""

import copy
import json
import pickle
import signal
import threading
import tracemalloc

import jax
import numpy as np
import pytest
from helpers import bits, counts, held

import jaxreplay as jxr
from jaxreplay._storage import storage
from jaxreplay.saving import _arrays, _checkpoint

pytestmark = pytest.mark.usefixtures("quick_compile")

BUFFER, EXAMPLE = jxr.prioritized(30), {"frame": np.zeros(300, np.uint8), "reward": 0.0}


@pytest.fixture
def storages(tmp_path_factory, monkeypatch):
    for module in (storage, _arrays):
        monkeypatch.setattr(module, "HOST_BLOCK_BYTES", 2500)
    disk = jxr.DiskStorage(tmp_path_factory.mktemp("rows"))
    return [None, jxr.HostStorage(), jxr.HostStorage(compress=True), disk]


def go_on(replay, seed=0):
    rng, batches = np.random.default_rng(seed), []
    for _ in range(5):
        rows = {"frame": rng.integers(9, size=(8, 300)), "reward": rng.random(8)}
        replay.add(rows, timeout=0)
        batches.append(replay.sample(8, timeout=0))
        replay.update_priorities(batches[-1].ids, batches[-1].data["reward"])
    return bits((batches, replay.stats()))


def test_any_storage_goes_on_from_what_any_other_saved(storages, tmp_path):
    for saver in storages:
        replay = jxr.Stateful(BUFFER, EXAMPLE, seed=3, storage=saver)
        go_on(replay)
        replay.save(tmp_path, extras={"step": 7})
        assert bits(jxr.load(tmp_path, BUFFER, EXAMPLE)) == bits(replay.state)
        expected = go_on(replay, 1)
        for loader in storages:
            replay = None  # Which frees the folder.
            replay = jxr.Stateful(BUFFER, EXAMPLE, storage=loader)
            go_on(replay, 2)
            replay.load(tmp_path)
            assert go_on(replay, 1) == expected
        del replay
    assert jxr.saving.load_extras(tmp_path, {"step": 0}) == {"step": 7}


def test_stateful_loads_what_save_wrote_with_the_saved_hyperparameters(storages, tmp_path):
    saver = jxr.Bucketed(jxr.roulette(4, temperature=0.01, unique=True, max_staleness=3), 2)
    jxr.save(tmp_path, saver, saver.add(saver.init(0), [1, 2], priority=[0, 1], bucket=1))
    for place in storages:
        other = jxr.Bucketed(jxr.roulette(4, temperature=5.0, unique=True), 2)
        replay = jxr.Stateful(other, 0, storage=place)
        replay.load(tmp_path)
        assert (replay.buffer, replay.sample(9, bucket=1).data.tolist()) == (saver, [2] * 9)
        assert replay.find([2, 3], bucket=1).valid.tolist() == [True, False]


def test_a_views_hyperparameters_and_the_limits_counts_are_saved(tmp_path):
    def make(**annealed):
        buffer = jxr.TrajectoryBuffer(20, view=jxr.NStep(2, **annealed))
        return jxr.Stateful(buffer, jxr.Step(0, 0, 0.0, 0, False, False), limit=jxr.RateLimit(2))

    saved, loaded = make(gamma=0.5, horizon=1), make()
    saved.add(jxr.Step(0, 0, 1.0, 1, False, True)), saved.sample(2)
    saved.save(tmp_path), loaded.load(tmp_path)
    with pytest.raises(TimeoutError):
        loaded.sample(1, timeout=0)
    assert loaded.buffer.view == jxr.NStep(2, 0.5, horizon=1)


def test_a_checkpoint_with_no_seed_key_goes_on_with_the_same_draws():
    replay, loaded = (jxr.Stateful(BUFFER, EXAMPLE, seed=seed) for seed in (3, 4))
    go_on(replay)
    saved = replay.__getstate__()
    about = json.loads(saved["arrays"]["about"])
    del about["stateful"]["seed_key"]
    saved["arrays"]["about"] = json.dumps(about)
    loaded.__setstate__(saved)
    assert go_on(loaded, 1) == go_on(replay, 1)


@pytest.mark.parametrize("fault", ["was altered", "capacity=31", "stack of", "max_uses=2"])
def test_a_checkpoint_that_cannot_be_used_overwrites_nothing(fault, tmp_path):
    buffer = jxr.prioritized(30 + ("31" in fault), 0.1, max_uses=2 if "uses" in fault else None)
    stack = jax.vmap(lambda: buffer.init(EXAMPLE), axis_size=2)()
    jxr.save(tmp_path, buffer, stack if "stack" in fault else buffer.init(EXAMPLE))
    if fault == "was altered":
        file = max(tmp_path.glob("arrays-*/*store*/c/*/*"), key=lambda file: file.stat().st_size)
        file.write_bytes(b"x" + file.read_bytes()[1:])
    replay, twin = (jxr.Stateful(BUFFER, EXAMPLE, storage=jxr.HostStorage()) for _ in range(2))
    go_on(replay), go_on(twin)
    with pytest.raises(ValueError, match=fault):
        replay.load(tmp_path)
    assert (replay.buffer, go_on(replay)) == (BUFFER, go_on(twin))


def test_a_load_that_fails_midway_leaves_the_buffer_empty_and_usable(
    storages, tmp_path, monkeypatch
):
    def load(source, *args):
        if source.shape[1:] == (300,) and next(blocks):
            raise OSError("The disk failed.")
        return usual(source, *args)

    usual = _arrays.load
    monkeypatch.setattr(_arrays, "load", load)
    for place in storages:
        replay, blocks = jxr.Stateful(BUFFER, EXAMPLE, storage=place), iter(range(2))
        go_on(replay), replay.save(tmp_path)
        with pytest.raises(OSError, match="The disk failed"):
            replay.load(tmp_path)
        assert counts(replay.stats()) == {}
        go_on(replay)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_gives_the_same_batches_and_shares_nothing_with_the_original(clone, storages):
    for place in storages[:-1]:
        replay = jxr.Stateful(BUFFER, EXAMPLE, storage=place, limit=jxr.RateLimit(1))
        go_on(replay)
        twin = clone(replay)
        assert go_on(replay, 1) == go_on(twin, 1)
    with pytest.raises(TypeError, match="Use save"):
        clone(jxr.Stateful(BUFFER, EXAMPLE, storage=storages[-1]))


def test_neither_a_save_nor_a_journal_holds_the_whole_store_again(tmp_path, monkeypatch):
    for module in (storage, _arrays, jxr.saving._history):
        monkeypatch.setattr(module, "HOST_BLOCK_BYTES", 2**19)
    buffer, rows = jxr.fifo(1000), np.arange(1000)[:, None] + np.zeros(4000, np.int32)
    replay = jxr.Stateful(buffer, rows[0], storage=jxr.HostStorage())
    replay.add(rows)
    state = replay.state

    def everything(name):
        replay.save(tmp_path / "saved"), replay.load(tmp_path / "saved")
        with jxr.Journal(tmp_path / name) as journal:
            journal.append(buffer, state)
        with jxr.Journal(tmp_path / name) as journal:
            return journal.restore(buffer, rows[0])

    assert held(buffer, everything("first")) == rows.tolist()
    tracemalloc.start()
    everything("second")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.size * 4 / 2


@pytest.mark.parametrize("other", [(8, 1, 20), (1, 25, 20)])
def test_the_counts_of_another_limit_are_no_debt_under_this_one(other, tmp_path):
    replay = jxr.Stateful(BUFFER, EXAMPLE, limit=jxr.RateLimit(1, 1, 20))
    go_on(replay)
    replay.save(tmp_path)
    replay = jxr.Stateful(BUFFER, EXAMPLE, limit=jxr.RateLimit(*other))
    replay.load(tmp_path)
    replay.sample(20, timeout=0)
    with pytest.raises(TimeoutError):
        replay.sample(1, timeout=0)


def test_threads_may_save_and_load_one_path_at_once(tmp_path):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    replay.add([1, 2]), replay.save(tmp_path)

    def often(call):
        for _ in range(20):
            call(tmp_path)

    threads = [
        threading.Thread(target=often, args=[call], daemon=True)
        for call in (replay.save, replay.load)
    ]
    [thread.start() for thread in threads], [thread.join(60) for thread in threads]
    assert not any(thread.is_alive() for thread in threads)
    assert replay.pop(2).data.tolist() == [1, 2]


def test_a_handler_that_saves_during_a_save_runs_after_it(tmp_path, monkeypatch):
    replay, write = jxr.Stateful(jxr.fifo(8), 0), _checkpoint.write
    events = []

    def signalled(*args):
        if not events:
            signal.raise_signal(signal.SIGTERM)
        write(*args)
        events.append("saved")

    def handler(*_):
        events.append("handler")
        replay.save(tmp_path)

    monkeypatch.setattr(_checkpoint, "write", signalled)
    usual = signal.signal(signal.SIGTERM, handler)
    try:
        replay.save(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert events == ["saved", "handler", "saved"]


def test_a_state_that_cannot_be_read_is_refused_before_anything_is_overwritten():
    replay = jxr.Stateful(jxr.fifo(8), 0, storage=jxr.HostStorage())
    replay.add([1, 2])
    whole, donated = replay.state, replay.state
    jax.tree.leaves(donated)[-1].delete()
    with pytest.raises(RuntimeError, match="deleted"):
        replay.state = donated
    for assign in (
        lambda s: setattr(replay, "state", s),
        lambda _: setattr(replay, "state", whole),
    ):
        with pytest.raises(ValueError, match="traced code"):
            jax.jit(assign)(whole)
    assert replay.pop(2).data.tolist() == [1, 2]
