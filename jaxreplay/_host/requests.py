"""A request for a batch: the checked arguments of a `sample`, `take` or `pop` of `Stateful`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Router
from jaxreplay._common.pytrees import PyTree
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._host.calls import DrawKind, DrawMethod, draw_kind
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.view_base import View
from jaxreplay._wrappers.mixed_engine import MixedEngine


class Request(NamedTuple):
    """What to draw, and how to wait for it. By default it does not wait.

    Attributes:
        where: The bucket to draw from, as a keyword argument, if the buffer has buckets.
        timeout: The seconds for which it may wait.
        raises_on_timeout: Whether it then raises. Otherwise it returns what there is.
        rows_to_wait_for: It waits until it can have so many rows, and at least one.
        min_rows_at_end: Once waiting is over, it gives no rows unless it can have so many.
        ends_on_close: Whether it is one of a loop, which gives None once the buffer has closed.
        finish: Makes the caller's result of the batch. If that fails, the draw has no effect.
    """

    kind: DrawKind
    by: Sampler | None
    view: View | None
    where: dict[str, Any]
    timeout: float = 0
    raises_on_timeout: bool = False
    rows_to_wait_for: int = 0
    min_rows_at_end: int = 0
    ends_on_close: bool = False
    finish: Callable[[Batch], object] | None = None

    @property
    def has_own_parts(self) -> bool:
        """Whether it goes by the buffer's own sampler and view."""
        return self.by is None and self.view is None

    def engine_to_draw_from(self, engine: Router) -> Router:
        """Returns the buffer's engine, narrowed to the bucket, the view and the fields."""
        if self.kind.method == "pop_ready":  # It chooses its bucket as it runs.
            return engine
        return engine.select(**self.where).with_view(self.view).with_fields(self.kind.fields)

    def raising_after(self, timeout: float | None) -> "Request":
        """Returns the request as one that waits, and raises `TimeoutError` when its time is up."""
        return self._replace(timeout=checks.seconds("timeout", timeout), raises_on_timeout=True)

    def returning_after(self, timeout: float | None) -> "Request":
        """Returns the request as one that waits, and returns what there is when its time is up."""
        return self._replace(timeout=checks.seconds("timeout", timeout), raises_on_timeout=False)

    def waiting_for_all(self, capacity: int, *, partial: bool) -> "Request":
        """Returns the request as one that waits for all its rows. If `partial`, fewer will do."""
        num_rows = self.kind.num_rows
        if self.timeout and num_rows > capacity:
            raise ValueError(f"Waiting for {num_rows} items cannot end: the capacity is smaller.")
        return self._replace(rows_to_wait_for=num_rows, min_rows_at_end=0 if partial else num_rows)

    def placed_on(self, sharding: object) -> "Request":
        """Returns the request as one whose batch goes to a device or a sharding."""
        if not isinstance(sharding, Sharding | jax.Device):
            raise ValueError(f"sharding must be a device or a Sharding, but is {sharding!r}.")
        if isinstance(sharding, Sharding):
            try:
                sharding.shard_shape(self.kind.shape)
            except ValueError as error:
                rows = " by ".join(map(str, self.kind.shape))
                raise ValueError(f"sharding cannot split a batch of {rows} rows: {error}") from None
        return self._replace(finish=lambda batch: jax.device_put(batch, sharding))


def checked_request(
    engine: Router,
    state_spec: PyTree,
    method: DrawMethod,
    n: int | tuple[int, ...],
    by: Sampler | None,
    view: View | None,
    where: dict[str, Any],
    *,
    replace: bool = True,
    fields: object = None,
) -> Request:
    """Returns a request that does not wait, after checking that this buffer can serve it."""
    if method == "pop":
        engine.require_core(BufferCore, "pop")
    if method == "take":
        engine.require_core(Core, "take").check_counts_uses("take")  # type: ignore[type-abstract]
    if isinstance(engine, MixedEngine) and (by is not None or not replace or where):
        raise ValueError(
            "A Mixed samples from all its sources, with replacement and by their own samplers. "
            "It takes only n, view and fields."
        )
    for source in engine.sources():
        source.core.check_by(by)
    if method != "sample":
        checks.whole_number("n", n)  # Only a sample may have several axes.
    shape = checks.sample_shape(n)
    with SignalsHeld():  # NumPy turns an interrupt in JAX's dtype checks into another error.
        names = engine.with_view(view).check_fields(state_spec, fields)
        request = Request(draw_kind(method, shape, bool(replace), names), by, view, where)
        request.engine_to_draw_from(engine)  # This checks the bucket.
    return request
