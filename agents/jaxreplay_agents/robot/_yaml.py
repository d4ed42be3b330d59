"""Builds plain values from libyaml's events, within limits.

`yaml.CSafeLoader` would overflow the C stack on deep nesting, keep the last of two equal keys, read
`1e-3` as text and `010` as 8, and hold a node for every number until the file ends.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import yaml
from tqdm.utils import CallbackIOWrapper

from jaxreplay_agents.robot._record import Record, normalize_name

MAX_DEPTH = 32
# Aliases may stand for this many values, and for so many more for each value that is written out.
FREE_ALIASED = 1_000_000
ALIASED_PER_VALUE = 100

_CORE = "tag:yaml.org,2002:"
_TYPES = ("str", "int", "float", "bool", "null", "seq", "map")
_TAGS = {None, "!", *(_CORE + name for name in _TYPES)}
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "~", "null"), None),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}


class _Anchored(NamedTuple):
    """A value that an alias can repeat."""

    value: object
    size: int  # It holds so many values, with its own aliases expanded.
    height: int  # It nests so many levels deep.


def documents(path: Path, on_read: Callable[[int], object]) -> Iterator[object]:
    """Yields each document of a file, as scalars, lists and `Record`s.

    `on_read` is told how many bytes each read took.
    """
    try:
        with path.open("rb") as file:
            yield from _Builder(CallbackIOWrapper(on_read, file)).documents()
    except yaml.MarkedYAMLError as error:
        # A key without its colon is noticed only on the line after it.
        lacks_colon = error.context == "while scanning a simple key"
        mark = error.context_mark if lacks_colon else error.problem_mark
        number = mark.line if mark else 0
        with path.open(encoding="utf-8", errors="replace") as lines:
            line = next(itertools.islice(lines, number, None), "").strip("\n")
        raise ValueError(
            f"line {number + 1}, {line[:40]!r}, is not YAML: {error.problem}."
        ) from error
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"byte {error.position}: {error.reason}. A log must be text in UTF-8 or UTF-16."
        ) from error


class _Builder:
    """Turns a stream of events into values. Each method takes the events of one value."""

    def __init__(self, stream: CallbackIOWrapper) -> None:
        # PyYAML's wheels all have libyaml, but a build from source may lack it.
        self.events = yaml.parse(stream, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, _Anchored] = {}
        self.written = 0  # This counts the values that are written out in the file.
        self.aliased = 0  # This counts the values that aliases stand for.
        self.deepest = 0  # This is the greatest depth within the anchored value under way.

    def documents(self) -> Iterator[object]:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                self.anchors.clear()
                yield self.value(next(self.events), 0)

    def value(self, event: yaml.NodeEvent, depth: int) -> object:
        """Returns the value that begins with this event, and keeps it if it has an anchor."""
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth)
        if event.anchor is None:
            return self.node(event, depth)
        count_before = self.written + self.aliased
        deepest_outside = self.deepest
        self.deepest = depth
        value = self.node(event, depth)
        size = self.written + self.aliased - count_before
        self.anchors[event.anchor] = _Anchored(value, size, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_outside)
        return value

    def node(self, event: yaml.NodeEvent, depth: int) -> object:
        """Returns the scalar, list or mapping that begins with this event."""
        self.written += 1
        _check_tag(event)
        if isinstance(event, yaml.ScalarEvent):
            return _scalar(event)
        self.note_depth(event, depth + 1)
        if isinstance(event, yaml.MappingStartEvent):
            return self.mapping(depth + 1)
        items = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.append(self.value(event, depth + 1))
        return items

    def mapping(self, depth: int) -> Record:
        fields: dict[str, object] = {}
        while not isinstance(key := next(self.events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                _refuse(key, "a key must be a name or a number.")
            _check_tag(key)
            name = normalize_name(key.value)
            if name in fields:
                _refuse(key, f"the key {key.value:.40} is there twice.")
            fields[name] = self.value(next(self.events), depth)
        if "<<" in fields:
            fields = _merged(key, fields.pop("<<")) | fields
        return Record(fields)

    def alias(self, event: yaml.NodeEvent, depth: int) -> object:
        """Returns the value that an alias stands for. Raises if aliases stand for too much."""
        anchored = self.anchors.get(event.anchor)
        if anchored is None:
            _refuse(event, f"the alias *{event.anchor:.40} has no finished anchor before it.")
        self.note_depth(event, depth + anchored.height)
        self.aliased += anchored.size
        if self.aliased > FREE_ALIASED + ALIASED_PER_VALUE * self.written:
            _refuse(
                event,
                f"aliases stand for {self.aliased:,} values, but the limit is {FREE_ALIASED:,} "
                f"plus {ALIASED_PER_VALUE} for each one that is written out.",
            )
        return anchored.value

    def note_depth(self, event: yaml.Event, depth: int) -> None:
        if depth > MAX_DEPTH:
            _refuse(event, f"it nests deeper than the limit of {MAX_DEPTH} levels.")
        self.deepest = max(self.deepest, depth)


def _scalar(event: yaml.ScalarEvent) -> object:
    """Returns a scalar as text, a number, a bool or None."""
    text = event.value
    is_quoted = event.style and event.tag is None
    if is_quoted or event.tag in ("!", _CORE + "str"):
        return text
    try:
        # Most values have a point, and looking for one is the quicker test.
        is_whole = "." not in text and text.lstrip("+-").isdigit()
        return int(text) if is_whole else float(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)


def _merged(event: yaml.Event, sources: object) -> dict[str, object]:
    """Returns the fields that a merge key brings. Of a list of mappings, the first wins."""
    fields: dict[str, object] = {}
    for source in reversed(sources if isinstance(sources, list) else [sources]):
        if not isinstance(source, Record):
            _refuse(event, "<< takes a mapping or a list of mappings.")
        fields.update(source)
    return fields


def _check_tag(event: yaml.NodeEvent) -> None:
    if event.tag not in _TAGS:
        _refuse(
            event,
            f"the tag {event.tag.replace(_CORE, '!!'):.80} is refused. Save plain lists and "
            "numbers, as with yaml.safe_dump and array.tolist().",
        )


def _refuse(event: yaml.Event, problem: str) -> NoReturn:
    raise ValueError(f"line {event.start_mark.line + 1}: {problem}")
