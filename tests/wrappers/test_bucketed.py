"""What is between the buckets. The law suite covers what is within one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, filled, held

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

POOLS = jxr.Bucketed(jxr.shuffle(3), 3)


def test_one_add_feeds_many_buckets_and_counts_strays():
    bucket = [2, -1, 0, 2, 3, 2, 2, 9]
    state, receipt = POOLS.offer(POOLS.init(0), np.arange(8), bucket=bucket, mask=np.arange(8) < 7)
    assert receipt.accepted.tolist() == [True, False, True, True, False, True, False, False]
    assert [held(POOLS, state, bucket=i) for i in range(3)] == [[2], [], [0, 3, 5]]
    assert (POOLS.size(state), POOLS.size(state, 2)) == (4, 3)
    stats = POOLS.stats(state)
    assert (stats.added, stats.refused_invalid, stats.refused_full) == (4, 2, 1)
    assert POOLS.get(state, receipt.ids).data.tolist() == [0, 0, 2, 3, 0, 5, 0, 0]

    state = POOLS.evict(state, receipt.ids[2:3])
    assert [held(POOLS, state, bucket=i) for i in range(3)] == [[], [], [0, 3, 5]]


def test_pop_ready_takes_from_the_lowest_bucket_that_holds_enough():
    state = filled(POOLS, range(5), bucket=[0, 1, 1, 2, 2])

    def pop(state, _):
        state, bucket, batch = POOLS.pop_ready(state, KEY, 2)
        return state, (bucket, batch)

    state, (bucket, batch) = jax.lax.scan(pop, state, length=3)
    assert bucket.tolist() == [1, 2, -1]
    assert np.sort(batch.data).tolist() == [[1, 2], [3, 4], [0, 0]]
    assert batch.valid.sum(axis=1).tolist() == [2, 2, 0]
    assert POOLS.size(state) == 1


def test_pop_ready_passes_over_items_that_cannot_be_drawn():
    wheels = jxr.Bucketed(jxr.roulette(2), 2)
    state = filled(wheels, range(4), bucket=[0, 0, 1, 1], priority=[0, 1, 2, 3])
    assert wheels.total_weight(state, bucket=1) == 5
    assert wheels.pop_ready(state, KEY, 2)[1] == 1


@pytest.mark.parametrize("bucket", [-1, 3])
def test_reading_a_bucket_out_of_range_raises_or_finds_nothing(bucket):
    state = filled(POOLS, range(3), bucket=[0, 1, 2])
    with pytest.raises(ValueError, match="must be from 0 to 2"):
        POOLS.sample(state, KEY, 2, bucket=bucket)
    state, batch = POOLS.pop(state, KEY, 2, bucket=jnp.int32(bucket))
    assert (batch.valid.any(), POOLS.size(state)) == (False, 3)


def test_buckets_work_under_vmap():
    sizes = jax.vmap(lambda bucket: POOLS.size(filled(POOLS, [7, 8], bucket=bucket), 1))
    assert sizes(jnp.array([[1, 1], [0, 1], [5, 2]])).tolist() == [2, 1, 0]


def test_reservoirs_in_different_buckets_choose_independently():
    samples = jxr.Bucketed(jxr.reservoir(4), 2)
    state = filled(samples, np.arange(2000) // 2, bucket=np.arange(2000) % 2, key=KEY)
    assert held(samples, state, bucket=0) != held(samples, state, bucket=1)
