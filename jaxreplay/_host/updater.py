"""Updates the priorities of a `Stateful` by the quickest way that it can, as `Adder` adds."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._base.batch import Ids
from jaxreplay._buffers import changes
from jaxreplay._buffers.engine import Router
from jaxreplay._host import context, writes
from jaxreplay._host.encoders import Encoders, guard_priorities
from jaxreplay._host.monitor import Monitor
from jaxreplay._host.padding import Padder

_MAX_DEFERRED_IDS = 2**16  # A larger update is not worth a copy.
_PRIORITY_COLUMN = 3  # It follows the three columns of the ids.


class Updater:
    def __init__(self, monitor: Monitor, engine: Router) -> None:
        self._monitor = monitor
        self._engine = engine
        self._encoders = Encoders()
        self._padder = Padder()

    def update(self, ids: Ids, priorities: ArrayLike, mask: ArrayLike | None) -> None:
        # Arguments like those of an earlier update go into the queue without the lock.
        values: list[Any] = []
        if isinstance(ids, Ids):
            values = [ids.slot, ids.serial.high, ids.serial.low, priorities]
            values.append(True if mask is None else mask)
        write = self._encoders.encode(values, keywords=())
        if write is not None:
            self._monitor.defer(write)
            return

        with self._monitor.changing(may_evict=False) as deferred:
            change = changes.update_priorities(self._engine, ids, priorities, mask)
            context.refuse_tracers(change)
            num_ids = ids.slot.size
            is_ordinary = num_ids <= _MAX_DEFERRED_IDS and _are_as_issued(ids)
            if is_ordinary and deferred.donated.can_defer(change):
                padded_length = self._padder.length_for("update", num_ids)
                write = writes.of_change(change, num_ids, padded_length)
                self._encoders.learn(values, (), write, {_PRIORITY_COLUMN: guard_priorities})
                self._monitor.defer(write)
            else:
                assert isinstance(change.target, Ids)
                deferred.change_now(self._padder.pad("update", change, change.target.shape))


def _are_as_issued(ids: Ids) -> bool:
    """Returns whether ids have their usual form. Any other might fail later, in another call."""
    leaves = jax.tree.leaves(ids)
    has_usual_dtypes = [leaf.dtype for leaf in leaves] == [np.int32, np.uint32, np.uint32]
    return has_usual_dtypes and len({leaf.shape for leaf in leaves}) == 1
