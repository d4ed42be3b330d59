"""Fills a buffer with logged steps, in place and in a few adds."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._base.stats import STAT_NAMES, Stats
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.replay import Replay
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._host.stateful import Stateful
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay.datasets._columns import take_rows

S = TypeVar("S")
StepBuffer = Buffer | TrajectoryBuffer | SequenceBuffer  # The buffers that can hold episodes.

_NO_STEP = -1  # In place of a step's index, this marks a row of padding.

# An add takes little more than this, so that the device never holds the data twice.
_MAX_ADD_ROWS = 2**17
_MAX_ADD_BYTES = 2**26
_MAX_STREAMED_ROWS = 2**14
_MAX_STREAMED_BYTES = 2**23


class _Layout(NamedTuple):
    """Where the steps go in a buffer."""

    indices: np.ndarray  # int[rows] or int[time, num_envs]: a step's index, or `_NO_STEP`.
    capacity_needed: int


class _Add(NamedTuple):
    """The arguments of one `add`."""

    steps: Step
    mask: np.ndarray
    priority: np.ndarray | None = None


class _Target:
    """The buffer of a `Stateful` that is to be filled. In a `Mixed`, it is one source."""

    def __init__(self, replay: Stateful, source: int) -> None:
        self._adder = replay._adder(source)
        self.buffer = replay.buffer
        source_argument = {}
        if isinstance(self.buffer, Mixed):
            self.buffer = self.buffer.buffers[self._adder.source]
            source_argument = {"source": self._adder.source}
        self.size = functools.partial(replay.size, **source_argument)
        self.stats = functools.partial(replay.stats, **source_argument)

    def add(self, add: _Add) -> None:
        self._adder.add_logged(add.steps, mask=add.mask, priority=add.priority)


def fill_new_state(
    buffer: Replay[S],
    steps: Step,
    priority: ArrayLike | None,
    key: Array | None,
    allow_loss: bool,
    source: int,
) -> S:
    """Returns a new state of the buffer that holds the steps."""
    step_buffer = _require_step_buffer(buffer)
    if source != 0:
        raise ValueError(f"source is {source!r}, but only a Stateful of a Mixed has sources.")
    adds = _plan_adds(step_buffer, steps, priority, allow_loss)

    state = buffer.init(jax.tree.map(lambda column: column[0], steps))
    for number, add in enumerate(adds):
        add_key = None if key is None else jax.random.fold_in(key, number)
        state = _add(buffer, state, add.steps, add.priority, add.mask, add_key)
        state = jax.block_until_ready(state)
    if not allow_loss:
        _require_all_kept(len(steps.reward), int(buffer.size(state)), lambda: buffer.stats(state))
    return state


def fill_stateful(
    replay: Stateful,
    steps: Step,
    priority: ArrayLike | None,
    key: Array | None,
    allow_loss: bool,
    source: int,
) -> Stateful:
    """Adds the steps to a new `Stateful`, and returns it."""
    target = _Target(replay, source)
    buffer = _require_step_buffer(target.buffer)
    if key is not None or target.stats().added:
        raise ValueError("fill takes a Stateful to which nothing was added yet, and no key for it.")
    for add in _plan_adds(buffer, steps, priority, allow_loss):
        target.add(add)
    if not allow_loss:
        _require_all_kept(len(steps.reward), int(target.size()), target.stats)
    return replay


def fill_streaming(
    replay: Stateful, parts: Iterable[Step], allow_loss: bool, source: int
) -> Stateful:
    """Adds steps that come a few episodes at a time, and so cannot be counted beforehand."""
    target = _Target(replay, source) if isinstance(replay, Stateful) else None
    if target is None or target.stats().added:
        raise ValueError("a Stream fills a Stateful to which nothing was added yet.")
    num_envs = getattr(target.buffer, "num_envs", 1)
    if num_envs != 1:
        raise ValueError(f"a Stream fills one environment, but the buffer has {num_envs=}.")
    buffer = _require_step_buffer(target.buffer)

    count = 0
    for add in _equal_adds(_checked_parts(buffer, parts, allow_loss), buffer.capacity):
        count += int(add.mask.sum())
        if not isinstance(buffer, Buffer):  # The others take an axis of environments.
            add = jax.tree.map(lambda column: column[:, None], add)
        target.add(add)
    if not allow_loss:
        _require_all_kept(count, int(target.size()), target.stats)
    return replay


def _require_step_buffer(buffer: object) -> StepBuffer:
    """Returns the buffer, and raises if it is of a kind that cannot be filled."""
    if not isinstance(buffer, StepBuffer):
        raise ValueError(
            "fill takes a Buffer or a TrajectoryBuffer, a SequenceBuffer, or a Stateful of one, "
            f"not a {type(buffer).__name__}. Add episodes.steps to any other."
        )
    return buffer


def _plan_adds(
    buffer: StepBuffer, steps: Step, priority: ArrayLike | None, allow_loss: bool
) -> Iterator[_Add]:
    """Checks the capacity and the priorities at once, and returns the adds, made one at a time."""
    count = len(steps.reward)
    layout = _lay_out(buffer, steps)
    if layout.capacity_needed > buffer.capacity and not allow_loss:
        raise ValueError(
            f"These {count:,} steps need a capacity of {layout.capacity_needed:,}, but the buffer "
            f"has {buffer.capacity:,}. Make it larger, or pass allow_loss=True."
        )
    priorities = None
    if priority is not None:
        checked = checks.priorities(
            np.asarray(priority),
            "priority",
            (count,),
            where=np.array(True),
            signed=buffer.sampler._traits.signed,
        )
        priorities = np.broadcast_to(np.asarray(checked), count)

    def make_add(indices: np.ndarray) -> _Add:
        return _Add(take_rows(steps, indices), indices != _NO_STEP, take_rows(priorities, indices))

    return map(make_add, _split_indices(layout.indices, steps))


def _lay_out(buffer: StepBuffer, steps: Step) -> _Layout:
    """Returns the steps' indices in the shape that `add` takes, and the capacity that they need."""
    if isinstance(buffer, Buffer):
        count = len(steps.reward)
        return _Layout(np.arange(count), count)

    lengths = np.diff(np.flatnonzero(steps.terminated | steps.truncated), prepend=-1)
    # A trajectory buffer also stores each episode's final observation.
    slots = lengths + 1 if isinstance(buffer, TrajectoryBuffer) else lengths

    # With the episodes end to end, each environment gets an equal stretch of the slots. An episode
    # goes to the one in which its middle lies. Doubling keeps the middles whole numbers.
    doubled_middles = 2 * np.cumsum(slots) - slots
    env = doubled_middles * buffer.num_envs // (2 * slots.sum())
    steps_per_env = np.bincount(env, weights=lengths, minlength=buffer.num_envs).astype(int)
    slots_per_env = np.bincount(env, weights=slots)

    first_steps = np.cumsum(steps_per_env) - steps_per_env
    time = np.arange(steps_per_env.max())[:, None]
    indices = np.where(time < steps_per_env, first_steps + time, _NO_STEP)
    return _Layout(indices, buffer.num_envs * int(slots_per_env.max()))


