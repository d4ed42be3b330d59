"""Takes an add by the quickest way that it can go: into the queue, or straight to the state."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.pytrees import PyTree, flatten
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host import context, writes
from jaxreplay._host.lengths import Lengths, unpad
from jaxreplay._host.monitor import Demand, Monitor
from jaxreplay._host.recipes import Recipes
from jaxreplay._host.writes import Write
from jaxreplay._wrappers.groups import Groups

T = TypeVar("T")
Shape = tuple[int, ...]

_AFTER_MASK = "priority", "version", "bucket", "group"  # In the order of their fields in `Rows`.


class Adder:
    """Adds to one source of a `Stateful`. `per_row` holds the keyword arguments of an add."""

    def __init__(self, monitor: Monitor, blank: PyTree, source: int) -> None:
        self.source = source
        self._monitor = monitor
        self._blank = blank
        self._engine = monitor.state.donated.engine.sources()[source]
        self._item_spec = self._engine.item_spec(blank)
        self._item_structure = flatten(self._item_spec)[1]
        self._recipes = Recipes()
        self._lengths = Lengths()

    def add(self, items: PyTree, per_row: dict[str, Any], timeout: float | None) -> None:
        monitor = self._monitor
        if timeout is not None or monitor.limit is not None or monitor.closed:
            self._add_under_lock(*self._check(items, per_row), timeout)
            return

        values, keywords = self._values(items, per_row)
        write = self._recipes.follow(values, keywords)
        if write is None:
            rows, lead = self._check(items, per_row)
            write = self._as_write(rows)
            if write is None:
                self._add_under_lock(rows, lead, None)
                return
            after_mask = self._item_structure.num_leaves + 1
            priority = None if rows.priority is None else after_mask
            self._recipes.learn(values, keywords, write, priority)
        monitor.defer(write)

    def offer(self, items: PyTree, per_row: dict[str, Any], timeout: float | None) -> Receipt:
        rows, lead = self._check(items, per_row)

        def offer() -> Receipt:
            return unpad(self._add_now(rows, lead, has_receipt=True), lead)

        return self._when_allowed(offer, rows, timeout)

    def add_logged(self, items: PyTree, **per_row: Any) -> None:
        """Adds logged data, which no limit holds back or counts."""
        rows, lead = self._check(items, per_row)
        with self._monitor.keeping_debt():
            self._monitor.check_open()
            self._add_now(rows, lead)

    def _values(self, items: PyTree, per_row: dict[str, Any]) -> tuple[list[Any], Any]:
        """Returns the arguments that become the leaves of `Rows`, and which keywords were given."""
        try:
            values = self._item_structure.flatten_up_to(items)
        except (TypeError, ValueError):
            return [], ()  # No recipe fits these, so the full checks will name the fault.
        if not per_row:
            values.append(True)
            return values, ()
        given = {name: value for name, value in per_row.items() if value is not None}
        values.append(given.get("mask", True))
        values += [given[name] for name in _AFTER_MASK if name in given]
        return values, (tuple(per_row), tuple(given))

    def _check(self, items: PyTree, per_row: dict[str, Any]) -> tuple[Rows, Shape]:
        """Runs the full checks. Returns the rows, and the shape along which they may be padded."""
        with SignalsHeld():  # NumPy turns an interrupt in JAX's dtype checks into another error.
            rows, lead = self._engine.rows(self._blank, items, **per_row)
        context.refuse_tracers(rows)
        return rows, lead

    def _as_write(self, rows: Rows) -> Write | None:
        if not self._monitor.state.donated.can_defer(rows):
            return None
        return writes.of_rows(rows, self._item_spec, self._engine.core.step_shape, self.source)

    def _add_under_lock(self, rows: Rows, lead: Shape, timeout: float | None) -> None:
        write = self._as_write(rows)
        if write is None:
            self._when_allowed(lambda: self._add_now(rows, lead), rows, timeout)
        else:
            self._when_allowed(lambda: self._monitor.defer(write), rows, timeout)

    def _add_now(self, rows: Rows, lead: Shape, *, has_receipt: bool = False) -> Any:
        if lead and not self._lengths.is_exact("add", lead[0]):
            rows = rows._replace(mask=np.broadcast_to(rows.mask, lead))
            rows = self._lengths.pad("add", rows, lead)
        return self._monitor.state.add_now(self.source, rows, has_receipt=has_receipt)

    def _when_allowed(self, add: Callable[[], T], rows: Rows, timeout: float | None) -> T:
        if timeout is not None or self._monitor.limit is not None:
            timeout = checks.seconds("timeout", timeout)
        return self._monitor.add(add, lambda: self._demand(rows), timeout)

    def _demand(self, rows: Rows) -> Demand:
        state = self._blank
        if isinstance(self._engine, Groups):  # Only the rows that finish a group need a slot.
            self._monitor.state.flush()
            state = self._monitor.state.donated.state
            rows = self._monitor.state.donated.nearby(rows)
        return Demand(self.source, np.atleast_1d(self._engine.demand(state, rows)))
