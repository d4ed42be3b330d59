"""Writes RLDS shards, byte by byte from the specifications of protobuf and TFRecord."""

import io
import json
import struct
import zlib

import numpy as np
from PIL import Image


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(values):
    if not len(values):
        return b""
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
    return example(steps)


def example(steps, episode=()):
    stored = {f"steps/{name}": values for name, values in steps.items()} | dict(episode)
    entries = (field(1, key.encode()) + field(2, feature(v)) for key, v in stored.items())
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
    return write_described(folder, step, splits)


def write_described(folder, step, splits):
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
