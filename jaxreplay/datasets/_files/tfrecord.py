"""Reads TFRecord files of `tf.train.Example` messages, without TensorFlow.

A record is its data's length in 8 bytes, the checksum of those, the data, and the data's checksum.
"""

import functools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from google.protobuf.message import Message

Example = Mapping[str, "Message"]  # One record's features by their keys, for `feature_values`.

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES
_CHECKSUM_MASK = 0xA282EAD8

# What an example is on the wire. A map is a repeated entry, and a one-of is optional fields.
_MESSAGES = {
    "Example": ["optional Features features"],
    "Features": ["repeated Entry entries"],
    "Entry": ["optional string name", "optional Feature feature"],
    "Feature": ["optional Texts texts", "optional Floats floats", "optional Integers integers"],
    "Texts": ["repeated bytes values"],
    "Floats": ["repeated float values"],
    "Integers": ["repeated int64 values"],
}


def starts_with_record(data: bytes) -> bool:
    """Returns whether the bytes start with a record's length and the checksum of that length."""
    if len(data) < _HEADER_BYTES:
        return False
    return _checksum(data[:_LENGTH_BYTES]) == data[_LENGTH_BYTES:_HEADER_BYTES]


def read_records(path: Path) -> Iterator[bytes | None]:
    """Yields each record's verified data, and at last None if the file stops within a record."""
    file_bytes = path.stat().st_size
    number = 0
    with path.open("rb") as file:
        while header := file.read(_HEADER_BYTES):
            if len(header) == _HEADER_BYTES and not starts_with_record(header):
                raise _checksum_error(path, number)
            length = int.from_bytes(header[:_LENGTH_BYTES], "little")
            if file.tell() + length + _CHECKSUM_BYTES > file_bytes:
                yield None
                return
            record = file.read(length)
            if _checksum(record) != file.read(_CHECKSUM_BYTES):
                raise _checksum_error(path, number)
            yield record
            number += 1


def parse_example(record: bytes) -> Example:
    """Returns the features in a record's data."""
    from google.protobuf.message import DecodeError

    try:
        example = _example_class().FromString(record)
    except DecodeError as error:
        raise ValueError("it is no tf.train.Example.") from error
    return {entry.name: entry.feature for entry in example.features.entries}


def feature_values(feature: "Message") -> list[bytes] | np.ndarray:
    """Returns a feature's byte strings, or its float32 or int64 numbers."""
    if feature.HasField("floats"):
        return np.array(feature.floats.values, np.float32)
    if feature.HasField("integers"):
        return np.array(feature.integers.values, np.int64)
    return list(feature.texts.values)


@functools.cache
def _example_class() -> "type[Message]":
    """Returns the class of an example. Generated code would tie us to some versions of protobuf."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(declarations, 1):
            label, type_name, name = declaration.split()
            if type_name in _MESSAGES:
                field_type = {"type_name": type_name}
            else:
                field_type = {"type": f"TYPE_{type_name.upper()}"}
            message.field.add(
                name=name, number=number, label=f"LABEL_{label.upper()}", **field_type
            )
    return message_factory.GetMessages([file])["Example"]


def _checksum(data: bytes) -> bytes:
    """Returns the CRC-32C of the data, masked as TensorFlow stores it."""
    import google_crc32c

    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + _CHECKSUM_MASK) & 0xFFFFFFFF)


def _checksum_error(path: Path, number: int) -> ValueError:
    return ValueError(f"record {number} of {path.name} fails its checksum.")
