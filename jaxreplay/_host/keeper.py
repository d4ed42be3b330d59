"""What a `Stateful` holds, and the calls on it that never wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base.batch import Batch, Ids
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.signals import signals_held
from jaxreplay._base.stats import whole
from jaxreplay._buffers import changes
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.engine import Change, Engine
from jaxreplay._host import calls
from jaxreplay._host.lengths import Lengths, unpad
from jaxreplay._host.limit import Pace, RateLimit
from jaxreplay._host.owner import Call, Owner, refuse_tracers
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._storage.host import Place, maker
from jaxreplay._storage.stand_ins import Elsewhere, Stack
from jaxreplay._storage.storage import Storage, is_storage


class Keeper:
    """Its fields are guarded by `lock`, and `changed` is notified of all that may end a wait."""

    def __init__(
        self, buffer: Any, spec: PyTree, seed: int, place: Place | None, limit: RateLimit | None
    ) -> None:
        self.spec, self.place, self.limit = spec, place, limit
        self.describe(buffer)
        self.blank = jax.eval_shape(lambda: self.engine.init(spec, DeviceStorage.empty))
        # A bare key is quicker to pass than a typed one.
        key = jax.random.PRNGKey(seed)
        self.owner = Owner(self._empty(), key)
        self.lock = threading.RLock()  # Unlike a condition, it is taken and released in C.
        self.changed = threading.Condition(self.lock)
        self.pace = Pace(limit) if limit else None
        self.closed = False
        self.assigned = False  # Whether the state came from outside, and has not been drawn from.
        self.lengths = Lengths()
        self._level: tuple[int, np.ndarray] | None = None

    def describe(self, buffer: Any) -> None:
        # Values on the device are quicker to pass than floats.
        engine: Engine = jax.tree.map(jnp.asarray, engine_of(buffer))
        self.buffer, self.engine = buffer, engine

    def run(self, call: Call, engine: Engine, *args: Any, outputs: Any = None) -> Any:
        if call.writes == "state":
            self._level = None
        return self.owner.run(call, engine, *args, outputs=outputs)

    def wake(self) -> None:
        with self.lock:
            self.changed.notify_all()

    def level(self) -> tuple[int, np.ndarray]:
        """How many items were ever added, and how many each member holds."""
        if self._level is None:
            added, sizes = jax.device_get(self.run(Call(calls.level, "nothing"), self.engine))
            self._level = int(whole(added)), sizes
        return self._level

    def read(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A pure method of the buffer, which reads no items."""
        with self.lock:
            return method(self.owner.bare, *args, **options)

    def look_up(self, fn: Callable[..., Any], engine: Engine, args: Any, lead: Any) -> Any:
        with self.lock:
            call = Call(fn, "nothing", moves_items=fn is calls.find)
            (result,) = self.run(call, engine, *self.lengths.pad(fn, args, lead))
            if call.moves_items and self.place:
                result = self.owner.placed(result)
            elif isinstance(result, Batch):
                result = self.owner.complete(engine, result)
        return unpad(result, lead)

    def change(self, change: Change) -> None:
        """Carries out any change to stored items."""
        with self.lock:
            if isinstance(change.target, Ids):
                change = self.lengths.pad(change.step, change, change.target.slot.shape)
            self.changed.notify_all()  # They wake once the lock is released.
            writes: Any = "table" if change.scope == "table" else "state"
            call = Call(calls.change, writes, moves_items=change.scope == "state")
            self.run(call, self.engine, change)

    def anneal(self, buffer: Any) -> None:
        """Goes on with a buffer that differs only in its hyperparameters."""
        with self.lock:
            old, new = engine_of(self.buffer).core, engine_of(buffer).core
            reweighs = any(map(np.not_equal, *map(jax.tree.leaves, (old.sampler, new.sampler))))
            evicts = not all(map(np.array_equal, old.limits, new.limits))
            with signals_held():
                self.describe(buffer)
                for change in [changes.REWEIGH] * reweighs + [changes.ENFORCE] * evicts:
                    self.change(change)

    def copy(self) -> PyTree:
        """The state, with its items on the device."""

        def copy(part: Any, blank: Any) -> Any:
            if is_storage(part) and not part.traceable:
                return jax.tree.map(jnp.zeros_like, blank).overwritten_by(part)
            return jax.tree.map(jnp.array, part)

        with self.lock:
            return jax.tree.map(copy, self.owner.state, self.blank, is_leaf=is_storage)

    def assign(self, state: PyTree) -> None:
        def copy(own: Any, part: Any) -> Any:
            if is_storage(own) and not own.traceable:
                return own.overwritten_by(part)
            return jax.tree.map(jnp.array, part)

        def copied(own: PyTree) -> PyTree:
            return jax.tree.map(copy, own, state, is_leaf=is_storage)

        jax.block_until_ready(refuse_tracers(state))  # Which raises if it was donated.
        with self.lock, self.unpaced():
            if self.place:
                self.overwrite(copied, self.owner.key)
            else:
                self._succeed(copied(self.owner.state), self.owner.key)

    def overwrite(self, fill: Callable[[PyTree], PyTree], key: Any) -> None:
        """`fill` makes a state around the storages of this one. If it fails, that is lost."""
        with self.lock, signals_held():
            old = self.owner.state
            self.owner.check_context()
            for store in filter(is_storage, jax.tree.leaves(old)):
                store.flush()
            try:
                self._succeed(fill(old), key)
            except BaseException:
                self._succeed(self._empty(old), key)
                raise

    @contextlib.contextmanager
    def unpaced(self) -> Iterator[None]:
        """The limit does not count the items that come within the block."""
        before = self.level()[0] if self.pace else 0
        try:
            yield
        finally:
            if self.pace:
                self.pace.rebase(before, self.level()[0])

    def _succeed(self, state: PyTree, key: Any) -> None:
        self.changed.notify_all()
        self._level, self.assigned = None, True
        self.owner = self.owner.successor(state, key)

    def _empty(self, old: PyTree = None) -> PyTree:
        """On the host, it takes over the storages of `old`."""
        if self.place is None:
            return self.engine.init(self.spec, DeviceStorage.empty)
        bare = self.engine.init(self.spec, Elsewhere.empty)
        if old is not None:
            return jax.tree.map(
                lambda x, own: own if is_storage(x) else x, bare, old, is_leaf=is_storage
            )
        empty, members = maker(self.place), list(self.engine.member_axis.values())

        def fill(hole: Storage) -> Storage:
            stores = [empty(hole.like, hole.capacity) for _ in range(*members or [1])]
            return Stack(stores) if members else stores[0]

        return jax.tree.map(lambda x: fill(x) if is_storage(x) else x, bare, is_leaf=is_storage)
