"""A buffer that owns its state, for Python loops and threads."""

import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.signals import signals_held
from jaxreplay._base.stats import Stats
from jaxreplay._buffers import changes
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.changes import Predicate, engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Change, Engine
from jaxreplay._host import calls
from jaxreplay._host.lengths import Lengths, unpad
from jaxreplay._host.owner import Call, Owner
from jaxreplay._parts.samplers import Sampler
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._storage.storage import Storage
from jaxreplay._wrappers.buckets import Buckets


class Stateful:
    """Owns a state of `buffer`, and changes it in place: an add costs the same at any capacity.

    The methods are the buffer's own, less `state` and `key`. Any number of threads may call them.
    A call that raises changes nothing. If a signal handler raises, as on Ctrl-C, the call has
    happened whole or not at all, and a `pop` not at all. The state stays on its device.

    >>> queue = jxr.Stateful(jxr.fifo(100), example=0)
    >>> queue.add(np.arange(3))
    >>> queue.pop(2).data.tolist(), len(queue)
    ([0, 1], 1)
    """

    _storage: type[Storage] = DeviceStorage

    def __init__(self, buffer: Any, example: PyTree, *, seed: int = 0) -> None:
        if not isinstance(engine := engine_of(buffer), Core | Buckets):
            raise ValueError(
                f"buffer must be a buffer such as jxr.fifo(1000), and not a Mixed or a Sharded, "
                f"but is {buffer!r}."
            )
        self._buffer, spec = buffer, checks.item_spec(example)
        self._blank = jax.eval_shape(lambda: engine.init(spec, DeviceStorage))
        # Values on the device, and a bare key, are quicker to pass than floats and a typed one.
        self._engine: Engine = jax.tree.map(jnp.asarray, engine)
        self._owner = Owner(engine.init(spec, self._storage), jax.random.PRNGKey(seed))
        self._lock = threading.RLock()  # Unlike a condition, it is taken and released in C.
        self._changed = threading.Condition(self._lock)
        self._closed = False
        self._assigned = False  # Whether the state came from outside, and has not been drawn from.
        self._lengths = Lengths()

    @property
    def buffer(self) -> Any:
        """The description whose state this owns."""
        return self._buffer

    @property
    def state(self) -> PyTree:
        """A copy of the state, which later calls leave alone. Assigning one copies it in."""
        with self._lock:
            return _copy(self._owner.state, DeviceStorage)

    @state.setter
    def state(self, state: PyTree) -> None:
        engine_of(self._buffer).check(state)
        if _layout(state) != _layout(self._blank):
            raise ValueError(f"state is a {state}, but this holds a {self._blank}.")
        with self._lock:
            self._owner, self._assigned = self._owner.successor(_copy(state, self._storage)), True
            self._changed.notify_all()

    def __len__(self) -> int:
        return self.size()

    def __repr__(self) -> str:
        return f"Stateful({self._buffer}, size={len(self)})"

    def add(self, items: PyTree, **per_row: Any) -> None:
        """Adds one item or a batch. It never waits; after `close` it raises `RuntimeError`."""
        self._offer(calls.add, items, per_row)

    def offer(self, items: PyTree, **per_row: Any) -> Receipt:
        """`add`, with a receipt."""
        return unpad(*self._offer(calls.offer, items, per_row))

    def sample(
        self, n: int, *, replace: bool = True, by: Sampler | None = None, **where: Any
    ) -> Batch:
        """Draws `n` rows. Each value of `n` compiles once."""
        call = Call(calls.sample, "nothing", True, (checks.whole_number("n", n), replace))
        with self._lock:
            return self._owner.run(call, self._drawing(by, where), by)[0]

    def pop(
        self,
        n: int,
        *,
        partial: bool = True,
        by: Sampler | None = None,
        timeout: float | None = 0,
        **where: Any,
    ) -> Batch:
        """Removes up to `n` items, or with `partial=False`, `n` or none.

        It first waits until it can have all `n`, for at most `timeout` seconds, or with None for
        as long as it takes. `close` ends the wait.
        """
        self._engine.core_as(BufferCore, "pop")
        n = checks.whole_number("n", n)
        whole, last = (Call(calls.pop, "state", True, (n, flag)) for flag in (False, partial))
        return self._pop(whole, last, timeout, self._drawing(by, where), by)[0]

    def pop_ready(self, n: int, *, timeout: float | None = 0) -> tuple[int, Batch]:
        """`Bucketed.pop_ready`, which can wait as `pop` does."""
        if not isinstance(self._engine, Buckets):
            raise TypeError(f"A {self._engine.core.kind} has no pop_ready.")
        call = Call(calls.pop_ready, "state", True, (checks.whole_number("n", n),))
        return self._pop(call, call, timeout, self._drawing(None, None))

    def update_priorities(
        self, ids: Ids, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Sets the priorities of the items that are still stored."""
        self._change(changes.update_priorities(self._engine.core, ids, priorities, mask))

    def reweigh(self) -> None:
        """Recomputes every weight, as for a state that another `alpha` or `temperature` filled."""
        self._change(changes.REWEIGH)

    def evict(self, which: Ids | Predicate, *, mask: ArrayLike | None = None) -> None:
        """Removes items by ids, or by a predicate of one item."""
        with self._lock:
            self._change(changes.evict(self._engine, self._owner.state, which, mask))

    def end_episodes(self, mask: ArrayLike | None = None) -> None:
        """`TrajectoryBuffer.end_episodes`."""
        self._change(changes.end_episodes(self._engine, mask))

    def set_version(self, version: ArrayLike) -> None:
        """Sets the current policy version, and evicts what is now stale."""
        self._change(changes.set_version(version))

    def get(self, ids: Ids) -> Batch:
        """The items with these ids."""
        ids = checks.ids(ids)
        return self._look_up(calls.get, self._engine, (ids,), ids.slot.shape)

    def find(self, items: PyTree = None, *, keys: PyTree = None, **where: Any) -> Batch:
        """The stored item that duplicates each of `items`, or that has each of `keys`."""
        core, engine = self._engine.core_as(BufferCore, "find"), self._engine.at(**where)
        members: Any = engine.members(self._blank)
        return self._look_up(calls.find, engine, *core.queries(members, items, keys))

    def contents(self, **where: Any) -> Batch:
        """The stored items, oldest first, and then invalid rows."""
        return self._read(self._buffer.contents, **where)

    def size(self, *args: Any, **where: Any) -> int:
        """How many items are stored."""
        return int(self._read(self._buffer.size, *args, **where))

    def can_sample(self, n: int = 1, **where: Any) -> bool:
        """Whether at least `n` items are stored, and something can be drawn."""
        return bool(self._read(self._buffer.can_sample, n, **where))

    def total_weight(self, **where: Any) -> float:
        """The sum of the sampler's weights."""
        return float(self._read(self._buffer.total_weight, **where))

    def stats(self, *args: Any, **where: Any) -> Stats:
        """Counts of what became of every row."""
        return self._read(self._buffer.stats, *args, **where)

    def close(self) -> None:
        """Refuses further adds, and wakes all who wait. What is stored can still be popped."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._closed

    def _read(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with self._lock:
            return method(self._owner.state, *args, **options)

    def _look_up(self, fn: Callable[..., Any], engine: Engine, args: Any, lead: Any) -> Batch:
        with self._lock:
            (batch,) = self._owner.run(
                Call(fn, "nothing"), engine, *self._lengths.pad(fn, args, lead)
            )
        return unpad(batch, lead)

    def _drawing(self, by: Sampler | None, where: dict[str, Any] | None) -> Engine:
        """The engine for a draw. It checks `bucket=` while that is still a host value."""
        if by is not None:
            checks.part("by", by, Sampler, "jxr.Highest()")
        with self._lock:
            if self._assigned:
                engine_of(self._buffer).draw_key(self._owner.state, self._owner.key, by)
                self._assigned = by is not None
        return self._engine if where is None else self._engine.at(**where)

    def _change(self, change: Change) -> None:
        """Carries out any change to stored items."""
        with self._lock:
            if isinstance(change.target, Ids):
                change = self._lengths.pad(change.step, change, change.target.slot.shape)
            self._changed.notify_all()  # They wake once the lock is released.
            call = Call(calls.change, "table" if change.scope == "table" else "state")
            self._owner.run(call, self._engine, change)

    def _offer(self, fn: Callable[..., Any], items: PyTree, per_row: dict[str, Any]) -> Any:
        rows, lead = self._engine.rows(self._blank, items, **per_row)
        with self._lock:
            if self._closed:
                raise RuntimeError("This buffer is closed, so nothing can be added.")
            if lead and not self._lengths.is_exact(calls.add, lead[0]):
                rows = rows._replace(mask=np.broadcast_to(rows.mask, lead))
            self._changed.notify_all()
            call = Call(fn, "state", self._engine.core.adds_at_random)
            return *self._owner.run(
                call, self._engine, self._lengths.pad(calls.add, rows, lead)
            ), lead

    def _pop(self, whole: Call, last: Call, timeout: float | None, *args: Any) -> Any:
        """Tries for a `whole` batch until the wait is over, and then a `last` time."""
        deadline = time.monotonic() + checks.seconds("timeout", timeout)
        if timeout != 0 and (n := whole.static[0]) > self._buffer.capacity:
            raise ValueError(f"Waiting for {n} items cannot end: the capacity is smaller.")
        outputs: list[Any] = []
        try:
            with self._lock:
                try:
                    while True:
                        over, outputs = self._closed or time.monotonic() >= deadline, []
                        *bucket, batch = self._owner.run(
                            last if over else whole, *args, outputs=outputs
                        )
                        if over or np.asarray(batch.valid).all():
                            return *map(int, bucket), batch
                        self._changed.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
                except BaseException:
                    self._put_back(outputs)  # Before another thread can fill their slots.
                    raise
        except BaseException:
            self._put_back(outputs)  # A handler also runs as the lock is released.
            raise

    def _put_back(self, outputs: list[Any]) -> None:
        """Returns the items of a pop that its caller will not get."""
        with signals_held(), self._lock:
            results = self._owner.results(outputs)
            if results and np.asarray((batch := results[-1]).valid).any():
                self._change(
                    Change(BufferCore.put_back, batch.ids, (batch.priority, batch.version))
                )


def _copy(state: PyTree, storage: type[Storage]) -> PyTree:
    def copy(part: Any) -> Any:
        return storage.copy_of(part) if isinstance(part, Storage) else jnp.array(part)

    return jax.tree.map(copy, state, is_leaf=lambda part: isinstance(part, Storage))


def _layout(state: PyTree) -> Any:
    return jax.tree.structure(state), [(x.shape, x.dtype) for x in jax.tree.leaves(state)]
