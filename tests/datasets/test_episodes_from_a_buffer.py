"""`from_buffer` gives the episodes that were played, or says why it cannot."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from helpers import bits

import jaxreplay as jxr
from jaxreplay.datasets import Episodes

pytestmark = pytest.mark.usefixtures("quick_compile")

ROWS = 240


class Walk(NamedTuple):
    """A random walk in the plane, or on a line of `cells`."""

    cells: int = 0
    fixed_start: bool = False

    def reset(self, rng):
        if self.cells:
            return np.int32(0 if self.fixed_start else rng.integers(self.cells))
        return np.float32(rng.normal(size=2) * (not self.fixed_start))

    def step(self, rng, obs):
        if self.cells:
            return np.int32(np.clip(obs + rng.integers(-2, 3), 0, self.cells - 1))
        return np.float32(obs + rng.normal(size=2))


def play(walk, num_envs, *, masks=False, resets=False, chunk=1):
    """Returns steps in the order of their adds. A step's action is the number of its episode.

    With `masks`, an environment gives no row while it resets. With `resets`, some are not flagged.
    """
    rng, rows, episode = np.random.default_rng(0), {}, 0
    for env in range(num_envs):
        obs, time = walk.reset(rng), 0
        episode += 1
        while time < ROWS // num_envs:
            reached, ended = walk.step(rng, obs), rng.random() < 0.05
            step = jxr.Step(obs, np.int32(episode), np.float32(rng.random()), reached, ended, False)
            rows[time // chunk, env, time] = step
            obs = walk.reset(rng) if ended or (resets and rng.random() < 0.05) else reached
            episode += ended or not np.array_equal(obs, reached)
            time += 1 + (masks and ended)
    return jax.tree.map(lambda *column: np.array(column), *(rows[key] for key in sorted(rows)))


def holding(steps, buffer=jxr.uniform(ROWS)):  # noqa: B008 (a buffer is frozen)
    """Returns the buffer and its state. The add is padded, so that all tests share one trace."""
    count = len(steps.reward)
    padded = jax.tree.map(lambda column: column[np.arange(ROWS) % count], steps)
    state = buffer.init(jax.tree.map(lambda column: column[0], steps))
    options = {"priority": padded.reward, "key": jax.random.key(0)}
    return buffer, buffer.add(state, padded, mask=np.arange(ROWS) < count, **options)


def assert_episodes(found, steps):
    """Each episode that was played comes whole, in order, and with its own return."""
    numbers = np.unique(steps.action)
    ends = np.flatnonzero(found.steps.terminated | found.steps.truncated)
    assert sorted(found.steps.action[ends]) == numbers.tolist()
    for number, logged, rewards in zip(
        found.steps.action[ends],
        found.returns,
        np.split(found.steps.reward, ends + 1),
        strict=False,
    ):
        np.testing.assert_array_equal(rewards, steps.reward[steps.action == number])
        assert logged == pytest.approx(steps.reward[steps.action == number].sum(), rel=1e-5)


@pytest.mark.parametrize("fixed_start", [False, True])
@pytest.mark.parametrize("num_envs", [1, 2, 5])
@pytest.mark.parametrize(
    "how",
    [{}, {"masks": True}, {"resets": True}, {"chunk": 8}, {"chunk": 8, "masks": True}],
    ids=str,
)
def test_the_observations_tell_which_step_continues_which(how, num_envs, fixed_start):
    steps = play(Walk(fixed_start=fixed_start), num_envs, **how)
    assert_episodes(Episodes.from_buffer(*holding(steps)), steps)
    assert_episodes(Episodes.from_buffer(*holding(steps), num_envs=num_envs), steps)


@pytest.mark.parametrize("masks", [False, True])
def test_episodes_whose_start_was_displaced_keep_their_other_steps_and_say_so(masks):
    steps = play(Walk(), 3, masks=masks)
    episodes = Episodes.from_buffer(*holding(steps, jxr.uniform(100)))
    assert_episodes(episodes, jax.tree.map(lambda column: column[-100:], steps))
    (text,) = episodes.missing
    assert text.startswith(f"{len(steps.reward) - 100} of {len(steps.reward)} steps had left")
    assert Episodes.from_buffer(*holding(steps)).missing == ()


@pytest.mark.parametrize("masks", [False, True])
def test_observations_that_were_rounded_apart_still_chain(masks):
    steps = play(Walk(), 3, masks=masks)
    steps = steps._replace(next_obs=steps.next_obs * np.float32(1 + 6 * 2.0**-23))
    assert_episodes(Episodes.from_buffer(*holding(steps)), steps)


@pytest.mark.parametrize("num_envs", [2, 5])
def test_shared_observations_chain_where_every_add_had_a_row_of_each_environment(num_envs):
    steps = play(Walk(cells=6), num_envs)
    assert_episodes(Episodes.from_buffer(*holding(steps)), steps)


@pytest.mark.parametrize("how", [{"masks": True}, {"chunk": 8}], ids=str)
@pytest.mark.parametrize("num_envs", [None, 1, 3])
def test_shared_observations_in_any_other_order_are_refused(how, num_envs):
    with pytest.raises(ValueError, match=r"cannot be told apart.*unrelated=True"):
        Episodes.from_buffer(*holding(play(Walk(cells=6), 3, **how)), num_envs=num_envs)


def test_shared_observations_with_unflagged_resets_need_the_number_of_environments():
    steps = play(Walk(cells=6), 3, resets=True)
    with pytest.raises(ValueError, match="pass their number as num_envs"):
        Episodes.from_buffer(*holding(steps))
    assert_episodes(Episodes.from_buffer(*holding(steps), num_envs=3), steps)


def test_observations_that_never_change_need_the_number_of_environments():
    steps = play(Walk(cells=1), 2)
    with pytest.raises(ValueError, match="pass their number as num_envs"):
        Episodes.from_buffer(*holding(steps))
    assert_episodes(Episodes.from_buffer(*holding(steps), num_envs=2), steps)


@pytest.mark.parametrize("walk", [Walk(), Walk(cells=6)])
@pytest.mark.parametrize("given", [1, 2, 8])
def test_from_buffer_refuses_a_wrong_number_of_environments(walk, given):
    with pytest.raises(ValueError, match=f"num_envs is {given}, but .* those of 4 environments"):
        Episodes.from_buffer(*holding(play(walk, 4)), num_envs=given)


def test_too_few_environments_for_masked_rows_are_refused():
    with pytest.raises(ValueError, match="those of at least 4 environments"):
        Episodes.from_buffer(*holding(play(Walk(), 4, masks=True)), num_envs=3)


@pytest.mark.parametrize("walk", [Walk(), Walk(2), Walk(6), Walk(6, fixed_start=True), Walk(50)])
def test_one_environment_with_unflagged_resets_gives_its_rows_in_order(walk):
    steps = play(walk, 1, resets=True)
    expected = Episodes.from_arrays(**steps._asdict())
    assert_episodes(expected, steps)
    assert bits(Episodes.from_buffer(*holding(steps)).steps) == bits(expected.steps)


@pytest.mark.parametrize("overflow", [jxr.Reservoir(), jxr.DropLowest()])
def test_a_buffer_that_chose_among_its_steps_gives_them_only_as_unrelated(overflow):
    buffer, state = holding(play(Walk(), 1), jxr.Buffer(100, overflow=overflow))
    with pytest.raises(ValueError, match=r"has dropped 140 steps.*unrelated=True"):
        Episodes.from_buffer(buffer, state)
    held = buffer.contents(state).trim().data
    episodes = Episodes.from_buffer(buffer, state, unrelated=True)
    assert bits(episodes.steps) == bits(held._replace(truncated=~held.terminated))
    assert episodes.returns.tolist() == held.reward.tolist()


def test_from_buffer_refuses_shuffled_steps():
    order = np.random.default_rng(0).permutation(ROWS)
    steps = jax.tree.map(lambda column: column[order], play(Walk(), 1))
    with pytest.raises(ValueError, match=r"not in order of time.*unrelated=True"):
        Episodes.from_buffer(*holding(steps))


def test_from_buffer_reads_the_named_source_of_a_mix():
    steps = play(Walk(), 2)
    example = jax.tree.map(lambda column: column[0], steps)
    replay = jxr.Stateful(jxr.Mixed([jxr.uniform(4), jxr.uniform(ROWS)]), (example, example))
    replay.add(example)
    replay.add(steps, source=1)
    assert_episodes(Episodes.from_buffer(replay, source=1), steps)
    assert Episodes.from_buffer(replay.buffer, replay.state, source=0).transitions == 1
    with pytest.raises(ValueError, match="Pass source=0 to 1"):
        Episodes.from_buffer(replay)
    with pytest.raises(ValueError, match="only a Mixed has sources"):
        Episodes.from_buffer(*holding(steps), source=1)


def test_a_cut_of_a_sequence_buffer_ends_the_episode_though_the_observations_match():
    buffer, step = jxr.SequenceBuffer(4, length=1), jxr.Step(0, 0, 1.0, 0, False, False)
    state = buffer.end_episodes(buffer.add(buffer.init(step), step))
    state = buffer.add(buffer.add(state, step), step)
    assert Episodes.from_buffer(buffer, state).returns.tolist() == [1, 2]
