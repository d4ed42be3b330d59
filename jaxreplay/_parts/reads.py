"""What a view reads from a trajectory's two storages: first as slots, and then as rows."""

from collections.abc import Collection
from typing import NamedTuple

from jax import Array

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import FieldNames, PyTree
from jaxreplay._index.step_rings import StepInfo
from jaxreplay._parts.history import Frames, read_frames
from jaxreplay._storage.storage import Storage

STEP_FIELDS = "action", "reward", "extras"  # What the storage of steps holds.


class Reads(NamedTuple):
    """The slots that a view wants read."""

    steps: dict[FieldNames, Array]  # Slots of steps, by the fields to read there.
    obs: dict[str, Frames]  # Slots of observations, by the name to give them, such as "next_obs".
    info: StepInfo  # The info of the steps.
    notes: PyTree = None  # Whatever else a view's `_plan_row` passes on to its `_build_row`.

    def only(self, wanted: Collection[str]) -> "Reads":
        """Returns the reads of those fields and observations whose names are wanted."""
        steps = {}
        for names, slots in self.steps.items():
            if kept := tuple(name for name in names if name in wanted):
                steps[kept] = slots
        obs = {name: frames for name, frames in self.obs.items() if name in wanted}
        return self._replace(steps=steps, obs=obs)

    def from_storage(self, step_store: Storage, obs_store: Storage) -> "RowsRead":
        fields: dict[str, PyTree] = {}
        for names, slots in self.steps.items():
            steps = step_store.read(slots, names)
            fields |= {name: getattr(steps, name) for name in names}
        obs = {name: read_frames(obs_store, frames) for name, frames in self.obs.items()}
        return RowsRead(fields, obs, self.info, self.notes)


class RowsRead(NamedTuple):
    """The result of `Reads`, by name."""

    fields: dict[str, PyTree]  # Some of the `STEP_FIELDS`.
    obs: dict[str, PyTree]
    info: StepInfo
    notes: PyTree

    def as_steps(self) -> Step:
        """Returns the rows as a `Step`, in which a field that was not read is None."""
        return Step(
            obs=self.obs.get("obs"),
            action=self.fields.get("action"),
            reward=self.fields.get("reward"),
            next_obs=self.obs.get("next_obs"),
            terminated=self.info.terminated,
            truncated=self.info.truncated,
            extras=self.fields.get("extras"),
        )
