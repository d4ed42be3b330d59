"""The engine of `Grouped`, which gathers rows into groups, and offers finished ones to a core."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import gather_clip, gather_fill, iota
from jaxreplay._backend.jit import compiled, repeat_rounds, vary
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids, Receipt, make_receipt
from jaxreplay._base.checks import Shape
from jaxreplay._base.count import Count
from jaxreplay._base.items import checked_items, count_items
from jaxreplay._base.stats import GroupedStats
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core, Settings
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.operation import Change, operation
from jaxreplay._buffers.rows import (
    Rows,
    cast_rows,
    check_per_row,
    drop_padding,
    validate_rows,
    with_rollout_version,
)
from jaxreplay._buffers.state import BufferState, Index, State, Stores, describe_state
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass, register_dataclass
from jaxreplay._index.open_groups import Joins, NewRows, OpenGroups
from jaxreplay._storage.storage import Storage, StorageFactory

_MIN_BLOCK = 2  # Groups. `cast_rows` would double a single one anyway.


@register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class GroupedState:
    """The state of a `Grouped`. Its fields are private."""

    finished: BufferState  # Each of its items is a group.
    open_rows: Storage  # The rows of unfinished groups.
    groups: OpenGroups
    lost_rows: Count  # [2]: the dropped rows, and the invalid ones.

    def __repr__(self) -> str:
        return describe_state(self, self.finished.item_spec, self.finished.index)


class _FinishedGroups(NamedTuple):
    """The groups that an add has finished, and all that it takes to offer them."""

    core: BufferCore
    joins: Joins
    new_rows: PyTree
    open_rows: Storage
    key: Array | None


@pytree_dataclass
@dataclass(frozen=True)
class GroupedEngine(Engine[GroupedState]):
    core: BufferCore
    group_size: int = field(metadata=STATIC)
    max_open: int = field(metadata=STATIC)

    route_keyword = "group"

    # What lies within.

    def core_state(self, state: GroupedState) -> BufferState:
        return state.finished

    def with_core_state(self, state: GroupedState, core_state: State) -> GroupedState:
        assert isinstance(core_state, BufferState)
        return dataclasses.replace(state, finished=core_state)

    def item_spec(self, state: GroupedState) -> PyTree:
        return state.open_rows.item_spec

    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> GroupedState:
        def group_spec(row: ShapeDtypeStruct) -> ShapeDtypeStruct:
            return ShapeDtypeStruct((self.group_size, *row.shape), row.dtype)

        return GroupedState(
            finished=self.core.init(jax.tree.map(group_spec, item_spec), make_storage),
            open_rows=make_storage(item_spec, 2 * self.max_open * self.group_size),
            groups=OpenGroups.empty(self.max_open),
            lost_rows=Count.of_words(jnp.zeros((2, 2), jnp.uint32)),
        )

    def check_state(self, state: GroupedState, stack_shape: Shape = ()) -> None:
        checks.kind_of_state(state, GroupedState)
        self.core.check_state(state.finished, stack_shape)
        group_size = jax.tree.leaves(state.finished.item_spec)[0].shape[0]
        max_open = state.groups.size.shape[-1]
        if (group_size, max_open) != (self.group_size, self.max_open):
            raise ValueError(
                f"state comes from a buffer with group_size={group_size} and max_open={max_open}, "
                f"but this one has {self.group_size} and {self.max_open}."
            )

    # Adding.

    def check_rows(self, state: GroupedState, rows: Rows) -> tuple[Rows, Shape]:
        items, batch_shape = checked_items(rows.items, self.item_spec(state))
        group = checks.per_row(rows.route, np.int32, "group", batch_shape)
        rows = rows._replace(items=items, route=group)
        rows = check_per_row(rows, batch_shape, self.core.sampler, self.core.rules.overflow)
        return rows, batch_shape

    @operation()
    def offer(
        self, state: GroupedState, rows: Rows, key: Array | None
    ) -> tuple[GroupedState, Receipt]:
        num_rows = count_items(rows.items, self.item_spec(state))
        rows, fits = cast_rows(rows, self.item_spec(state))
        index, groups, lost_rows, joins = self._join_groups(
            state.finished.index, state.groups, state.lost_rows, rows.without_items(), fits
        )
        open_rows = state.open_rows.write(joins.slot, rows.items)
        new_groups = _FinishedGroups(self.core, joins, rows.items, open_rows, key)
        finished, receipt = self._offer_groups(state.finished.replace(index=index), new_groups)
        return GroupedState(finished, open_rows, groups, lost_rows), drop_padding(receipt, num_rows)

    @compiled(donate="index")
    def _join_groups(
        self, index: Index, groups: OpenGroups, lost_rows: Count, rows: Rows, fits: Array
    ) -> tuple[Index, OpenGroups, Count, Joins]:
        """Returns the first three arguments once the rows have joined, and the rows' fate."""
        new_rows, num_invalid = self._validate(index, rows, fits)
        groups, joins = self._join(index, groups, new_rows)
        # The default priority rises now, so that it does not depend on how rows are batched.
        if rows.priority is not None:
            table = index.table.update_max_priority(new_rows.priority, new_rows.is_real)
            index = index.replace(table=table)
        return index, groups, lost_rows + jnp.stack([joins.num_dropped, num_invalid]), joins

    def _validate(self, index: Index, rows: Rows, fits: Array) -> tuple[NewRows, Array]:
        """Returns the rows with one value for each, and how many are invalid."""
        group, group_fits = checks.cast(jnp.broadcast_to(rows.route, fits.shape), jnp.int32)
        validated = validate_rows(self.core.sampler, index, rows, fits & group_fits)
        new_rows = NewRows(validated.usable, group, validated.priority, validated.version)
        return new_rows, validated.num_invalid

    def _join(self, index: Index, groups: OpenGroups, rows: NewRows) -> tuple[OpenGroups, Joins]:
        is_stale = functools.partial(self.core.rules.is_stale, current=index.version)
        return groups.join(self.group_size, rows, is_stale)

    def _offer_groups(
        self, state: BufferState, groups: _FinishedGroups
    ) -> tuple[BufferState, Receipt]:
        """Offers the groups to the core, in blocks of about as many rows as the add has.

        Each row might finish a group, but few do. Building all those groups at once would take
        `group_size` times the add's memory.
        """
        num_rows = len(groups.joins.finishes)
        block_size = max(ceil_div(num_rows, self.group_size), _MIN_BLOCK)
        offer_block = functools.partial(_offer_block, block_size)
        num_blocks, receipt = _count_blocks(groups.joins, block_size=block_size)
        carry = state, receipt
        if state.store.traceable:
            max_blocks = ceil_div(len(groups.joins.is_real), block_size)
            return repeat_rounds(
                offer_block, max_blocks, num_blocks, vary(carry, like=groups), groups
            )
        for number in np.arange(int(num_blocks), dtype=np.int32):
            carry = offer_block(number, carry, groups)
        return carry

    # The other operations that differ from the core's.

    @operation()
    def change(self, state: GroupedState, change: Change) -> GroupedState:
        if change.scope == "wrapper":
            return change.step(self, state, change.target, *change.values)
        return super().change(state, change)

    @operation()
    def stats(self, state: GroupedState) -> GroupedStats:
        open_rows = Count.of(count(state.groups.size))
        dropped_rows, invalid_rows = state.lost_rows
        return GroupedStats(
            **vars(self.core.stats(state.finished)),
            open_rows=open_rows,
            dropped_rows=dropped_rows,
            invalid_rows=invalid_rows,
        )

    # For `Stateful`, saving and `resize`.

    @property
    def can_stage_adds(self) -> bool:
        return False

    def slots_needed(self, state: GroupedState, rows: Rows) -> np.ndarray:
        n = count_items(rows.items, self.item_spec(state))
        rows = with_rollout_version(rows, self.item_spec(state)).without_items()
        return np.asarray(self._count_finished(state.finished.index, state.groups, rows, n=n))

    @compiled("n")
    def _count_finished(self, index: Index, groups: OpenGroups, rows: Rows, *, n: int) -> Array:
        new_rows, _ = self._validate(index, rows, fits=jnp.ones(n, bool))
        _, joins = self._join(index, groups, new_rows)
        return count(joins.is_real)

    def settings(self) -> Settings:
        return self.core.settings() | {"group_size": self.group_size, "max_open": self.max_open}

    def stores(self, state: GroupedState) -> Stores:
        return state.finished.stores | {"open": state.open_rows}

    def own_arrays(self, state: GroupedState) -> dict[str, Array]:
        return _saved_groups(state.groups) | {"lost_rows": state.lost_rows.words()}

    def member_array_specs(self) -> dict[str, ShapeDtypeStruct]:
        groups = jax.eval_shape(functools.partial(OpenGroups.empty, self.max_open))
        return _saved_groups(groups) | {"lost_rows": ShapeDtypeStruct((2, 2), jnp.uint32)}

    def assemble(self, index: Index, stores: Stores, own_arrays: dict[str, Array]) -> GroupedState:
        return GroupedState(
            finished=BufferState(stores["store"], stores["keys"], index),
            open_rows=stores["open"],
            groups=OpenGroups(*(own_arrays[f"open_{name}"] for name in OpenGroups._fields)),
            lost_rows=Count.of_words(own_arrays["lost_rows"]),
        )

    @property
    def fixed_shape(self) -> tuple[object, ...]:
        return *super().fixed_shape, self.group_size, self.max_open

    def resized(
        self, state: GroupedState, new_core: Core, key: Array | None
    ) -> tuple[GroupedState, Array]:
        state, num_invalid = super().resized(state, new_core, key)
        # The rest is copied, since either state may be donated later.
        rest = jax.tree.map(jnp.copy, (state.open_rows, state.groups, state.lost_rows))
        return GroupedState(state.finished, *rest), num_invalid


