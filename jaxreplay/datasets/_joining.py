"""Checks that the parts of a data set go together, and joins them into one."""

from collections.abc import Generator, Iterable

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets._columns import field_types, first_difference
from jaxreplay.datasets._episode_data import stepless_episodes
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._origins import Origin


def require_same_fields(parts: Iterable[tuple[str, Episodes]]) -> Generator[Episodes, None, None]:
    """Yields the parts, and raises at one whose fields or rewards differ from the first one's.

    Args:
        parts: Each part, after the name that errors call it by.
    """
    for number, (name, part) in enumerate(parts):
        types = field_types(part.steps)
        if number == 0:
            first_name = name
            first_types = types
            first_has_rewards = part.has_rewards
        difference = first_difference(types, first_types)
        if difference is not None:
            found, expected = difference
            raise ValueError(f"{name} has {found}, but {first_name} has {expected}.")
        if part.has_rewards != first_has_rewards:
            having, lacking = (name, first_name) if part.has_rewards else (first_name, name)
            raise ValueError(
                f"{having} has rewards, but {lacking} has none. Give its column of rewards a usual "
                'name. To read all without rewards, for imitation, pass fields={"reward": None} '
                "(--fields reward=)."
            )
        yield part


def join(source: Iterable[Episodes]) -> Episodes:
    """Returns the episodes of parts that have the same fields, one part after another."""
    parts = list(source)
    if len(parts) == 1:
        return parts[0]
    count = sum(part.transitions for part in parts)
    steps = jax.tree.map(
        lambda column: np.empty((count, *column.shape[1:]), column.dtype), parts[0].steps
    )
    joined = Episodes(
        steps=steps,
        returns=np.concatenate([part.returns for part in parts]),
        rows=sum(part.rows for part in parts),
        has_rewards=parts[0].has_rewards,
        missing=tuple(dict.fromkeys(text for part in parts for text in part.missing)),
        texts=parts[-1].texts,
        _origins=_join_origins(parts),
        _stepless=_join_stepless(parts),
    )
    _move_steps(parts, steps)
    return joined


def _move_steps(parts: list[Episodes], destination: Step) -> None:
    """Copies the parts' steps into `destination`, and empties the list.

    Each part is freed once it is copied, so that the steps are never held twice.
    """
    targets = jax.tree.leaves(destination)
    stop = len(destination.reward)
    while parts:
        part = parts.pop()
        start = stop - part.transitions
        for target, column in zip(targets, jax.tree.leaves(part.steps), strict=True):
            target[start:stop] = column
        stop = start


def _join_origins(parts: list[Episodes]) -> tuple[Origin | None, ...]:
    """Returns the origins of all the parts' episodes, with None for each that is not Minari's."""
    origins: list[Origin | None] = []
    for part in parts:
        count = int(np.sum(part.steps.terminated | part.steps.truncated))
        origins += part._origins or [None] * count
    return tuple(origins) if any(origins) else ()


def _join_stepless(parts: list[Episodes]) -> tuple[int, ...]:
    """Returns the episodes that gave no step, numbered through all the parts."""
    stepless: list[int] = []
    first_episode = 0
    for part in parts:
        stepless += [first_episode + episode for episode in stepless_episodes(part)]
        first_episode += len(part)
    return tuple(stepless)
