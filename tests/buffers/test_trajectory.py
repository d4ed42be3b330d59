"""Episode boundaries worked by hand, the chances of trajectory draws, and their memory."""

import dataclasses

import gymnasium as gym
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from any_jax import types
from helpers import KEY, assert_distributed, compilations, keys

import jaxreplay as jxr
from jaxreplay._backend.versions import enable_x64
from jaxreplay.testing import assert_in_place

pytestmark = pytest.mark.usefixtures("quick_compile")

EXAMPLE = jxr.Step(0, 0, 0.0, 0, False, False)
ONE_STEP = jxr.TrajectoryBuffer(12, view=jxr.NStep(gamma=0.5))
THREE_STEP = jxr.TrajectoryBuffer(12, view=jxr.NStep(3, 0.5), sampler=jxr.Prioritized())
EPISODES = jxr.TrajectoryBuffer(12, view=jxr.Sequences(7, period=7))


def episode(first, steps, end=None):
    """Steps from observation `first` to `first + steps`, each with a reward of 1."""
    ends = [end if t == steps - 1 else None for t in range(steps)]
    return [
        jxr.Step(first + t, 0, 1.0, first + t + 1, end == "terminated", end == "truncated")
        for t, end in enumerate(ends)
    ]


def play(buffer, steps, state=None):
    state = buffer.init(EXAMPLE) if state is None else state
    for step in steps:
        state = buffer.add(state, step)
    return state


def chunk(*envs):
    """[time, envs] steps from a list of steps for each environment."""
    steps = [step for env in envs for step in env]
    return jax.tree.map(lambda *rows: np.reshape(rows, (len(envs), -1)).T, *steps)


def drawable(buffer, state):
    data = buffer.contents(state).trim().data
    return list(zip(data.obs, data.reward, data.discount, data.next_obs, strict=True))


@pytest.mark.parametrize(("end", "discount"), [("truncated", 0.5), ("terminated", 0)])
def test_the_last_transition_has_the_true_last_observation(end, discount):
    state = play(ONE_STEP, episode(0, 2, end) + episode(100, 1))
    assert drawable(ONE_STEP, state) == [(0, 1, 0.5, 1), (1, 1, discount, 2), (100, 1, 0.5, 101)]


