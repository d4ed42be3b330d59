"""Converts between a buffer's pytrees and the named arrays of a message."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base import checks
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.pytrees import PyTree, flatten, leaf_paths
from jaxreplay_client import _messages, _protocol
from jaxreplay_client._fields import Field, Source
from jaxreplay_client._messages import Arrays, Path


class Chunk(NamedTuple):
    """A client's checked rows, with consecutive numbers."""

    first: int
    length: int
    source: int
    rows: Rows  # Its mask is None, and each of its arrays has `length` rows.

    @property
    def end(self) -> int:
        return self.first + self.length

    def between(self, first: int, end: int) -> "Chunk":
        """Returns those of its rows whose numbers are from `first` up to `end`."""
        first = max(first, self.first)
        end = min(end, self.end)
        rows = jax.tree.map(lambda field: field[first - self.first : end - self.first], self.rows)
        return Chunk(first, end - first, self.source, rows)


class Intake:
    """Tells clients what one source takes, and checks what they send. It needs no lock.

    Attributes:
        source: What clients are told.
        num_envs: How many environments it has, or 0 if it keeps no order of steps.
    """

    def __init__(self, number: int, engine: Engine, state_spec: PyTree) -> None:
        self._engine = engine
        self._state_spec = state_spec
        item_spec = engine.item_spec(state_spec)
        specs, self._structure = flatten(item_spec)
        core = engine.core
        self.num_envs = core.num_envs if isinstance(core, EnvCore) else 0
        paths = _distinct_paths(item_spec, "example")
        self.source = Source(
            number,
            items=list(map(_field, paths, specs)),
            route=engine.route_keyword,
            needs_priority=core.sampler._traits.scored or core.rules.overflow._traits.scored,
            allows_negative=core.sampler._traits.signed,
        )
        if self.source.row_bytes > _protocol.MAX_ROW_BYTES:
            raise ValueError(
                f"A row takes {self.source.row_bytes:,} bytes, and a server's limit is "
                f"{_protocol.MAX_ROW_BYTES:,}."
            )

    def read(self, first: int, arrays: Arrays) -> Chunk:
        """Returns a copy of the rows in a message. Raises unless the buffer can take them all."""
        keywords = tuple(sorted(path[0] for path in arrays if path[0] != "items"))
        fields = self.source.layout(keywords).fields
        length = max((len(array) for array in arrays.values() if array.ndim), default=0)
        expected = {field.path: (field.dtype, (length, *field.shape)) for field in fields}
        given = {path: (array.dtype, array.shape) for path, array in arrays.items()}
        if given != expected or length == 0:
            stored = ", ".join(f"{f.name}: {f.dtype}{list(f.shape)}" for f in self.source.items)
            raise ValueError(f"The rows do not fit the server's buffer, which stores {stored}.")

        items = self._structure.unflatten([arrays[field.path] for field in self.source.items])
        per_row = {name: arrays[name,] for name in keywords}
        route = per_row.get(self.source.route or "")
        rows = Rows(items, None, per_row.get("priority"), per_row.get("version"), route)
        if self.num_envs:  # Any environment will do for the check.
            rows = rows._replace(route=np.int32(0))
        # This copies them, so they are aligned wherever they lay in the message.
        checked, _ = self._engine.check_rows(self._state_spec, rows)
        route = None if self.num_envs else checked.route
        return Chunk(first, length, self.source.number, checked._replace(mask=None, route=route))


def named_arrays(tree: PyTree, name: str) -> dict[Path, np.ndarray]:
    """Returns the leaves of a pytree on the host, for a message."""
    arrays = {}
    for path, leaf in zip(_distinct_paths(tree, name), jax.tree.leaves(tree), strict=True):
        leaf_name = "/".join((name, *path))
        array = checks.as_array(leaf, leaf_name)
        checks.dtype_rank(array.dtype, leaf_name)  # This raises unless it holds numbers.
        arrays[path] = np.asarray(array).astype(travel_dtype(array.dtype), copy=False)
    return arrays


def travel_dtype(dtype: np.dtype) -> np.dtype:
    """Returns a dtype that NumPy alone has, and that holds all values of this one."""
    if _messages.can_encode(dtype):
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int8)


def _field(path: Path, spec: jax.ShapeDtypeStruct) -> Field:
    dtype = travel_dtype(spec.dtype)
    bounds = None
    if dtype != spec.dtype:
        limits: Any = jnp.finfo(spec.dtype) if dtype.kind == "f" else jnp.iinfo(spec.dtype)
        bounds = [float(limits.min), float(limits.max)]
    return Field(("items", *path), dtype, spec.shape, bounds)


def _distinct_paths(tree: PyTree, name: str) -> list[Path]:
    paths = leaf_paths(tree)
    if len(set(paths)) < len(paths):
        raise ValueError(f"Two leaves of {name} have the same path. Rename one.")
    return paths
