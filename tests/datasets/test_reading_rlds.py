"""RLDS folders and shards: their features, splits and ends, whole and partly downloaded."""

import re
import sys
import zlib

import cv2
import numpy as np
import pytest
from rlds_files import example, framed, group, record, tensor, write, write_described

from jaxreplay import datasets


def firsts(episodes):
    return (-episodes.steps.obs["count"][::2]).tolist()


def test_features_get_their_shapes_and_types_back_and_text_is_left_out(tmp_path):
    write(tmp_path, train=[[record(0)], [record(3)]])
    episodes, now = datasets.load(tmp_path), [0, 1, 3, 4]
    expected = {
        "state": np.float32([np.full((2, 2), row) for row in now]),
        "image": np.uint8([np.full((2, 3, 3), row) for row in now]),
        "count": -np.int32(now),
        "packed": np.int16([[row, 300] for row in now]),
    }
    assert episodes.steps.obs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(episodes.steps.obs[name], values, strict=True)
    assert episodes.steps.next_obs["count"].tolist() == [-1, -2, -4, -5]
    assert episodes.steps.action.tolist() == [[0], [10], [30], [40]]
    assert (episodes.rows, episodes.steps.truncated.tolist()) == (6, [0, 1, 0, 1])


def write_steps(folder, *episodes, described=(), **splits):
    """Writes episodes that are given as columns. Observations count up, and actions down."""

    def encoded(columns):
        rows = np.arange(float(len(columns["reward"])))
        usual = {"observation": rows, "action": -rows, "reward": np.float32(columns["reward"])}
        return example(columns | usual | {k: v for k, v in columns.items() if k != "reward"})

    splits = splits or {"train": episodes}
    names = ["observation", "action", *next(iter(splits.values()))[0]]
    step = {name: tensor("bool" if name.startswith("is_") else "float32") for name in names}
    step = {name: kind for name, kind in step.items() if "/" not in name} | dict(described)
    shards = {name: [list(map(encoded, split))] for name, split in splits.items()}
    write_described(folder, group(**step), shards)
    return folder


def ending(rows, flag="is_terminal", value=1):
    return {"reward": [1] * (rows - 1) + [0], flag: [0] * (rows - 1) + [value]}


@pytest.mark.parametrize(
    ("reward", "is_terminal", "rewards", "total", "terminated"),
    [
        ([0, 0, 1], [0, 0, 1], [0, 1], 1, True),
        ([0.1, 0, 1], [0, 0, 1], [0.1, 1], 1.1, True),
        ([0.1, 0, 0], [0, 0, 1], [0.1, 0], 0.1, True),
        ([-1, -2, 10], [0, 0, 1], [-1, 8], 7, True),
        ([1, 1, 1], [0, 0, 1], [1, 2], 3, True),
        ([0, 1, 0], [0, 1, 0], [0, 1], 1, True),  # The last step pads,
        ([0, 1, 1], [0, 1, 1], [0, 1], 1, True),  # or repeats the one before.
        ([1, 1, 1], [1, 1, 1], [1, 2], 3, True),  # Every step is at the goal.
        ([1, 2, np.nan], [0, 0, 0], [1, 2], 3, False),
        ([1, 2, -np.inf], [0, 0, 1], [1, 2], 3, True),
        ([1, 2, 4], [0, 0, 0], [1, 2], 7, False),  # D4RL's last step has no next observation.
        ([0, 0, 1], [0, 0, 0], [0, 1], 1, True),
    ],
)
def test_the_last_steps_reward_counts_once(
    tmp_path, reward, is_terminal, rewards, total, terminated
):
    columns = {"reward": reward, "is_terminal": is_terminal, "action": [0, 0, np.nan]}
    episodes = datasets.load(write_steps(tmp_path, columns))
    steps = episodes.steps
    assert steps.reward.dtype == np.float32
    assert steps.reward.tolist() == pytest.approx(rewards)
    assert episodes.returns.tolist() == pytest.approx([total])
    assert steps.terminated.tolist() == [False, terminated]
    assert steps.truncated.tolist() == [False, not terminated]
    assert steps.next_obs.tolist() == [1, 2]


def test_a_last_step_that_copies_the_one_before_adds_no_reward_though_no_flag_shows_it(tmp_path):
    copied = {"observation": [0.0, 1.0, 1.0], "action": [5.0, 6.0, 6.0], "reward": [0, 1, 1]}
    episodes = datasets.load(write_steps(tmp_path, copied | {"is_terminal": [0, 0, 1]}))
    assert (episodes.steps.reward.tolist(), episodes.returns.tolist()) == ([0, 1], [1])


def test_an_episode_of_one_rewarded_terminal_step_gives_that_step(tmp_path):
    steps = datasets.load(write_steps(tmp_path, {"reward": [3], "is_terminal": [1]})).steps
    assert (steps.reward.tolist(), steps.terminated.tolist()) == ([3], [True])


