"""Builds plain values from libyaml's events, within limits.

`yaml.CSafeLoader` would overflow the C stack on deep nesting, keep the last of two equal keys, read
`1e-3` as text and `010` as 8, and hold a node for every number until the file ends.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml
from tqdm.utils import CallbackIOWrapper

from jaxreplay_agents.robot._record import Record, plain_name

MAX_DEPTH = 32
# Aliases may stand for this many values, and for so many more for each value that is written out.
FREE_ALIASED, ALIASED_PER_VALUE = 1_000_000, 100

_CORE = "tag:yaml.org,2002:"
_TYPES = ("str", "int", "float", "bool", "null", "seq", "map")
_TAGS = {None, "!", *(_CORE + name for name in _TYPES)}
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "~", "null")),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}


class _Anchored(NamedTuple):
    value: Any
    size: int  # Values in it, with its own aliases expanded.
    height: int


def documents(path: Path, on_read: Callable[[int], Any]) -> Iterator[Any]:
    """Each document of a file, as scalars, lists and `Record`s. `on_read` is told of bytes read."""
    try:
        with path.open("rb") as file:
            yield from _Builder(CallbackIOWrapper(on_read, file)).documents()
    except yaml.MarkedYAMLError as error:
        # A key without its colon is noticed only on the line after it.
        late = error.context == "while scanning a simple key"
        mark = error.context_mark if late else error.problem_mark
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
    def __init__(self, stream: Any) -> None:
        # PyYAML's wheels all have libyaml, but a build from source may lack it.
        self.events = yaml.parse(stream, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, _Anchored] = {}
        self.written = self.aliased = self.deepest = 0

    def documents(self) -> Iterator[Any]:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                self.anchors.clear()
                yield self.value(next(self.events), 0)

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth)
        if event.anchor is None:
            return self.node(event, depth)
        before, outer = self.written + self.aliased, self.deepest
        self.deepest = depth
        value = self.node(event, depth)
        size = self.written + self.aliased - before
        self.anchors[event.anchor] = _Anchored(value, size, self.deepest - depth)
        self.deepest = max(self.deepest, outer)
        return value

    def node(self, event: Any, depth: int) -> Any:
        self.written += 1
        _check_tag(event)
        if isinstance(event, yaml.ScalarEvent):
            return _scalar(event)
        self.reach(event, depth + 1)
        if isinstance(event, yaml.MappingStartEvent):
            return self.mapping(depth + 1)
        items = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.append(self.value(event, depth + 1))
        return items

    def mapping(self, depth: int) -> Record:
        fields: dict[str, Any] = {}
        while not isinstance(key := next(self.events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                _refuse(key, "a key must be a name or a number.")
            _check_tag(key)
            if (name := plain_name(key.value)) in fields:
                _refuse(key, f"the key {key.value:.40} is there twice.")
            fields[name] = self.value(next(self.events), depth)
        if "<<" in fields:
            fields = _merged(key, fields.pop("<<")) | fields
        return Record(fields)

    def alias(self, event: Any, depth: int) -> Any:
        if (anchored := self.anchors.get(event.anchor)) is None:
            _refuse(event, f"the alias *{event.anchor:.40} has no finished anchor before it.")
        self.reach(event, depth + anchored.height)
        self.aliased += anchored.size
        if self.aliased > FREE_ALIASED + ALIASED_PER_VALUE * self.written:
            _refuse(
                event,
                f"aliases stand for {self.aliased:,} values, but the limit is {FREE_ALIASED:,} "
                f"plus {ALIASED_PER_VALUE} for each one that is written out.",
            )
        return anchored.value

    def reach(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            _refuse(event, f"it nests deeper than the limit of {MAX_DEPTH} levels.")
        self.deepest = max(self.deepest, depth)


def _scalar(event: Any) -> Any:
    text = event.value
    if event.tag in ("!", _CORE + "str") or (event.style and event.tag is None):
        return text
    try:
        return float(text) if "." in text or not text.lstrip("+-").isdigit() else int(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)


def _merged(event: Any, sources: Any) -> dict[str, Any]:
    """The fields that a merge key brings. Of a list of mappings, the first wins."""
    fields: dict[str, Any] = {}
    for source in reversed(sources if isinstance(sources, list) else [sources]):
        if not isinstance(source, Record):
            _refuse(event, "<< takes a mapping or a list of mappings.")
        fields.update(source)
    return fields


def _check_tag(event: Any) -> None:
    if event.tag not in _TAGS:
        _refuse(
            event,
            f"the tag {event.tag.replace(_CORE, '!!'):.80} is refused. Save plain lists and "
            "numbers, as with yaml.safe_dump and array.tolist().",
        )


def _refuse(event: Any, problem: str) -> NoReturn:
    raise ValueError(f"line {event.start_mark.line + 1}: {problem}")
