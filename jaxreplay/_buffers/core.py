"""What the engines of the plain buffers share.

An operation is compiled steps on the index, which yield slots, between reads and writes of the
storage at those slots.
"""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import Self

from jaxreplay._backend.cpu import pin_off_cpu, pin_together
from jaxreplay._backend.indexing import is_last
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._base import checks
from jaxreplay._base.batch import Batch, Ids, Offsets
from jaxreplay._base.stats import Stats, as_stats
from jaxreplay._buffers.engine import Change, Engine, operation
from jaxreplay._buffers.rows import Rows, cast, count_rows
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import STATIC, LeafPath, PyTree, leaf_paths
from jaxreplay._index.table import SlotTable, Specs
from jaxreplay._index.tree import Draw
from jaxreplay._parts.part import Part, name_of, saved_form, traits, tree_specs
from jaxreplay._parts.samplers import (
    Oldest,
    Order,
    Pool,
    Sampler,
    accepts,
    check_table,
    weighs_every_item,
)
from jaxreplay._parts.views import View


@dataclass(frozen=True, repr=False)
class Core(Engine):
    """It has the fields of its public class."""

    capacity: int = dataclasses.field(metadata=STATIC)
    sampler: Sampler

    kind: ClassVar[str]  # The name of that class.
    state_type: ClassVar[Any]
    fixed: ClassVar[str]  # The settings that shape a state.
    marks_of_rewrite: ClassVar[dict[str, int]] = {}  # What `update_items` adds to the counts.

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in values.items()
            if value is not None and value is not False
        ]
        return f"{self.kind}({', '.join(shown)})"

    # What each kind of buffer supplies.

    @property
    @abc.abstractmethod
    def parts(self) -> tuple[Part, ...]:
        """`own_sampler`, and any part that takes a hand in an add."""

    @abc.abstractmethod
    def misfit(self, state: Any) -> bool:
        """Whether a state of this kind and capacity comes from a buffer with other settings."""

    @abc.abstractmethod
    def order(self, index: Index) -> Order:
        """The slots that can be drawn."""

    @abc.abstractmethod
    def plan(self, index: Index, draw: Draw, key: Array | None) -> PyTree:
        """The slots to read for a draw, given the key that made it."""

    @abc.abstractmethod
    def read(self, state: Any, plan: PyTree) -> PyTree: ...

    def window(self, plan: PyTree) -> Array:
        """int32[n, time]: the slots of each row's steps."""
        raise ValueError(
            f"{self} draws no windows. window_ids needs a SequenceBuffer, or the view Sequences."
        )

    @property
    def windowed(self) -> bool:
        """Whether it draws windows. Those are often written back to, in the step that drew them."""
        return False

    def through(self, view: View | None) -> Self:
        if view is not None:
            raise ValueError(f"view= is for a TrajectoryBuffer, and a {self.kind} has no views.")
        return self

    def check_rewrite(self) -> None:
        """Raises if stored items cannot be written to."""

    # Descriptions.

    @property
    def core(self) -> Self:
        return self

    @property
    def own_sampler(self) -> Sampler:
        """The one that really draws."""
        return self.sampler

    @property
    def specs(self) -> Specs:
        return tree_specs(self.capacity, *self.parts)

    @property
    def keeps_uses(self) -> bool:
        return traits(self.sampler).counts_uses

    def empty_table(self) -> SlotTable:
        return SlotTable.empty(self.capacity, self.specs, uses=self.keeps_uses)

    @property
    def adds_at_random(self) -> bool:
        return False

    @property
    def limits(self) -> tuple[Any, ...]:
        """The hyperparameters by which items leave."""
        return ()

    @property
    def wears_out(self) -> bool:
        """Whether `take` removes items."""
        return False

    @property
    def rejects(self) -> bool:
        """Whether a row that finds it full is always refused."""
        return False

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of the rows that make up one step of an add."""
        return ()

    def slots_to_read(self, index: Index) -> dict[str, Array]:
        """Returns the slots that the next add will read, by the role of their storage."""
        return {}

    def with_members(self, state: Any, own: Any) -> Any:
        """Returns the state with `own` in place of what `members` gives."""
        return own

    def stays_sampleable(self) -> bool:
        """Returns whether, once it can be sampled, no add or priority update can change that."""
        return weighs_every_item(self.sampler)

    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, "capacity": self.capacity} | saved_form("sampler", self.sampler)

    # Checks on arguments.

    def check(self, state: Any, stack: tuple[int, ...] = ()) -> None:
        checks.kind_of_state(state, self.state_type)
        table = state.index.table
        if (shape := state.index.version.shape) != stack:
            raise ValueError(f"state is a stack of {shape} states. Use jax.vmap.")
        trees = {name_of(part) for part in self.parts if traits(part).indexed}
        kept = table.capacity, set(table.trees), table.uses is not None
        if kept != (self.capacity, trees, self.keeps_uses) or self.misfit(state):
            raise ValueError(
                f"state comes from a buffer of capacity {table.capacity} that differs in "
                f"{self.fixed} from {self}."
            )

    def check_draw(self, index: Index, by: Sampler | None) -> None:
        """Raises if it can tell, on the host, that a draw from this index would be wrong."""
        if by is None:
            check_table(self.sampler, index.table)

    def check_uses(self, user: str) -> None:
        if not self.keeps_uses:
            raise ValueError(
                f"{user} goes by each item's uses, which {self} does not count. "
                "Make it with sampler=jxr.LeastUsed(), or a Buffer with max_uses."
            )

    def check_by(self, by: Sampler | None) -> None:
        if by is not None:
            checks.part("by", by, Sampler, "jxr.Highest()")
            if traits(by).counts_uses:
                self.check_uses(f"by={by}")

    def per_row(
        self,
        items: PyTree,
        lead: tuple[int, ...],
        *,
        mask: Any = None,
        priority: Any = None,
        version: Any = None,
        **unknown: Any,
    ) -> Rows:
        if unknown:
            raise TypeError(f"add takes mask, priority and version, but got {min(unknown)}=.")
        where = checks.mask(mask, lead)
        if priority is not None:
            priority = self.priorities(priority, "priority", lead, where)
        elif scored := [part for part in self.parts if traits(part).scored]:
            raise ValueError(f"{scored[-1]} goes by each item's score, so add needs priority=.")
        if version is not None:
            version = checks.per_row(version, np.int32, "version", lead)
        return Rows(items, where, priority, version)

    def priorities(self, value: Any, name: str, lead: tuple[int, ...], where: Any) -> Any:
        return checks.priorities(value, name, lead, where=where, signed=traits(self.sampler).signed)

    def add_key(self, key: Array | None) -> Array | None:
        return None

    # Operations.

    @operation("n", "replace")
    def sample(self, state: Any, key: Any, by: Sampler | None, *, n: int, replace: bool) -> Batch:
        return self.fetch(state, self._draw(state.index, key, by, n=n, replace=replace))

    @operation("n")
    def sample_where(self, state: Any, key: Any, wanted: Any, *, n: int) -> Batch:
        """Returns the batch of `sample`, in which the rows that are not `wanted` are invalid."""
        return self.fetch(state, self._draw(state.index, key, None, wanted, n=n, replace=True))

    @operation("n")
    def take(self, state: Any, key: Any, by: Sampler | None, least: Any, *, n: int) -> Any:
        return self.withdraw(state, Core._use, key, by, least, n=n)

    @operation("n")
    def preview(self, state: Any, key: Any, by: Sampler | None, least: Any, *, n: int) -> Any:
        return self.withdraw(state, Core._preview, key, by, least, n=n)

    @operation()
    def contents(self, state: Any) -> Batch:
        return self.fetch(state, self._list(state.index))

    @operation("window")
    def get(self, state: Any, ids: Ids, *, window: bool = False) -> Batch:
        batch = self._locate(state.index, ids)
        return self._name_steps(state.index, batch) if window else self.fetch(state, batch)

    @operation()
    def change(self, state: Any, change: Change) -> Any:
        if change.scope == "state":
            return change.step(self, state, change.target, *change.values)
        return dataclasses.replace(state, index=self.reindex(state.index, change))

    @operation()
    def size(self, state: Any) -> Array:
        return state.index.ring.size

    @operation()
    def can_sample(self, state: Any, n: Any) -> Array:
        return (state.index.ring.size >= n) & self.pool(state.index).can_draw()

    @operation()
    def total_weight(self, state: Any) -> Array:
        return self.pool(state.index).total()

    @operation()
    def stats(self, state: Any) -> Stats:
        return as_stats(state.index.table.counts)

    def withdraw(self, state: Any, step: Any, *args: Any, n: int) -> tuple[Any, Batch]:
        """A draw that changes the index."""
        index, batch = step(self, state.index, *args, n=n)
        return dataclasses.replace(state, index=index), self.fetch(state, batch)

    def rewrite(self, state: Any, ids: Ids, fields: dict[LeafPath, Array], mask: Array) -> Any:
        """Writes some fields of stored items."""
        like = state.store.like
        numbers, specs = leaf_paths(like), jax.tree.leaves(like)
        given = {numbers.index(path): rows for path, rows in fields.items()}
        rows, fits, _ = cast(Rows(given, mask, None, None), {i: specs[i] for i in given})
        index, slot = self._claim(state.index, ids, rows.mask, fits)
        # The new rows may come from the store. A GPU would read them within the write, and copy it.
        new = pin_off_cpu(rows.items) if state.store.traceable else rows.items
        store = state.store.write_fields(slot, new)
        return dataclasses.replace(state, store=store, index=index)

    def fetch(self, state: Any, batch: Batch) -> Batch:
        if not state.store.readable:
            return batch
        return dataclasses.replace(batch, data=self.read(state, batch.data))

    def demand(self, state: Any, rows: Rows) -> np.ndarray:
        return np.broadcast_to(np.ravel(rows.mask), count_rows(rows.items, state.like)).sum()

    # Steps on the index.

    @compiled()
    def reindex(self, index: Index, change: Change) -> Index:
        return change.step(self, index, change.target, *change.values)

    def vet(self, index: Index, rows: Rows, fits: Array) -> tuple[Rows, Array]:
        """One value per row, with the defaults; and which rows are good."""
        mask, priority, version = (
            jnp.broadcast_to(jnp.ravel(value), fits.shape)
            for value in (
                rows.mask,
                index.table.largest if rows.priority is None else rows.priority,
                index.version if rows.version is None else rows.version,
            )
        )
        priority = priority.astype(jnp.float32)
        version, good = checks.cast(version, jnp.int32)
        if rows.priority is not None or not traits(self.sampler).signed:  # The default is finite.
            good &= accepts(self.sampler, priority, self.capacity)
        return Rows(None, mask, priority, version), good & fits

    def set_version(self, index: Index, version: Array) -> Index:
        return index.having(version=version.astype(jnp.int32))

    def pool(self, index: Index, by: Sampler | None = None) -> Pool:
        sampler = by or self.own_sampler
        nodes = index.table.trees.get(name_of(sampler)) if by is None else None
        return Pool(sampler, index.table, self.order(index), nodes)

    def lawful(self, index: Index, draw: Draw) -> Draw:
        """The draw, less any rows that `check_draw` would have objected to."""
        return draw

    def planned(self, index: Index, draw: Draw, key: Array | None = None) -> Batch:
        return index.table.batch(draw, self.plan(index, draw, key))

    def planned_at(self, index: Index, slot: Array) -> Batch:
        return self.planned(index, Draw.where(index.table.read(slot).live, slot, 1, self.capacity))

    @compiled("n", "replace")
    def _draw(
        self, index: Index, key: Any, by: Any, wanted: Array | None = None, *, n: int, replace: bool
    ) -> Batch:
        pool = self.pool(index, by)
        draw = pool.draw(key, n) if replace else pool.draw_distinct(key, n)[0]
        if wanted is not None:
            draw = Draw.where(draw.valid & wanted, draw.indices, draw.probability, self.capacity)
        batch = self.planned(index, self.lawful(index, draw), key)
        return pin_off_cpu(batch) if self.windowed else batch

    def all_or_none(self, index: Index, drawn: Draw, least: Any, key: Any) -> tuple[Batch, Array]:
        """The batch of a distinct draw, if it has `least` rows and all are lawful; and its rows."""
        found = count(self.lawful(index, drawn).valid)
        given = drawn.valid & (found >= jnp.maximum(least, count(drawn.valid)))
        draw = Draw.where(given, drawn.indices, drawn.probability, self.capacity)
        batch = self.planned(index, draw, key)
        # The same flags, but made from what was read. XLA then knows that the reads come before
        # the caller's writes, and does not copy the entries or the ring to be safe.
        return batch, batch.ids.serial != 0

    def retire(
        self, index: Index, pool: Pool, slot: Array, uses: Array, cleared: dict[str, Array]
    ) -> Index:
        """Ends a `take`, after which these slots have these uses, or 0 if they were not given."""
        return index.having(table=index.table.free(self.specs, slot, uses < 0, cleared))

    def finish_take(self, index: Index, ids: Ids, by: Sampler | None) -> Index:
        """Counts a use of the items that `preview` gave, as `take` would have."""
        slot = index.table.locate(ids)
        given = slot < self.capacity
        uses, leaves = index.table.used(self.specs, slot, given)
        given, slot, uses, leaves = pin_together((given, slot, uses, leaves))
        index = index.having(table=index.table.with_uses(slot, uses))
        return self.retire(index, self.pool(index, by), slot, jnp.where(given, uses, 0), leaves)

    @compiled("n")
    def _preview(
        self, index: Index, key: Any, by: Sampler | None, least: Any, *, n: int
    ) -> tuple[Index, Batch]:
        drawn, table, cleared = self.pool(index, by).draw_distinct(key, n)
        batch, _ = self.all_or_none(index, drawn, least, key)
        return index.having(table=table.restore(self.specs, drawn.indices, cleared)), batch

    @compiled("n")
    def _use(
        self, index: Index, key: Any, by: Sampler | None, least: Any, *, n: int
    ) -> tuple[Index, Batch]:
        pool = self.pool(index, by)
        drawn, table, cleared = pool.draw_distinct(key, n)
        batch, given = self.all_or_none(index, drawn, least, key)
        read = batch, given, drawn.indices, *table.used(self.specs, drawn.indices, given)
        batch, given, slot, uses, leaves = pin_together(read)
        index = index.having(table=table.with_uses(slot, uses))
        return self.retire(index, pool, slot, jnp.where(given, uses, 0), cleared | leaves), batch

    @compiled()
    def _list(self, index: Index) -> Batch:
        no_key: Any = None
        return self.planned(index, self.pool(index, Oldest()).draw(no_key, self.capacity))

    @compiled()
    def _locate(self, index: Index, ids: Ids) -> Batch:
        return self.planned_at(index, index.table.locate(ids))

    @compiled(donate="index")
    def _claim(self, index: Index, ids: Ids, mask: Array, good: Array) -> tuple[Index, Array]:
        """The slot to which each row of a rewrite goes."""
        slot = index.table.locate(jax.tree.map(jnp.ravel, ids))
        meant = mask.ravel() & (slot < self.capacity)
        slot = jnp.where(meant & good, slot, self.capacity)
        slot, bad = pin_together((jnp.where(is_last(slot), slot, self.capacity), meant & ~good))
        table = index.table.tally(ignored_updates=count(bad), **self.marks_of_rewrite)
        return index.having(table=table.after(slot)), slot

    @compiled()
    def _name_steps(self, index: Index, batch: Batch) -> Batch:
        slot = self.window(batch.data)
        steps = Ids(slot, index.table.read(slot).serial)
        return pin_off_cpu(dataclasses.replace(batch, data=Offsets.between(batch.ids, steps)))
