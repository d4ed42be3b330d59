"""TFRecord files of `tf.train.Example` messages, without TensorFlow."""

import functools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# What an example is on the wire. A map is a repeated entry, and a one-of is optional fields.
_MESSAGES = {
    "Example": ["Features features"],
    "Features": ["repeated Entry entries"],
    "Entry": ["string name", "Feature feature"],
    "Feature": ["Texts texts", "Floats floats", "Integers integers"],
    "Texts": ["repeated bytes values"],
    "Floats": ["repeated float values"],
    "Integers": ["repeated int64 values"],
}


def is_tfrecord(start: bytes) -> bool:
    """A record starts with its length, and that length's checksum."""
    return len(start) >= 12 and _checksum(start[:8]) == start[8:12]


def records(path: Path) -> Iterator[bytes | None]:
    """Each record, verified. The last is None if the file stops in the middle of it."""
    size, number = path.stat().st_size, 0
    with path.open("rb") as file:
        while head := file.read(12):
            damaged = ValueError(f"record {number} of {path.name} fails its checksum.")
            if len(head) == 12 and not is_tfrecord(head):
                raise damaged
            if file.tell() + (length := int.from_bytes(head[:8], "little")) + 4 > size:
                yield None
                return
            if _checksum(record := file.read(length)) != file.read(4):
                raise damaged
            yield record
            number += 1


def features(record: bytes) -> Mapping[str, Any]:
    """An example's features by name, for `values`."""
    from google.protobuf.message import DecodeError

    try:
        example = _example_class().FromString(record)
    except DecodeError as error:
        raise ValueError("it is no tf.train.Example.") from error
    return {entry.name: entry.feature for entry in example.features.entries}


def values(feature: Any) -> list[bytes] | np.ndarray:
    """A feature's byte strings, or its float32 or int64 numbers."""
    if feature.HasField("floats"):
        return np.array(feature.floats.values, np.float32)
    if feature.HasField("integers"):
        return np.array(feature.integers.values, np.int64)
    return list(feature.texts.values)


@functools.cache
def _example_class() -> Any:
    """Made at run time, since a generated module would tie us to some versions of protobuf."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (*repeated, kind, field_name) in enumerate(map(str.split, fields), 1):
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            message.field.add(name=field_name, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Example"]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow stores it."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
