"""A request for a batch, and a batch that is on its way to the caller."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host.calls import DrawKind, draw_kind
from jaxreplay._host.writes import Write
from jaxreplay._parts.samplers import Sampler
from jaxreplay._parts.views import View
from jaxreplay._wrappers.sources import Sources


class Request(NamedTuple):
    """The checked arguments of a draw."""

    kind: DrawKind
    by: Sampler | None
    view: View | None
    where: dict[str, Any]  # The bucket, if there are any.
    timeout: float = 0
    raises_on_timeout: bool = False  # Otherwise it returns what there is.
    rows_awaited: int = 0  # It waits for so many rows, and for at least one.
    rows_required: int = 0  # When the wait is over it takes what there is, if that is so many.
    finish: Callable[[Batch], Any] | None = None  # Makes the result, before anything is spent.

    @property
    def is_usual(self) -> bool:
        """Whether it goes by the buffer's own sampler and view."""
        return self.by is None and self.view is None

    def engine_to_draw_from(self, engine: Any) -> Any:
        if self.kind.method == "pop_ready":
            return engine
        return engine.at(**self.where).through(self.view)


def checked(
    engine: Any,
    method: Any,
    n: Any,
    by: Sampler | None,
    view: View | None,
    where: dict[str, Any],
    *,
    replace: bool = True,
) -> Request:
    """Returns a request that does not wait, after checking that this buffer can serve it."""
    if method == "pop":
        engine.core_as(BufferCore, "pop")
    if method == "take":
        engine.core_as(Core, "take").check_uses("take")
    if isinstance(engine, Sources) and (by is not None or not replace or where):
        raise ValueError(
            "A Mixed samples from all its sources, with replacement and by their own samplers. "
            "It takes only n and view."
        )
    engine.core.check_by(by)
    if method != "sample":
        checks.whole_number("n", n)
    request = Request(draw_kind(method, checks.batch_shape(n), bool(replace)), by, view, where)
    with SignalsHeld():  # NumPy turns an interrupt in JAX's dtype checks into another error.
        request.engine_to_draw_from(engine)
    return request


def timing_out(request: Request, timeout: float | None) -> Request:
    """Returns the request as one that waits for rows, and raises when its time is up."""
    return request._replace(timeout=checks.seconds("timeout", timeout), raises_on_timeout=True)


def awaiting_all(request: Request, engine: Any, *, partial: bool) -> Request:
    """Returns the request as one that waits until it can have all its rows."""
    rows = request.kind.rows
    if request.timeout and rows > engine.core.capacity:
        raise ValueError(f"Waiting for {rows} items cannot end: the capacity is smaller.")
    return request._replace(rows_awaited=rows, rows_required=0 if partial else rows)


def placed_on(request: Request, sharding: Any) -> Request:
    """Returns the request as one whose batch goes to a device or a sharding."""
    if not isinstance(sharding, jax.sharding.Sharding | jax.Device):
        raise ValueError(f"sharding must be a device or a Sharding, but is {sharding!r}.")
    if isinstance(sharding, jax.sharding.Sharding):
        try:
            sharding.shard_shape(request.kind.shape)
        except ValueError as error:
            rows = " by ".join(map(str, request.kind.shape))
            raise ValueError(f"sharding cannot split a batch of {rows} rows: {error}") from None
    return request._replace(finish=lambda batch: jax.device_put(batch, sharding))


class Delivery:
    """A draw that has changed nothing yet. It counts only if its caller claims it.

    The caller does so as its very last step, outside the lock. Until then, the next call to take
    the lock cancels the draw, and its caller, if it is still there, draws again. So an interrupted
    draw needs no clean-up. The first verdict stands, and giving one is a single step.
    """

    def __init__(self, rows: int = 0, removal: Write | None = None) -> None:
        self.rows = rows  # How many are valid, if a limit needs to know.
        self.removal = removal  # What a `take` or `pop` does to its items.
        self._verdicts: list[bool] = []

    def claim(self) -> bool:
        """Returns whether the result is now the caller's."""
        self._verdicts += [True]
        return self._verdicts[0]

    def cancel(self) -> bool:
        """Returns whether the draw is void, which it is unless it was claimed first."""
        self._verdicts += [False]
        return not self._verdicts[0]

    @property
    def is_claimed(self) -> bool:
        return self._verdicts[:1] == [True]