def drop_groups(group: ArrayLike) -> Change:
    """Checks the argument of `drop_groups`, and returns the change."""
    ids = checks.typed(group, np.dtype(np.int32), "group")
    if any(jnp.result_type(leaf) == jnp.bool_ for leaf in jax.tree.leaves(group)):
        raise ValueError("group is a mask, but must be one id or a list of ids.")
    if ids.ndim > 1:
        raise ValueError(f"group has shape {ids.shape}, but must be one id or a list of ids.")
    ids = ids.reshape(-1)
    mask = np.ones(len(ids), bool)  # `Stateful` may pad the ids.
    return Change(_drop_groups, None, (ids, mask), scope="wrapper")


def _drop_groups(
    engine: GroupedEngine, state: GroupedState, _: None, group: Array, mask: Array
) -> GroupedState:
    group, fits = checks.cast(group, jnp.int32)
    is_named = (state.groups.group[:, None] == group[None]) & (mask & fits)[None]
    leaving = is_named.any(axis=1)
    num_dropped = count(jnp.where(leaving, state.groups.size, 0))
    lost_rows = state.lost_rows + jnp.stack([num_dropped, 0])
    return dataclasses.replace(state, groups=state.groups.without(leaving), lost_rows=lost_rows)


def _saved_groups(groups: OpenGroups) -> dict[str, Any]:
    return {f"open_{name}": array for name, array in groups._asdict().items()}


