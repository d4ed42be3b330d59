"""The job for which each preset exists, on cases worked by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, filled, held, keys

import jaxreplay as jxr


def test_a_queue_drops_its_oldest_and_gives_each_other_item_once():
    queue = jxr.fifo(4)
    state, first = queue.pop(filled(queue, range(6)), None, 3)
    state, second = queue.pop(queue.add(state, 6), None, 3)
    assert (first.trim().data.tolist(), second.trim().data.tolist()) == ([2, 3, 4], [5, 6])
    assert (queue.size(state), int(queue.stats(state).displaced)) == (0, 2)


def test_stale_rollouts_are_refused_and_evicted_in_any_order_of_arrival():
    buffer = jxr.versioned(8, max_staleness=5)
    state = buffer.set_version(buffer.init(0), 10)
    versions = np.array([9, 4, 5, 12, 6])
    state, receipt = buffer.offer(state, versions, version=versions)
    assert receipt.accepted.tolist() == [True, False, True, True, True]
    state = buffer.set_version(state, 11)
    assert held(buffer, state) == [9, 12, 6]
    assert (buffer.stats(state).refused_stale, buffer.stats(state).evicted) == (1, 1)


@pytest.mark.slow
def test_a_drained_pool_gives_every_item_once_with_its_fields_aligned():
    pool, number = jxr.shuffle(1000), np.arange(1000)
    state = pool.add(pool.init((0, np.zeros(2))), (number, np.stack([number, -number], axis=1)))
    state, batches = jax.lax.scan(
        lambda s, key: pool.pop(s, key, 64, partial=False), state, keys(17)
    )
    assert batches.valid.sum(axis=1).tolist() == [64] * 15 + [0, 0]
    last = pool.pop(state, KEY, 64)[1].trim()
    out, twins = (np.concatenate(pair) for pair in zip(batches.trim().data, last.data, strict=True))
    assert sorted(out) == list(number) != list(out)
    np.testing.assert_array_equal(twins, np.stack([out, -out], axis=1))


@pytest.mark.slow
def test_top_k_is_the_best_distinct_items_of_a_long_stream():
    rng = np.random.default_rng(0)
    score = rng.permutation(3000) - 2990.0
    stream = rng.integers(0, 3000, 10_000)
    best = jxr.top_k(100)
    state = filled(best, stream, priority=score[stream])
    expected = sorted(set(stream.tolist()), key=lambda item: -score[item])[:100]
    assert best.sample(state, None, 100, by=jxr.Highest()).data.tolist() == expected
    state, top = best.pop(state, None, 2, by=jxr.Highest())
    state, bottom = best.pop(state, None, 2, by=jxr.Lowest())
    assert (top.data.tolist(), bottom.data.tolist()) == (expected[:2], expected[:-3:-1])
    assert sorted(held(best, state)) == sorted(expected[2:-2])


def test_a_duplicate_is_ignored_whatever_its_score_but_an_item_pushed_out_may_come_back():
    best = jxr.top_k(2, unique=lambda item: item["code"])
    items = {"code": [1, 1, 2, 3, 1], "note": [10, 11, 12, 13, 14]}
    state, receipt = best.offer(
        best.init({"code": 0, "note": 0}), items, priority=[-5, 9, -4, -3, -2]
    )
    assert receipt.accepted.tolist() == [True, False, True, True, True]
    assert best.contents(state).data["note"].tolist() == [13, 14]
    assert best.find(state, keys=[1, 2]).data["note"].tolist() == [14, 0]


def test_uniqueness_is_bitwise():
    buffer = jxr.uniform(8, unique=True)
    values = np.array([0.0, -0.0, np.nan, np.nan, 1.0, 1 + 2.0**-23, 1.0])
    for dtype, close in ((np.float32, True), (np.complex64, True), (jnp.bfloat16, False)):
        _, receipt = buffer.offer(buffer.init(np.zeros((), dtype)), values)
        assert receipt.accepted.tolist() == [True, True, True, False, True, close, False]


def test_a_wheel_draws_by_weight_and_says_what_it_holds():
    wheel = jxr.roulette(4, unique=True)
    state, receipt = wheel.offer(wheel.init(0), [0, 1, 2, 1], priority=[1, 9, 0, 5])
    assert receipt.accepted.tolist() == [True, True, True, False]
    assert wheel.total_weight(state) == 10
    assert_distributed(wheel.sample(state, KEY, 100_000).data, [1, 9, 0])
    found = wheel.find(state, [1, 2, 7])
    assert (found.valid.tolist(), found.priority.tolist()) == ([True, True, False], [9, 0, 0])


@pytest.mark.parametrize("score", [1000.0, 1e6, -1e6])
def test_softmax_probabilities_hold_for_large_scores(score):
    wheel = jxr.roulette(100, temperature=0.1)
    state = filled(wheel, [0, 1], priority=[score, score + 0.125])
    batch = wheel.sample(state, KEY, 100_000)
    chances = np.array([1, math.exp(1.25)]) / (1 + math.exp(1.25))
    assert_distributed(batch.data, chances)
    np.testing.assert_allclose(batch.probability, chances[batch.data], rtol=1e-6)
    with pytest.raises(ValueError, match="has no total weight"):
        wheel.total_weight(state)


def test_a_wheel_never_draws_from_sums_made_at_another_temperature():
    warm, cold = jxr.roulette(100, temperature=1), jxr.roulette(100, temperature=0.5)
    state = filled(warm, [0, 1], priority=[0, 1])
    with pytest.raises(ValueError, match=r"filled at temperature 1.0, not 0.5.* by=Softmax"):
        cold.sample(state, KEY, 4)
    assert not jax.jit(lambda state: cold.sample(state, KEY, 4).valid.any())(state)
    batch = warm.sample(jax.jit(lambda state: cold.add(state, 2, priority=0))(state), KEY, 8)
    weights = np.exp([0, 1, 0])
    np.testing.assert_allclose(batch.probability, weights[batch.data] / weights.sum(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [1, 4, 24])
def test_a_reservoir_keeps_each_item_equally_often_however_the_stream_is_cut(cut):
    buffer = jxr.reservoir(2)

    def kept(key):
        def add(state, rows):
            return buffer.add(state, rows, key=key), None  # One key throughout is fine.

        state, _ = jax.lax.scan(add, buffer.init(0), jnp.arange(24).reshape(-1, cut))
        return buffer.contents(state).data

    older, newer = np.asarray(jax.jit(jax.vmap(kept))(keys(60_000))).T
    assert_distributed(older * 24 + newer, np.triu(np.ones((24, 24)), 1))


def test_a_presets_parts_can_be_overridden():
    assert jxr.fifo(3, overflow=jxr.Reject()) == jxr.shuffle(3, sampler=jxr.Oldest())
