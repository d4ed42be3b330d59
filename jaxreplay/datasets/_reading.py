"""What every reader is given, and how it tells the user what is going on."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxreplay._common.signals import SignalsHeld
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._fields import Fields
from jaxreplay.datasets._progress import progress

Parts = Iterator[tuple[str, Episodes]]  # Whole episodes, each lot with its name for errors.


class Reading(NamedTuple):
    """The user's options for one file or folder, and the ways to report on it."""

    fields: Fields
    time_limit: int | None
    env_limit: int | None  # A time limit that the log may not have been recorded under.
    done: str | None  # What a flag that only says "ended" means: "terminated" or "truncated".
    split: str | None
    in_memory: bool  # Whether all parts will be kept.
    vector_columns: dict[str, list[str]]  # Each role's, in the first file that named them. Shared.
    # From the length of this file's only episode, to those of all the files that have only one.
    lone_lengths: Callable[[int], list[int]]
    warn: Callable[[str], None]
    warn_missing: Callable[[str], None]  # Warns of data that the file lists and does not hold.
    note: Callable[[str], None]  # Records what was concluded where the file is silent.

    def expect(self, what: str, nbytes: int) -> None:
        """Refuses at once what would only fill the memory."""
        if self.in_memory and hasattr(os, "sysconf"):  # Windows has none.
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if nbytes > memory:
                raise ValueError(
                    f"{what} would take {nbytes / 1e9:,.0f} GB, but the memory is "
                    f"{memory / 1e9:,.0f} GB. Pick fewer fields, or read it as a datasets.Stream."
                )


def each(read: Callable[[Any], Episodes], names: Sequence[Any]) -> Parts:
    with progress(names, "episodes") as bar:
        for name in bar:
            with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
                episode = read(name)
            yield f"episode {name}", episode


def ranges(numbers: Iterable[int]) -> str:
    """Such as `2, 10 to 99`."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    words = [f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans]
    return ", ".join(words[:20]) + " and more" * (len(words) > 20)
