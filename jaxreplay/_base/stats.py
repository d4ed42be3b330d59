"""Counts that stay exact past 2^32 without JAX's 64-bit mode."""

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreplay._common.pytrees import register_dataclass


def _as_number(op: Callable[[Any, Any], Any], *, reverse: bool = False) -> Any:
    """Applies `op` to counts as plain numbers. A traced count supports only division."""

    def number(value: Any) -> Any:
        if not isinstance(value, Count):
            return value
        if not isinstance(value.low, jax.core.Tracer):
            return np.asarray(value) if value.low.ndim else int(value)
        if op is not operator.truediv:
            raise TypeError("A traced count cannot do this exactly. Use count.astype(jnp.float32).")
        return value.astype(jnp.float32)

    return lambda *pair: op(*map(number, pair[::-1] if reverse else pair))


def _if_whole(method: Callable[[Any, Any], Any]) -> Any:
    """On the host, treats the count as a plain number if the operand is a float or negative."""
    plain = _as_number(getattr(operator, method.__name__))

    def run(self: "Count", other: Any) -> Any:
        odd = isinstance(other, float | np.floating) or (isinstance(other, int) and other < 0)
        return (plain if odd else method)(self, other)

    return run


@register_dataclass
@dataclass(frozen=True, eq=False)
class Count:
    """A 64-bit count.

    On the host it computes and formats as an integer does, and `np.asarray(count)` is exact. In
    traced code, sums and comparisons with whole numbers are exact, and `/` and
    `count.astype(jnp.float32)` give a float to compute with.
    """

    high: Array  # uint32[...]
    low: Array  # uint32[...]

    @classmethod
    def of(cls, value: Any) -> "Count":
        """From a Python integer, or JAX integers of up to 32 bits. They must not be negative."""
        if isinstance(value, Count):
            return value
        if isinstance(value, Array) and not jnp.issubdtype(value.dtype, jnp.inexact):
            return cls(jnp.zeros(value.shape, jnp.uint32), value.astype(jnp.uint32))
        if isinstance(value, int | np.integer) and value >= 0:
            return cls(jnp.uint32(int(value) >> 32), jnp.uint32(int(value) & 0xFFFFFFFF))
        raise TypeError(
            f"A count adds to and compares with whole numbers from 0 up, not {value!r}. "
            "Use int(count), or count.astype(jnp.float32) in traced code."
        )

    @classmethod
    def of_words(cls, words: Array) -> "Count":
        return cls(words[..., 0], words[..., 1])

    def words(self) -> Array:
        """uint32[..., 2]: the high word, then the low."""
        return jnp.stack([self.high, self.low], axis=-1)

    def sum(self) -> "Count":
        """The total along the first axis, of at most 2^16 counts."""
        high, middle, low = (
            part.sum(0, dtype=jnp.uint32) for part in (self.high, self.low >> 16, self.low & 0xFFFF)
        )
        return Count(high + (middle >> 16), middle << 16) + low

    def astype(self, dtype: DTypeLike) -> Array:
        """The count as a JAX array: rounded as a float, and capped as an integer."""
        if jnp.issubdtype(dtype, jnp.inexact):
            return (self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)).astype(
                dtype
            )
        most = jnp.iinfo(jax.dtypes.canonicalize_dtype(dtype)).max
        if most >= 2**32:
            return (self.high.astype(dtype) << 32) + self.low.astype(dtype)
        return jnp.where(self < most, self.low, jnp.uint32(most)).astype(dtype)

    @_if_whole
    def __add__(self, other: Any) -> "Count":
        other = Count.of(other)
        low = self.low + other.low
        return Count(self.high + other.high + (low < other.low).astype(jnp.uint32), low)

    __radd__ = __add__

    @_if_whole
    def __sub__(self, other: Any) -> "Count":
        other = Count.of(other)
        borrow = (self.low < other.low).astype(jnp.uint32)
        return Count(self.high - other.high - borrow, self.low - other.low)

    @_if_whole
    def __eq__(self, other: Any) -> Array:
        other = Count.of(other)
        return (self.high == other.high) & (self.low == other.low)

    @_if_whole
    def __lt__(self, other: Any) -> Array:
        other = Count.of(other)
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def __ne__(self, other: Any) -> Array:  # type: ignore[override]
        return (self == other) ^ True

    def __ge__(self, other: Any) -> Array:
        return (self < other) ^ True

    @_if_whole
    def __gt__(self, other: Any) -> Array:
        return Count.of(other) < self

    def __le__(self, other: Any) -> Array:
        return (self > other) ^ True

    __rsub__ = _as_number(operator.sub, reverse=True)
    __mul__ = __rmul__ = _as_number(operator.mul)
    __truediv__, __rtruediv__ = (_as_number(operator.truediv, reverse=r) for r in (False, True))
    __floordiv__, __rfloordiv__ = (_as_number(operator.floordiv, reverse=r) for r in (False, True))
    __mod__, __rmod__ = (_as_number(operator.mod, reverse=r) for r in (False, True))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __index__(self) -> int:
        return operator.index(np.asarray(self)[()])

    def __getitem__(self, index: Any) -> "Count":
        return Count(self.high[index], self.low[index])

    def __iter__(self) -> Any:
        return map(Count, self.high, self.low)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)
        return np.asarray(whole, dtype)

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        if isinstance(self.low, jax.core.Tracer) or not isinstance(self.low, Array | np.ndarray):
            return f"Count(high={self.high!r}, low={self.low!r})"
        return str(np.asarray(self))


