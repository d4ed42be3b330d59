"""What a Minari data set holds beyond its steps, and how much of that is true of a copy.

`load` reads only the steps. It notes where each episode came from, so that `save` can copy the
rest, and a checksum of its columns, since the caller may change the steps in between.
"""

import json
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._minari_layout import COLUMNS, SPACE_KEYS

_AUTHOR_KEYS = ("author", "author_email")
_LICENCE_KEYS = ("license", "licence", "citation")  # These hold for changed steps too.


@dataclass
class Original:
    """The parts of one stored episode that its steps lack.

    Attributes:
        columns: Some of `COLUMNS`, in the types that the file has.
        infos: Arrays by their paths below `infos`, or None if the episode has no `infos`.
        attributes: The episode's seed, options and other metadata, by their paths.
        unreadable: For each part that cannot be copied, why.
    """

    columns: dict[str, PyTree] = field(default_factory=dict)
    infos: dict[str, np.ndarray] | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


# It takes an episode's name, and the columns that are wanted.
ReadOriginal = Callable[[str, Collection[str]], Original]


@dataclass(frozen=True, eq=False)
class Source:
    """A Minari data set that was read. `metadata` is only ever copied, and never acted on."""

    name: str
    metadata: JsonObject
    reopen: Callable[[], ReadOriginal]


class Origin(NamedTuple):
    """Where an episode was read."""

    source: Source
    episode: str
    checksums: tuple[int, ...]  # One for each of `COLUMNS`, from the steps as they were read.
    inexact: tuple[str, ...]  # The columns that the steps may not hold exactly.


def checksums(steps: Step) -> tuple[int, ...]:
    """Returns a checksum for each of `COLUMNS` of one episode."""
    last_obs = take_rows(steps.next_obs, np.s_[-1:])
    obs = _checksum((steps.obs, last_obs))
    flags = _checksum((steps.terminated, steps.truncated))
    return obs, _checksum(steps.action), _checksum(steps.reward), flags, flags


def _checksum(tree: PyTree) -> int:
    """Returns the CRC-32 of a pytree's structure, dtypes, shapes and values."""
    columns, structure = jax.tree.flatten(tree)
    types = [(column.dtype.str, column.shape) for column in columns]
    checksum = zlib.crc32(str((structure, types)).encode())
    for column in columns:
        checksum = zlib.crc32(column.tobytes(), checksum)
    return checksum


class Copier:
    """Takes from the sources of the episodes that are saved whatever is still true of them.

    Args:
        on_loss: Called with a sentence for each part of a source that cannot be copied.
    """

    def __init__(self, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._readers: dict[Source, ReadOriginal] = {}
        self._has_other_source = False  # Whether some episode is not from Minari.
        self._changed_columns: set[str] = set()  # Those that some episode does not have as read.
        self._reported_losses: set[tuple[Source, str]] = set()

    def add_sources(self, origins: Sequence[Origin | None]) -> None:
        """Notes where some episodes came from, though their steps may have changed since."""
        if not origins or None in origins:
            self._has_other_source = True
        for origin in origins:
            if origin is not None and origin.source not in self._readers:
                self._readers[origin.source] = origin.source.reopen()

    def read_original(self, origin: Origin | None, steps: Step) -> Original:
        """Returns what to write of an episode in addition to its steps, or in their place."""
        if origin is None:
            self._changed_columns.update(COLUMNS)
            return Original()
        changed = _changed_columns(origin, steps)
        self._changed_columns |= changed
        wanted = [column for column in origin.inexact if column not in changed]
        if changed and not wanted:
            return Original()

        original = self._readers[origin.source](origin.episode, wanted)
        if changed:  # The infos and the seed may be untrue of the changed steps.
            return Original(original.columns)
        if steps.extras is not None:
            _drop_infos_named_extras(original)
        self._report_losses(origin.source, original)
        return original

    def declared_spaces(self, column: str) -> list[str | None]:
        """Returns each source's entry for a column's space, or none if the column has changed."""
        if column in self._changed_columns:
            return []
        return [source.metadata.get(SPACE_KEYS[column]) for source in self._readers]

    def metadata(self) -> JsonObject:
        """Returns the entries that all sources agree on, and the authors of any."""
        each_metadata = [source.metadata for source in self._readers]
        kept = {} if self._has_other_source else _common_entries(each_metadata)
        if self._changed_columns:
            kept = {key: kept[key] for key in _LICENCE_KEYS if key in kept}
        for key in _AUTHOR_KEYS:
            authors = [name for metadata in each_metadata for name in _authors(metadata.get(key))]
            kept.pop(key, None)
            if authors:
                kept[key] = list(dict.fromkeys(authors))
        return kept

    def _report_losses(self, source: Source, original: Original) -> None:
        """Reports each part that cannot be copied, once for all the episodes of a source."""
        for part, cause in original.unreadable.items():
            if (source, part) not in self._reported_losses:
                self._reported_losses.add((source, part))
                self._on_loss(f"{source.name}: its {part} cannot be copied: {cause}")


def _changed_columns(origin: Origin, steps: Step) -> set[str]:
    """Returns the columns that the steps no longer have as they were read."""
    compared = zip(COLUMNS, origin.checksums, checksums(steps), strict=True)
    return {column for column, as_read, as_held in compared if as_read != as_held}


def _drop_infos_named_extras(original: Original) -> None:
    """Removes the infos whose place the steps' extras will take, and notes the loss."""
    infos = original.infos or {}
    for path in list(infos):
        if path.split("/")[0] == "extras":
            del infos[path]
            original.unreadable["infos/extras"] = "the steps' own extras take that name."


def _common_entries(each_metadata: Sequence[JsonObject]) -> JsonObject:
    """Returns the entries that are the same in all. Compared as JSON, a NaN equals itself."""

    def as_json(metadata: JsonObject, key: str) -> str:
        return json.dumps(metadata.get(key), sort_keys=True)

    first, *others = each_metadata
    return {
        key: value
        for key, value in first.items()
        if all(as_json(other, key) == as_json(first, key) for other in others)
    }


def _authors(entry: object) -> list[str]:
    """Returns an entry's authors. Minari before 0.5 has one string where later ones have a list."""
    names = entry if isinstance(entry, list) else [entry]
    return [name for name in names if isinstance(name, str)]
