"""Adds and draws, which may have to wait for each other."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._base.signals import signals_held
from jaxreplay._buffers import changes
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.rows import Rows
from jaxreplay._host import calls
from jaxreplay._host.keeper import Keeper
from jaxreplay._host.owner import Call
from jaxreplay._parts.samplers import Sampler
from jaxreplay._parts.views import View

_GAVE_UP = "gave up"  # A call that stops waiting may be one of a loop of them, so a flag stays.


class Request(NamedTuple):
    """The checked arguments of a draw."""

    fn: Callable[..., Any]  # from `calls`
    n: int
    by: Sampler | None = None
    view: View | None = None
    where: dict[str, Any] | None = None  # `bucket=`, which is checked while it is a host value
    replace: bool = True
    wants: int = 0  # It waits for so many rows, and for at least one.
    settles: int = 0  # When the wait is over it takes what there is, if that is so many.
    timeout: float = 0
    raises: bool = False  # Whether a timeout is an error instead.
    finish: Callable[..., Any] = lambda batch: batch  # Makes the result, while it can be undone.

    def aim(self, engine: Engine) -> Engine:
        return (engine if self.where is None else engine.at(**self.where)).through(self.view)

    def call(self, least: int) -> Call:
        if self.fn is calls.sample:
            return Call(self.fn, "nothing", True, (self.n, self.replace))
        return Call(self.fn, "state", True, (self.n, least))


class Traffic:
    """A call that lacks what only the other side can give raises a flag, which lifts the limit for
    that side. Each call that gets through lowers those flags, so their owners look again."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._lack_items: dict[Any, None] = {}
        self._lack_room: dict[Any, np.ndarray] = {}  # How much each add needs, in each member.

    def offer(self, fn: Callable[..., Any], rows: Rows, lead: Any, timeout: float | None) -> Any:
        """With no timeout, it does not wait at all."""
        keeper = self._keeper
        with keeper.lock:
            if lead and not keeper.lengths.is_exact(calls.add, lead[0]):
                rows = rows._replace(mask=np.broadcast_to(rows.mask, lead))
            rows = keeper.lengths.pad(calls.add, rows, lead)
            if timeout is not None:
                self._wait_to_add(rows, timeout)
            if keeper.closed:
                raise RuntimeError("This buffer is closed, so nothing can be added.")
            self._lack_items.clear()
            self._lack_room.pop(_GAVE_UP, None)
            keeper.changed.notify_all()
            call = Call(fn, "state", keeper.engine.core.adds_at_random, moves_items=True)
            return keeper.run(call, keeper.engine, rows)

    def draw(self, request: Request, cancelled: Callable[[], bool] = bool) -> Any:
        """The result of the call; or None, once it is cancelled."""
        keeper = self._keeper
        tried: list[Any] = []  # The limit's count before the last try, and that try's outputs.
        try:
            with keeper.lock:
                try:
                    return self._draw(request, cancelled, tried)
                except BaseException:
                    self._undo(request, tried)  # Before another thread can fill the slots.
                    raise
        except BaseException:
            self._undo(request, tried)  # A handler also runs as the lock is released.
            raise

    def _wait_to_add(self, rows: Rows, timeout: float) -> None:
        keeper, flag, deadline = self._keeper, object(), time.monotonic() + timeout
        pace, core = keeper.pace, keeper.engine.core
        try:
            while not keeper.closed and (pace or core.rejects):
                demand = keeper.engine.demand(keeper.owner.bare, rows)
                added, sizes = keeper.level()
                if core.rejects and demand.max() > core.capacity:
                    raise ValueError(
                        f"Waiting for room for {demand.max()} items cannot end: the capacity is "
                        "smaller."
                    )
                if pace and pace.expect(add=int(demand.sum())):
                    keeper.changed.notify_all()
                full = core.rejects and bool((sizes + demand > core.capacity).any())
                if not full and (
                    not pace or self._lack_items or pace.lets_add(added, int(demand.sum()))
                ):
                    return
                left = deadline - time.monotonic()
                self._show(self._lack_room, _GAVE_UP if left <= 0 and full else flag, full, demand)
                cause = "room" if full else "more draws, as the rate limit asks"
                self._wait(left, f"After {timeout:g} s, the add still waits for {cause}.")
        finally:
            self._lack_room.pop(flag, None)

    def _draw(self, request: Request, cancelled: Callable[[], bool], tried: list[Any]) -> Any:
        keeper, flag, deadline = self._keeper, object(), time.monotonic() + request.timeout
        pace, n = keeper.pace, request.n
        try:
            while not cancelled():
                engine = self._aim(request)
                if pace and not keeper.closed and pace.expect(draw=n):
                    keeper.changed.notify_all()
                free = not pace or keeper.closed or bool(self._blocked_adds(...))
                free = free or (pace is not None and pace.lets_draw(keeper.level()[0], n))
                last = keeper.closed or (not request.raises and time.monotonic() >= deadline)
                blocked = self._blocked_adds((request.where or {}).get("bucket", ...))
                if free or last:
                    least = (
                        n + 1 if not free else request.settles if last or blocked else request.wants
                    )
                    key, tried[:] = keeper.owner.key, (pace and pace.drawn, [])
                    *rest, batch = keeper.run(
                        request.call(least), engine, request.by, outputs=tried[1]
                    )
                    found = (
                        int(np.count_nonzero(np.asarray(batch.valid))) if pace or not last else n
                    )
                    if found or last:
                        self._note(request, found, free)
                        return request.finish(*rest, keeper.owner.complete(engine, batch))
                    keeper.owner.key = key  # So that draws do not depend on how often it looked.
                    if request.settles and blocked - {_GAVE_UP}:
                        raise ValueError(
                            f"This draw waits for {n} items while an add waits for room, so "
                            "neither could end. The capacity must hold both together."
                        )
                left = deadline - time.monotonic()
                self._show(self._lack_items, _GAVE_UP if left <= 0 and free else flag, free)
                cause = "items" if free else "more adds, as the rate limit asks"
                error = f"After {request.timeout:g} s, the draw still waits for {cause}."
                self._wait(left, error if request.raises else None)
            return None
        finally:
            self._lack_items.pop(flag, None)

    def _aim(self, request: Request) -> Engine:
        keeper = self._keeper
        if keeper.assigned:
            engine_of(keeper.buffer).draw_key(keeper.owner.bare, keeper.owner.key, request.by)
            keeper.assigned = request.by is not None
        return request.aim(keeper.engine)

    def _note(self, request: Request, found: int, free: bool) -> None:
        keeper = self._keeper
        if keeper.pace:
            keeper.pace.drawn += found
            self._show(self._lack_items, _GAVE_UP, free and found < request.wants)
        if found and (keeper.pace or self._lack_room):
            self._lack_room.clear()
            keeper.changed.notify_all()

    def _undo(self, request: Request, tried: list[Any]) -> None:
        """Takes back a draw that its caller will not get."""
        if not tried:
            return
        keeper = self._keeper
        with signals_held(), keeper.lock:
            if results := keeper.owner.results(tried[1]):
                if keeper.pace:
                    keeper.pace.drawn = tried[0]
                if request.fn is not calls.sample and np.asarray(results[-1].valid).any():
                    keeper.change(changes.undo(results[-1], taken=request.fn is calls.take))

    def _blocked_adds(self, member: Any) -> set[Any]:
        """The flags of those that still lack room in this member, or with `...` in any."""
        if not self._lack_room:
            return set()
        room = self._keeper.engine.core.capacity - self._keeper.level()[1]
        return {
            flag for flag, need in self._lack_room.items() if np.asarray(need > room)[member].any()
        }

    def _show(self, flags: dict[Any, Any], flag: Any, raised: bool, value: Any = None) -> None:
        if raised and flag not in flags:
            self._keeper.changed.notify_all()
        if raised:
            flags[flag] = value
        else:
            flags.pop(flag, None)

    def _wait(self, left: float, error: str | None) -> None:
        if left <= 0 and error:
            raise TimeoutError(error)
        self._keeper.changed.wait(min(left, threading.TIMEOUT_MAX))
