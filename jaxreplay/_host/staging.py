"""Adds to items on the host with one compiled call, by reading before it and writing after it."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxreplay._common.pytrees import PyTree
from jaxreplay._storage.stand_ins import Staged

Slots = dict[str, Array]  # By the role of their storage.


class Outcome(NamedTuple):
    result: Any  # of the call itself
    writes: dict[str, Any]  # By the role of each storage, the slots and fields to write to it.
    slots_to_read: Slots  # for the next add


class Staging(NamedTuple):
    """Wraps a call that makes one add to a source on the host."""

    call: Any
    source: int

    def __call__(
        self, engine: Any, state: PyTree, rows_read: dict[str, PyTree], *args: Any
    ) -> tuple[PyTree, Outcome]:
        source = engine.sources()[self.source]
        own = source.members(state)
        stand_ins = {role: store for role, store in own.stores.items() if store is not None}
        staged = {role: Staged(store, rows_read.get(role)) for role, store in stand_ins.items()}
        state = source.with_members(state, dataclasses.replace(own, **staged))

        state, result = self.call(engine, state, *args)

        own = source.members(state)
        writes = {role: own.stores[role].writes for role in stand_ins}
        state = source.with_members(state, dataclasses.replace(own, **stand_ins))
        return state, Outcome(result, writes, source.core.slots_to_read(own.index))


@dataclasses.dataclass(frozen=True)
class SlotsToRead:
    source: int

    def __call__(self, engine: Any, state: PyTree) -> tuple[PyTree, Slots]:
        source = engine.sources()[self.source]
        return state, source.core.slots_to_read(source.members(state).index)
