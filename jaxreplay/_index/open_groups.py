"""The groups that still lack rows, and where each row that arrives belongs.

An open group has one of `max_open` *bins*. A bin has slots for two groups, and a new group gets the
half that the last one did not use. So an add can write its new rows before it reads the old ones.
Row `rank` of a group waits in slot `(2 * bin + half) * group_size + rank`.

With groups of 2 and two empty bins, an add of four rows goes like this:

    row   group   bin   rank   outcome
    0     7       0     0      It opens a group, which row 2 finishes. So it need not wait.
    1     8       1     0      It opens a group, and waits in slot 6.
    2     7       0     1      It finishes a group of rows 0 and 2, which frees bin 0.
    3     9       0     0      It opens a group, and waits in slot 2.

If the next add has a row of group 8, that finishes a group of slot 6 and itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, scatter_drop
from jaxreplay._backend.jit import vary
from jaxreplay._backend.numbers import count, count_before

_MAX_AGE = 2**31 - 2

IsStale = Callable[[Array], Array]  # It is given versions.


class NewRows(NamedTuple):
    """The rows of an add. Each field is [n], or a scalar for one row."""

    is_real: Array  # bool; false for a row that is masked out or invalid.
    group: Array  # int32
    priority: Array  # float32
    version: Array  # int32


class Assignment(NamedTuple):
    """What became of one row."""

    bin: Array  # int32
    joined: Array  # bool; whether it became a member of a group.
    rank: Array  # int32; how many members came before it.
    finished: Array  # bool; whether it was the last member.
    priority: Array  # float32; that of its group so far.
    version: Array  # int32; likewise.
    num_dropped: Array  # int32; the rows that were dropped on its arrival, which may be itself.


class Joins(NamedTuple):
    """What became of n rows. They finished at most m groups, which are listed in that order."""

    slot: Array  # int32[n]; where a row waits for the rest of its group, or `no_slot`.
    finishes: Array  # int32[n]; the number of the group that a row finished, or `NO_INDEX`.
    num_dropped: Array  # int32[]; the rows that will never be in a finished group.
    is_real: Array  # bool[m]; whether so many groups were finished.
    priority: Array  # float32[m]
    version: Array  # int32[m]
    member_row: Array  # int32[m, group_size]; the row of each member, or `NO_INDEX` if it waited.
    member_slot: Array  # int32[m, group_size]; the slot of each member that waited, or `no_slot`.


class OpenGroups(NamedTuple):
    """The bins. Each field is [max_open], and zero in a free bin, except for its half.

    Checkpoints hold these fields by name.
    """

    group: Array  # int32; the caller's id.
    size: Array  # int32
    age: Array  # int32; how many groups were opened after this one.
    priority: Array  # float32; the largest so far.
    version: Array  # int32; the lowest so far.
    half: Array  # bool

    @classmethod
    def empty(cls, max_open: int) -> "OpenGroups":
        dtypes = jnp.int32, jnp.int32, jnp.int32, jnp.float32, jnp.int32, bool
        return cls(*(jnp.zeros(max_open, dtype) for dtype in dtypes))

    def join(self, group_size: int, rows: NewRows, is_stale: IsStale) -> tuple["OpenGroups", Joins]:
        """Puts the real rows in their groups, one after the other."""
        n = len(rows.is_real)
        num_bins = len(self.size)
        no_slot = 2 * num_bins * group_size

        def slot_in(half: Array, bin: Array, rank: Array, where: Array) -> Array:
            slot = (2 * bin + gather_clip(half, bin)) * group_size + rank
            return jnp.where(where, slot, no_slot)

        groups, bin_label, assigned, row_label = self._assign_all(group_size, rows, is_stale)
        was_opened_now = bin_label < n
        groups = groups._replace(half=self.half ^ was_opened_now)

        # A row must wait if its group is still in its bin at the end.
        is_in_own_bin = assigned.joined & (gather_clip(bin_label, assigned.bin) == row_label)
        waits = is_in_own_bin & (gather_clip(groups.size, assigned.bin) > 0)

        # Number the finished groups.
        max_finished = min(n, (n + num_bins * (group_size - 1)) // group_size)
        finishes = jnp.where(assigned.finished, count_before(assigned.finished), NO_INDEX)
        last_row = scatter_drop(jnp.zeros(max_finished, jnp.int32), finishes, iota(n), unique=True)
        number_by_label = jnp.full(n + num_bins, NO_INDEX, jnp.int32)
        finished_label = jnp.where(assigned.finished, row_label, NO_INDEX)
        number_by_label = scatter_drop(number_by_label, finished_label, finishes)

        # List their members: rows of this add, and the rows that waited for them.
        number = jnp.where(assigned.joined, gather_clip(number_by_label, row_label), NO_INDEX)
        member_row = jnp.full((max_finished, group_size), NO_INDEX, jnp.int32)
        member_row = scatter_drop(member_row, (number, assigned.rank), iota(n), unique=True)
        is_real = iota(max_finished) < count(assigned.finished)
        has_waited = is_real[:, None] & (member_row < 0)
        finished_bin = gather_clip(assigned.bin, last_row)[:, None]

        return groups, Joins(
            slot=slot_in(groups.half, assigned.bin, assigned.rank, waits),
            finishes=finishes,
            num_dropped=count(assigned.num_dropped),
            is_real=is_real,
            priority=gather_clip(assigned.priority, last_row),
            version=gather_clip(assigned.version, last_row),
            member_row=member_row,
            member_slot=slot_in(self.half, finished_bin, iota(group_size)[None], has_waited),
        )

    def without(self, leaving: Array) -> "OpenGroups":
        """Returns the groups with the bins freed that bool[max_open] marks."""
        freed = jax.tree.map(lambda field: jnp.where(leaving, jnp.zeros_like(field), field), self)
        return freed._replace(half=self.half)

    def _assign_all(
        self, group_size: int, rows: NewRows, is_stale: IsStale
    ) -> tuple["OpenGroups", Array, Assignment, Array]:
        """Returns the groups and each bin's label, then each row's assignment and its label.

        Ids and bins are both reused, so a *label* tells groups apart. It is the row that opened the
        group, or n plus its bin if an earlier add did.
        """
        n = len(rows.is_real)
        num_bins = len(self.size)

        def assign_one(
            carry: tuple[OpenGroups, Array], numbered_row: tuple[Array, NewRows]
        ) -> tuple[tuple[OpenGroups, Array], tuple[Assignment, Array]]:
            groups, bin_label = carry
            number, row = numbered_row
            groups, assigned = groups._assign(group_size, row, is_stale)
            opens = assigned.joined & (assigned.rank == 0)
            bin_label = jnp.where(opens & (iota(num_bins) == assigned.bin), number, bin_label)
            return (groups, bin_label), (assigned, gather_clip(bin_label, assigned.bin))

        start = vary((self, n + iota(num_bins)), like=(self, rows))
        (groups, bin_label), (assigned, row_label) = lax.scan(assign_one, start, (iota(n), rows))
        return groups, bin_label, assigned, row_label

    def _assign(
        self, group_size: int, row: NewRows, is_stale: IsStale
    ) -> tuple["OpenGroups", Assignment]:
        """Assigns one row. A stale row never costs a fresh one, and the two never share a group."""
        is_taken = self.size > 0
        bin_is_stale = is_taken & is_stale(self.version)
        has_same_id = is_taken & (self.group == row.group)

        # A new id gets a free bin, or else the oldest stale group's, or else the oldest group's.
        may_be_dropped = bin_is_stale | ~bin_is_stale.any()
        preference = jnp.where(is_taken, jnp.where(may_be_dropped, self.age, -1), _MAX_AGE + 1)
        is_known_id = has_same_id.any()
        bin = jnp.where(is_known_id, has_same_id, preference).argmax().astype(jnp.int32)
        old = OpenGroups(*(gather_clip(field, bin) for field in self))

        row_is_stale = is_stale(row.version)
        old_is_stale = gather_clip(bin_is_stale, bin)
        old_is_fresh = (old.size > 0) & ~old_is_stale
        is_refused = row.is_real & row_is_stale & old_is_fresh
        joined = row.is_real & ~is_refused
        continues = is_known_id & (old_is_stale == row_is_stale)
        opens = joined & ~continues

        rank = jnp.where(continues, old.size, 0)
        new = OpenGroups(
            group=row.group,
            size=rank + 1,
            age=jnp.where(continues, old.age, 0),
            priority=jnp.where(continues, jnp.maximum(old.priority, row.priority), row.priority),
            version=jnp.where(continues, jnp.minimum(old.version, row.version), row.version),
            half=old.half,
        )
        finished = joined & (new.size == group_size)
        num_dropped = jnp.where(opens, old.size, is_refused.astype(jnp.int32))

        is_written = joined & (iota(len(is_taken)) == bin)
        aged = self._replace(age=jnp.minimum(self.age + (opens & is_taken), _MAX_AGE))
        groups = jax.tree.map(lambda one, others: jnp.where(is_written, one, others), new, aged)
        assigned = Assignment(bin, joined, rank, finished, new.priority, new.version, num_dropped)
        return groups.without(is_written & finished), assigned
