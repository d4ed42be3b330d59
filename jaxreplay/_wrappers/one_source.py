"""One source of a `Mixed`, as an engine that takes the states of all of them."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array

from jaxreplay._base.batch import Batch, Ids, Receipt, shifted
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Engine
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._storage.storage import Maker

States = tuple[Any, ...]


@pytree_dataclass
@dataclass(frozen=True)
class OneSource(Engine):
    """Its ids are those of the mix, so the slots of the other sources are out of its range."""

    core: Core
    number: int = field(metadata=STATIC)
    offset: int = field(metadata=STATIC)  # The mix's number for its first slot.

    def members(self, state: States) -> Any:
        return state[self.number]

    def with_members(self, state: States, own: Any) -> States:
        return (*state[: self.number], own, *state[self.number + 1 :])

    @property
    def can_stage_adds(self) -> bool:
        return self.core.can_stage_adds

    def check(self, state: States, stack: tuple[int, ...] = ()) -> None:
        self.core.check(self.members(state), stack)

    def init(self, spec: PyTree, empty: Maker) -> Any:
        """Returns the state of this source alone."""
        return self.core.init(spec, empty)

    def rows(self, state: States, items: PyTree, **per_row: Any) -> tuple[Rows, tuple[int, ...]]:
        return self.core.rows(self.members(state), items, **per_row)

    def demand(self, state: States, rows: Rows) -> np.ndarray:
        return self.core.demand(self.members(state), rows)

    def offer(self, state: States, rows: Rows, key: Any) -> tuple[States, Receipt]:
        own, receipt = self.core.offer(self.members(state), rows, key)
        return self.with_members(state, own), self._with_mix_ids(receipt)

    def change(self, state: States, change: Change) -> States:
        if isinstance(change.target, Ids):
            change = change.aimed_at(shifted(change.target, -self.offset))
        return self.with_members(state, self.core.change(self.members(state), change))

    def sample(self, state: States, key: Any, by: Any, *, n: int, replace: bool) -> Batch:
        batch = self.core.sample(self.members(state), key, by, n=n, replace=replace)
        return self._with_mix_ids(batch)

    def get(self, state: States, ids: Ids, *, window: bool = False) -> Batch:
        batch = self.core.get(self.members(state), shifted(ids, -self.offset), window=window)
        return self._with_mix_ids(batch)

    def contents(self, state: States) -> Batch:
        return self._with_mix_ids(self.core.contents(self.members(state)))

    def fetch(self, state: States, batch: Batch) -> Batch:
        is_read_already = self.members(state).store.traceable
        return batch if is_read_already else super().fetch(state, batch)

    def size(self, state: States) -> Array:
        return self.core.size(self.members(state))

    def can_sample(self, state: States, n: Any) -> Array:
        return self.core.can_sample(self.members(state), n)

    def total_weight(self, state: States) -> Array:
        return self.core.total_weight(self.members(state))

    def stats(self, state: States) -> Stats:
        return self.core.stats(self.members(state))

    def _with_mix_ids(self, result: Any) -> Any:
        return dataclasses.replace(result, ids=shifted(result.ids, self.offset))
