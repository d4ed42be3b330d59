"""A TensorFlow Datasets folder: its shards, and the description of each step's features."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxreplay.datasets._files import metadata
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._formats.tfds_features import FEATURES_FILE, Feature

INFO_FILE = "dataset_info.json"
_FILE_FORMAT = "tfrecord"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def read_step_features(folder: Path) -> dict[str, Feature]:
    """Returns the features of a step by name, less the arrays that have no elements."""
    description = metadata.read_json(folder, FEATURES_FILE)
    if "featuresDict" not in description:
        raise ValueError(
            f"its {FEATURES_FILE} has no featuresDict. Save it again with a newer TFDS."
        )
    try:
        step = description["featuresDict"]["features"]["steps"]["sequence"]["feature"]
        return dict(_leaf_features("", step, depth=0))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its {FEATURES_FILE} does not describe RLDS steps ({error!r})."
        ) from error


def list_shards(folder: Path) -> dict[str, dict[str, int]]:
    """Returns, for each split, its files' names and how many episodes each should hold."""
    info = metadata.read_json(folder, INFO_FILE)
    file_format = info.get("fileFormat", _FILE_FORMAT)
    if file_format != _FILE_FORMAT:
        raise ValueError(f"its files are in the format {file_format}, but only tfrecord is read.")
    try:
        return {split["name"]: dict(_shards_of_split(info, split)) for split in info["splits"]}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its {INFO_FILE} does not list its shards ({error!r}).") from error


def _shards_of_split(info: JsonObject, split: JsonObject) -> Iterator[tuple[str, int]]:
    """Yields the name of each of a split's files, and how many episodes it should hold."""
    lengths = split.get("shardLengths", [])  # An empty split has none.
    for index, length in enumerate(lengths):
        replacements = {
            "{SHARD_X_OF_Y}": "{SHARD_INDEX}-of-{NUM_SHARDS}",
            "{DATASET}": info["name"],
            "{SPLIT}": split["name"],
            "{FILEFORMAT}": _FILE_FORMAT,
            "{SHARD_INDEX}": f"{index:05}",
            "{NUM_SHARDS}": f"{len(lengths):05}",
        }
        name = split.get("filepathTemplate", _DEFAULT_TEMPLATE)
        for placeholder, value in replacements.items():
            name = name.replace(placeholder, value)
        yield metadata.require_inside_folder(name), int(length)


def _leaf_features(name: str, entry: JsonObject, depth: int) -> Iterator[tuple[str, Feature]]:
    """Yields the features at or below `entry`, which lies inside `depth` sequences of a step."""
    tensor = entry.get("tensor") or entry.get("boundingBox")
    if "featuresDict" in entry:
        for key, child in sorted(entry["featuresDict"].get("features", {}).items()):
            yield from _leaf_features(f"{name}/{key}" if name else key, child, depth)
    elif "sequence" in entry:
        yield from _leaf_features(name, entry["sequence"]["feature"], depth + 1)
    elif "classLabel" in entry:
        yield name, Feature((), np.dtype(np.int64), "none", depth)
    elif "image" in entry:
        yield name, Feature((), np.dtype(entry["image"].get("dtype", "uint8")), "image", depth)
    elif "text" in entry:
        yield name, Feature((), np.dtype(object), "text", depth)
    elif tensor and re.fullmatch(r"bool|string|(u?int|float)\d+", tensor["dtype"]):
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        if 0 in shape:
            return
        if tensor["dtype"] == "string":
            yield name, Feature(shape, np.dtype(object), "text", depth)
        else:
            encoding = tensor.get("encoding") or "none"
            yield name, Feature(shape, np.dtype(tensor["dtype"]), encoding, depth)
    else:
        yield name, Feature((), np.dtype(object), "unknown", depth)
