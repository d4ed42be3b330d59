"""From ragged arrays to the fixed shapes that a buffer stores."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxreplay._base import checks


def stack_pad(
    arrays: Iterable[ArrayLike],
    *,
    axes: int | Sequence[int] | None = None,
    lengths: int | Sequence[int | None] | None = None,
    value: Any = 0,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Pads arrays at the end of `axes`, and returns a NumPy array of shape [len(arrays), ...].

    Args:
        axes: The axes of one array that may differ in length. By default, all of them.
        lengths: What to pad to: one length, or one for each of `axes`. By default, or where it is
            None, the longest.
        value: The padding, which must fit the dtype.
        dtype: By default that of the arrays, so integers stay integers.

    >>> jxr.stack_pad([[1, 2, 3], [4]], value=-1).tolist()
    [[1, 2, 3], [4, -1, -1]]
    """
    return pad_named("arrays", arrays, axes=axes, lengths=lengths, value=value, dtype=dtype)


def pad_named(
    name: str,
    arrays: Iterable[Any],
    *,
    axes: int | Sequence[int] | None = None,
    lengths: int | Sequence[int | None] | None = None,
    value: Any = 0,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """`stack_pad`, whose errors call the arrays `name`."""
    given = list(arrays)
    parts = [np.asarray(checks.as_array(part, f"{name}[{i}]")) for i, part in enumerate(given)]
    if not parts:
        raise ValueError(f"{name} is empty, so the shape of the result is unknown.")
    # An empty list says nothing about the dtype, though NumPy calls it float64.
    typed = [p for p, g in zip(parts, given, strict=True) if p.size or hasattr(g, "dtype")]
    dtype = np.dtype(dtype or np.result_type(*{part.dtype for part in typed or parts}))
    padding = checks.per_row(value, dtype, "value")

    first = parts[0].shape
    padded = _targets(len(first), axes, lengths)
    for i, part in enumerate(parts):
        if part.ndim != len(first) or any(
            part.shape[axis] != first[axis] for axis in range(part.ndim) if axis not in padded
        ):
            raise ValueError(
                f"{name}[{i}] has shape {part.shape}, but {name}[0] has {first}, and only axes "
                f"{list(padded)} are padded."
            )
        for axis, length in padded.items():
            if length is not None and part.shape[axis] > length:
                raise ValueError(
                    f"{name}[{i}] has length {part.shape[axis]} on axis {axis}, which is more "
                    f"than {length}."
                )

    shape = [padded.get(axis) or max(p.shape[axis] for p in parts) for axis in range(len(first))]
    result = np.full((len(parts), *shape), padding, dtype)
    for i, part in enumerate(parts):
        corner = (slice(i, i + 1), *map(slice, part.shape))
        result[corner] = checks.typed(part, dtype, f"{name}[{i}]")
    return result


def _targets(rank: int, axes: Any, lengths: Any) -> dict[int, int | None]:
    """The length to which each padded axis grows, or None for the longest."""
    axes = range(rank) if axes is None else np.atleast_1d(axes).tolist()
    axes = [checks.whole_number("An axis", axis, -rank, rank - 1) % rank for axis in axes]
    lengths = list(lengths) if np.ndim(lengths) else [lengths] * len(axes)
    if len(lengths) != len(axes) or len(set(axes)) != len(axes):
        raise ValueError(f"Give one length for each of the distinct axes {axes}, not {lengths}.")
    return {
        axis: None if length is None else checks.whole_number("A length", length, 0)
        for axis, length in zip(axes, lengths, strict=True)
    }
