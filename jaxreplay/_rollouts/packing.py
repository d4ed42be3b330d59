"""Packs padded rollouts into a few full rows of tokens."""

import math
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxreplay._base import checks
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import is_traced
from jaxreplay._rollouts import assignment
from jaxreplay._rollouts.alignment import HIDDEN_TEXT_ADVICE, HIDES_TEXT
from jaxreplay._rollouts.per_token import map_extras, require_shape
from jaxreplay._rollouts.rollout import HostOrDeviceArray, Rollout

_NO_ROLLOUT = -1  # This is the `source` of padding.


class Packed(NamedTuple):
    """Concatenated rollouts, each prompt before its generation. Each array is [rows, length].

    Attributes:
        tokens: int32, and 0 on padding.
        segment_ids: int32, from 1 in each row, and 0 on padding.
        positions: int32, from 0 in each segment.
        loss_mask: bool, true on the generated tokens that the rollout's own `loss_mask` keeps,
            except the first if there is no prompt.
        log_probs: float32, not shifted: `log_probs[i]` is that of `tokens[i]`.
        source: int32, the rollout's index in the flattened batch, or -1.
        extras: The rollouts' dict of arrays, each laid out like `log_probs`, or None.
    """

    tokens: HostOrDeviceArray
    segment_ids: HostOrDeviceArray
    positions: HostOrDeviceArray
    loss_mask: HostOrDeviceArray
    log_probs: HostOrDeviceArray
    source: HostOrDeviceArray
    extras: dict[str, HostOrDeviceArray] | None = None


class _FlatRollouts(NamedTuple):
    """The fields of a `Rollout` that are packed: checked, on the host and with one leading axis."""

    prompt_ids: np.ndarray  # [rollouts, max_prompt_length]
    generated_ids: np.ndarray  # [rollouts, max_generated_length]
    log_probs: np.ndarray  # [rollouts, max_generated_length]
    prompt_length: np.ndarray  # int64[rollouts]
    generated_length: np.ndarray  # int64[rollouts]
    loss_mask: np.ndarray | None  # bool[rollouts, max_generated_length]
    extras: dict[str, np.ndarray] | None  # Each is [rollouts, max_generated_length].


def pack(
    rollouts: Rollout, length: int, *, multiple_of: int = 1, rows: int | None = None
) -> Packed:
    """Packs rollouts with any leading axes on the host, and returns a `Packed` of [rows, length].

    No rollout is split. An empty one, such as an invalid row of a batch, gets no segment.

    Args:
        multiple_of: Pads the number of rows up to a multiple of this.
        rows: Spreads the tokens evenly over exactly this many rows, so that a learner compiles
            once. Raises if the rollouts need more.

    >>> rollouts = jxr.Rollout.from_lists(
    ...     [[5, 6], [7]], [[8], [9]], [[-0.1], [-0.2]], reward=0, generation_step=0,
    ...     max_prompt_length=4, max_generated_length=4)
    >>> packed = jxr.pack(rollouts, 6)
    >>> packed.tokens.tolist(), packed.segment_ids.tolist()
    ([[5, 6, 8, 7, 9, 0]], [[1, 1, 1, 2, 2, 0]])
    """
    length = checks.whole_number("length", length)
    multiple_of = checks.whole_number("multiple_of", multiple_of)
    rows = None if rows is None else checks.whole_number("rows", rows)
    if rows is not None and rows % multiple_of:
        raise ValueError(f"rows is {rows}, which is not a multiple of multiple_of={multiple_of}.")
    flat = _flatten(rollouts)
    sizes = flat.prompt_length + flat.generated_length
    if (sizes > length).any():
        i = int(np.argmax(sizes > length))
        raise ValueError(
            f"Rollout {i} has {sizes[i]} tokens, with its prompt, but a row has length={length}."
        )

    if rows is None:
        rollouts_by_row = assignment.best_fit(sizes.tolist(), length)
        rows = max(ceil_div(len(rollouts_by_row), multiple_of), 1) * multiple_of
    else:
        rollouts_by_row = assignment.balanced(sizes.tolist(), length, rows)
    return _lay_out(flat, rollouts_by_row, rows, length)