@pytest.mark.parametrize(("end", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_an_n_step_return_stops_at_the_end_of_its_episode(end, discount):
    state = play(THREE_STEP, episode(0, 2, end) + episode(100, 2))
    assert drawable(THREE_STEP, state) == [(0, 1.5, discount, 2), (1, 1, 2 * discount, 2)]


def test_no_window_joins_the_newest_step_to_the_oldest_after_a_late_update():
    steps = episode(0, 25)
    state = play(THREE_STEP, steps[:11])
    ids = THREE_STEP.contents(state).ids
    state = THREE_STEP.update_priorities(play(THREE_STEP, steps[11:], state), ids, 1e9)
    assert drawable(THREE_STEP, state) == [(t, 1.75, 0.125, t + 3) for t in range(14, 23)]
    batch = THREE_STEP.sample(state, KEY, 500)
    assert set(batch.data.obs.tolist()) == set(range(14, 23))
    assert (batch.data.next_obs == batch.data.obs + 3).all()
    assert (batch.priority == 1).all()


def test_a_priority_waits_with_its_step_until_that_can_be_drawn():
    first, *rest = episode(0, 3)
    state, receipt = THREE_STEP.offer(THREE_STEP.init(EXAMPLE), first)
    state = THREE_STEP.update_priorities(state, receipt.ids, 7.0)
    assert THREE_STEP.size(state) == 1
    assert not THREE_STEP.can_sample(state)
    assert not THREE_STEP.get(state, receipt.ids).valid.any()
    assert THREE_STEP.get(play(THREE_STEP, rest, state), receipt.ids).priority.tolist() == [7]


@pytest.mark.parametrize("flagged", [True, False], ids=["end_episodes", "unflagged reset"])
def test_a_cut_makes_episodes_of_3_and_7_and_not_one_of_10(flagged):
    state = play(EPISODES, episode(0, 3))
    if flagged:
        state = EPISODES.end_episodes(EPISODES.end_episodes(state))
    state = play(EPISODES, episode(3 if flagged else 50, 7, "terminated"), state)
    windows = EPISODES.contents(state).trim().data
    assert windows.mask.sum(axis=1).tolist() == [3, 7]
    assert np.argwhere(windows.truncated).tolist() == [[0, 2]]
    assert windows.next_obs[0].tolist() == [1, 2, 3, 0, 0, 0, 0]
    assert int(EPISODES.stats(state).cuts) == 1


def test_episodes_shorter_than_the_history_show_nothing_of_each_other():
    buffer = jxr.TrajectoryBuffer(12, view=jxr.NStep(3, history=4))
    state = play(buffer, episode(10, 1, "terminated") + episode(20, 2, "truncated"))
    data = buffer.contents(state).trim().data
    assert data.obs.tolist() == [[10, 10, 10, 10], [20, 20, 20, 20], [20, 20, 20, 21]]
    assert data.next_obs.tolist() == [[10, 10, 10, 11], [20, 20, 21, 22], [20, 20, 21, 22]]


def test_a_chunk_longer_than_the_ring_leaves_its_end_and_an_empty_one_does_nothing():
    steps = chunk(episode(0, 30, "truncated") + episode(100, 9))
    state = ONE_STEP.add(ONE_STEP.init(EXAMPLE), steps)
    state = ONE_STEP.add(state, jax.tree.map(lambda rows: rows[:0], steps))
    assert [row[0] for row in drawable(ONE_STEP, state)] == [29, *range(100, 109)]
    assert int(ONE_STEP.stats(state).displaced) == 29


def test_observations_are_compared_whole_and_nan_is_itself():
    def obs(last):
        return {"image": np.zeros((2, 2), np.uint8), "pose": np.float32([np.nan, last])}

    buffer = jxr.TrajectoryBuffer(12, view=jxr.NStep(2, 0.5))
    state = buffer.init(jxr.Step(obs(0), 0, np.zeros(2), obs(0), False, False))
    for now, then in [(0, 1), (1, 2), (3, 4)]:
        state = buffer.add(state, jxr.Step(obs(now), 0, [1, 2], obs(then), False, False))
    data = buffer.contents(state).trim().data
    assert data.reward.tolist() == [[1.5, 3], [1, 2]]
    assert data.next_obs["pose"][:, 1].tolist() == [2, 2]


def test_the_period_of_an_endless_episode_holds_long_after_the_ring_wraps():
    buffer = jxr.TrajectoryBuffer(12, view=jxr.Sequences(2, period=5))
    state = play(buffer, episode(0, 103))
    assert buffer.contents(state).trim().data.obs[:, 0].tolist() == [95, 100]
    assert state.index.ring.info.max() < 12 + 2 * 5  # So it cannot overflow.


ENVS = [
    episode(0, 4, "terminated") + episode(5, 5),
    episode(20, 1, "truncated") + episode(22, 8),
    episode(40, 9),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "sampler", "starts"),
    [
        (jxr.NStep(2, history=2), jxr.Uniform(), [3, 5, 6, 7, 8, *range(22, 29), 40]),
        (jxr.Sequences(2, period=3), jxr.Uniform(), [3, 5, 8, 22, 25, 28, 40]),
        (jxr.NStep(3), jxr.Prioritized(1, 0), [2, 3, 5, 6, 7, 22, 23, 24, 25, 26, 27]),
    ],
    ids=["spans", "period", "prioritized"],
)
def test_probabilities_are_exact_over_environments_that_hold_unequal_amounts(view, sampler, starts):
    buffer = jxr.TrajectoryBuffer(27, num_envs=3, view=view, sampler=sampler)
    steps = chunk(*ENVS)
    steps = steps._replace(action=steps.obs)
    state = buffer.add(buffer.init(EXAMPLE), steps, mask=steps.obs < 42, priority=steps.obs)
    weights = np.zeros(50)
    weights[starts] = starts if isinstance(sampler, jxr.Prioritized) else 1
    for by in [None, sampler]:
        batch = buffer.sample(state, KEY, 50_000, by=by)
        drawn = np.reshape(batch.data.action, (50_000, -1))[:, 0]
        assert_distributed(drawn, weights)
        np.testing.assert_allclose(batch.probability, weights[drawn] / weights.sum(), rtol=1e-5)


def reaching(**options):
    return jxr.Hindsight(
        lambda obs: obs["at"],
        lambda step, goal: -1 * (step.next_obs["at"] != goal),
        terminated_fn=lambda step, goal: step.next_obs["at"] == goal,
        gamma=0.5,
        **options,
    )


def aimed(steps):
    def obs(at):
        return {"at": at, "desired_goal": at * 0 + 9}

    return steps._replace(obs=obs(steps.obs), next_obs=obs(steps.next_obs))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["future", "final"])
