"""RLDS: one record an episode, whose last step holds only the final observation."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._files import metadata, tfrecord
from jaxreplay.datasets._formats import named, tfds
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._reading import Parts, Reading, ranges

_USUAL = {"obs": ("observation",), "action": ("action",), "reward": ("reward",)}


def read_folder(folder: Path, reading: Reading) -> Parts:
    """Reads the split `train`, or without any of that, the first that is there."""
    splits, there = tfds.shards(folder), {}
    for name, shards in splits.items():
        there[name] = {s: n for s, n in shards.items() if metadata.is_downloaded(folder / s)}
    if not (names := [name for name in splits if there[name]]):
        raise ValueError(f"it has none of the shards that {tfds.INFO} lists.")
    chosen = "train" if "train" in names else names[0]
    for name, shards in splits.items():
        if missing := {i: shard for i, shard in enumerate(shards) if shard not in there[name]}:
            unread = f" Only {chosen} is read." * (name != chosen)
            reading.warn(
                f"its split {name} lacks {len(missing):,} of {len(shards):,} shards: number "
                f"{ranges(missing)}, the first being {missing[min(missing)]}.{unread}"
            )
    return read_shards(folder, there[chosen], reading)


def read_shards(folder: Path, shards: Mapping[str, int], reading: Reading) -> Parts:
    """Each shard comes with the number of episodes that it should hold, or 0 if that is unknown."""
    features = tfds.step_features(folder)
    roles = named.choose(list(features), _USUAL, reading.fields)
    allowance = Allowance(folder / shard for shard in shards)
    with progress(None, "episodes", sum(shards.values()) or None) as bar:
        for shard, expected in shards.items():
            count, whole = 0, True
            for record in tfrecord.records(folder / shard):
                if record is None:
                    whole = False
                    break
                place = f"record {count} of {shard}"
                try:
                    part = _episode(tfrecord.features(record), features, roles, allowance)
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from error
                yield place, part
                count += 1
                bar.update()
            if count < expected or not whole:
                reading.warn(
                    f"{shard} is cut short, and lacks its episodes from number {count} on."
                )


def _episode(
    stored: Mapping[str, Any],
    features: dict[str, tfds.Feature],
    roles: named.Roles,
    allowance: Allowance,
) -> Episodes:
    @functools.cache
    def column(name: str) -> np.ndarray:
        if (key := f"steps/{name}") not in stored:
            raise ValueError(f"it lacks {key}.")
        values = features[name].decode(key, stored[key], allowance)
        if name not in roles["obs"] and values.dtype.kind == "f":
            values[-1] = np.nan_to_num(values[-1], posinf=0, neginf=0)  # It may be anything.
        return values

    rows = len(column(roles["obs"][0]))
    logged = named.logged("steps", roles, column, rows)
    # The last step's reward means nothing, but robot demonstrations log their only one there.
    final = 0 if logged.reward is None else logged.reward[-1] * (not logged.reward[:-1].any())
    if logged.reward is not None:
        logged.reward[-1] = final
    episode = split(logged)
    if rows == 1 or "is_terminal" not in features:
        return episode
    # Some writers flag the last action's step, and not the final observation's.
    if not _columns.flags("steps/is_terminal", column("is_terminal"), rows)[-2:].any():
        return episode
    last = episode.steps.truncated
    episode.steps.reward[-1] += final
    steps = episode.steps._replace(terminated=last, truncated=np.zeros_like(last))
    return dataclasses.replace(episode, steps=steps)
