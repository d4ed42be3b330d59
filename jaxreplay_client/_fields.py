"""Checks the arguments of an add by the rules of `Stateful.add`, and copies them as bytes."""

import dataclasses
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreplay_client._messages import Header, Path, nested, spell

Shape = tuple[int, ...]

_STRUCT_CODES = {np.dtype(code): code for code in "?bBhHiIqQefd"}
# A value may be stored in a dtype of its own rank, or of a higher one.
_RANKS = {"b": 0, "i": 0, "u": 0, "f": 1, "c": 2}


class Field:
    """One array of each row.

    Attributes:
        path: For an item's field it starts with "items". Otherwise it is one of `add`'s keywords.
        bounds: The lowest and highest finite value, if the server stores it in a narrower dtype
            that NumPy lacks, such as bfloat16.
    """

    def __init__(
        self, path: Path, dtype: Any, shape: Shape = (), bounds: list[float] | None = None
    ) -> None:
        self.path = tuple(path)
        self.dtype = np.dtype(dtype)
        self.shape = tuple(shape)
        self.bounds = bounds
        self.name = spell(self.path)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self._trusted_dtype = self.dtype if bounds is None else None  # Any value of it fits.
        # `struct` checks and converts a Python number in a tenth of the time that NumPy takes.
        self._python_type = None
        if self.dtype in _STRUCT_CODES and not shape and bounds is None:
            self._python_type = type(self.dtype.type(0).item())
            self._pack = struct.Struct(f"={_STRUCT_CODES[self.dtype]}").pack

    def describe(self) -> list[Any]:
        """Returns the arguments that make this field, for JSON."""
        return [self.path, self.dtype.name, self.shape, self.bounds]

    def copy(self, value: Any) -> tuple[bytes, Shape]:
        """Returns a value's bytes in this field's dtype, and the shape that it has."""
        if type(value) is np.ndarray and value.dtype is self._trusted_dtype:
            return value.tobytes(), value.shape
        if type(value) is self._python_type:
            try:
                return self._pack(value), ()
            except (OverflowError, struct.error):
                pass  # The full check names the fault.
        array = self.convert(value)
        return array.tobytes(), array.shape

    def convert(self, value: Any) -> np.ndarray:
        """Returns a value in this field's dtype. Raises if that would do more than round it."""
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name} is not an array of one shape: {error}") from None
        if array.dtype is self._trusted_dtype:
            return array
        if self._rank_of(array) > _RANKS[self.dtype.kind] and array.size:
            raise ValueError(
                f"{self.name} has dtype {array.dtype}, but is stored as {self.dtype}, which would "
                "truncate it. Convert it yourself if you mean that."
            )
        with np.errstate(all="ignore"):
            converted = array.astype(self.dtype)
            fits = self._fits(array, converted)
        if not fits.all():
            room = self.dtype if self.bounds is None else f"the range {self.bounds}"
            raise ValueError(f"{self.name} holds {array[~fits][0]}, which does not fit {room}.")
        return converted

    def _rank_of(self, array: np.ndarray) -> int:
        if array.dtype.kind in _RANKS:
            return _RANKS[array.dtype.kind]
        if np.can_cast(array.dtype, np.float32):  # It is one that another package adds to NumPy.
            return _RANKS["i" if np.can_cast(array.dtype, np.int32) else "f"]
        raise ValueError(f"{self.name} is {array!r:.60}, but must be numbers of at most 64 bits.")

    def _fits(self, original: np.ndarray, converted: np.ndarray) -> np.ndarray:
        if self.dtype.kind in "fc":
            fits = np.isfinite(converted) | ~np.isfinite(original)
        else:
            converts_back = converted.astype(original.dtype) == original
            fits = converts_back & ((converted < 0) == (original < 0))
        if self.bounds is not None:
            lowest, highest = self.bounds
            fits &= ~np.isfinite(converted) | ((lowest <= converted) & (converted <= highest))
        return fits


