"""One source of a `Mixed`, as an engine that takes the states of all of them."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jax import Array

from jaxreplay._base.batch import Batch, Ids, Plan, Receipt, shift_slots
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.operation import Change, Query
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import State
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay._parts.sampler_base import Sampler

Result = TypeVar("Result", Batch, Receipt)
States = tuple[Any, ...]  # The `State` of each source.


@pytree_dataclass
@dataclass(frozen=True)
class OneSource(Engine[States]):
    """Its ids are those of the mix, in which the slots of other sources are out of its range.

    Only `init` differs: that returns the state of this source alone.
    """

    number: int = field(metadata=STATIC)
    first_slot: int = field(metadata=STATIC)  # The mix's number for this source's slot 0.

    def core_state(self, state: States) -> State:
        return state[self.number]

    def with_core_state(self, state: States, core_state: State) -> States:
        return (*state[: self.number], core_state, *state[self.number + 1 :])

    def offer(self, state: States, rows: Rows, key: Array | None) -> tuple[States, Receipt]:
        state, receipt = super().offer(state, rows, key)
        return state, self._with_mix_ids(receipt)

    def sample(
        self, state: States, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        return self._with_mix_ids(super().sample(state, key, by, n=n, replace=replace))

    def fetch(self, state: States, planned: Batch) -> Batch:
        # A source on the device has been read already, even if another is on the host.
        return super().fetch(state, planned) if isinstance(planned.data, Plan) else planned

    def get(self, state: States, ids: Ids, query: Query | None = None) -> Batch:
        own_ids = shift_slots(ids, -self.first_slot)
        return self._with_mix_ids(super().get(state, own_ids, query))

    def change(self, state: States, change: Change) -> States:
        if isinstance(change.target, Ids):
            change = change.with_target(shift_slots(change.target, -self.first_slot))
        return super().change(state, change)

    def contents(self, state: States) -> Batch:
        return self._with_mix_ids(super().contents(state))

    def _with_mix_ids(self, result: Result) -> Result:
        return dataclasses.replace(result, ids=shift_slots(result.ids, self.first_slot))
