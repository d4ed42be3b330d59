"""What the reader of each format is given, and what it gives back."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxreplay._common.signals import SignalsHeld
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._fields import Fields, Roles
from jaxreplay.datasets._frames import FrameOptions
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._texts import TextTable

Name = TypeVar("Name", str, int)

# A part is one or more complete episodes. Each comes with the name that errors call it by.
Parts = Iterator[tuple[str, Episodes]]


def ignore_message(text: str) -> None:
    """Does nothing, for a pass over the files that is to report nothing."""


def _own_length_only(length: int) -> list[int]:
    return [length]


class ReadContext(NamedTuple):
    """The user's options for one file or folder, and the ways to report on it.

    Attributes:
        fields: As for `load`.
        time_limit: As for `load`.
        env_limit: A time limit that the log may not have been recorded under.
        done: What a flag that only says "ended" means: "terminated" or "truncated".
        split: As for `load`.
        keep_last_row: As for `load`.
        frames: The size of images, and whether their pixels are needed.
        texts: The numbers of the texts among the extras. All files share it.
        vector_columns: Each vector's columns in the first file that named them. All files share it.
        in_memory: Whether all parts will be kept.
        single_episode_lengths: A file of one episode calls this with that episode's length. It
            returns the lengths in all the files that have only one.
        warn: Issues a warning.
        warn_missing: Warns of data that the file lists and does not hold.
        note: Records what was concluded where the file is silent.
    """

    fields: Fields
    time_limit: int | None
    env_limit: int | None
    done: str | None
    split: str | None
    keep_last_row: bool
    frames: FrameOptions
    texts: TextTable
    vector_columns: Roles
    in_memory: bool = False
    single_episode_lengths: Callable[[int], list[int]] = _own_length_only
    warn: Callable[[str], None] = ignore_message
    warn_missing: Callable[[str], None] = ignore_message
    note: Callable[[str], None] = ignore_message

    def require_memory(self, name: str, nbytes: int) -> None:
        """Raises if `nbytes` are to be kept and exceed the memory, before they would fill it."""
        if not self.in_memory or not hasattr(os, "sysconf"):  # Windows has no `sysconf`.
            return
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if nbytes > memory:
            raise ValueError(
                f"{name} would take {nbytes / 1e9:,.0f} GB, but the memory is "
                f"{memory / 1e9:,.0f} GB. Pick fewer fields or a smaller image_size, or read it "
                "as a datasets.Stream."
            )


def read_each_episode(read_episode: Callable[[Name], Episodes], names: Sequence[Name]) -> Parts:
    """Yields the episode of each name as a part of its own, under a progress bar."""
    with progress(names, "episodes") as bar:
        for name in bar:
            with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
                episode = read_episode(name)
            yield f"episode {name}", episode