def test_a_final_observation_may_be_garbage_only_if_it_is_terminal(tmp_path):
    garbage = {"observation": [0, 1, np.nan]}
    write_steps(tmp_path, ending(3) | garbage, ending(3, value=0) | garbage)
    parts = iter(datasets.Stream(tmp_path))
    assert next(parts).steps.next_obs.tolist() == [1, 1]
    with pytest.raises(ValueError, match=re.escape("steps/observation[2] is nan")):
        next(parts)


def terminal_episodes(episodes):
    steps = episodes.steps
    return steps.terminated[steps.terminated | steps.truncated].tolist()


@pytest.mark.parametrize(
    ("flag", "options", "terminated"),
    [
        ("is_last", {}, [1, 0, 0]),
        ("is_last", {"done": "terminated"}, [1, 1, 1]),
        ("is_last", {"done": "truncated"}, [0, 0, 0]),
        ("is_last", {"time_limit": 9}, [1, 1, 1]),
        ("is_terminal", {}, [1, 1, 1]),
        ("is_terminal", {"time_limit": 3}, [1, 0, 0]),
        ("is_terminal", {"done": "truncated"}, [0, 0, 0]),
    ],
)
def test_a_flag_that_ends_every_episode_yields_to_done_and_time_limit(
    tmp_path, flag, options, terminated
):
    write_steps(tmp_path, ending(3, flag), ending(4, flag), ending(4, flag))
    assert terminal_episodes(datasets.load(tmp_path, **options)) == terminated


def test_a_data_set_that_flags_a_time_limit_itself_ignores_the_given_one(tmp_path):
    write_steps(tmp_path, ending(4), ending(3, value=0))
    assert terminal_episodes(datasets.load(tmp_path, time_limit=3)) == [1, 0]


def test_the_time_limit_is_inferred_from_every_rlds_split(tmp_path):
    write_steps(tmp_path, train=[ending(4, "is_last")], val=[ending(4, "is_last")])
    assert terminal_episodes(datasets.load(tmp_path)) == [0]


@pytest.mark.parametrize(
    ("discount", "terminated"),
    [
        ([1, 1, 0, 0], [0, 0, 1]),
        ([1, 1, 1, 0], [0, 0, 0]),
        ([1, 1, 1, np.nan], [0, 0, 0]),
        ([0.99, 0.99, 0, 1], [0, 0, 1]),
        ([1, 0, 1, 1], [0, 1, 0]),
        ([0, 0, 0, 0], [0, 0, 0]),
    ],
)
def test_a_discount_of_zero_terminates_its_step(tmp_path, discount, terminated):
    write_steps(tmp_path, ending(4, value=0) | {"discount": np.float32(discount)})
    assert datasets.load(tmp_path).steps.terminated.tolist() == terminated


def test_discounts_that_vary_are_refused_unless_the_learner_gets_them(tmp_path):
    write_steps(tmp_path, ending(4) | {"discount": [1, 0.5, 1, 1]})
    with pytest.raises(ValueError, match=r"steps/discount\[1\] is 0\.5.*'extras': 'discount'"):
        datasets.load(tmp_path)
    steps = datasets.load(tmp_path, fields={"extras": "discount"}).steps
    assert steps.extras["discount"].tolist() == [1, 0.5, 1]


@pytest.mark.parametrize(
    ("flags", "obs", "returns"),
    [
        ({"is_first": [1, 0, 0, 1, 0, 0]}, [0, 1, 3, 4], [3, 12]),
        ({"is_last": [0, 0, 1, 0, 0, 1]}, [0, 1, 3, 4], [3, 12]),
        ({"is_terminal": [0, 0, 1, 0, 0, 0]}, [0, 1, 3, 4], [3, 12]),
        ({"is_terminal": [0, 1, 0, 0, 0, 0], "is_last": [0, 0, 1, 0, 0, 1]}, [0, 1, 3, 4], [3, 12]),
        ({"is_last": [0, 0, 1, 0, 0, 0], "reward": [1, 2, 0, 0, 0, 0]}, [0, 1], [3]),
        ({"is_last": [0, 1, 1, 1, 1, 1], "reward": [1, 2, 2, 2, 2, 2]}, [0, 1], [3]),
        ({"is_first": [1] * 6, "is_last": [1] * 6}, [0, 1, 2, 3, 4], [15]),
    ],
)
def test_no_step_crosses_an_end_inside_a_record(tmp_path, flags, obs, returns):
    episodes = datasets.load(write_steps(tmp_path, {"reward": [1, 2, 0, 4, 8, 0]} | flags))
    assert episodes.steps.obs.tolist() == obs
    assert episodes.returns.tolist() == returns


