"""Plots of what a buffer holds. Matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxreplay._base.count import Count
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.table import SlotTable
from jaxreplay._wrappers.bucketed import Bucketed
from jaxreplay._wrappers.grouped import Grouped
from jaxreplay._wrappers.sharded import Sharded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ages", "fill", "priorities"]

_AnyBuffer = Buffer | TrajectoryBuffer | SequenceBuffer | Bucketed | Grouped | Sharded
_BINS = 40


def priorities(
    buffer: _AnyBuffer, state: PyTree, *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Draws a histogram of the stored items' priorities, and returns the `Axes`.

    It is drawn on `ax`, or on a new figure. `style` is passed to `Axes.hist`.
    """
    stored, priority, _ = _slots(buffer, state)
    values = priority[stored].astype(np.float64)
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    # Around a single value, NumPy's own margin of 0.5 is lost to rounding if the value is large.
    margin = max(0.5, abs(low) / 100) if low == high else 0
    style = {"bins": _BINS, "range": (low - margin, high + margin)} | style
    return _histogram(ax, values, "priority", style)


def ages(buffer: _AnyBuffer, state: PyTree, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draws a histogram of the stored items' ages, and returns the `Axes`.

    An age is the number of items added since, to that bucket or shard. It is drawn on `ax`, or on a
    new figure. `style` is passed to `Axes.hist`.
    """
    stored, _, age = _slots(buffer, state)
    values = age[stored]
    if not style.keys() & {"bins", "range"}:
        # Every bin spans as many whole numbers, or evenly spread ages would look like a comb.
        oldest = values.max(initial=0)
        width = oldest // _BINS + 1
        style["bins"] = np.arange(oldest // width + 2) * width - 0.5
    ax = _histogram(ax, values, "age (items added since)", style)
    _whole_ticks(ax.xaxis)
    return ax


def fill(buffer: _AnyBuffer, state: PyTree, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draws a bar for the size of the buffer, or of each bucket or shard, and returns the `Axes`.

    A line marks the capacity. It is drawn on `ax`, or on a new figure. `style` is passed to
    `Axes.bar`.
    """
    stored, _, _ = _slots(buffer, state)
    parts, capacity = stored.shape
    ax = _axes(ax)
    ax.bar(np.arange(parts), stored.sum(axis=1), **style)
    ax.axhline(capacity, color="gray", linestyle="--")
    ax.text(0.5, capacity, "capacity", ha="center", va="bottom", transform=ax.get_yaxis_transform())
    ax.set(ylabel="items", ylim=(0, 1.12 * capacity))
    if isinstance(buffer, Bucketed | Sharded):
        ax.set_xlabel("bucket" if isinstance(buffer, Bucketed) else "shard")
        _whole_ticks(ax.xaxis)
    else:
        ax.set(xticks=[], xlim=(-1, 1))
    return ax


def _slots(buffer: _AnyBuffer, state: PyTree) -> tuple[np.ndarray, ...]:
    """Whether each slot holds an item, its priority and its age: each [parts, capacity]."""
    if not isinstance(buffer, _AnyBuffer):
        raise ValueError(
            "buffer must be a Buffer, TrajectoryBuffer, SequenceBuffer, Bucketed, Grouped or "
            "Sharded, but is of type "
            f"{type(buffer).__name__}. For a Stateful, pass .buffer and .state."
        )
    engine = buffer._engine
    engine.check_state(state)
    table = jax.device_get(engine.core_state(state).index.table)
    table = table if engine.member_axis else jax.tree.map(lambda leaf: leaf[None], table)
    return tuple(np.asarray(column) for column in _read(table))


@jax.jit
@jax.vmap
def _read(table: SlotTable) -> tuple[Array, Array, Count]:
    entries = table.read()
    return entries.stored, entries.priority, table.counter("added") - entries.serial


def _histogram(ax: "Axes | None", values: np.ndarray, name: str, style: dict[str, Any]) -> "Axes":
    ax = _axes(ax)
    ax.hist(values, **style)
    ax.set(xlabel=name, ylabel="density" if style.get("density") else "items")
    if not values.size and ax.get_ylim()[0] < 0:
        ax.set_ylim(0, 1)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(layout="constrained").add_subplot()


def _whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    if axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5], integer=True, min_n_ticks=1))
