"""Checks the fields that have one value for each token, such as `log_probs` and the extras."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreplay._base import checks


def map_extras(
    fn: Callable[[str, Any], Any], extras: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """Returns `fn(name, value)` for each of the extras, where `name` is how errors spell it."""
    if extras is None:
        return None
    if not isinstance(extras, Mapping):
        raise ValueError(f"extras must be a dict, but is of type {type(extras).__name__}.")
    return {key: fn(f'extras["{key}"]', value) for key, value in extras.items()}


def extra_dtype(name: str, *dtypes: np.dtype) -> np.dtype:
    """Returns the dtype that JAX gives to an extra whose values have these dtypes.

    With no values it is bool, which a buffer takes for a field of any dtype.
    """
    for dtype in dtypes:
        checks.dtype_rank(dtype, name)  # This raises unless it holds numbers.
    return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(bool, *dtypes)))


def require_shape(name: str, values: Any, ids_name: str, ids: Any) -> None:
    """Raises unless there is one value for each of the token ids."""
    if np.shape(values) != np.shape(ids):
        raise ValueError(
            f"{name} has shape {np.shape(values)}, but {ids_name} has {np.shape(ids)}. "
            "Give one value for each token."
        )


def require_ragged_shape(
    name: str, sequences: Sequence[ArrayLike], generated_ids: Sequence[ArrayLike]
) -> None:
    """Raises unless each generation has a sequence of its own length."""
    if not isinstance(sequences, Sized) or len(sequences) != len(generated_ids):
        raise ValueError(
            f"{name} must have one sequence for each of the {len(generated_ids)} rollouts, but is "
            f"{sequences!r:.60}."
        )
    for i, (values, ids) in enumerate(zip(sequences, generated_ids, strict=True)):
        require_shape(f"{name}[{i}]", values, f"generated_ids[{i}]", ids)
