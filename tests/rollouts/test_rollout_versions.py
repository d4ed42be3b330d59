"""A rollout's version is its `generation_step`, on every way into a buffer."""

import jax
import numpy as np
import pytest
from helpers import counts

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

EXAMPLE = jxr.Rollout.example(2, 2)


def rollouts(steps):
    steps = np.int32(steps)
    batch = jax.tree.map(lambda field: np.broadcast_to(field, steps.shape + field.shape), EXAMPLE)
    return batch._replace(generation_step=steps)


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()], ids=["device", "host"])
def test_an_old_rollout_is_refused_as_stale(storage):
    replay = jxr.Stateful(jxr.versioned(8, max_staleness=2), EXAMPLE, storage=storage)
    replay.set_version(100)
    for step in 3, 99, 4, 98:  # Deferred, and then merged.
        replay.add(rollouts(step))
    replay.add(rollouts(3), version=100)
    assert replay.contents().trim().version.tolist() == [99, 98, 100]
    assert counts(replay.stats()) == {"added": 3, "refused_stale": 2}


def test_an_item_that_holds_several_rollouts_has_the_lowest_of_their_steps():
    buffer = jxr.fifo(4)
    example = {"pair": rollouts([0, 0]), "judge": EXAMPLE, "score": 0}
    items = {"pair": rollouts([[7, 5], [8, 9]]), "judge": rollouts([6, 6]), "score": [1, 1]}
    state = buffer.add(buffer.init(example), items)
    assert buffer.contents(state).trim().version.tolist() == [5, 6]


def test_a_group_has_the_lowest_step_of_its_rollouts():
    replay = jxr.Stateful(jxr.Grouped(jxr.fifo(4), 2, max_open=2), EXAMPLE)
    replay.add(rollouts([4, 9, 3, 8]), group=[0, 1, 0, 1])
    assert replay.contents().trim().version.tolist() == [3, 8]


@pytest.mark.slow
def test_buckets_shards_and_sequences_take_a_rollouts_step():
    buckets = jxr.Bucketed(jxr.fifo(2), 2)
    state = buckets.add(buckets.init(EXAMPLE), rollouts([3, 4]), bucket=1)
    assert buckets.contents(state, bucket=1).version.tolist() == [3, 4]
    shards = jxr.Sharded(jxr.uniform(1), jax.make_mesh((2,), ("data",)), "data")
    for buffer in shards, jxr.SequenceBuffer(2, length=1, num_envs=2):
        state = buffer.add(buffer.init(EXAMPLE), rollouts([3, 4]))
        assert buffer.contents(state).version.tolist() == [3, 4]
