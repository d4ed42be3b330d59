"""Divides a data set's episodes into those to train on and those to validate on."""

import dataclasses
import itertools
import numbers
from collections.abc import Generator, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._episode_data import (
    EpisodeData,
    count_episodes_with_steps,
    find_last_steps,
    stepless_episodes,
)

Part = TypeVar("Part", bound=EpisodeData)


class Selection(NamedTuple):
    """Some of a data set's episodes."""

    is_chosen: np.ndarray  # bool[episodes that have a step]
    keeps_stepless: bool  # Whether it has the episodes that gave no step.


def check_arguments(fraction: float, seed: int) -> None:
    """Raises unless `holdout` can use this fraction and this seed."""
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ValueError(f"fraction is {fraction!r}, but must be above 0 and below 1.")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"seed is {seed!r}, but must be a whole number from 0 up.")


def draw(count: int, fraction: float, seed: int) -> tuple[Selection, Selection]:
    """Returns the episodes for training and for validation. Each side gets at least one."""
    if count < 2:
        raise ValueError(f"holdout needs two episodes that have a step, but there is only {count}.")
    num_held_out = min(max(round(fraction * count), 1), count - 1)
    # NumPy promises the same numbers in every release only of this older generator.
    is_held_out = np.random.RandomState(seed).permutation(count) < num_held_out
    training = Selection(~is_held_out, keeps_stepless=True)
    validation = Selection(is_held_out, keeps_stepless=False)
    return training, validation


def select(part: Part, selection: Selection) -> Part:
    """Returns a copy of the selected episodes. The selection is of this part alone."""
    last_steps = find_last_steps(part)
    lengths = np.diff(last_steps, prepend=-1)
    steps = take_rows(part.steps, np.repeat(selection.is_chosen, lengths))

    has_step = np.ones(len(part), bool)
    has_step[stepless_episodes(part)] = False
    is_kept = np.full(len(part), selection.keeps_stepless)
    is_kept[has_step] = selection.is_chosen

    stepless_rows = _count_stepless_rows(part, has_step, last_steps)
    origins = part._origins if len(part._origins) == len(selection.is_chosen) else ()
    return dataclasses.replace(
        part,
        steps=steps,
        returns=part.returns[is_kept],
        rows=len(steps.reward) + round(stepless_rows[is_kept].sum()),
        _origins=tuple(itertools.compress(origins, selection.is_chosen)),
        _stepless=tuple(np.flatnonzero(~has_step[is_kept]).tolist()),
    )


def select_streaming(parts: Iterable[Part], selection: Selection) -> Generator[Part, None, None]:
    """Yields the selected episodes of each part that has any. The selection is of all parts."""
    expected = len(selection.is_chosen)
    start = 0
    for part in parts:
        stop = start + count_episodes_with_steps(part)
        if stop <= expected:
            selected = select(part, selection._replace(is_chosen=selection.is_chosen[start:stop]))
            if len(selected):
                yield selected
        start = stop
    if start != expected:
        raise ValueError(
            f"the data set had {expected:,} episodes when holdout split it, and now has {start:,}."
        )


def _count_stepless_rows(
    part: EpisodeData, has_step: np.ndarray, last_steps: np.ndarray
) -> np.ndarray:
    """Returns float[episodes], how many of each episode's logged rows gave no step.

    Only the total is known. Such a row is usually the last of a truncated episode, and if that
    does not give the total, every episode gets an equal share.
    """
    total = part.rows - part.transitions
    counts = np.ones(len(part))
    counts[has_step] = part.steps.truncated[last_steps]
    if counts.sum() != total:
        counts[:] = total / len(part)
    return counts