PRIORITY = Field(("priority",), np.float32)
VERSION = Field(("version",), np.int32)
_MASK = Field(("mask",), bool)


class Layout(NamedTuple):
    """The columns of some rows. Only rows of one layout can share a chunk."""

    source: int
    fields: tuple[Field, ...]


class Rows(NamedTuple):
    """A copy of an add's arguments."""

    layout: Layout
    length: int
    columns: list[bytes]  # One for each field.


class Source:
    """What one buffer takes. A server has one, or one for each source of a `Mixed`.

    Attributes:
        items: The fields of an item.
        route: The keyword that each add must have, which is "bucket" or "group", or None.
        needs_priority: Whether each add must have priorities.
        allows_negative: Whether a priority may be below 0.
    """

    def __init__(
        self,
        number: int,
        items: list[Field],
        route: str | None,
        needs_priority: bool,
        allows_negative: bool,
    ) -> None:
        self.number = number
        self.items = items
        self.route = route
        self.needs_priority = needs_priority
        self.allows_negative = allows_negative
        self.per_row = {"priority": PRIORITY, "version": VERSION}
        if route is not None:
            self.per_row[route] = Field((route,), np.int32)
        self.row_bytes = sum(field.nbytes for field in [*items, *self.per_row.values()])
        # It has the items' structure, and each field's position in place of its array.
        self._tree = nested({field.path[1:]: position for position, field in enumerate(items)})
        self._layouts: dict[tuple[str, ...], Layout] = {}

    @classmethod
    def of(cls, description: Header) -> "Source":
        items = [Field(*field) for field in description["items"]]
        arguments: Header = description | {"items": items}
        return cls(**arguments)

    def describe(self) -> Header:
        """Returns what `of` takes."""
        return {
            "number": self.number,
            "items": [field.describe() for field in self.items],
            "route": self.route,
            "needs_priority": self.needs_priority,
            "allows_negative": self.allows_negative,
        }

    def layout(self, keywords: tuple[str, ...]) -> Layout:
        """Returns the layout of rows with these values for each row. Raises for wrong keywords."""
        if keywords in self._layouts:
            return self._layouts[keywords]
        if unknown := set(keywords) - self.per_row.keys():
            advice = " Pass it to connect." if "env" in unknown else ""
            allowed = ", ".join(self.per_row)
            raise TypeError(f"add takes mask, {allowed}, but got {min(unknown)}=.{advice}")
        if self.route is not None and self.route not in keywords:
            raise TypeError(f"This buffer has {self.route}s, so add needs {self.route}=.")
        if self.needs_priority and "priority" not in keywords:
            raise ValueError("This buffer goes by each item's score, so add needs priority=.")
        given = [field for name, field in self.per_row.items() if name in keywords]
        return self._layouts.setdefault(keywords, Layout(self.number, (*self.items, *given)))

    def copy(self, items: Any, mask: Any, per_row: dict[str, Any]) -> Rows:
        """Returns one item or a batch, less the rows that are masked out."""
        keywords = [name for name, value in per_row.items() if value is not None]
        layout = self.layout(tuple(keywords))
        columns, batch_shape = self._copy_items(items)
        for field in layout.fields[len(self.items) :]:
            columns.append(_copy_per_row(field, per_row[field.name], batch_shape))
        rows = Rows(layout, math.prod(batch_shape), columns)
        if mask is not None:
            rows = _without_masked(rows, mask, batch_shape)
        if PRIORITY in layout.fields:
            self._check_priorities(rows.columns[len(self.items)])
        return rows

    def _copy_items(self, items: Any) -> tuple[list[bytes], Shape]:
        """Returns each field's bytes, and the shape with which they all lead."""
        values = [items] * len(self.items)  # That is right if an item is a single array.
        if type(self._tree) is dict:
            self._collect(self._tree, items, ("items",), values)
        columns = []
        batch_shape = None
        for field, value in zip(self.items, values, strict=True):
            column, shape = field.copy(value)
            if batch_shape is None:
                batch_shape = shape[:1] if len(shape) > len(field.shape) else ()
            if shape != batch_shape + field.shape:
                raise ValueError(self._describe_bad_shape(field, shape, batch_shape))
            columns.append(column)
        return columns, batch_shape or ()

    def _collect(self, tree: dict[str, Any], given: Any, path: Path, values: list[Any]) -> None:
        """Puts what was given for each field of a subtree at that field's position in `values`."""
        children = given if type(given) is dict else _children(given)
        if children.keys() != tree.keys():
            children = {str(name): child for name, child in children.items() if _has_arrays(child)}
            self._check_names(tree, children, path)
        for name, subtree in tree.items():
            if type(subtree) is int:
                values[subtree] = children[name]
            else:
                self._collect(subtree, children[name], (*path, name), values)

    def _check_names(self, tree: dict[str, Any], given: dict[str, Any], path: Path) -> None:
        stored = ", ".join(field.name for field in self.items)
        if missing := tree.keys() - given.keys():
            name = spell((*path, min(missing)))
            raise ValueError(f"{name} is missing. This buffer stores {stored}.")
        if extra := given.keys() - tree.keys():
            name = spell((*path, min(extra)))
            raise ValueError(f"{name} is not a field of this buffer, which stores {stored}.")

    def _describe_bad_shape(self, field: Field, shape: Shape, batch_shape: Shape) -> str:
        start = f"{field.name} has shape {shape}, but"
        if field.shape not in (shape, shape[1:]):
            batch = str(("batch", *field.shape)).replace("'", "")
            return f"{start} this buffer stores {field.shape}. Pass that, or {batch}."
        rows = f"a batch of {batch_shape[0]}" if batch_shape else "one item"
        return f"{start} {self.items[0].name} is {rows}. Give every field the same rows."

    def _check_priorities(self, column: bytes) -> None:
        priorities = memoryview(column).cast("f")
        # A NaN or an infinity shows in the sum, and a sum of finite float32s is finite in Python.
        if not math.isfinite(sum(priorities)):
            bad = next(value for value in priorities if not math.isfinite(value))
            raise ValueError(f"priority holds {bad}, but must be finite.")
        if priorities and not self.allows_negative and min(priorities) < 0:
            raise ValueError(f"priority holds {min(priorities):g}, but must be at least 0.")


