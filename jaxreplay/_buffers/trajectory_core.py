"""The engine of `TrajectoryBuffer`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.cpu import pin, pin_off_cpu
from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import compiled, largest_of_all
from jaxreplay._backend.versions import fori_loop
from jaxreplay._base.batch import Receipt
from jaxreplay._base.matching import all_allowed, gaps_between
from jaxreplay._base.records import Step
from jaxreplay._base.stats import TrajectoryStats
from jaxreplay._buffers.engine import operation
from jaxreplay._buffers.env_core import EnvCore, joined
from jaxreplay._buffers.rows import Rows, cast, first_rows
from jaxreplay._buffers.state import Index, TrajectoryState
from jaxreplay._common.pytrees import PyTree, pytree_dataclass
from jaxreplay._index.env_rings import Reach, carry
from jaxreplay._index.spans import Scattered, Spans
from jaxreplay._index.step_rings import Arrival, StepRings
from jaxreplay._index.table import SlotTable
from jaxreplay._index.tree import Draw
from jaxreplay._parts import views
from jaxreplay._parts.cursor import Reads
from jaxreplay._parts.part import traits
from jaxreplay._parts.samplers import Evenly, Order, Sampler
from jaxreplay._storage.storage import Maker

_BLOCK = 64  # The fewest steps that `_finish` revises at a time.


@pytree_dataclass
@dataclass(frozen=True, repr=False)
class TrajectoryCore(EnvCore):
    view: views.View
    shown: views.View | None = None  # Takes its place in a draw's data.

    kind = "TrajectoryBuffer"
    state_type = TrajectoryState
    fixed = "capacity, num_envs, sampler or the sizes of its view"
    rows_name = "steps"

    @property
    def reach(self) -> Reach:
        return views.reach_of(self.view)

    @property
    def own_sampler(self) -> Sampler:
        return Evenly() if traits(self.sampler).uniform and self.reach.period > 1 else self.sampler

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "num_envs": self.num_envs,
            "view": dataclasses.asdict(self.reach),
        }

    def slots_to_read(self, index: Index) -> dict[str, Array]:
        return {"obs": self._edges(index, time=1)[1]}

    def order(self, index: Index) -> Order:
        return Spans(index.ring) if self.reach.period == 1 else Scattered(index.ring, index.table)

    def plan(self, index: Index, draw: Draw, key: Array | None) -> Reads:
        return views.plan(self.shown or self.view, index.ring, draw, key)

    def read(self, state: TrajectoryState, plan: Reads) -> PyTree:
        rows = plan.from_storage(state.store, state.obs)
        if self.windowed and state.store.traceable:
            rows = rows._replace(step=pin_off_cpu(rows.step))
        return views.show(self.shown or self.view, rows)

    def window(self, plan: Reads) -> Array:
        return plan.step if self.windowed else super().window(plan)

    @property
    def windowed(self) -> bool:
        return traits(self.shown or self.view).windowed

    def through(self, view: views.View | None) -> "TrajectoryCore":
        if view is None:
            return self
        views.check_fits(view, self.view)
        return dataclasses.replace(self, shown=view)

    # Operations.

    def init(self, spec: Step, empty: Maker) -> TrajectoryState:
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
        n, rings = self.capacity, StepRings.empty(self.capacity, self.num_envs, self.reach)
        index = Index(self.empty_table(), rings, jnp.zeros((), jnp.int32))
        return TrajectoryState(empty(_rest(spec), n), empty(spec.obs, n), index)

    @operation()
    def offer(
        self, state: TrajectoryState, rows: Rows, key: Any
    ) -> tuple[TrajectoryState, Receipt]:
        rows, fits, n = cast(rows, state.like)
        edges, tip = self._edges(state.index, time=len(fits) // self.num_envs)
        index, slot, seen, receipt = self._append(
            state.index, edges, rows, fits, state.obs.read(tip)
        )
        store, obs = state.store.write(slot, _rest(rows.items)), state.obs.write(*seen)
        return TrajectoryState(store, obs, index), first_rows(receipt, n)

    @operation()
    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        return TrajectoryStats(*state.index.table.counts)

    def _continues(self, offered: Array, tip: PyTree, obs: PyTree, next_obs: PyTree) -> Array:
        """bool[time, envs]: whether a step's observation is the next one of the step before it."""

        def latest(tip: Array, next_obs: Array) -> Array:
            return carry(offered, tip, self.by_time(next_obs))[:-1].reshape(next_obs.shape)

        gaps = gaps_between(jax.tree.map(latest, tip, next_obs), obs, jnp)
        # Pinned, or XLA might read the old observations again after they are written.
        return self.by_time(all_allowed(jax.tree.map(pin, gaps)))

    # Steps on the index.

    @compiled("time")
    def _edges(self, index: Index, *, time: int) -> tuple[Any, Array]:
        """What an append must know of the rings, and the slots of their newest observations."""
        edges = index.ring.edges(time)
        return edges, index.ring.slot(edges[0].row + 1)

    @compiled(donate="index")
    def _append(
        self, index: Index, edges: Any, rows: Rows, fits: Array, tip: PyTree
    ) -> tuple[Index, Array, tuple[Array, PyTree], Receipt]:
        """Also the slots of the steps, and the observations to write with their slots."""
        steps, scored = rows.items, rows.priority is not None
        rows, good = self.vet(index, rows, fits)
        offered, accepted = self.by_time(rows.mask), self.by_time(rows.mask & good)
        same = self._continues(offered, tip, steps.obs, steps.next_obs)
        ends = self.by_time(steps.terminated), self.by_time(steps.truncated)
        rings, slots = index.ring.append(edges, offered, accepted, same, *ends)
        index, receipt = self.enter(index, rings, slots.step, rows, good, scored=scored)
        seen = joined((slots.obs.ravel(), steps.obs), (slots.next_obs.ravel(), steps.next_obs))
        index = index.having(table=self._finish(index.table, rings, slots, len(offered)))
        return index, slots.step.ravel(), seen, receipt

    def end_episodes(self, index: Index, mask: Array) -> Index:
        # A step that is offered and refused cuts its episode, and leaves nothing else behind.
        no, old = jnp.zeros((1, self.num_envs), bool), index.ring
        rings, slots = old.append(old.edges(1), mask[None], no, no, no, no)
        none = slots.step[:0]
        table = self.follow(index.table, old, rings, none, index.table.read(none))
        return index.having(table=self._finish(table, rings, slots, 0), ring=rings)

    def _finish(self, table: SlotTable, rings: StepRings, arrival: Arrival, time: int) -> SlotTable:
        """Revises the steps that `follow` left out, at a cost that does not grow with a window."""
        table = table.tally(cuts=arrival.cuts)
        if not rings.has_long_windows(time):
            return table
        (total, listed), size = rings.changes(arrival), max(2 * time * self.num_envs, _BLOCK)

        def revise(block: Array, table: SlotTable) -> SlotTable:
            slot, drawable = listed(block * size + iota(size))
            entries = pin_off_cpu(table.read(slot)._replace(uses=None))
            return self.write(table, slot, entries, drawable)

        return fori_loop(-(-largest_of_all(total) // size), revise, table)


def _rest(step: Step) -> Step:
    """What is left of a step once its observations and flags have gone to their own places."""
    return step._replace(obs=None, next_obs=None, terminated=None, truncated=None)