def test_hindsight_relabels_its_share_with_goals_of_the_same_episode(strategy):
    buffer = jxr.TrajectoryBuffer(12, view=reaching(strategy=strategy, share=0.6))
    steps = aimed(chunk(episode(0, 4, "truncated") + episode(5, 1, "terminated")))
    data = buffer.sample(buffer.add(buffer.init(aimed(EXAMPLE)), steps), KEY, 50_000).data
    at, goal = np.asarray(data.obs["at"]), np.asarray(data.obs["desired_goal"])
    chances = np.zeros((6, 10))
    for start, last in [(0, 4), (1, 4), (2, 4), (3, 4), (5, 6)]:
        goals = range(start + 1 if strategy == "future" else last, last + 1)
        chances[start, goals], chances[start, 9] = 0.6 / len(goals), 0.4
    assert_distributed(at * 10 + goal, chances)
    np.testing.assert_array_equal(data.next_obs["desired_goal"], goal)
    reached = goal == at + 1
    np.testing.assert_array_equal(data.reward, np.where(goal == 9, 1, reached - 1))
    np.testing.assert_array_equal(data.discount, np.where(reached | (at == 5), 0, 0.5))


@pytest.mark.slow
def test_mapped_buffers_release_whole_episodes_of_their_own_lengths():
    def drawn(gamma, length):
        view = dataclasses.replace(reaching(strategy="final"), gamma=gamma)
        buffer = jxr.TrajectoryBuffer(50, view=view, sampler=jxr.Prioritized(epsilon=0))
        steps = aimed(chunk(episode(0, 40)))
        state = buffer.add(buffer.init(aimed(EXAMPLE)), steps, mask=steps.obs["at"] < length)
        state = buffer.end_episodes(state, length > 2)
        return buffer.total_weight(state), buffer.contents(state).data.discount[0]

    total, discount = jax.jit(jax.vmap(drawn))(np.float32([0.5, 0.25, 1]), np.array([2, 40, 17]))
    assert (total.tolist(), discount.tolist()) == ([0, 40, 17], [0, 0.25, 1])


@pytest.mark.parametrize("history", [1, 4, 32])
def test_frames_of_episodes_of_100_steps_take_at_most_1_1_frames_a_step(history):
    view, frame = jxr.NStep(3, history=history), np.zeros((84, 84), np.uint8)
    buffer = jxr.TrajectoryBuffer(1010, view=view, sampler=jxr.Prioritized())
    assert buffer.nbytes(EXAMPLE._replace(obs=frame, next_obs=frame)) <= 1.1 * 1000 * frame.nbytes


