"""RLDS: one record an episode, whose last step holds the final observation."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import Parts, ReadContext, ignore_message
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._files import metadata, tfrecord
from jaxreplay.datasets._files.tfrecord import Example
from jaxreplay.datasets._formats import (
    outcomes,
    rlds_steps,
    separate_episodes,
    splits,
    tfds,
    tfds_features,
)
from jaxreplay.datasets._formats.outcomes import Outcome
from jaxreplay.datasets._formats.separate_episodes import ReadColumn
from jaxreplay.datasets._messages import format_ranges
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._size_limit import SizeLimit

_Shards = Mapping[str, int]  # Each file's name, and how many records it should hold.
_EpisodeId = tuple[str, int]  # The place of an episode's record, and its first row in that.

_UNKNOWN_COUNT = 0
_USUAL_NAMES = {"obs": ("observation",), "action": ("action",), "reward": ("reward",)}
_FLAGS = ("is_first", "is_last", "is_terminal")
_INVALID_KEYS = ("invalid", "episode_metadata/invalid")


def read_folder(folder: Path, context: ReadContext) -> Parts:
    """Yields the episodes in the shards of the chosen split that have been downloaded."""
    shards_by_split = tfds.list_shards(folder)
    chosen = splits.choose(list(shards_by_split), context)
    chosen_splits = list(shards_by_split) if chosen == splits.ALL else [chosen]
    downloaded = {
        shard: count
        for shards in shards_by_split.values()
        for shard, count in shards.items()
        if metadata.is_downloaded(folder / shard)
    }
    if not downloaded:
        raise ValueError(f"it has none of the shards that {tfds.INFO_FILE} lists.")

    listed = [shard for split in chosen_splits for shard in shards_by_split[split]]
    wanted = {shard: downloaded[shard] for shard in listed if shard in downloaded}
    if not wanted:
        available = [name for name, shards in shards_by_split.items() if downloaded.keys() & shards]
        raise ValueError(
            f"it has none of the shards of its split {chosen}. Download them, or pick a split "
            f"that is there, as with split={available[0]!r}."
        )
    for split in chosen_splits:
        _warn_of_missing_shards(split, shards_by_split[split], downloaded, context)
    if len(chosen_splits) < len(shards_by_split):
        context.note(f"of its {len(shards_by_split):,} splits, only {chosen} is read.")
    return _read(folder, wanted, downloaded, context)


def read_shard(path: Path, context: ReadContext) -> Parts:
    """Yields the episodes in one shard that the user has named."""
    if context.split not in (None, splits.ALL) and f"-{context.split}." not in path.name:
        raise ValueError(f"it is no shard of the split {context.split!r}. Pass its folder.")
    shards = {path.name: _UNKNOWN_COUNT}
    return _read(path.parent, shards, shards, context)


def _warn_of_missing_shards(
    split: str, listed: _Shards, downloaded: _Shards, context: ReadContext
) -> None:
    missing = {number: shard for number, shard in enumerate(listed) if shard not in downloaded}
    if missing:
        context.warn_missing(
            f"its split {split} lacks {len(missing):,} of {len(listed):,} shards: number "
            f"{format_ranges(missing)}, the first being {missing[min(missing)]}."
        )


def _read(folder: Path, wanted: _Shards, downloaded: _Shards, context: ReadContext) -> Parts:
    """Yields the episodes in `wanted`. All of `downloaded` may serve to tell a time limit."""
    decoder = _Decoder(folder, wanted, context)
    # A pass over every shard is made only if one episode's end depends on the others.
    flags_terminations = "is_terminal" in decoder.features or "discount" in decoder.features
    decided: dict[_EpisodeId, bool] = {}
    if outcomes.user_chose_ends(context) or not flags_terminations:
        decided = _decide_terminations(folder, downloaded, context)

    num_invalid = 0
    num_empty = 0
    for place, example in _read_examples(folder, wanted, context):
        with _errors_named(place):
            if _is_invalid(example):
                num_invalid += 1
                continue
            record = decoder.open(example)
            if not record.rows:
                num_empty += 1
            for span, outcome in decoder.find_episodes(record):
                if (place, span.start) in decided:
                    terminated = decided[place, span.start]
                else:
                    (terminated,) = outcomes.find_terminations([outcome], context)
                yield place, decoder.read_episode(record, span, outcome, terminated)
    if num_invalid:
        context.note(f"episodes that are flagged invalid are left out: {num_invalid:,}.")
    if num_empty:
        context.note(f"episodes that have no steps are left out: {num_empty:,}.")


def _decide_terminations(
    folder: Path, shards: _Shards, context: ReadContext
) -> dict[_EpisodeId, bool]:
    """Returns whether each episode terminated, from a pass over the flags and rewards of all."""
    decoder = _Decoder(folder, shards, context)
    # These shards include splits that are not read, and what those lack does not matter.
    quiet_context = context._replace(warn_missing=ignore_message)
    outcome_by_id = {}
    for place, example in _read_examples(folder, shards, quiet_context):
        with _errors_named(place):
            if not _is_invalid(example):
                for span, outcome in decoder.find_episodes(decoder.open(example)):
                    outcome_by_id[place, span.start] = outcome
    terminated = outcomes.find_terminations(list(outcome_by_id.values()), context)
    return dict(zip(outcome_by_id, terminated.tolist(), strict=True))


def _read_examples(
    folder: Path, shards: _Shards, context: ReadContext
) -> Iterator[tuple[str, Example]]:
    """Yields the place and the features of each complete record."""
    with progress(None, "episodes", total=sum(shards.values()) or None) as bar:
        for shard, expected_count in shards.items():
            count = 0
            stops_within_record = False
            for record in tfrecord.read_records(folder / shard):
                if record is None:
                    stops_within_record = True
                    break
                place = f"record {count} of {shard}"
                with _errors_named(place):
                    example = tfrecord.parse_example(record)
                yield place, example
                count += 1
                bar.update()
            if count < expected_count or stops_within_record:
                context.warn_missing(
                    f"{shard} is cut short, and lacks its episodes from number {count} on."
                )


def _is_invalid(example: Example) -> bool:
    """Returns whether the record's writer has flagged it as invalid."""
    flags = [example[key] for key in _INVALID_KEYS if key in example]
    return any(np.any(tfrecord.feature_values(flag)) for flag in flags)


