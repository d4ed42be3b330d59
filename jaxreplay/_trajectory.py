"""`TrajectoryBuffer`: steps in the order in which they happened, drawn through a view."""

import dataclasses
import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import _checks
from jaxreplay._backend.cpu import pin
from jaxreplay._batch import Ids, Receipt, receipt_of
from jaxreplay._cursor import Cursor
from jaxreplay._jax import PyTree, compiled, count, description, flush, largest_of_all, ranks
from jaxreplay._lanes import Lanes, Spans, carry
from jaxreplay._records import Step
from jaxreplay._replay import Replay, Rows
from jaxreplay._samplers import Evenly, Order, Sampler, Uniform
from jaxreplay._slots import Books, Entries, SlotTable
from jaxreplay._state import TrajectoryState
from jaxreplay._stats import TrajectoryStats
from jaxreplay._store import Store
from jaxreplay._tree import Draw
from jaxreplay._views import NStep, View

_BLOCK = 16  # Steps of each lane that are made drawable at a time, when a whole episode waited.


@description("capacity", "num_envs")
@dataclass(frozen=True, repr=False)
class TrajectoryBuffer(Replay[TrajectoryState]):
    """Stores the `Step`s of `num_envs` environments, and each observation once.

    An item is a step, and a draw gives the view's window around it. Nothing but newer steps of the
    same environment removes a step, so there is no `pop` or `evict`.

    Args:
        capacity: The most observations that it holds. An episode of T steps takes T + 1. Each
            environment gets an equal part, so it is rounded down to a multiple of `num_envs`.
        num_envs: How many environments add side by side.
        view: Which steps can be drawn, and what a draw returns.
        sampler: Who is drawn among those.
    """

    _: KW_ONLY
    num_envs: int = 1
    view: View = NStep()  # noqa: RUF009 (parts are frozen)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.part("view", self.view, View, "jxr.NStep(3)")
        num_envs, reach = _checks.whole_number("num_envs", self.num_envs), self.view._reach
        window = reach.before + (reach.after or 0) + 2
        if self.capacity < num_envs * window:
            raise ValueError(
                f"capacity is {self.capacity}, but one window of this view takes {window} "
                f"observations, so num_envs={num_envs} needs at least {num_envs * window}."
            )
        vars(self).update(num_envs=num_envs, capacity=self.capacity - self.capacity % num_envs)

    def init(self, example: Step) -> TrajectoryState:
        """An empty state for steps like `example`: one step of one environment."""
        if not isinstance(example, Step):
            raise ValueError(f"example must be a jxr.Step, but is a {type(example).__name__}.")
        spec = _checks.item_spec(example)
        obs, next_obs = (jax.tree.map(np.shape, each) for each in (spec.obs, spec.next_obs))
        if obs != next_obs or not jax.tree.leaves(spec.obs):
            raise ValueError(
                f"example.obs has shape {obs} and example.next_obs {next_obs}, but they must be "
                "observations of one shape."
            )
        for name in ("terminated", "truncated"):
            if (shape := getattr(getattr(spec, name), "shape", None)) != ():
                raise ValueError(
                    f"example.{name} has shape {shape}, but must be one flag. The example is one "
                    "step of one environment."
                )
        return TrajectoryState(
            store=Store.empty(_rest(spec), self.capacity),
            obs=Store.empty(spec.obs, self.capacity),
            books=self._table.init(),
            lanes=Lanes.empty(self.capacity, self.num_envs, self.view._reach),
            version=jnp.zeros((), jnp.int32),
        )

    def add(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> TrajectoryState:
        """Adds steps whose fields lead with [num_envs], or with [time, num_envs].

        With one environment, a step may also have no leading axis. An open episode is cut as
        truncated if `obs` is not its last `next_obs`, or if the step is refused.

        Args:
            mask: Where it is false, an environment skips this step. Like the next two, a scalar
                or a value for each step.
            priority: As for `Buffer.add`. It belongs to the window that starts at the step.
            version: Defaults to the current one.
            key: Not used.
        """
        return self.offer(state, steps, mask=mask, priority=priority, version=version)[0]

    def offer(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[TrajectoryState, Receipt]:
        """`add`, with a receipt. It has one axis, on which time t starts at row t * num_envs."""
        self._check(state)
        rows, _ = self._rows(state, steps, mask=mask, priority=priority, version=version)
        return self._offer(state, rows, None)

    def end_episodes(
        self, state: TrajectoryState, mask: ArrayLike | None = None
    ) -> TrajectoryState:
        """Cuts open episodes as truncated: in all environments, or where `mask` is true."""
        self._check(state)
        return self._end_episodes(state, _checks.mask(mask, (self.num_envs,)))

    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        """Counts of what became of every step, and `cuts`: how many open episodes were cut."""
        return cast(TrajectoryStats, super().stats(state))

    @property
    def _table(self) -> SlotTable:
        return SlotTable(self.capacity, (self._sampler,))

    @property
    def _sampler(self) -> Sampler:
        scattered = isinstance(self.sampler, Uniform) and self.view._reach.period > 1
        return Evenly() if scattered else self.sampler

    def _order(self, state: TrajectoryState) -> Order:
        return Spans(state.lanes) if state.lanes.reach.period == 1 else _Scattered(state.books)

    def _read(self, state: TrajectoryState, draw: Draw, key: Array | None) -> PyTree:
        def row(slot: Array, valid: Array, key: Array | None) -> PyTree:
            return self.view._read(Cursor(state, slot, valid), key)

        keys = None
        if key is not None and self.view._random:
            # Folded far from the numbers that the sampler took from this key.
            keys = jax.random.split(jax.random.fold_in(key, 2**31), len(draw.valid))
        return jax.vmap(row)(draw.indices, draw.valid, keys)

    @compiled()
    def _offer(
        self, state: TrajectoryState, rows: Rows, key: Any
    ) -> tuple[TrajectoryState, Receipt]:
        def by_time(field: Array) -> Array:
            return field.reshape(len(field) // self.num_envs, self.num_envs, *field.shape[1:])

        def repeats(tip: Array, obs: Array, next_obs: Array) -> Array:
            obs, last = by_time(obs), carry(offered, tip, by_time(next_obs))[:-1]
            if jnp.issubdtype(obs.dtype, jnp.floating):
                obs, last = flush(obs), flush(last)
            return ((obs == last) | (jnp.isnan(obs) & jnp.isnan(last))).all(range(2, obs.ndim))

        given = rows.priority is not None
        rows, good, n = self._vet(state, rows)
        steps, offered, accepted = rows.items, by_time(rows.mask), rows.mask & good
        edges = state.lanes.edges(len(offered))
        tip = state.obs.read(state.lanes.slot(edges[0].row + 1))
        same = jax.tree.leaves(jax.tree.map(repeats, tip, steps.obs, steps.next_obs))
        lanes, arrival = state.lanes.append(
            edges,
            offered,
            by_time(accepted),
            # Pinned, or XLA might read the old observations again after they are written.
            pin(functools.reduce(jnp.logical_and, same).astype(jnp.int32)) > 0,
            by_time(steps.terminated),
            by_time(steps.truncated),
        )

        slot = arrival.step.ravel()
        seen = (arrival.obs.ravel(), steps.obs), (arrival.next_obs.ravel(), steps.next_obs)
        obs = state.obs.write(*_joined(*seen))
        store = state.store.write(slot, _rest(steps))

        serial = state.books.added + (ranks(accepted) + 1)
        entries = jax.tree.map(by_time, Entries(serial, rows.priority, rows.version, ~accepted))
        books = self._follow(state.books, state.lanes, lanes, arrival.step, entries)
        books = (books.saw(rows.priority, accepted) if given else books).tally(
            added=count(accepted),
            displaced=count(accepted) - count(lanes.size - state.lanes.size),
            refused_invalid=count(rows.mask & ~good),
            cuts=arrival.cuts,
        )
        state = TrajectoryState(store, obs, books, lanes, state.version)
        return state, receipt_of(accepted[:n], Ids(slot, serial)[:n])

    @compiled()
    def _end_episodes(self, state: TrajectoryState, mask: Any) -> TrajectoryState:
        # A step that is offered and refused cuts its episode, and leaves nothing else behind.
        no = jnp.zeros((1, self.num_envs), bool)
        offered = jnp.broadcast_to(mask, no.shape)
        lanes, arrival = state.lanes.append(state.lanes.edges(1), offered, no, no, no, no)
        none = arrival.step[:0]
        books = self._follow(state.books, state.lanes, lanes, none, state.books.read(none))
        return dataclasses.replace(state, books=books.tally(cuts=arrival.cuts), lanes=lanes)

    def _follow(self, books: Books, old: Lanes, new: Lanes, slot: Array, entries: Entries) -> Books:
        """Enters new steps, and revises the old ones that have left, been orphaned, or ripened."""
        table, reach = self._table, new.reach
        first_new = new.size - jnp.sum(slot < self.capacity, axis=0, dtype=jnp.int32)

        def revise(books: Books, turn: Array) -> tuple[Array, Entries]:
            slot = old.at(turn)
            turn = new.turn_of(slot)
            slot = jnp.where(
                (turn < first_new[None]) | (turn >= new.size[None]), slot, self.capacity
            )
            return slot, books.read(jnp.where(turn < first_new[None], slot, self.capacity))

        def write(books: Books, slot: Array, entries: Entries) -> Books:
            entries = entries._replace(hidden=entries.stored & ~new.drawable(slot))
            return table.write(books, *jax.tree.map(jnp.ravel, (slot, entries)))

        def ripen(block: Array, books: Books) -> Books:
            turn = old.size[None] - 1 - old.turns(_BLOCK) - block * _BLOCK
            return write(books, *revise(books, turn))

        oldest = old.turns(2 * len(slot) + reach.before)
        newest = old.size[None] - 1 - old.turns(reach.after or 0)
        newest = jnp.where(newest < len(oldest), -1, newest)  # Each step once.
        parts = (slot, entries), revise(books, jnp.concatenate([oldest, newest]))
        books = write(books, *_joined(*parts))
        if reach.after is not None:
            return books
        # Read from the new arrays: after their writes, a read of the old ones would copy them.
        last = old.at(old.size - 1)
        released = books.read(last).hidden & (new.size - new.waiting >= first_new)
        ripe = jnp.where(released, jnp.minimum(new.read(last).clock + 1, old.size), 0)
        return lax.fori_loop(0, -(-largest_of_all(ripe) // _BLOCK), ripen, books)

    @compiled()
    def _stats(self, state: TrajectoryState) -> TrajectoryStats:
        return TrajectoryStats(*state.books.counts)

    def _rows(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
    ) -> tuple[Rows, tuple[int, ...]]:
        """The checked arguments, and their leading shape if it has a time axis."""
        envs = state.lanes.extent.size // 2  # Of all shards, if sharded.
        alone = state.lanes.extent.shape == (2, 1)
        leads: list[_checks.Lead] = [(envs,), ("time", envs), *[()] * alone]
        steps, lead = _checks.item_rows(steps, state.like, "steps", leads=leads)
        return self._per_row(steps, lead, mask, priority, version), lead if len(lead) == 2 else ()

    def _check(self, state: TrajectoryState, stack: tuple[int, ...] = ()) -> None:
        _checks.state(state, TrajectoryState, stack)
        capacity = state.lanes.capacity
        if (
            (capacity, state.lanes.count) != (self.capacity, self.num_envs)
            or state.lanes.reach != self.view._reach
            or not self._table.keeps(state.books)
        ):
            raise ValueError(
                f"state comes from a buffer of capacity {capacity} that differs in "
                f"capacity, num_envs, sampler or the sizes of its view from {self}."
            )
        self.sampler._check(state.books)


def _joined(*parts: PyTree) -> PyTree:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)


def _rest(step: Step) -> Step:
    """What is left of a step once its observations and flags have gone to their own places."""
    return step._replace(obs=None, next_obs=None, terminated=None, truncated=None)


class _Scattered(NamedTuple):
    """The steps that can be drawn, at a period above 1. Listing them costs O(capacity)."""

    books: Books
    by_age: bool = False

    @property
    def capacity(self) -> int:
        return self.books.capacity

    @property
    def size(self) -> Array:
        return count(self.books.read().live)

    def at(self, place: Array) -> Array:
        live = self.books.read().live
        return jnp.searchsorted(jnp.cumsum(live, dtype=jnp.int32), place, side="right")