def _offer_block(
    block_size: int, number: Any, carry: tuple[BufferState, Receipt], groups: _FinishedGroups
) -> tuple[BufferState, Receipt]:
    """Offers one block of the finished groups, and enters their outcomes in the rows' receipt."""
    state, receipt = carry
    block = _block_of(groups.joins, number, block_size=block_size)
    waiting_rows = groups.open_rows.read(block.member_slot)
    items = _gather_members(block.member_row, groups.new_rows, waiting_rows)
    rows = Rows(items, block.is_real, block.priority, block.version)
    state, outcomes = groups.core.offer(state, rows, groups.key)
    return state, _with_outcomes(receipt, outcomes, block.finishes)


@compiled("block_size")
def _count_blocks(joins: Joins, *, block_size: int) -> tuple[Array, Receipt]:
    """Returns how many blocks hold finished groups, and a receipt that accepts no row yet."""
    zeros = jnp.zeros_like(joins.finishes)
    num_blocks = ceil_div(count(joins.is_real), block_size)
    return num_blocks, make_receipt(zeros > 0, Ids(zeros, Count.of(zeros)))


@compiled("block_size")
def _block_of(joins: Joins, number: Array, *, block_size: int) -> Joins:
    """Returns the joins with only one block of the groups, which `finishes` numbers from 0."""
    first = number * block_size
    groups = first + iota(block_size)
    return joins._replace(
        finishes=joins.finishes - first,
        is_real=gather_fill(joins.is_real, groups),
        priority=gather_clip(joins.priority, groups),
        version=gather_clip(joins.version, groups),
        member_row=gather_clip(joins.member_row, groups),
        member_slot=gather_clip(joins.member_slot, groups),
    )


@compiled()
def _gather_members(member_row: Array, new_rows: PyTree, waiting_rows: PyTree) -> PyTree:
    """Returns [groups, group_size, ...] items: each member is a new row, or one that waited."""

    def choose(new: Array, waiting: Array) -> Array:
        is_new = jnp.expand_dims(member_row >= 0, range(2, waiting.ndim))
        return jnp.where(is_new, gather_clip(new, member_row), waiting)

    return jax.tree.map(choose, new_rows, waiting_rows)


@compiled()
def _with_outcomes(receipt: Receipt, outcomes: Receipt, finishes: Array) -> Receipt:
    """Returns the receipt, in which a row that finished one of these groups has its outcome."""
    is_in_block = (finishes >= 0) & (finishes < len(outcomes.accepted))

    def choose(old: Array, new: Array) -> Array:
        return jnp.where(is_in_block, gather_clip(new, finishes), old)

    return jax.tree.map(choose, receipt, outcomes)
