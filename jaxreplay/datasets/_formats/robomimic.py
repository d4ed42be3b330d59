"""robomimic's HDF5 files, which have a group `data/demo_<i>` for each episode."""

import re

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay._common.signals import SignalsHeld
from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import Parts, ReadContext, read_each_episode
from jaxreplay.datasets._episodes import Episodes, episodes_from_rows
from jaxreplay.datasets._fields import Roles, nest
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._formats import done_flag, outcomes, separate_episodes, splits
from jaxreplay.datasets._formats.outcomes import Outcome, Reason
from jaxreplay.datasets._messages import format_names

# A file of raw demonstrations has only the simulator's states.
_USUAL_NAMES = {"obs": ("obs", "states"), "action": ("actions",), "reward": ("rewards",)}


def read(file: Hdf5, demos: list[str], context: ReadContext) -> Parts:
    """Yields those of the demonstrations that are in the chosen split and have steps."""
    chosen = _demos_of_chosen_split(file, demos, context)
    empty = {demo for demo in demos if _is_empty(file, demo)}
    if empty & set(chosen):
        names = format_names(demo for demo in chosen if demo in empty)
        context.note(f"demonstrations that have no steps are left out: {names}.")
    demos = [demo for demo in demos if demo not in empty]
    chosen = [demo for demo in chosen if demo not in empty]
    if not chosen:
        return iter(())

    present = _column_names(file, chosen)
    roles = separate_episodes.choose_roles(present, _USUAL_NAMES, context.fields)
    has_next_obs = all(f"next_{name}" in present for name in roles["obs"])

    # The demonstrations of every split show where a time limit lies.
    outcome_by_demo = {demo: _read_outcome(file, demo, roles) for demo in demos}
    terminations = _find_terminations(list(outcome_by_demo.values()), has_next_obs, context)
    terminated_by_demo = dict(zip(demos, terminations, strict=True))

    def read_demo(demo: str) -> Episodes:
        place = f"data/{demo}"
        rows = outcome_by_demo[demo].rows

        def read_column(name: str) -> PyTree:
            return file[_require_path(file, f"{place}/{name}")]

        logged = separate_episodes.read_rows(place, roles, read_column, rows, context.texts)
        logged.terminated[-1] = terminated_by_demo[demo]
        if has_next_obs:
            next_obs = {
                name: _columns.as_arrays(f"{place}/next_{name}", read_column(f"next_{name}"), rows)
                for name in roles["obs"]
            }
            logged = logged._replace(next_obs=nest("obs", next_obs))
        return episodes_from_rows(logged, context.keep_last_row)

    return read_each_episode(read_demo, chosen)


def _demos_of_chosen_split(file: Hdf5, demos: list[str], context: ReadContext) -> list[str]:
    """Returns the demonstrations that the chosen key of `mask` lists."""
    keys = file.children("mask")
    if context.split is None:  # A key such as 20_percent names a sample, and holds nothing out.
        keys = [key for key in keys if not re.fullmatch(r"\d+_percent", key)]
    key = splits.choose(keys, context)
    if key == splits.ALL:
        return demos

    members = set(np.ravel(file[f"mask/{key}"]).astype(str).tolist())
    chosen = [demo for demo in demos if demo in members]
    if not chosen:
        raise ValueError(f"mask/{key} names none of its demonstrations. Pick another split.")
    missing = sorted(members - set(demos))
    if missing:
        context.warn_missing(
            f"its split {key} lacks {len(missing):,} of {len(members):,} demonstrations: "
            f"{format_names(missing)}."
        )
    if len(chosen) < len(demos):
        context.note(f"only its split {key} is read: {len(chosen):,} of {len(demos):,} episodes.")
    return chosen


def _is_empty(file: Hdf5, demo: str) -> bool:
    """Returns whether a demonstration has no steps. Isaac Lab writes such a one with no actions."""
    place = f"data/{demo}"
    with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
        if f"{place}/actions" in file:
            return file.count_rows(f"{place}/actions") == 0
        return file.integer_attribute(place, "num_samples") == 0 or not file.children(place)


def _column_names(file: Hdf5, demos: list[str]) -> list[str]:
    """Returns the first demonstration's columns, and `rewards` if any has those."""
    first = f"data/{demos[0]}"
    names = [path.removeprefix(f"{first}/") for path in file.leaves(first)]
    if f"{first}/rewards" not in file and any(f"data/{demo}/rewards" in file for demo in demos):
        names.append("rewards")
    return names


def _require_path(file: Hdf5, path: str) -> str:
    if path not in file:
        raise ValueError(f"it lacks {path}.")
    return path


def _read_outcome(file: Hdf5, demo: str, roles: Roles) -> Outcome:
    """Returns what one demonstration's flags and rewards tell of its end."""
    place = f"data/{demo}"
    with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
        action_path = _require_path(file, f"{place}/{roles['action'][0]}")
        rows = file.count_rows(action_path)
        if not rows:
            raise ValueError(f"{action_path} has no rows.")
        reward = None
        if roles["reward"]:
            reward_path = f"{place}/{roles['reward'][0]}"
            if reward_path in file:
                reward = _columns.as_scalars(reward_path, file[reward_path], rows)
        reason = _read_reason(file, place, rows)
    return Outcome(reason, rows, done_flag.is_only_last_rewarded(reward))


def _read_reason(file: Hdf5, place: str, rows: int) -> Reason:
    """Returns what a demonstration's `dones` or `success` say of its end.

    The writer's `done_mode` sets `dones` on every row of a success (0), on the last row (1), or on
    both (2). So a run of them at the end is a success, and a single one may be any end.
    """
    success = file.integer_attribute(place, "success")  # Isaac Lab writes this, and no `dones`.
    if f"{place}/dones" in file:
        dones = _columns.as_flags(f"{place}/dones", file[f"{place}/dones"], rows)
        if success or (rows > 1 and dones[-2:].all()):
            return Reason.TERMINATED
        return Reason.DONE if dones[-1] else Reason.NO_FLAG_SET
    if success is None:
        return Reason.NO_FLAGS
    return Reason.TERMINATED if success else Reason.NO_FLAG_SET


def _find_terminations(
    demo_outcomes: list[Outcome], has_next_obs: bool, context: ReadContext
) -> np.ndarray:
    """Returns bool[demonstrations], true for those that terminated."""
    # Only `done_mode` 0 leaves a last row unflagged, and there each flag is a success.
    has_unflagged_ends = any(outcome.reason is Reason.NO_FLAG_SET for outcome in demo_outcomes)
    flags_mean_success = has_unflagged_ends and not outcomes.user_chose_ends(context)

    def revise(outcome: Outcome) -> Outcome:
        if flags_mean_success and outcome.reason is Reason.DONE:
            outcome = outcome._replace(reason=Reason.TERMINATED)
        # With next observations no row is dropped, so a last reward can only signal a success.
        may_signal_success = outcome.reason is Reason.DONE and context.time_limit is None
        if has_next_obs and not may_signal_success:
            outcome = outcome._replace(only_last_rewarded=False)
        return outcome

    return outcomes.find_terminations(list(map(revise, demo_outcomes)), context)
