"""Statistical tests of law 3, and of the random numbers behind it."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, filled, keys

import jaxreplay as jxr
from jaxreplay._base import random

PRIORITIES = np.array([3, 0, 1, 7, 2, 5, 0.5, 4, 6, 1.5, 2.5], np.float32)
SAMPLERS = {
    "uniform": (jxr.Uniform(), np.ones(11)),
    "prioritized": (jxr.Prioritized(0.7, 0), PRIORITIES**0.7),
    "softmax": (jxr.Softmax(3.0), np.exp(PRIORITIES / 3)),
    "weighted": (
        jxr.Weighted(lambda priority, age, *_: priority + age),
        PRIORITIES + 10 - range(11),
    ),
}


def test_the_probabilities_test_notices_an_error_of_three_percent():
    drawn = np.random.default_rng(0).choice(2, 50_000, p=[0.515, 0.485])
    with pytest.raises(AssertionError):
        assert_distributed(drawn, [1, 1])


@pytest.fixture(params=SAMPLERS)
def case(request):
    """Items 0 to 10, in a buffer that has wrapped and has holes."""
    sampler, weights = SAMPLERS[request.param]
    buffer = jxr.Buffer(14, sampler=sampler)
    priority = np.r_[np.full(9, 50), PRIORITIES]
    state = buffer.evict(filled(buffer, range(-9, 11), priority=priority), lambda item: item < 0)
    return buffer, state, weights / weights.sum()


def test_each_row_has_the_probabilities_that_it_reports_and_rows_are_independent(case):
    buffer, state, chances = case
    batch = jax.vmap(lambda key: buffer.sample(state, key, 5))(keys(100_000))
    data = np.asarray(batch.data)
    np.testing.assert_allclose(batch.probability, chances[data], rtol=1e-5)
    for row in range(5):
        assert_distributed(data[:, row], chances)
    for one, other in itertools.combinations(range(5), 2):
        assert_distributed(data[:, one] * 11 + data[:, other], np.outer(chances, chances))


def test_draws_without_replacement_follow_one_another_from_what_is_left(case):
    buffer, state, chances = case
    batch = jax.vmap(lambda key: buffer.sample(state, key, 3, replace=False))(keys(100_000))
    data = np.asarray(batch.data)
    np.testing.assert_allclose(batch.probability, chances[data], rtol=1e-5)
    triples = np.zeros((11, 11, 11))
    for i, j, k in itertools.permutations(range(11), 3):
        triples[i, j, k] = (
            chances[i] * chances[j] / (1 - chances[i]) * chances[k] / (1 - chances[i] - chances[j])
        )
    assert_distributed(data @ [121, 11, 1], triples)


@pytest.mark.parametrize("name", SAMPLERS)
def test_by_draws_with_the_other_samplers_probabilities(name):
    sampler, weights = SAMPLERS[name]
    buffer = jxr.prioritized(12, alpha=2)
    state = filled(buffer, range(11), priority=PRIORITIES)
    assert_distributed(buffer.sample(state, KEY, 100_000, by=sampler).data, weights)


def test_every_order_of_a_whole_shuffle_is_equally_likely():
    buffer = jxr.shuffle(6)
    state = filled(buffer, range(6))
    orders = jax.vmap(lambda key: buffer.pop(state, key, 6)[1].data)(keys(72_000))
    number = {order: i for i, order in enumerate(itertools.permutations(range(6)))}
    assert_distributed([number[tuple(order)] for order in orders.tolist()], np.ones(720))


def test_a_long_weighted_draw_without_replacement_is_fair_to_its_last_row():
    buffer = jxr.prioritized(50, alpha=1, epsilon=0)
    state = filled(buffer, range(50), priority=np.r_[10.0 ** np.arange(36, -12, -1), 1e-20, 3e-20])
    data = jax.vmap(lambda key: buffer.sample(state, key, 50, replace=False).data)(keys(2000))
    assert (np.sort(data) == np.arange(50)).all()
    assert_distributed(data[:, -1] - 48, [3, 1])


@pytest.mark.slow
def test_softmax_is_right_among_what_is_left_below_a_far_higher_score():
    buffer = jxr.roulette(3, temperature=0.1)
    state = filled(buffer, range(3), priority=[0, 0.125, 1e6])
    batch = jax.vmap(lambda key: buffer.pop(state, key, 2)[1])(keys(20_000))
    assert (batch.data[:, 0] == 2).all()
    assert_distributed(batch.data[:, 1], [1, math.exp(1.25)])
    assert np.isfinite(batch.importance_weights(1.0)).all()


def test_uniform_integers_are_even_at_sizes_near_the_limit():
    # 2^32 = 5 * stop + stop / 3, so 32 bits alone would favour a third of the places by 20%.
    stop = 3 * 2**28
    place = np.asarray(random.integers(KEY, 300_000, jnp.int32(stop)))
    assert_distributed(place % 3, [1, 1, 1])
    assert_distributed(place // 2**28, [1, 1, 1])


@pytest.mark.parametrize("preset", [jxr.uniform, jxr.prioritized])
def test_a_batch_repeats_items_as_often_as_independent_draws_do(preset):
    buffer = preset(4096)
    state = filled(buffer, range(4096))
    data = np.sort(jax.vmap(lambda key: buffer.sample(state, key, 256).data)(keys(4000)))
    repeats = (np.diff(data) == 0).sum(axis=1)
    once, twice = (1 - 1 / 4096) ** 256, (1 - 2 / 4096) ** 256
    variance = 4096 * once + 4096 * 4095 * twice - (4096 * once) ** 2
    assert abs(repeats.mean() - (256 - 4096 * (1 - once))) < 5 * math.sqrt(variance / 4000)
    assert repeats.var() == pytest.approx(variance, rel=0.12)


def test_importance_weights_are_the_formula_with_zeros_on_invalid_rows():
    buffer = jxr.prioritized(4, alpha=1, epsilon=0)
    state = filled(buffer, range(3), priority=[1, 4, 16])
    batch = buffer.sample(state, KEY, 4, replace=False)
    expected = np.array([1, 0.5, 0.25])[batch.data[:3]]
    np.testing.assert_allclose(batch.importance_weights(0.5), [*expected, 0], rtol=1e-6)
    assert batch.importance_weights(0).tolist() == [1, 1, 1, 0]
