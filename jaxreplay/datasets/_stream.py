"""`Stream` and `load`: the episodes of several files, with the file named in every error."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from jaxreplay._base import checks
from jaxreplay._base.records import Step
from jaxreplay._common.disk import PathLike
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host.stateful import Stateful
from jaxreplay.datasets import _fill, _frames, _holdout, _save, _statistics
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._episode_data import count_episodes_with_steps
from jaxreplay.datasets._episodes import NO_TRANSITION, Episodes
from jaxreplay.datasets._fields import Fields, FieldsArgument
from jaxreplay.datasets._formats import detect
from jaxreplay.datasets._joining import join, require_same_fields
from jaxreplay.datasets._reporting import FileReporter, errors_named_by
from jaxreplay.datasets._summary import Summary, summarize
from jaxreplay.datasets._texts import Texts, TextTable

Paths = PathLike | Iterable[PathLike]


def load(
    paths: Paths,
    *,
    time_limit: int | None = None,
    fields: FieldsArgument = None,
    done: str | None = None,
    split: str | None = None,
    keep_last_row: bool = False,
    image_size: tuple[int, int] | None = None,
) -> Episodes:
    """Returns the episodes in one or more data sets, in that order.

    It reads Minari, LeRobot and RLDS folders, and D4RL, d3rlpy, robomimic, OGBench, imitation, NPZ,
    CSV and Parquet files. The format is told from the contents. No episode spans two files, and
    nothing is unpickled. A `RuntimeWarning` names what a partial download lacks, and a log that
    has no rewards.

    Args:
        time_limit: The environment's limit on an episode's steps, for files that do not flag it.
            An episode is truncated there. An earlier end that the file gives no reason for is then
            a termination. It has no effect on a file that flags a time limit itself.
        fields: The names of the columns that make up an observation. Or a dict that names the
            columns of any role, as in `{"obs": ["x", "v"], "action": "force"}`. Text may be
            among the `"extras"`, and becomes indices into the lists in `texts`.
        done: What a flag that only says "ended" means: `"terminated"` or `"truncated"`. By default
            the episodes' lengths and rewards tell.
        split: The split to read, of RLDS or robomimic, or `"all"`. By default it is `train`, or
            else the only one.
        keep_last_row: If true, a truncated episode's last row is a step too, whose `next_obs` is
            its own `obs`. This is for imitation, since no such transition took place. It does
            nothing where that row logs no action.
        image_size: The `(height, width)` to which every image is resized as it is read.

    Raises:
        ValueError: If a file cannot be read, holds a bad value, points to other files, or would
            unpack to more than 256 MiB plus 2,000 times its size. The message names the cause.
    """
    stream = Stream(
        paths,
        time_limit=time_limit,
        fields=fields,
        done=done,
        split=split,
        keep_last_row=keep_last_row,
        image_size=image_size,
    )
    return stream.load()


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
        fields: FieldsArgument = None,
        done: str | None = None,
        split: str | None = None,
        keep_last_row: bool = False,
        image_size: tuple[int, int] | None = None,
        env_limit: int | None = None,
    ) -> None:
        self._paths = _checked_paths(paths)
        if time_limit is not None:
            time_limit = checks.whole_number("time_limit", time_limit)
        if env_limit is not None:
            env_limit = checks.whole_number("env_limit", env_limit)
        if done not in (None, "terminated", "truncated"):
            raise ValueError(f"done is {done!r}, but must be 'terminated', 'truncated' or None.")
        if split is not None and not isinstance(split, str):
            raise ValueError(f"split is {split!r}, but must be a split's name, 'all' or None.")
        if keep_last_row not in (True, False):
            raise ValueError(f"keep_last_row is {keep_last_row!r}, but must be True or False.")

        # This context reports nothing. `_read_file` adds the ways to report on each file.
        self._context = ReadContext(
            fields=Fields(fields),
            time_limit=time_limit,
            env_limit=None if time_limit or done else env_limit,
            done=done,
            split=split,
            keep_last_row=keep_last_row,
            frames=_frames.FrameOptions(_frames.checked_size(image_size)),
            texts=TextTable(),
            vector_columns={},
        )
        self._selections: tuple[_holdout.Selection, ...] = ()  # One for each `holdout`, in turn.
        self._warned: set[str] = set()
        self.notes: list[str] = []

        # Each pass over the files finds these anew.
        self._missing: list[str] = []
        self._single_episode_lengths: list[int] | None = None

    def __iter__(self) -> Iterator[Episodes]:
        return self._read()

    def load(self) -> Episodes:
        """Reads all episodes into memory, as `datasets.load` does."""
        episodes = join(self._read(in_memory=True))
        # A reader may find something missing after it has given its last part.
        missing = dict.fromkeys([*episodes.missing, *self._missing])
        return dataclasses.replace(episodes, missing=tuple(missing))

    @property
    def example(self) -> Step:
        """The first step, from which to make a `Stateful`. Only the first episodes are read."""
        with contextlib.closing(self._read()) as parts:
            return next(part.example for part in parts if part.transitions)

    @property
    def texts(self) -> Texts:
        """The `texts` of `Episodes`, for all the files. It reads them, unless a pass has done so.

        The `Episodes` that the stream yields share these lists, which grow during its first pass.
        """
        table = self._context.texts
        if not table.is_complete:
            with contextlib.closing(self._read(needs_pixels=False)) as parts:
                for part in parts:
                    if not part.texts:  # Then no later part has a column of text.
                        break
        return table.texts

    def summary(self) -> Summary:
        """Returns what `Episodes.summary` does. It decodes no image, and so finds no damaged one.

        Its `transitions` and `episodes` give the capacity for `fill`.
        """
        with contextlib.closing(self._read(needs_pixels=False)) as parts:
            return summarize(parts)

    def statistics(self) -> dict[str, PyTree]:
        """Returns what `Episodes.statistics` does, from one pass that decodes no image.

        The quantiles of a field that has over two million values are those of a sample of its rows.
        """
        with contextlib.closing(self._read(needs_pixels=False)) as parts:
            return _statistics.of_parts(part.steps for part in parts)

    def holdout(self, fraction: float, seed: int = 0) -> tuple["Stream", "Stream"]:
        """Returns `(train, validation)`, with the episodes that `Episodes.holdout` would pick.

        It reads the files once, to count their episodes, and decodes no image.
        """
        _holdout.check_arguments(fraction, seed)
        count = sum(map(count_episodes_with_steps, self._read(needs_pixels=False)))
        for_training, for_validation = _holdout.draw(count, fraction, seed)
        return self._with_selection(for_training), self._with_selection(for_validation)

    def fill(self, replay: Stateful, *, allow_loss: bool = False, source: int = 0) -> Stateful:
        """Adds every step to a new `Stateful` of one environment, and returns that.

        If it raises, the steps that were added before stay.

        Args:
            allow_loss: As for `Episodes.fill`.
            source: As for `Episodes.fill`.
        """
        with contextlib.closing(self._read()) as parts:
            return _fill.fill_streaming(replay, (part.steps for part in parts), allow_loss, source)

    def save(self, path: PathLike, *, allow_partial: bool = False) -> None:
        """Writes a Minari data set, as `Episodes.save` does.

        Args:
            allow_partial: If true, what is there is written, with a record of what was missing.

        Raises:
            ValueError: Without `allow_partial`, if a data set lacks data that it lists, or has a
                part that cannot be copied. Nothing is written.
        """
        with contextlib.closing(self._read_to_save(allow_partial)) as parts:
            _save.save(path, parts, self._missing, allow_partial=allow_partial)

    def _with_selection(self, selection: _holdout.Selection) -> "Stream":
        """Returns a stream of only the selected episodes, which shares this one's notes."""
        stream = copy.copy(self)
        stream._selections = (*self._selections, selection)
        stream._missing = []
        return stream

    def _read_to_save(self, allow_partial: bool) -> Generator[Episodes, None, None]:
        """Yields the parts. Without `allow_partial`, it first raises for any partial folder."""
        if not allow_partial:
            # A folder lists its contents, so a late one need not wait for the others to be written.
            for path in self._paths[1:]:
                if path.expanduser().is_dir():
                    parts = self._read_file(
                        path, _preview_context(self._context), allow_partial=False
                    )
                    with contextlib.closing(parts):
                        next(parts)
        yield from self._read(allow_partial=allow_partial)

    def _read(
        self, *, in_memory: bool = False, needs_pixels: bool = True, allow_partial: bool = True
    ) -> Generator[Episodes, None, None]:
        """Yields the parts of all files, in one pass over them.

        A caller that may stop early must close the generator, so that its file closes. A traceback
        keeps a generator alive, and a notebook keeps the traceback.
        """
        self._missing.clear()
        self._single_episode_lengths = None
        frames = self._context.frames._replace(needs_pixels=needs_pixels)
        context = self._context._replace(in_memory=in_memory, frames=frames)
        named_parts = (
            (str(path), part)
            for path in self._paths
            for part in self._read_file(path, context, allow_partial=allow_partial)
        )
        with contextlib.closing(named_parts):
            parts = require_same_fields(named_parts)
            for selection in self._selections:
                parts = _holdout.select_streaming(parts, selection)
            yield from parts
        context.texts.is_complete = True

    def _read_file(
        self, path: Path, context: ReadContext, *, allow_partial: bool
    ) -> Generator[Episodes, None, None]:
        """Yields the parts of one file or folder, and raises if they have no step."""
        reporter = FileReporter(path, allow_partial, self._warned, self.notes, self._missing)
        context = context._replace(
            single_episode_lengths=self._get_single_episode_lengths,
            warn=reporter.warn,
            warn_missing=reporter.warn_missing,
            note=reporter.note,
        )
        num_episodes = 0
        num_steps = 0
        with (
            errors_named_by(path),
            contextlib.closing(detect.read(path.expanduser(), context)) as named_parts,
        ):
            for part in require_same_fields(named_parts):
                reporter.raise_if_partial()
                if not part.has_rewards:
                    reporter.warn("it has no rewards, so each is 0.")
                num_episodes += len(part)
                num_steps += part.transitions
                missing = (*part.missing, *self._missing)
                yield dataclasses.replace(part, missing=missing, texts=context.texts.texts)
            reporter.raise_if_partial()
            if not num_steps:
                raise ValueError(NO_TRANSITION if num_episodes else "it holds no episode.")

    def _get_single_episode_lengths(self, own_length: int) -> list[int]:
        """Returns the episode's length in each file that has only one, as the caller's does."""
        if len(self._paths) == 1:
            return [own_length]
        if self._single_episode_lengths is None:
            self._single_episode_lengths = _find_single_episode_lengths(self._paths, self._context)
        return self._single_episode_lengths


