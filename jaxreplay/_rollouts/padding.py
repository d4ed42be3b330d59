"""Pads ragged arrays to the fixed shapes that a buffer stores."""

from collections.abc import Iterable, Sequence

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxreplay._base import checks


def stack_pad(
    arrays: Iterable[ArrayLike],
    *,
    axes: int | Sequence[int] | None = None,
    lengths: int | Sequence[int | None] | None = None,
    value: ArrayLike = 0,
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
    arrays: Iterable[ArrayLike],
    *,
    axes: int | Sequence[int] | None = None,
    lengths: int | Sequence[int | None] | None = None,
    value: ArrayLike = 0,
    dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Returns what `stack_pad` does. Its errors call the arrays `name`."""
    given = list(arrays)
    parts = [np.asarray(checks.as_array(part, f"{name}[{i}]")) for i, part in enumerate(given)]
    if not parts:
        raise ValueError(f"{name} is empty, so the shape of the result is unknown.")
    dtype = np.dtype(dtype or _common_dtype(given, parts))
    padding = checks.per_row(value, dtype, "value")
    rank = parts[0].ndim
    target_lengths = _target_lengths(rank, axes, lengths)
    _check_shapes(name, parts, target_lengths)

    shape = [
        target_lengths.get(axis) or max(part.shape[axis] for part in parts) for axis in range(rank)
    ]
    result = np.full((len(parts), *shape), padding, dtype)
    for i, part in enumerate(parts):
        unpadded = (slice(i, i + 1), *map(slice, part.shape))
        result[unpadded] = checks.typed(part, dtype, f"{name}[{i}]")
    return result


def known_dtypes(given: Sequence[ArrayLike], parts: list[np.ndarray]) -> set[np.dtype]:
    """Returns the dtypes of the parts, which are the given values as arrays.

    An empty list has none, though NumPy calls it float64.
    """
    return {
        part.dtype
        for original, part in zip(given, parts, strict=True)
        if part.size or hasattr(original, "dtype")
    }


def _common_dtype(given: list[ArrayLike], parts: list[np.ndarray]) -> np.dtype:
    """Returns the dtype that holds all the parts."""
    dtypes = known_dtypes(given, parts) or {part.dtype for part in parts}
    return np.result_type(*dtypes)


def _target_lengths(
    rank: int, axes: int | Sequence[int] | None, lengths: int | Sequence[int | None] | None
) -> dict[int, int | None]:
    """Returns the length to which each padded axis grows, or None for the longest."""
    given_axes = range(rank) if axes is None else np.atleast_1d(axes).tolist()
    axes = [checks.whole_number("An axis", axis, -rank, rank - 1) % rank for axis in given_axes]
    if isinstance(lengths, Iterable) and np.asarray(lengths).ndim > 0:
        lengths_of_axes: list[object] = list(lengths)
    else:
        lengths_of_axes = [lengths] * len(axes)
    if len(lengths_of_axes) != len(axes) or len(set(axes)) != len(axes):
        raise ValueError(
            f"Give one length for each of the distinct axes {axes}, not {lengths_of_axes}."
        )
    return {
        axis: None if length is None else checks.whole_number("A length", length, 0)
        for axis, length in zip(axes, lengths_of_axes, strict=True)
    }


def _check_shapes(
    name: str, parts: list[np.ndarray], target_lengths: dict[int, int | None]
) -> None:
    """Raises for a part that is too long, or unlike the first on an axis that is not padded."""
    first = parts[0]
    fixed_axes = [axis for axis in range(first.ndim) if axis not in target_lengths]
    for i, part in enumerate(parts):
        has_same_rank = part.ndim == first.ndim
        fits = has_same_rank and all(part.shape[axis] == first.shape[axis] for axis in fixed_axes)
        if not fits:
            raise ValueError(
                f"{name}[{i}] has shape {part.shape}, but {name}[0] has {first.shape}, and only "
                f"axes {list(target_lengths)} are padded."
            )
        for axis, length in target_lengths.items():
            if length is not None and part.shape[axis] > length:
                raise ValueError(
                    f"{name}[{i}] has length {part.shape[axis]} on axis {axis}, which is more "
                    f"than {length}."
                )
