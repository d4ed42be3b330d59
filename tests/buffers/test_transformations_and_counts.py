"""What the law suite cannot reach: transformations, huge counts, sizes and reprs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import types
from helpers import KEY, compilations, filled, held, keys

import jaxreplay as jxr
from jaxreplay._backend.versions import enable_x64
from jaxreplay._base.count import Count
from jaxreplay._base.stats import increment

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_equal_buffers_share_one_trace_whatever_their_hyperparameters():
    def cycle(buffer):
        state = buffer.add(buffer.init(0.0), np.ones(3), priority=2)
        batch = buffer.sample(state, KEY, 5)
        return buffer.update_priorities(state, batch.ids, batch.data)

    assert jxr.prioritized(37) == jxr.prioritized(37) != jxr.prioritized(37, alpha=1)
    with compilations() as first:
        cycle(jxr.prioritized(37))
    with compilations() as later:
        cycle(jxr.prioritized(37))
        cycle(jxr.prioritized(37, alpha=1, epsilon=0))
    assert first
    assert not later


def test_hyperparameters_are_leaves_so_a_sweep_is_a_vmap():
    def total(buffer):
        return buffer.total_weight(filled(buffer, [0, 1], priority=[9, 16]))

    alphas = jnp.array([0, 0.5, 1])
    stacked = jxr.prioritized(2, alpha=alphas, epsilon=jnp.zeros(3))
    assert jax.vmap(total)(stacked).tolist() == [2, 7, 25]
    assert jax.vmap(lambda a: total(jxr.prioritized(2, a, 0)))(alphas).tolist() == [2, 7, 25]

    def kept(max_staleness):
        buffer = jxr.versioned(4, max_staleness)
        return buffer.size(buffer.set_version(filled(buffer, range(4), version=np.arange(4)), 3))

    assert jax.vmap(kept)(jnp.array([0, 2])).tolist() == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "buffer",
    [jxr.prioritized(6, unique=True, max_staleness=1), jxr.roulette(6, 2.0), jxr.reservoir(6)],
    ids=repr,
)
def test_a_mapped_scan_gives_what_direct_calls_give(buffer):
    def step(state, inputs):
        key, items, mask, version = inputs
        state = buffer.set_version(state, version)
        state = buffer.add(state, items, mask=mask, priority=items % 4, key=key)
        batch = buffer.sample(state, key, 3)
        state = buffer.update_priorities(state, batch.ids, batch.data % 3)
        state = buffer.evict(state, lambda item: item == items[0])
        return buffer.pop(state, key, 2)

    rng = np.random.default_rng(0)
    shape = (2, 8, 5)
    inputs = (
        keys((2, 8)),
        rng.integers(0, 15, shape),
        rng.random(shape) < 0.8,
        np.tile(range(8), (2, 1)),
    )
    states, popped = jax.vmap(lambda x: jax.lax.scan(step, buffer.init(0), x))(inputs)
    for i in range(2):
        state = buffer.init(0)
        for t in range(8):
            state, batch = step(state, [field[i, t] for field in inputs])
            assert batch.data.tolist() == popped.data[i, t].tolist()
        for mapped, direct in zip(jax.tree.leaves(states), jax.tree.leaves(state), strict=True):
            np.testing.assert_allclose(mapped[i], direct, rtol=1e-6)


def test_a_predicate_sees_what_it_closes_over_now():
    buffer, limits = jxr.uniform(4), [1]
    state = filled(buffer, range(4))

    def low(item):
        return item < limits[0]

    assert held(buffer, buffer.evict(state, low)) == [1, 2, 3]
    limits[0] = 3
    assert held(buffer, buffer.evict(state, low)) == [3]


def test_the_ids_of_contents_with_a_mask_evict_by_priority():
    buffer = jxr.uniform(5)
    state = filled(buffer, range(4), priority=[5, -1, 7, 0])
    everything = buffer.contents(state)
    assert held(buffer, buffer.evict(state, everything.ids, mask=everything.priority < 1)) == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [jxr.prioritized(3), jxr.top_k(3), jxr.reservoir(3)], ids=repr)
def test_an_empty_batch_does_nothing_and_a_draw_may_exceed_the_capacity(buffer):
    state = filled(buffer, [4, 5], priority=1.0, key=KEY)
    same, receipt = buffer.offer(state, [], priority=[], key=KEY)
    same = buffer.update_priorities(same, receipt.ids, [])
    jax.tree.map(np.testing.assert_array_equal, same, state)
    state, batch = buffer.pop(state, KEY, 7)
    assert batch.valid.tolist() == [True] * 2 + [False] * 5
    assert (sorted(batch.data[:2].tolist()), buffer.size(state)) == ([4, 5], 0)


def skip_ahead(state, n):
    """As if `n` more items had come and been displaced."""
    counts = state.index.table.counts
    for part in (n // 2, n - n // 2):
        counts = increment(counts, added=jnp.uint32(part), displaced=jnp.uint32(part))
    table = dataclasses.replace(state.index.table, counts=counts)
    return dataclasses.replace(state, index=state.index.replace(table=table))


@pytest.mark.parametrize("overflow", [jxr.DropOldest(), jxr.DropLowest()], ids=repr)
def test_counts_order_and_ages_hold_across_2_to_the_32_adds(overflow):
    buffer = jxr.Buffer(4, overflow=overflow)
    state = buffer.add(skip_ahead(buffer.init(0), 2**32 - 3), np.arange(4), priority=1)
    state = buffer.add(state, 4, priority=2)
    stats = buffer.stats(state)
    assert int(stats.added) == 2**32 + 2
    assert stats.added == stats.displaced + buffer.size(state)
    assert held(buffer, state) == [1, 2, 3, 4]
    by_age = jxr.Weighted(lambda priority, age, version, valid: age == 3)
    assert buffer.sample(state, KEY, 1, by=by_age).data.tolist() == [1]


def test_an_id_does_not_name_the_item_added_2_to_the_32_later():
    buffer = jxr.uniform(1)
    state, first = buffer.offer(buffer.init(0), 7)
    state, second = buffer.offer(skip_ahead(state, 2**32 - 1), 8)
    assert not buffer.get(state, first.ids).valid[0]
    assert buffer.get(state, second.ids).data.tolist() == [8]


@pytest.mark.parametrize("one", [0, 5, 2**32 - 1, 2**32, 2**40 + 3])
@pytest.mark.parametrize("other", [5, 2**32, 2**33 - 1])
def test_counts_behave_as_python_integers(one, other):
    def operations(a, b):
        return [a + b, (a + b) - b, a == b, a != b, a < b, a <= b, a > b, a >= b]

    assert list(map(int, operations(Count.of(one), other))) == operations(one, other)
    assert Count.of(one).astype(jnp.float32) == np.float32(one)
    assert Count.of(one).astype(jnp.int32) == min(one, 2**31 - 1)


def test_a_count_formats_and_computes_as_an_integer_on_the_host():
    def uses(n):
        numbers = [n / 2, 3 / n, n / n, n * 3, 0.5 * n, n // 7, n % 7, 2**41 - n, n + 0.5, n + -1]
        return [*numbers, f"{n:,}", f"{n:>16d}", f"{n}", range(n), n > 1e6, n >= -1, n != 0.5]

    assert uses(Count.of(2**40 + 1)) == uses(2**40 + 1)
    assert jax.jit(lambda count: count / 4)(Count.of(2**40)) == 2.0**38
    with pytest.raises(TypeError, match="cannot do this exactly"):
        jax.jit(lambda count: count % 7)(Count.of(1))


def test_mapped_stats_read_as_an_array():
    buffer = jxr.uniform(2)
    states = jax.vmap(lambda mask: filled(buffer, range(3), mask=mask))(jnp.tri(3, dtype=bool))
    assert np.asarray(jax.vmap(buffer.stats)(states).added).tolist() == [1, 2, 3]


def test_results_outlive_the_donation_of_their_state():
    buffer = jxr.prioritized(4)
    state = filled(buffer, [1, 2], priority=1.0)
    size, total, later = (
        buffer.size(state),
        buffer.total_weight(state),
        buffer.set_version(state, 1),
    )
    jax.jit(buffer.add, donate_argnums=0)(state, 3)
    assert (size, round(float(total)), held(buffer, later)) == (2, 2, [1, 2])


def test_64_bit_mode_keeps_64_bit_items_and_the_types_of_the_state():
    with enable_x64(True):
        buffer = jxr.roulette(3, unique=True, max_staleness=1)
        empty = buffer.init(0)
        state = buffer.add(empty, jnp.array([1, 1 + 2**40]), priority=jnp.array([0.0, 2.0]))
        state, batch = buffer.pop(buffer.set_version(state, jnp.array(1)), KEY, 2)
        assert batch.trim().data.tolist() == [1 + 2**40]
        assert types(state) == types(empty)


@pytest.mark.parametrize("buffer", [jxr.prioritized(100), jxr.Bucketed(jxr.top_k(9), 2)], ids=repr)
def test_nbytes_is_what_init_allocates(buffer):
    example = {"obs": np.zeros((3, 2)), "done": False}
    assert buffer.nbytes(example) == sum(x.nbytes for x in jax.tree.leaves(buffer.init(example)))


@pytest.mark.parametrize("capacity", [16**5 + 1, 10**9])
def test_the_index_takes_under_32_bytes_a_slot_and_nbytes_allocates_nothing(capacity):
    frame = np.zeros((64, 64), np.uint8)  # Whole tiles, so it has no padding.
    assert 0 < jxr.prioritized(capacity).nbytes(frame) / capacity - frame.nbytes < 32


def test_reprs_are_short():
    assert repr(jxr.prioritized(1000)) == (
        "Buffer(capacity=1000, sampler=Prioritized(alpha=0.6, epsilon=1e-06), "
        "overflow=DropOldest())"
    )
    assert repr(jxr.versioned(8, 0, unique=abs)).endswith("unique=abs, max_staleness=0)")
    buffer = jxr.uniform(1000)
    item = {"obs": np.zeros(4), "done": False}
    state = buffer.add(buffer.init(item), item)
    assert repr(state) == "BufferState(size=1, done: bool[], obs: float32[4])"
    assert repr(buffer.stats(state)).startswith("Stats(added=1, displaced=0,")