def test_episodes_of_100_steps_fill_all_but_one_slot_in_101():
    buffer = jxr.TrajectoryBuffer(1010)
    steps = chunk([step for i in range(10) for step in episode(1000 * i, 100, "terminated")])
    assert buffer.size(buffer.add(buffer.init(EXAMPLE), steps)) == 1000


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@new_gymnasium
def test_both_autoreset_modes_store_what_a_lone_environment_plays(mode):
    def make():
        return gym.make("CartPole-v1", max_episode_steps=9)

    envs = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)
    obs, _ = envs.reset(seed=0)
    buffer = jxr.TrajectoryBuffer(300, num_envs=3, view=jxr.NStep(gamma=0.5))
    replay = jxr.Stateful(buffer, jxr.Step(obs[0], 0, 0.0, obs[0], False, False, extras=0))
    skip = np.zeros(3, bool)
    for _ in range(60):
        after, reward, terminated, truncated, info = envs.step(action := np.zeros(3, int))
        next_obs = after.copy()
        for env in np.flatnonzero(info.get("_final_obs", [])):
            next_obs[env] = info["final_obs"][env]
        step = jxr.Step(obs, action, reward, next_obs, terminated, truncated, np.arange(3))
        replay.add(step, mask=~skip)
        obs, skip = after, (terminated | truncated) & (mode == "NextStep")

    data, endings = replay.contents().trim().data, set()
    for env in range(3):
        lone = make()
        obs, _ = lone.reset(seed=env)
        for row in np.flatnonzero(data.extras == env):
            next_obs, _, terminated, truncated, _ = lone.step(0)
            np.testing.assert_array_equal([data.obs[row], data.next_obs[row]], [obs, next_obs])
            assert data.discount[row] == 0.5 * (not terminated)
            endings.add((terminated, truncated))
            obs = lone.reset()[0] if terminated or truncated else next_obs
    assert {(True, False), (False, True)} <= endings
    assert len(replay) > 150
    assert int(replay.stats().cuts) == 0


def test_stateful_pads_chunks_in_time_and_ends_episodes():
    replay = jxr.Stateful(jxr.TrajectoryBuffer(200, num_envs=2), EXAMPLE)
    replay.offer(chunk(episode(0, 1), episode(50, 1)))
    replay.offer(chunk(episode(1, 2), episode(51, 2)))
    replay.offer(chunk(episode(3, 3), episode(53, 3)))
    with compilations() as compiled:
        receipt = replay.offer(chunk(episode(6, 4), episode(56, 4)))
    assert not compiled
    assert replay.get(receipt.ids).data.obs.tolist() == [6, 56, 7, 57, 8, 58, 9, 59]
    replay.end_episodes(np.array([True, False]))
    assert (len(replay), int(replay.stats().cuts)) == (20, 1)
    with pytest.raises(TypeError, match="A TrajectoryBuffer has no pop"):
        replay.pop(1)


def test_64_bit_mode_keeps_the_types_of_the_state():
    with enable_x64(True):
        buffer = jxr.TrajectoryBuffer(12, view=reaching(strategy="final"))
        empty = buffer.init(aimed(EXAMPLE))
        state = buffer.add(empty, aimed(chunk(episode(2**40, 1, "truncated"))))
        assert buffer.sample(state, KEY, 1).data.obs["at"].tolist() == [2**40]
        assert types(state) == types(empty)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("view", "sampler", "stack", "envs"),
    [
        (jxr.NStep(), jxr.Uniform(), (), 1),
        (jxr.NStep(3, history=4), jxr.Prioritized(), (), 3),
        (jxr.Sequences(5, 2, 2), jxr.Uniform(), (), 3),
        (reaching(strategy="final"), jxr.Prioritized(), (2,), 3),
    ],
    ids=["one-step", "n-step", "sequences", "mapped hindsight"],
)
def test_a_compiled_loop_copies_nothing_and_lowers_for_accelerators(view, sampler, stack, envs):
    buffer = jxr.TrajectoryBuffer(2**17, num_envs=envs, view=view, sampler=sampler)

    def step(state, x):
        state = buffer.add(state, x[1], mask=x[1].reward > 0)
        batch = buffer.sample(state, x[0], 8)
        errors = jnp.abs(batch.data.reward).reshape(8, -1).sum(axis=1)
        return buffer.update_priorities(state, batch.ids, errors), batch

    def loop(state, steps):
        return jax.lax.scan(step, state, (keys(9), steps))

    args = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((*stack, *leaf.shape), leaf.dtype),
        jax.eval_shape(lambda: (buffer.init(aimed(EXAMPLE)), aimed(chunk(*ENVS[:envs])))),
    )
    loop = jax.jit(jax.vmap(loop) if stack else loop, donate_argnums=0)
    assert loop.lower(*args).compile().memory_analysis().temp_size_in_bytes < buffer.capacity
    assert jax.export.export(loop, platforms=["cuda", "tpu"])(*args).platforms == ("cuda", "tpu")


