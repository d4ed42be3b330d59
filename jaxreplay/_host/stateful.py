"""`Stateful`: a buffer that owns its state, for Python loops and threads.

This file has the public methods. Adds go on to `adder.py`, and samples, takes and pops to
`drawer.py`. Both wait in `Monitor.wait_until`, for what `flow.py` decides.

Two things make Ctrl-C safe. No signal handler runs under the lock (`_common/signals.py`), and a
draw counts only once its caller *claims* it (`delivery.py`).
"""

import functools
import multiprocessing.context
import multiprocessing.reduction
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NoReturn

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes, queries
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.eviction import Predicate
from jaxreplay._buffers.operation import Change
from jaxreplay._buffers.replay import AnyBuffer
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.disk import PathLike
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import context, placement, saves
from jaxreplay._host.adder import Adder
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.drawer import Drawer
from jaxreplay._host.keys import Keys
from jaxreplay._host.limit import RateLimit
from jaxreplay._host.monitor import Monitor
from jaxreplay._host.padding import Padder, unpad
from jaxreplay._host.prefetch import Prefetcher
from jaxreplay._host.requests import Request, checked_request
from jaxreplay._host.updater import Updater
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.view_base import View
from jaxreplay._storage.disk import DiskStorage
from jaxreplay._storage.host import HostStorage
from jaxreplay._wrappers.bucketed_engine import NO_BUCKET, BucketedEngine
from jaxreplay._wrappers.grouped_engine import GroupedEngine, drop_groups
from jaxreplay._wrappers.mixed_engine import MixedEngine
from jaxreplay._wrappers.sharded import Sharded
from jaxreplay.saving import _checkpoint

StorageChoice = HostStorage | DiskStorage | None


