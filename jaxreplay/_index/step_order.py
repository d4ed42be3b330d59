"""Lists the drawable steps of all environments: by number, or from either end in time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.barriers import materialize_on_cpu
from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._backend.numbers import count
from jaxreplay._index.env_rings import EnvRings
from jaxreplay._index.step_rings import StepRings
from jaxreplay._index.table import SlotTable

_SPLIT = 4  # Each round of `_merge_by_age` cuts a block into so many parts.
_FEW_ENVS = 128  # So many are quicker to compare with than to bisect.

KthSlot = Callable[[Array, Array], Array]  # It maps (env, k) to a slot, or to `no_slot`.


class ListedSteps(NamedTuple):
    """The `Order` of rings whose listing has exactly the drawable steps."""

    rings: EnvRings

    @property
    def no_slot(self) -> int:
        return self.rings.no_slot

    @property
    def size(self) -> Array:
        return jnp.sum(self.rings.listing.size, dtype=jnp.int32)

    def slot_at(self, number: Array) -> Array:
        rings = self.rings
        listing = rings.listing
        env_ends = jnp.cumsum(listing.size, dtype=jnp.int32)
        method = "compare_all" if rings.num_envs <= _FEW_ENVS else "scan"
        env = jnp.searchsorted(env_ends[:-1], number, side="right", method=method).astype(jnp.int32)
        first_position = env * rings.length
        ring_index = number + gather_clip(listing.stop - env_ends, env)
        return materialize_on_cpu(rings.listed_slot(first_position + ring_index % rings.length))

    def end_slots(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        rings = self.rings
        listing = rings.listing

        def kth_slot(env: Array, k: Array) -> Array:
            size = gather_clip(listing.size, env)
            stop = gather_clip(listing.stop, env)
            ring_index = stop - (k + 1 if newest else size - k)
            position = env * rings.length + ring_index % rings.length
            return jnp.where(k < size, rings.listed_slot(position), self.no_slot)

        return _merge_by_age(table, kth_slot, rings.num_envs, n, newest)


class PeriodicSteps(NamedTuple):
    """The `Order` of rings whose period starts anew in each episode. Numbering is O(capacity)."""

    rings: StepRings
    table: SlotTable

    @property
    def no_slot(self) -> int:
        return self.table.no_slot

    @property
    def size(self) -> Array:
        return count(self.table.read().drawable)

    def slot_at(self, number: Array) -> Array:
        num_drawable_so_far = jnp.cumsum(self.table.read().drawable, dtype=jnp.int32)
        return jnp.searchsorted(num_drawable_so_far, number, side="right")

    def end_slots(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        if not newest:  # A step's `episode_step` leads only to earlier ones.
            return None
        rings = self.rings
        stop, size = rings.drawable_range()

        def previous_start(offset: Array, _: None) -> tuple[Array, Array]:
            previous = rings.read(rings.slot_at(offset - 1))
            offset -= 1 + previous.episode_step % rings.window.period
            is_drawable = offset >= stop - size
            return offset, jnp.where(is_drawable, rings.slot_at(offset), self.no_slot)

        _, newest_first = lax.scan(previous_start, stop, length=min(n, rings.length))

        def kth_slot(env: Array, k: Array) -> Array:
            return jnp.where(
                k < len(newest_first), gather_clip(newest_first, (k, env)), self.no_slot
            )

        return _merge_by_age(table, kth_slot, rings.num_envs, n, newest)


def _merge_by_age(
    table: SlotTable, kth_slot: KthSlot, num_envs: int, n: int, newest: bool
) -> Array | None:
    """Returns the first `n` slots of all environments' lists, or None if a full sort is less work.

    It cuts each environment's list into blocks, and sorts those by their first step. The first `n`
    steps then lie in the first `n / block_size + num_envs` blocks. So it keeps only those, and cuts
    them finer.
    """
    if _SPLIT * n >= table.capacity:
        return None
    block_size = 1
    while block_size < n:
        block_size *= _SPLIT

    # A block is an environment, and the position in its list at which the block starts.
    env = iota(num_envs)
    start = jnp.zeros(num_envs, jnp.int32)
    while True:
        slot = kth_slot(env, start)
        keys = _age_keys(table, slot, newest)
        num_kept = min(n, n // block_size + num_envs)
        by_age = lax.sort((*keys, env, start, slot), num_keys=2)
        env, start, slot = (values[:num_kept] for values in by_age[2:])
        if block_size == 1:
            return jnp.pad(slot, (0, n - len(slot)), constant_values=table.no_slot)
        block_size //= _SPLIT
        env = jnp.repeat(env, _SPLIT)
        start = (start[:, None] + iota(_SPLIT)[None] * block_size).ravel()


def _age_keys(table: SlotTable, slot: Array, newest: bool) -> tuple[Array, Array]:
    """Returns keys that sort slots from the newest or oldest on. `no_slot` is last either way."""
    serial = table.read(slot).serial
    if newest:
        return ~serial.high, ~serial.low
    serial = serial - 1  # That of `no_slot` is 0, and wraps around to the largest.
    return serial.high, serial.low
