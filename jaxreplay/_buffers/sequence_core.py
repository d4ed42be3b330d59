"""The engine of `SequenceBuffer`."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.cpu import pin_off_cpu
from jaxreplay._backend.indexing import iota, put, take
from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._buffers.engine import operation
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.rows import Rows, cast, first_rows
from jaxreplay._buffers.state import Index, SequenceState
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._index.env_rings import EnvRings, Reach, along, running_sum
from jaxreplay._index.record_rings import RecordRings
from jaxreplay._index.spans import Spans
from jaxreplay._index.table import Entries
from jaxreplay._index.tree import Draw
from jaxreplay._storage.storage import Maker


@pytree_dataclass
@dataclass(frozen=True, repr=False)
class SequenceCore(EnvCore):
    length: int = field(metadata=STATIC)
    period: int = field(metadata=STATIC)
    priority_from: str = field(metadata=STATIC)

    kind = "SequenceBuffer"
    state_type = SequenceState
    fixed = "capacity, length, period, num_envs or sampler"
    rows_name = "items"

    @property
    def reach(self) -> Reach:
        return Reach(after=self.length - 1, period=self.period, across=True)

    def settings(self) -> dict[str, Any]:
        sizes = {"num_envs": self.num_envs, "length": self.length, "period": self.period}
        return super().settings() | sizes

    def stays_sampleable(self) -> bool:
        # Runs that are too short for a window may overwrite all the others.
        return self.length == 1 and super().stays_sampleable()

    def order(self, index: Index) -> Spans:
        return Spans(index.ring)

    def plan(self, index: Index, draw: Draw, key: Array | None) -> Array:
        ring, slot = index.ring.length, draw.indices[:, None]
        place = slot % ring + iota(self.length)[None]
        slot = slot - slot % ring + jnp.where(place < ring, place, place - ring)
        return jnp.where(draw.valid[:, None], slot, self.capacity)

    def read(self, state: SequenceState, plan: Array) -> PyTree:
        return (
            pin_off_cpu(state.store.read(plan)) if state.store.traceable else state.store.read(plan)
        )

    def window(self, plan: Array) -> Array:
        return plan

    @property
    def windowed(self) -> bool:
        return True

    def init(self, spec: PyTree, empty: Maker) -> SequenceState:
        rings = RecordRings.empty(self.capacity, self.num_envs, self.reach)
        index = Index(self.empty_table(), rings, jnp.zeros((), jnp.int32))
        return SequenceState(empty(spec, self.capacity), index)

    @operation()
    def offer(self, state: SequenceState, rows: Rows, key: Any) -> tuple[SequenceState, Receipt]:
        rows, fits, n = cast(rows, state.like)
        index, slot, receipt = self._append(state.index, rows._replace(items=None), fits)
        state = SequenceState(state.store.write(slot, rows.items), index)
        return state, first_rows(receipt, n)

    @operation()
    def records(self, state: SequenceState, env: ArrayLike, step: ArrayLike) -> PyTree:
        rings = state.index.ring
        env, step = jnp.broadcast_arrays(env, step)
        env, env_fits = checks.cast(env, jnp.int32)
        step, step_fits = checks.cast(step, jnp.int32)
        is_stored = env_fits & step_fits & (step >= 0) & (step < take(rings.sizes, env))
        slot = env * rings.length + (take(rings.head, env) + step) % rings.length
        return self.read(state, jnp.where(is_stored, slot, self.capacity))

    def window_priorities(
        self, rings: EnvRings, slot: Array, own: Array, drawable: Array, *, added: Entries
    ) -> Array:
        if self.priority_from == "first":
            return own
        # Rows may be masked out, so first move each environment's new priorities together.
        accepted = ~added.hidden
        rank = running_sum(accepted)
        env = iota(self.num_envs)[None]
        target = jnp.where(accepted, rank[:-1], -1)
        by_rank = put(jnp.zeros_like(added.priority), (target, env), added.priority)

        last_turn = rings.turn_of(slot) + self.length - 1
        last_rank = last_turn - along(rings.sizes - rank[-1], slot)
        is_completed = drawable & (last_rank >= 0)
        return jnp.where(is_completed, take(by_rank, (last_rank, env)), own)

    def end_episodes(self, index: Index, mask: Array) -> Index:
        return index.having(ring=index.ring.cut(mask))

    @compiled(donate="index")
    def _append(self, index: Index, rows: Rows, fits: Array) -> tuple[Index, Array, Receipt]:
        scored, (rows, good) = rows.priority is not None, self.vet(index, rows, fits)
        rings, slot = index.ring.append(self.by_time(rows.mask), self.by_time(rows.mask & good))
        index, receipt = self.enter(index, rings, slot, rows, good, scored=scored)
        return index, slot.ravel(), receipt
