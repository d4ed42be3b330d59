"""What the cores of `TrajectoryBuffer` and `SequenceBuffer` share: a ring for each environment.

An add first appends to the rings. Then `enter_steps` brings the slot table into line with them, in
which a step is *hidden* for as long as it cannot be drawn.
"""

import abc
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.barriers import materialize_together_off_cpu
from jaxreplay._backend.indexing import iota
from jaxreplay._backend.numbers import count, count_before
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids, Receipt, make_receipt
from jaxreplay._base.checks import Shape
from jaxreplay._base.items import ShapePattern, checked_items
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.rows import Rows, ValidatedRows, check_per_row
from jaxreplay._buffers.state import Index, Snapshot, State
from jaxreplay._common.pytrees import STATIC
from jaxreplay._index.entries import Entries
from jaxreplay._index.env_rings import EnvRings, WindowSpec
from jaxreplay._index.table import SlotTable

S = TypeVar("S", bound=State)
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class EnvCore(Core[S]):
    num_envs: int = field(metadata=STATIC)

    route_keyword = "env"
    rows_name: ClassVar[str]  # What the public `add` calls its rows.

    @property
    @abc.abstractmethod
    def window(self) -> WindowSpec:
        """The steps that must be stored around a step before it can be drawn."""

    @abc.abstractmethod
    def end_episodes(self, index: Index, mask: Array) -> Index:
        """Returns the index with the streams of the environments in bool[envs] cut."""

    @abc.abstractmethod
    def rings_of(self, snapshot: Snapshot) -> EnvRings:
        """Returns the rings whose `ring_snapshot` this has."""

    # Adding.

    def check_rows(self, state: S, rows: Rows) -> tuple[Rows, Shape]:
        # A `Sharded` passes its stack of states, and takes the environments of all its shards.
        *shards, _, num_envs = state.index.ring.extent.shape
        if shards:
            num_envs *= shards[0]
        allowed: list[ShapePattern] = [(num_envs,), ("time", num_envs)]
        if rows.route is not None:
            allowed = [(), ("time",)]
        elif num_envs == 1 and not shards:
            allowed.append(())
        items, shape = checked_items(
            rows.items, state.item_spec, self.rows_name, batch_shapes=allowed
        )
        rows = check_per_row(rows._replace(items=items), shape, self.sampler, self.rules.overflow)
        if rows.route is not None:
            env = checks.envs(rows.route, shape, num_envs, where=rows.mask)
            return rows._replace(route=env), shape
        has_time_axis = len(shape) == 2  # Only that axis can be padded.
        return rows, shape if has_time_axis else ()

    def enter_steps(
        self,
        index: Index,
        new_rings: EnvRings,
        slot: Array,
        rows: ValidatedRows,
        *,
        has_priority: bool,
    ) -> tuple[Index, Receipt]:
        """Returns the index after an append that gave `new_rings` and int32[time, envs] slots.

        Args:
            has_priority: Whether the caller gave priorities, which may raise the default.
        """
        accepted = rows.usable
        serial = index.table.counter("added") + (count_before(accepted) + 1)
        entries = Entries(serial, rows.priority, rows.version, hidden=~accepted)
        entries = jax.tree.map(new_rings.by_time, entries)
        table = self.update_table(index.table, index.ring, new_rings, slot, entries)
        if has_priority:
            table = table.update_max_priority(rows.priority, accepted)
        num_added = count(accepted)
        growth = count(new_rings.sizes - index.ring.sizes)
        table = table.increment(
            added=num_added, displaced=num_added - growth, refused_invalid=rows.num_invalid
        )
        # A row that a later one has displaced has `no_slot`, which in a wrapper is the next
        # member's first slot. In any slot of this buffer, its serial number matches nothing.
        own_slot = jnp.minimum(slot.ravel(), self.capacity - 1)
        receipt = make_receipt(accepted, Ids(own_slot, serial))
        return index.replace(table=table, ring=new_rings), receipt

    def update_table(
        self, table: SlotTable, old: EnvRings, new: EnvRings, new_slot: Array, new_entries: Entries
    ) -> SlotTable:
        """Writes the new steps' entries, and updates the old steps that the append has changed.

        Those were overwritten, have lost their history, or now have a complete window.
        """
        old_steps = self._read_old_steps(table, old, new, new_slot)
        # With few environments, a GPU would read them within the write, and so copy the entries.
        old_steps = materialize_together_off_cpu(old_steps)
        slot, entries = concatenate_rows((new_slot, new_entries), old_steps)
        drawable = new.is_drawable(slot)
        priority = self.window_priorities(new, slot, entries.priority, drawable, new_entries)
        return self.write_changed(table, slot, entries._replace(priority=priority), drawable)

    def _read_old_steps(
        self, table: SlotTable, old: EnvRings, new: EnvRings, new_slot: Array
    ) -> tuple[Array, Entries]:
        """Returns the slots of the old steps that may have changed, and their entries.

        A step that has left has an empty entry. If a new step has its slot, it is left out.
        """
        slot = old.slot_at(old.offsets_to_revise(time=len(new_slot)))
        num_kept = (new.sizes - count(new_slot < self.no_slot, axis=0))[None]
        offset = new.offset_of(slot)
        is_kept = offset < num_kept
        is_free = offset >= new.sizes[None]
        slot = jnp.where(is_kept | is_free, slot, self.no_slot)
        entries = table.read(jnp.where(is_kept, slot, self.no_slot))
        return slot, entries._replace(uses=None)

    def window_priorities(
        self, rings: EnvRings, slot: Array, own: Array, drawable: Array, added: Entries
    ) -> Array:
        """Returns the priorities to write to the slots of an add. By default each keeps its own."""
        return own

    def write_changed(
        self, table: SlotTable, slot: Array, entries: Entries, drawable: Array
    ) -> SlotTable:
        """Writes the entries that are new or empty, or whose step stops or starts being drawable.

        So an old step keeps its weight and its uses for as long as it can be drawn.
        """
        hidden = entries.stored & ~drawable
        is_old = entries.stored & (entries.serial <= table.counter("added"))
        is_unchanged = is_old & (hidden == entries.hidden)
        slot = jnp.where(is_unchanged, self.no_slot, slot)
        slot, entries = jax.tree.map(jnp.ravel, (slot, entries._replace(hidden=hidden)))
        return table.write(self.tree_specs, slot, entries)

    # The state.

    def state_mismatch(self, state: S) -> bool:
        rings = state.index.ring
        return rings.num_envs != self.num_envs or rings.window != self.window

    def restore_ring(self, snapshot: Snapshot, entries: Entries) -> tuple[EnvRings, Entries]:
        rings = self.rings_of(snapshot)
        every_slot = iota(self.capacity).reshape(self.num_envs, -1).T  # [length, envs]
        drawable = rings.is_drawable(every_slot).T.ravel()
        return rings, entries._replace(hidden=entries.stored & ~drawable)

    @property
    def fixed_shape(self) -> tuple[object, ...]:
        return *super().fixed_shape, self.window

    # For `Stateful`.

    def step_shape(self, rows: Rows) -> Shape:
        return (self.num_envs,) if rows.route is None else ()

    def stays_sampleable(self) -> bool:
        # A full ring must have room for more than the steps that lack their history or their end.
        # A step takes up to two observations.
        window = self.window
        if window.after is None:
            return False
        max_hidden = 2 * (window.before + window.after + window.period + 2)
        return self.capacity // self.num_envs > max_hidden and super().stays_sampleable()


def concatenate_rows(*parts: T) -> T:
    """Returns pytrees of one structure joined along their first axis."""
    return jax.tree.map(lambda *fields: jnp.concatenate(fields), *parts)
