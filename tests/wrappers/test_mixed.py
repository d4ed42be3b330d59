"""`Mixed`: shares, chances and weights worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, filled, keys

import jaxreplay as jxr
from jaxreplay.testing import assert_in_place

pytestmark = pytest.mark.usefixtures("quick_compile")

EVEN, WEIGHTED = jxr.uniform(4), jxr.prioritized(4, alpha=1, epsilon=0)
BUFFERS = (EVEN, WEIGHTED, EVEN)


@pytest.fixture
def states(quick_compile):
    """Items 0 to 3; 4 and 5 with weights 1 and 3; and 6."""
    return filled(EVEN, range(4)), filled(WEIGHTED, [4, 5], priority=[1, 3]), filled(EVEN, [6])


@jax.jit
def batches(shares, states):
    return jax.vmap(lambda key: jxr.Mixed(BUFFERS, shares).sample(states, key, 10))(keys(20_000))


def rows_from(batch):
    return np.sum(np.asarray(batch.source)[..., None] == np.arange(3), axis=1)


def test_each_row_has_the_probabilities_of_its_share_and_its_sampler(states):
    batch = batches(jnp.array([0.5, 0.37, 0.13]), states)
    chances = np.array([0.125] * 4 + [0.37 / 4, 0.37 * 3 / 4, 0.13])
    for row in (0, 5, 9):
        assert_distributed(batch.data[:, row], chances)
    np.testing.assert_allclose(batch.probability, chances[batch.data], rtol=1e-6)
    np.testing.assert_array_equal(batch.source, np.array([0, 0, 0, 0, 1, 1, 2])[batch.data])
    assert np.unique(rows_from(batch), axis=0).tolist() == [[5, 3, 2], [5, 4, 1]]


@pytest.mark.parametrize(
    ("shares", "empty", "rows"),
    [
        ([2, 5, 3], [], [2, 5, 3]),
        ([1, 5, 4], [1], [2, 0, 8]),
        ([1, 0, 0], [0], [0, 5, 5]),
        ([np.nan, 1, -1], [], [0, 10, 0]),
        ([1, 1, 1], [0, 1, 2], [0, 0, 0]),
    ],
    ids=["exact", "an empty source", "only empty ones have shares", "bad traced shares", "none"],
)
def test_rows_are_shared_out_exactly(states, shares, empty, rows):
    states = tuple(BUFFERS[i].init(0) if i in empty else state for i, state in enumerate(states))
    batch = batches(jnp.float32(shares), states)
    assert np.unique(rows_from(batch), axis=0).tolist() == [rows]
    assert batch.valid.mean() == sum(rows) / 10 == jxr.Mixed(BUFFERS).can_sample(states)


def test_weights_undo_the_samplers_and_not_the_shares(states):
    batch = jxr.Mixed(BUFFERS, [8, 1, 1]).sample(states, KEY, 400)
    # Against uniform draws within its source, 4 is half as likely and 5 is 1.5 times.
    expected = 0.5 / np.array([1, 1, 1, 1, 0.5, 1.5, 1])
    np.testing.assert_allclose(batch.importance_weights(1), expected[batch.data], rtol=1e-6)
    even = jxr.Mixed(BUFFERS, [9, 0, 1]).sample(states, KEY, 400)
    assert (even.importance_weights(0.7) == 1).all()


def test_updates_go_back_to_the_source_of_each_row(states):
    mixed = jxr.Mixed(BUFFERS)
    batch = mixed.sample(states, KEY, 400)
    states = mixed.update_priorities(states, batch.ids, 10.0 + batch.data)
    states = mixed.add(states, 7, source=2, priority=17)
    stored = [buffer.contents(state).trim() for buffer, state in zip(BUFFERS, states, strict=True)]
    assert np.concatenate([each.priority for each in stored]).tolist() == list(range(10, 18))
    assert mixed.size(states) == 8


@pytest.mark.slow
@pytest.mark.optimized
def test_transitions_mix_with_trajectories_in_place_and_are_saved_together(tmp_path):
    live, shown = jxr.TrajectoryBuffer(999, view=jxr.NStep(gamma=0.5)), jxr.prioritized(999)
    step, transition = jxr.Step(1, 0, 0.0, 1, False, False), jxr.Transition(2, 0, 0.0, 0.25, 2)
    mixed, states = jxr.Mixed([live, shown]), (live.init(step), shown.init(transition))

    def turn(states):
        states = mixed.add(mixed.add(states, step), transition, source=1)
        batch = mixed.sample(states, KEY, 2)
        return mixed.update_priorities(states, batch.ids, 3.0), batch

    assert_in_place(turn, states)
    states, batch = jax.jit(turn)(states)
    assert sorted(batch.data.discount.tolist()) == [0.25, 0.5]
    jxr.save(tmp_path, mixed, states)
    assert bits(jxr.load(tmp_path, mixed, (step, transition))) == bits(states)
    with pytest.raises(ValueError, match="holds 2 buffers, not 1"):
        jxr.load(tmp_path, live, step)


MISTAKES = {
    "buffers must be a list": lambda _: jxr.Mixed(EVEN),
    "the same items to every batch": lambda _: jxr.Mixed([EVEN, jxr.fifo(4)]),
    "there are 3 buffers": lambda _: jxr.Mixed(BUFFERS, [1, 1]),
    "Each share must be a finite number": lambda _: jxr.Mixed(BUFFERS, [1, -1, 1]),
    "shares are all 0": lambda _: jxr.Mixed(BUFFERS, [0, 0, 0]),
    "a state for each of the 3": lambda states: jxr.Mixed(BUFFERS).size(states[0]),
    "source must be at most 2": lambda states: jxr.Mixed(BUFFERS).add(states, 1, source=3),
    r"buffers\[1\] gives rows of float32\[\], but buffers\[0\] gives int32": lambda states: (
        jxr.Mixed([EVEN, EVEN]).sample((states[0], EVEN.init(0.0)), KEY, 2)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_misused_mix_names_the_mistake(states, message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](states)
