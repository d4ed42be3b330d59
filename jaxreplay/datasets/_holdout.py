"""Splitting a data set's episodes into those to train on and those to validate on."""

import dataclasses
import numbers
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

if TYPE_CHECKING:
    from jaxreplay.datasets._episodes import Episodes


class Selection(NamedTuple):
    """Some of a data set's episodes."""

    chosen: np.ndarray  # bool, for each episode that has a step.
    keeps_stepless: bool  # Whether it has the episodes that gave no step.


def count_episodes(part: "Episodes") -> int:
    """Returns how many episodes have a step."""
    return len(_last_steps(part))


def check_arguments(fraction: float, seed: int) -> None:
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ValueError(f"fraction is {fraction!r}, but must be above 0 and below 1.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"seed is {seed!r}, but must be a whole number from 0 up.")


def draw(count: int, fraction: float, seed: int) -> tuple[Selection, Selection]:
    """Returns the episodes for training and for validation. Each side gets at least one."""
    if count < 2:
        raise ValueError(f"holdout needs two episodes that have a step, but there is only {count}.")
    size = min(max(round(fraction * count), 1), count - 1)
    # NumPy promises the same numbers in every release only of this older generator.
    is_held_out = np.random.RandomState(seed).permutation(count) < size
    return Selection(~is_held_out, True), Selection(is_held_out, False)


def select(parts: Iterable["Episodes"], selection: Selection) -> Generator["Episodes", None, None]:
    """Yields what the selection has of each part, if anything."""
    start = 0
    for part in parts:
        stop = start + count_episodes(part)
        if stop <= len(selection.chosen):
            selected = _select_in(part, selection.chosen[start:stop], selection.keeps_stepless)
            if len(selected):
                yield selected
        start = stop
    if start != len(selection.chosen):
        raise ValueError(
            f"the data set had {len(selection.chosen):,} episodes when holdout split it, and now "
            f"has {start:,}."
        )


def _select_in(part: "Episodes", chosen: np.ndarray, keeps_stepless: bool) -> "Episodes":
    last_steps = _last_steps(part)
    is_chosen_step = np.repeat(chosen, np.diff(last_steps, prepend=-1))
    steps = jax.tree.map(lambda column: column[is_chosen_step], part.steps)

    has_step = np.ones(len(part), bool)
    has_step[stepless(part)] = False
    is_kept = np.full(len(part), keeps_stepless)
    is_kept[has_step] = chosen

    # A row that gave no step is usually the last of a truncated episode. Else they are shared out.
    spare_rows = np.ones(len(part))
    spare_rows[has_step] = part.steps.truncated[last_steps]
    if spare_rows.sum() != part.rows - part.transitions:
        spare_rows[:] = (part.rows - part.transitions) / len(part)

    origins = part._origins if len(part._origins) == len(chosen) else ()
    return dataclasses.replace(
        part,
        steps=steps,
        returns=part.returns[is_kept],
        rows=len(steps.reward) + round(spare_rows[is_kept].sum()),
        _origins=tuple(origin for origin, keep in zip(origins, chosen, strict=False) if keep),
        _stepless=tuple(np.flatnonzero(~has_step[is_kept]).tolist()),
    )


def stepless(part: "Episodes") -> list[int]:
    """Returns the episodes that gave no step. Where that is not known, they count as the last."""
    count = count_episodes(part)
    if len(part._stepless) == len(part) - count:
        return list(part._stepless)
    return list(range(count, len(part)))


def _last_steps(part: "Episodes") -> np.ndarray:
    ends = part.steps.terminated | part.steps.truncated
    ends[-1:] = True
    return np.flatnonzero(ends)
