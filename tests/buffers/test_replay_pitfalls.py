"""Buffers have none of the faults that users report of other replay libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, SIGNIFICANCE, assert_distributed, filled, held, keys
from scipy import stats

import jaxreplay as jxr


def test_a_huge_priority_leaves_no_trace_once_it_is_gone():
    buffer = jxr.prioritized(4, alpha=1, epsilon=0)
    state, receipt = buffer.offer(buffer.init(0), jnp.arange(4), priority=1.0)
    state = buffer.update_priorities(state, receipt.ids[:1], 1e8)
    state = buffer.update_priorities(state, receipt.ids[:1], 1.0)
    batch = buffer.sample(state, KEY, 40_000)
    assert set(batch.probability.tolist()) == {0.25}
    assert_distributed(batch.data, [1, 1, 1, 1])


@pytest.mark.slow
def test_the_tree_does_not_drift_over_100_000_rounds():
    capacity, rounds = 1000, 100_000
    buffer = jxr.prioritized(capacity, alpha=1, epsilon=0)
    rng = np.random.default_rng(0)
    priorities = 10 ** rng.uniform(-6, 6, (rounds, 9)) * (rng.random((rounds, 9)) > 0.1)
    priorities[0] = 1

    # Item t comes in round t. `truth` is the priority of the item in each place of a plain ring.
    def one_round(carry, inputs):
        (state, truth), (t, key, new) = carry, inputs
        state = buffer.add(state, t, priority=new[0])
        truth = truth.at[t % capacity].set(new[0])
        batch = buffer.sample(state, key, 8)
        place = batch.data % capacity
        stored = (batch.data <= t) & (batch.data > t - capacity)
        right = jnp.where(truth.any(), batch.valid & stored & (truth[place] > 0), ~batch.valid)
        state = buffer.update_priorities(state, batch.ids, new[1:])
        place = jnp.where(batch.valid, place, capacity)
        truth = truth.at[place].set(0, mode="drop").at[place].max(new[1:], mode="drop")
        return (state, truth), right.all()

    inputs = (jnp.arange(rounds), keys(rounds), priorities.astype(np.float32))
    (state, truth), right = jax.lax.scan(one_round, (buffer.init(0), jnp.zeros(capacity)), inputs)
    assert right.all()
    truth = np.asarray(truth, np.float64)
    batch = buffer.sample(state, KEY, 1_000_000)
    assert_distributed(batch.data % capacity, truth)
    np.testing.assert_allclose(batch.probability, truth[batch.data % capacity] / truth.sum(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_every_one_of_a_million_items_is_in_reach_with_its_own_probabilities(weighted):
    capacity = 2**20
    # Uneven weights, as with even ones a single float32 happens to divide up exactly.
    weights = np.random.default_rng(0).uniform(1, 2, capacity) if weighted else np.ones(capacity)
    buffer = jxr.prioritized(capacity, alpha=1, epsilon=0) if weighted else jxr.uniform(capacity)
    state = filled(buffer, np.arange(capacity), priority=weights)
    seen = sum(
        np.bincount(buffer.sample(state, key, capacity).data, minlength=capacity)
        for key in keys(48)
    )
    assert seen.min() > 0  # Each is expected 32 times or more.
    expected = weights / weights.sum() * seen.sum()
    assert SIGNIFICANCE < stats.chisquare(seen, expected).pvalue < 1 - SIGNIFICANCE


def test_late_priority_update_leaves_the_new_items_alone():
    buffer = jxr.prioritized(2)
    state = filled(buffer, [0, 1], priority=1.0)
    old = buffer.sample(state, KEY, 8).ids
    state = buffer.add(state, jnp.array([2, 3]), priority=[2.0, 3.0])
    updated = buffer.update_priorities(state, old, 100.0)
    assert buffer.contents(updated).priority.tolist() == [2, 3]
    jax.tree.map(np.testing.assert_array_equal, updated, state)


@pytest.mark.parametrize(("largest", "alpha", "weight"), [(16, 0.5, 4), (2.9, 1, 2.9)])
def test_a_new_item_gets_the_largest_priority_with_alpha_applied_once(largest, alpha, weight):
    buffer = jxr.prioritized(4, alpha=alpha, epsilon=0)
    state, receipt = buffer.offer(buffer.init(0), 0)
    state = buffer.update_priorities(state, receipt.ids, largest)
    state = buffer.add(buffer.update_priorities(state, receipt.ids, 0), 1)
    assert buffer.contents(state).priority[1] == np.float32(largest)
    assert buffer.total_weight(state) == np.float32(weight)


@pytest.mark.parametrize("preset", [jxr.uniform, jxr.prioritized])
def test_a_batch_that_crosses_the_end_or_exceeds_the_capacity_keeps_the_latest(preset):
    buffer = preset(5)
    assert held(buffer, buffer.add(filled(buffer, [0, 1, 2]), np.arange(3, 6))) == [1, 2, 3, 4, 5]
    assert held(buffer, filled(buffer, range(12))) == [7, 8, 9, 10, 11]


@pytest.mark.parametrize("replace", [True, False])
def test_nothing_to_draw_gives_no_valid_row(replace):
    uniform, wheel = jxr.uniform(4), jxr.prioritized(4, epsilon=0)
    weightless = filled(wheel, [1, 2], priority=0)
    for buffer, state in ((uniform, uniform.init(0)), (wheel, wheel.init(0)), (wheel, weightless)):
        batch = buffer.sample(state, KEY, 3, replace=replace)
        assert not buffer.can_sample(state)
        for field in (batch.valid, batch.data, batch.probability, batch.importance_weights(0.4)):
            assert field.tolist() == [0, 0, 0]


def test_the_buffer_carries_on_after_a_nan_update():
    buffer = jxr.prioritized(2, alpha=1, epsilon=0)
    state, receipt = buffer.offer(buffer.init(0), jnp.arange(2), priority=1.0)
    state = buffer.update_priorities(state, receipt.ids, jnp.array([jnp.nan, 3.0]))
    assert int(buffer.stats(state).ignored_updates) == 1
    assert_distributed(buffer.sample(state, KEY, 40_000).data, [1, 3])
    assert buffer.contents(buffer.add(state, 2)).priority.tolist() == [3, 3]


def test_a_wrong_shape_or_too_large_an_integer_names_the_field():
    buffer = jxr.uniform(4)
    state = buffer.init({"obs": np.zeros(3), "step": np.int32(0)})
    with pytest.raises(ValueError, match=r'items\["obs"\] has shape \(2, 1\), but .* \(3,\)'):
        buffer.add(state, {"obs": np.zeros((2, 1)), "step": 0})
    with pytest.raises(ValueError, match=r'items\["step"\] is 2147483653, .* int32'):
        buffer.add(state, {"obs": np.zeros(3), "step": np.int64(2**31 + 5)})


@pytest.mark.parametrize("buffer", [jxr.uniform(4), jxr.prioritized(4), jxr.top_k(4)], ids=repr)
def test_an_example_that_holds_one_array_twice_can_be_donated(buffer):
    obs = jnp.ones(3)
    item = {"obs": obs, "next_obs": obs}
    state = buffer.init(item)
    added = jax.jit(buffer.add, donate_argnums=0)(state, item, priority=1.0)
    assert state.store.arrays[0].is_deleted()
    assert buffer.contents(added).trim().data["next_obs"].tolist() == [[1, 1, 1]]


def test_a_large_buffer_with_holes_draws_no_evicted_item_and_refills_the_holes():
    buffer = jxr.uniform(2**16)
    state = buffer.evict(filled(buffer, np.arange(2**16)), lambda item: item % 3 > 0)
    state = buffer.add(state, -3 * jnp.arange(1, 1001))
    drawn = np.asarray(buffer.sample(state, KEY, 1000).data)
    assert (drawn % 3 == 0).all()
    assert drawn.min() < 0 < 60_000 < drawn.max()
    assert int(buffer.stats(state).displaced) == 0
