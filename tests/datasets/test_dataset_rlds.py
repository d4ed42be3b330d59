"""RLDS shards, encoded here byte by byte from the specifications of protobuf and TFRecord."""

import io
import json
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from jaxreplay import datasets


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(values):
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if (flat := np.ravel(values)).dtype.kind == "f":
        return field(2, field(1, flat.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, flat.tolist()))))


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def png(value):
    Image.fromarray(np.full((2, 3, 3), value, np.uint8)).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def record(first, **changes):
    """An episode of three rows, which are numbered from `first`."""
    rows = range(first, first + 3)
    steps = {
        "observation/state": [np.full((2, 2), float(row)) for row in rows],
        "observation/image": list(map(png, rows)),
        "observation/count": [-row for row in rows],
        "observation/packed": [zlib.compress(np.int16([row, 300]).tobytes()) for row in rows],
        "observation/task": [b"lift"] * 3,
        "action": [[10.0 * row] for row in rows],
        "reward": [1.0, 2.0, 0.0],
        "is_terminal": [0, 0, 0],
    } | changes
    entries = (field(1, f"steps/{k}".encode()) + field(2, feature(v)) for k, v in steps.items())
    return framed(field(1, b"".join(field(1, entry) for entry in entries)))


def tensor(dtype, *shape, encoding="none"):
    dimensions = {"dimensions": list(map(str, shape))} if shape else {}
    return {"tensor": {"shape": dimensions, "dtype": dtype, "encoding": encoding}}


def group(**features):
    return {"featuresDict": {"features": features}}


def write(folder, **splits):
    """Each split is a list of shards, and each shard a list of records."""
    observation = group(
        state=tensor("float32", 2, 2),
        image={"image": {"shape": {"dimensions": ["2", "3", "3"]}, "dtype": "uint8"}},
        count=tensor("int32"),
        packed=tensor("int16", 2, encoding="zlib"),
        task={"text": {}},
    )
    step = group(
        observation=observation,
        action=tensor("float32", 1),
        reward=tensor("float32"),
        is_terminal=tensor("bool"),
    )
    (folder := folder / "1.0.0").mkdir()
    features = group(steps={"sequence": {"feature": step, "length": "-1"}})
    (folder / "features.json").write_text(json.dumps(features))
    listed = []
    for name, shards in splits.items():
        listed.append({"name": name, "shardLengths": [str(len(shard)) for shard in shards]})
        for i, shard in enumerate(shards):
            path = folder / f"toy-{name}.tfrecord-{i:05}-of-{len(shards):05}"
            path.write_bytes(b"".join(shard))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": listed}))
    return sorted(folder.glob("toy-*"))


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


@pytest.mark.parametrize(
    ("reward", "is_terminal", "rewards", "ended"),
    [
        ([1.0, 2.0, 99.0], [0, 0, 1], [1, 2], True),
        ([1.0, 2.0, np.nan], [0, 0, 0], [1, 2], False),
        ([0.0, 0.0, 1.0], [0, 0, 1], [0, 1], True),
        ([0.0, 1.0, 0.0], [0, 1, 0], [0, 1], True),
    ],
)
def test_the_last_step_is_the_final_observation_and_counts_only_for_a_sole_reward(
    tmp_path, reward, is_terminal, rewards, ended
):
    action = [[0.0], [0.0], [np.nan]]
    write(tmp_path, train=[[record(0, reward=reward, is_terminal=is_terminal, action=action)]])
    steps = (episodes := datasets.load(tmp_path)).steps
    assert (steps.reward.tolist(), episodes.returns.tolist()) == (rewards, [sum(rewards)])
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, ended], [0, not ended])
    assert steps.next_obs["count"].tolist() == [-1, -2]


def test_a_folder_gives_its_training_split_and_shards_give_any(tmp_path):
    *_, val = write(tmp_path, val=[[record(9)]], train=[[record(0), record(3)]])
    assert firsts(datasets.load(val.parent)) == [0, 3]
    assert firsts(datasets.load(val)) == [9]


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
