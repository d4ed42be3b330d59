"""A buffer that owns its state, for Python loops and threads."""

import functools
import multiprocessing.context
import multiprocessing.reduction
from collections.abc import Generator
from typing import Any, Literal, NoReturn

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes
from jaxreplay._buffers.changes import Predicate, engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change
from jaxreplay._common.disk import PathLike
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import context, draws, placement, saves
from jaxreplay._host.adder import Adder
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.draws import Request
from jaxreplay._host.keys import Keys
from jaxreplay._host.lengths import Lengths, unpad
from jaxreplay._host.limit import RateLimit
from jaxreplay._host.monitor import Monitor
from jaxreplay._host.prefetch import Prefetcher
from jaxreplay._host.updater import Updater
from jaxreplay._parts.samplers import Sampler
from jaxreplay._parts.views import View
from jaxreplay._storage.disk import DiskStorage
from jaxreplay._storage.host import HostStorage, can_be_copied
from jaxreplay._wrappers.buckets import Buckets
from jaxreplay._wrappers.groups import Groups, drop_groups
from jaxreplay._wrappers.sources import Sources
from jaxreplay.saving import _checkpoint

StorageChoice = HostStorage | DiskStorage | None


class Stateful:
    """Owns a state of `buffer`, and changes it in place: an add costs the same at any capacity.

    The methods are the buffer's, without `state` and `key`. Any number of threads and signal
    handlers may call them, but no other process. Small writes are deferred, which no result shows.
    A call that raises changes nothing. If a signal handler raises, as on Ctrl-C, the call has
    happened whole or not at all, and a draw not at all. The state stays on its device.

    Args:
        example: One item. A `Mixed` takes a tuple, with one for each source.
        storage: A `HostStorage` or `DiskStorage`. By default the items are on the device. A `Mixed`
            takes a tuple with one for each source, or a single `HostStorage` for all.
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
        storage: StorageChoice | tuple[StorageChoice, ...] = None,
        limit: RateLimit | None = None,
    ) -> None:
        engine = engine_of(buffer)
        if not isinstance(engine, Core | Buckets | Groups | Sources):
            raise ValueError(
                f"buffer must be a buffer such as jxr.fifo(1000), and not a Sharded, "
                f"but is {buffer!r}."
            )
        if limit is not None:
            checks.part("limit", limit, RateLimit, "jxr.RateLimit(8)")
        context.check_not_tracing()
        self._storage = storage
        self._places = placement.checked_places(engine, storage)
        self._specs = placement.checked_specs(engine, example)
        # Arguments are checked against these two, which do not depend on the hyperparameters.
        self._engine: Any = engine
        self._blank = placement.blank_state(engine, self._specs)
        if isinstance(engine, Sources):
            engine.check_alike(self._blank)

        empty = placement.empty_state(engine, self._specs, self._places)
        state = DeferredState(buffer, empty, Keys.of(seed))
        self._monitor = Monitor(state, limit)
        self._lengths = Lengths()
        self._updater = Updater(self._monitor, engine.core)
        self._adders = [Adder(self._monitor, self._blank, i) for i in range(len(self._specs))]
        # Checking even these arguments takes as long as several adds.
        plain = functools.partial(draws.checked, engine, "sample", by=None, view=None, where={})
        self._plain_request = functools.cache(plain)
        multiprocessing.reduction.ForkingPickler.register(type(self), _refuse_to_send)

    @property
    def buffer(self) -> Any:
        """The description whose state this owns.

        Assign one that differs only in hyperparameters to anneal those. New ones of the sampler
        reweigh every item, and a new `max_staleness` or `max_uses` evicts, both at O(capacity).
        """
        return self._monitor.state.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        with self._monitor.changing(may_evict=True) as state:
            saves.check_annealed(state.buffer, buffer)
            engine_of(buffer).check(self._blank)
            state.anneal(buffer)

    @property
    def state(self) -> PyTree:
        """A copy of the state, with all items on the device. Assigning one copies it in."""
        with self._monitor.locked() as state:
            state.flush()
            return placement.copied_to_device(state.donated.state, self._blank)

    @state.setter
    def state(self, given: PyTree) -> None:
        with self._monitor.keeping_debt() as state:
            given = placement.checked_state(engine_of(state.buffer), given, self._blank)
            copy = functools.partial(placement.copied_into, given=given, buffer=state.buffer)
            if state.donated.stores:
                saves.overwrite(state, self._specs, copy, state.buffer, state.keys)
            else:
                state.replace(state.buffer, copy(state.donated.state), state.keys)

    def __len__(self) -> int:
        return self.size()

    def __repr__(self) -> str:
        return f"Stateful({self.buffer}, size={len(self)})"

    def add(self, items: PyTree, *, timeout: float | None = None, **per_row: Any) -> None:
        """Adds one item or a batch. After `close` it raises `RuntimeError`.

        With a limit or a `timeout`, it waits for the limit, and under `Reject` until all its rows
        fit. With neither, it never waits. A `Mixed` takes `source=`, which is 0 by default.
        """
        adder = self._adder(per_row.pop("source", 0)) if per_row else self._adders[0]
        adder.add(items, per_row, timeout)

    def offer(self, items: PyTree, *, timeout: float | None = None, **per_row: Any) -> Receipt:
        """Like `add`, but returns a `Receipt` with each row's outcome. It is never deferred."""
        adder = self._adder(per_row.pop("source", 0))
        return adder.offer(items, per_row, timeout)

    def sample(
        self,
        n: int | tuple[int, ...],
        *,
        replace: bool = True,
        by: Sampler | None = None,
        view: View | None = None,
        timeout: float | None = None,
        **where: Any,
    ) -> Batch:
        """Returns a `Batch` whose fields lead with `n`, which may be a tuple. Each compiles once.

        With a limit or a `timeout`, it waits for the limit, and until something can be drawn. With
        neither, it raises `RuntimeError` if nothing can be.
        """
        is_plain = type(n) is int and replace is True and by is None and view is None and not where
        if is_plain:
            request = self._plain_request(n)
        else:
            request = draws.checked(self._engine, "sample", n, by, view, where, replace=replace)
        if timeout is None and self._monitor.limit is None:
            return self._monitor.sample_now(request)
        return self._monitor.draw(draws.timing_out(request, timeout))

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
        request = draws.checked(self._engine, "take", n, by, view, where)
        if timeout is not None or self._monitor.limit is not None:
            request = draws.timing_out(request, timeout)
        if not partial:
            request = draws.awaiting_all(request, self._engine, partial=False)
        return self._monitor.draw(request)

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
        request = draws.checked(self._engine, "pop", n, by, None, where)
        request = request._replace(timeout=checks.seconds("timeout", timeout))
        return self._monitor.draw(draws.awaiting_all(request, self._engine, partial=partial))

    def pop_ready(self, n: int, *, timeout: float | None = 0) -> tuple[int, Batch]:
        """`Bucketed.pop_ready`, which can wait as `pop` does. Returns `(bucket, batch)`."""
        if not isinstance(self._engine, Buckets):
            raise TypeError(f"A {type(self.buffer).__name__} has no pop_ready.")

        def with_bucket(batch: Batch) -> tuple[int, Batch]:
            if not np.asarray(batch.valid)[0]:
                return -1, batch
            first_slot = int(np.asarray(batch.ids.slot)[0])
            return first_slot // self._engine.core.capacity, batch

        request = draws.checked(self._engine, "pop_ready", n, None, None, {})
        request = request._replace(timeout=checks.seconds("timeout", timeout), finish=with_bucket)
        return self._monitor.draw(draws.awaiting_all(request, self._engine, partial=False))

    def batches(
        self,
        n: int | tuple[int, ...],
        *,
        how: Literal["sample", "take", "pop"] = "sample",
        by: Sampler | None = None,
        view: View | None = None,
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
        request = draws.checked(self._engine, how, n, by, view, where)
        request = draws.timing_out(request, None)
        if sharding is not None:
            request = draws.placed_on(request, sharding)
        return _batches(self._monitor, request, depth if how == "sample" else 0)

    def update_priorities(
        self, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Sets the priorities of the items that are still stored."""
        self._updater.update(ids, priorities, mask)

    def update_items(self, ids: Ids, items: PyTree, *, mask: ArrayLike | None = None) -> None:
        """Writes fields of the items that are still stored."""
        with self._monitor.locked():
            self._change(changes.update_items(self._engine, self._blank, ids, items, mask))

    def reweigh(self) -> None:
        """Recomputes every weight, as for a state that another `alpha` or `temperature` filled."""
        self._change(changes.REWEIGH)

    def evict(self, which: Ids | Predicate, *, mask: ArrayLike | None = None) -> None:
        """Removes items by ids, or by a predicate of one item."""
        with self._monitor.locked() as state:
            state.settle()
            state.flush()
            change = changes.evict(self._engine, state.donated.state, which, mask)
            self._change(change, may_evict=True)

    def end_episodes(self, mask: ArrayLike | None = None, *, source: int = 0) -> None:
        """Cuts the streams of a trajectory or sequence buffer. For a `Mixed`, of one `source`."""
        source = self._checked_source(source)
        with self._monitor.locked():
            self._change(changes.end_episodes(self._engine.sources()[source], mask), source)

    def drop_groups(self, group: ArrayLike) -> None:
        """Drops the unfinished groups of a `Grouped` that have these ids."""
        if not isinstance(self._engine, Groups):
            raise TypeError(f"A {type(self.buffer).__name__} has no drop_groups.")
        with self._monitor.locked():
            change = drop_groups(group)
            context.refuse_tracers(change)
            self._change(self._lengths.pad("drop_groups", change, change.values[0].shape))

    def set_version(self, version: ArrayLike) -> None:
        """Sets the current policy version, and evicts what is now stale."""
        cores = [source.core for source in engine_of(self.buffer).sources()]
        has_limits = any(limit is not None for core in cores for limit in core.limits)
        with self._monitor.locked():
            self._change(changes.set_version(version), may_evict=has_limits)

    def window_ids(self, ids: Ids, *, view: View | None = None) -> Ids:
        """Returns `Ids` of shape [n, time]: every step of these windows."""
        ids = checks.ids(ids)
        with self._monitor.locked() as state:
            engine = state.donated.engine.through(view)
            padded = self._lengths.pad("window_ids", ids, ids.slot.shape)
            return unpad(state.read(type(engine).window_ids, engine, padded), ids.slot.shape)

    def get(self, ids: Ids, *, view: View | None = None) -> Batch:
        """Returns a `Batch` with one row per id."""
        ids = checks.ids(ids)
        with self._monitor.locked() as state:
            engine = state.donated.engine.through(view)
            padded = self._lengths.pad("get", ids, ids.slot.shape)
            batch = state.read(type(engine).get, engine, padded)
            return unpad(state.donated.fetch(engine, batch), ids.slot.shape)

    def find(self, items: PyTree = None, *, keys: PyTree = None, **where: Any) -> Batch:
        """Returns a `Batch` with one row per query: its stored duplicate, or an invalid row."""
        with self._monitor.locked() as state:
            queries, lead = changes.queries(self._engine, self._blank, items, keys)
            engine = state.donated.engine.at(**where)
            return unpad(state.find(engine, *self._lengths.pad("find", queries, lead)), lead)

    def contents(self, **where: Any) -> Batch:
        """Returns a `Batch` of `capacity` rows on the device: the items, then invalid rows."""
        with self._monitor.locked() as state:
            engine = state.donated.engine.at(**where)
            return state.donated.fetch(engine, state.read(type(engine).contents, engine))

    def size(self, *args: Any, **where: Any) -> int:
        """Returns the number of stored items."""
        with self._monitor.locked() as state:
            engine = state.donated.engine.narrowed(*args, **where)
            return int(state.read(type(engine).size, engine))

    def can_sample(self, n: int = 1, **where: Any) -> bool:
        """Returns whether at least `n` items are stored, and one can be sampled."""
        with self._monitor.locked() as state:
            count = checks.per_row(n, np.int32, "n")
            engine = state.donated.engine.narrowed(**where)
            return bool(state.read(type(engine).can_sample, engine, count))

    def total_weight(self, **where: Any) -> float:
        """Returns the sum of the sampler's weights."""
        with self._monitor.locked() as state:
            engine = state.donated.engine.at(**where)
            return float(state.read(type(engine).total_weight, engine))

    def stats(self, *args: Any, **where: Any) -> Stats:
        """Returns `Stats`: how many rows were added, refused and removed."""
        with self._monitor.locked() as state:
            engine = state.donated.engine.narrowed(*args, **where)
            return state.read(type(engine).stats, engine)

    def close(self) -> None:
        """Refuses further adds, and wakes all who wait. What is stored can still be drawn."""
        self._monitor.close()

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        self._monitor.check_process()
        return self._monitor.closed

    def save(self, path: PathLike, *, extras: PyTree = None) -> None:
        """`jxr.save`, with the random key and the limit's counts.

        Other calls and signal handlers wait meanwhile. The items are streamed, so this takes little
        memory.
        """
        # A signal handler that saves may have interrupted JAX while it traced something else.
        with jax.core.eval_context(), self._monitor.locked() as state:
            _checkpoint.write(path, *saves.packed(state, self._monitor.limit), extras)

    def load(self, path: PathLike) -> None:
        """Resumes from a checkpoint, with its hyperparameters and, if it has one, its random key.

        It may come from any storage, or from `jxr.save`. It is verified, and then streamed over
        the items. If a disk fails midway, the buffer is left empty.
        """
        with self._monitor.locked(), _checkpoint.opened(path) as source:
            saves.load(self._monitor, self._specs, source)

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            _refuse_to_send(self)  # It is inside something that pickles by itself.
        if not all(map(can_be_copied, self._places)):
            raise TypeError("A Stateful on a DiskStorage cannot be copied. Use save and load.")
        with self._monitor.locked() as state:
            arrays = _checkpoint.as_arrays(*saves.packed(state, self._monitor.limit))
            return {
                "buffer": state.buffer,
                "example": placement.joined(self._engine, self._specs),
                "options": {"storage": self._storage, "limit": self._monitor.limit},
                "arrays": jax.device_get(arrays),
                "closed": self._monitor.closed,
            }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Stateful.__init__(self, saved["buffer"], saved["example"], **saved["options"])
        with self._monitor.locked():
            saves.load(self._monitor, self._specs, _checkpoint.Source.of(saved["arrays"]))
        if saved["closed"]:
            self.close()

    def _checked_source(self, source: Any) -> int:
        if not isinstance(self._engine, Sources) and source != 0:
            raise ValueError(f"source is {source!r}, but only a Mixed has sources.")
        return checks.whole_number("source", source, least=0, most=len(self._adders) - 1)

    def _adder(self, source: Any) -> Adder:
        is_plainly_good = type(source) is int and 0 <= source < len(self._adders)
        return self._adders[source if is_plainly_good else self._checked_source(source)]

    def _change(
        self, change: Change, source: int | None = None, *, may_evict: bool = False
    ) -> None:
        """Carries out a change. Build it under the lock, so that no handler cuts its checks."""
        with self._monitor.changing(may_evict=may_evict) as state:
            if isinstance(change.target, Ids):
                context.refuse_tracers(change)
                change = self._lengths.pad(change.step, change, change.target.slot.shape)
            state.change_now(change, source)


def adder_of(replay: Stateful, source: Any) -> Adder:
    """Returns what adds to one source, for filling it with logged data."""
    return replay._adder(source)


def _batches(monitor: Monitor, request: Request, depth: int) -> Generator[Batch, None, None]:
    prefetcher = Prefetcher(request, depth) if depth else None
    try:
        while (batch := monitor.draw(request, prefetcher, is_in_loop=True)) is not None:
            yield batch
    finally:
        if prefetcher:
            prefetcher.close()


def _refuse_to_send(_: Stateful) -> NoReturn:
    raise RuntimeError(context.OTHER_PROCESS)
