"""What a Minari data set holds beyond its steps, and how much of that is true of a copy.

`load` reads only the steps. It notes where each episode came from, so that `save` can copy the
rest, and a checksum of its columns, since the caller may change the steps in between.
"""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree

if TYPE_CHECKING:
    from jaxreplay.datasets._episodes import Episodes

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
SPACES = {"observations": "observation_space", "actions": "action_space"}
_AUTHORS = ("author", "author_email")
_TERMS = ("license", "licence", "citation")  # They hold for changed steps too.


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
    metadata: dict[str, Any]
    reopen: Callable[[], ReadOriginal]


class Origin(NamedTuple):
    """Where an episode was read."""

    source: Source
    episode: str
    checksums: tuple[int, ...]  # Of each of `COLUMNS`, as the steps had it.
    inexact: tuple[str, ...]  # The columns that the steps may not hold exactly.


def checksums(steps: Step) -> tuple[int, ...]:
    """Returns a checksum for each of `COLUMNS` of one episode."""
    last_obs = jax.tree.map(lambda column: column[-1:], steps.next_obs)
    flags = _checksum((steps.terminated, steps.truncated))
    obs = _checksum((steps.obs, last_obs))
    return obs, _checksum(steps.action), _checksum(steps.reward), flags, flags


def _checksum(tree: PyTree) -> int:
    columns, structure = jax.tree.flatten(tree)
    outline = (structure, [(column.dtype.str, column.shape) for column in columns])
    checksum = zlib.crc32(str(outline).encode())
    for column in columns:
        checksum = zlib.crc32(column.tobytes(), checksum)
    return checksum


def join_origins(parts: Sequence["Episodes"]) -> tuple[Origin | None, ...]:
    """Returns the origins of all the parts' episodes, with None for each that is not Minari's."""
    origins: list[Origin | None] = []
    for part in parts:
        count = int(np.sum(part.steps.terminated | part.steps.truncated))
        origins += part._origins or [None] * count
    return tuple(origins) if any(origins) else ()


class Copier:
    """Takes from the sources of the episodes that are saved whatever is still true of them.

    Args:
        on_loss: Called with a sentence for each part of a source that cannot be copied.
    """

    def __init__(self, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._readers: dict[Source, ReadOriginal] = {}
        self._has_other_source = False
        self._changed: set[str] = set()  # The columns that some episode does not have as read.
        self._lost: set[tuple[Source, str]] = set()

    def add_sources(self, origins: Sequence[Origin | None]) -> None:
        """Notes where some episodes came from, though their steps may have changed since."""
        self._has_other_source |= not origins or None in origins
        for origin in filter(None, origins):
            if origin.source not in self._readers:
                self._readers[origin.source] = origin.source.reopen()

    def original(self, origin: Origin | None, steps: Step) -> Original:
        """Returns what to write of an episode in addition to its steps, or in their place."""
        if origin is None:
            self._changed.update(COLUMNS)
            return Original()
        pairs = zip(COLUMNS, origin.checksums, checksums(steps), strict=True)
        changed = {column for column, as_read, as_held in pairs if as_read != as_held}
        self._changed |= changed
        wanted = [column for column in origin.inexact if column not in changed]
        if changed and not wanted:
            return Original()

        original = self._readers[origin.source](origin.episode, wanted)
        if changed:
            return Original(original.columns)
        if steps.extras is not None and original.infos:
            for path in [path for path in original.infos if path.split("/")[0] == "extras"]:
                del original.infos[path]
                original.unreadable["infos/extras"] = "the steps' own extras take that name."
        for part, cause in original.unreadable.items():
            if (origin.source, part) not in self._lost:
                self._lost.add((origin.source, part))
                self._on_loss(f"{origin.source.name}: its {part} cannot be copied: {cause}")
        return original

    def declared_spaces(self, column: str) -> list[Any]:
        """Returns each source's entry for a column's space, or none if the column has changed."""
        if column in self._changed:
            return []
        return [source.metadata.get(SPACES[column]) for source in self._readers]

    def metadata(self) -> dict[str, Any]:
        """Returns the entries that all sources agree on, and the authors of any."""
        described = [source.metadata for source in self._readers]
        kept = {} if self._has_other_source else _agreed(described)
        if self._changed:
            kept = {key: kept[key] for key in _TERMS if key in kept}
        for key in _AUTHORS:
            names = [name for metadata in described for name in _names(metadata.get(key))]
            kept.pop(key, None)
            if names:
                kept[key] = list(dict.fromkeys(names))
        return kept


def _agreed(described: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the entries that are the same in all. As JSON, a NaN equals itself."""

    def spelling(metadata: dict[str, Any], key: str) -> str:
        return json.dumps(metadata.get(key), sort_keys=True)

    first, *others = described
    return {
        key: value
        for key, value in first.items()
        if all(spelling(other, key) == spelling(first, key) for other in others)
    }


def _names(entry: Any) -> Iterable[str]:
    """Returns an entry's authors. Minari before 0.5 has one string where later ones have a list."""
    listed = entry if isinstance(entry, list) else [entry]
    return [name for name in listed if isinstance(name, str)]
