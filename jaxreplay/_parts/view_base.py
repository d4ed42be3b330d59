"""What a view must do. `views.py` has the views themselves."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import jax
from jax import Array

from jaxreplay._backend.jit import compiled
from jaxreplay._common.pytrees import FieldNames, PyTree, only_children
from jaxreplay._index.draw import Draw
from jaxreplay._index.env_rings import WindowSpec
from jaxreplay._index.step_rings import StepRings
from jaxreplay._parts.cursor import Cursor
from jaxreplay._parts.part import Part
from jaxreplay._parts.reads import Reads, RowsRead

_VIEW_STREAM = 2**31  # It is folded into a draw's key, far from the numbers that the sampler took.


@dataclass(frozen=True)
class View(Part, abc.ABC):
    """Makes a batch's data in two phases: it plans which slots to read, and builds from those rows.

    A subclass does both for one row, and this class maps them over the batch.
    """

    _field_names: ClassVar[FieldNames]  # Those of the record that it builds.

    @property
    @abc.abstractmethod
    def _window(self) -> WindowSpec:
        """The steps that must be stored around a step before it can be drawn."""

    @abc.abstractmethod
    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        """Returns the slots to read for one drawn step."""

    @abc.abstractmethod
    def _build_row(self, rows: RowsRead) -> PyTree:
        """Returns one row of a batch's data, from what was read for it."""

    def _stored_fields(self, cursor: Cursor) -> dict[str, Array]:
        """Returns, for the fields that need more than the step itself, whether that is stored."""
        return {}

    def _reads_for(self, reads: Reads, fields: FieldNames) -> Reads:
        """Returns those of its reads that some fields of the data need."""
        return reads.only(fields)

    def _check_obs(self, obs_spec: PyTree) -> None:
        """Raises if the view does not suit such observations."""
        return

    def _has_fields(self, rings: StepRings, slot: Array, fields: FieldNames) -> Array:
        """Returns bool[n]: whether each slot has a step, with all that these fields need."""

        def has_fields(slot: Array) -> Array:
            cursor = Cursor(rings, slot, valid=slot < rings.no_slot)
            has_all = cursor.valid
            for name, is_stored in self._stored_fields(cursor).items():
                if name in fields:
                    has_all &= is_stored
            return has_all

        return jax.vmap(has_fields)(slot)

    def _plan(
        self, rings: StepRings, draw: Draw, key: Array | None, fields: FieldNames | None
    ) -> Reads:
        """Returns the slots to read for a draw, given the key that made it."""

        def plan_row(slot: Array, valid: Array, key: Array | None) -> Reads:
            return self._plan_row(Cursor(rings, slot, valid), key)

        row_keys = None
        if key is not None and self._traits.random:
            row_keys = jax.random.split(jax.random.fold_in(key, _VIEW_STREAM), len(draw.valid))
        reads = jax.vmap(plan_row)(draw.indices, draw.valid, row_keys)
        return reads if fields is None else self._reads_for(reads, fields)

    def _build(self, rows: RowsRead, fields: FieldNames | None) -> PyTree:
        """Returns a batch's data, from what was read for it.

        A field that stays as it was read is not copied, which matters for items on the host.
        """
        fields_read = jax.tree.leaves(rows)

        def resolve(field: Array | _Unchanged) -> Array:
            return fields_read[field.number] if isinstance(field, _Unchanged) else field

        data = self._build_changed_fields(rows, fields=fields)
        return jax.tree.map(resolve, data, is_leaf=lambda node: isinstance(node, _Unchanged))

    @compiled("fields")
    def _build_changed_fields(self, rows: RowsRead, *, fields: FieldNames | None) -> PyTree:
        """Builds the rows. An unchanged field comes back as a marker, since `jit` would copy it."""
        fields_read = jax.tree.leaves(rows)
        unchanged = {id(field): _Unchanged(number) for number, field in enumerate(fields_read)}
        data = only_children(jax.vmap(self._build_row)(rows), fields)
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

    def _check_can_read(self, own: "View") -> None:
        """Raises unless this view can tell what is stored for it, in a buffer with `own`."""
        # A view looks back by `episode_step`, whose meaning depends on `across`.
        if self._window.before > 0 and self._window.across != own._window.across:
            raise ValueError(
                f"view={self} needs earlier steps, and differs in across_episodes from the "
                f"buffer's own, {own}."
            )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """Stands for the field with this number among those that were read."""

    number: int
