"""RLDS: one record an episode, whose last step holds the final observation."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._files import metadata, tfrecord
from jaxreplay.datasets._formats import named, outcomes, rlds_steps, splits, tfds, tfds_features
from jaxreplay.datasets._formats.outcomes import Outcome
from jaxreplay.datasets._formats.tfds_features import Stored
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._reading import Parts, Reading, ranges

Shards = Mapping[str, int]  # Each file, and how many records it should hold, or 0 if unknown.

_USUAL = {"obs": ("observation",), "action": ("action",), "reward": ("reward",)}
_FLAGS = ("is_first", "is_last", "is_terminal")
_INVALID = ("invalid", "episode_metadata/invalid")


def read_folder(folder: Path, reading: Reading) -> Parts:
    """Reads the shards that are there of the chosen split."""
    listed = tfds.shards(folder)
    chosen = splits.choose(list(listed), reading)
    downloaded = {
        shard: records
        for shards in listed.values()
        for shard, records in shards.items()
        if metadata.is_downloaded(folder / shard)
    }
    names = list(listed) if chosen == splits.ALL else [chosen]
    wanted = {
        shard: downloaded[shard] for name in names for shard in listed[name] if shard in downloaded
    }
    if not downloaded:
        raise ValueError(f"it has none of the shards that {tfds.INFO} lists.")
    if not wanted:
        there = next(name for name in listed if downloaded.keys() & listed[name].keys())
        raise ValueError(
            f"it has none of the shards of its split {chosen}. Download them, or pick a split "
            f"that is there, as with split={there!r}."
        )

    for name in names:
        missing = {i: shard for i, shard in enumerate(listed[name]) if shard not in downloaded}
        if missing:
            reading.warn_missing(
                f"its split {name} lacks {len(missing):,} of {len(listed[name]):,} shards: number "
                f"{ranges(missing)}, the first being {missing[min(missing)]}."
            )
    if len(names) < len(listed):
        reading.note(f"of its {len(listed):,} splits, only {chosen} is read.")
    return _read(folder, wanted, downloaded, reading)


def read_shards(folder: Path, shards: Shards, reading: Reading) -> Parts:
    """Reads shards that the user has named."""
    for shard in shards:
        if reading.split not in (None, splits.ALL) and f"-{reading.split}." not in shard:
            raise ValueError(f"it is no shard of the split {reading.split!r}. Pass its folder.")
    return _read(folder, shards, shards, reading)


def _read(folder: Path, wanted: Shards, downloaded: Shards, reading: Reading) -> Parts:
    decoder = _Decoder(folder, wanted, reading)
    # A pass over every shard is made only if one episode's end depends on the others.
    decided = {}
    if outcomes.is_directed(reading) or not {"is_terminal", "discount"} & decoder.features.keys():
        decided = _decide_terminations(folder, downloaded, reading)

    invalid = empty = 0
    for place, stored in _records(folder, wanted, reading):
        with _naming(place):
            if _is_invalid(stored):
                invalid += 1
                continue
            rows, column = decoder.columns(stored)
            empty += not rows
            for span, outcome in decoder.outcomes(rows, column):
                if (place, span.start) in decided:
                    terminated = decided[place, span.start]
                else:
                    (terminated,) = outcomes.terminations([outcome], reading)
                yield place, decoder.episode(column, span, outcome, terminated)
    if invalid:
        reading.note(f"episodes that are flagged invalid are left out: {invalid:,}.")
    if empty:
        reading.note(f"episodes that have no steps are left out: {empty:,}.")


def _decide_terminations(
    folder: Path, shards: Shards, reading: Reading
) -> dict[tuple[str, int], bool]:
    """Returns whether each episode terminated, by its record's place and its first row."""
    decoder = _Decoder(folder, shards, reading)
    found = {}
    # These shards include splits that are not read, and what those lack does not matter.
    for place, stored in _records(folder, shards, reading._replace(warn_missing=lambda text: None)):
        with _naming(place):
            if not _is_invalid(stored):
                for span, outcome in decoder.outcomes(*decoder.columns(stored)):
                    found[place, span.start] = outcome
    terminated = outcomes.terminations(list(found.values()), reading)
    return dict(zip(found, terminated.tolist(), strict=True))


def _records(folder: Path, shards: Shards, reading: Reading) -> Iterator[tuple[str, Stored]]:
    """Yields each whole record's place and features."""
    with progress(None, "episodes", sum(shards.values()) or None) as bar:
        for shard, expected in shards.items():
            count = 0
            ends_in_a_record = False
            for record in tfrecord.records(folder / shard):
                if record is None:
                    ends_in_a_record = True
                    break
                place = f"record {count} of {shard}"
                with _naming(place):
                    stored = tfrecord.features(record)
                yield place, stored
                count += 1
                bar.update()
            if count < expected or ends_in_a_record:
                reading.warn_missing(
                    f"{shard} is cut short, and lacks its episodes from number {count} on."
                )


def _is_invalid(stored: Stored) -> bool:
    return any(np.any(tfrecord.values(stored[key])) for key in _INVALID if key in stored)


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


class _Decoder:
    """Turns the records of one data set into episodes."""

    def __init__(self, folder: Path, shards: Shards, reading: Reading) -> None:
        self.features = tfds.step_features(folder)
        self._roles = named.choose(list(self.features), _USUAL, reading.fields)
        self._allowance = Allowance(folder / shard for shard in shards)
        self._reading = reading
        self._shapes: dict[str, tuple[int, ...]] = {}  # Each feature's, in the first record.

    def columns(self, stored: Stored) -> tuple[int, named.Column]:
        """Returns a record's number of steps, and a reader that decodes each feature once."""
        rows = tfds_features.count_steps(self.features, stored)

        @functools.cache
        def column(name: str) -> np.ndarray:
            key = f"steps/{name}"
            values = self.features[name].decode(key, stored, rows, self._allowance)
            _columns.require_rows(key, values.shape, rows)
            if self._shapes.setdefault(name, values.shape[1:]) != values.shape[1:]:
                raise tfds_features.varies(key)
            return values

        return rows, column

    def outcomes(self, rows: int, column: named.Column) -> list[tuple[slice, Outcome]]:
        """Returns the rows and outcome of each episode in a record. It decodes no observation."""
        if not rows:
            return []
        present = [name for name in _FLAGS if name in self.features]
        flags = {name: _columns.flags(f"steps/{name}", column(name), rows) for name in present}
        reward = None
        for name in self._roles["reward"]:
            reward = _columns.scalars(f"steps/{name}", column(name), rows)

        found = []
        for span in rlds_steps.episode_rows(flags, reward, rows, self._reading):
            ends = {name: flag[span] for name, flag in flags.items() if name != "is_first"}
            if "discount" in self.features:
                discount = _columns.scalars("steps/discount", column("discount"), rows)
                with _columns.counting_from(span.start):
                    ends["zero_discount"] = rlds_steps.zero_discounts(
                        "steps/discount", discount[span], self._roles, self._reading
                    )
            paid = None if reward is None else reward[span]
            length = span.stop - span.start
            found.append((span, outcomes.from_flags(ends, paid, length, is_rlds=True)))
        return found

    def episode(
        self, column: named.Column, span: slice, outcome: Outcome, terminated: bool
    ) -> Episodes:
        with _columns.counting_from(span.start):
            return named.episode(
                "steps", self._roles, lambda name: column(name)[span], outcome, terminated
            )
