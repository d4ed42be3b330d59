"""robomimic's HDF5 files, which have a group `data/demo_<i>` for each episode."""

import re
from typing import Any

import numpy as np

from jaxreplay._common.signals import SignalsHeld
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._fields import listed, nest
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._formats import done, named, outcomes, splits
from jaxreplay.datasets._formats.outcomes import Outcome, Reason
from jaxreplay.datasets._reading import Parts, Reading, each

# A file of raw demonstrations has only the simulator's states.
_USUAL = {"obs": ("obs", "states"), "action": ("actions",), "reward": ("rewards",)}


def read(file: Hdf5, demos: list[str], reading: Reading) -> Parts:
    chosen = _chosen_split(file, demos, reading)
    empty = {demo for demo in demos if _is_empty(file, demo)}
    if empty & set(chosen):
        names = listed(demo for demo in chosen if demo in empty)
        reading.note(f"demonstrations that have no steps are left out: {names}.")
    demos = [demo for demo in demos if demo not in empty]
    chosen = [demo for demo in chosen if demo not in empty]
    if not chosen:
        return iter(())

    present = _column_names(file, chosen)
    roles = named.choose(present, _USUAL, reading.fields)
    has_next = all(f"next_{name}" in present for name in roles["obs"])
    found = {demo: _outcome(file, demo, roles) for demo in demos}
    terminated = dict(
        zip(found, _terminations(list(found.values()), has_next, reading), strict=True)
    )

    def episode(demo: str) -> Episodes:
        place = f"data/{demo}"
        rows = found[demo].rows

        def column(name: str) -> Any:
            return file[_path(file, demo, name)]

        logged = named.logged(place, roles, column, rows)
        logged.terminated[-1] = terminated[demo]
        if has_next:
            following = {
                name: _columns.fields(f"{place}/next_{name}", column(f"next_{name}"), rows)
                for name in roles["obs"]
            }
            logged = logged._replace(next_obs=nest("obs", following))
        return split(logged)

    return each(episode, chosen)


def _chosen_split(file: Hdf5, demos: list[str], reading: Reading) -> list[str]:
    """Returns the demonstrations of the chosen key of `mask`."""
    keys = file.children("mask")
    if reading.split is None:  # A key such as 20_percent names a sample, and holds nothing out.
        keys = [key for key in keys if not re.fullmatch(r"\d+_percent", key)]
    key = splits.choose(keys, reading)
    if key == splits.ALL:
        return demos

    members = set(np.ravel(file[f"mask/{key}"]).astype(str).tolist())
    chosen = [demo for demo in demos if demo in members]
    if not chosen:
        raise ValueError(f"mask/{key} names none of its demonstrations. Pick another split.")
    missing = sorted(members - set(demos))
    if missing:
        reading.warn_missing(
            f"its split {key} lacks {len(missing):,} of {len(members):,} demonstrations: "
            f"{listed(missing)}."
        )
    if len(chosen) < len(demos):
        reading.note(f"only its split {key} is read: {len(chosen):,} of {len(demos):,} episodes.")
    return chosen


def _is_empty(file: Hdf5, demo: str) -> bool:
    """Returns whether a demonstration has no steps. Isaac Lab writes such a one with no actions."""
    place = f"data/{demo}"
    with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
        if f"{place}/actions" in file:
            return file.count_rows(f"{place}/actions") == 0
        return file.attribute(place, "num_samples") == 0 or not file.children(place)


def _column_names(file: Hdf5, demos: list[str]) -> list[str]:
    """Returns the first demonstration's columns, and `rewards` if any has those."""
    first = f"data/{demos[0]}"
    names = [path.removeprefix(f"{first}/") for path in file.leaves(first)]
    if f"{first}/rewards" not in file and any(f"data/{demo}/rewards" in file for demo in demos):
        names.append("rewards")
    return names


def _path(file: Hdf5, demo: str, name: str) -> str:
    path = f"data/{demo}/{name}"
    if path not in file:
        raise ValueError(f"it lacks {path}.")
    return path


def _outcome(file: Hdf5, demo: str, roles: named.Roles) -> Outcome:
    """Returns what one demonstration's `dones` and rewards tell of its end.

    The writer's `done_mode` sets `dones` on every row of a success (0), on the last row (1), or on
    both (2). So a run of them at the end is a success, and a single one may be any end.
    """
    place = f"data/{demo}"
    with SignalsHeld():
        rows = file.count_rows(_path(file, demo, roles["action"][0]))
        if not rows:
            raise ValueError(f"{place}/{roles['action'][0]} has no rows.")
        reward = None
        for name in roles["reward"]:
            if f"{place}/{name}" in file:
                reward = _columns.scalars(f"{place}/{name}", file[f"{place}/{name}"], rows)

        success = file.attribute(place, "success")  # Isaac Lab writes this, and no `dones`.
        reason = Reason.UNFLAGGED if success is None else Reason.OPEN
        if f"{place}/dones" in file:
            dones = _columns.flags(f"{place}/dones", file[f"{place}/dones"], rows)
            reason = Reason.ENDED if dones[-1] else Reason.OPEN
            success = success or (rows > 1 and bool(dones[-2:].all()))
    return Outcome(Reason.TERMINATED if success else reason, rows, done.only_last_pays(reward))


def _terminations(found: list[Outcome], has_next: bool, reading: Reading) -> np.ndarray:
    """Returns bool[demonstrations]: which terminated."""
    # Only `done_mode` 0 leaves a last row unflagged, and there each flag is a success.
    has_unflagged_ends = any(outcome.reason is Reason.OPEN for outcome in found)
    flags_mean_success = has_unflagged_ends and not outcomes.is_directed(reading)

    def revised(outcome: Outcome) -> Outcome:
        if flags_mean_success and outcome.reason is Reason.ENDED:
            outcome = outcome._replace(reason=Reason.TERMINATED)
        # With next observations no row is dropped, so a last reward can only signal a success.
        may_signal_success = outcome.reason is Reason.ENDED and reading.time_limit is None
        if has_next and not may_signal_success:
            outcome = outcome._replace(only_last_pays=False)
        return outcome

    return outcomes.terminations(list(map(revised, found)), reading)
