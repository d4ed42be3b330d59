"""`Stream` and `load`: the episodes of several files, with the file named in every error."""

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._common.disk import PathLike
from jaxreplay._host.stateful import Stateful
from jaxreplay.datasets import _fill, _holdout, _save
from jaxreplay.datasets._episodes import NO_TRANSITION, Episodes, alike, join, summarize
from jaxreplay.datasets._fields import Fields, Given
from jaxreplay.datasets._formats import detect
from jaxreplay.datasets._reading import Reading

Paths = PathLike | Iterable[PathLike]


def load(
    paths: Paths,
    *,
    time_limit: int | None = None,
    fields: Given = None,
    done: str | None = None,
    split: str | None = None,
) -> Episodes:
    """The episodes in one or more data sets, in that order.

    It reads Minari, LeRobot and RLDS folders, and D4RL, d3rlpy, robomimic, OGBench, imitation, NPZ,
    CSV and Parquet files. The format is told from the contents. No episode spans two files, and
    nothing is unpickled. A `RuntimeWarning` names what a partial download lacks, and a log that
    has no rewards.

    Args:
        time_limit: The environment's limit on an episode's steps, for files that do not flag it.
            An episode is truncated there. An earlier end that the file gives no reason for is then
            a termination. It has no effect on a file that flags a time limit itself.
        fields: The names of the columns that make up an observation. Or a dict that names the
            columns of any role, as in `{"obs": ["x", "v"], "action": "force"}`.
        done: What a flag that only says "ended" means: `"terminated"` or `"truncated"`. By default
            the episodes' lengths and rewards tell.
        split: The split to read, of RLDS or robomimic, or `"all"`. By default it is `train`, or
            else the only one.

    Raises:
        ValueError: If a file cannot be read, holds a bad value, points to other files, or would
            unpack to more than 256 MiB plus 2,000 times its size. The message names the cause.
    """
    return Stream(paths, time_limit=time_limit, fields=fields, done=done, split=split).load()


