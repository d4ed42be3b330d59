"""`take` and `pop`: the samples that also change the index.

Both draw distinct items. `take` counts a use of each, and `pop` removes them. They give up to `n`
items, or none at all if that would be fewer than `min_rows`.

`Stateful` must be able to abandon such a sample, as on Ctrl-C. Instead of undoing it, it works in
two halves. `preview` gives the batch and changes nothing. Once the caller has that batch,
`finish_preview` gives the change to make.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.barriers import materialize, materialize_together
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base.batch import Batch, Ids, PlannedBatch
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.operation import Change, operation
from jaxreplay._buffers.state import Index, State
from jaxreplay._index.draw import Draw
from jaxreplay._index.table import Leaves
from jaxreplay._parts.sampler_base import DistinctDraw, Sampler
from jaxreplay._parts.samplers import Uniform

S = TypeVar("S", bound=State)

MinRows = Array | int
Withdrawal = Callable[..., tuple[State, Batch]]  # `take`, `pop` or `preview`.


@operation("n")
def take(
    core: Core[S], state: S, key: Array | None, by: Sampler | None, min_rows: MinRows, *, n: int
) -> tuple[S, Batch]:
    """Returns the state with a use of each sampled item counted, and the batch."""
    index, planned = _draw_and_count_uses(core, state.index, key, by, min_rows, n=n)
    return state.replace(index=index), core.fetch(state, planned)


@operation("n")
def pop(
    core: Core[S], state: S, key: Array | None, by: Sampler | None, min_rows: MinRows, *, n: int
) -> tuple[S, Batch]:
    """Returns the state without the sampled items, and the batch. The core is a `BufferCore`."""
    index, planned = _draw_and_remove(core, state.index, key, by, min_rows, n=n)
    return state.replace(index=index), core.fetch(state, planned)


@operation("n")
def preview(
    core: Core[S], state: S, key: Array | None, by: Sampler | None, min_rows: MinRows, *, n: int
) -> tuple[S, Batch]:
    """Returns an equal state, and the batch that `take` or `pop` would give.

    A distinct draw clears leaves of the tree as it goes. This puts them back, so that a donated
    state needs no copy of the tree.
    """
    index, planned = _draw_and_restore(core, state.index, key, by, min_rows, n=n)
    return state.replace(index=index), core.fetch(state, planned)


def finish_preview(ids: Ids, by: Sampler | None, *, pops: bool) -> Change:
    """Returns the change that a `pop` or `take` makes to the items that its `preview` gave."""
    if by is not None and by._traits.random:
        by = Uniform()  # All random samplers free slots alike, and this one holds no numbers.
    return Change(_finish_pop if pops else _finish_take, ids, (by,))


@compiled("n")
def _draw_and_count_uses(
    core: Core, index: Index, key: Array | None, by: Sampler | None, min_rows: MinRows, *, n: int
) -> tuple[Index, PlannedBatch]:
    drawn, table, cleared = _draw_distinct(core, index, key, by, n)
    planned, is_given = _all_or_none(core, index, drawn, min_rows, key)
    uses, leaves = table.after_one_more_use(core.tree_specs, drawn.indices, is_given)
    all_reads = planned, is_given, drawn.indices, uses, leaves
    planned, is_given, slot, uses, leaves = materialize_together(all_reads)
    index = index.replace(table=table)
    return _write_uses(core, index, by, slot, is_given, uses, cleared | leaves), planned


@compiled("n")
def _draw_and_remove(
    core: Core, index: Index, key: Array | None, by: Sampler | None, min_rows: MinRows, *, n: int
) -> tuple[Index, PlannedBatch]:
    drawn, table, cleared = _draw_distinct(core, index, key, by, n)
    planned, is_given = _all_or_none(core, index, drawn, min_rows, key)
    table = table.free(core.tree_specs, drawn.indices, is_given, staying=cleared)
    table = table.increment(popped=count(is_given))
    sampler = by or core.effective_sampler
    ring = sampler._remove_all(index.ring, jnp.where(is_given, drawn.indices, core.no_slot))
    return index.replace(table=table, ring=ring), planned


@compiled("n")
def _draw_and_restore(
    core: Core, index: Index, key: Array | None, by: Sampler | None, min_rows: MinRows, *, n: int
) -> tuple[Index, PlannedBatch]:
    drawn, table, cleared = _draw_distinct(core, index, key, by, n)
    planned, _ = _all_or_none(core, index, drawn, min_rows, key)
    return index.replace(table=table.with_leaves(core.tree_specs, drawn.indices, cleared)), planned


def _finish_take(core: Core, index: Index, ids: Ids, by: Sampler | None) -> Index:
    slot = index.table.locate(ids)
    is_given = slot < core.no_slot
    uses, leaves = index.table.after_one_more_use(core.tree_specs, slot, is_given)
    is_given, slot, uses, leaves = materialize_together((is_given, slot, uses, leaves))
    return _write_uses(core, index, by, slot, is_given, uses, leaves)


def _finish_pop(core: Core, index: Index, ids: Ids, by: Sampler | None) -> Index:
    slot = materialize(index.table.locate(ids))
    is_given = slot < core.no_slot
    table = index.table.free(core.tree_specs, slot, is_given, staying={})
    table = table.increment(popped=count(is_given))
    sampler = by or core.effective_sampler
    return index.replace(table=table, ring=sampler._remove_all(index.ring, slot))


def _draw_distinct(
    core: Core, index: Index, key: Array | None, by: Sampler | None, n: int
) -> DistinctDraw:
    sampler = by or core.effective_sampler
    return sampler._draw_distinct(core.pool(index, by), key, n)


def _all_or_none(
    core: Core, index: Index, drawn: Draw, min_rows: MinRows, key: Array | None
) -> tuple[PlannedBatch, Array]:
    """Returns the batch of a distinct draw, and bool[n]: which of its rows are given out.

    None is, if there are fewer than `min_rows` or any is stale.
    """
    num_fresh = count(core.rules.mask_stale(index, drawn).valid)
    is_enough = num_fresh >= jnp.maximum(min_rows, count(drawn.valid))
    planned = core.plan_batch(index, drawn.only(is_enough, core.no_slot), key)
    # This equals `planned.valid`, but is made from what was read. XLA then knows that the reads
    # come before the caller's writes, and does not copy the entries or the ring to be safe.
    is_given = planned.ids.serial != 0
    return planned, is_given


def _write_uses(
    core: Core,
    index: Index,
    by: Sampler | None,
    slot: Array,
    is_given: Array,
    uses: Array,
    leaves: Leaves,
) -> Index:
    """Writes the uses and leaves of the slots that a `take` drew, and removes the used-up items."""
    table = index.table.with_uses(slot, uses)
    uses_if_given = jnp.where(is_given, uses, 0)
    if not core.rules.has_max_uses:
        is_never_true = uses_if_given < 0  # So `free` only writes the leaves.
        return index.replace(table=table.free(core.tree_specs, slot, is_never_true, staying=leaves))
    leaving = jnp.asarray(core.rules.reached_max_uses(uses_if_given))
    table = table.free(core.tree_specs, slot, leaving, staying=leaves)
    table = table.increment(popped=count(leaving))
    sampler = by or core.effective_sampler
    return index.replace(table=table, ring=sampler._remove_some(index.ring, slot, leaving))
