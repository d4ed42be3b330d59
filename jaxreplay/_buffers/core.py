"""A core does the work of one plain buffer. This has what the three kinds of core share.

`BufferCore`, `TrajectoryCore` and `SequenceCore` each add rows in their own way. They all sample
in the same three steps, which `Core.sample` shows:

1. The sampler *draws* slots from the index.
2. The core *plans* which slots to read for each drawn one, such as a window around it.
3. `fetch` *reads* those from the storage.

Adding is in each kind's own file. `take_and_pop.py` and `changes.py` have the other methods that
change a state, and `queries.py` those that look items up by id.
"""

import abc
import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import jax
from jax import Array
from typing_extensions import Self

from jaxreplay._backend.barriers import materialize_off_cpu
from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Plan, PlannedBatch, Receipt
from jaxreplay._base.checks import Shape, Values
from jaxreplay._base.stats import Stats, as_stats
from jaxreplay._buffers.operation import Change, Query, operation
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.rules import Rules
from jaxreplay._buffers.state import Index, Snapshot, State
from jaxreplay._common.pytrees import STATIC, FieldNames, PyTree, is_traced, named_children
from jaxreplay._index.draw import Draw
from jaxreplay._index.entries import Entries
from jaxreplay._index.table import SlotTable, TreeSpecs
from jaxreplay._parts.part import Part
from jaxreplay._parts.sampler_base import Order, Pool, Sampler
from jaxreplay._parts.samplers import Oldest
from jaxreplay._parts.view_base import View
from jaxreplay._storage.storage import StorageFactory

S = TypeVar("S", bound=State)

Settings = dict[str, Any]  # JSON values by name, as checkpoints and journals hold them.