class Stateful:
    """Owns a state of `buffer`, and changes it in place: an add costs the same at any capacity.

    The methods are the buffer's, without `state` and `key`. Any number of threads and signal
    handlers may call them, but no other process. The state stays on its device.

    Small writes are queued, and every later read sees them. A call that raises changes no item.
    After Ctrl-C, an interrupted write has happened either whole or not at all. An interrupted
    *draw*, which is a `sample`, `take` or `pop`, has not happened.

    `add`, `sample` and `take` wait only with a limit or a `timeout` in seconds, and raise
    `TimeoutError` when that is up. Pass `math.inf` to wait without a deadline. `close` ends every
    wait, and a draw then returns what there is, which may be only invalid rows. Neither a timeout
    nor Ctrl-C ends a wait for another thread's call, which may be compiling or saving.

    Args:
        example: One item. A `Mixed` takes a tuple, with one for each source.
        storage: A `HostStorage` or `DiskStorage`. By default the items are on the device. A `Mixed`
            takes a tuple with one for each source, or a single `HostStorage` for all.
        limit: A `RateLimit`, which makes adds or draws wait. It remembers the size of each call,
            even of one that times out.

    >>> queue = jxr.Stateful(jxr.fifo(100), example=0)
    >>> queue.add(np.arange(3))
    >>> queue.pop(2).data.tolist(), len(queue)
    ([0, 1], 1)
    """

    def __init__(
        self,
        buffer: AnyBuffer,
        example: PyTree,
        *,
        seed: int = 0,
        storage: StorageChoice | tuple[StorageChoice, ...] = None,
        limit: RateLimit | None = None,
    ) -> None:
        if not isinstance(buffer, AnyBuffer) or isinstance(buffer, Sharded):
            raise ValueError(
                f"buffer must be a buffer such as jxr.fifo(1000), and not a Sharded, "
                f"but is {buffer!r}."
            )
        if limit is not None:
            checks.part("limit", limit, RateLimit, "jxr.RateLimit(8)")
        context.check_not_tracing()
        engine = buffer._engine
        self._storage = storage
        self._storage_configs = placement.checked_storages(engine, storage)
        self._item_specs = placement.checked_item_specs(engine, example)
        # Arguments are checked against these two, in ways that no hyperparameter affects.
        self._engine = engine
        self._state_spec = placement.state_spec_of(engine, self._item_specs)
        if isinstance(engine, MixedEngine):
            engine.check_alike(self._state_spec)

        empty = placement.empty_state(engine, self._item_specs, self._storage_configs)
        self._monitor = Monitor(DeferredState(buffer, empty, Keys.of(seed)), limit)
        sources = range(len(self._item_specs))
        self._adders = [Adder(self._monitor, self._state_spec, source) for source in sources]
        self._drawer = Drawer(self._monitor)
        self._updater = Updater(self._monitor, engine)
        self._padder = Padder()
        self._request = functools.partial(checked_request, engine, self._state_spec)
        # Checking even these arguments takes as long as several adds, so each `n` is checked once.
        check_n = functools.partial(self._request, "sample", by=None, view=None, where={})
        self._request_for_n = functools.cache(check_n)
        multiprocessing.reduction.ForkingPickler.register(type(self), _refuse_to_send)

    @property
    def buffer(self) -> Any:
        """The buffer whose state this owns.

        Assign one that differs only in hyperparameters to anneal those. New ones of the sampler
        reweigh every item, and a new `max_staleness` or `max_uses` evicts, both at O(capacity).
        """
        return self._monitor.deferred.buffer

    @buffer.setter
    def buffer(self, buffer: AnyBuffer) -> None:
        with self._monitor.changing(may_evict=True) as deferred:
            saves.check_annealed(deferred.buffer, buffer)
            buffer._engine.check_state(self._state_spec)
            deferred.anneal(buffer)

    @property
    def state(self) -> PyTree:
        """A copy of the state, with all items on the device. Assigning one copies it in."""
        with self._monitor.locked() as deferred:
            deferred.flush()
            return placement.copied_to_device(deferred.donated.state, self._state_spec)

    @state.setter
    def state(self, given: PyTree) -> None:
        with self._monitor.keeping_debt() as deferred:
            given = placement.checked_state(deferred.buffer._engine, given, self._state_spec)
            copy = functools.partial(placement.copied_into, given=given, buffer=deferred.buffer)
            if deferred.donated.host_stores:
                saves.overwrite(deferred, self._item_specs, copy, deferred.buffer, deferred.keys)
            else:
                deferred.replace(deferred.buffer, copy(deferred.donated.state), deferred.keys)

    def __len__(self) -> int:
        return self.size()

    def __repr__(self) -> str:
        return f"Stateful({self.buffer}, size={len(self)})"

    def add(
        self,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        timeout: float | None = None,
        **where: Any,
    ) -> None:
        """Adds one item or a batch. After `close` it raises `RuntimeError`.

        With a limit or a `timeout`, it waits for the limit, and under `Reject` until all its rows
        fit. With neither, it never waits.

        Args:
            mask: Rows where it is false are skipped. `mask`, `priority` and `version` are scalars
                or have one value per row, as in `Buffer.add`.
            where: `bucket=` for a `Bucketed`, or `group=` for a `Grouped`. A trajectory or sequence
                buffer may take `env=`. A `Mixed` takes `source=`, which is 0 by default.
        """
        adder = self._adder(where.pop("source", 0)) if where else self._adders[0]
        adder.add(items, mask, priority, version, where, timeout)

    def offer(
        self,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        timeout: float | None = None,
        **where: Any,
    ) -> Receipt:
        """Like `add`, but returns a `Receipt` with each row's outcome. It is never deferred."""
        adder = self._adder(where.pop("source", 0))
        return adder.offer(Rows(items, mask, priority, version), where, timeout)

    def sample(
        self,
        n: int | tuple[int, ...],
        *,
        replace: bool = True,
        by: Sampler | None = None,
        view: View | None = None,
        fields: Sequence[str] | None = None,
        timeout: float | None = None,
        **where: Any,
    ) -> Batch:
        """Returns a `Batch` whose fields lead with `n`, which may be a tuple. Each compiles once.

        With a limit or a `timeout`, it waits for the limit, and until something can be drawn. With
        neither, it raises `RuntimeError` if nothing can be.
        """
        has_defaults = replace is True and by is None and view is None and fields is None
        if has_defaults and type(n) is int and not where:
            request = self._request_for_n(n)
        else:
            request = self._request("sample", n, by, view, where, replace=replace, fields=fields)
        if timeout is None and self._monitor.limit is None:
            return self._drawer.sample_now(request)
        return self._drawer.wait_and_draw(request.raising_after(timeout))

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

        With a limit or a `timeout`, it waits as `sample` does, and with `partial=False` until it
        can have all `n`. With neither, it returns what there is, and does not raise.
        """
        request = self._request("take", n, by, view, where)
        if timeout is not None or self._monitor.limit is not None:
            request = request.raising_after(timeout)
        if not partial:
            request = request.waiting_for_all(self._only_source.core.capacity, partial=False)
        return self._drawer.wait_and_draw(request)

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
        ever. It never raises `TimeoutError`: if a limit still holds it when its time is up, it
        removes none. After `close`, it neither waits nor obeys the limit.

        An add that lacks room, or has timed out for lack of it, ends the wait early. If one is
        waiting, `partial=False` raises `ValueError`, since each would wait for the other.
        """
        request = self._request("pop", n, by, None, where)
        request = request.returning_after(timeout)
        return self._drawer.wait_and_draw(
            request.waiting_for_all(self._only_source.core.capacity, partial=partial)
        )

    def pop_ready(self, n: int, *, timeout: float | None = 0) -> tuple[int, Batch]:
        """Calls `Bucketed.pop_ready`, and can wait as `pop` does. Returns `(bucket, batch)`."""
        if not isinstance(self._engine, BucketedEngine):
            raise TypeError(f"A {type(self.buffer).__name__} has no pop_ready.")

        def with_bucket(batch: Batch) -> tuple[int, Batch]:
            if not np.asarray(batch.valid)[0]:
                return NO_BUCKET, batch
            first_slot = int(np.asarray(batch.ids.slot)[0])
            return first_slot // self._only_source.core.capacity, batch

        request = self._request("pop_ready", n, None, None, {})
        request = request.returning_after(timeout)._replace(finish=with_bucket)
        return self._drawer.wait_and_draw(
            request.waiting_for_all(self._only_source.core.capacity, partial=False)
        )

    def batches(
        self,
        n: int | tuple[int, ...],
        *,
        how: Literal["sample", "take", "pop"] = "sample",
        by: Sampler | None = None,
        view: View | None = None,
        fields: Sequence[str] | None = None,
        bucket: int | None = None,
        prefetch: int = 2,
        sharding: Any = None,
    ) -> Generator[Batch, None, None]:
        """Yields `Batch`es of `n` rows on the device. A draw counts only when it is yielded.

        Each waits until something can be drawn, so one of `take` or `pop` may have invalid rows.
        They end after `close`: if draws remove items, once none is left.

        Args:
            prefetch: How many samples are drawn ahead, and so how many draws old one may be. A
                `take` or `pop` is never drawn ahead.
            sharding: A device or a sharding, to which every field of a batch goes.
        """
        checks.choice("how", how, "sample", "take", "pop")
        depth = checks.whole_number("prefetch", prefetch, least=0)
        where = {} if bucket is None else {"bucket": bucket}
        request = self._request(how, n, by, view, where, fields=fields)
        request = request.raising_after(None)._replace(ends_on_close=True)
        if sharding is not None:
            request = request.placed_on(sharding)
        return _batches(self._drawer, request, depth if how == "sample" else 0)

    def update_priorities(
        self, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Sets the priorities of the items that are still stored."""
        self._updater.update(ids, priorities, mask)

    def update_items(self, ids: Ids, items: PyTree, *, mask: ArrayLike | None = None) -> None:
        """Writes fields of the items that are still stored."""
        with self._monitor.locked():
            self._change(changes.update_items(self._engine, self._state_spec, ids, items, mask))

    def reweigh(self) -> None:
        """Recomputes every weight, as for a state that another `alpha` or `temperature` filled."""
        self._change(changes.reweigh())

    def evict(self, which: Ids | Predicate, *, mask: ArrayLike | None = None) -> None:
        """Removes items by ids, or by a predicate of one item."""
        with self._monitor.locked() as deferred:
            deferred.resolve_delivery()
            deferred.flush()
            change = changes.evict(self._engine, deferred.donated.state, which, mask)
            self._change(change, may_evict=True)

    def end_episodes(self, mask: ArrayLike | None = None, *, source: int = 0) -> None:
        """Cuts the streams of a trajectory or sequence buffer. For a `Mixed`, of one `source`."""
        source = self._checked_source(source)
        with self._monitor.locked():
            self._change(changes.end_episodes(self._engine.sources()[source], mask), source)

    def drop_groups(self, group: ArrayLike) -> None:
        """Drops the unfinished groups of a `Grouped` that have these ids."""
        if not isinstance(self._engine, GroupedEngine):
            raise TypeError(f"A {type(self.buffer).__name__} has no drop_groups.")
        with self._monitor.locked():
            change = drop_groups(group)
            context.refuse_tracers(change)
            ids, _ = change.values
            self._change(self._padder.pad("drop_groups", change, ids.shape))

    def set_version(self, version: ArrayLike) -> None:
        """Sets the current policy version, and evicts what is now stale."""
        cores = [source.core for source in self.buffer._engine.sources()]
        may_evict = any(bound is not None for core in cores for bound in core.rules.expiry)
        with self._monitor.locked():
            self._change(changes.set_version(version), may_evict=may_evict)

    def window_ids(self, ids: Ids, *, view: View | None = None) -> Ids:
        """Returns `Ids` of shape [n, time]: every step of these windows."""
        with self._monitor.locked() as deferred:
            engine = deferred.donated.engine.with_view(view)
            return self._look_up(queries.window_ids, engine, checks.ids(ids))

    def steps_left(self, ids: Ids) -> jax.Array:
        """Returns int32 in the shape of `ids`: how many later steps of the episode are stored."""
        with self._monitor.locked() as deferred:
            return self._look_up(queries.steps_left, deferred.donated.engine, checks.ids(ids))

    def shift(self, ids: Ids, offset: ArrayLike) -> Ids:
        """Returns the ids of the steps `offset` later in the same episode, or null ids."""
        with self._monitor.locked() as deferred:
            ids = checks.ids(ids)
            offset = queries.checked_offset(ids, offset)
            return self._look_up(queries.shift, deferred.donated.engine, ids, offset)

    def get(
        self, ids: Ids, *, view: View | None = None, fields: Sequence[str] | None = None
    ) -> Batch:
        """Returns a `Batch` whose fields lead with the shape of `ids`."""
        with self._monitor.locked() as deferred:
            engine = deferred.donated.engine.for_get(self._state_spec, view, fields)
            planned = self._look_up(queries.get, engine, checks.ids(ids))
            return deferred.donated.fetch(engine, planned)

    def find(self, items: PyTree = None, *, keys: PyTree = None, **where: Any) -> Batch:
        """Returns a `Batch` with one row per query: its stored duplicate, or an invalid row."""
        self._engine.require_core(BufferCore, "find")
        with self._monitor.locked() as deferred:
            queries, batch_shape = self._only_source.check_queries(self._state_spec, items, keys)
            [source] = deferred.sources
            engine = source.select(**where)
            batch = deferred.find(engine, *self._padder.pad("find", queries, batch_shape))
            return unpad(batch, batch_shape)

    def contents(self, **where: Any) -> Batch:
        """Returns a `Batch` of `capacity` rows on the device: the items, then invalid rows."""
        with self._monitor.locked() as deferred:
            engine = deferred.donated.engine.select(**where)
            return deferred.donated.fetch(engine, deferred.read(type(engine).contents, engine))

    def size(self, *args: Any, **where: Any) -> int:
        """Returns the number of stored items."""
        with self._monitor.locked() as deferred:
            engine = deferred.donated.engine.select_or_all(*args, **where)
            return int(deferred.read(type(engine).size, engine))

    def can_sample(self, n: int = 1, **where: Any) -> bool:
        """Returns whether at least `n` items are stored, and one can be sampled."""
        with self._monitor.locked() as deferred:
            count = checks.per_row(n, np.int32, "n")
            engine = deferred.donated.engine.select_or_all(**where)
            return bool(deferred.read(type(engine).can_sample, engine, count))

    def total_weight(self, **where: Any) -> float:
        """Returns the sum of the sampler's weights."""
        with self._monitor.locked() as deferred:
            engine = deferred.donated.engine.select(**where)
            return float(deferred.read(type(engine).total_weight, engine))

    def stats(self, *args: Any, **where: Any) -> Stats:
        """Returns `Stats`: how many rows were added, refused and removed."""
        with self._monitor.locked() as deferred:
            engine = deferred.donated.engine.select_or_all(*args, **where)
            return deferred.read(type(engine).stats, engine)

    def close(self) -> None:
        """Refuses further adds, and wakes all who wait. What is stored can still be drawn."""
        self._monitor.close()

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        self._monitor.check_process()
        return self._monitor.closed

    def save(self, path: PathLike, *, extras: PyTree = None) -> None:
        """Writes a checkpoint as `jxr.save` does, with the random key and the limit's counts.

        Other calls and signal handlers wait meanwhile. The items are streamed, so this takes little
        memory.
        """
        # A signal handler that saves may have interrupted JAX while it traced something else.
        with jax.core.eval_context(), self._monitor.locked() as deferred:
            if extras is not None:
                deferred.ledger.check_may_save_extras(path)
            metadata, arrays = saves.packed(deferred, self._monitor.limit)
            _checkpoint.write(path, metadata, arrays, extras)

    def load(self, path: PathLike) -> None:
        """Resumes from a checkpoint, with its hyperparameters and, if it has one, its random key.

        It may come from any storage, or from `jxr.save`. It is verified, and then streamed over
        the items. If a disk fails midway, the buffer is left empty.
        """
        with self._monitor.locked(), _checkpoint.opened(path) as checkpoint:
            saves.load(self._monitor, self._item_specs, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            _refuse_to_send(self)  # It is inside something that pickles by itself.
        if not all(config is None or config._can_be_copied for config in self._storage_configs):
            raise TypeError("A Stateful on a DiskStorage cannot be copied. Use save and load.")
        with self._monitor.locked() as deferred:
            arrays = _checkpoint.as_arrays(*saves.packed(deferred, self._monitor.limit))
            return {
                "buffer": deferred.buffer,
                "example": self._engine.join(self._item_specs),
                "options": {"storage": self._storage, "limit": self._monitor.limit},
                "arrays": jax.device_get(arrays),
                "closed": self._monitor.closed,
            }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Stateful.__init__(self, saved["buffer"], saved["example"], **saved["options"])
        with self._monitor.locked():
            checkpoint = _checkpoint.Checkpoint.of_arrays(saved["arrays"])
            saves.load(self._monitor, self._item_specs, checkpoint)
        if saved["closed"]:
            self.close()

    @property
    def _only_source(self) -> Engine:
        """The engine, in a method that has refused a `Mixed`."""
        [source] = self._engine.sources()
        return source

    def _checked_source(self, source: int) -> int:
        if not isinstance(self._engine, MixedEngine) and source != 0:
            raise ValueError(f"source is {source!r}, but only a Mixed has sources.")
        return checks.whole_number("source", source, least=0, most=len(self._adders) - 1)

    def _adder(self, source: int) -> Adder:
        is_plainly_good = type(source) is int and 0 <= source < len(self._adders)
        return self._adders[source if is_plainly_good else self._checked_source(source)]

    def _look_up(
        self, method: Callable[..., PyTree], engine: Router, ids: Ids, *args: PyTree
    ) -> Any:
        """Returns the result of a function of `queries.py`. Call it under the lock."""
        first_axis = ids.shape[:1]
        padded = self._padder.pad(method, (ids, *args), first_axis)
        return unpad(self._monitor.deferred.read(method, engine, *padded), first_axis)

    def _change(
        self, change: Change, source: int | None = None, *, may_evict: bool = False
    ) -> None:
        """Carries out a change. Build it under the lock, so that no handler cuts its checks."""
        with self._monitor.changing(may_evict=may_evict) as deferred:
            if isinstance(change.target, Ids):
                context.refuse_tracers(change)
                change = self._padder.pad(change.step, change, change.target.shape)
            deferred.change_now(change, source)


def _batches(drawer: Drawer, request: Request, depth: int) -> Generator[Batch, None, None]:
    prefetcher = Prefetcher(request, depth) if depth else None
    try:
        while (batch := drawer.wait_and_draw(request, prefetcher)) is not None:
            yield batch
    finally:
        if prefetcher:
            prefetcher.close()


def _refuse_to_send(_: Stateful) -> NoReturn:
    raise RuntimeError(context.OTHER_PROCESS)
