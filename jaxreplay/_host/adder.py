"""Makes the adds of a `Stateful`, each by the quickest way that it can go.

| An add that                                   | Goes                                      |
|-----------------------------------------------|-------------------------------------------|
| Is small, and has no limit or timeout         | Into the queue, without taking the lock   |
| Is small, and has a limit or a timeout        | Into the queue, once it may go ahead      |
| Is large, or needs a receipt                  | Straight to the state, once it may        |

While the buffer has a server, every add of steps takes the lock, to check that no client holds its
environment.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay._backend.versions import flatten_up_to
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._base.checks import Shape
from jaxreplay._base.items import count_items
from jaxreplay._buffers.env_core import EnvCore
from jaxreplay._buffers.rows import PerRow, Rows
from jaxreplay._common.pytrees import PyTree, flatten
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host import context, writes
from jaxreplay._host.encoders import Encoders, Guard, guard_envs, guard_priorities
from jaxreplay._host.flow import TIMED_OUT, SlotsNeeded
from jaxreplay._host.monitor import Monitor
from jaxreplay._host.padding import Padder, unpad
from jaxreplay._host.waits import NOT_YET, NotYet, Wait
from jaxreplay._host.writes import Write
from jaxreplay._wrappers.grouped_engine import GroupedEngine

T = TypeVar("T")

Route = dict[str, PerRow]  # The other keyword arguments of an add: its `bucket`, `group` or `env`.

# In the queue, steps with `env=` are appended one by one. So more than these are quicker alone.
_FEW_STEPS = 64


class Adder:
    """Adds to one source of a `Stateful`, whose state has the shapes of `state_spec`."""

    def __init__(self, monitor: Monitor, state_spec: PyTree, source: int) -> None:
        self.source = source
        self._monitor = monitor
        self._state_spec = state_spec
        self._engine = monitor.deferred.sources[source]
        self._has_envs = isinstance(self._engine.core, EnvCore)
        self._ledger = monitor.deferred.ledger
        self._item_spec = self._engine.item_spec(state_spec)
        _, self._item_structure = flatten(self._item_spec)
        self._encoders = Encoders()
        self._padder = Padder()

    def add(
        self,
        items: PyTree,
        mask: PerRow,
        priority: PerRow,
        version: PerRow,
        route: Route,
        timeout: float | None,
    ) -> None:
        monitor = self._monitor
        shares_envs = self._has_envs and self._ledger.is_served
        if timeout is not None or monitor.limit is not None or monitor.closed or shares_envs:
            rows, batch_shape = self._check(Rows(items, mask, priority, version), route)
            self._lock_and_add(rows, batch_shape, timeout)
            return

        # Arguments like those of an earlier add are checked and copied in a few microseconds.
        values = self._leaves(items, mask, priority, version, route)
        keywords = (priority is None, version is None, *route)
        write = self._encoders.encode(values, keywords)
        if write is None:
            rows, batch_shape = self._check(Rows(items, mask, priority, version), route)
            write = self._as_write(rows)
            if write is None:
                self._lock_and_add(rows, batch_shape, timeout=None)
                return
            self._encoders.learn(values, keywords, write, self._guards(rows))
        monitor.defer(write)
        if monitor.closed:  # Another thread has closed it since the test above.
            monitor.check_was_in_time(write)

    def offer(self, rows: Rows, route: Route, timeout: float | None) -> Receipt:
        rows, batch_shape = self._check(rows, route)

        def offer_now() -> Receipt:
            return unpad(self._add_now(rows, batch_shape, has_receipt=True), batch_shape)

        return self._when_allowed(offer_now, rows, timeout)

    def add_logged(self, items: PyTree, *, mask: PerRow = None, priority: PerRow = None) -> None:
        """Adds logged data, which no limit holds back or counts."""
        rows, batch_shape = self._check(Rows(items, mask, priority, version=None), route={})
        with self._monitor.keeping_debt():
            self._check_may_add(rows)
            self._add_now(rows, batch_shape)

    def add_admitted(self, rows: Rows, num_rows: int) -> None:
        """Adds a checked batch for which `FlowControl` has found room. Call it under the lock."""
        write = self._as_write(rows)
        if write is None:
            self._add_now(rows, (num_rows,))
        else:
            self._monitor.defer(write)
        self._monitor.flow.note_add(num_rows)

    # Checking and copying.

    def _leaves(
        self, items: PyTree, mask: PerRow, priority: PerRow, version: PerRow, route: Route
    ) -> list[Any]:
        """Returns the unchecked arguments that become the leaves of `Rows`, in their order."""
        try:
            values = flatten_up_to(self._item_structure, items)
        except (TypeError, ValueError):
            return []  # No encoder takes that, so the full checks will name the fault.
        values.append(True if mask is None else mask)
        if priority is not None:
            values.append(priority)
        if version is not None:
            values.append(version)
        if route:
            values += [value for value in route.values() if value is not None]
        return values

    def _check(self, rows: Rows, route: Route) -> tuple[Rows, Shape]:
        """Runs the full checks. Returns the rows, and the shape along which they may be padded."""
        required = self._engine.route_keyword
        if required is not None and required not in route:
            raise TypeError(f"missing keyword argument {required!r}")
        keyword = required or self._engine.core.route_keyword
        if unknown := route.keys() - {keyword}:
            raise TypeError(f"add takes mask, priority and version, but got {min(unknown)}=.")
        if keyword is not None:
            rows = rows._replace(route=route.get(keyword))
        with SignalsHeld():  # NumPy turns an interrupt in JAX's dtype checks into another error.
            rows, batch_shape = self._engine.check_rows(self._state_spec, rows)
        context.refuse_tracers(rows)
        return rows, batch_shape

    def _guards(self, rows: Rows) -> dict[int, Guard]:
        """Returns, by column, what must check the values of later adds like this one."""
        guards: dict[int, Guard] = {}
        if rows.priority is not None:
            after_items_and_mask = self._item_structure.num_leaves + 1
            guards[after_items_and_mask] = guard_priorities
        core = self._engine.core
        if isinstance(core, EnvCore) and rows.route is not None:
            last_column = len(jax.tree.leaves(rows)) - 1
            guards[last_column] = functools.partial(guard_envs, core.num_envs)
        return guards

    def _as_write(self, rows: Rows) -> Write | None:
        """Returns a copy of checked rows for the queue, or None if they cannot go there."""
        if not self._monitor.deferred.donated.can_defer(rows):
            return None
        core = self._engine.core
        is_for_one_env = (
            isinstance(core, EnvCore) and rows.route is not None and not rows.route.ndim
        )
        if is_for_one_env and count_items(rows.items, self._item_spec) > _FEW_STEPS:
            return None
        return writes.of_rows(rows, self._item_spec, core.step_shape(rows), self.source)

    # Adding under the lock.

    def _lock_and_add(self, rows: Rows, batch_shape: Shape, timeout: float | None) -> None:
        write = self._as_write(rows)
        if write is None:
            self._when_allowed(functools.partial(self._add_now, rows, batch_shape), rows, timeout)
        else:
            self._when_allowed(functools.partial(self._monitor.defer, write), rows, timeout)

    def _add_now(self, rows: Rows, batch_shape: Shape, *, has_receipt: bool = False) -> Any:
        if batch_shape and not self._padder.keeps_length("add", batch_shape[0]):
            rows = rows._replace(mask=np.broadcast_to(rows.mask, batch_shape))
            rows = self._padder.pad("add", rows, batch_shape)
        return self._monitor.deferred.add_now(self.source, rows, has_receipt=has_receipt)

    def _when_allowed(self, add: Callable[[], T], rows: Rows, timeout: float | None) -> T:
        """Calls `add` under the lock: at once, or with a limit or a timeout, once it may."""
        monitor = self._monitor
        if timeout is None and monitor.limit is None:
            with monitor.locked() as deferred:
                deferred.resolve_delivery()
                self._check_may_add(rows)
                result = add()
                monitor.flow.note_add(num_slots=0)  # Only a limit would need their number.
                return result

        seconds = checks.seconds("timeout", timeout)

        def attempt(wait: Wait) -> T | NotYet:
            self._check_may_add(rows)
            needed = self._slots_needed(rows)
            obstacle = monitor.flow.obstacle_to_add(needed, TIMED_OUT if wait.is_late else wait)
            if obstacle is None:
                result = add()
                monitor.flow.note_add(needed.total)
                return result
            if wait.is_late:
                raise TimeoutError(f"After {seconds:g} s, the add still waits for {obstacle}.")
            return NOT_YET

        return monitor.wait_until(attempt, deadline=time.monotonic() + seconds)

    def _check_may_add(self, rows: Rows) -> None:
        self._monitor.check_open()
        core = self._engine.core
        if self._ledger.is_served and isinstance(core, EnvCore):
            envs = np.arange(core.num_envs) if rows.route is None else rows.route
            envs, is_added = np.broadcast_arrays(envs, rows.mask)
            self._ledger.check_envs_are_free(self.source, set(envs[is_added].tolist()))

    def _slots_needed(self, rows: Rows) -> SlotsNeeded:
        state = self._state_spec
        # Only the rows that finish a group need a slot, and only the state can tell which do.
        if isinstance(self._engine, GroupedEngine):
            deferred = self._monitor.deferred
            deferred.flush()
            state = deferred.donated.state
            rows = deferred.donated.off_other_devices(rows)
        return SlotsNeeded(self.source, np.atleast_1d(self._engine.slots_needed(state, rows)))