@pytest.mark.parametrize("key", ["invalid", "episode_metadata/invalid"])
def test_invalid_and_empty_episodes_are_left_out_and_noted(tmp_path, key):
    step = group(observation=tensor("float32"), action=tensor("float32"), reward=tensor("float32"))
    names = step["featuresDict"]["features"]
    records = [
        example(dict.fromkeys(names, values), {key: [invalid]})
        for values, invalid in [([1.0, 0.0], 0), ([np.nan] * 2, 1), ([], 0), ([2.0, 0.0], 0)]
    ]
    write_described(tmp_path, step, {"train": [records]})
    stream = datasets.Stream(tmp_path)
    assert [part.returns.tolist() for part in stream] == [[1], [2]]
    assert stream.notes == [
        f"{tmp_path}: episodes that are flagged invalid are left out: 1.",
        f"{tmp_path}: episodes that have no steps are left out: 1.",
    ]


def sequence(inner):
    return {"sequence": {"feature": inner, "length": "-1"}}


def packed(*rows):
    return [zlib.compress(np.float32(row).tobytes()) for row in rows]


def write_grip(folder, kind, *episodes):
    """Writes episodes of three steps whose action has the parts `arm` and `grip`."""
    described = {"action": group(arm=tensor("float32"), grip=kind)}
    stored = [{f"action/grip{key}": values for key, values in e.items()} for e in episodes]
    usual = ending(3) | {"action/arm": [0.0] * 3}
    return write_steps(folder, *[usual | grip for grip in stored], described=described)


GRIPS = [[1.0, 2.0], [3.0, 4.0], [0.0, 0.0]]


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [
        (tensor("float32", -1), {"": GRIPS}, [[1, 2], [3, 4]]),
        (tensor("float32", -1, 1), {"": GRIPS}, [[[1], [2]], [[3], [4]]]),
        (tensor("float32", -1, encoding="zlib"), {"": packed(*GRIPS)}, [[1, 2], [3, 4]]),
        (
            tensor("float32", -1, -1, encoding="zlib"),
            {"/value": packed(*GRIPS), "/shape": [[1, 2]] * 3},
            [[[1, 2]], [[3, 4]]],
        ),
        (
            sequence(tensor("float32")),
            {"/ragged_flat_values": GRIPS, "/ragged_row_lengths_0": [2, 2, 2]},
            [[1, 2], [3, 4]],
        ),
        (
            sequence(tensor("float32", -1, -1, encoding="zlib")),
            {
                "/value/ragged_flat_values": packed(*GRIPS),
                "/value/ragged_row_lengths_0": [1, 1, 1],
                "/shape/ragged_flat_values": [[1, 2]] * 3,
            },
            [[[[1, 2]]], [[[3, 4]]]],
        ),
    ],
)
def test_a_dimension_that_is_not_declared_is_read_from_the_data(tmp_path, kind, stored, expected):
    action = datasets.load(write_grip(tmp_path, kind, stored)).steps.action
    assert action["grip"].tolist() == expected


@pytest.mark.parametrize(
    ("kind", "episodes"),
    [
        (tensor("float32", -1), [{"": GRIPS}, {"": [1.0] * 9}]),
        (tensor("float32", -1, encoding="zlib"), [{"": packed([1], [2, 3], [4])}]),
        (
            tensor("float32", -1, -1, encoding="zlib"),
            [{"/value": packed(*GRIPS), "/shape": [[1, 2], [2, 1], [1, 2]]}],
        ),
        (
            sequence(tensor("float32")),
            [{"/ragged_flat_values": GRIPS, "/ragged_row_lengths_0": [1, 3, 2]}],
        ),
        ({"video": {}}, [{"": [b"?"] * 3}]),
    ],
)
def test_a_part_that_fits_no_array_is_refused_until_fields_leave_it_out(tmp_path, kind, episodes):
    write_grip(tmp_path, kind, *episodes)
    with pytest.raises(ValueError, match=r"steps/action/grip (varies|is neither).* with fields"):
        datasets.load(tmp_path)
    assert list(datasets.load(tmp_path, fields={"action": "arm"}).steps.action) == ["arm"]


