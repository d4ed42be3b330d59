"""The core of `SequenceBuffer`, which keeps any records in order of time and samples windows."""

import dataclasses
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.barriers import materialize_off_cpu
from jaxreplay._backend.indexing import NO_INDEX, gather_fill, iota, scatter_drop
from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._base.items import count_items
from jaxreplay._buffers.core import Settings
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.env_route import EnvRoute
from jaxreplay._buffers.moving import move_items
from jaxreplay._buffers.operation import operation
from jaxreplay._buffers.rows import Rows, ValidatedRows, cast_rows, drop_padding, validate_rows
from jaxreplay._buffers.snapshot import state_of
from jaxreplay._buffers.state import Index, SequenceState, Snapshot
from jaxreplay._common.pytrees import STATIC, FieldNames, PyTree, pytree_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._index.entries import Entries
from jaxreplay._index.env_rings import EnvRings, WindowSpec, broadcast_like, running_sum
from jaxreplay._index.record_rings import RecordRings
from jaxreplay._index.step_order import ListedSteps
from jaxreplay._storage.storage import StorageFactory


@pytree_dataclass
@dataclass(frozen=True, repr=False)
class SequenceCore(EnvCore[SequenceState]):
    length: int = field(metadata=STATIC)
    period: int = field(metadata=STATIC)
    priority_from: str = field(metadata=STATIC)

    kind = "SequenceBuffer"
    state_type = SequenceState
    state_depends_on = "capacity, length, period, num_envs or sampler"
    rows_name = "items"

    @property
    def window(self) -> WindowSpec:
        return WindowSpec(after=self.length - 1, period=self.period, across=True)

    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> SequenceState:
        rings = RecordRings.empty(self.capacity, self.num_envs, self.window)
        index = Index(self.empty_table(), rings, version=jnp.zeros((), jnp.int32))
        return SequenceState(make_storage(item_spec, self.capacity), index)

    # Adding.

    @operation()
    def offer(
        self, state: SequenceState, rows: Rows, key: Array | None
    ) -> tuple[SequenceState, Receipt]:
        num_rows = count_items(rows.items, state.item_spec)
        rows, fits = cast_rows(rows, state.item_spec)
        index, slot, receipt = self._append(state.index, rows.without_items(), fits)
        store = state.store.write(slot, rows.items)
        return SequenceState(store, index), drop_padding(receipt, num_rows)

    @compiled(donate="index")
    def _append(
        self, index: Index[RecordRings], rows: Rows, fits: Array
    ) -> tuple[Index[RecordRings], Array, Receipt]:
        """Returns the index with the rows in it, the slot to write each to, and their receipt."""
        route = EnvRoute.of(rows.route, self.num_envs)
        validated = validate_rows(self.sampler, index, rows, fits & route.in_range)
        has_priority = rows.priority is not None

        def append(
            index: Index[RecordRings], own_rows: tuple[ValidatedRows, Array]
        ) -> tuple[Index[RecordRings], tuple[Array, Receipt]]:
            own, offered = own_rows
            rings = index.ring
            rings, slot = rings.append(rings.by_time(offered), rings.by_time(own.usable))
            index, receipt = self.enter_steps(index, rings, slot, own, has_priority=has_priority)
            return index, (slot.ravel(), receipt)

        offered = validated.offered & route.in_range  # Any other row cuts no stream.
        index, (slot, receipt) = route.append(append, index, (validated, offered))
        return index, route.without_overwritten(slot, index.ring), receipt

    def window_priorities(
        self, rings: EnvRings, slot: Array, own: Array, drawable: Array, added: Entries
    ) -> Array:
        if self.priority_from == "first":
            return own
        # Rows may be masked out, so first move each environment's new priorities together.
        accepted = ~added.hidden
        accepted_before = running_sum(accepted)
        env = iota(rings.num_envs)[None]
        rank = jnp.where(accepted, accepted_before[:-1], NO_INDEX)
        priority_by_rank = scatter_drop(jnp.zeros_like(added.priority), (rank, env), added.priority)

        # A window whose last record is new takes that record's priority.
        last_offset = rings.offset_of(slot) + self.length - 1
        num_old = rings.sizes - accepted_before[-1]
        last_rank = last_offset - broadcast_like(num_old, slot)
        is_completed = drawable & (last_rank >= 0)
        return jnp.where(is_completed, gather_fill(priority_by_rank, (last_rank, env)), own)

    def end_episodes(self, index: Index[RecordRings], mask: Array) -> Index[RecordRings]:
        return index.replace(ring=index.ring.cut(mask))

    # Reading.

    def order(self, index: Index[RecordRings]) -> ListedSteps:
        return ListedSteps(index.ring)

    def slots_to_fetch(self, index: Index[RecordRings], draw: Draw, key: Array | None) -> Array:
        ring_length = index.ring.length
        start = draw.indices[:, None]
        ring_index = start % ring_length + iota(self.length)[None]
        first_slot = start - start % ring_length
        wrapped = jnp.where(ring_index < ring_length, ring_index, ring_index - ring_length)
        slot = first_slot + wrapped
        return jnp.where(draw.valid[:, None], slot, self.no_slot)

    def read(self, state: SequenceState, slots: Array) -> PyTree:
        records = state.store.read(slots, self.fields)
        # They are often written back to in the same step, so the read must be done by then.
        return materialize_off_cpu(records) if state.store.traceable else records

    def has_fields(self, index: Index[RecordRings], slot: Array, fields: FieldNames) -> Array:
        return index.ring.has_window(slot)

    @property
    def draws_windows(self) -> bool:
        return True

    def window_slots(self, slots: Array) -> Array:
        return slots

    @operation()
    def records(self, state: SequenceState, env: ArrayLike, step: ArrayLike) -> PyTree:
        rings = state.index.ring
        env, step = jnp.broadcast_arrays(env, step)
        env, env_fits = checks.cast(env, jnp.int32)
        step, step_fits = checks.cast(step, jnp.int32)
        is_stored = env_fits & step_fits & (step >= 0) & (step < gather_fill(rings.sizes, env))
        slot = env * rings.length + (gather_fill(rings.head, env) + step) % rings.length
        return self.read(state, jnp.where(is_stored, slot, self.no_slot))

    def stays_sampleable(self) -> bool:
        # Runs that are too short for a window may overwrite all the others.
        return self.length == 1 and super().stays_sampleable()

    # Describing, saving and resizing.

    def arguments(self) -> dict[str, object]:
        names = "capacity", "sampler", "num_envs", "length", "period", "priority_from"
        return {name: getattr(self, name) for name in names}

    def settings(self) -> Settings:
        sizes = {"num_envs": self.num_envs, "length": self.length, "period": self.period}
        return super().settings() | sizes

    def ring_snapshot(self, index: Index[RecordRings]) -> Snapshot:
        rings = index.ring
        return {"head": rings.head, "size": rings.sizes, "phase": rings.phase, "cut": rings.cuts()}

    def rings_of(self, snapshot: Snapshot) -> RecordRings:
        cut, head, sizes, phase = (snapshot[name] for name in ("cut", "head", "size", "phase"))
        return RecordRings.of(cut, head, sizes, phase, self.window)

    @property
    def fixed_shape(self) -> tuple[object, ...]:
        return *super().fixed_shape, self.num_envs  # It has no episodes to move between them.

    @compiled()
    def resized(
        self, state: SequenceState, new: "SequenceCore", key: Array | None
    ) -> tuple[SequenceState, Array]:
        rings = state.index.ring
        slot = rings.slots_by_age().ravel()
        # The stored priorities are already those of the windows.
        new = dataclasses.replace(new, priority_from="first")
        moved = move_items(self, state, new, state.store.read(slot), slot, key, carried=("cut",))
        # Windows go on starting at the same records, although more of those may have left.
        phase = (rings.phase + rings.sizes - moved.snapshot["size"]) % new.period
        return state_of(new, moved.snapshot | {"phase": phase}, moved.stores), moved.num_invalid