@register_dataclass
@dataclass(frozen=True)
class Stats:
    """A buffer's counters. Each is a 64-bit scalar, and `int(count)` reads it.

    Rows offered = `added` + all `refused_*`, and `added` = size + `displaced` + `evicted` +
    `popped`. `displaced` counts items that were overwritten to make room. `ignored_updates` counts
    updates to stored items that had an invalid priority or field.
    """

    added: Count
    displaced: Count
    evicted: Count
    popped: Count
    refused_full: Count
    refused_duplicate: Count
    refused_stale: Count
    refused_invalid: Count
    ignored_updates: Count


@register_dataclass
@dataclass(frozen=True)
class TrajectoryStats(Stats):
    """`Stats`, where a row is a step."""

    cuts: Count  # open episodes that were cut as truncated


@register_dataclass
@dataclass(frozen=True)
class GroupedStats(Stats):
    """`Stats` in units of groups, and counts of the rows that are in no finished group."""

    open_rows: Count  # in unfinished groups
    dropped_rows: Count  # of dropped groups; and stale rows that would have cost fresh ones
    invalid_rows: Count  # refused for a bad value


NAMES = tuple(field.name for field in dataclasses.fields(Stats))  # In files, in this order.
_KEPT = tuple(field.name for field in dataclasses.fields(TrajectoryStats))
_PLACES = {name: place for place, name in enumerate(_KEPT)} | {"rewrites": len(NAMES)}


def whole(pairs: Any) -> np.ndarray:
    """uint32[..., 2] as int64[...], on the host."""
    return np.asarray(Count.of_words(pairs))


def words(values: np.ndarray) -> np.ndarray:
    """int64[...] as uint32[..., 2], on the host."""
    return np.stack([values >> 32, values & 0xFFFFFFFF], axis=-1).astype(np.uint32)


def zero_counts() -> Count:
    """A state keeps its counts in one vector, to update them at once: `NAMES`, and one more.

    The last is `cuts` in a trajectory buffer. In a `Buffer` it is `rewrites`, the number of calls
    of `update_items`.
    """
    return Count(jnp.zeros(len(_KEPT), jnp.uint32), jnp.zeros(len(_KEPT), jnp.uint32))


def places(*names: str) -> list[int]:
    """Returns where these counts lie in a state's vector."""
    return [_PLACES[name] for name in names]


def tally(counts: Count, **amounts: ArrayLike) -> Count:
    place = np.arange(len(_KEPT))
    return counts + sum(jnp.where(place == _PLACES[k], n, 0) for k, n in amounts.items())


def as_stats(counts: Count) -> Stats:
    return Stats(*(counts[i] for i in range(len(NAMES))))