class Stream:
    """Data sets that are read a few episodes at a time, and so may be larger than memory.

    The arguments and errors are those of `load`. Iterating gives `Episodes`, which together are
    what `load` gives. Each iteration, and each method, reads the files anew.

    Args:
        env_limit: The time limit of an environment that may differ from the log's own. It serves as
            `time_limit` where the file agrees with it, unless `time_limit` or `done` is given.

    Attributes:
        notes: Sentences that say what was concluded where a file is silent, such as why its
            episodes ended, and what a saved data set lacked when it was written. They are gathered
            as the files are read.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        time_limit: int | None = None,
        fields: Given = None,
        done: str | None = None,
        split: str | None = None,
        env_limit: int | None = None,
    ) -> None:
        self._paths = list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
        if not self._paths:
            raise ValueError("paths is empty. Give at least one file.")
        seen = set()
        for path in self._paths:
            if path in seen:
                raise ValueError(f"{path} is given twice.")
            seen.add(path)
        if time_limit is not None:
            time_limit = checks.whole_number("time_limit", time_limit)
        if env_limit is not None:
            env_limit = checks.whole_number("env_limit", env_limit)
        if done not in (None, "terminated", "truncated"):
            raise ValueError(f"done is {done!r}, but must be 'terminated', 'truncated' or None.")
        if split is not None and not isinstance(split, str):
            raise ValueError(f"split is {split!r}, but must be a split's name, 'all' or None.")
        self._time_limit = time_limit
        self._env_limit = None if time_limit or done else env_limit
        self._vector_columns: dict[str, list[str]] = {}
        self._fields = Fields(fields)
        self._done = done
        self._split = split
        self._lone_lengths: list[int] | None = None
        self._warned: set[str] = set()
        self._missing: list[str] = []  # What the latest pass over the files has found missing.
        self._selections: tuple[_holdout.Selection, ...] = ()  # One for each `holdout`, in turn.
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Episodes]:
        return self._read(in_memory=False)

    def load(self) -> Episodes:
        """Reads all episodes into memory, as `datasets.load` does."""
        episodes = join(self._read(in_memory=True))
        # A reader may find something missing after it has given its last part.
        missing = dict.fromkeys([*episodes.missing, *self._missing])
        return dataclasses.replace(episodes, missing=tuple(missing))

    @property
    def example(self) -> Step:
        """The first step, from which to make a `Stateful`."""
        with self._opened() as parts:
            steps = next(part.steps for part in parts if part.transitions)
        return jax.tree.map(lambda column: column[0].copy(), steps)

    def summary(self) -> dict[str, Any]:
        """As `Episodes.summary`. Its `transitions` and `episodes` give the capacity for `fill`."""
        return summarize(self)

    def holdout(self, fraction: float, seed: int = 0) -> tuple["Stream", "Stream"]:
        """Returns `(train, validation)`, with the episodes that `Episodes.holdout` would pick.

        It reads the files once, to count their episodes.
        """
        _holdout.check_arguments(fraction, seed)
        count = sum(map(_holdout.count_episodes, self))
        train, validation = map(self._selecting, _holdout.draw(count, fraction, seed))
        return train, validation

    def fill(self, replay: Stateful, *, allow_loss: bool = False, source: int = 0) -> Stateful:
        """Adds every step to a new `Stateful` of one environment, and returns that.

        If it raises, the steps that were added before stay.

        Args:
            allow_loss: As for `Episodes.fill`.
            source: As for `Episodes.fill`.
        """
        with self._opened() as parts:
            return _fill.pour(replay, (part.steps for part in parts), allow_loss, source)

    def save(self, path: PathLike, *, allow_partial: bool = False) -> None:
        """As `Episodes.save`.

        Args:
            allow_partial: If true, what is there is written, with a record of what was missing.

        Raises:
            ValueError: Without `allow_partial`, if a data set lacks data that it lists, or has a
                part that cannot be copied. Nothing is written.
        """
        with contextlib.closing(self._read_to_save(allow_partial)) as parts:
            _save.save(path, parts, self._missing, allow_partial=allow_partial)

    def _selecting(self, selection: _holdout.Selection) -> "Stream":
        stream = copy.copy(self)
        stream._selections = (*self._selections, selection)
        stream._missing = []
        return stream

    def _read_to_save(self, allow_partial: bool) -> Generator[Episodes, None, None]:
        if not allow_partial:
            # A folder lists its contents, so a late one need not wait for the others to be written.
            for path in self._paths[1:]:
                if path.expanduser().is_dir():
                    with contextlib.closing(self._file(path, False, allow_partial)) as parts:
                        next(parts)
        yield from self._read(in_memory=False, allow_partial=allow_partial)

    def _opened(self) -> contextlib.closing[Generator[Episodes, None, None]]:
        """A traceback keeps generators alive, and a notebook keeps it: their files must close."""
        return contextlib.closing(self._read(in_memory=False))

    def _read(
        self, *, in_memory: bool, allow_partial: bool = True
    ) -> Generator[Episodes, None, None]:
        self._missing.clear()
        self._lone_lengths = None
        files = (
            (str(path), part)
            for path in self._paths
            for part in self._file(path, in_memory, allow_partial)
        )
        with contextlib.closing(files):
            parts = alike(files)
            for selection in self._selections:
                parts = _holdout.select(parts, selection)
            yield from parts

    def _file(
        self, path: Path, in_memory: bool, allow_partial: bool
    ) -> Generator[Episodes, None, None]:
        missing: list[str] = []

        def warn(text: str) -> None:
            if (message := f"{path}: {text}") not in self._warned:
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                self._warned.add(message)

        def warn_missing(text: str) -> None:
            missing.append(text)
            if allow_partial:
                warn(text)
                # A saved data set may be published, so it gets no more of the path than this.
                self._missing.append(f"{Path(os.path.abspath(path)).name}: {text}")

        def refuse_if_partial() -> None:
            if missing and not allow_partial:
                raise _save.partial_error(missing)

        def note(text: str) -> None:
            if (message := f"{path}: {text}") not in self.notes:
                self.notes.append(message)

        reading = self._quiet_reading(self._pool_lone_lengths)._replace(
            in_memory=in_memory, warn=warn, warn_missing=warn_missing, note=note
        )
        episodes = transitions = 0
        with _naming(path), contextlib.closing(detect.read(path.expanduser(), reading)) as parts:
            for part in alike(parts):
                refuse_if_partial()
                if not part.has_rewards:
                    warn("it has no rewards, so each is 0.")
                episodes, transitions = episodes + len(part), transitions + part.transitions
                yield dataclasses.replace(part, missing=(*part.missing, *self._missing))
            refuse_if_partial()
            if not transitions:
                raise ValueError(NO_TRANSITION if episodes else "it holds no episode.")

    def _quiet_reading(self, lone_lengths: Callable[[int], list[int]]) -> Reading:
        """Returns the user's options, with no warnings or notes."""
        return Reading(
            fields=self._fields,
            time_limit=self._time_limit,
            env_limit=self._env_limit,
            vector_columns=self._vector_columns,
            done=self._done,
            split=self._split,
            in_memory=False,
            lone_lengths=lone_lengths,
            warn=lambda text: None,
            warn_missing=lambda text: None,
            note=lambda text: None,
        )

    def _pool_lone_lengths(self, length: int) -> list[int]:
        """Returns the episodes' lengths in all files of one episode. The caller's has `length`."""
        if len(self._paths) == 1:
            return [length]
        if self._lone_lengths is None:
            self._lone_lengths = self._find_lone_lengths()
        return self._lone_lengths

    def _find_lone_lengths(self) -> list[int]:
        found = []

        def record(length: int) -> list[int]:
            found.append(length)
            return [length]

        for path in self._paths:
            parts = detect.read(path.expanduser(), self._quiet_reading(record))
            # A file's ends are decided before its first part. Its faults are raised in its turn.
            with contextlib.suppress(ValueError), _naming(path), contextlib.closing(parts):
                next(parts, None)
        return found


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Warning:  # The user has made it an error.
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).splitlines())}") from error
    except FileNotFoundError as error:
        raise ValueError(f"{path}: no such file.") from error
    except PermissionError as error:
        raise ValueError(f"{path}: permission to read it is denied.") from error
    except MemoryError as error:
        raise ValueError(f"{path}: it is damaged, or does not fit in memory.") from error
    except Exception as error:  # On damage, the libraries that parse raise almost any type.
        raise ValueError(f"{path}: it is damaged ({' '.join(str(error).split())}).") from error
