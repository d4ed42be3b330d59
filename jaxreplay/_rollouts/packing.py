"""Sequence packing: padded rollouts into a few full rows of tokens."""

import bisect
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._base import checks
from jaxreplay._common.pytrees import is_traced
from jaxreplay._rollouts.rollout import Rollout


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

    tokens: Any
    segment_ids: Any
    positions: Any
    loss_mask: Any
    log_probs: Any
    source: Any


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
    length, multiple_of = map(checks.whole_number, ("length", "multiple_of"), (length, multiple_of))
    if rows is not None and checks.whole_number("rows", rows) % multiple_of:
        raise ValueError(f"rows is {rows}, which is not a multiple of multiple_of={multiple_of}.")
    flat = _flat(rollouts)
    sizes = flat.prompt_length + flat.generated_length
    if (sizes > length).any():
        i = int(np.argmax(sizes > length))
        raise ValueError(
            f"Rollout {i} has {sizes[i]} tokens, with its prompt, but a row has length={length}."
        )
    placed = _best_fit(sizes.tolist(), length)
    if rows is not None and len(placed) > rows:
        raise ValueError(
            f"These {sizes.sum():,} tokens take {len(placed)} rows of {length}, but rows is {rows}."
        )
    rows = rows or max(-(-len(placed) // multiple_of), 1) * multiple_of
    return _laid_out(flat, placed + [[]] * (rows - len(placed)), length)


def _flat(rollouts: Rollout) -> Rollout:
    """Checked, on the host, and with one leading axis."""
    if not isinstance(rollouts, Rollout):
        kind = type(rollouts).__name__
        raise ValueError(f"rollouts must be a jxr.Rollout, such as batch.data, but is a {kind}.")
    if is_traced(rollouts):
        raise ValueError("pack runs on the host. Call it outside jit, and pass its result in.")
    lead = np.shape(rollouts.prompt_length)

    def field(name: str, axes: int) -> np.ndarray:
        array = np.asarray(rollouts._asdict()[name])
        if array.shape[: len(lead)] != lead or array.ndim != len(lead) + axes:
            raise ValueError(f"{name} has shape {array.shape}, but prompt_length has {lead}.")
        return array.reshape(np.prod(lead, dtype=int), *array.shape[len(lead) :])

    prompts, tokens, scores = (field(name, 1) for name in Rollout._fields[:3])
    if scores.shape != tokens.shape:
        raise ValueError(f"log_probs has shape {scores.shape}, but generated_ids {tokens.shape}.")
    lengths = []
    for name, most in (("prompt_length", prompts.shape[1]), ("generated_length", tokens.shape[1])):
        lengths.append(each := np.asarray(checks.typed(field(name, 0), np.dtype(np.int64), name)))
        if (bad := np.flatnonzero((each < 0) | (each > most))).size:
            raise ValueError(
                f"Rollout {bad[0]} has {name}={each[bad[0]]}, but its tokens number {most}."
            )
    return Rollout(prompts, tokens, scores, lengths[0], lengths[1], None, None)


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The rollouts of each row. The longest go first, each to the fullest row that has room."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # The free tokens and the number of each row, sorted.
    for i in sorted(filter(sizes.__getitem__, range(len(sizes))), key=lambda i: -sizes[i]):
        if (at := bisect.bisect_left(gaps, (sizes[i], 0))) < len(gaps):
            free, row = gaps.pop(at)
        else:
            free, row = length, len(rows)
            rows.append([])
        rows[row].append(i)
        bisect.insort(gaps, (free - sizes[i], row))
    return rows


def _laid_out(flat: Rollout, placed: list[list[int]], length: int) -> Packed:
    shape = len(placed), length
    dtypes = np.int32, np.int32, np.int32, bool, np.float32
    packed = Packed._make(
        [*(np.zeros(shape, kind) for kind in dtypes), np.full(shape, -1, np.int32)]
    )
    prompts, generations = flat.prompt_length.tolist(), flat.generated_length.tolist()
    positions = np.arange(length, dtype=np.int32)
    for members, *row in zip(placed, *packed, strict=True):
        out, start = Packed(*row), 0
        for segment, i in enumerate(members, 1):
            middle = start + prompts[i]
            end = middle + generations[i]
            out.tokens[start:middle] = flat.prompt_ids[i, : prompts[i]]
            out.tokens[middle:end] = flat.generated_ids[i, : generations[i]]
            out.log_probs[middle:end] = flat.log_probs[i, : generations[i]]
            # A segment's first token has no logits of its own rollout to predict it.
            out.loss_mask[max(middle, start + 1) : end] = True
            out.segment_ids[start:end], out.source[start:end] = segment, i
            out.positions[start:end] = positions[: end - start]
            start = end
    return packed
