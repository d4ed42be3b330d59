"""What the engines of `TrajectoryBuffer` and `SequenceBuffer` share: per-environment rings."""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.cpu import pin_off_cpu
from jaxreplay._backend.numbers import count, ranks
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids, Receipt, receipt_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import STATIC, PyTree
from jaxreplay._index.env_rings import EnvRings, Reach
from jaxreplay._index.table import Entries, SlotTable
from jaxreplay._parts.part import Part


@dataclass(frozen=True, repr=False)
class EnvCore(Core):
    num_envs: int = field(metadata=STATIC)

    rows_name: ClassVar[str]  # What `add` calls them.

    @property
    @abc.abstractmethod
    def reach(self) -> Reach: ...

    @abc.abstractmethod
    def end_episodes(self, index: Index, mask: Array) -> Index:
        """Cuts the streams of the environments in bool[envs]."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.own_sampler,)

    @property
    def step_shape(self) -> tuple[int, ...]:
        return (self.num_envs,)

    @property
    def can_stage_adds(self) -> bool:
        return True

    def stays_sampleable(self) -> bool:
        # A full ring must have room for more than the steps that lack their history or their end.
        # A step takes up to two observations.
        reach = self.reach
        if reach.after is None:
            return False
        unsampleable = 2 * (reach.before + reach.after + reach.period + 2)
        return self.capacity // self.num_envs > unsampleable and super().stays_sampleable()

    def misfit(self, state: Any) -> bool:
        return (state.index.ring.num_envs, state.index.ring.reach) != (self.num_envs, self.reach)

    def rows(self, state: Any, items: PyTree, **per_row: Any) -> tuple[Rows, tuple[int, ...]]:
        *shards, _, envs = state.index.ring.extent.shape
        envs *= shards[0] if shards else 1
        leads: list[checks.Lead] = [(envs,), ("time", envs), *[()] * (envs == 1 and not shards)]
        items, lead = checks.item_rows(items, state.like, self.rows_name, leads=leads)
        return self.per_row(items, lead, **per_row), lead if len(lead) == 2 else ()

    def by_time(self, field: Array) -> Array:
        return field.reshape(len(field) // self.num_envs, self.num_envs, *field.shape[1:])

    def enter(
        self, index: Index, rings: Any, slot: Array, rows: Rows, good: Array, *, scored: bool
    ) -> tuple[Index, Receipt]:
        """Has the table follow an append of vetted rows, which gave these rings and slots."""
        accepted = rows.mask & good
        serial = index.table.added + (ranks(accepted) + 1)
        entries = jax.tree.map(
            self.by_time, Entries(serial, rows.priority, rows.version, ~accepted)
        )
        table = self.follow(index.table, index.ring, rings, slot, entries)
        table = (table.saw(rows.priority, accepted) if scored else table).tally(
            added=count(accepted),
            displaced=count(accepted) - count(rings.sizes - index.ring.sizes),
            refused_invalid=count(rows.mask & ~good),
        )
        return index.having(table=table, ring=rings), receipt_of(
            accepted, Ids(slot.ravel(), serial)
        )

    def follow(
        self, table: SlotTable, old: Any, new: Any, slot: Array, entries: Entries
    ) -> SlotTable:
        """Enters new steps, and revises the old ones that have left, been orphaned, or ripened."""
        revised = self.revised(table, old, new, slot, old.unsettled(len(slot)))
        revised = pin_off_cpu(revised) if self.windowed else revised
        slot, changed = joined((slot, entries._replace(uses=None)), revised)
        drawable = new.drawable(slot)
        priority = self.window_priorities(new, slot, changed.priority, drawable, added=entries)
        return self.write(table, slot, changed._replace(priority=priority), drawable)

    def window_priorities(
        self, rings: EnvRings, slot: Array, own: Array, drawable: Array, *, added: Entries
    ) -> Array:
        """Returns the priorities to write to the slots of an add. By default each keeps its own."""
        return own

    def revised(
        self, table: SlotTable, old: EnvRings, new: EnvRings, added: Array, turn: Array
    ) -> tuple[Array, Entries]:
        """The slots of some old turns, less those that were filled anew; and their entries."""
        slot, first_new = old.at(turn), (new.sizes - count(added < self.capacity, axis=0))[None]
        turn = new.turn_of(slot)
        slot = jnp.where((turn < first_new) | (turn >= new.sizes[None]), slot, self.capacity)
        return slot, table.read(jnp.where(turn < first_new, slot, self.capacity))._replace(
            uses=None
        )

    def write(self, table: SlotTable, slot: Array, entries: Entries, drawable: Array) -> SlotTable:
        hidden = entries.stored & ~drawable
        # An old step keeps its weight and its uses for as long as it can be drawn.
        same = entries.stored & (entries.serial <= table.added) & (hidden == entries.hidden)
        slot, entries = jnp.where(same, self.capacity, slot), entries._replace(hidden=hidden)
        return table.write(self.specs, *jax.tree.map(jnp.ravel, (slot, entries)))


def joined(*parts: PyTree) -> PyTree:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
