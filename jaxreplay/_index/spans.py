"""Lists the steps of all environments that can be drawn: by number, or from either end in time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.cpu import settle
from jaxreplay._backend.indexing import iota, peek
from jaxreplay._backend.numbers import count
from jaxreplay._index.env_rings import EnvRings
from jaxreplay._index.step_rings import StepRings
from jaxreplay._index.table import SlotTable

_SPLIT = 4  # Parts into which each round of `_merge` cuts a block.


class Spans(NamedTuple):
    """For rings that list those steps."""

    rings: EnvRings

    @property
    def capacity(self) -> int:
        return self.rings.capacity

    @property
    def size(self) -> Array:
        return jnp.sum(self.rings.listing.steps, dtype=jnp.int32)

    def at(self, place: Array) -> Array:
        rings = self.rings
        stop, steps = rings.listing
        ends = jnp.cumsum(steps, dtype=jnp.int32)
        method = "compare_all" if len(ends) <= 128 else "scan"
        env = jnp.searchsorted(ends[:-1], place, side="right", method=method).astype(jnp.int32)
        entry = env * rings.length + (place + peek(stop - ends, env)) % rings.length
        return settle(rings.listed(entry))

    def end(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        rings = self.rings
        stop, steps = rings.listing

        def slot(env: Array, k: Array) -> Array:
            there = peek(steps, env)
            place = peek(stop, env) - (k + 1 if newest else there - k)
            entry = env * rings.length + place % rings.length
            return jnp.where(k < there, rings.listed(entry), self.capacity)

        return _merge(table, slot, rings.num_envs, n, newest)


class Scattered(NamedTuple):
    """For a period that starts anew in each episode. Numbering those steps costs O(capacity)."""

    rings: StepRings
    table: SlotTable

    @property
    def capacity(self) -> int:
        return self.table.capacity

    @property
    def size(self) -> Array:
        return count(self.table.read().live)

    def at(self, place: Array) -> Array:
        live = self.table.read().live
        return jnp.searchsorted(jnp.cumsum(live, dtype=jnp.int32), place, side="right")

    def end(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        if not newest:  # A step's clock leads only to earlier ones.
            return None
        rings = self.rings
        stop, steps = rings.span

        def previous(turn: Array, _: None) -> tuple[Array, Array]:
            turn -= 1 + rings.read(rings.at(turn - 1)).clock % rings.reach.period
            return turn, jnp.where(turn >= stop - steps, rings.at(turn), self.capacity)

        slots = lax.scan(previous, stop, length=min(n, rings.length))[1]

        def slot(env: Array, k: Array) -> Array:
            return jnp.where(k < len(slots), peek(slots, (k, env)), self.capacity)

        return _merge(table, slot, rings.num_envs, n, newest)


def _merge(
    table: SlotTable, slot_of: Callable[[Array, Array], Array], envs: int, n: int, newest: bool
) -> Array | None:
    """The first `n` slots by age, where `slot_of(env, k)` is the k-th of one environment.

    Cut each environment's list into blocks, and sort those by their first step. The first `n` steps
    then lie in the first `n / width + envs` blocks. So keep only those, and cut them finer.
    """
    if _SPLIT * n >= table.capacity:  # One sort of all slots is less work.
        return None
    env, start, width = iota(envs), jnp.zeros(envs, jnp.int32), 1
    while width < n:
        width *= _SPLIT
    while True:
        slot = slot_of(env, start)
        serial = table.read(slot).serial
        serial = serial if newest else serial - 1  # So that no slot, which reads as 0, is last.
        keys = (~serial.high, ~serial.low) if newest else (serial.high, serial.low)
        kept = min(n, n // width + envs)
        env, start, slot = (x[:kept] for x in lax.sort((*keys, env, start, slot), num_keys=2)[2:])
        if width == 1:
            return jnp.pad(slot, (0, n - len(slot)), constant_values=table.capacity)
        width //= _SPLIT
        env, start = jnp.repeat(env, _SPLIT), (start[:, None] + iota(_SPLIT)[None] * width).ravel()
