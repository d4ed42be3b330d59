"""A `Stateful` of a `Mixed`."""

import pickle

import jax
import numpy as np
import pytest
from helpers import bits, counts

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

MIXED = jxr.Mixed([jxr.prioritized(8), jxr.uniform(6)], shares=[3, 1])
STEP = jxr.Step(0, 0, 0.0, 0, False, False)


def filled(**options):
    replay = jxr.Stateful(MIXED, (0, 0), **options)
    replay.add(np.arange(5))
    replay.add(np.arange(100, 104), source=1)
    return replay


@pytest.mark.parametrize(
    "storage",
    [
        lambda _: None,
        lambda folder: (None, jxr.DiskStorage(folder)),
        pytest.param(lambda _: jxr.HostStorage(), marks=pytest.mark.slow),
    ],
    ids=["device", "device and disk", "host"],
)
def test_a_stateful_mix_gives_the_batches_of_the_pure_mix_on_any_storages(storage, tmp_path):
    replay, key = filled(storage=storage(tmp_path)), jax.random.key(0)
    states = MIXED.add(tuple(buffer.init(0) for buffer in MIXED.buffers), np.arange(5))
    states = MIXED.add(states, np.arange(100, 104), source=1)
    for turn in range(5):
        key, draw_key = jax.random.split(key)
        batch, expected = replay.sample((2, 4)), MIXED.sample(states, draw_key, (2, 4))
        assert bits(batch) == bits(expected)
        assert batch.source.sum(axis=1).tolist() == [1, 1]
        replay.update_priorities(batch.ids, batch.data + 1.0)
        replay.add(200 + turn, source=1)
        states = MIXED.update_priorities(states, batch.ids, batch.data + 1.0)
        states = MIXED.add(states, 200 + turn, source=1)
    batch = replay.sample((2, 4))
    replay.update_items(batch.ids, -batch.data)
    states = MIXED.update_items(states, batch.ids, -batch.data)
    assert replay.get(batch.ids[0]).data.tolist() == (-batch.data[0]).tolist()
    for source, buffer in enumerate(MIXED.buffers):
        assert bits(replay.contents(source=source).data) == bits(
            buffer.contents(states[source]).data
        )


def test_a_receipt_names_items_of_the_mix_and_counts_are_by_source_or_in_all():
    replay = filled()
    receipt = replay.offer(7, source=1)
    assert replay.get(receipt.ids).data.tolist() == [7]
    assert (len(replay), replay.size(source=0), replay.total_weight(source=1)) == (10, 5, 5)
    assert (replay.can_sample(6), replay.can_sample(6, source=1)) == (True, False)
    assert (counts(replay.stats()), replay.stats(source=1).added) == ({"added": 10}, 5)


def test_end_episodes_reaches_only_its_source():
    buffer = jxr.TrajectoryBuffer(20, view=jxr.NStep(3))
    replay = jxr.Stateful(
        jxr.Mixed([buffer, buffer]), (STEP, STEP), storage=(None, jxr.HostStorage())
    )
    for source in (0, 1):
        replay.add(jxr.Step(source, 0, 1.0, 5, False, False), source=source)
    with pytest.raises(RuntimeError, match="Nothing can be sampled"):
        replay.sample(4)
    replay.end_episodes(source=1)
    assert replay.sample(4).data.obs.tolist() == [1] * 4


def test_a_limit_counts_the_adds_to_every_source():
    replay = filled(limit=jxr.RateLimit(1, min_size=10, slack=8))
    with pytest.raises(TimeoutError):
        replay.sample(4, timeout=0)
    replay.add(104, source=1)
    assert replay.sample(4, timeout=0).valid.all()


def test_a_stateful_mix_resumes_with_its_annealed_shares_and_from_the_pure_checkpoint(tmp_path):
    replay = filled(storage=(jxr.HostStorage(), None))
    replay.buffer = jxr.Mixed([jxr.prioritized(8, alpha=1), jxr.uniform(6)], shares=[1, 3])
    replay.save(tmp_path / "owned")
    jxr.save(tmp_path / "pure", replay.buffer, replay.state)
    copy, loaded, from_pure = pickle.loads(pickle.dumps(replay)), filled(), filled()
    loaded.load(tmp_path / "owned")
    from_pure.load(tmp_path / "pure")
    batch = replay.sample(4)
    assert batch.source.sum() == 3
    assert bits(copy.sample(4)) == bits(loaded.sample(4)) == bits(batch)
    assert (from_pure.buffer.buffers[0].sampler.alpha, len(from_pure)) == (1, 9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: jxr.Stateful(MIXED, 0), ValueError, "one for each of its 2 buffers"),
        (lambda _: filled(storage=jxr.DiskStorage("x")), ValueError, "storage or None for each"),
        (lambda _: filled(storage=(None,)), ValueError, "storage or None for each"),
        (lambda _: filled(storage=[jxr.DiskStorage("x")] * 2), ValueError, "a folder of its own"),
        (lambda _: jxr.Stateful(MIXED, (0, 0.0)), ValueError, "rows of one structure"),
        (lambda _: jxr.Stateful(jxr.fifo(1), 0).add(1, source=1), ValueError, "only a Mixed"),
        (lambda replay: replay.add(1, source=2), ValueError, "source must be at most 1"),
        (lambda replay: replay.add(1, source=True), ValueError, "source must be an integer"),
        (lambda replay: replay.sample(1, replace=False), ValueError, "with replacement"),
        (lambda replay: replay.pop(1), TypeError, "A Mixed has no pop"),
        (lambda replay: replay.take(1), TypeError, "A Mixed has no take"),
        (lambda replay: replay.evict(bool), TypeError, "A Mixed has no evict"),
        (lambda replay: replay.find(1), TypeError, "A Mixed has no find"),
        (lambda replay: replay.contents(), TypeError, "Pass source="),
    ],
)
def test_a_mistake_with_a_mix_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(filled())