def _copy_per_row(field: Field, value: Any, batch_shape: Shape) -> bytes:
    """Returns the bytes of one value for each row, given those or a scalar for all."""
    column, shape = field.copy(value)
    if shape == batch_shape:
        return column
    if shape:
        rule = f"a scalar or of shape {batch_shape}" if batch_shape else "a scalar"
        raise ValueError(f"{field.name} has shape {shape}, but must be {rule}.")
    return column * batch_shape[0]


def _without_masked(rows: Rows, mask: Any, batch_shape: Shape) -> Rows:
    mask = np.asarray(mask)
    if mask.dtype != bool and mask.size:
        raise ValueError(f"mask must be boolean, but has dtype {mask.dtype}.")
    is_kept = np.frombuffer(_copy_per_row(_MASK, mask, batch_shape), bool)
    columns = []
    for field, column in zip(rows.layout.fields, rows.columns, strict=True):
        by_row = np.frombuffer(column, np.uint8).reshape(rows.length, field.nbytes)
        columns.append(by_row[is_kept].tobytes())
    return Rows(rows.layout, int(is_kept.sum()), columns)


def _children(node: Any) -> Mapping[Any, Any]:
    """Returns the members of a dict, a record or a sequence, by name. An array has none."""
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return {str(position): child for position, child in enumerate(node)}
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {}


def _has_arrays(node: Any) -> bool:
    """Returns whether a member holds anything. As in JAX, None and an empty dict do not."""
    if isinstance(node, Mapping | tuple):
        return any(map(_has_arrays, _children(node).values()))
    return node is not None
