"""Fills a buffer with logged steps, in place and in a few adds."""

import functools
import math
import operator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base.records import Step
from jaxreplay._base.stats import NAMES
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.trajectory import TrajectoryBuffer

# An add takes little more than this, so that the device never holds the data twice.
_MOST_ROWS, _MOST_BYTES = 2**17, 2**26


def fill(
    buffer: Any, steps: Step, priority: ArrayLike | None, key: Array | None, allow_loss: bool
) -> Any:
    count = len(steps.reward)
    order, needed = _layout(buffer, steps)
    if needed > buffer.capacity and not allow_loss:
        raise ValueError(
            f"These {count:,} steps need a capacity of {needed:,}, but the buffer has "
            f"{buffer.capacity:,}. Make it larger, or pass allow_loss=True."
        )
    if priority is not None:
        priority = engine_of(buffer).priorities(
            np.asarray(priority), "priority", (count,), np.array(True)
        )
        priority = np.broadcast_to(np.asarray(priority), count)

    state = buffer.init(jax.tree.map(lambda column: column[0], steps))
    nbytes = sum(column.nbytes for column in jax.tree.leaves(steps)) * order.size / count
    adds = min(math.ceil(max(order.size / _MOST_ROWS, nbytes / _MOST_BYTES)), len(order))
    # Padded to equal parts, so that they share one trace.
    order = np.concatenate([order, np.full((-len(order) % adds, *order.shape[1:]), -1)])
    for turn, rows in enumerate(np.split(order, adds)):
        part = jax.tree.map(operator.itemgetter(rows), (steps, priority))
        turn_key = None if key is None else jax.random.fold_in(key, turn)
        state = jax.block_until_ready(_add(buffer, state, *part, rows >= 0, turn_key))

    if not allow_loss and (held := int(buffer.size(state))) != count:
        stats = buffer.stats(state)
        losses = {name: int(getattr(stats, name)) for name in NAMES if name != "added"}
        raise ValueError(
            f"The buffer kept {held:,} of {count:,} steps: "
            f"{', '.join(f'{name} is {n:,}' for name, n in losses.items() if n)}. "
            "Pass allow_loss=True if you mean that."
        )
    return state


def _layout(buffer: Any, steps: Step) -> tuple[np.ndarray, int]:
    """The steps' indexes, shaped for `add` and with -1 for none, and the capacity they need."""
    count = len(steps.reward)
    if isinstance(buffer, Buffer):
        return np.arange(count), count
    if not isinstance(buffer, TrajectoryBuffer):
        raise ValueError(
            f"fill takes a Buffer or a TrajectoryBuffer, not a {type(buffer).__name__}. "
            "Add episodes.steps to any other."
        )
    # Each environment takes a stretch of whole episodes, with about an equal share of observations.
    lengths = np.diff(np.flatnonzero(steps.terminated | steps.truncated), prepend=-1)
    sizes = lengths + 1
    env = (2 * np.cumsum(sizes) - sizes) * buffer.num_envs // (2 * sizes.sum())
    shares = np.bincount(env, lengths, buffer.num_envs).astype(int)
    time = np.arange(shares.max())[:, None]
    order = np.where(time < shares, np.cumsum(shares) - shares + time, -1)
    return order, buffer.num_envs * int(np.bincount(env, sizes).max())


@functools.partial(jax.jit, donate_argnames="state")
def _add(buffer: Any, state: Any, steps: Step, priority: Any, mask: Any, key: Any) -> Any:
    return buffer.add(state, steps, mask=mask, priority=priority, key=key)
