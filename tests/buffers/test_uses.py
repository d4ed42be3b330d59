"""`take`, `max_uses` and `LeastUsed`, beyond what the laws cover."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, counts, filled, held, keys

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_over_a_deep_tree_every_item_is_taken_once_before_any_twice():
    buffer = jxr.Buffer(5000, sampler=jxr.LeastUsed(), max_uses=3)
    state, batches = jax.lax.scan(
        lambda state, key: buffer.take(state, key, 96), filled(buffer, range(5000)), keys(160)
    )
    taken = batches.trim().data
    for epoch in taken.reshape(3, 5000):
        assert sorted(epoch) == list(range(5000))
    assert counts(buffer.stats(state)) == {"added": 5000, "popped": 5000}


def test_items_with_equally_many_uses_are_drawn_uniformly():
    buffer = jxr.Buffer(40, sampler=jxr.LeastUsed())
    state, _ = buffer.take(filled(buffer, range(40)), None, 37, by=jxr.Oldest())
    drawn = np.asarray(jax.vmap(lambda key: buffer.take(state, key, 5)[1].data)(keys(6000)))
    assert_distributed(drawn[:, 0], np.arange(40) >= 37)
    assert_distributed(drawn[:, 4], np.arange(40) < 37)
    assert_distributed(buffer.sample(state, KEY, 6000).data, np.arange(40) >= 37)


def test_resize_carries_uses_over_and_evicts_what_is_used_up():
    old, new = jxr.fifo(4, max_uses=3), jxr.fifo(8, max_uses=2)
    state = filled(old, range(4))
    for n in (3, 1):
        state, _ = old.take(state, None, n)
    state = jxr.resize(old, state, new)
    assert (held(new, state), counts(new.stats(state))) == ([1, 2, 3], {"added": 4, "evicted": 1})
    assert held(new, new.take(state, None, 3)[0]) == [3]


def test_after_a_resize_a_step_that_lost_its_history_has_no_weight():
    old, new = (
        jxr.TrajectoryBuffer(size, view=jxr.NStep(history=3), sampler=jxr.Prioritized(1, 0))
        for size in (8, 16)
    )
    obs, no = np.arange(20)[:, None], np.zeros((20, 1), bool)
    state = old.init(jxr.Step(0, 0, 0.0, 0, False, False))
    state = jxr.resize(old, old.add(state, jxr.Step(obs, obs, obs, obs + 1, no, no)), new)
    assert new.total_weight(state) == 5
    assert set(new.sample(state, KEY, 200).data.action.tolist()) == set(range(15, 20))


@pytest.mark.parametrize("period", [1, 3])
def test_the_newest_steps_of_many_uneven_environments_come_in_order(period):
    buffer = jxr.TrajectoryBuffer(2100, num_envs=7, view=jxr.Sequences(2, period=period))
    rng, obs = np.random.default_rng(0), np.zeros((400, 7), int)
    names, ends = np.arange(2800).reshape(400, 7), rng.random((400, 7)) < 0.05
    state = buffer.add(
        buffer.init(jxr.Step(0, 0, 0.0, 0, False, False)),
        jxr.Step(obs, names, obs, obs, ends, ends),
        mask=rng.random((400, 7)) < np.linspace(0.02, 1, 7)[None],
    )
    by_age = sorted(buffer.contents(state).trim().data.action[:, 0])
    for by, expected in ((jxr.Newest(), by_age[::-1]), (jxr.Oldest(), by_age)):
        assert buffer.sample(state, None, 70, by=by).data.action[:, 0].tolist() == expected[:70]