@dataclass(frozen=True, repr=False)
class Core(abc.ABC, Generic[S]):
    """A pytree of a buffer's settings, whose methods take its state and checked arguments."""

    capacity: int = field(metadata=STATIC)
    sampler: Sampler
    rules: Rules = field(default=Rules(), kw_only=True)
    # The top-level fields of a batch's data to read, for one call. None stands for all.
    fields: FieldNames | None = field(default=None, kw_only=True, metadata=STATIC)

    kind: ClassVar[str]  # The name of the public class.
    state_type: ClassVar[Any]
    state_depends_on: ClassVar[str]  # The arguments that shape a state, for an error message.
    route_keyword: ClassVar[str | None] = None  # The argument of `add` that becomes `Rows.route`.

    # Sampling.

    @operation("n", "replace")
    def sample(
        self, state: S, key: Array | None, by: Sampler | None, *, n: int, replace: bool
    ) -> Batch:
        """Returns a batch of `n` rows. `by` takes the place of the buffer's own sampler."""
        planned = self._draw_and_plan(state.index, key, by, n=n, replace=replace)
        return self.fetch(state, planned)

    @operation("n")
    def sample_where(self, state: S, key: Array, wanted: Array, *, n: int) -> Batch:
        """Returns the batch of `sample`, in which the rows that are not `wanted` are invalid."""
        planned = self._draw_and_plan(state.index, key, None, wanted, n=n, replace=True)
        return self.fetch(state, planned)

    @compiled("n", "replace")
    def _draw_and_plan(
        self,
        index: Index,
        key: Array | None,
        by: Sampler | None,
        wanted: Array | None = None,
        *,
        n: int,
        replace: bool,
    ) -> PlannedBatch:
        sampler = by or self.effective_sampler
        pool = self.pool(index, by)
        draw = sampler._draw(pool, key, n) if replace else sampler._draw_distinct(pool, key, n).draw
        if wanted is not None:
            draw = draw.only(wanted, self.no_slot)
        draw = self.rules.mask_stale(index, draw)
        planned = self.plan_batch(index, draw, key)
        # Windows are often written back to in the step that drew them, so the reads must be done.
        return materialize_off_cpu(planned) if self.draws_windows else planned

    def pool(self, index: Index, by: Sampler | None = None) -> Pool:
        """Returns what a sampler draws from. The table keeps a tree only for the buffer's own."""
        nodes = index.table.trees.get(self.effective_sampler._name) if by is None else None
        return Pool(index.table, self.order(index), nodes)

    def plan_batch(self, index: Index, draw: Draw, key: Array | None = None) -> PlannedBatch:
        """Returns the batch of a draw, with the slots to read in place of its data."""
        plan = Plan(self.slots_to_fetch(index, draw, key))
        entries = index.table.read(draw.indices)
        ids = Ids(draw.indices, entries.serial)
        return Batch(plan, draw.valid, ids, draw.probability, entries.priority, entries.version)

    def plan_batch_at(self, index: Index, slot: Array) -> PlannedBatch:
        """Returns the planned batch of given slots, each of which holds an item or is `no_slot`.

        A row is valid if it could be drawn. With `fields`, it is enough that those are stored.
        """
        if self.fields is None:
            is_valid = index.table.read(slot).drawable
        else:
            is_valid = self.has_fields(index, slot, self.fields)
        return self.plan_batch(index, Draw.where(is_valid, slot, 1, self.no_slot))

    def fetch(self, state: S, planned: PlannedBatch) -> Batch:
        """Returns the batch with its data. With a stand-in for the storage, it stays planned."""
        if not state.store.readable:
            return planned
        return dataclasses.replace(planned, data=self.read(state, planned.data.slots))

    # The other ways to read.

    @operation()
    def contents(self, state: S) -> Batch:
        return self.fetch(state, self._plan_contents(state.index))

    @compiled()
    def _plan_contents(self, index: Index) -> PlannedBatch:
        oldest = Oldest()
        return self.plan_batch(index, oldest._draw(self.pool(index, oldest), None, self.capacity))

    @operation()
    def get(self, state: S, ids: Ids, query: Query | None = None) -> Batch:
        """Returns the items with these ids, or the answers to a query about them."""
        if query is not None:
            return query.answer(self, state.index, ids, *query.values)
        return self.fetch(state, self._plan_ids(state.index, ids))

    @compiled()
    def _plan_ids(self, index: Index, ids: Ids) -> PlannedBatch:
        return self.plan_batch_at(index, index.table.locate(ids))

    @operation()
    def size(self, state: S) -> Array:
        return state.index.ring.size

    @operation()
    def can_sample(self, state: S, n: Values) -> Array:
        has_enough = state.index.ring.size >= n
        return has_enough & self.effective_sampler._can_draw(self.pool(state.index))

    @operation()
    def total_weight(self, state: S) -> Array:
        return self.effective_sampler._total_weight(self.pool(state.index))

    @operation()
    def stats(self, state: S) -> Stats:
        return as_stats(state.index.table.counts)

    # Changing stored items.

    @operation()
    def change(self, state: S, change: Change) -> S:
        if change.scope == "state":
            return change.step(self, state, change.target, *change.values)
        return state.replace(index=self._change_index(state.index, change))

    @compiled()
    def _change_index(self, index: Index, change: Change) -> Index:
        return change.step(self, index, change.target, *change.values)

    # Checks, which run in Python before an operation does.

    def check_state(self, state: S, stack_shape: Shape = ()) -> None:
        """Raises unless `state` is of this buffer, or is a stack of such states of this shape."""
        checks.kind_of_state(state, self.state_type)
        table = state.index.table
        if state.index.version.shape != stack_shape:
            shape = state.index.version.shape
            raise ValueError(f"state is a stack of {shape} states. Use jax.vmap.")
        own_trees = {part._name for part in self.parts if part._traits.keeps_tree}
        table_fits = (
            table.capacity == self.capacity
            and table.trees.keys() == own_trees
            and (table.uses is not None) == self.counts_uses
        )
        if not table_fits or self.state_mismatch(state):
            raise ValueError(
                f"state comes from a buffer of capacity {table.capacity} that differs in "
                f"{self.state_depends_on} from {self}."
            )

    def check_by(self, by: Sampler | None) -> None:
        """Raises unless `by` is None, or a sampler that can draw from this buffer."""
        if by is not None:
            checks.part("by", by, Sampler, "jxr.Highest()")
            if by._traits.counts_uses:
                self.check_counts_uses(f"by={by}")

    def check_counts_uses(self, needed_by: str) -> None:
        if not self.counts_uses:
            raise ValueError(
                f"{needed_by} goes by each item's uses, which {self} does not count. "
                "Make it with sampler=jxr.LeastUsed(), or a Buffer with max_uses."
            )

    def check_hyperparameters(self, index: Index, by: Sampler | None) -> None:
        """Raises if the state was filled under hyperparameters that would make a draw wrong.

        Traced code cannot tell. There, such rows come back invalid.
        """
        if by is None:
            self.sampler._check(index.table)
        if self.rules.max_staleness is None or is_traced((self, index)):
            return
        with jax.ensure_compile_time_eval():
            num_stale = int(self.rules.count_stale(index))
        if num_stale:
            raise ValueError(
                "state was filled under a looser limit than "
                f"max_staleness={self.rules.max_staleness}, and holds {num_stale} stale items. "
                "set_version(state, version) evicts them."
            )

    # What follows from the settings.

    @property
    def no_slot(self) -> int:
        return self.capacity

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.effective_sampler, self.rules.overflow

    @property
    def tree_specs(self) -> TreeSpecs:
        """The trees that the slot table keeps."""
        with_trees = [part for part in self.parts if part._traits.keeps_tree]
        return {part._name: part._tree_spec(self.capacity) for part in with_trees}

    @property
    def counts_uses(self) -> bool:
        return self.sampler._traits.counts_uses or self.rules.has_max_uses

    def empty_table(self) -> SlotTable:
        return SlotTable.empty(self.capacity, self.tree_specs, counts_uses=self.counts_uses)

    def is_traceable(self, state: S) -> bool:
        """Returns whether an operation on this state can be one program."""
        return state.store.traceable

    def __repr__(self) -> str:
        shown = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in self.arguments().items()
            if value is not None and value is not False
        ]
        return f"{self.kind}({', '.join(shown)})"

    # What each kind of core supplies, to add and to sample.

    @abc.abstractmethod
    def init(self, item_spec: PyTree, make_storage: StorageFactory) -> S:
        """Returns an empty state."""

    @abc.abstractmethod
    def state_mismatch(self, state: S) -> bool:
        """Returns whether a state of this kind and capacity is of a buffer with other settings."""

    @abc.abstractmethod
    def check_rows(self, state: S, rows: Rows) -> tuple[Rows, Shape]:
        """Returns an add's checked arguments, and the shape along which `Stateful` may pad them."""

    @abc.abstractmethod
    def offer(self, state: S, rows: Rows, key: Array | None) -> tuple[S, Receipt]:
        """Returns the state with checked rows added, and what became of each."""

    @abc.abstractmethod
    def order(self, index: Index) -> Order:
        """Returns the numbering of the drawable slots."""

    @abc.abstractmethod
    def slots_to_fetch(self, index: Index, draw: Draw, key: Array | None) -> PyTree:
        """Returns the slots to read for a draw, given the key that made it."""

    @abc.abstractmethod
    def read(self, state: S, slots: PyTree) -> PyTree:
        """Returns a batch's data, given its `slots_to_fetch`."""

    def field_names(self, state: S) -> FieldNames:
        """Returns the names of the top-level fields of a batch's data."""
        is_one_array = isinstance(state.item_spec, jax.ShapeDtypeStruct)
        return () if is_one_array else tuple(named_children(state.item_spec))

    def has_fields(self, index: Index, slot: Array, fields: FieldNames) -> Array:
        """Returns bool[n]: whether each slot has an item, with all that these fields need."""
        return slot < self.no_slot

    @property
    def effective_sampler(self) -> Sampler:
        """The sampler that really draws, which may stand in for `sampler`."""
        return self.sampler

    @property
    def draws_windows(self) -> bool:
        return False

    def window_slots(self, slots: PyTree) -> Array:
        """Returns int32[n, time]: the slots of each row's steps, given the `slots_to_fetch`."""
        raise ValueError(
            f"{self} draws no windows. window_ids needs a SequenceBuffer, or the view Sequences."
        )

    def with_view(self, view: View, *, for_any_draw: bool = True) -> Self:
        """Returns the core that shows its steps through another view.

        Args:
            for_any_draw: Whether the view must be able to show every step that can be drawn.
        """
        raise ValueError(f"view= is for a TrajectoryBuffer, and a {self.kind} has no views.")

    # What each kind supplies, to be described, saved and resized.

    @abc.abstractmethod
    def arguments(self) -> dict[str, object]:
        """Returns the arguments of the public class, for `repr`."""

    def settings(self) -> Settings:
        """Returns the settings that a saved state depends on. Functions cannot be compared."""
        return {"kind": self.kind, "capacity": self.capacity} | self.sampler._saved_form("sampler")

    @abc.abstractmethod
    def ring_snapshot(self, index: Index) -> Snapshot:
        """Returns the arrays that a snapshot has beside those of the slot table."""

    @abc.abstractmethod
    def restore_ring(self, snapshot: Snapshot, entries: Entries) -> tuple[Any, Entries]:
        """Returns a snapshot's ring or rings, and the entries with those hidden that must be."""

    @property
    def fixed_shape(self) -> tuple[object, ...]:
        """What `resize` cannot change."""
        return (self.kind,)

    @abc.abstractmethod
    def resized(self, state: S, new: Self, key: Array | None) -> tuple[S, Array]:
        """Returns a state of `new` with these items, and how many priorities it could not take."""

    # What each kind supplies to `Stateful`.

    def step_shape(self, rows: Rows) -> Shape:
        """Returns the shape of those rows of an add that make up one time step."""
        return ()

    @property
    def can_stage_adds(self) -> bool:
        """Whether an add writes outside any loop, and reads only at `slots_read_by_add`."""
        return True

    def slots_read_by_add(self, index: Index) -> dict[str, Array]:
        """Returns int32[envs]: the slot that each environment's next add will read, by role."""
        return {}

    def stays_sampleable(self) -> bool:
        """Returns whether, once it can be sampled, no add or priority update can change that."""
        return self.sampler._weighs_every_item()
