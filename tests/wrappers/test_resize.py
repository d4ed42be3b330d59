"""`resize`, on cases worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, counts, filled, held, keys, slow_but

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

OLD, STACKED = jxr.fifo(5), jxr.NStep(2, history=3)


@pytest.fixture
def state(quick_compile):
    """Holds 2, 3, 5 and 6, wrapped and with a hole."""
    state = filled(OLD, range(7), priority=[0, 0, 4, 1, 0, 3, 2], version=[0, 0, 0, 1, 1, 2, 2])
    return OLD.set_version(OLD.evict(state, lambda x: x == 4), 2)


@pytest.mark.parametrize(
    ("new", "kept", "evicted"),
    [
        (jxr.prioritized(9), [2, 3, 5, 6], 0),
        (jxr.fifo(2), [5, 6], 0),
        (jxr.shuffle(2), [2, 3], 0),
        (jxr.roulette(2), [2, 5], 0),
        (jxr.versioned(3, 1, unique=lambda x: x % 3), [3, 5], 2),
    ],
    ids=["larger", "oldest go", "newest go", "lowest go", "stale and duplicate go"],
)
def test_the_new_rule_picks_the_items_and_the_counts_carry_on(state, new, kept, evicted):
    old, moved = OLD.contents(state), jxr.resize(OLD, state, new)
    now, same = new.contents(moved).trim(), np.isin(old.data, kept)
    assert now.data.tolist() == kept
    assert bits((now.priority, now.version)) == bits((old.priority[same], old.version[same]))
    expected = {"added": 7, "displaced": 6 - len(kept) - evicted, "evicted": 1 + evicted}
    assert counts(new.stats(moved)) == expected
    by_old_ids = new.get(moved, old.ids)
    assert (~by_old_ids.valid | (by_old_ids.data == old.data)).all()


def test_defaults_carry_on_and_new_items_are_the_youngest(state):
    new = jxr.prioritized(9)
    last = new.contents(new.add(jxr.resize(OLD, state, new), 9)).trim()
    assert (last.data[-1], last.priority[-1], last.version[-1]) == (9, 4, 2)


def test_a_reservoir_keeps_a_fair_sample(state):
    new = jxr.reservoir(1)
    kept = jax.vmap(lambda key: new.contents(jxr.resize(OLD, state, new, key=key)).data)(keys(4000))
    assert_distributed(kept, [0, 0, 1, 1, 0, 1, 1])


def test_a_reservoir_grows_only_while_it_holds_its_whole_stream():
    small, large = jxr.reservoir(4), jxr.reservoir(8)
    state = small.add(small.init(0), np.arange(4), key=KEY)
    assert held(large, jxr.resize(small, state, large, key=KEY)) == [0, 1, 2, 3]

    state = small.add(state, 4, key=KEY)
    with pytest.raises(ValueError, match="would no longer be uniform"):
        jxr.resize(small, state, large, key=KEY)
    assert jxr.uniform(8).size(jxr.resize(small, state, jxr.uniform(8))) == 4


def test_each_bucket_is_resized():
    old, new = jxr.Bucketed(OLD, 2), jxr.Bucketed(jxr.fifo(2), 2)
    state = jxr.resize(old, filled(old, range(5), bucket=[0, 1, 1, 1, 7]), new)
    assert [held(new, state, bucket=bucket) for bucket in (0, 1)] == [[0], [2, 3]]
    assert counts(new.stats(state)) == {"added": 4, "displaced": 1, "refused_invalid": 1}


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [10, 40])
def test_trajectories_keep_their_ends_and_invent_no_start(capacity):
    def buffer(capacity):
        return jxr.TrajectoryBuffer(capacity, num_envs=2, view=jxr.NStep(2, history=3))

    def steps(times):
        obs = np.array(times)[:, None] + np.array([[0, 100]])
        return jxr.Step(obs, obs, obs / 2, obs + 1, obs == 108, obs < 0)

    old, new, example = buffer(16), buffer(capacity), jxr.Step(0, 0, 0.0, 0, False, False)
    state = jxr.resize(old, old.add(old.init(example), steps(range(12))), new)
    state = new.add(state, steps([12]))
    data = new.contents(state).trim().data
    assert sorted(data.obs.tolist()) == sorted(
        [[t - 2, t - 1, t] for t in ([11] if capacity == 10 else range(7, 12))]
        + ([] if capacity == 10 else [[106, 107, 108]])
        + [[109, 109, 109], [109, 109, 110], [109, 110, 111]]
    )
    assert (data.discount == 0).sum() == (capacity == 40)
    stats = counts(new.stats(state))
    assert stats == {"added": 26, "displaced": 26 - int(new.size(state))}


def episodes_of(buffer, lengths):
    """Environment e shows 1000 e + 100 k + t at time t of its k-th episode. The last is open."""
    state = buffer.init(jxr.Step(0, 0, 0.0, 0, False, False))
    rows = [
        [
            (1000 * e + 100 * k + t, t == n - 1 and k < len(own) - 1)
            for k, n in enumerate(own)
            for t in range(n)
        ]
        for e, own in enumerate(lengths)
    ]
    obs, ends = np.array(rows).T
    return buffer.add(state, jxr.Step(obs, obs, obs / 2, obs + 1, ends > 0, ends < 0), priority=obs)


def windows(buffer, state):
    batch = jax.device_get(buffer.contents(state)).trim()
    return sorted(
        zip(*(x.tolist() for x in jax.tree.leaves((batch.data, batch.priority))), strict=True)
    )


@pytest.mark.parametrize("envs", slow_but([1, 2, 5], 2))
@pytest.mark.parametrize("view", slow_but([STACKED, jxr.Sequences(3, 2, 1)], STACKED))
def test_with_another_num_envs_and_room_every_window_stays_as_it_was(view, envs):
    old, new = (jxr.TrajectoryBuffer(100, num_envs=n, view=view) for n in (3, envs))
    state = episodes_of(old, [[4, 1, 4], [9], [2, 5, 2]])
    moved = jxr.resize(old, state, new)
    assert windows(new, moved) == windows(old, old.end_episodes(state))
    assert counts(new.stats(moved)) == {"added": 27, "cuts": 3}


@pytest.mark.slow
@pytest.mark.parametrize(("envs", "capacity"), [(1, 40), (3, 15)])
def test_episodes_that_lost_their_start_or_find_no_room_invent_no_window(envs, capacity):
    old = jxr.TrajectoryBuffer(20, num_envs=2, view=STACKED)
    new = jxr.TrajectoryBuffer(capacity, num_envs=envs, view=STACKED)
    state = episodes_of(old, [[9, 3], [10, 2]])
    moved = jxr.resize(old, state, new)
    kept, true = windows(new, moved), windows(old, old.end_episodes(state))
    assert all(window in true for window in kept)
    assert {100, 101, 102, 1100, 1101} < {window[1] for window in kept}
    assert counts(new.stats(moved)) == {"added": 24, "displaced": 24 - new.size(moved), "cuts": 2}


@pytest.mark.slow
def test_each_shard_redistributes_its_own_episodes():
    mesh = jax.make_mesh((2,), ("data",))
    old, new = (jxr.Sharded(jxr.TrajectoryBuffer(30, num_envs=n), mesh, "data") for n in (2, 3))
    state = episodes_of(old, [[2, 3], [5], [1, 4], [4, 1]])
    assert windows(new, jxr.resize(old, state, new)) == windows(old, old.end_episodes(state))


def test_what_cannot_be_carried_over_is_refused(state):
    signed = OLD.update_priorities(state, OLD.contents(state).ids, -jnp.ones(5))
    for message, attempt in {
        "4 items have priorities that Prioritized": (signed, jxr.prioritized(9), None),
        "Reservoir is random": (state, jxr.reservoir(1), None),
        "two buffers of one kind": (state, jxr.TrajectoryBuffer(9), KEY),
    }.items():
        with pytest.raises(ValueError, match=message):
            jxr.resize(OLD, *attempt[:2], key=attempt[2])
