"""Checks the arguments of a write and copies them as bytes, in a few microseconds.

The full checks take ten times as long. But most of what they find depends only on the arguments'
types, dtypes and shapes, so they run once for each such signature, and leave an *encoder* behind.
That gives up at any doubt about a value, and then the full checks name the fault.
"""

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._base import checks
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host.writes import Write, WriteLayout

Converter = Callable[[Any], bytes]
# It does what its converter does, but raises `ValueError` for a value that may be out of range.
Guard = Callable[[Converter, Any], bytes]

_MAX_ENCODERS = 256
_FEW_NUMBERS = 256  # `struct` converts so many faster than NumPy can convert and check them.
_PYTHON_SCALARS = bool, int, float
_STRUCT_CODES = {np.dtype(code): code for code in "bBhHiIqQfd"}

_dtype_and_shape = operator.attrgetter("dtype", "shape")


class Encoder(NamedTuple):
    """Makes a write of the values that have one signature."""

    layout: WriteLayout
    length: int
    converters: list[Converter]  # One for each value.


class Encoders:
    """The encoders of one method. It needs no lock, since it only ever gains entries.

    The `values` of a call are its arguments in the order of the write's columns. Its `keywords`
    are whatever else the full checks depend on.
    """

    def __init__(self) -> None:
        self._encoders: dict[tuple[Any, ...], Encoder] = {}
        # Which of the values are arrays, by their types. For a scalar, the type says everything.
        self._is_array: dict[tuple[type, ...], list[bool]] = {}

    def encode(self, values: list[Any], keywords: Hashable) -> Write | None:
        """Returns the write, or None if the arguments need the full checks."""
        try:
            layout, length, converters = self._encoders[self._signature(values, keywords)]
            columns = [convert(value) for convert, value in zip(converters, values, strict=True)]
            return Write(layout, length, columns)
        except (KeyError, OverflowError, ValueError, struct.error):
            return None

    def learn(
        self, values: list[Any], keywords: Hashable, write: Write, guards: dict[int, Guard]
    ) -> None:
        """Notes how values like these become such a write. `guards` are by column."""
        if len(self._encoders) >= _MAX_ENCODERS or not all(map(_has_signature, values)):
            return
        converters = []
        for number, (value, field) in enumerate(zip(values, write.layout.fields, strict=True)):
            convert = _converter(value, field.dtype)
            own_size = np.size(value) * field.dtype.itemsize
            if number in guards and not isinstance(value, jax.Array):
                convert = functools.partial(guards[number], convert)
            if own_size != len(write.columns[number]):  # One value stands for all rows.
                times = len(write.columns[number]) // own_size
                convert = functools.partial(_repeated, convert, times)
            converters.append(convert)
        types = tuple(map(type, values))
        self._is_array[types] = [isinstance(value, np.ndarray | jax.Array) for value in values]
        encoder = Encoder(write.layout, write.length, converters)
        self._encoders[self._signature(values, keywords)] = encoder

    def _signature(self, values: list[Any], keywords: Hashable) -> tuple[Any, ...]:
        types = tuple(map(type, values))
        arrays = itertools.compress(values, self._is_array[types])
        return keywords, types, *map(_dtype_and_shape, arrays)


def _has_signature(value: object) -> bool:
    """Returns whether a value's type, dtype and shape tell all that the full checks ask of it."""
    is_plain_array = type(value) is np.ndarray or isinstance(value, np.generic | jax.Array)
    return is_plain_array or type(value) in _PYTHON_SCALARS


def _converter(example: Any, dtype: np.dtype) -> Converter:
    """Returns a function from values like `example` to bytes. It raises if one does not fit."""
    if type(example) in _PYTHON_SCALARS:
        return _python_converter(type(example), dtype)
    if isinstance(example, jax.Array):  # The compiled code converts it.
        return _bytes_of_jax_array
    if example.dtype == dtype:
        # Appending a NumPy scalar to no bytes copies it in a fifth of the time of its `tobytes`.
        is_quick_scalar = isinstance(example, np.bool_ | np.number)
        return b"".__add__ if is_quick_scalar else type(example).tobytes

    # The numbers pass through Python's, so they must be integers or fit a float64 exactly.
    is_exact = dtype.kind in "iu" or example.dtype == np.float64 or example.dtype.itemsize <= 4
    if not is_exact or dtype not in _STRUCT_CODES or example.size > _FEW_NUMBERS:
        return functools.partial(_bytes_by_full_check, dtype)
    pack = struct.Struct(f"={example.size}{_STRUCT_CODES[dtype]}").pack
    return lambda value: pack(*value.ravel().tolist())


def _python_converter(kind: type, dtype: np.dtype) -> Converter:
    if kind is bool and dtype.kind == "b":
        return struct.Struct("?").pack
    if dtype not in _STRUCT_CODES:
        return functools.partial(_bytes_by_full_check, dtype)
    pack = struct.Struct(f"={_STRUCT_CODES[dtype]}").pack
    if kind is int and dtype.kind == "f":
        return lambda value: (
            pack(value) if abs(value) <= 2**53 else _bytes_by_full_check(dtype, value)
        )
    return pack


def _bytes_of_jax_array(value: jax.Array) -> bytes:
    return np.asarray(value).tobytes()


def _bytes_by_full_check(dtype: np.dtype, value: Any) -> bytes:
    with SignalsHeld():  # NumPy turns an interrupt in JAX's dtype checks into another error.
        return checks.typed(value, dtype, "value").tobytes()


def _repeated(convert: Converter, times: int, value: Any) -> bytes:
    return convert(value) * times


def guard_priorities(convert: Converter, value: Any) -> bytes:
    """Lets through the priorities that every sampler allows."""
    column = convert(value)
    for priority in memoryview(column).cast("f"):
        if not 0 <= priority < math.inf:
            raise ValueError("Only the full checks know whether this priority is allowed.")
    return column


def guard_envs(num_envs: int, convert: Converter, value: Any) -> bytes:
    """Lets through the environments that a buffer has."""
    column = convert(value)
    for env in memoryview(column).cast("i"):
        if not 0 <= env < num_envs:
            raise ValueError("The full checks will name this environment.")
    return column
