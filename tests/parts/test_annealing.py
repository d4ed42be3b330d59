"""A state that is used with other hyperparameters than those that filled it."""

import jax
import numpy as np
import pytest
from helpers import KEY, filled, held

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

LINEAR, ROOT = jxr.prioritized(8, 1, 0), jxr.prioritized(8, 0.5, 0)
WARM, COLD = jxr.roulette(8, temperature=1), jxr.roulette(8, temperature=0.5)


def assert_weights(buffer, state, weights, **where):
    """Items are numbered from 0."""
    batch = buffer.sample(state, KEY, 16, **where)
    expected = np.array(weights)[np.asarray(batch.data)] / sum(weights)
    np.testing.assert_allclose(batch.probability, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "idle",
    [
        lambda state: ROOT.pop(state, KEY, 4, partial=False)[0],
        lambda state: ROOT.pop(state, None, 4, partial=False, by=jxr.Oldest())[0],
        lambda state: ROOT.evict(state, lambda item: item > 9),
        lambda state: jxr.prioritized(8, 0.5, 0, max_staleness=3).set_version(state, 1),
        lambda state: ROOT.update_priorities(state, ROOT.contents(state).ids, 1.0, mask=False),
        lambda state: ROOT.add(state, 9, mask=False),
    ],
)
def test_a_call_that_does_nothing_renews_no_weight(idle):
    assert ROOT.total_weight(idle(filled(LINEAR, range(3), priority=[4, 9, 16]))) == 29


def test_only_an_update_or_reweigh_renews_a_weight():
    state = filled(LINEAR, range(3), priority=[4, 9, 16])
    state = ROOT.evict(state, lambda item: item == 0)
    state = ROOT.update_priorities(state, ROOT.contents(state).ids[0], 9.0)
    assert_weights(ROOT, state, [0, 3, 16])
    assert_weights(ROOT, jax.jit(ROOT.reweigh)(state), [0, 3, 4])


def test_a_trajectory_keeps_the_weights_of_the_steps_that_an_add_passes_over():
    def buffer(alpha):
        view, sampler = jxr.NStep(2, history=2), jxr.Prioritized(alpha, 0)
        return jxr.TrajectoryBuffer(20, view=view, sampler=sampler)

    obs = np.arange(4)[:, None]
    state = buffer(1).init(jxr.Step(0, 0, 0.0, 0, False, False))
    state = buffer(1).add(state, jxr.Step(obs, obs, obs, obs + 1, obs == 3, obs < 0), priority=4)
    state = buffer(0.5).add(state, jxr.Step(0, 0, 0.0, 1, False, False), priority=9)
    state = buffer(0.5).end_episodes(state)
    assert buffer(0.5).total_weight(state) == 4 * 4 + 3
    assert buffer(0.5).total_weight(buffer(0.5).reweigh(state)) == 4 * 2 + 3


def test_at_another_temperature_only_draws_are_refused(tmp_path):
    state = COLD.add(filled(WARM, range(3), priority=[0, 1, 2]), 3, priority=3)
    state = COLD.evict(COLD.set_version(state, 1), lambda item: item == 0)
    assert (held(COLD, state), COLD.size(state), COLD.stats(state).added) == ([1, 2, 3], 3, 4)
    for draw in (COLD.sample, COLD.pop):
        with pytest.raises(ValueError, match=r"temperature 1\.0, not 0\.5\. Call reweigh"):
            draw(state, KEY, 2)
    assert_weights(WARM, state, [0, *np.exp([1, 2, 3])])
    jxr.save(tmp_path, COLD, state)
    for cold in (COLD.reweigh(state), jxr.load(tmp_path, COLD, 0)):
        assert_weights(COLD, cold, [0, *np.exp([2, 4, 6])])


def test_stateful_refuses_to_draw_at_another_temperature_until_the_state_is_reweighed():
    replay = jxr.Stateful(COLD, 0)
    replay.state = filled(WARM, range(2), priority=[0, 1])
    with pytest.raises(ValueError, match="reweigh"):
        replay.sample(2)
    replay.reweigh()
    assert_weights(COLD, replay.state, np.exp([0, 2]))
    assert replay.sample(2).valid.all()


def test_reweigh_works_through_every_wrapper_and_under_vmap():
    mesh = jax.make_mesh((2,), ("data",))
    for wrap, where in [
        (lambda buffer: jxr.Bucketed(buffer, 2), {"bucket": 1}),
        (lambda buffer: jxr.Sharded(buffer, mesh, "data"), {}),
    ]:
        state = filled(wrap(LINEAR), range(2), priority=[9, 16], **where)
        assert wrap(ROOT).total_weight(wrap(ROOT).reweigh(state), **where) == 7
    state = filled(LINEAR, range(2), priority=[9, 16])
    states = jxr.Mixed([ROOT, LINEAR]).reweigh((state, state))
    assert list(map(ROOT.total_weight, states)) == [7, 25]
    sweep = jxr.prioritized(8, np.float32([0, 0.5]), np.zeros(2, np.float32))
    assert jax.vmap(lambda one: one.total_weight(one.reweigh(state)))(sweep).tolist() == [2, 7]


@pytest.mark.parametrize("limit", [None, 9])
def test_a_tighter_max_staleness_never_draws_a_stale_item(limit):
    loose, tight = jxr.uniform(8, max_staleness=limit), jxr.uniform(8, max_staleness=1)
    state = loose.set_version(filled(loose, range(4), version=[0, 1, 2, 3]), 3)
    for draw in (tight.sample, tight.pop):
        with pytest.raises(ValueError, match=r"holds 2 stale items\. set_version"):
            draw(state, KEY, 4)
    assert set(jax.jit(lambda s: tight.sample(s, KEY, 64))(state).trim().data) == {2, 3}
    after, batch = jax.jit(lambda s: tight.pop(s, KEY, 4))(state)
    assert (batch.valid.any(), held(tight, after)) == (False, [0, 1, 2, 3])
    assert set(tight.pop(tight.set_version(state, 3), KEY, 4)[1].trim().data) == {2, 3}
    replay = jxr.Stateful(tight, 0)
    replay.state = state
    with pytest.raises(ValueError, match="stale"):
        replay.pop(1)


@pytest.mark.parametrize("zero", [-0.0, np.array(-0.0, np.float32)])
def test_an_alpha_of_minus_zero_is_zero(zero):
    buffer = jxr.prioritized(8, alpha=zero)
    assert buffer.total_weight(filled(buffer, range(3), priority=[0, 1, 5])) == 3
