"""A state with a queue of writes that it has yet to carry out. Every read sees them done."""

import collections
import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._backend.versions import is_committed
from jaxreplay._base.batch import Batch, Receipt
from jaxreplay._base.stats import whole
from jaxreplay._buffers import changes
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.engine import Change
from jaxreplay._buffers.rows import Rows
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import calls, writes
from jaxreplay._host.calls import DrawKind, Program
from jaxreplay._host.donated import DonatedState
from jaxreplay._host.draws import Delivery, Request
from jaxreplay._host.fusion import Fusion
from jaxreplay._host.keys import Keys
from jaxreplay._host.limit import Usage
from jaxreplay._host.writes import Run, Write

_SMALL_BATCH = 2**22  # Bytes. Only such a draw may run in a call that donates the state.


class Level(NamedTuple):
    """How full a buffer is."""

    added: int
    evicted: int
    sizes: list[np.ndarray]  # For each source, the items in each of its buckets.


class DeferredState:
    """All that a checkpoint holds. Only `defer` and `fullness` may be used without the lock.

    A row that was added is in exactly one place: the queue or the state. It leaves the queue only
    after the call that writes it has succeeded, and leaves the state by a draw only after that
    draw's delivery was claimed.

    Attributes:
        epoch: Rises whenever items may have left, other than by being overwritten.
        fullness: At 1 or more, a write must flush the queue first. A failure makes it infinite,
            so that the next write reports that.
    """

    def __init__(self, buffer: Any, state: PyTree, keys: Keys) -> None:
        self.buffer = buffer
        self.donated = DonatedState(engine_of(buffer), state)
        self.keys = keys
        self.usage = Usage()
        self.epoch = 0
        self.fullness = 0.0
        self._queue: collections.deque[Write] = collections.deque()
        self._delivery: Delivery | None = None
        self._level: Level | None = None
        self._is_unchecked = False  # Whether the state came from outside, and was not drawn from.
        self._is_small: dict[DrawKind, bool] = {}  # For the draws that have succeeded.
        self._fusion = Fusion()

    def defer(self, write: Write) -> None:
        """Queues a write, in one step that no signal or thread can split."""
        self.fullness += (write.length or 1) * write.layout.share  # This need not be exact.
        self._queue.append(write)

    def retry_failed_writes(self) -> None:
        """Raises if any rows that were added still cannot be written to their storage."""
        self.donated.check_stores()
        for store in self.donated.stores:
            store.flush()
        self.fullness = 0

    def flush(self) -> None:
        """Brings the state up to date."""
        # A mere read leaves an unclaimed delivery open. Otherwise a signal handler that only looks
        # at the buffer could cancel a slow draw again and again.
        if self._queue or (self._delivery and self._delivery.is_claimed):
            self.settle()
            self._write_runs(list(self._queue))

    def offer(self, delivery: Delivery) -> Delivery:
        self._delivery = delivery
        return delivery

    def settle(self) -> None:
        """Counts the last draw if its caller has claimed it, and otherwise cancels it."""
        delivery = self._delivery
        self._delivery = None
        if delivery is None or delivery.cancel():
            return
        self.keys.advance()
        if delivery.rows:
            self.usage = self.usage._replace(drawn=self.usage.drawn + delivery.rows)
        if delivery.removal:
            self.epoch += 1
            self._queue.appendleft(delivery.removal)  # The draw came before all that is queued.

    def draw(self, request: Request, min_rows: int, ahead: int = 0) -> Batch:
        """Returns the batch of the next draw, or of a later one, and spends nothing.

        If the items are on the host, the batch's data are still a plan, for `fetch` to read.
        """
        if self._is_unchecked:
            self._check_assigned_state(request)
        args: tuple[Any, ...] = ()
        if request.where or not request.is_usual:
            engine = request.engine_to_draw_from(self.donated.engine)
            args = self.donated.nearby((engine, request.by))
        trailer = self._trailer(self.keys.draw_key(ahead), min_rows)

        queued = list(self._queue)
        if request.is_usual and self._is_small.get(request.kind):
            batch = self._write_and_draw(queued, request.kind, trailer, args)
            if batch is not None:
                return batch
        self._write_runs(queued)
        return self._draw_alone(request, (writes.pack([], [], trailer), *args))

    def fetch(self, request: Request, batch: Batch) -> Batch:
        """Returns a batch that `draw` gave, with its data even if those are on the host."""
        if not self.donated.stores:
            return batch
        return self.donated.fetch(request.engine_to_draw_from(self.donated.engine), batch)

    def removal_of(self, request: Request, batch: Batch) -> Write:
        """Returns the write that a `take` or `pop` makes once this batch is delivered."""
        change = changes.finish_draw(batch.ids, request.by, pops=request.kind.method != "take")
        return writes.of_change(change, request.kind.rows, request.kind.rows)

    def add_now(self, source: int, rows: Rows, *, has_receipt: bool) -> Receipt | None:
        self._before_write()
        self.retry_failed_writes()
        call = calls.Add(source, self.keys.impl, has_receipt)
        return self._writer(source)(call, self.donated.prepare(rows), self.keys.seed_key)

    def change_now(self, change: Change, source: int | None = None) -> None:
        """Carries out a change, in one source or in all."""
        self._before_write()
        moves_items = change.scope == "state"
        if moves_items:
            self.retry_failed_writes()
        change = self.donated.prepare(change, scans_index=not moves_items)
        all_sources = range(len(self.donated.sources_on_host))
        for number in all_sources if source is None else [source]:
            write = self._writer(number) if moves_items else self.donated.write
            write(calls.ChangeSource(number), change)

    def level(self) -> Level:
        self.flush()
        if self._level is None:
            levels = jax.device_get(self.donated.read(calls.level))
            added = sum(int(whole(level[0:2])) for level in levels)
            evicted = sum(int(whole(level[2:4])) for level in levels)
            self._level = Level(added, evicted, [level[4:].astype(int) for level in levels])
        return self._level

    def read(self, method: Any, engine: Any, *args: Any) -> Any:
        """Returns the result of an engine's method that reads no items, or only plans to."""
        self.flush()
        return self.donated.read(calls.Read(method), *self.donated.nearby((engine, *args)))

    def find(self, engine: Any, items: PyTree, keys: PyTree) -> Batch:
        if not self.donated.stores:
            return self.read(type(engine).find, engine, items, keys)
        # It compares items as it goes, so it runs from Python.
        self.flush()
        batch = engine.find(self.donated.state, *self.donated.nearby((items, keys)))
        return dataclasses.replace(batch, data=self.donated.on_device(batch.data))

    def stays_sampleable(self) -> bool:
        """Returns whether no add or priority update can leave it with nothing to sample."""
        return all(source.core.stays_sampleable() for source in engine_of(self.buffer).sources())

    def anneal(self, buffer: Any) -> None:
        """Goes on with other hyperparameters. The queued writes still get the old ones."""
        self._before_write()
        old_sources = engine_of(self.buffer).sources()
        self.buffer = buffer
        self.donated.set_engine(engine_of(buffer))
        for number, source in enumerate(engine_of(buffer).sources()):
            old, new = old_sources[number].core, source.core
            if _differ(old.sampler, new.sampler):
                self.change_now(changes.REWEIGH, number)
            if _differ(old.limits, new.limits):
                self.change_now(changes.ENFORCE, number)

    def replace(self, buffer: Any, state: PyTree, keys: Keys) -> None:
        """Goes on with another state, which stays on this device unless it is committed to one."""
        arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
        is_placed = any(map(is_committed, arrays))
        device = None if is_placed else self.donated.device
        self.donated = DonatedState(engine_of(buffer), state, device)
        self.buffer = buffer
        self.keys = keys
        self.epoch += 1
        self._level = None
        self._is_unchecked = True

    def _before_write(self) -> None:
        self.settle()
        self.flush()
        self._level = None

    def _write_runs(self, queued: list[Write]) -> None:
        """Carries out the first writes of the queue, with a compiled call for each run."""
        trailer = self._trailer(self.keys.seed_key, 0)
        for run in writes.merge(queued):
            program = Program.of([run], None, self.keys.impl)
            block = writes.pack([run], queued, trailer)
            write = self._compiled_writer([run]) or self.donated.write_on_host
            try:
                write(program, block)
            except BaseException:
                self.fullness = math.inf
                raise
            self._dequeue(run.count)
            queued = queued[run.count :]

    def _compiled_writer(self, runs: Sequence[Run]) -> Callable[..., Any] | None:
        """Returns what carries out these runs in one compiled call, or None if nothing can."""
        donated = self.donated
        if not donated.stores:
            return donated.write_small
        sources = [run.layout.source for run in runs]
        on_host = [n for n in sources if n is not None and donated.sources_on_host[n]]
        if not on_host:
            return donated.write_small
        if len(on_host) == 1 and donated.engine.sources()[on_host[0]].can_stage_adds:
            return functools.partial(donated.write_staged, on_host[0])
        return None

    def _write_and_draw(
        self, queued: list[Write], kind: DrawKind, trailer: bytes, args: tuple[Any, ...]
    ) -> Batch | None:
        """Does both in one compiled call, or returns None if there is no such program."""
        runs = writes.merge(queued)
        write = self._compiled_writer(runs)
        if write is None:
            return None
        program = self._fusion.program_for(runs, kind, self.keys.impl)
        if program is None:
            return None
        batch = write(program, writes.pack(runs, queued, trailer), *args)
        self._dequeue(len(queued))
        return batch

    def _draw_alone(self, request: Request, args: tuple[Any, ...]) -> Batch:
        """Draws without donating, so that a batch which does not fit in memory does no harm."""
        kind = request.kind
        program = Program.of([], kind, self.keys.impl)
        if request.is_usual and kind in self._is_small:
            return self.donated.read(program, *args, is_small=self._is_small[kind])
        is_small = request.is_usual and self.donated.result_bytes(program, *args) <= _SMALL_BATCH
        # It waits, so that an impossible draw raises here and not where the batch is used.
        batch = jax.block_until_ready(self.donated.read(program, *args, is_small=is_small))
        if request.is_usual:
            self._is_small[kind] = is_small
        return batch

    def _dequeue(self, count: int) -> None:
        for _ in range(count):
            self._queue.popleft()
        if count:
            self._level = None
        self.fullness = 0
        for store in self.donated.stores:
            if store.has_unwritten_rows:
                self.fullness = math.inf

    def _writer(self, source: int) -> Any:
        is_on_host = self.donated.sources_on_host[source]
        return self.donated.write_on_host if is_on_host else self.donated.write

    def _trailer(self, draw_key: np.ndarray, min_rows: int) -> bytes:
        return self.keys.seed_key.tobytes() + draw_key.tobytes() + struct.pack("=I", min_rows)

    def _check_assigned_state(self, request: Request) -> None:
        self.flush()
        donated = self.donated
        donated.engine.draw_key(donated.state, self.keys.seed_key, request.by)
        self._is_unchecked = request.by is not None


def _differ(old: PyTree, new: PyTree) -> bool:
    """Returns whether two sets of hyperparameters differ. None is a value too."""
    pairs = zip(*(jax.tree.leaves(each, lambda x: x is None) for each in (old, new)), strict=True)
    return not all(np.array_equal(a, b) for a, b in pairs)
