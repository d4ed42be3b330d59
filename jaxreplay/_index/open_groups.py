"""The groups that still lack rows, and where each row that arrives belongs.

A group has one of `max_open` *seats*, and a seat has room for two groups. One that takes a seat
over gets the other half, so an add can write its new rows before it reads the old ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.numbers import count, ranks

_OLDEST = 2**31 - 2


class Joins(NamedTuple):
    """What became of n rows. They finished at most m groups, which are listed in that order."""

    slot: Array  # int32[n]; where a row waits for the rest of its group, or no slot
    finishes: Array  # int32[n]; the group that it finished, or -1
    dropped: Array  # int32[]; rows of the groups that had to make room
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

    def join(
        self, group_size: int, real: Array, group: Array, priority: Array, version: Array
    ) -> tuple["OpenGroups", Joins]:
        """Seats the `real` ones of n rows, one after the other."""
        n, seats = len(real), len(self.size)

        # A group's *name* is the row that opened it, or n + its seat if an earlier call did.
        def arrive(carry: tuple[OpenGroups, Array], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
            (old, names), (i, real, group, priority, version) = carry, row
            match = (old.size > 0) & (old.group == group)
            known = match.any()
            seat = jnp.where(known, match, jnp.where(old.size > 0, old.age, _OLDEST + 1)).argmax()
            there = OpenGroups(*(peek(field, seat) for field in old))
            rank, opens = jnp.where(known, there.size, 0), real & ~known
            priority = jnp.where(known, jnp.maximum(there.priority, priority), priority)
            version = jnp.where(known, jnp.minimum(there.version, version), version)
            done, here = real & (rank + 1 == group_size), real & (iota(seats) == seat)
            old = old._replace(age=jnp.minimum(old.age + (opens & (old.size > 0)), _OLDEST))
            values = group, rank + 1, jnp.where(known, there.age, 0), priority, version
            fields = (
                jnp.where(here, jnp.where(done, 0, value), field)
                for value, field in zip(values, old, strict=False)
            )
            names = jnp.where(here & opens, i, names)
            facts = seat.astype(jnp.int32), rank, peek(names, seat), done, priority, version
            new = OpenGroups._make((*fields, old.half))
            return (new, names), (*facts, jnp.where(opens, there.size, 0))

        rows = iota(n), real, group, priority, version
        (new, names), facts = lax.scan(arrive, (self, n + iota(seats)), rows)
        seat, rank, name, done, priority, version, dropped = facts
        new = new._replace(half=self.half ^ (names < n))

        def slots(half: Array, seat: Array, rank: Array, where: Array) -> Array:
            slot = (2 * seat + peek(half, seat)) * group_size + rank
            return jnp.where(where, slot, 2 * seats * group_size)

        waits = real & (peek(names, seat) == name) & (peek(new.size, seat) > 0)
        m = min(n, (n + seats * (group_size - 1)) // group_size)
        finishes = jnp.where(done, ranks(done), -1)
        last = put(jnp.zeros(m, jnp.int32), finishes, iota(n), unique=True)
        number = put(jnp.full(n + seats, -1, jnp.int32), jnp.where(done, name, -1), finishes)
        at = jnp.where(real, peek(number, name), -1), rank
        row = put(jnp.full((m, group_size), -1, jnp.int32), at, iota(n), unique=True)
        finished = iota(m) < count(done)
        earlier = finished[:, None] & (row < 0)
        return new, Joins(
            slot=slots(new.half, seat, rank, waits),
            finishes=finishes,
            dropped=count(dropped),
            real=finished,
            priority=peek(priority, last),
            version=peek(version, last),
            row=row,
            waited=slots(self.half, peek(seat, last)[:, None], iota(group_size)[None], earlier),
        )
