"""Moves a state's items to another buffer."""

from jax import Array

from jaxreplay._base.stats import Stats
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.replay import AnyBuffer
from jaxreplay._common.pytrees import PyTree, is_traced
from jaxreplay._parts.overflow import Reservoir


def resize(
    buffer: AnyBuffer, state: PyTree, new_buffer: AnyBuffer, *, key: Array | None = None
) -> PyTree:
    """Returns a state of `new_buffer` with the items of `state` that its overflow rule keeps.

    Items are added oldest first, with their priorities and versions. The counters continue: an item
    that finds no room counts as `displaced`, and a duplicate, stale or used-up one as `evicted`.
    Old ids may stop matching, but never match another item. `Reservoir` needs a `key`, and
    cannot grow once it has dropped a row.

    The sampler and overflow rule may differ too, but not the mesh, a view's sizes, or the number of
    buckets or size of groups. With another `num_envs`, open episodes are truncated, and each
    episode moves to one environment. A `SequenceBuffer` must keep its `num_envs`.

    >>> small, large = jxr.fifo(2), jxr.fifo(4)
    >>> state = jxr.resize(large, large.add(large.init(0), jnp.arange(3)), small)
    >>> small.contents(state).data.tolist(), int(small.stats(state).displaced)
    ([1, 2], 1)
    """
    if not can_resize(buffer, new_buffer):
        raise ValueError(
            "resize takes two buffers of one kind, with the same buckets, groups, mesh and "
            "sizes in their views or sequences, and for sequences the same num_envs, but got "
            f"{buffer} and {new_buffer}."
        )
    [old] = buffer._engine.sources()
    [new] = new_buffer._engine.sources()
    old.check_state(state)
    key = new.core.rules.overflow._checked_key(key)
    if _enlarges_reservoir(old.core, new.core):
        _refuse_lost_rows(old.stats(state))
    state, num_invalid = old.resized(state, new.core, key)
    if not is_traced(num_invalid) and num_invalid.any():
        sampler = new.core.sampler
        raise ValueError(f"{num_invalid.sum()} items have priorities that {sampler} cannot take.")
    return state


def can_resize(buffer: object, new_buffer: object) -> bool:
    """Returns whether `resize` takes these two buffers."""
    old = getattr(buffer, "_engine", None)
    new = getattr(new_buffer, "_engine", None)
    if not (isinstance(old, Engine) and isinstance(new, Engine)):
        return False
    return old.fixed_shape == new.fixed_shape


def _enlarges_reservoir(old: Core, new: Core) -> bool:
    are_reservoirs = all(isinstance(core.rules.overflow, Reservoir) for core in (old, new))
    return are_reservoirs and new.capacity > old.capacity


def _refuse_lost_rows(stats: Stats) -> None:
    """Raises if a reservoir has dropped rows, to which the new slots would owe an equal chance."""
    has_dropped = stats.displaced + stats.refused_full > 0
    if not is_traced(has_dropped) and has_dropped:
        raise ValueError(
            "A reservoir that has dropped rows cannot grow: the next rows would fill the new "
            "slots, and its sample would no longer be uniform. To start a new stream with its "
            "items, add contents(state).trim().data to an empty state of the larger one."
        )
