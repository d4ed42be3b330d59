"""The groups that still lack rows, and where each row that arrives belongs.

A group has one of `max_open` *seats*, and a seat has room for two groups. One that takes a seat
over gets the other half, so an add can write its new rows before it reads the old ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.jit import vary
from jaxreplay._backend.numbers import count, ranks

_OLDEST = 2**31 - 2

IsStale = Callable[[Array], Array]  # Of versions.


class NewRows(NamedTuple):
    """Each field is [n], or a scalar for one row."""

    real: Array  # bool
    group: Array  # int32
    priority: Array  # float32
    version: Array  # int32


class Seated(NamedTuple):
    """What became of a row."""

    seat: Array  # int32
    joined: Array  # bool; whether it became a member of a group
    rank: Array  # int32; how many members came before it
    finished: Array  # bool; whether it was the last
    priority: Array  # float32; of its group so far
    version: Array  # int32; likewise
    dropped: Array  # int32; the rows that were dropped on its arrival, which may be itself


class Joins(NamedTuple):
    """What became of n rows. They finished at most m groups, which are listed in that order."""

    slot: Array  # int32[n]; where a row waits for the rest of its group, or no slot
    finishes: Array  # int32[n]; the group that it finished, or -1
    dropped: Array  # int32[]; rows that will never be in a finished group
    real: Array  # bool[m]
    priority: Array  # float32[m]
    version: Array  # int32[m]
    row: Array  # int32[m, group_size]; which of the rows each member is, or -1 for an earlier one
    waited: Array  # int32[m, group_size]; the slot of an earlier one, or no slot


class OpenGroups(NamedTuple):
    """Each field is [max_open]. A free seat has zeros, but for its half."""

    group: Array  # int32; the caller's id
    size: Array  # int32
    age: Array  # int32; how many groups were opened after it
    priority: Array  # float32; the largest so far
    version: Array  # int32; the lowest so far
    half: Array  # bool

    @classmethod
    def empty(cls, max_open: int) -> "OpenGroups":
        dtypes = jnp.int32, jnp.int32, jnp.int32, jnp.float32, jnp.int32, bool
        return cls(*(jnp.zeros(max_open, dtype) for dtype in dtypes))

    def join(self, group_size: int, rows: NewRows, is_stale: IsStale) -> tuple["OpenGroups", Joins]:
        """Seats the real ones of n rows, one after the other."""
        n = len(rows.real)
        seats = len(self.size)

        # A group's *name* is the row that opened it, or n + its seat if an earlier call did.
        def arrive(carry: tuple[OpenGroups, Array], numbered: tuple[Array, NewRows]) -> tuple:
            groups, names = carry
            number, row = numbered
            groups, seated = groups._seat(group_size, row, is_stale)
            opened = seated.joined & (seated.rank == 0)
            names = jnp.where(opened & (iota(seats) == seated.seat), number, names)
            return (groups, names), (seated, peek(names, seated.seat))

        start = vary((self, n + iota(seats)), like=(self, rows))
        outcomes: tuple[Seated, Array]
        (new, names), outcomes = lax.scan(arrive, start, (iota(n), rows))
        seated, name = outcomes
        new = new._replace(half=self.half ^ (names < n))
        seat, joined, rank, finished = seated[:4]

        def slots(half: Array, seat: Array, rank: Array, where: Array) -> Array:
            slot = (2 * seat + peek(half, seat)) * group_size + rank
            return jnp.where(where, slot, 2 * seats * group_size)

        waits = joined & (peek(names, seat) == name) & (peek(new.size, seat) > 0)
        m = min(n, (n + seats * (group_size - 1)) // group_size)
        finishes = jnp.where(finished, ranks(finished), -1)
        last_row = put(jnp.zeros(m, jnp.int32), finishes, iota(n), unique=True)
        by_name = put(jnp.full(n + seats, -1, jnp.int32), jnp.where(finished, name, -1), finishes)
        member = jnp.where(joined, peek(by_name, name), -1), rank
        row = put(jnp.full((m, group_size), -1, jnp.int32), member, iota(n), unique=True)
        real = iota(m) < count(finished)
        earlier = real[:, None] & (row < 0)
        return new, Joins(
            slot=slots(new.half, seat, rank, waits),
            finishes=finishes,
            dropped=count(seated.dropped),
            real=real,
            priority=peek(seated.priority, last_row),
            version=peek(seated.version, last_row),
            row=row,
            waited=slots(self.half, peek(seat, last_row)[:, None], iota(group_size)[None], earlier),
        )

    def without(self, leaving: Array) -> "OpenGroups":
        """Returns the groups with the seats in bool[max_open] freed."""
        freed = jax.tree.map(lambda field: jnp.where(leaving, jnp.zeros_like(field), field), self)
        return freed._replace(half=self.half)

    def _seat(
        self, group_size: int, row: NewRows, is_stale: IsStale
    ) -> tuple["OpenGroups", Seated]:
        """Seats one row. A stale row never costs a fresh one, and the two never share a group."""
        taken = self.size > 0
        stale = taken & is_stale(self.version)
        same_id = taken & (self.group == row.group)

        # A new id gets a free seat, or else the oldest stale group's, or else the oldest group's.
        may_yield = stale | ~stale.any()
        claim = jnp.where(taken, jnp.where(may_yield, self.age, -1), _OLDEST + 1)
        seat = jnp.where(same_id.any(), same_id, claim).argmax().astype(jnp.int32)
        there = OpenGroups(*(peek(field, seat) for field in self))

        row_is_stale = is_stale(row.version)
        meets_fresh = (there.size > 0) & ~peek(stale, seat)
        turned_away = row.real & row_is_stale & meets_fresh
        joined = row.real & ~turned_away
        continues = same_id.any() & (peek(stale, seat) == row_is_stale)
        opens = joined & ~continues

        rank = jnp.where(continues, there.size, 0)
        group = OpenGroups(
            group=row.group,
            size=rank + 1,
            age=jnp.where(continues, there.age, 0),
            priority=jnp.where(continues, jnp.maximum(there.priority, row.priority), row.priority),
            version=jnp.where(continues, jnp.minimum(there.version, row.version), row.version),
            half=there.half,
        )
        finished = joined & (group.size == group_size)
        dropped = jnp.where(opens, there.size, turned_away.astype(jnp.int32))

        here = joined & (iota(len(taken)) == seat)
        aged = self._replace(age=jnp.minimum(self.age + (opens & taken), _OLDEST))
        groups = jax.tree.map(lambda new, old: jnp.where(here, new, old), group, aged)
        seated = Seated(seat, joined, rank, finished, group.priority, group.version, dropped)
        return groups.without(here & finished), seated
