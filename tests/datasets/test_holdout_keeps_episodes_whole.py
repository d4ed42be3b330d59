"""`holdout` splits whole episodes, alike in memory and in a stream, and loses nothing."""

import numpy as np
import pytest
from helpers import bits

from jaxreplay import datasets

# Each episode's rows, and whether it terminates. One row that is truncated gives no step.
EPISODES = [(3, True), (1, False), (4, False), (1, True), (2, False), (1, False), (5, True)]


def write(path, first):
    """An observation and a reward are the episode's number, counted from `first`."""
    lengths, terminates = map(np.array, zip(*EPISODES, strict=True))
    number = np.repeat(first + np.arange(len(lengths)), lengths).astype(np.float32)
    ends = np.diff(number, append=-1) != 0
    terminals = ends & np.repeat(terminates, lengths)
    flags = {"terminals": terminals, "timeouts": ends & ~terminals}
    np.savez(path, observations=number[:, None], actions=number[:, None], rewards=number, **flags)
    return path


@pytest.fixture
def files(tmp_path):
    return [write(tmp_path / "a.npz", 1), write(tmp_path / "b.npz", 8)]


def numbers(episodes):
    return np.unique(episodes.steps.obs).astype(int).tolist()


def rows_of(number):
    return EPISODES[(number - 1) % len(EPISODES)][0]


@pytest.mark.parametrize("seed", range(4))
def test_both_sides_of_a_holdout_have_whole_episodes_with_their_own_returns_and_rows(files, seed):
    whole = datasets.load(files)
    train, validation = whole.holdout(0.3, seed)
    held = numbers(validation)
    assert len(held) == len(validation) == 3
    assert sorted(held + numbers(train)) == numbers(whole)
    for side, episodes in [(validation, held), (train, [n for n in range(1, 15) if n not in held])]:
        assert side.returns.tolist() == [number * rows_of(number) for number in episodes]
        assert side.rows == sum(map(rows_of, episodes))
        is_own = np.isin(whole.steps.obs[:, 0], episodes)
        for name in ("obs", "next_obs", "reward", "terminated", "truncated"):
            np.testing.assert_array_equal(
                getattr(side.steps, name), getattr(whole.steps, name)[is_own]
            )


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_holds_out_the_same_episodes_as_load_even_in_a_second_holdout(files, seed):
    def sides(source):
        train, validation = source.holdout(0.3, seed)
        return [validation, *train.holdout(0.5, seed)]

    for held, streamed in zip(
        sides(datasets.load(files)), sides(datasets.Stream(files)), strict=True
    ):
        assert bits(streamed.load().steps) == bits(held.steps)
        assert streamed.summary() == held.summary()


def test_each_episode_is_as_likely_to_be_held_out(files):
    whole = datasets.load(files)
    held = [number for seed in range(500) for number in numbers(whole.holdout(0.2, seed)[1])]
    counts = np.unique(held, return_counts=True)[1]
    assert len(counts) == 10
    assert np.abs(counts - 100).max() < 4 * np.sqrt(500 * 0.2 * 0.8)


@pytest.mark.parametrize(("fraction", "count"), [(1e-9, 1), (0.999, 9)])
def test_each_side_of_a_holdout_gets_at_least_one_episode(files, fraction, count):
    assert len(datasets.load(files).holdout(fraction)[1]) == count


def test_a_side_of_a_holdout_saves_and_loads_unchanged(files, tmp_path):
    _, validation = datasets.Stream(files).holdout(0.3)
    validation.save(tmp_path / "validation")
    assert datasets.load(tmp_path / "validation").summary() == validation.summary()


def test_a_stream_whose_files_changed_after_holdout_is_refused(files):
    train, _ = datasets.Stream(files).holdout(0.3)
    with np.load(files[1]) as file:
        first_rows = {name: column[:3] for name, column in file.items()}
    np.savez(files[1], **first_rows)
    with pytest.raises(ValueError, match="had 10 episodes when holdout split it, and now has 6"):
        train.load()


@pytest.mark.parametrize("source", [datasets.load, datasets.Stream])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "fraction is 0"),
        ((10,), "fraction is 10"),
        (("a",), "'a'"),
        ((0.5, -1), "seed is -1"),
    ],
)
def test_holdout_names_a_bad_fraction_or_seed(files, source, arguments, message):
    with pytest.raises(ValueError, match=message):
        source(files).holdout(*arguments)


def test_holdout_refuses_a_single_episode():
    one = datasets.Episodes.from_arrays(obs=np.eye(3), action=[0, 1, 0], reward=np.ones(3))
    with pytest.raises(ValueError, match="needs two episodes"):
        one.holdout(0.5)