def _flatten(rollouts: Rollout) -> _FlatRollouts:
    """Checks the rollouts, and returns them with their leading axes merged into one."""
    if not isinstance(rollouts, Rollout):
        kind = type(rollouts).__name__
        raise ValueError(f"rollouts must be a jxr.Rollout, such as batch.data, but is a {kind}.")
    if is_traced(rollouts):
        raise ValueError("pack runs on the host. Call it outside jit, and pass its result in.")
    batch_shape = np.shape(rollouts.prompt_length)
    batch_ndim = len(batch_shape)

    def flatten_field(name: str, field: object, own_ndim: int) -> np.ndarray:
        array = np.asarray(field)
        if array.shape[:batch_ndim] != batch_shape or array.ndim != batch_ndim + own_ndim:
            raise ValueError(
                f"{name} has shape {array.shape}, but prompt_length has {batch_shape}."
            )
        return array.reshape(math.prod(batch_shape), *array.shape[batch_ndim:])

    prompt_ids = flatten_field("prompt_ids", rollouts.prompt_ids, own_ndim=1)
    generated_ids = flatten_field("generated_ids", rollouts.generated_ids, own_ndim=1)

    def flatten_per_token(name: str, field: object) -> np.ndarray:
        require_shape(name, field, "generated_ids", rollouts.generated_ids)
        return flatten_field(name, field, own_ndim=1)

    def flatten_lengths(name: str, ids: np.ndarray) -> np.ndarray:
        lengths = flatten_field(name, getattr(rollouts, name), own_ndim=0)
        lengths = np.asarray(checks.typed(lengths, np.dtype(np.int64), name))
        max_length = ids.shape[1]
        is_bad = (lengths < 0) | (lengths > max_length)
        if is_bad.any():
            i = is_bad.argmax()
            raise ValueError(
                f"Rollout {i} has {name}={lengths[i]}, but its tokens number {max_length}."
            )
        return lengths

    _require_no_hidden_text(rollouts)
    loss_mask = None
    if rollouts.loss_mask is not None:
        flags = flatten_per_token("loss_mask", rollouts.loss_mask)
        loss_mask = np.asarray(checks.typed(flags, np.dtype(bool), "loss_mask"))
    return _FlatRollouts(
        prompt_ids=prompt_ids,
        generated_ids=generated_ids,
        log_probs=flatten_per_token("log_probs", rollouts.log_probs),
        prompt_length=flatten_lengths("prompt_length", prompt_ids),
        generated_length=flatten_lengths("generated_length", generated_ids),
        loss_mask=loss_mask,
        extras=map_extras(flatten_per_token, rollouts.extras),
    )


def _require_no_hidden_text(rollouts: Rollout) -> None:
    """Raises the error that `Rollout.from_padded` could not, because its arguments were traced."""
    hides_text = np.asarray(rollouts.generated_length) == HIDES_TEXT
    if hides_text.any():
        raise ValueError(
            f"Rollout {hides_text.argmax()} has generated_length={HIDES_TEXT}, which from_padded "
            "gives if generated_mask is false within a generation, on tokens that are not padding. "
            + HIDDEN_TEXT_ADVICE
        )


def _lay_out(
    flat: _FlatRollouts, rollouts_by_row: list[assignment.Row], rows: int, length: int
) -> Packed:
    """Copies each row's rollouts into it, end to end. The rest of each array is padding."""
    shape = (rows, length)
    tokens = np.zeros(shape, np.int32)
    segment_ids = np.zeros(shape, np.int32)
    positions = np.zeros(shape, np.int32)
    loss_mask = np.zeros(shape, bool)
    source = np.full(shape, _NO_ROLLOUT, np.int32)

    # Python's integers make faster slices than NumPy's.
    prompt_lengths = flat.prompt_length.tolist()
    generated_lengths = flat.generated_length.tolist()
    all_positions = np.arange(length, dtype=np.int32)
    generations = []  # Each rollout's number, its row and the columns of its generated tokens.
    for row, members in enumerate(rollouts_by_row):
        start = 0
        for segment, i in enumerate(members, 1):
            prompt_end = start + prompt_lengths[i]
            end = prompt_end + generated_lengths[i]
            tokens[row, start:prompt_end] = flat.prompt_ids[i, : prompt_lengths[i]]
            tokens[row, prompt_end:end] = flat.generated_ids[i, : generated_lengths[i]]
            generations.append((i, row, slice(prompt_end, end)))
            # A segment's first token has no logits of its own rollout to predict it.
            loss_mask[row, max(prompt_end, start + 1) : end] = True
            segment_ids[row, start:end] = segment
            positions[row, start:end] = all_positions[: end - start]
            source[row, start:end] = i
            start = end

    def lay_out_per_token(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        result = np.zeros(shape, dtype)
        for i, row, columns in generations:
            result[row, columns] = values[i, : generated_lengths[i]]
        return result

    log_probs = lay_out_per_token(flat.log_probs, np.float32)
    if flat.loss_mask is not None:
        loss_mask &= lay_out_per_token(flat.loss_mask, bool)
    extras = map_extras(lambda _, values: lay_out_per_token(values, values.dtype), flat.extras)
    return Packed(tokens, segment_ids, positions, loss_mask, log_probs, source, extras)