def _checked_paths(given: Paths) -> list[Path]:
    """Returns one or more paths as a list, and raises if one of them is given twice."""
    if isinstance(given, str | os.PathLike):
        return [Path(given)]
    paths = [Path(path) for path in given]
    if not paths:
        raise ValueError("paths is empty. Give at least one file.")
    seen = set()
    for path in paths:
        if path in seen:
            raise ValueError(f"{path} is given twice.")
        seen.add(path)
    return paths


def _preview_context(context: ReadContext) -> ReadContext:
    """Returns the context in which to read a file out of turn. Its texts get no lasting numbers."""
    return context._replace(frames=context.frames._replace(needs_pixels=False), texts=TextTable())


def _find_single_episode_lengths(paths: list[Path], context: ReadContext) -> list[int]:
    """Reads the first part of each file, and returns the lengths that files of one episode give."""
    lengths = []

    def record(length: int) -> list[int]:
        lengths.append(length)
        return [length]

    context = _preview_context(context)._replace(single_episode_lengths=record)
    for path in paths:
        parts = detect.read(path.expanduser(), context)
        # A file's ends are decided before its first part. Its errors are raised in its own turn.
        with contextlib.suppress(ValueError), errors_named_by(path), contextlib.closing(parts):
            next(parts, None)
    return lengths
