"""A case of each law in docs/laws.md, compiled with the settings that users get.

The other law suites skip most of the compiler's optimizations, to be quick. These cases run within
one compiled program where they can, since that is where it fuses and reorders the most.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, counts, held, keys

import jaxreplay as jxr

BUFFER = jxr.prioritized(4, alpha=1, epsilon=0)


@pytest.fixture(autouse=True)
def _with_all_optimizations():
    assert not jax.config.read("jax_disable_most_optimizations")


@jax.jit
def full_state():
    """Returns a state with the items 10 to 13, whose priorities are 1 to 4, and their ids."""
    items = jnp.arange(10, 14)
    state, receipt = BUFFER.offer(BUFFER.init(0), items, priority=jnp.arange(1.0, 5.0))
    return state, receipt.ids


def test_law_1_a_step_leaves_its_argument_alone_and_a_donated_store_stays_in_place():
    def step(buffer, state):
        state = buffer.add(state, jnp.arange(2))
        batch = buffer.sample(state, KEY, 2)
        return buffer.update_priorities(state, batch.ids, 7.0)

    state, _ = full_state()
    before = bits(state)
    assert held(BUFFER, jax.jit(step)(BUFFER, state)) == [12, 13, 0, 1]
    assert bits(state) == before

    large = jxr.prioritized(2**14)
    jxr.testing.assert_in_place(functools.partial(step, large), jax.eval_shape(large.init, 0))


def test_law_2_only_stored_items_with_weight_are_valid_and_other_rows_are_zeros():
    @jax.jit
    def sample_what_is_left():
        state, ids = full_state()
        state = BUFFER.evict(state, ids[:1])
        state = BUFFER.update_priorities(state, ids[1:2], 0.0)
        return BUFFER.sample(state, KEY, 4, replace=False)

    batch = sample_what_is_left()
    assert batch.valid.tolist() == [True, True, False, False]
    assert sorted(batch.data[:2].tolist()) == [12, 13]
    for field in (batch.data, batch.probability, batch.priority, batch.version):
        assert field[2:].tolist() == [0, 0]


def test_law_3_each_row_is_sampled_with_the_probability_that_it_reports_after_an_update():
    @jax.jit
    def update_and_sample(batch_keys):
        state, ids = full_state()
        state = BUFFER.update_priorities(state, ids[:1], 11.0)
        return jax.lax.map(lambda key: BUFFER.sample(state, key, 2), batch_keys)

    batches = update_and_sample(keys(20_000))
    weights = np.array([11, 2, 3, 4])
    number = np.asarray(batches.data) - 10
    assert_distributed(number[:, 0], weights)
    assert_distributed(number[:, 1], weights)
    np.testing.assert_allclose(batches.probability, weights[number] / 20, rtol=1e-6)


def test_law_4_a_slot_that_was_freed_is_filled_before_an_item_is_displaced():
    @jax.jit
    def free_two_and_add_two():
        state, ids = full_state()
        state = BUFFER.evict(state, ids[1:2])
        state, _ = BUFFER.pop(state, None, 1, by=jxr.Newest())
        return BUFFER.add(state, jnp.array([20, 21]))

    state = free_two_and_add_two()
    assert held(BUFFER, state) == [10, 12, 20, 21]
    assert int(BUFFER.stats(state).displaced) == 0


def test_law_5_a_batch_longer_than_the_capacity_equals_its_rows_added_one_at_a_time():
    buffer = jxr.top_k(3)
    items = jnp.array([1, 2, 1, 3, 4, 1, 5])
    priorities = jnp.array([1.0, 5.0, 9.0, 4.0, 2.0, 3.0, 0.0])

    def offer_row(state, row):
        state, receipt = buffer.offer(state, row[0], priority=row[1])
        return state, receipt.accepted[0]

    at_once, receipt = jax.jit(buffer.offer)(buffer.init(0), items, priority=priorities)
    one_by_one, accepted = jax.lax.scan(offer_row, buffer.init(0), (items, priorities))
    # The second 1 is a duplicate. Then 4 displaces the first, and the third 1 displaces 4.
    assert accepted.tolist() == [True, True, False, True, True, True, False]
    assert receipt.accepted.tolist() == accepted.tolist()
    assert held(buffer, at_once) == held(buffer, one_by_one) == [2, 3, 1]
    assert counts(buffer.stats(at_once)) == counts(buffer.stats(one_by_one))


def test_law_6_the_id_of_a_displaced_item_does_not_reach_the_new_item_in_its_slot():
    @jax.jit
    def displace_and_use_the_old_id():
        state, ids = full_state()
        state = BUFFER.add(state, 20, priority=5.0)
        state = BUFFER.update_priorities(state, ids[:1], 100.0)
        return BUFFER.evict(state, ids[:1])

    contents = BUFFER.contents(displace_and_use_the_old_id())
    assert contents.data.tolist() == [11, 12, 13, 20]
    assert contents.priority.tolist() == [2, 3, 4, 5]


def test_law_7_every_row_of_a_loop_is_accounted_for():
    buffer = jxr.fifo(4, max_staleness=0)

    def step(state, _):
        # The last row is stale. The others displace no item at first, then one, and then two.
        state = buffer.add(state, jnp.arange(4), version=jnp.array([0, 0, 0, -1]))
        state, _ = buffer.pop(state, None, 1)
        return state, None

    state, _ = jax.lax.scan(step, buffer.init(0), length=5)
    state = buffer.evict(state, lambda item: item == 2)
    expected = {"added": 15, "refused_stale": 5, "popped": 5, "displaced": 7, "evicted": 1}
    assert counts(buffer.stats(state)) == expected
    assert int(buffer.size(state)) == 2


def test_law_8_traced_bad_values_are_counted_and_change_nothing_else():
    @jax.jit
    def add_and_update(bad_priorities):
        state, ids = full_state()
        state = BUFFER.add(state, jnp.arange(3), priority=bad_priorities)
        state = BUFFER.add(state, jnp.uint32(2**31))
        return BUFFER.update_priorities(state, ids[:3], bad_priorities)

    state = add_and_update(jnp.array([jnp.nan, jnp.inf, -1.0]))
    assert bits(BUFFER.contents(state)) == bits(BUFFER.contents(full_state()[0]))
    assert counts(BUFFER.stats(state)) == {"added": 4, "refused_invalid": 4, "ignored_updates": 3}


def test_law_9_a_bad_shape_or_a_float_for_an_integer_fails_while_tracing():
    state = BUFFER.init({"obs": np.zeros(3, np.float32), "action": 0})
    add = jax.jit(BUFFER.add)
    with pytest.raises(ValueError, match=r'items\["obs"\] has shape \(1,\), but .* stores \(3,\)'):
        add(state, {"obs": jnp.zeros(1), "action": 0})
    with pytest.raises(ValueError, match=r'items\["action"\] has dtype float32, .* truncate'):
        add(state, {"obs": jnp.zeros(3), "action": jnp.float32(1.5)})
