"""A state with a queue of writes that it has yet to carry out. Every read sees them done."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._backend.versions import is_committed
from jaxreplay._base.batch import Batch, Receipt
from jaxreplay._base.count import words_to_int64
from jaxreplay._buffers import changes
from jaxreplay._buffers.engine import Engine, Router
from jaxreplay._buffers.operation import Change
from jaxreplay._buffers.replay import AnyBuffer
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.take_and_pop import finish_preview
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host import calls, writes
from jaxreplay._host.calls import DrawKind, Program
from jaxreplay._host.delivery import Delivery
from jaxreplay._host.donated import DonatedState
from jaxreplay._host.fusion import Fusion
from jaxreplay._host.keys import Keys
from jaxreplay._host.ledger import Ledger
from jaxreplay._host.limit import Usage
from jaxreplay._host.requests import Request
from jaxreplay._host.writes import Run, Write

Writer = Callable[..., Any]  # One of the methods of `DonatedState` that run a call which writes.

_SMALL_BATCH = 2**22  # Bytes. Only such a draw may run in a call that donates the state.


class Occupancy(NamedTuple):
    """How full a buffer is, on the host."""

    added: int
    evicted: int
    sizes: list[np.ndarray]  # For each source, the items in each of its buckets.

    @property
    def size(self) -> int:
        return sum(int(sizes.sum()) for sizes in self.sizes)


class DeferredState:
    """All that a checkpoint holds. Only `defer` and `queue_load` may be used without the lock.

    A row that was added is in exactly one place: the queue or the state. It leaves the queue only
    after the call that writes it has succeeded, and leaves the state by a draw only after that
    draw's delivery was claimed.

    Attributes:
        usage: What a rate limit has counted.
        ledger: What a server's clients have added.
        epoch: It rises whenever items may have left, other than by being overwritten.
        queue_load: At 1 or more, a write must flush the queue first. A failure makes it infinite,
            so that the next write reports that.
    """

    def __init__(self, buffer: AnyBuffer, state: PyTree, keys: Keys) -> None:
        self.buffer = buffer
        self.donated = DonatedState(buffer._engine, state)
        self.keys = keys
        self.usage = Usage()
        self.ledger = Ledger()
        self.epoch = 0
        self.queue_load = 0.0
        self._queue: collections.deque[Write] = collections.deque()
        self._delivery: Delivery | None = None
        # Both are by the `id` of each write. See `close`.
        self._queued_at_close: dict[int, Write] | None = None
        self._late_adds: dict[int, Write] = {}
        self._occupancy: Occupancy | None = None  # It is kept until the next write.
        self._is_unchecked = False  # Whether the state came from outside, and was not drawn from.
        self._is_small: dict[DrawKind, bool] = {}  # It has the kinds of draw that have succeeded.
        self._fusion = Fusion()

    @property
    def sources(self) -> list[Engine]:
        return self.donated.engine.sources()

    # The queue.

    def defer(self, write: Write) -> None:
        """Queues a write, in one step that no signal or thread can split."""
        self.queue_load += (write.length or 1) * write.layout.load  # This need not be exact.
        self._queue.append(write)

    def flush(self) -> None:
        """Brings the state up to date."""
        # A mere read leaves an unclaimed delivery open. Otherwise a signal handler that only looks
        # at the buffer could cancel a slow draw again and again.
        if self._queue or (self._delivery and self._delivery.is_claimed):
            self.resolve_delivery()
            self._write_runs(self._queued())

    def retry_failed_writes(self) -> None:
        """Raises if any rows that were added still cannot be written to their storage."""
        self.donated.check_stores()
        for store in self.donated.host_stores:
            store.retry_writes()
        self.queue_load = 0

    def close(self) -> None:
        """Voids every add that is queued from now on. One that takes no lock may be on its way."""
        if self._queued_at_close is None:
            self._queued_at_close = {id(write): write for write in list(self._queue)}

    def is_late_add(self, write: Write) -> bool:
        """Returns whether a write is an add that was queued after `close`."""
        self._queued()  # This notes the late adds that are still in the queue.
        return id(write) in self._late_adds

    def _queued(self) -> list[Write]:
        """Returns the writes in the queue, with an add of no rows in place of each late one."""
        queued = list(self._queue)
        if self._queued_at_close is None:
            return queued
        for position, write in enumerate(queued):
            if write.layout.is_add and id(write) not in self._queued_at_close:
                self._late_adds[id(write)] = write
                queued[position] = Write(write.layout, 0, [b""] * len(write.columns))
        return queued

    def _write_runs(self, queued: list[Write]) -> None:
        """Carries out the first writes of the queue, with one call for each run of like ones."""
        unused_draw_key = self.keys.seed_key
        trailer = calls.trailer(self.keys.seed_key, unused_draw_key, min_rows=0)
        for run in writes.merge(queued):
            program = Program.of([run], None, self.keys.impl)
            block = writes.pack([run], queued, trailer)
            write = self._compiled_writer([run]) or self.donated.write_stepwise
            try:
                write(program, block)
            except BaseException:
                self.queue_load = math.inf
                raise
            self._dequeue(run.num_writes)
            queued = queued[run.num_writes :]

    def _compiled_writer(self, runs: Sequence[Run]) -> Writer | None:
        """Returns what carries out these runs in one compiled call, or None if nothing can."""
        donated = self.donated
        if not donated.host_stores:
            return donated.write_small
        sources_added_to = [run.layout.source for run in runs if run.layout.source is not None]
        on_host = [source for source in sources_added_to if donated.is_on_host[source]]
        if not on_host:
            return donated.write_small
        if len(on_host) == 1 and self.sources[on_host[0]].can_stage_adds:
            return functools.partial(donated.write_staged, on_host[0])
        return None

    def _dequeue(self, num_writes: int) -> None:
        for _ in range(num_writes):
            self._queue.popleft()
        if num_writes:
            self._occupancy = None
        self.queue_load = 0
        for store in self.donated.host_stores:
            if store.has_unwritten_rows:
                self.queue_load = math.inf

    # Draws.

    def draw(self, request: Request, min_rows: int, ahead: int = 0) -> Batch:
        """Returns the batch of the next draw, or of the one so many after it. It has no effect.

        If the items are on the host, this is a `PlannedBatch`, for `fetch` to read.
        """
        if self._is_unchecked:
            self._check_assigned_state(request)
        narrowing: tuple[PyTree, ...] = ()
        if request.where or not request.has_own_parts:
            engine = request.engine_to_draw_from(self.donated.engine)
            narrowing = self.donated.off_other_devices((engine, request.by))
        trailer = calls.trailer(self.keys.seed_key, self.keys.draw_key(ahead), min_rows)

        queued = self._queued()
        if request.has_own_parts and self._is_small.get(request.kind):
            batch = self._write_and_draw(queued, request.kind, trailer, narrowing)
            if batch is not None:
                return batch
        self._write_runs(queued)
        block = writes.pack([], [], trailer)
        return self._draw_alone(request, block, *narrowing)

    def fetch(self, request: Request, batch: Batch) -> Batch:
        """Returns a batch that `draw` gave, with its data even if those are on the host."""
        if not self.donated.host_stores:
            return batch
        return self.donated.fetch(request.engine_to_draw_from(self.donated.engine), batch)

    def write_to_finish(self, request: Request, batch: Batch) -> Write:
        """Returns the write that a `take` or `pop` makes once this batch is delivered."""
        change = finish_preview(batch.ids, request.by, pops=request.kind.method != "take")
        return writes.of_change(change, request.kind.num_rows, request.kind.num_rows)

    def start_delivery(self, delivery: Delivery) -> Delivery:
        """Keeps a draw's effects for `resolve_delivery`, and returns them to be claimed."""
        self._delivery = delivery
        return delivery

    def resolve_delivery(self) -> None:
        """Applies the last draw's effects if its caller claimed it, and otherwise cancels it."""
        delivery = self._delivery
        self._delivery = None
        if delivery is None or delivery.cancel():
            return
        self.keys.advance()
        if delivery.num_drawn:
            self.usage = self.usage._replace(drawn=self.usage.drawn + delivery.num_drawn)
        if delivery.write:
            self.epoch += 1
            self._queue.appendleft(delivery.write)  # The draw came before all that is queued.

    def stays_sampleable(self) -> bool:
        """Returns whether no add or priority update can leave it with nothing to sample."""
        return all(source.core.stays_sampleable() for source in self.buffer._engine.sources())

    def _write_and_draw(
        self, queued: list[Write], kind: DrawKind, trailer: bytes, narrowing: tuple[PyTree, ...]
    ) -> Batch | None:
        """Does both in one compiled call, or returns None if there is no such program."""
        runs = writes.merge(queued)
        write = self._compiled_writer(runs)
        if write is None:
            return None
        program = self._fusion.program_for(runs, kind, self.keys.impl)
        if program is None:
            return None
        batch = write(program, writes.pack(runs, queued, trailer), *narrowing)
        self._dequeue(len(queued))
        return batch

    def _draw_alone(self, request: Request, *args: PyTree) -> Batch:
        """Draws without donating, so that a batch which does not fit in memory does no harm."""
        kind = request.kind
        program = Program.of([], kind, self.keys.impl)
        if request.has_own_parts and kind in self._is_small:
            return self.donated.read(program, *args, is_small=self._is_small[kind])
        is_small = (
            request.has_own_parts and self.donated.result_bytes(program, *args) <= _SMALL_BATCH
        )
        # It waits, so that an impossible draw raises here and not where the batch is used.
        batch = jax.block_until_ready(self.donated.read(program, *args, is_small=is_small))
        if request.has_own_parts:
            self._is_small[kind] = is_small
        return batch

    def _check_assigned_state(self, request: Request) -> None:
        """Raises if the state was filled under hyperparameters that would make a draw wrong."""
        self.flush()
        any_key: Any = self.keys.seed_key
        self.donated.engine.check_draw(self.donated.state, any_key, request.by)
        self._is_unchecked = request.by is not None  # Then the own sampler is still unchecked.

    # Other reads.

    def read(self, method: Callable[..., PyTree], engine: Router, *args: PyTree) -> Any:
        """Returns the result of an engine's method that reads no items, or only plans to."""
        self.flush()
        return self.donated.read(
            calls.Read(method), *self.donated.off_other_devices((engine, *args))
        )

    def find(self, engine: Engine, items: PyTree, keys: PyTree) -> Batch:
        if not self.donated.host_stores:
            return self.read(type(engine).find, engine, items, keys)
        # It compares items as it goes, so it runs stepwise.
        self.flush()
        batch = engine.find(self.donated.state, *self.donated.off_other_devices((items, keys)))
        return dataclasses.replace(batch, data=self.donated.to_device(batch.data))

    def occupancy(self) -> Occupancy:
        self.flush()
        if self._occupancy is None:
            per_source = jax.device_get(self.donated.read(calls.read_occupancy))
            self._occupancy = Occupancy(
                added=sum(int(words_to_int64(words[0:2])) for words in per_source),
                evicted=sum(int(words_to_int64(words[2:4])) for words in per_source),
                sizes=[words[4:].astype(int) for words in per_source],
            )
        return self._occupancy

    # Writes that are not deferred.

    def add_now(self, source: int, rows: Rows, *, has_receipt: bool) -> Receipt | None:
        self._before_write()
        self.retry_failed_writes()
        call = calls.Add(source, self.keys.impl, has_receipt)
        write = self._item_writer(source)
        return write(call, self.donated.prepare(rows), self.keys.seed_key)

    def change_now(self, change: Change, source: int | None = None) -> None:
        """Carries out a change, in one source or in all."""
        self._before_write()
        moves_items = change.scope == "state"
        if moves_items:
            self.retry_failed_writes()
        change = self.donated.prepare(change, scans_index=not moves_items)
        sources = range(len(self.donated.is_on_host)) if source is None else [source]
        for number in sources:
            write = self._item_writer(number) if moves_items else self.donated.write
            write(calls.ChangeSource(number), change)

    def anneal(self, buffer: AnyBuffer) -> None:
        """Goes on with other hyperparameters. The queued writes still get the old ones."""
        self._before_write()
        old_sources = self.buffer._engine.sources()
        self.buffer = buffer
        self.donated.set_engine(buffer._engine)
        for number, source in enumerate(buffer._engine.sources()):
            old = old_sources[number].core
            new = source.core
            if _differ(old.sampler, new.sampler):
                self.change_now(changes.reweigh(), number)
            if _differ(old.rules.expiry, new.rules.expiry):
                self.change_now(changes.evict_expired(), number)

    def replace(self, buffer: AnyBuffer, state: PyTree, keys: Keys) -> None:
        """Goes on with another state, which stays on this device unless it is committed to one."""
        arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
        has_own_device = any(map(is_committed, arrays))
        device = None if has_own_device else self.donated.device
        self.donated = DonatedState(buffer._engine, state, device)
        self.buffer = buffer
        self.keys = keys
        self.epoch += 1
        self._occupancy = None
        self._is_unchecked = True
        self.ledger.is_for_another_state = True

    def _before_write(self) -> None:
        self.resolve_delivery()
        self.flush()
        self._occupancy = None

    def _item_writer(self, source: int) -> Writer:
        """Returns what runs a call that writes the items of a source."""
        if self.donated.is_on_host[source]:
            return self.donated.write_stepwise
        return self.donated.write


def _differ(old: PyTree, new: PyTree) -> bool:
    """Returns whether two sets of hyperparameters differ. None is a value too."""
    old_values = jax.tree.leaves(old, is_leaf=lambda value: value is None)
    new_values = jax.tree.leaves(new, is_leaf=lambda value: value is None)
    return not all(np.array_equal(a, b) for a, b in zip(old_values, new_values, strict=True))