def test_one_of_several_rewards_must_be_picked(tmp_path):
    rewards = {"reward/cost": [-1.0, -1.0, 0.0], "reward/task": [0.0, 5.0, 0.0]}
    described = {"reward": group(cost=tensor("float32"), task=tensor("float32"))}
    write_steps(tmp_path, ending(3) | rewards, described=described)
    with pytest.raises(ValueError, match="several rewards: reward/cost, reward/task"):
        datasets.load(tmp_path)
    assert datasets.load(tmp_path, fields={"reward": "reward/task"}).returns.tolist() == [5]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_images_of_16_bits_keep_their_full_depth(tmp_path, channels, monkeypatch):
    frames = np.random.default_rng(0).integers(2**16, size=(3, 2, 5, channels), dtype=np.uint16)
    order = [2, 1, 0, 3][:channels] if channels > 1 else [0]  # OpenCV takes blue first.
    files = [cv2.imencode(".png", frame[..., order])[1].tobytes() for frame in frames]
    described = {"observation": {"image": {"dtype": "uint16"}}}
    write_steps(tmp_path, ending(3) | {"observation": files}, described=described)
    np.testing.assert_array_equal(datasets.load(tmp_path).steps.obs, frames[:2], strict=True)
    if channels > 1:
        monkeypatch.setitem(sys.modules, "av", None)
        with pytest.raises(ValueError, match=re.escape("need a decoder: pip install 'av>=14'")):
            datasets.load(tmp_path)


def test_split_picks_one_or_all_and_several_without_train_are_listed(tmp_path):
    write(tmp_path, run_0=[[record(0)]], run_1=[[record(3)], [record(6)]])
    with pytest.raises(ValueError, match=r"2 others: run_0, run_1\. Pick one with split"):
        datasets.load(tmp_path)
    with pytest.raises(ValueError, match=r"no split 'run'\. It has run_0, run_1"):
        datasets.load(tmp_path, split="run")
    assert firsts(datasets.load(tmp_path, split="run_1")) == [3, 6]
    assert firsts(datasets.load(tmp_path, split="all")) == [0, 3, 6]


def test_the_only_split_is_read_whatever_its_name(tmp_path):
    write(tmp_path, test=[[record(3)]])
    assert firsts(datasets.load(tmp_path)) == [3]


@pytest.mark.filterwarnings("error")
def test_no_split_stands_in_for_a_missing_train_and_an_unread_one_is_not_missed(tmp_path):
    _, train = write(tmp_path, train=[[record(0)]], test=[[record(3)]])
    train.unlink()
    with pytest.raises(ValueError, match=r"none of the shards of its split train.*split='test'"):
        datasets.load(tmp_path)
    assert firsts(datasets.load(tmp_path, split="test")) == [3]


def test_a_folder_gives_its_training_split_and_shards_give_any(tmp_path):
    *_, val = write(tmp_path, val=[[record(9)]], train=[[record(0), record(3)]])
    assert firsts(datasets.load(val.parent)) == [0, 3]
    assert firsts(datasets.load(val)) == [9]
    with pytest.raises(ValueError, match="no shard of the split 'train'"):
        datasets.load(val, split="train")


def test_missing_and_cut_shards_are_named_and_the_rest_loads(tmp_path):
    shards = write(tmp_path, train=[[record(0)], [record(3)], [record(6), record(9)]])
    shards[1].unlink()
    shards[2].write_bytes(shards[2].read_bytes()[:-30])
    with pytest.warns(RuntimeWarning) as caught:
        assert firsts(datasets.load(tmp_path)) == [0, 6]
    missing, cut = (str(warning.message) for warning in caught)
    assert "train lacks 1 of 3 shards" in missing
    assert shards[1].name in missing
    assert f"{shards[2].name} is cut short, and lacks its episodes from number 1 on" in cut


def test_a_field_that_is_not_picked_is_not_decoded(tmp_path):
    write(tmp_path, train=[[record(0, **{"observation/image": [b"broken"] * 3})]])
    steps = datasets.load(tmp_path, fields={"obs": "state", "extras": "observation/count"}).steps
    assert list(steps.obs) == ["state"]
    assert steps.extras["observation"]["count"].tolist() == [0, -1]
    with pytest.raises(ValueError, match=r"no field 'stat'\. It has action, .*observation/state"):
        datasets.load(tmp_path, fields=["stat"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (record(3).replace(b"lift", b"lint"), " fails its checksum"),
        (framed(b"\xff\xff"), ": it is no tf.train.Example"),
        (record(3, action=[[0.0], [np.inf], [0.0]]), ": steps/action[1, 0] is inf"),
        (record(3, action=[[0.0]]), ": steps/action has shape (1, 1), but it needs 3 rows"),
        (record(3, **{"observation/state": [0.0] * 11}), ": steps/observation/state has 11"),
        (record(3, **{"observation/image": [b"?"] * 3}), ": steps/observation/image[0] is a dam"),
        (record(3, **{"observation/packed": [b"?" * 9] * 3}), ": steps/observation/packed[0] do"),
    ],
    ids=range(7),
)
def test_damage_is_named_by_its_shard_and_record(tmp_path, bad, message):
    (shard,) = write(tmp_path, train=[[record(0), bad]])
    with pytest.raises(ValueError, match=re.escape(f"record 1 of {shard.name}{message}")):
        datasets.load(tmp_path)
