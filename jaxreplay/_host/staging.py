"""Adds to items on the host with one compiled call, by reading before it and writing after it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._base.checks import Values
from jaxreplay._buffers.engine import Router
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host.calls import Call, Program
from jaxreplay._storage.stand_ins import RecordedWrites, StagedStorage

Slots = Mapping[str, Values]  # One for each environment, by the role of their storage.


class Outcome(NamedTuple):
    """What a staged call gives the host."""

    result: Any  # That of the call itself.
    writes: dict[str, RecordedWrites]  # The slots and fields to write, by their storage's role.
    slots_to_read: Slots  # Those of the next add.


class Staging(NamedTuple):
    """Wraps a call that makes one add to a source on the host."""

    call: Call
    source: int

    def __call__(
        self, engine: Router, state: PyTree, rows_read: dict[str, PyTree], *args: PyTree
    ) -> tuple[PyTree, Outcome]:
        source = engine.sources()[self.source]
        own = source.core_state(state)
        placeholders = {role: store for role, store in own.stores.items() if store is not None}
        staged = {
            role: StagedStorage(store, rows_read.get(role)) for role, store in placeholders.items()
        }
        state = source.with_core_state(state, own.replace(**staged))

        state, result = self.call(engine, state, *args)

        own = source.core_state(state)
        writes = {role: own.stores[role].writes for role in placeholders}
        state = source.with_core_state(state, own.replace(**placeholders))
        return state, Outcome(result, writes, source.core.slots_read_by_add(own.index))


@dataclasses.dataclass(frozen=True)
class SlotsToRead:
    """A call that gives the slots which the next add to a source will read."""

    source: int

    def __call__(self, engine: Router, state: PyTree) -> tuple[PyTree, Slots]:
        source = engine.sources()[self.source]
        return state, source.core.slots_read_by_add(source.core_state(state).index)


def of_envs_added_to(slots: Slots, program: Program, block: np.ndarray, source: int) -> Slots:
    """Returns the slots that a program's add reads. With `env=`, those are one for each row."""
    envs = program.route_of_add(block, source) if slots else None
    if envs is None:
        return slots
    return {
        role: np.asarray(slot).take(envs.astype(int), mode="clip") for role, slot in slots.items()
    }
