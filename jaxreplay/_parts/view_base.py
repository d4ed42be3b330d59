"""What a view must do. `views.py` has the views themselves."""

import abc
from dataclasses import dataclass

import jax
from jax import Array

from jaxreplay._backend.jit import compiled
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.draw import Draw
from jaxreplay._index.env_rings import WindowSpec
from jaxreplay._index.step_rings import StepRings
from jaxreplay._parts.cursor import Cursor, Reads
from jaxreplay._parts.part import Part

_VIEW_STREAM = 2**31  # It is folded into a draw's key, far from the numbers that the sampler took.


@dataclass(frozen=True)
class View(Part, abc.ABC):
    """Makes a batch's data in two phases: it plans which slots to read, and builds from those rows.

    A subclass does both for one row, and this class maps them over the batch.
    """

    @property
    @abc.abstractmethod
    def _window(self) -> WindowSpec:
        """The steps that must be stored around a step before it can be drawn."""

    @abc.abstractmethod
    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        """Returns the slots to read for one drawn step."""

    @abc.abstractmethod
    def _build_row(self, rows: Reads) -> PyTree:
        """Returns one row of a batch's data, from what was read for it."""

    def _plan(self, rings: StepRings, draw: Draw, key: Array | None) -> Reads:
        """Returns the slots to read for a draw, given the key that made it."""

        def plan_row(slot: Array, valid: Array, key: Array | None) -> Reads:
            return self._plan_row(Cursor(rings, slot, valid), key)

        row_keys = None
        if key is not None and self._traits.random:
            row_keys = jax.random.split(jax.random.fold_in(key, _VIEW_STREAM), len(draw.valid))
        return jax.vmap(plan_row)(draw.indices, draw.valid, row_keys)

    def _build(self, rows: Reads) -> PyTree:
        """Returns a batch's data, from what was read for it.

        A field that stays as it was read is not copied, which matters for items on the host.
        """
        fields_read = jax.tree.leaves(rows)

        def resolve(field: Array | _Unchanged) -> Array:
            return fields_read[field.number] if isinstance(field, _Unchanged) else field

        data = self._build_changed_fields(rows)
        return jax.tree.map(resolve, data, is_leaf=lambda node: isinstance(node, _Unchanged))

    @compiled()
    def _build_changed_fields(self, rows: Reads) -> PyTree:
        """Builds the rows. An unchanged field comes back as a marker, since `jit` would copy it."""
        fields_read = jax.tree.leaves(rows)
        unchanged = {id(field): _Unchanged(number) for number, field in enumerate(fields_read)}
        data = jax.vmap(self._build_row)(rows)
        return jax.tree.map(lambda field: unchanged.get(id(field), field), data)

    def _check_can_replace(self, own: "View") -> None:
        """Raises unless this view can show every step that can be drawn under a buffer's `own`."""
        new = self._window
        old = own._window
        if (new.period, new.across) != (old.period, old.across):
            problem = "differs in period or across_episodes from"
        elif new.before > old.before:
            problem = "needs more earlier steps than"
        elif old.after is not None and (new.after is None or new.after > old.after):
            problem = "needs more later steps than"
        else:
            return
        raise ValueError(f"view={self} {problem} the buffer's own, {own}.")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """Stands for the field with this number among those that were read."""

    number: int
