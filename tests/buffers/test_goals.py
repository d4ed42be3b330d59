"""`shift` and `steps_left` through every wrapper, and the manual's recipe for OGBench's sampler."""

import functools

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, keys, slow_but
from manual import DOCS, run_page
from meshes import FOUR_EXPLICIT, TWO_AUTOMATIC

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

STEP = jxr.Step(0, 0, 0.0, 0, False, False)
OFFSETS = [-3, -1, 0, 2, 6]


def episodes(*lengths, first=1):
    """The observation is 100 times the episode's number, plus the time."""
    obs = np.concatenate([100 * i + np.arange(n) for i, n in enumerate(lengths, first)])
    is_last = np.diff(obs, append=0) != 1
    return jxr.Step(obs, obs, 0.0 * obs, obs + 1, is_last & False, is_last)


def assert_moves_within_episodes(lengths, batch, steps_left, shift, get):
    obs = np.asarray(batch.data.obs)
    time, length = obs % 100, np.array([0, *lengths])[obs // 100]
    assert len(np.unique(obs // 100)) == len(lengths)
    assert bits(steps_left(batch.ids)) == bits(np.int32(length - 1 - time))

    offset = np.broadcast_to(OFFSETS, (*obs.shape, len(OFFSETS)))
    exists = (time[..., None] + offset >= 0) & (time[..., None] + offset < length[..., None])
    found = get(shift(batch.ids, offset), fields=["obs"])
    assert found.valid.tolist() == exists.tolist()
    assert found.data.obs.tolist() == np.where(exists, obs[..., None] + offset, 0).tolist()
    assert np.all(shift(batch.ids, 0) == batch.ids)

    one = jax.device_get(batch.ids).reshape(-1)[0]
    assert steps_left(one).tolist() == (length - 1 - time).flat[0]
    assert steps_left(shift(one, 99)).tolist() == 0


def methods(buffer, state):
    return [
        functools.partial(method, state) for method in (buffer.steps_left, buffer.shift, buffer.get)
    ]


@pytest.mark.parametrize(
    "mesh", slow_but([FOUR_EXPLICIT, TWO_AUTOMATIC], FOUR_EXPLICIT), ids=["explicit", "automatic"]
)
def test_shards_find_the_steps_of_their_own_episodes(mesh):
    buffer = jxr.Sharded(jxr.TrajectoryBuffer(40, num_envs=4 // mesh.shape["data"]), mesh, "data")
    state = buffer.init(STEP)
    for env in range(4):
        state = buffer.add(state, episodes(3 + env, first=1 + env), env=env)
    batch = buffer.sample(state, KEY, (3, 32))
    assert_moves_within_episodes([3, 4, 5, 6], batch, *methods(buffer, state))


MIXED = jxr.Mixed([jxr.TrajectoryBuffer(20), jxr.TrajectoryBuffer(30, view=jxr.NStep(2))])


def test_a_mix_finds_the_steps_of_each_sources_episodes():
    first, second = (buffer.init(STEP) for buffer in MIXED.buffers)
    states = MIXED.add((first, second), episodes(3, 7), env=0)
    states = MIXED.add(states, episodes(1, 9, first=3), source=1, env=0)
    batch = MIXED.sample(states, KEY, 128)
    assert_moves_within_episodes([3, 7, 1, 9], batch, *methods(MIXED, states))


def test_a_stateful_finds_them_on_the_host_and_on_the_device():
    replay = jxr.Stateful(MIXED, (STEP, STEP), storage=(None, jxr.HostStorage()))
    replay.add(episodes(3, 7), env=0)
    replay.add(episodes(1, 9, first=3), source=1, env=0)
    batch = replay.sample((4, 32))
    assert_moves_within_episodes([3, 7, 1, 9], batch, replay.steps_left, replay.shift, replay.get)


@pytest.mark.parametrize("view", [jxr.NStep(), jxr.Sequences(2, across_episodes=True)], ids=str)
def test_steps_left_is_right_for_episodes_of_very_different_lengths(view):
    rng = np.random.default_rng(0)
    lengths = [3000, *[1] * 2000, *rng.geometric(0.01, 60), *[50] * 40, 1500]
    left = np.concatenate([np.arange(length)[::-1] for length in lengths])
    obs = np.arange(len(left))
    buffer = jxr.TrajectoryBuffer(len(left), view=view)  # The ring wraps in the first episode.
    state, receipt = buffer.offer(
        buffer.init(STEP), jxr.Step(obs, obs, 0.0 * obs, obs + 1, left < 0, left == 0), env=0
    )
    is_stored = obs >= len(lengths)
    assert buffer.steps_left(state, receipt.ids).tolist() == np.where(is_stored, left, 0).tolist()


def test_nothing_looks_back_beyond_an_episode_that_resize_has_moved_without_its_start():
    two, one = jxr.TrajectoryBuffer(12, num_envs=2), jxr.TrajectoryBuffer(30)
    state = two.add(two.init(STEP), episodes(3, 1, first=2), env=0)
    state = jxr.resize(two, two.add(state, episodes(9), env=1), one)
    stored = one.contents(state).trim()
    earlier = one.get(state, one.shift(state, stored.ids, -1), fields=["obs"])
    stacked = one.get(state, stored.ids, view=jxr.NStep(history=2), fields=["obs"])
    assert stored.data.obs.tolist() == [200, 201, 202, 300, 104, 105, 106, 107, 108]
    assert earlier.data.obs.tolist() == [0, 200, 201, 0, 0, 104, 105, 106, 107]
    assert stacked.valid.tolist() == [True] * 4 + [False] + [True] * 4
    assert one.steps_left(state, stored.ids).tolist() == [2, 1, 0, 0, 4, 3, 2, 1, 0]

    view = jxr.Hindsight(
        lambda obs: obs,
        lambda _, goal: goal,
        relabel_fn=lambda obs, _: obs,
        strategy="episode",
        share=1.0,
    )
    relabelled = one.sample(state, KEY, 500, view=view).data
    assert set(relabelled.reward[relabelled.obs == 106].tolist()) == {105, 106, 107, 108, 109}


def test_a_bad_offset_or_a_buffer_without_episodes_is_refused():
    buffer = jxr.TrajectoryBuffer(20)
    state, receipt = buffer.offer(buffer.init(STEP), episodes(3), env=0)
    with pytest.raises(ValueError, match=r"offset has shape \(2, 3\), .* of the ids, \(3,\)"):
        buffer.shift(state, receipt.ids, np.zeros((2, 3), int))
    with pytest.raises(ValueError, match="offset has dtype float64"):
        buffer.shift(state, receipt.ids, 1.0)
    wraps_to_minus_one = jax.device_put(np.uint32(2**32 - 1))
    assert not buffer.get(state, buffer.shift(state, receipt.ids, wraps_to_minus_one)).valid.any()
    with pytest.raises(TypeError, match="A Buffer has no steps_left"):
        jxr.Stateful(jxr.uniform(4), 0).steps_left(receipt.ids)


# The recipe.

LENGTHS = [40, 3, 1]
ALL_OBS = episodes(*LENGTHS).obs


@functools.cache
def recipe():
    return run_page(DOCS / "goals.md")["sample_with_goals"]


def chances_by_enumeration():
    """OGBench's chances of each pair of a step and a goal, for the value and for the actor."""
    value, actor = np.zeros((2, len(ALL_OBS), len(ALL_OBS)))
    for row, obs in enumerate(ALL_OBS):
        left = LENGTHS[obs // 100 - 1] - 1 - obs % 100
        value[row] = 0.3 / len(ALL_OBS)
        value[row, row] += 0.2
        for offset in range(1, 5000):
            value[row, row + min(offset, left)] += 0.5 * 0.01 * 0.99 ** (offset - 1)
        # A point between the next step and the last is rounded, so both ends get half a share.
        ends = [min(1, left), left]
        actor[row, row + ends[0] : row + left + 1] = 1
        actor[row, row + np.array(ends)] = 0.5
        actor[row] /= actor[row].sum()
    return value, actor


@pytest.mark.slow
def test_the_recipe_draws_goals_with_the_chances_of_ogbench():
    buffer = jxr.TrajectoryBuffer(50)
    state = buffer.add(buffer.init(STEP), episodes(*LENGTHS), env=0)
    data, goals, success = jax.jit(recipe(), static_argnums=3)(buffer, state, KEY, 400_000)
    row, value, actor, subgoal = np.searchsorted(ALL_OBS, [data.obs, *goals])
    for drawn, chances in zip((value, actor), chances_by_enumeration(), strict=True):
        assert_distributed(row * len(ALL_OBS) + drawn, chances)
    assert (success == (value == row)).all()
    assert (subgoal == np.minimum(row + 25, np.cumsum(LENGTHS)[data.obs // 100 - 1] - 1)).all()


@pytest.mark.slow
def test_the_recipe_stacks_the_goals_frames_and_maps_over_buffers():
    def sample(view, key):
        buffer = jxr.TrajectoryBuffer(50, view=view)
        state = buffer.add(buffer.init(STEP), episodes(*LENGTHS), env=0)
        states = jax.tree.map(lambda leaf: np.stack([leaf] * 2), state)
        return jax.vmap(lambda state, key: recipe()(buffer, state, key, 200))(states, key)[1]

    plain, stacked = (np.array(sample(jxr.NStep(history=n), keys(2))) for n in (1, 3))
    first = plain // 100 * 100
    assert stacked.tolist() == np.maximum(plain[..., None] + [-2, -1, 0], first[..., None]).tolist()
