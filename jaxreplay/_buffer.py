"""The one `Buffer`: its verbs, and the checks on their arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import _checks
from jaxreplay._backend.indexing import iota
from jaxreplay._batch import Batch, Ids, Receipt
from jaxreplay._core import Core
from jaxreplay._jax import PyTree, compiled, description
from jaxreplay._overflow import Overflow, Reservoir
from jaxreplay._replay import Rows
from jaxreplay._samplers import Sampler
from jaxreplay._state import BufferState
from jaxreplay._store import Store

Predicate = Callable[[PyTree], ArrayLike]

_BLOCK = 2**28  # Bytes of items that a predicate sees at a time.


@description("capacity", "unique")
@dataclass(frozen=True, repr=False)
class Buffer(Core):
    """Holds up to `capacity` items. A frozen description, whose pure verbs take a state.

    Args:
        capacity: The most items that it holds.
        sampler: Who is drawn by `sample` and `pop`.
        overflow: Who leaves when it is full.
        unique: If true, no two items have the same bits. If a function of one item, no two have
            the same result.
        max_staleness: If given, an item with `version < current - max_staleness` is refused, and
            is evicted once it becomes so.

    >>> buffer = jxr.Buffer(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> buffer.contents(state).data.tolist()
    [2, 3, 4]
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.part("overflow", self.overflow, Overflow, "jxr.DropOldest()")
        if not (isinstance(self.unique, bool) or callable(self.unique)):
            raise ValueError(
                f"unique must be True, False or a function of one item, but is {self.unique!r}."
            )
        if self.max_staleness is not None:
            _checks.typed(self.max_staleness, np.dtype(np.int32), "max_staleness")
            _checks.rate("max_staleness", self.max_staleness)
        if isinstance(self.overflow, Reservoir) and (self.unique or self.max_staleness is not None):
            raise ValueError(
                "Reservoir() gives every row the same chance to be kept, which "
                f"{'unique' if self.unique else 'max_staleness'} would undo. Use one or the other."
            )

    def init(self, example: PyTree) -> BufferState:
        """An empty state for items like `example`: a pytree of arrays, scalars or their specs."""
        return self._init(_checks.item_spec(example))

    def add(
        self,
        state: BufferState,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> BufferState:
        """Adds one item, or a batch with one leading axis, as if its rows came one at a time.

        Args:
            mask: Rows where it is false are not offered. Like the next two, a scalar or [batch].
            priority: Required where it is a score. Else it defaults to the largest ever added or
                updated, at least 1, so one outlier lifts all later items.
            version: Defaults to the current one.
            key: Needed by `Reservoir` alone.
        """
        return self.offer(state, items, mask=mask, priority=priority, version=version, key=key)[0]

    def offer(
        self,
        state: BufferState,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[BufferState, Receipt]:
        """`add`, with a receipt that says which rows were accepted, and gives their ids."""
        self._check(state)
        rows, _ = self._rows(state, items, mask=mask, priority=priority, version=version)
        return self._offer(state, rows, _checks.key_for(self.overflow, key))

    def pop(
        self,
        state: BufferState,
        key: Array | None,
        n: int,
        *,
        partial: bool = True,
        by: Sampler | None = None,
    ) -> tuple[BufferState, Batch]:
        """Draws up to `n` distinct items and removes them. With `partial=False`, `n` or none."""
        self._check(state)
        key, n = self._draw_arguments(key, n, by)
        return self._pop(state, key, by, 0 if partial else n, n=n)

    def evict(
        self, state: BufferState, which: Ids | Predicate, *, mask: ArrayLike | None = None
    ) -> BufferState:
        """Removes the items with the given ids, or those for which `which(item)` is true.

        `mask` is a scalar, or with ids one flag a row. This costs O(capacity).
        """
        self._check(state)
        return self._evict(state, *self._leavers(state, which, mask))

    def find(self, state: BufferState, items: PyTree = None, *, keys: PyTree = None) -> Batch:
        """The stored item that duplicates each of `items`, or that has each of `keys`.

        This needs `unique`, and `keys` are results of its function.
        """
        self._check(state)
        return self._find(state, *self._queries(state, items, keys)[0])

    # The wrappers check their arguments with these too. A state may have leading axes here.

    def _rows(
        self,
        state: BufferState,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
    ) -> tuple[Rows, tuple[int, ...]]:
        items, lead = _checks.item_rows(items, state.like)
        return self._per_row(items, lead, mask, priority, version), lead

    def _leavers(
        self, state: BufferState, which: Ids | Predicate, mask: ArrayLike | None
    ) -> tuple[Ids | Array, Any]:
        if not callable(which):
            ids = _checks.ids(which)
            return ids, _checks.mask(mask, ids.slot.shape)
        return _apply(which, state.store, state.version.ndim), _checks.mask(mask)

    def _queries(
        self, state: BufferState, items: PyTree, keys: PyTree
    ) -> tuple[Any, tuple[int, ...]]:
        if not self.unique:
            raise ValueError("find needs a buffer made with unique=True or unique=function.")
        if (items is None) == (keys is None):
            raise ValueError("find takes either items or keys=, and not both.")
        if keys is None:
            items, lead = _checks.item_rows(items, state.like)
        else:
            keys, lead = _checks.item_rows(keys, self._stored_keys(state).like, "keys")
        return (items, keys), lead

    def _check(self, state: BufferState, stack: tuple[int, ...] = ()) -> None:
        _checks.state(state, BufferState, stack)
        if (
            state.ring.capacity != self.capacity
            or state.ring.by_age != self._by_age
            or not self._table.keeps(state.books)
            or (state.chains is not None) != bool(self.unique)
            or (state.keys is not None) != callable(self.unique)
        ):
            raise ValueError(
                f"state comes from a buffer of capacity {state.ring.capacity} that differs "
                f"in capacity or parts from {self}."
            )
        self.sampler._check(state.books)


def _apply(predicate: Predicate, store: Store, axes: int) -> Array:
    """The predicate's flag for every row of a store, whose arrays have so many leading axes."""
    # Traced anew, outside our `jit`: a cache would keep what the predicate closes over.
    traced, flag = jax.make_jaxpr(lambda item: predicate(item), return_shape=True)(store.like)
    if not isinstance(flag, jax.ShapeDtypeStruct) or (flag.shape, flag.dtype) != ((), bool):
        result = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", flag)
        raise ValueError(f"The predicate must return one bool for an item, not {result}.")
    # Unpacking a field copies it, so those that the predicate does not read are left out.
    uses = [*traced.jaxpr.outvars, *(var for step in traced.eqns for var in step.invars)]
    read = tuple(i for i, var in enumerate(traced.jaxpr.invars) if any(var is use for use in uses))
    rows, fields = store.layout.capacity + 1, store.layout.fields
    blocks = 1 + rows * sum(fields[i].size * fields[i].dtype.itemsize for i in read) // _BLOCK
    size = -(-rows // blocks)

    def block(store: Store, start: Any) -> Array:
        given = dict(zip(read, _read_block(store, start, read, size), strict=True))
        run = jax.vmap(jax.extend.core.jaxpr_as_fun(traced), axis_size=size)
        return run(*map(given.get, range(len(fields))))[0]

    def whole(store: Store) -> Array:
        if blocks == 1:
            return block(store, 0)
        return lax.map(lambda start: block(store, start), iota(blocks) * size).ravel()[:rows]

    run = whole
    for _ in range(axes):
        run = jax.vmap(run)
    return run(store)


@compiled("numbers", "size")
def _read_block(store: Store, start: Any, numbers: tuple[int, ...], size: int) -> list[Array]:
    return store.read_fields(start + iota(size), numbers)