@contextlib.contextmanager
def _errors_named(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


class _Record(NamedTuple):
    """The steps of one record. Each of their features is decoded once, when it is first read."""

    rows: int
    read_column: ReadColumn


class _Decoder:
    """Turns the records of one data set into episodes."""

    def __init__(self, folder: Path, shards: _Shards, context: ReadContext) -> None:
        self.features = tfds.read_step_features(folder)
        texts = [name for name, feature in self.features.items() if feature.encoding == "text"]
        others = [name for name in self.features if name not in texts]
        self._roles = separate_episodes.choose_roles(others, _USUAL_NAMES, context.fields, texts)
        self._size_limit = SizeLimit(folder / shard for shard in shards)
        self._context = context
        self._row_shapes: dict[str, tuple[int, ...]] = {}  # Each feature's, in the first record.

    def open(self, example: Example) -> _Record:
        """Returns a record whose steps are counted, and not yet decoded."""
        rows = tfds_features.count_steps(self.features, example)

        @functools.cache
        def read_column(name: str) -> np.ndarray:
            key = f"steps/{name}"
            feature = self.features[name]
            values = feature.decode(key, example, rows, self._context.frames, self._size_limit)
            _columns.require_rows(key, values.shape, rows)
            first_row_shape = self._row_shapes.setdefault(name, values.shape[1:])
            if values.shape[1:] != first_row_shape:
                raise tfds_features.varying_shape_error(key)
            return values

        return _Record(rows, read_column)

    def find_episodes(self, record: _Record) -> list[tuple[slice, Outcome]]:
        """Returns the rows and outcome of each episode in a record. It decodes no observation."""
        rows, read_column = record
        if not rows:
            return []
        present = [name for name in _FLAGS if name in self.features]
        flags = {
            name: _columns.as_flags(f"steps/{name}", read_column(name), rows) for name in present
        }
        reward = None
        if self._roles["reward"]:
            (name,) = self._roles["reward"]
            reward = _columns.as_scalars(f"steps/{name}", read_column(name), rows)

        episodes = []
        for span in rlds_steps.find_episode_rows(flags, reward, rows, self._context):
            end_flags = {name: flag[span] for name, flag in flags.items() if name != "is_first"}
            if "discount" in self.features:
                end_flags["zero_discount"] = self._find_zero_discounts(record, span)
            episode_reward = None if reward is None else reward[span]
            length = span.stop - span.start
            outcome = outcomes.from_flags(end_flags, episode_reward, length, is_rlds=True)
            episodes.append((span, outcome))
        return episodes

    def read_episode(
        self, record: _Record, span: slice, outcome: Outcome, terminated: bool
    ) -> Episodes:
        """Returns the steps of one of the episodes that `find_episodes` gave."""
        with _columns.row_offset(span.start):
            return separate_episodes.read_episode(
                "steps",
                self._roles,
                lambda name: record.read_column(name)[span],
                outcome,
                terminated,
                self._context,
            )

    def _find_zero_discounts(self, record: _Record, span: slice) -> np.ndarray:
        name = "steps/discount"
        discount = _columns.as_scalars(name, record.read_column("discount"), record.rows)
        with _columns.row_offset(span.start):
            return rlds_steps.find_zero_discounts(name, discount[span], self._roles, self._context)