@pytest.mark.optimized
def test_assert_in_place_watches_the_observations():
    buffer = jxr.TrajectoryBuffer(1000)

    def keep_the_old_ones(state):
        return buffer.add(state, EXAMPLE), state.obs

    with pytest.raises(AssertionError, match=r"state\.obs\..* is copied"):
        assert_in_place(keep_the_old_ones, buffer.init(EXAMPLE))


PAIR = jxr.TrajectoryBuffer(13, num_envs=2)
NOW = jax.tree.map(lambda value: np.full(2, value), EXAMPLE)


def draw_with(**options):
    view = dataclasses.replace(reaching(), **options)
    buffer = jxr.TrajectoryBuffer(12, view=view)
    return buffer.sample(buffer.init(aimed(EXAMPLE)), KEY, 1)


MISTAKES = {
    r"takes 7 observations, so num_envs=2 needs at least 14": lambda: jxr.TrajectoryBuffer(
        13, num_envs=2, view=jxr.NStep(3, history=4)
    ),
    r"view must be a part": lambda: jxr.TrajectoryBuffer(9, view=jxr.NStep),
    r"gamma must be a finite number, from 0 to 1, but is 99": lambda: jxr.NStep(gamma=99),
    r"n must be at least 1": lambda: jxr.NStep(0),
    r"padding must be 'repeat' or 'zeros'": lambda: jxr.NStep(padding="zero"),
    r"burn_in must be at least 0": lambda: jxr.Sequences(4, burn_in=-1),
    r"strategy must be 'future' or 'final'": lambda: reaching(strategy="past"),
    r"relabel_fn must be a function": lambda: reaching(relabel_fn="goal"),
    r"reward_fn\(step, goal\) has shape \(2,\)": lambda: draw_with(
        reward_fn=lambda step, goal: jnp.zeros(2)
    ),
    r"example must be a jxr.Step": lambda: PAIR.init(EXAMPLE._asdict()),
    r"example.terminated has shape \(2,\)": lambda: PAIR.init(NOW),
    r"example.next_obs \(3,\)": lambda: PAIR.init(EXAMPLE._replace(next_obs=np.zeros(3))),
    r"steps.obs has shape \(\).* Pass \(2,\) or \(time, 2\)": lambda: play(PAIR, [EXAMPLE]),
    r"steps.obs has shape \(2,\).* Pass \(1,\) or \(time, 1\) or \(\)": lambda: play(
        ONE_STEP, [NOW]
    ),
    r"steps.terminated has dtype float64": lambda: play(PAIR, [NOW._replace(terminated=[0.5, 1])]),
    r"mask has shape \(3,\)": lambda: PAIR.end_episodes(PAIR.init(EXAMPLE), np.ones(3, bool)),
    r"differs in capacity, num_envs": lambda: PAIR.size(ONE_STEP.init(EXAMPLE)),
    r"the sizes of its view": lambda: EPISODES.size(ONE_STEP.init(EXAMPLE)),
    r"is of type BufferState": lambda: PAIR.size(jxr.uniform(12).init(0)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_misused_trajectory_buffer_names_the_mistake(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_capacity_is_shared_equally_and_a_state_shows_its_size():
    assert PAIR.capacity == 12
    assert repr(play(PAIR, [NOW])) == (
        "TrajectoryState(size=2, obs: int32[], action: int32[], reward: float32[])"
    )
