"""`n` may be a tuple, and each slice along the last axis is then a batch of its own."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, filled, slow_but

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

PRIORITIES = np.float32([1, 2, 3, 4, 5, 6, 7, 8])
WEIGHTED = jxr.prioritized(8, alpha=1, epsilon=0)


def test_all_slices_have_the_right_frequencies_and_are_independent():
    drawn = WEIGHTED.sample(filled(WEIGHTED, range(8), priority=PRIORITIES), KEY, (2, 20_000)).data
    assert_distributed(8 * drawn[0] + drawn[1], np.outer(PRIORITIES, PRIORITIES))


def test_without_replacement_items_are_distinct_within_a_slice_and_not_across():
    state = filled(WEIGHTED, range(8), priority=PRIORITIES)
    drawn = WEIGHTED.sample(state, KEY, (3, 2, 8), replace=False).data.reshape(6, 8).tolist()
    assert list(map(sorted, drawn)) == [list(range(8))] * 6
    assert len(set(map(tuple, drawn))) > 1


def test_importance_weights_are_normalized_in_each_slice_and_trim_flattens():
    batch = WEIGHTED.sample(filled(WEIGHTED, range(8), priority=PRIORITIES), KEY, (50, 2))
    priorities = np.asarray(batch.data) + 1
    expected = priorities.min(axis=1, keepdims=True) / priorities
    np.testing.assert_allclose(batch.importance_weights(1), expected, rtol=1e-5)
    assert batch.trim().data.tolist() == batch.data.ravel().tolist()


def test_an_ordered_sampler_gives_equal_slices():
    buffer = jxr.fifo(8)
    assert buffer.sample(filled(buffer, [5, 6, 7]), None, (2, 2)).data.tolist() == [[5, 6]] * 2


def test_a_tuple_of_one_is_the_number_itself():
    state = filled(WEIGHTED, range(8))
    assert bits(WEIGHTED.sample(state, KEY, (4,))) == bits(WEIGHTED.sample(state, KEY, 4))


ROWS = np.arange(8)
STEPS = jxr.Step(*np.broadcast_arrays(ROWS[:, None], 0, 0.0, ROWS[:, None] + 1, False, False))
KINDS = {
    "trajectories": (jxr.TrajectoryBuffer(20, view=jxr.NStep(2, history=2)), STEPS, {}, {}),
    "sequences": (jxr.SequenceBuffer(20, length=3), ROWS[:, None], {}, {}),
    "buckets": (jxr.Bucketed(WEIGHTED, 2), ROWS, {"bucket": ROWS % 2}, {"bucket": 1}),
    "groups": (jxr.Grouped(WEIGHTED, 2, max_open=2), ROWS, {"group": ROWS // 2}, {}),
}


@pytest.mark.parametrize("kind", slow_but(KINDS, "trajectories"))
def test_each_slice_holds_the_rows_of_its_ids_in_every_buffer_and_storage(kind):
    buffer, items, per_row, where = KINDS[kind]
    example = jax.tree.map(lambda field: field.ravel()[0], items)
    state = buffer.add(buffer.init(example), items, **per_row)
    batch = buffer.sample(state, jax.random.split(KEY)[1], (2, 3, 4), **where)
    assert batch.valid.all()
    assert {leaf.shape[:3] for leaf in jax.tree.leaves(batch)} == {(2, 3, 4)}
    last = jax.tree.map(lambda field: field[1, 2], batch)
    assert bits(buffer.get(state, last.ids).data) == bits(last.data)

    replay = jxr.Stateful(buffer, example, storage=jxr.HostStorage())
    replay.add(items, **per_row)
    assert bits(next(replay.batches((2, 3, 4), **where))) == bits(batch)


@pytest.mark.parametrize("local", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sharded_batch_is_split_along_its_last_axis_and_updates_priorities(local):
    buffer = jxr.Sharded(WEIGHTED, jax.make_mesh((2,), ("data",)), "data")
    state = buffer.add(buffer.init(0), np.arange(4))
    batch = buffer.sample(state, KEY, (3, 40), local=local)
    assert batch.data.sharding.shard_shape((3, 40)) == (3, 20)
    state = buffer.update_priorities(state, batch.ids, batch.data + 1.0)
    assert buffer.total_weight(state) == 1 + 2 + 3 + 4
    with pytest.raises(ValueError, match="The last axis of n is 3, but must be a multiple of 2"):
        buffer.sample(state, KEY, (2, 3))


@pytest.mark.parametrize(
    ("n", "message"),
    [
        ((), "empty tuple"),
        ((2, 0), r"n\[1\] must be at least 1"),
        ((2.0, 2), r"n\[0\] must be an integer"),
        ([2, 2], "n must be an integer"),
        ((2**16, 2**16), "at most 2147483647 rows"),
    ],
)
def test_a_bad_sample_shape_is_named(n, message):
    with pytest.raises(ValueError, match=message):
        WEIGHTED.sample(WEIGHTED.init(0), KEY, n)


def test_pop_takes_no_tuple():
    with pytest.raises(ValueError, match="n must be an integer"):
        jxr.Stateful(WEIGHTED, 0).batches((2, 2), how="pop")
