"""The engine of `TrajectoryBuffer`."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.cpu import pin
from jaxreplay._backend.jit import compiled, largest_of_all
from jaxreplay._backend.numbers import count, flush, ranks
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids, Receipt, receipt_of
from jaxreplay._base.pytrees import PyTree, description
from jaxreplay._base.records import Step
from jaxreplay._base.stats import TrajectoryStats
from jaxreplay._buffers.core import Core, operation
from jaxreplay._buffers.engine import Rows
from jaxreplay._buffers.state import Index, TrajectoryState
from jaxreplay._index.env_rings import Arrival, EnvRings, Reach, Spans, carry
from jaxreplay._index.table import Entries, SlotTable
from jaxreplay._index.tree import Draw
from jaxreplay._parts import views
from jaxreplay._parts.cursor import Reads
from jaxreplay._parts.part import Part, traits
from jaxreplay._parts.samplers import Evenly, Order, Sampler
from jaxreplay._storage.storage import Storage

_BLOCK = 16  # Steps of each ring that are made drawable at a time, when a whole episode waited.


@description("capacity", "num_envs")
@dataclass(frozen=True, repr=False)
class TrajectoryCore(Core):
    num_envs: int
    view: views.View

    kind = "TrajectoryBuffer"
    state_type = TrajectoryState
    fixed = "capacity, num_envs, sampler or the sizes of its view"

    @property
    def reach(self) -> Reach:
        return views.reach_of(self.view)

    @property
    def own_sampler(self) -> Sampler:
        return Evenly() if traits(self.sampler).uniform and self.reach.period > 1 else self.sampler

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.own_sampler,)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "num_envs": self.num_envs,
            "view": dataclasses.asdict(self.reach),
        }

    def misfit(self, state: TrajectoryState) -> bool:
        return (state.index.ring.num_envs, state.index.ring.reach) != (self.num_envs, self.reach)

    def order(self, index: Index) -> Order:
        return Spans(index.ring) if self.reach.period == 1 else _Scattered(index.table)

    def plan(self, index: Index, draw: Draw, key: Array | None) -> Reads:
        return views.plan(self.view, index.ring, draw, key)

    def read(self, state: TrajectoryState, plan: Reads) -> PyTree:
        return views.show(self.view, plan.from_storage(state.store, state.obs))

    def rows(
        self, state: TrajectoryState, items: Step, **per_row: Any
    ) -> tuple[Rows, tuple[int, ...]]:
        extent = state.index.ring.extent
        envs, alone = extent.size // 2, extent.shape == (2, 1)  # Of all shards, if sharded.
        leads: list[checks.Lead] = [(envs,), ("time", envs), *[()] * alone]
        items, lead = checks.item_rows(items, state.like, "steps", leads=leads)
        return self.per_row(items, lead, **per_row), lead if len(lead) == 2 else ()

    # Operations.

    def init(self, spec: Step, storage: type[Storage]) -> TrajectoryState:
        if not isinstance(spec, Step):
            kind = "single array" if isinstance(spec, jax.ShapeDtypeStruct) else type(spec).__name__
            raise ValueError(f"example must be a jxr.Step, but is a {kind}.")
        obs, next_obs = (jax.tree.map(np.shape, each) for each in (spec.obs, spec.next_obs))
        if obs != next_obs or not jax.tree.leaves(spec.obs):
            raise ValueError(
                f"example.obs has shape {obs} and example.next_obs {next_obs}, but they must be "
                "observations of one shape."
            )
        for name in ("terminated", "truncated"):
            if (shape := getattr(getattr(spec, name), "shape", None)) != ():
                raise ValueError(
                    f"example.{name} has shape {shape}, but must be one flag. The example is one "
                    "step of one environment."
                )
        n, rings = self.capacity, EnvRings.empty(self.capacity, self.num_envs, self.reach)
        index = Index(SlotTable.empty(n, self.specs), rings, jnp.zeros((), jnp.int32))
        return TrajectoryState(storage.empty(_rest(spec), n), storage.empty(spec.obs, n), index)

    @operation()
    def offer(
        self, state: TrajectoryState, rows: Rows, key: Any
    ) -> tuple[TrajectoryState, Receipt]:
        rows, fits, n = self.cast(state, rows)
        steps, offered = (
            rows.items,
            self._by_time(jnp.broadcast_to(jnp.ravel(rows.mask), len(fits))),
        )
        edges, tip = self._edges(state.index, time=len(offered))
        same = self._continues(offered, state.obs.read(tip), steps.obs, steps.next_obs)
        flags = same, self._by_time(steps.terminated), self._by_time(steps.truncated)
        index, slots, receipt = self._append(
            state.index, edges, rows._replace(items=None), fits, flags
        )
        seen = (slots.obs.ravel(), steps.obs), (slots.next_obs.ravel(), steps.next_obs)
        store, obs = (
            state.store.write(slots.step.ravel(), _rest(steps)),
            state.obs.write(*_joined(*seen)),
        )
        return TrajectoryState(store, obs, index), jax.tree.map(lambda field: field[:n], receipt)

    @operation()
    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        return TrajectoryStats(*state.index.table.counts)

    @compiled()
    def _continues(self, offered: Array, tip: PyTree, obs: PyTree, next_obs: PyTree) -> Array:
        """bool[time, envs]: whether a step's observation is the next one of the step before it."""

        def repeats(tip: Array, obs: Array, next_obs: Array) -> Array:
            obs, last = self._by_time(obs), carry(offered, tip, self._by_time(next_obs))[:-1]
            if jnp.issubdtype(obs.dtype, jnp.floating):
                obs, last = flush(obs), flush(last)
            return ((obs == last) | (jnp.isnan(obs) & jnp.isnan(last))).all(range(2, obs.ndim))

        same = jax.tree.leaves(jax.tree.map(repeats, tip, obs, next_obs))
        # Pinned, or XLA might read the old observations again after they are written.
        return pin(functools.reduce(jnp.logical_and, same).astype(jnp.int32)) > 0

    def _by_time(self, field: Array) -> Array:
        return field.reshape(len(field) // self.num_envs, self.num_envs, *field.shape[1:])

    # Steps on the index.

    @compiled("time")
    def _edges(self, index: Index, *, time: int) -> tuple[Any, Array]:
        """What an append must know of the rings, and the slots of their newest observations."""
        edges = index.ring.edges(time)
        return edges, index.ring.slot(edges[0].row + 1)

    @compiled()
    def _append(
        self, index: Index, edges: Any, rows: Rows, fits: Array, flags: tuple[Array, ...]
    ) -> tuple[Index, Arrival, Receipt]:
        given, (rows, good) = rows.priority is not None, self.vet(index, rows, fits)
        accepted, old = rows.mask & good, index.ring
        rings, slots = old.append(edges, self._by_time(rows.mask), self._by_time(accepted), *flags)
        serial = index.table.added + (ranks(accepted) + 1)
        entries = jax.tree.map(
            self._by_time, Entries(serial, rows.priority, rows.version, ~accepted)
        )
        table = self._follow(index.table, old, rings, slots.step, entries)
        table = (table.saw(rows.priority, accepted) if given else table).tally(
            added=count(accepted),
            displaced=count(accepted) - count(rings.sizes - old.sizes),
            refused_invalid=count(rows.mask & ~good),
            cuts=slots.cuts,
        )
        receipt = receipt_of(accepted, Ids(slots.step.ravel(), serial))
        return index.having(table=table, ring=rings), slots, receipt

    def end_episodes(self, index: Index, mask: Array) -> Index:
        # A step that is offered and refused cuts its episode, and leaves nothing else behind.
        no, old = jnp.zeros((1, self.num_envs), bool), index.ring
        rings, slots = old.append(old.edges(1), mask[None], no, no, no, no)
        none = slots.step[:0]
        table = self._follow(index.table, old, rings, none, index.table.read(none))
        return index.having(table=table.tally(cuts=slots.cuts), ring=rings)

    def _follow(
        self, table: SlotTable, old: EnvRings, new: EnvRings, slot: Array, entries: Entries
    ) -> SlotTable:
        """Enters new steps, and revises the old ones that have left, been orphaned, or ripened."""
        specs, reach = self.specs, self.reach
        first_new = new.sizes - jnp.sum(slot < self.capacity, axis=0, dtype=jnp.int32)

        def revise(table: SlotTable, turn: Array) -> tuple[Array, Entries]:
            slot = old.at(turn)
            turn = new.turn_of(slot)
            slot = jnp.where(
                (turn < first_new[None]) | (turn >= new.sizes[None]), slot, self.capacity
            )
            return slot, table.read(jnp.where(turn < first_new[None], slot, self.capacity))

        def write(table: SlotTable, slot: Array, entries: Entries) -> SlotTable:
            hidden = entries.stored & ~new.drawable(slot)
            # An old step keeps its weight for as long as it can be drawn.
            same = entries.stored & (entries.serial <= table.added) & (hidden == entries.hidden)
            slot, entries = jnp.where(same, self.capacity, slot), entries._replace(hidden=hidden)
            return table.write(specs, *jax.tree.map(jnp.ravel, (slot, entries)))

        def ripen(block: Array, table: SlotTable) -> SlotTable:
            turn = old.sizes[None] - 1 - old.turns(_BLOCK) - block * _BLOCK
            return write(table, *revise(table, turn))

        oldest = old.turns(2 * len(slot) + reach.before)
        newest = old.sizes[None] - 1 - old.turns(reach.after or 0)
        newest = jnp.where(newest < len(oldest), -1, newest)  # Each step once.
        parts = (slot, entries), revise(table, jnp.concatenate([oldest, newest]))
        table = write(table, *_joined(*parts))
        if reach.after is not None:
            return table
        # Read from the new arrays: after their writes, a read of the old ones would copy them.
        last = old.at(old.sizes - 1)
        released = table.read(last).hidden & (new.sizes - new.waiting >= first_new)
        ripe = jnp.where(released, jnp.minimum(new.read(last).clock + 1, old.sizes), 0)
        return lax.fori_loop(0, -(-largest_of_all(ripe) // _BLOCK), ripen, table)


def _joined(*parts: PyTree) -> PyTree:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)


def _rest(step: Step) -> Step:
    """What is left of a step once its observations and flags have gone to their own places."""
    return step._replace(obs=None, next_obs=None, terminated=None, truncated=None)


class _Scattered(NamedTuple):
    """The steps that can be drawn, at a period above 1. Listing them costs O(capacity)."""

    table: SlotTable
    by_age: bool = False

    @property
    def capacity(self) -> int:
        return self.table.capacity

    @property
    def size(self) -> Array:
        return count(self.table.read().live)

    def at(self, place: Array) -> Array:
        live = self.table.read().live
        return jnp.searchsorted(jnp.cumsum(live, dtype=jnp.int32), place, side="right")
