"""The engine of `Grouped`, which gathers rows into groups and offers those to a core."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.indexing import iota, peek, take
from jaxreplay._backend.jit import compiled, repeat, vary
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt, receipt_of
from jaxreplay._base.stats import Count, GroupedStats
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.engine import Change, Engine, operation
from jaxreplay._buffers.rows import Rows, cast, count_rows, first_rows, with_rollout_version
from jaxreplay._buffers.state import BufferState, Index, describe
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass, register_dataclass
from jaxreplay._index.open_groups import Joins, NewRows, OpenGroups
from jaxreplay._storage.storage import Maker, Storage

_SMALLEST_BLOCK = 2  # Groups. `cast` would double a single one anyway.


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class GroupedState:
    """The state of a `Grouped`. Its fields are private."""

    whole: BufferState
    open: Storage  # the rows of unfinished groups
    groups: OpenGroups
    lost: Count  # [2]: dropped rows, and invalid ones

    def __repr__(self) -> str:
        return describe(self, self.whole.like, self.whole.index)


class Finished(NamedTuple):
    """The groups that an add has finished, and all that it takes to offer them."""

    core: BufferCore
    joins: Joins
    new_rows: PyTree
    earlier_rows: Storage
    key: Any


@pytree_dataclass
@dataclass(frozen=True)
class Groups(Engine):
    core: BufferCore
    group_size: int = field(metadata=STATIC)
    max_open: int = field(metadata=STATIC)

    def members(self, state: GroupedState) -> BufferState:
        return state.whole

    def item_spec(self, state: GroupedState) -> PyTree:
        return state.open.like

    def settings(self) -> dict[str, Any]:
        return self.core.settings() | {"group_size": self.group_size, "max_open": self.max_open}

    def stores(self, state: GroupedState) -> dict[str, Any]:
        return state.whole.stores | {"open": state.open}

    def own_arrays(self, state: GroupedState) -> dict[str, Array]:
        arrays = {f"open_{name}": array for name, array in state.groups._asdict().items()}
        return arrays | {"lost_rows": state.lost.words()}

    def assemble(self, index: Index, stores: dict[str, Any], arrays: Any) -> GroupedState:
        return GroupedState(
            BufferState(stores["store"], stores["keys"], index),
            stores["open"],
            OpenGroups(*(arrays[f"open_{name}"] for name in OpenGroups._fields)),
            Count.of_words(arrays["lost_rows"]),
        )

    def check(self, state: GroupedState, stack: tuple[int, ...] = ()) -> None:
        checks.kind_of_state(state, GroupedState)
        self.core.check(state.whole, stack)
        size, most = jax.tree.leaves(state.whole.like)[0].shape[0], state.groups.size.shape[-1]
        if (size, most) != (self.group_size, self.max_open):
            raise ValueError(
                f"state comes from a buffer with group_size={size} and max_open={most}, but this "
                f"one has {self.group_size} and {self.max_open}."
            )

    def rows(self, state: GroupedState, items: PyTree, **per_row: Any) -> Any:
        if "group" not in per_row:
            raise TypeError("missing keyword argument 'group'")
        items, lead = checks.item_rows(items, state.open.like)
        group = checks.per_row(per_row.pop("group"), np.int32, "group", lead)
        return self.core.per_row(items, lead, **per_row)._replace(route=group), lead

    def demand(self, state: GroupedState, rows: Rows) -> np.ndarray:
        n = count_rows(rows.items, state.open.like)
        rows = with_rollout_version(rows, state.open.like)._replace(items=None)
        return np.asarray(self._count_finished(state.whole.index, state.groups, rows, n=n))

    def init(self, spec: PyTree, empty: Maker) -> GroupedState:
        size = self.group_size
        group = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), spec)
        return GroupedState(
            self.core.init(group, empty),
            empty(spec, 2 * self.max_open * size),
            OpenGroups.empty(self.max_open),
            Count.of_words(jnp.zeros((2, 2), jnp.uint32)),
        )

    @operation()
    def offer(self, state: GroupedState, rows: Rows, key: Any) -> tuple[GroupedState, Receipt]:
        rows, fits, n = cast(rows, state.open.like)
        index, groups, lost, joins = self._join(
            state.whole.index, state.groups, state.lost, rows._replace(items=None), fits
        )
        waiting = state.open.write(joins.slot, rows.items)
        whole = dataclasses.replace(state.whole, index=index)
        whole, receipt = self._offer_groups(
            whole, Finished(self.core, joins, rows.items, waiting, key)
        )
        return GroupedState(whole, waiting, groups, lost), first_rows(receipt, n)

    def drop_groups(self, state: GroupedState, _: None, group: Array, mask: Array) -> GroupedState:
        """Drops the unfinished groups that have the unmasked ones of these ids."""
        group, fits = checks.cast(group, jnp.int32)
        named = (state.groups.group[:, None] == group[None]) & (mask & fits)[None]
        leaving = named.any(axis=1)
        dropped = count(jnp.where(leaving, state.groups.size, 0))
        lost = state.lost + jnp.stack([dropped, 0])
        return dataclasses.replace(state, groups=state.groups.without(leaving), lost=lost)

    @operation()
    def stats(self, state: GroupedState) -> GroupedStats:
        rows = Count.of(count(state.groups.size)), *state.lost
        return GroupedStats(*vars(self.core.stats(state.whole)).values(), *rows)

    @operation()
    def change(self, state: GroupedState, change: Change) -> GroupedState:
        if change.scope == "wrapper":
            return change.step(self, state, change.target, *change.values)
        return dataclasses.replace(state, whole=self.core.change(state.whole, change))

    # The others are the core's.

    def pop(self, state: GroupedState, key: Any, by: Any, least: Any, *, n: int) -> Any:
        whole, batch = self.core.pop(state.whole, key, by, least, n=n)
        return dataclasses.replace(state, whole=whole), batch

    def take(self, state: GroupedState, key: Any, by: Any, least: Any, *, n: int) -> Any:
        whole, batch = self.core.take(state.whole, key, by, least, n=n)
        return dataclasses.replace(state, whole=whole), batch

    def preview(self, state: GroupedState, key: Any, by: Any, least: Any, *, n: int) -> Any:
        whole, batch = self.core.preview(state.whole, key, by, least, n=n)
        return dataclasses.replace(state, whole=whole), batch

    def sample(self, state: GroupedState, key: Any, by: Any, *, n: int, replace: bool) -> Batch:
        return self.core.sample(state.whole, key, by, n=n, replace=replace)

    def get(self, state: GroupedState, ids: Ids, *, window: bool = False) -> Batch:
        return self.core.get(state.whole, ids, window=window)

    def find(self, state: GroupedState, items: PyTree, keys: PyTree) -> Batch:
        return self.core.find(state.whole, items, keys)

    def contents(self, state: GroupedState) -> Batch:
        return self.core.contents(state.whole)

    def size(self, state: GroupedState) -> Array:
        return self.core.size(state.whole)

    def can_sample(self, state: GroupedState, n: Any) -> Array:
        return self.core.can_sample(state.whole, n)

    def total_weight(self, state: GroupedState) -> Array:
        return self.core.total_weight(state.whole)

    def _offer_groups(self, whole: BufferState, finished: Finished) -> tuple[BufferState, Receipt]:
        """Offers the groups in blocks of about as many rows as the add has.

        Each row might finish a group, but few do. Building all those groups at once would take
        `group_size` times the add's memory.
        """
        joins = finished.joins
        block_size = max(-(-len(joins.finishes) // self.group_size), _SMALLEST_BLOCK)
        step = functools.partial(_offer_block, block_size)
        rounds, receipt = _before_blocks(joins, block_size=block_size)
        carry = whole, receipt
        if whole.store.traceable:
            most_rounds = -(-len(joins.real) // block_size)
            return repeat(step, most_rounds, rounds, vary(carry, like=finished), finished)
        for number in np.arange(int(rounds), dtype=np.int32):
            carry = step(number, carry, finished)
        return carry

    @compiled(donate="index")
    def _join(
        self, index: Index, groups: OpenGroups, lost: Count, rows: Rows, fits: Array
    ) -> tuple[Index, OpenGroups, Count, Joins]:
        new, invalid = self._validate(index, rows, fits)
        groups, joins = self._seat(index, groups, new)
        # The default rises now, so that it does not depend on how rows are batched.
        if rows.priority is not None:
            index = index.having(table=index.table.saw(new.priority, new.real))
        return index, groups, lost + jnp.stack([joins.dropped, invalid]), joins

    @compiled("n")
    def _count_finished(self, index: Index, groups: OpenGroups, rows: Rows, *, n: int) -> Array:
        new, _ = self._validate(index, rows, jnp.ones(n, bool))
        return count(self._seat(index, groups, new)[1].real)

    def _validate(self, index: Index, rows: Rows, fits: Array) -> tuple[NewRows, Array]:
        """Returns one value for each row, and how many rows are invalid."""
        group, named = checks.cast(jnp.broadcast_to(rows.route, fits.shape), jnp.int32)
        rows, good = self.core.vet(index, rows, fits & named)
        new = NewRows(rows.mask & good, group, rows.priority, rows.version)
        return new, count(rows.mask & ~good)

    def _seat(self, index: Index, groups: OpenGroups, rows: NewRows) -> tuple[OpenGroups, Joins]:
        is_stale = functools.partial(self.core.is_stale, current=index.version)
        return groups.join(self.group_size, rows, is_stale)


def drop_groups(group: Any) -> Change:
    """Checks the argument of `drop_groups`, and returns the change."""
    ids = checks.typed(group, np.dtype(np.int32), "group")
    if any(jnp.result_type(leaf) == jnp.bool_ for leaf in jax.tree.leaves(group)):
        raise ValueError("group is a mask, but must be one id or a list of ids.")
    if ids.ndim > 1:
        raise ValueError(f"group has shape {ids.shape}, but must be one id or a list of ids.")
    ids = ids.reshape(-1)
    return Change(Groups.drop_groups, None, (ids, np.ones(len(ids), bool)), "wrapper")


def _offer_block(
    block_size: int, number: Any, carry: tuple[BufferState, Receipt], finished: Finished
) -> tuple[BufferState, Receipt]:
    whole, receipt = carry
    block = _block_of(finished.joins, number, block_size=block_size)
    items = _gather(block.row, finished.new_rows, finished.earlier_rows.read(block.waited))
    rows = Rows(items, block.real, block.priority, block.version)
    whole, outcomes = finished.core.offer(whole, rows, finished.key)
    return whole, _with_outcomes(receipt, outcomes, block.finishes)


@compiled("block_size")
def _before_blocks(joins: Joins, *, block_size: int) -> tuple[Array, Receipt]:
    """Returns how many blocks hold finished groups, and a receipt that accepts no row yet."""
    zeros = jnp.zeros_like(joins.finishes)
    rounds = -(-count(joins.real) // block_size)
    return rounds, receipt_of(zeros > 0, Ids(zeros, Count.of(zeros)))


@compiled("block_size")
def _block_of(joins: Joins, number: Array, *, block_size: int) -> Joins:
    """Returns the joins with only one block of the groups, which `finishes` numbers from 0."""
    first = number * block_size
    groups = first + iota(block_size)
    return joins._replace(
        finishes=joins.finishes - first,
        real=take(joins.real, groups),
        priority=peek(joins.priority, groups),
        version=peek(joins.version, groups),
        row=peek(joins.row, groups),
        waited=peek(joins.waited, groups),
    )


@compiled()
def _gather(row: Array, new: PyTree, earlier: PyTree) -> PyTree:
    def pick(new: Array, earlier: Array) -> Array:
        return jnp.where(jnp.expand_dims(row >= 0, range(2, earlier.ndim)), peek(new, row), earlier)

    return jax.tree.map(pick, new, earlier)


@compiled()
def _with_outcomes(receipt: Receipt, outcomes: Receipt, finishes: Array) -> Receipt:
    """Returns the receipt, in which a row that finished one of these groups has its outcome."""
    in_block = (finishes >= 0) & (finishes < len(outcomes.accepted))
    return jax.tree.map(
        lambda old, new: jnp.where(in_block, peek(new, finishes), old), receipt, outcomes
    )
