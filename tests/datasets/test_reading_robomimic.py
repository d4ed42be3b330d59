"""robomimic's splits, ends and empty demonstrations, as its scripts and Isaac Lab write them."""

import h5py
import numpy as np
import pytest

from jaxreplay import datasets


@pytest.fixture
def path(tmp_path):
    return tmp_path / "demos.hdf5"


def write(path, dones, *, rewards=None, next_obs=False, masks=()):
    """Writes a demonstration for each list of flags. By default number i has the return i."""
    with h5py.File(path, "w") as file:
        for number, flags in enumerate(dones):
            rows = np.arange(float(len(flags)))
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"obs/joints": rows, "actions": rows, "dones": flags})
            demo["rewards"] = number * (rows == 0) if rewards is None else rewards[number]
            if next_obs:
                demo["next_obs/joints"] = rows + 1
        for key, numbers in dict(masks).items():
            file[f"mask/{key}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return path


def terminal_episodes(episodes):
    steps = episodes.steps
    return steps.terminated[steps.terminated | steps.truncated].tolist()


SUCCESSES = [[0, 1], [0, 0, 1], [0, 0, 0]]  # done_mode 0
LAST_ROWS = [[0, 1], [0, 0, 1], [0, 0, 1]]  # done_mode 1
BOTH = [[0, 1], [0, 1, 1], [0, 0, 1]]  # done_mode 2


@pytest.mark.parametrize("next_obs", [False, True])
@pytest.mark.parametrize(
    ("dones", "options", "terminated"),
    [
        ([*SUCCESSES, [0, 0, 1]], {}, [1, 1, 0, 1]),
        (SUCCESSES, {"time_limit": 3}, [1, 0, 0]),
        (LAST_ROWS, {}, [1, 0, 0]),
        (LAST_ROWS[:2], {}, [1, 1]),
        (LAST_ROWS[:2], {"time_limit": 3}, [1, 0]),
        (LAST_ROWS, {"done": "terminated"}, [1, 1, 1]),
        (LAST_ROWS, {"done": "truncated"}, [0, 0, 0]),
        (BOTH, {}, [1, 1, 0]),
        (BOTH, {"time_limit": 3}, [1, 1, 0]),
    ],
)
def test_each_done_mode_tells_a_success_from_a_time_limit(
    path, dones, options, terminated, next_obs
):
    episodes = datasets.load(write(path, dones, next_obs=next_obs), **options)
    assert terminal_episodes(episodes) == terminated


@pytest.mark.parametrize("next_obs", [False, True])
def test_a_success_on_the_last_row_keeps_its_reward_though_all_lengths_are_equal(path, next_obs):
    flags = [[0, 0, 1]] * 2
    steps = datasets.load(write(path, flags, rewards=flags, next_obs=next_obs)).steps
    assert steps.reward.tolist() == steps.terminated.tolist() == [0, 0, 1] * 2


def test_the_time_limit_is_inferred_from_every_robomimic_split(path):
    write(path, LAST_ROWS, masks={"train": [0, 1], "valid": [2]})
    assert terminal_episodes(datasets.load(path)) == [1, 0]


@pytest.mark.parametrize(
    ("masks", "split", "read"),
    [
        ({}, None, [0, 1, 2]),
        ({"train": [2, 0], "valid": [1]}, None, [0, 2]),
        ({"train": [2, 0], "valid": [1]}, "valid", [1]),
        ({"train": [2, 0], "valid": [1]}, "all", [0, 1, 2]),
        ({"good": [1, 2]}, None, [1, 2]),
        ({"20_percent": [1], "50_percent": [1, 2]}, None, [0, 1, 2]),
        ({"20_percent": [1], "50_percent": [1, 2]}, "20_percent", [1]),
    ],
)
def test_split_picks_a_key_of_mask(path, masks, split, read):
    assert datasets.load(write(path, BOTH, masks=masks), split=split).returns.tolist() == read


@pytest.mark.parametrize(
    ("masks", "split", "message"),
    [
        ({"better": [0], "worse": [1]}, None, "2 others: better, worse"),
        ({}, "train", "no split 'train'. It has none"),
        ({"train": [0], "valid": []}, "valid", "mask/valid names none of its demonstrations"),
    ],
)
def test_a_split_that_is_unclear_or_absent_is_refused(path, masks, split, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(write(path, BOTH, masks=masks), split=split)


def test_demonstrations_that_a_mask_lists_and_the_file_lacks_are_named(path):
    with pytest.warns(RuntimeWarning, match="train lacks 1 of 2 demonstrations: demo_7"):
        assert len(datasets.load(write(path, BOTH, masks={"train": [0, 7]}))) == 1


def test_empty_demonstrations_are_left_out_and_noted(path):
    with h5py.File(write(path, [[], [0, 1], [0, 1]]), "a") as file:
        file["data/demo_3/initial_state/joints"] = [[0.0]]
        file["data/demo_3"].attrs["num_samples"] = 0
        file.create_group("data/demo_4")
    stream = datasets.Stream(path)
    assert [part.returns.tolist() for part in stream] == [[1], [2]]
    assert stream.notes[0].endswith("no steps are left out: demo_0, demo_3, demo_4.")


@pytest.mark.parametrize("lost", ["data/demo_0/rewards", "data/demo_1/actions"])
def test_a_demonstration_that_lacks_a_column_of_the_others_is_refused(path, lost):
    with h5py.File(write(path, BOTH), "a") as file:
        del file[lost]
    with pytest.raises(ValueError, match=f"it lacks {lost}"):
        datasets.load(path)


def test_isaac_labs_success_terminates_a_demonstration(path):
    with h5py.File(write(path, [[0, 0, 0]] * 2), "a") as file:
        for number, demo in enumerate(file["data"].values()):
            del demo["dones"]
            demo.attrs["success"] = number == 0
    assert terminal_episodes(datasets.load(path)) == [1, 0]
