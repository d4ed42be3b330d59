"""Packs padded rollouts into a few full rows of tokens."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from jaxreplay._base import checks
from jaxreplay._common.pytrees import is_traced
from jaxreplay._rollouts.rollout import HostOrDeviceArray, Rollout

_NO_ROLLOUT = -1  # This is the `source` of padding.


class Packed(NamedTuple):
    """Concatenated rollouts, each prompt before its generation. Each field is [rows, length].

    Attributes:
        tokens: int32, and 0 on padding.
        segment_ids: int32, from 1 in each row, and 0 on padding.
        positions: int32, from 0 in each segment.
        loss_mask: bool, true on generated tokens, except the first if there is no prompt.
        log_probs: float32, not shifted: `log_probs[i]` is that of `tokens[i]`.
        source: int32, the rollout's index in the flattened batch, or -1.
    """

    tokens: HostOrDeviceArray
    segment_ids: HostOrDeviceArray
    positions: HostOrDeviceArray
    loss_mask: HostOrDeviceArray
    log_probs: HostOrDeviceArray
    source: HostOrDeviceArray


class _FlatRollouts(NamedTuple):
    """The fields of a `Rollout` that are packed: checked, on the host and with one leading axis."""

    prompt_ids: np.ndarray  # [rollouts, max_prompt_length]
    generated_ids: np.ndarray  # [rollouts, max_generated_length]
    log_probs: np.ndarray  # [rollouts, max_generated_length]
    prompt_length: np.ndarray  # int64[rollouts]
    generated_length: np.ndarray  # int64[rollouts]


def pack(
    rollouts: Rollout, length: int, *, multiple_of: int = 1, rows: int | None = None
) -> Packed:
    """Packs rollouts with any leading axes on the host, and returns a `Packed` of [rows, length].

    No rollout is split. An empty one, such as an invalid row of a batch, gets no segment.

    Args:
        multiple_of: Pads the number of rows up to a multiple of this.
        rows: Pads to exactly this many rows, so that a learner compiles once. Raises if the
            rollouts need more.

    >>> rollouts = jxr.Rollout.from_lists(
    ...     [[5, 6], [7]], [[8], [9]], [[-0.1], [-0.2]], reward=0, generation_step=0,
    ...     max_prompt_length=4, max_generated_length=4)
    >>> packed = jxr.pack(rollouts, 6)
    >>> packed.tokens.tolist(), packed.segment_ids.tolist()
    ([[5, 6, 8, 7, 9, 0]], [[1, 1, 1, 2, 2, 0]])
    """
    length = checks.whole_number("length", length)
    multiple_of = checks.whole_number("multiple_of", multiple_of)
    if rows is not None and checks.whole_number("rows", rows) % multiple_of:
        raise ValueError(f"rows is {rows}, which is not a multiple of multiple_of={multiple_of}.")
    flat = _flatten(rollouts)
    sizes = flat.prompt_length + flat.generated_length
    if (sizes > length).any():
        i = int(np.argmax(sizes > length))
        raise ValueError(
            f"Rollout {i} has {sizes[i]} tokens, with its prompt, but a row has length={length}."
        )

    rollouts_by_row = _best_fit(sizes.tolist(), length)
    rows_needed = len(rollouts_by_row)
    if rows is None:
        rows = max(math.ceil(rows_needed / multiple_of), 1) * multiple_of
    elif rows_needed > rows:
        raise ValueError(
            f"These {sizes.sum():,} tokens take {rows_needed} rows of {length}, but rows is {rows}."
        )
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

    def flatten_field(name: str, own_ndim: int) -> np.ndarray:
        array = np.asarray(getattr(rollouts, name))
        if array.shape[:batch_ndim] != batch_shape or array.ndim != batch_ndim + own_ndim:
            raise ValueError(
                f"{name} has shape {array.shape}, but prompt_length has {batch_shape}."
            )
        return array.reshape(math.prod(batch_shape), *array.shape[batch_ndim:])

    prompt_ids = flatten_field("prompt_ids", own_ndim=1)
    generated_ids = flatten_field("generated_ids", own_ndim=1)
    log_probs = flatten_field("log_probs", own_ndim=1)
    if log_probs.shape != generated_ids.shape:
        raise ValueError(
            f"log_probs has shape {log_probs.shape}, but generated_ids {generated_ids.shape}."
        )

    def flatten_lengths(name: str, ids: np.ndarray) -> np.ndarray:
        lengths = flatten_field(name, own_ndim=0)
        lengths = np.asarray(checks.typed(lengths, np.dtype(np.int64), name))
        max_length = ids.shape[1]
        is_bad = (lengths < 0) | (lengths > max_length)
        if is_bad.any():
            i = is_bad.argmax()
            raise ValueError(
                f"Rollout {i} has {name}={lengths[i]}, but its tokens number {max_length}."
            )
        return lengths

    prompt_length = flatten_lengths("prompt_length", prompt_ids)
    generated_length = flatten_lengths("generated_length", generated_ids)
    return _FlatRollouts(prompt_ids, generated_ids, log_probs, prompt_length, generated_length)


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """Returns each row's rollouts. The longest go first, each to the fullest row that has room."""
    nonempty = [i for i, size in enumerate(sizes) if size]
    rows: list[list[int]] = []
    room_and_row: list[tuple[int, int]] = []  # Each row's free tokens and its number, kept sorted.
    for i in sorted(nonempty, key=lambda i: -sizes[i]):
        tightest = bisect.bisect_left(room_and_row, (sizes[i], 0))
        if tightest < len(room_and_row):
            room, row = room_and_row.pop(tightest)
        else:
            room = length
            row = len(rows)
            rows.append([])
        rows[row].append(i)
        bisect.insort(room_and_row, (room - sizes[i], row))
    return rows


def _lay_out(
    flat: _FlatRollouts, rollouts_by_row: list[list[int]], rows: int, length: int
) -> Packed:
    """Copies each row's rollouts into it, end to end. The rest of each array is padding."""
    shape = (rows, length)
    tokens = np.zeros(shape, np.int32)
    segment_ids = np.zeros(shape, np.int32)
    positions = np.zeros(shape, np.int32)
    loss_mask = np.zeros(shape, bool)
    log_probs = np.zeros(shape, np.float32)
    source = np.full(shape, _NO_ROLLOUT, np.int32)

    # Python's integers make faster slices than NumPy's.
    prompt_lengths = flat.prompt_length.tolist()
    generated_lengths = flat.generated_length.tolist()
    all_positions = np.arange(length, dtype=np.int32)
    for row, members in enumerate(rollouts_by_row):
        start = 0
        for segment, i in enumerate(members, 1):
            prompt_end = start + prompt_lengths[i]
            end = prompt_end + generated_lengths[i]
            tokens[row, start:prompt_end] = flat.prompt_ids[i, : prompt_lengths[i]]
            tokens[row, prompt_end:end] = flat.generated_ids[i, : generated_lengths[i]]
            log_probs[row, prompt_end:end] = flat.log_probs[i, : generated_lengths[i]]
            # A segment's first token has no logits of its own rollout to predict it.
            loss_mask[row, max(prompt_end, start + 1) : end] = True
            segment_ids[row, start:end] = segment
            positions[row, start:end] = all_positions[: end - start]
            source[row, start:end] = i
            start = end
    return Packed(tokens, segment_ids, positions, loss_mask, log_probs, source)
