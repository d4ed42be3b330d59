"""A buffer that owns its state, for Python loops and threads."""

import math
from collections.abc import Callable, Generator
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.disk import PathLike
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.signals import signals_held
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.changes import Predicate, engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._host import calls, saves
from jaxreplay._host.keeper import Keeper
from jaxreplay._host.lengths import unpad
from jaxreplay._host.limit import RateLimit
from jaxreplay._host.prefetch import prefetched
from jaxreplay._host.traffic import Request, Traffic
from jaxreplay._parts.samplers import Sampler
from jaxreplay._parts.views import View
from jaxreplay._storage.disk import DiskStorage
from jaxreplay._storage.host import HostStorage, Place, can_be_copied
from jaxreplay._wrappers.buckets import Buckets
from jaxreplay._wrappers.groups import Groups
from jaxreplay.saving import _checkpoint


class Stateful:
    """Owns a state of `buffer`, and changes it in place: an add costs the same at any capacity.

    The methods are the buffer's, without `state` and `key`. Any number of threads may call them.
    A call that raises changes nothing. If a signal handler raises, as on Ctrl-C, the call has
    happened whole or not at all, and a `pop` or `take` not at all. The state stays on its device.

    Args:
        storage: A `HostStorage` or `DiskStorage`. By default the items are on the device.
        limit: A `RateLimit`, which blocks adds or samples. A `timeout`, in seconds, ends the wait
            with `TimeoutError`.

    >>> queue = jxr.Stateful(jxr.fifo(100), example=0)
    >>> queue.add(np.arange(3))
    >>> queue.pop(2).data.tolist(), len(queue)
    ([0, 1], 1)
    """

    def __init__(
        self,
        buffer: Any,
        example: PyTree,
        *,
        seed: int = 0,
        storage: HostStorage | DiskStorage | None = None,
        limit: RateLimit | None = None,
    ) -> None:
        if not isinstance(engine_of(buffer), Core | Buckets | Groups):
            raise ValueError(
                f"buffer must be a buffer such as jxr.fifo(1000), and not a Mixed or a Sharded, "
                f"but is {buffer!r}."
            )
        if storage is not None:
            checks.part("storage", storage, Place, "jxr.HostStorage()")
        if limit is not None:
            checks.part("limit", limit, RateLimit, "jxr.RateLimit(8)")
        self._keeper = Keeper(buffer, checks.item_spec(example), seed, storage, limit)
        self._traffic = Traffic(self._keeper)

    @property
    def buffer(self) -> Any:
        """The description whose state this owns.

        Assign one that differs only in hyperparameters to anneal those. New ones of the sampler
        reweigh every item, and a new `max_staleness` or `max_uses` evicts, both at O(capacity).
        """
        return self._keeper.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        saves.check_annealed(self.buffer, buffer)
        engine_of(buffer).check(self._keeper.blank)
        self._keeper.anneal(buffer)

    @property
    def state(self) -> PyTree:
        """A copy of the state, with all items on the device. Assigning one copies it in."""
        return self._keeper.copy()

    @state.setter
    def state(self, state: PyTree) -> None:
        engine_of(self.buffer).check(state)
        if _layout(state) != _layout(self._keeper.blank):
            raise ValueError(f"state is a {state}, but this holds a {self._keeper.blank}.")
        self._keeper.assign(state)

    def __len__(self) -> int:
        return self.size()

    def __repr__(self) -> str:
        return f"Stateful({self.buffer}, size={len(self)})"

    def add(self, items: PyTree, *, timeout: float | None = None, **per_row: Any) -> None:
        """Adds one item or a batch. After `close` it raises `RuntimeError`.

        With a limit or a `timeout`, it waits for the limit, and under `Reject` until all its rows
        fit. With neither, it never waits.
        """
        rows, lead = self._keeper.engine.rows(self._keeper.blank, items, **per_row)
        self._traffic.offer(calls.add, rows, lead, self._patience(timeout))

    def offer(self, items: PyTree, *, timeout: float | None = None, **per_row: Any) -> Receipt:
        """Like `add`, but returns a `Receipt` with each row's outcome."""
        rows, lead = self._keeper.engine.rows(self._keeper.blank, items, **per_row)
        (receipt,) = self._traffic.offer(calls.offer, rows, lead, self._patience(timeout))
        return unpad(receipt, lead)

    def sample(
        self,
        n: int,
        *,
        replace: bool = True,
        by: Sampler | None = None,
        view: View | None = None,
        timeout: float | None = None,
        **where: Any,
    ) -> Batch:
        """Returns a `Batch` whose fields are [n, ...]. Each value of `n` compiles once.

        With a limit or a `timeout`, it waits for the limit, and until something can be drawn.
        """
        request = self._request(calls.sample, n, by, view, where, self._patience(timeout))
        return self._traffic.draw(request._replace(replace=replace))

    def take(
        self,
        n: int,
        *,
        by: Sampler | None = None,
        partial: bool = True,
        view: View | None = None,
        timeout: float | None = None,
        **where: Any,
    ) -> Batch:
        """Returns a `Batch` of `n` rows with up to `n` distinct items, and counts a use of each.

        It waits as `sample` does; with `partial=False`, until it can have all `n`.
        """
        request = self._request(calls.take, n, by, view, where, self._patience(timeout))
        return self._traffic.draw(request if partial else self._whole(request, partial))

    def pop(
        self,
        n: int,
        *,
        partial: bool = True,
        by: Sampler | None = None,
        timeout: float | None = 0,
        **where: Any,
    ) -> Batch:
        """Removes up to `n` items (`partial=False`: `n` or none), and returns a `Batch` of `n`.

        It first waits until it can have all `n`, for at most `timeout` seconds, or with None for
        as long as it takes. `close` ends the wait. If a limit still holds it then, it removes none.
        """
        request = self._request(calls.pop, n, by, None, where, checks.seconds("timeout", timeout))
        return self._traffic.draw(self._whole(request, partial)._replace(raises=False))

    def pop_ready(self, n: int, *, timeout: float | None = 0) -> tuple[int, Batch]:
        """`Bucketed.pop_ready`, which can wait as `pop` does. Returns `(bucket, batch)`."""
        if not isinstance(self._keeper.engine, Buckets):
            raise TypeError(f"A {type(self.buffer).__name__} has no pop_ready.")
        timeout = checks.seconds("timeout", timeout)
        request = self._request(calls.pop_ready, n, None, None, None, timeout)
        request = request._replace(raises=False, finish=lambda bucket, batch: (int(bucket), batch))
        return self._traffic.draw(self._whole(request, False))

    def batches(
        self,
        n: int,
        *,
        how: Literal["sample", "take", "pop"] = "sample",
        by: Sampler | None = None,
        view: View | None = None,
        bucket: int | None = None,
        prefetch: int = 2,
        sharding: Any = None,
    ) -> Generator[Batch, None, None]:
        """Yields `Batch`es of `n` rows on the device, prefetched by a thread.

        Each waits until something can be drawn, so one of `take` or `pop` may have invalid rows.
        They end after `close`: if draws remove items, once none is left. Leaving the loop ends the
        thread, and drops the batches that it had drawn.

        Args:
            prefetch: How many are drawn ahead, and so how many draws old one may be. With 0 there
                is no thread.
            sharding: A device or a sharding, to which every field of a batch goes.
        """
        checks.choice("how", how, "sample", "take", "pop")
        fn: Any = {"sample": calls.sample, "take": calls.take, "pop": calls.pop}[how]
        where = {} if bucket is None else {"bucket": bucket}
        request, keeper = self._request(fn, n, by, view, where, math.inf), self._keeper
        request.aim(keeper.engine)
        if not isinstance(sharding, jax.sharding.Sharding | jax.Device | None):
            raise ValueError(f"sharding must be a device or a Sharding, but is {sharding!r}.")
        if isinstance(sharding, jax.sharding.Sharding):
            try:
                sharding.shard_shape((n,))
            except ValueError as error:
                raise ValueError(f"sharding cannot split a batch of {n} rows: {error}") from None
        drains = how == "pop" or (how == "take" and keeper.engine.core.wears_out)
        x64 = jax.enable_x64.value  # Which each thread has its own of.

        def draw(cancelled: Callable[[], bool]) -> Batch | None:
            with jax.enable_x64(x64):
                batch = self._traffic.draw(
                    request, lambda: cancelled() or (self.closed and not drains)
                )
                if batch is None or (self.closed and not np.asarray(batch.valid).any()):
                    return None
                return batch if sharding is None else jax.device_put(batch, sharding)

        return prefetched(draw, keeper.wake, checks.whole_number("prefetch", prefetch, least=0))

    def update_priorities(
        self, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Sets the priorities of the items that are still stored."""
        keeper = self._keeper
        keeper.change(changes.update_priorities(keeper.engine.core, ids, priorities, mask))

    def update_items(self, ids: Ids, items: PyTree, *, mask: ArrayLike | None = None) -> None:
        """Writes fields of the items that are still stored."""
        keeper = self._keeper
        keeper.change(changes.update_items(keeper.engine, keeper.blank, ids, items, mask))

    def reweigh(self) -> None:
        """Recomputes every weight, as for a state that another `alpha` or `temperature` filled."""
        self._keeper.change(changes.REWEIGH)

    def evict(self, which: Ids | Predicate, *, mask: ArrayLike | None = None) -> None:
        """Removes items by ids, or by a predicate of one item."""
        with (keeper := self._keeper).lock:
            keeper.change(changes.evict(keeper.engine, keeper.owner.state, which, mask))

    def end_episodes(self, mask: ArrayLike | None = None) -> None:
        """`TrajectoryBuffer.end_episodes`."""
        self._keeper.change(changes.end_episodes(self._keeper.engine, mask))

    def set_version(self, version: ArrayLike) -> None:
        """Sets the current policy version, and evicts what is now stale."""
        self._keeper.change(changes.set_version(version))

    def window_ids(self, ids: Ids, *, view: View | None = None) -> Ids:
        """Returns `Ids` of shape [n, time]: every step of these windows."""
        ids, engine = checks.ids(ids), self._keeper.engine.through(view)
        return self._keeper.look_up(calls.window_ids, engine, (ids,), ids.slot.shape)

    def get(self, ids: Ids, *, view: View | None = None) -> Batch:
        """Returns a `Batch` with one row per id."""
        ids, engine = checks.ids(ids), self._keeper.engine.through(view)
        return self._keeper.look_up(calls.get, engine, (ids,), ids.slot.shape)

    def find(self, items: PyTree = None, *, keys: PyTree = None, **where: Any) -> Batch:
        """Returns a `Batch` with one row per query: its stored duplicate, or an invalid row."""
        keeper = self._keeper
        queries = changes.queries(keeper.engine, keeper.blank, items, keys)
        return keeper.look_up(calls.find, keeper.engine.at(**where), *queries)

    def contents(self, **where: Any) -> Batch:
        """Returns a `Batch` of `capacity` rows on the device: the items, then invalid rows."""
        return self._keeper.look_up(calls.contents, self._keeper.engine.at(**where), (), ())

    def size(self, *args: Any, **where: Any) -> int:
        """Returns the number of stored items."""
        return int(self._keeper.read(self.buffer.size, *args, **where))

    def can_sample(self, n: int = 1, **where: Any) -> bool:
        """Returns whether at least `n` items are stored, and one can be sampled."""
        return bool(self._keeper.read(self.buffer.can_sample, n, **where))

    def total_weight(self, **where: Any) -> float:
        """Returns the sum of the sampler's weights."""
        return float(self._keeper.read(self.buffer.total_weight, **where))

    def stats(self, *args: Any, **where: Any) -> Stats:
        """Returns `Stats`: how many rows were added, refused and removed."""
        return self._keeper.read(self.buffer.stats, *args, **where)

    def close(self) -> None:
        """Refuses further adds, and wakes all who wait. What is stored can still be drawn."""
        with self._keeper.lock:
            self._keeper.closed = True
            self._keeper.wake()

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._keeper.closed

    def save(self, path: PathLike, *, extras: PyTree = None) -> None:
        """`jxr.save`, with the random key and the limit's counts.

        Other calls and signal handlers wait meanwhile. The items are streamed, so this takes little
        memory.
        """
        with self._keeper.lock, signals_held():
            _checkpoint.write(path, *saves.packed(self._keeper), extras)

    def load(self, path: PathLike) -> None:
        """Resumes from a checkpoint, with its hyperparameters and, if it has one, its random key.

        It may come from any storage, or from `jxr.save`. It is verified, and then streamed over
        the items. If a disk fails midway, the buffer is left empty.
        """
        with self._keeper.lock, _checkpoint.opened(path) as source:
            saves.load(self._keeper, source)

    def __getstate__(self) -> dict[str, Any]:
        with (keeper := self._keeper).lock:
            if not can_be_copied(keeper.place):
                raise TypeError("A Stateful on a DiskStorage cannot be copied. Use save and load.")
            return {
                "buffer": keeper.buffer,
                "example": keeper.spec,
                "options": {"storage": keeper.place, "limit": keeper.limit},
                "arrays": jax.device_get(_checkpoint.as_arrays(*saves.packed(keeper))),
                "closed": keeper.closed,
            }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Stateful.__init__(self, saved["buffer"], saved["example"], **saved["options"])
        saves.load(self._keeper, _checkpoint.Source.of(saved["arrays"]))
        self._keeper.closed = saved["closed"]

    def _patience(self, timeout: float | None) -> float | None:
        """How long a call waits, or None if it is not one that waits."""
        if timeout is None and not self._keeper.pace:
            return None
        return checks.seconds("timeout", timeout)

    def _request(
        self, fn: Any, n: int, by: Any, view: Any, where: Any, patience: float | None
    ) -> Request:
        engine = self._keeper.engine
        if fn is calls.pop:
            engine.core_as(BufferCore, "pop")
        elif fn is calls.take:
            engine.core.check_uses("take")
        engine.core.check_by(by)
        n = checks.whole_number("n", n)
        return Request(fn, n, by, view, where, timeout=patience or 0, raises=patience is not None)

    def _whole(self, request: Request, partial: bool) -> Request:
        """The request, but one that waits for all its rows."""
        if request.timeout and request.n > self.buffer.capacity:
            raise ValueError(f"Waiting for {request.n} items cannot end: the capacity is smaller.")
        return request._replace(wants=request.n, settles=0 if partial else request.n)


def add_unpaced(replay: Stateful, items: PyTree, **per_row: Any) -> None:
    """An add of logged data, which no limit holds back or counts."""
    with (keeper := replay._keeper).lock, keeper.unpaced():
        replay._traffic.offer(calls.add, *keeper.engine.rows(keeper.blank, items, **per_row), None)


def _layout(state: PyTree) -> Any:
    return jax.tree.structure(state), [(x.shape, x.dtype) for x in jax.tree.leaves(state)]
