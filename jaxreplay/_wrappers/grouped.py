"""A buffer of whole groups, whose rows arrive one by one."""

from dataclasses import KW_ONLY, dataclass, field

from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._base.stats import GroupedStats
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.replay import (
    SupportsPop,
    check_and_offer,
    checked_engine,
)
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._wrappers.grouped_engine import GroupedEngine, GroupedState, drop_groups


@named_scopes
@pytree_dataclass
@dataclass(frozen=True)
class Grouped(SupportsPop[GroupedState]):
    """Collects rows into groups, such as a prompt's rollouts. Each group is one item of `buffer`.

    So a group is sampled, evicted and goes stale as a whole. A batch's fields are [n, group_size,
    ...], with rows in order of arrival. A group has the lowest version and the highest priority of
    its rows. `init` and `add` take rows; in every other method, an item is a group.

    Args:
        max_open: The maximum number of unfinished groups. Beyond it, the oldest stale one is
            dropped, or if none is stale, the oldest.

    >>> buffer = jxr.Grouped(jxr.fifo(4), 2, max_open=8)
    >>> state = buffer.add(buffer.init(0), jnp.array([10, 20, 21]), group=[1, 2, 2])
    >>> buffer.contents(state).trim().data.tolist(), int(buffer.stats(state).open_rows)
    ([[20, 21]], 1)
    """

    buffer: Buffer
    group_size: int = field(metadata=STATIC)
    _: KW_ONLY
    max_open: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        checks.part("buffer", self.buffer, Buffer, "jxr.fifo(1000)")
        max_open_rows = checks.MAX_CAPACITY // 2  # Each open group has slots for two.
        group_size = checks.whole_number("group_size", self.group_size, most=max_open_rows)
        max_open = checks.whole_number("max_open", self.max_open, most=max_open_rows // group_size)
        vars(self).update(group_size=group_size, max_open=max_open)

    @property
    def capacity(self) -> int:
        """The maximum number of finished groups."""
        return self.buffer.capacity

    def add(  # type: ignore[override]
        self,
        state: GroupedState,
        items: PyTree,
        *,
        group: ArrayLike,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> GroupedState:
        """Returns the state with one row or a batch added. Groups may be interleaved.

        `group` is the group's id: a scalar or int32[batch]. Reusing the id of a finished or dropped
        group opens a new one. A row with an invalid value joins no group. Where a stale row and a
        fresh group meet, or a fresh row and a stale group, the stale side is dropped. The other
        arguments are those of `Buffer.add`.
        """
        rows = Rows(items, mask, priority, version, route=group)
        state, _ = check_and_offer(self._engine, state, rows, key)
        return state

    def offer(  # type: ignore[override]
        self,
        state: GroupedState,
        items: PyTree,
        *,
        group: ArrayLike,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[GroupedState, Receipt]:
        """Like `add`, but returns `(state, receipt)`. A group's last row has its outcome and id."""
        rows = Rows(items, mask, priority, version, route=group)
        return check_and_offer(self._engine, state, rows, key)

    def drop_groups(self, state: GroupedState, group: ArrayLike) -> GroupedState:
        """Returns the state without the unfinished groups that have the ids in `group`.

        Call it when a rollout has failed, so that the rows which it leaves behind do not join the
        next group of that id. They count as `dropped_rows`. Other ids are ignored.
        """
        return checked_engine(self, state).change(state, drop_groups(group))

    def stats(self, state: GroupedState) -> GroupedStats:
        """Returns `Stats` in groups, plus `open_rows`, `dropped_rows` and `invalid_rows`."""
        return checked_engine(self, state).stats(state)

    @property
    def _engine(self) -> GroupedEngine:
        return GroupedEngine(self.buffer._core, self.group_size, self.max_open)
