"""The core of `TrajectoryBuffer`, which keeps episodes and stores each observation once."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.barriers import materialize, materialize_off_cpu
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, previous_occurrence
from jaxreplay._backend.jit import compiled, max_over_instances
from jaxreplay._backend.numbers import count
from jaxreplay._backend.versions import fori_loop
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._base.items import count_items
from jaxreplay._base.matching import all_allowed, gaps_between
from jaxreplay._base.records import Step
from jaxreplay._base.stats import TrajectoryStats, as_stats
from jaxreplay._buffers.core import Settings
from jaxreplay._buffers.env_core import EnvCore, concatenate_rows
from jaxreplay._buffers.env_route import EnvRoute
from jaxreplay._buffers.moving import move_items
from jaxreplay._buffers.operation import operation
from jaxreplay._buffers.redistribute import redistribute_episodes
from jaxreplay._buffers.rows import (
    PerRow,
    Rows,
    ValidatedRows,
    cast_rows,
    drop_padding,
    validate_rows,
)
from jaxreplay._buffers.snapshot import state_of
from jaxreplay._buffers.state import Index, Snapshot, TrajectoryState
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import FieldNames, PyTree, pytree_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._index.env_rings import WindowSpec, forward_fill
from jaxreplay._index.step_order import ListedSteps, PeriodicSteps
from jaxreplay._index.step_rings import Appended, Ends, NewSteps, StepInfo, StepRings
from jaxreplay._index.table import SlotTable
from jaxreplay._parts.cursor import Cursor
from jaxreplay._parts.reads import STEP_FIELDS, Reads
from jaxreplay._parts.sampler_base import Order, Sampler
from jaxreplay._parts.samplers import UniformByTree
from jaxreplay._parts.view_base import View
from jaxreplay._storage.storage import StorageFactory

_MIN_REVISION_BLOCK = 64  # `_revise_long_windows` takes at least so many steps at a time.
_SAVED_STEP_INFO = "obs_row", "clock", "first", "terminated", "truncated"  # `StepInfo`, in files.


class _Slots(NamedTuple):
    """Where the steps of an add and their observations go. Each is int32[n], or `no_slot`."""

    step: Array
    obs: Array
    next_obs: Array


class _Writes(NamedTuple):
    """What an add must write to the two storages."""

    step_slot: Array  # int32[n]
    obs_slot: Array  # int32[2 * n]; for each step's observation, and then for each next one.
    obs: PyTree  # Each field is [2 * n, ...].


@pytree_dataclass
@dataclass(frozen=True, repr=False)
class TrajectoryCore(EnvCore[TrajectoryState]):
    view: View  # It decides which steps can be drawn.
    view_override: View | None = None  # It makes a batch's data in place of `view`, for one call.

    kind = "TrajectoryBuffer"
    state_type = TrajectoryState
    state_depends_on = "capacity, num_envs, sampler or the sizes of its view"
    rows_name = "steps"

    @property
    def window(self) -> WindowSpec:
        return self.view._window

    def init(self, item_spec: Step, make_storage: StorageFactory) -> TrajectoryState:
        _check_is_one_step(item_spec)
        self.view._check_obs(item_spec.obs)
        rings = StepRings.empty(self.capacity, self.num_envs, self.window)
        index = Index(self.empty_table(), rings, version=jnp.zeros((), jnp.int32))
        store = make_storage(_without_obs_and_flags(item_spec), self.capacity)
        return TrajectoryState(store, make_storage(item_spec.obs, self.capacity), index)

    # Adding.

    @operation()
    def offer(
        self, state: TrajectoryState, rows: Rows, key: Array | None
    ) -> tuple[TrajectoryState, Receipt]:
        num_rows = count_items(rows.items, state.item_spec)
        rows, fits = cast_rows(rows, state.item_spec)
        ends, last_obs_slot = self._read_ends(state.index, rows.route, num_rows=len(fits))
        last_obs = state.obs.read(last_obs_slot)
        index, writes, receipt = self._append(state.index, ends, rows, fits, last_obs)
        store = state.store.write(writes.step_slot, _without_obs_and_flags(rows.items))
        obs = state.obs.write(writes.obs_slot, writes.obs)
        return TrajectoryState(store, obs, index), drop_padding(receipt, num_rows)

    @compiled("num_rows")
    def _read_ends(
        self, index: Index[StepRings], env: PerRow, *, num_rows: int
    ) -> tuple[Ends, Array]:
        """Returns what an append must know of its rings, and their last observations' slots."""
        rings = index.ring.only(EnvRoute.of(env, self.num_envs).envs)
        ends = rings.read_ends(time=num_rows // rings.num_envs)
        return ends, rings.slot_of(ends.newest.obs_index + 1)

    def slots_read_by_add(self, index: Index[StepRings]) -> dict[str, Array]:
        _, last_obs_slot = self._read_ends(index, None, num_rows=self.num_envs)
        return {"obs": last_obs_slot}

    @compiled(donate="index")
    def _append(
        self, index: Index[StepRings], ends: Ends, rows: Rows, fits: Array, last_obs: PyTree
    ) -> tuple[Index[StepRings], _Writes, Receipt]:
        """Returns the index with the steps in it, what to write for them, and their receipt."""
        steps = rows.items
        route = EnvRoute.of(rows.route, self.num_envs)
        validated = validate_rows(self.sampler, index, rows, fits & route.in_range)
        offered = validated.offered & route.in_range  # Any other row cuts no episode.
        continues = _continues(route, index.ring.only(route.envs), offered, last_obs, steps)
        new_steps = NewSteps(
            offered, validated.usable, continues, steps.terminated, steps.truncated
        )

        def append(
            index: Index[StepRings], own_rows: tuple[ValidatedRows, NewSteps]
        ) -> tuple[Index[StepRings], tuple[_Slots, Receipt]]:
            # An earlier row of this add may have moved the ends.
            own_ends = index.ring.read_ends(time=1) if route.is_by_row else ends
            return self._append_to_rings(
                index, own_ends, *own_rows, has_priority=rows.priority is not None
            )

        index, (slots, receipt) = route.append(append, index, (validated, new_steps))
        step_slot = route.without_overwritten(slots.step, index.ring)
        in_order_of_writing = jnp.stack([slots.obs, slots.next_obs]).T  # [n, 2]
        obs_slot = route.without_overwritten(in_order_of_writing, index.ring).T
        obs = concatenate_rows(steps.obs, steps.next_obs)
        return index, _Writes(step_slot, obs_slot.ravel(), obs), receipt

    def _append_to_rings(
        self,
        index: Index[StepRings],
        ends: Ends,
        rows: ValidatedRows,
        new_steps: NewSteps,
        *,
        has_priority: bool,
    ) -> tuple[Index[StepRings], tuple[_Slots, Receipt]]:
        """Returns the index with [time * envs] steps in it, their slots and their receipt."""
        rings, appended = index.ring.append(ends, jax.tree.map(index.ring.by_time, new_steps))
        slot = appended.step_slot
        index, receipt = self.enter_steps(index, rings, slot, rows, has_priority=has_priority)
        table = index.table.increment(cuts=appended.num_cuts)
        table = self._revise_long_windows(table, rings, appended, time=len(slot))
        slots = _Slots(slot.ravel(), appended.obs_slot.ravel(), appended.next_obs_slot.ravel())
        return index.replace(table=table), (slots, receipt)

    def _revise_long_windows(
        self, table: SlotTable, rings: StepRings, appended: Appended, time: int
    ) -> SlotTable:
        """Updates the old steps that have become drawable, or have stopped being so.

        With long windows, `update_table` handles only the steps that leave. This goes through just
        those that changed, so its cost does not grow with the window.
        """
        if not rings.has_long_windows(time):
            return table
        revisions = rings.revisions(appended)
        block_size = max(2 * time * rings.num_envs, _MIN_REVISION_BLOCK)

        def revise_block(block: Array, table: SlotTable) -> SlotTable:
            slot, drawable = revisions.look_up(block * block_size + iota(block_size))
            entries = materialize_off_cpu(table.read(slot)._replace(uses=None))
            return self.write_changed(table, slot, entries, drawable)

        num_blocks = ceil_div(max_over_instances(revisions.total), block_size)
        return fori_loop(num_blocks, revise_block, table)

    def end_episodes(self, index: Index[StepRings], mask: Array) -> Index[StepRings]:
        # A step that is offered and refused cuts its episode, and leaves nothing else behind.
        false = jnp.zeros((1, self.num_envs), bool)
        ends = index.ring.read_ends(time=1)
        refused_steps = NewSteps(mask[None], false, false, false, false)
        rings, appended = index.ring.append(ends, refused_steps)
        no_steps = appended.step_slot[:0]
        no_entries = index.table.read(no_steps)._replace(uses=None)
        table = self.update_table(index.table, index.ring, rings, no_steps, no_entries)
        table = table.increment(cuts=appended.num_cuts)
        table = self._revise_long_windows(table, rings, appended, time=0)
        return index.replace(table=table, ring=rings)

    # Reading.

    @property
    def effective_sampler(self) -> Sampler:
        if self.sampler._traits.uniform and self.window.period > 1:
            return UniformByTree()
        return self.sampler

    def order(self, index: Index[StepRings]) -> Order:
        if self.window.period > 1:
            return PeriodicSteps(index.ring, index.table)
        return ListedSteps(index.ring)

    def slots_to_fetch(self, index: Index[StepRings], draw: Draw, key: Array | None) -> Reads:
        return self._shown_view._plan(index.ring, draw, key, self.fields)

    def read(self, state: TrajectoryState, slots: Reads) -> PyTree:
        rows = slots.from_storage(state.store, state.obs)
        if self.draws_windows and state.store.traceable:
            # They are often written back to in the same step, so the read must be done by then.
            rows = rows._replace(fields=materialize_off_cpu(rows.fields))
        return self._shown_view._build(rows, self.fields)

    def field_names(self, state: TrajectoryState) -> FieldNames:
        return self._shown_view._field_names

    def has_fields(self, index: Index[StepRings], slot: Array, fields: FieldNames) -> Array:
        return self._shown_view._has_fields(index.ring, slot, fields)

    @property
    def draws_windows(self) -> bool:
        return self._shown_view._traits.windowed

    def window_slots(self, slots: Reads) -> Array:
        return slots.steps[STEP_FIELDS] if self.draws_windows else super().window_slots(slots)

    def with_view(self, view: View, *, for_any_draw: bool = True) -> "TrajectoryCore":
        checks.part("view", view, View, "jxr.NStep(3)")
        if for_any_draw:
            view._check_can_replace(self.view)
        else:
            view._check_can_read(self.view)
        return dataclasses.replace(self, view_override=view)

    @property
    def _shown_view(self) -> View:
        return self.view_override or self.view

    @operation()
    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        table = state.index.table
        return TrajectoryStats(**vars(as_stats(table.counts)), cuts=table.counter("cuts"))

    # Describing, saving and resizing.

    def arguments(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("capacity", "sampler", "num_envs", "view")}

    def settings(self) -> Settings:
        own = {"num_envs": self.num_envs, "view": dataclasses.asdict(self.window)}
        return super().settings() | own

    def ring_snapshot(self, index: Index[StepRings]) -> Snapshot:
        rings = index.ring
        info = dict(zip(_SAVED_STEP_INFO, rings.read(), strict=True))
        cuts = index.table.counter("cuts").words()
        return info | {"head": rings.head, "size": rings.sizes, "cuts": cuts}

    def rings_of(self, snapshot: Snapshot) -> StepRings:
        info = StepInfo(*(snapshot[name] for name in _SAVED_STEP_INFO))
        return StepRings.of(info, snapshot["head"], snapshot["size"], self.window)

    @compiled()
    def resized(
        self, state: TrajectoryState, new: "TrajectoryCore", key: Array | None
    ) -> tuple[TrajectoryState, Array]:
        rings = state.index.ring
        cuts = state.index.table.counter("cuts")
        # How far into its episode a step is must be carried, since the episode's start may be gone.
        carried: tuple[str, ...] = ("first", "clock")
        if new.num_envs == self.num_envs:
            slot = rings.slots_by_age()
        else:  # Episodes move to other environments, so the open ones end here.
            slot = redistribute_episodes(state.index, new.capacity // new.num_envs, new.num_envs)
            cuts += count((rings.sizes > 0) & ~rings.read_newest().ended)
            rings = self.end_episodes(state.index, jnp.ones(self.num_envs, bool)).ring
            if self.window.across:  # Then the clock counts an environment's steps, and stays.
                carried = ("first",)

        slot = slot.ravel()
        reads = Cursor(rings, slot, valid=slot < self.no_slot).steps()
        steps = reads.from_storage(state.store, state.obs).as_steps()
        moved = move_items(self, state, new, steps, slot, key, carried)
        snapshot = moved.snapshot | {"cuts": cuts.words()}
        return state_of(new, snapshot, moved.stores), moved.num_invalid


def _continues(
    route: EnvRoute, rings: StepRings, offered: Array, last_obs: PyTree, steps: Step
) -> Array:
    """Returns bool[n]: whether a step's `obs` is the `next_obs` of its environment's step before.

    Args:
        last_obs: The newest stored observation of each of the rings.
    """

    def previous_in_time(last_obs: Array, next_obs: Array) -> Array:
        latest = forward_fill(rings.by_time(offered), last_obs, rings.by_time(next_obs))
        return latest[:-1].reshape(next_obs.shape)

    def previous_by_row(last_obs: Array, next_obs: Array) -> Array:
        assert route.envs is not None
        row = previous_occurrence(jnp.where(offered, route.envs, NO_INDEX))
        is_in_this_add = jnp.expand_dims(row != NO_INDEX, range(1, next_obs.ndim))
        return jnp.where(is_in_this_add, gather_clip(next_obs, row), last_obs)

    previous = previous_by_row if route.is_by_row else previous_in_time
    expected_obs = jax.tree.map(previous, last_obs, steps.next_obs)
    gaps = gaps_between(expected_obs, steps.obs, jnp)
    # Otherwise XLA might read the old observations again after they are written.
    gaps = jax.tree.map(materialize, gaps)
    return all_allowed(gaps)


def _without_obs_and_flags(step: Step) -> Step:
    """Returns the fields of a step that its own storage holds."""
    return step._replace(obs=None, next_obs=None, terminated=None, truncated=None)


def _check_is_one_step(spec: PyTree) -> None:
    """Raises unless the spec of a user's example is that of one step of one environment."""
    if not isinstance(spec, Step):
        kind = "single array" if isinstance(spec, jax.ShapeDtypeStruct) else type(spec).__name__
        raise ValueError(f"example must be a jxr.Step, but is a {kind}.")
    obs_shape = jax.tree.map(np.shape, spec.obs)
    next_obs_shape = jax.tree.map(np.shape, spec.next_obs)
    if obs_shape != next_obs_shape or not jax.tree.leaves(spec.obs):
        raise ValueError(
            f"example.obs has shape {obs_shape} and example.next_obs {next_obs_shape}, but they "
            "must be observations of one shape."
        )
    for name in ("terminated", "truncated"):
        shape = getattr(getattr(spec, name), "shape", None)
        if shape != ():
            raise ValueError(
                f"example.{name} has shape {shape}, but must be one flag. The example is one "
                "step of one environment."
            )