def _split_indices(indices: np.ndarray, steps: Step) -> list[np.ndarray]:
    """Returns the indices of each add. They are padded to one shape, so that they share a trace."""
    steps_bytes = sum(column.nbytes for column in jax.tree.leaves(steps))
    padded_bytes = steps_bytes * indices.size / len(steps.reward)
    num_adds = math.ceil(max(indices.size / _MAX_ADD_ROWS, padded_bytes / _MAX_ADD_BYTES))
    num_adds = min(num_adds, len(indices))
    padding = np.full((-len(indices) % num_adds, *indices.shape[1:]), _NO_STEP)
    return np.split(np.concatenate([indices, padding]), num_adds)


@functools.partial(jax.jit, donate_argnames="state")
def _add(
    buffer: Replay[S], state: S, steps: Step, priority: Array | None, mask: Array, key: Array | None
) -> S:
    return buffer.add(state, steps, mask=mask, priority=priority, key=key)


def _checked_parts(buffer: StepBuffer, parts: Iterable[Step], allow_loss: bool) -> Iterator[Step]:
    """Yields the parts that have steps. Without `allow_loss`, it raises once they do not fit."""
    count = 0
    capacity_needed = 0
    for steps in parts:
        if not len(steps.reward):
            continue
        count += len(steps.reward)
        capacity_needed += _lay_out(buffer, steps).capacity_needed
        if capacity_needed > buffer.capacity and not allow_loss:
            raise ValueError(
                f"The first {count:,} steps need a capacity of {capacity_needed:,}, but the buffer "
                f"has {buffer.capacity:,}. Size it by the stream's summary(), or pass "
                "allow_loss=True."
            )
        yield steps


def _equal_adds(parts: Iterable[Step], max_rows: int) -> Iterator[_Add]:
    """Yields the steps in adds of one size, so that they share a trace. The last is padded."""
    block = None
    filled = 0
    for steps in parts:
        columns = jax.tree.leaves(steps)
        row_bytes = sum(column[0].nbytes for column in columns)
        block_rows = max(min(max_rows, _MAX_STREAMED_ROWS, _MAX_STREAMED_BYTES // row_bytes), 1)
        copied = 0
        while copied < len(steps.reward):
            if block is None:  # Each is new, since an add may still be reading the one before.
                block = _zero_steps(steps, block_rows)
            count = min(block_rows - filled, len(steps.reward) - copied)
            for target, column in zip(jax.tree.leaves(block), columns, strict=True):
                target[filled : filled + count] = column[copied : copied + count]
            filled += count
            copied += count
            if filled == block_rows:
                yield _Add(block, mask=np.ones(block_rows, bool))
                block = None
                filled = 0
    if block is not None:
        yield _Add(block, mask=np.arange(block_rows) < filled)


def _zero_steps(steps: Step, rows: int) -> Step:
    """Returns `rows` steps of zeros, with the fields of `steps`."""
    return jax.tree.map(lambda column: np.zeros((rows, *column.shape[1:]), column.dtype), steps)


def _require_all_kept(num_added: int, num_kept: int, get_stats: Callable[[], Stats]) -> None:
    """Raises if the buffer has lost steps, and names the counters that say why."""
    if num_kept == num_added:
        return
    stats = get_stats()
    losses = {name: int(getattr(stats, name)) for name in STAT_NAMES if name != "added"}
    causes = ", ".join(f"{name} is {count:,}" for name, count in losses.items() if count)
    raise ValueError(
        f"The buffer kept {num_kept:,} of {num_added:,} steps: {causes}. "
        "Pass allow_loss=True if you mean that."
    )
