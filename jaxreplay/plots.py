"""Plots of what a buffer holds. Matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING, Any, NamedTuple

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
    from matplotlib.axis import Axis

__all__ = ["ages", "fill", "priorities"]

_AnyBuffer = Buffer | TrajectoryBuffer | SequenceBuffer | Bucketed | Grouped | Sharded
_BINS = 40
_HEADROOM = 1.12  # The axis of `fill` reaches so far above the capacity, for that line's label.


class _Slots(NamedTuple):
    """What the plots show of each slot. Each field is [buckets or shards or 1, capacity]."""

    is_stored: np.ndarray
    priority: np.ndarray
    age: np.ndarray


def priorities(
    buffer: _AnyBuffer, state: PyTree, *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Draws a histogram of the stored items' priorities, and returns the `Axes`.

    It is drawn on `ax`, or on a new figure. `style` is passed to `Axes.hist`.
    """
    slots = _read_slots(buffer, state)
    values = slots.priority[slots.is_stored].astype(np.float64)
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
    slots = _read_slots(buffer, state)
    values = slots.age[slots.is_stored]
    if not style.keys() & {"bins", "range"}:
        # Every bin spans as many whole numbers, or evenly spread ages would look like a comb.
        oldest = values.max(initial=0)
        bin_width = oldest // _BINS + 1
        num_bins = oldest // bin_width + 1
        style["bins"] = np.arange(num_bins + 1) * bin_width - 0.5
    ax = _histogram(ax, values, "age (items added since)", style)
    _use_integer_ticks(ax.xaxis)
    return ax


def fill(buffer: _AnyBuffer, state: PyTree, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """Draws a bar for the size of the buffer, or of each bucket or shard, and returns the `Axes`.

    A line marks the capacity. It is drawn on `ax`, or on a new figure. `style` is passed to
    `Axes.bar`.
    """
    is_stored = _read_slots(buffer, state).is_stored
    num_bars, capacity = is_stored.shape
    ax = _given_or_new_axes(ax)
    ax.bar(np.arange(num_bars), is_stored.sum(axis=1), **style)
    ax.axhline(capacity, color="gray", linestyle="--")
    ax.text(0.5, capacity, "capacity", ha="center", va="bottom", transform=ax.get_yaxis_transform())
    ax.set(ylabel="items", ylim=(0, _HEADROOM * capacity))
    if isinstance(buffer, Bucketed | Sharded):
        ax.set_xlabel("bucket" if isinstance(buffer, Bucketed) else "shard")
        _use_integer_ticks(ax.xaxis)
    else:
        ax.set(xticks=[], xlim=(-1, 1))
    return ax


def _read_slots(buffer: _AnyBuffer, state: PyTree) -> _Slots:
    """Checks the buffer and its state, and returns what each slot holds, on the host."""
    if not isinstance(buffer, _AnyBuffer):
        raise ValueError(
            "buffer must be a Buffer, TrajectoryBuffer, SequenceBuffer, Bucketed, Grouped or "
            "Sharded, but is of type "
            f"{type(buffer).__name__}. For a Stateful, pass .buffer and .state."
        )
    engine = buffer._engine
    engine.check_state(state)
    table = jax.device_get(engine.core_state(state).index.table)
    if not engine.member_axis:
        table = jax.tree.map(lambda leaf: leaf[None], table)
    is_stored, priority, age = _read_tables(table)
    return _Slots(np.asarray(is_stored), np.asarray(priority), np.asarray(age))


@jax.jit
@jax.vmap
def _read_tables(table: SlotTable) -> tuple[Array, Array, Count]:
    """Returns the fields of `_Slots`, for a table with a leading axis of buckets or shards."""
    entries = table.read()
    return entries.stored, entries.priority, table.counter("added") - entries.serial


def _histogram(ax: "Axes | None", values: np.ndarray, name: str, style: dict[str, Any]) -> "Axes":
    """Draws a histogram of the values, whose axis is labelled `name`, and returns the `Axes`."""
    ax = _given_or_new_axes(ax)
    ax.hist(values, **style)
    ax.set(xlabel=name, ylabel="density" if style.get("density") else "items")
    if not values.size and ax.get_ylim()[0] < 0:  # Matplotlib centres an empty plot on 0.
        ax.set_ylim(0, 1)
    return ax


def _given_or_new_axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(layout="constrained").add_subplot()


def _use_integer_ticks(axis: "Axis") -> None:
    """Puts the ticks of a linear axis on whole numbers."""
    from matplotlib.ticker import MaxNLocator

    if axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5], integer=True, min_n_ticks=1))
