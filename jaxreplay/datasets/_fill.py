"""Fills a buffer with logged steps, in place and in a few adds."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._base.stats import STAT_NAMES
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._host.stateful import Stateful
from jaxreplay._wrappers.mixed import Mixed

# An add takes little more than this, so that the device never holds the data twice.
_MOST_ROWS, _MOST_BYTES = 2**17, 2**26
_STREAMED_ROWS, _STREAMED_BYTES = 2**14, 2**23


class _Target:
    """The buffer of a `Stateful` that is to be filled. In a `Mixed`, it is one source."""

    def __init__(self, replay: Stateful, source: int) -> None:
        adder = replay._adder(source)
        self.add = adder.add_logged
        self.buffer = replay.buffer
        where = {}
        if isinstance(self.buffer, Mixed):
            self.buffer = self.buffer.buffers[adder.source]
            where = {"source": adder.source}
        self.size = functools.partial(replay.size, **where)
        self.stats = functools.partial(replay.stats, **where)


def fill(
    into: Any,
    steps: Step,
    priority: ArrayLike | None,
    key: Array | None,
    allow_loss: bool,
    source: int,
) -> Any:
    replay = _Target(into, source) if isinstance(into, Stateful) else None
    buffer = into if replay is None else replay.buffer
    count = len(steps.reward)
    order, needed = _layout(buffer, steps)
    if replay is None and source != 0:
        raise ValueError(f"source is {source!r}, but only a Stateful of a Mixed has sources.")
    if replay is not None and (key is not None or replay.stats().added):
        raise ValueError("fill takes a Stateful to which nothing was added yet, and no key for it.")
    if needed > buffer.capacity and not allow_loss:
        raise ValueError(
            f"These {count:,} steps need a capacity of {needed:,}, but the buffer has "
            f"{buffer.capacity:,}. Make it larger, or pass allow_loss=True."
        )
    if priority is not None:
        priority = checks.priorities(
            np.asarray(priority),
            "priority",
            (count,),
            where=np.array(True),
            signed=buffer.sampler._traits.signed,
        )
        priority = np.broadcast_to(np.asarray(priority), count)

    state = buffer.init(jax.tree.map(lambda column: column[0], steps)) if replay is None else None
    nbytes = sum(column.nbytes for column in jax.tree.leaves(steps)) * order.size / count
    adds = min(math.ceil(max(order.size / _MOST_ROWS, nbytes / _MOST_BYTES)), len(order))
    # Padded to equal parts, so that they share one trace.
    order = np.concatenate([order, np.full((-len(order) % adds, *order.shape[1:]), -1)])
    for turn, rows in enumerate(np.split(order, adds)):
        part = jax.tree.map(operator.itemgetter(rows), (steps, priority))
        if replay is not None:
            replay.add(part[0], mask=rows >= 0, priority=part[1])
            continue
        turn_key = None if key is None else jax.random.fold_in(key, turn)
        state = jax.block_until_ready(_add(buffer, state, *part, rows >= 0, turn_key))

    if not allow_loss:
        _require_all(count, *((replay,) if replay is not None else (buffer, state)))
    return state if replay is None else into


def pour(into: Stateful, parts: Iterable[Step], allow_loss: bool, source: int) -> Stateful:
    """`fill` for steps that come a few episodes at a time, and are not counted beforehand."""
    replay = _Target(into, source) if isinstance(into, Stateful) else None
    if replay is None or replay.stats().added:
        raise ValueError("a Stream fills a Stateful to which nothing was added yet.")
    buffer, count, needed = replay.buffer, 0, 0
    if (num_envs := getattr(buffer, "num_envs", 1)) != 1:
        raise ValueError(f"a Stream fills one environment, but the buffer has {num_envs=}.")

    def fitting() -> Iterator[Step]:
        nonlocal count, needed
        for steps in filter(lambda steps: len(steps.reward), parts):
            count, needed = count + len(steps.reward), needed + _layout(buffer, steps)[1]
            if needed > buffer.capacity and not allow_loss:
                raise ValueError(
                    f"The first {count:,} steps need a capacity of {needed:,}, but the buffer has "
                    f"{buffer.capacity:,}. Size it by the stream's summary(), or pass "
                    "allow_loss=True."
                )
            yield steps

    for block in _blocks(fitting(), buffer.capacity):
        if not isinstance(buffer, Buffer):
            block = jax.tree.map(lambda column: column[:, None], block)
        replay.add(block[0], mask=block[1])
    if not allow_loss:
        _require_all(count, replay)
    return into


def _blocks(parts: Iterable[Step], most: int) -> Iterator[tuple[Step, np.ndarray]]:
    """The steps in blocks of one size, so that they share one trace, and which rows are steps."""
    block, used = None, 0
    for steps in parts:
        columns, count, done = jax.tree.leaves(steps), len(steps.reward), 0
        row_bytes = sum(column[0].nbytes for column in columns)
        size = max(min(most, _STREAMED_ROWS, _STREAMED_BYTES // row_bytes), 1)
        while done < count:
            if block is None:  # A new one each time, since an add may still be reading the last.
                block = jax.tree.map(functools.partial(_zeros, size), steps)
            n = min(size - used, count - done)
            for into, column in zip(jax.tree.leaves(block), columns, strict=True):
                into[used : used + n] = column[done : done + n]
            used, done = used + n, done + n
            if used == size:
                yield block, np.ones(size, bool)
                block, used = None, 0
    if block is not None:
        yield block, np.arange(size) < used


def _zeros(rows: int, like: np.ndarray) -> np.ndarray:
    return np.zeros((rows, *like.shape[1:]), like.dtype)


def _require_all(count: int, target: Any, *state: Any) -> None:
    if (held := int(target.size(*state))) != count:
        stats = target.stats(*state)
        losses = {name: int(getattr(stats, name)) for name in STAT_NAMES if name != "added"}
        raise ValueError(
            f"The buffer kept {held:,} of {count:,} steps: "
            f"{', '.join(f'{name} is {n:,}' for name, n in losses.items() if n)}. "
            "Pass allow_loss=True if you mean that."
        )


def _layout(buffer: Any, steps: Step) -> tuple[np.ndarray, int]:
    """The steps' indexes, shaped for `add` and with -1 for none, and the capacity they need."""
    count = len(steps.reward)
    if isinstance(buffer, Buffer):
        return np.arange(count), count
    if not isinstance(buffer, TrajectoryBuffer | SequenceBuffer):
        raise ValueError(
            "fill takes a Buffer or a TrajectoryBuffer, a SequenceBuffer, or a Stateful of one, "
            f"not a {type(buffer).__name__}. Add episodes.steps to any other."
        )
    # Each environment takes a stretch of whole episodes, with about an equal share of observations.
    lengths = np.diff(np.flatnonzero(steps.terminated | steps.truncated), prepend=-1)
    sizes = lengths + isinstance(buffer, TrajectoryBuffer)
    env = (2 * np.cumsum(sizes) - sizes) * buffer.num_envs // (2 * sizes.sum())
    shares = np.bincount(env, lengths, buffer.num_envs).astype(int)
    time = np.arange(shares.max())[:, None]
    order = np.where(time < shares, np.cumsum(shares) - shares + time, -1)
    return order, buffer.num_envs * int(np.bincount(env, sizes).max())


@functools.partial(jax.jit, donate_argnames="state")
def _add(buffer: Any, state: Any, steps: Step, priority: Any, mask: Any, key: Any) -> Any:
    return buffer.add(state, steps, mask=mask, priority=priority, key=key)
