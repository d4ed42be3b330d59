"""A count that stays exact past 2^32 without JAX's 64-bit mode."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxreplay._common.pytrees import register_dataclass

Operator = Callable[[Any, Any], Any]


def _on_plain_numbers(op: Operator, *, reflected: bool = False) -> Operator:
    """Returns a method that applies `op` to counts as plain numbers. Tracers can only divide."""

    def as_number(value: Any) -> Any:
        if not isinstance(value, Count):
            return value
        if not isinstance(value.low, jax.core.Tracer):
            return np.asarray(value) if value.low.ndim else int(value)
        if op is not operator.truediv:
            raise TypeError("A traced count cannot do this exactly. Use count.astype(jnp.float32).")
        return value.astype(jnp.float32)

    def method(self: "Count", other: Any) -> Any:
        if reflected:
            return op(as_number(other), as_number(self))
        return op(as_number(self), as_number(other))

    return method


def _unless_float_or_negative(exact_method: Operator) -> Any:
    """Makes a method treat the count as a plain number, if the operand is a float or negative."""
    plain_method = _on_plain_numbers(getattr(operator, exact_method.__name__))

    def method(self: "Count", other: Any) -> Any:
        is_float = isinstance(other, float | np.floating)
        is_negative = isinstance(other, int) and other < 0
        if is_float or is_negative:
            return plain_method(self, other)
        return exact_method(self, other)

    return method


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
    def of(cls, value: object) -> "Count":
        """Returns the count of a Python integer, or of JAX integers from 0 to 2^32 - 1."""
        if isinstance(value, Count):
            return value
        if isinstance(value, Array) and not jnp.issubdtype(value.dtype, jnp.inexact):
            return cls(jnp.zeros(value.shape, jnp.uint32), value.astype(jnp.uint32))
        if isinstance(value, int | np.integer) and value >= 0:
            high, low = divmod(int(value), 2**32)
            return cls(jnp.uint32(high), jnp.uint32(low))
        raise TypeError(
            f"A count adds to and compares with whole numbers from 0 up, not {value!r}. "
            "Use int(count), or count.astype(jnp.float32) in traced code."
        )

    @classmethod
    def of_words(cls, words: Array) -> "Count":
        """Returns the count whose `words` these are."""
        return cls(words[..., 0], words[..., 1])

    def words(self) -> Array:
        """Returns uint32[..., 2]: the high word, and then the low one."""
        return jnp.stack([self.high, self.low], axis=-1)

    def sum(self) -> "Count":
        """Returns the total along the first axis, of at most 2^16 counts."""
        # The low word is summed in halves of 16 bits, so that no carry is lost.
        parts = self.high, self.low >> 16, self.low & 0xFFFF
        high, middle, low = (part.sum(0, dtype=jnp.uint32) for part in parts)
        return Count(high + (middle >> 16), middle << 16) + low

    def astype(self, dtype: DTypeLike) -> Array:
        """Returns the count as a JAX array. A float is rounded, and an integer is capped."""
        if jnp.issubdtype(dtype, jnp.inexact):
            rounded = self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)
            return rounded.astype(dtype)
        cap = jnp.iinfo(jax.dtypes.canonicalize_dtype(dtype)).max
        if cap >= 2**32:
            return (self.high.astype(dtype) << 32) + self.low.astype(dtype)
        return jnp.where(self < cap, self.low, jnp.uint32(cap)).astype(dtype)

    @_unless_float_or_negative
    def __add__(self, other: Any) -> "Count":
        other = Count.of(other)
        low = self.low + other.low
        high = self.high + other.high
        carry = (low < other.low).astype(jnp.uint32)
        return Count(high + carry, low)

    __radd__ = __add__

    @_unless_float_or_negative
    def __sub__(self, other: Any) -> "Count":
        other = Count.of(other)
        borrow = (self.low < other.low).astype(jnp.uint32)
        return Count(self.high - other.high - borrow, self.low - other.low)

    @_unless_float_or_negative
    def __eq__(self, other: Any) -> Array:
        other = Count.of(other)
        return (self.high == other.high) & (self.low == other.low)

    @_unless_float_or_negative
    def __lt__(self, other: Any) -> Array:
        other = Count.of(other)
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    @_unless_float_or_negative
    def __gt__(self, other: object) -> Array:
        return Count.of(other) < self

    # `^ True` negates both an array and a Python bool, for which `~` would give an integer.

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return (self == other) ^ True

    def __ge__(self, other: object) -> Array:
        return (self < other) ^ True

    def __le__(self, other: object) -> Array:
        return (self > other) ^ True

    __rsub__ = _on_plain_numbers(operator.sub, reflected=True)
    __mul__ = _on_plain_numbers(operator.mul)
    __rmul__ = __mul__
    __truediv__ = _on_plain_numbers(operator.truediv)
    __rtruediv__ = _on_plain_numbers(operator.truediv, reflected=True)
    __floordiv__ = _on_plain_numbers(operator.floordiv)
    __rfloordiv__ = _on_plain_numbers(operator.floordiv, reflected=True)
    __mod__ = _on_plain_numbers(operator.mod)
    __rmod__ = _on_plain_numbers(operator.mod, reflected=True)

    def __getitem__(self, index: Any) -> "Count":
        return Count(self.high[index], self.low[index])

    def __iter__(self) -> Iterator["Count"]:
        return map(Count, self.high, self.low)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        exact = (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)
        return np.asarray(exact, dtype)

    def __index__(self) -> int:
        return operator.index(np.asarray(self)[()])

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if isinstance(self.low, jax.core.Tracer) or not isinstance(self.low, Array | np.ndarray):
            return f"Count(high={self.high!r}, low={self.low!r})"
        return str(np.asarray(self))


def words_to_int64(words: Any) -> np.ndarray:
    """Returns the uint32[..., 2] words of counts as int64[...], on the host."""
    return np.asarray(Count.of_words(words))


def int64_to_words(values: np.ndarray) -> np.ndarray:
    """Returns int64[...] counts as uint32[..., 2] words, on the host."""
    return np.stack([values >> 32, values & 0xFFFFFFFF], axis=-1).astype(np.uint32)
