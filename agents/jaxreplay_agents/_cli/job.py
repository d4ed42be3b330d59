"""What `train` and `offline` each decide about a run, and then hand to `fit`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import JsonObject, Limits, ObservationSpec, ReplayBuffer
from jaxreplay_agents._cli.record import Record
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._training.curve import Curve
from jaxreplay_agents._training.driver import Trainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.run import Run


class Job(NamedTuple):
    """A run that is ready to start or to resume.

    Attributes:
        title: The heading of its output and of its plot.
        folder_name: The name of a new folder, if the command names none.
        trainer: The training loop.
        init: Returns an untrained run, from a seed and the run's folder.
        curve: How it is measured.
        obs: The shapes and dtypes of one observation.
        example: The example that loading its buffer needs.
        settings: Every value that `--set` can change.
        flags: What else decides the result, and so cannot change on resuming.
        facts: Entries for the summary, among them "command" and "agent".
        resumed: The record of the run that it goes on with.
        smaller_buffer: That run's buffer, if the trainer's has grown.
        limits: The limits of a robot's commands, for the policy.
        measures_start: Whether the curve has a point before any training.
    """

    title: str
    folder_name: str
    trainer: Trainer
    init: Callable[[int, Path], Run]
    curve: Curve
    obs: ObservationSpec
    example: PyTree
    settings: Settings
    flags: JsonObject
    facts: JsonObject
    resumed: Record | None
    smaller_buffer: ReplayBuffer | None = None
    limits: Limits | None = None
    measures_start: bool = False

    @property
    def unit(self) -> str:
        """Returns the name of what the run's steps count."""
        return "updates" if isinstance(self.trainer, OfflineTrainer) else "environment steps"

    @property
    def saved(self) -> Record | None:
        """Returns the record of the run that this goes on with, if that run has a checkpoint."""
        if self.resumed is not None and self.resumed.has_checkpoint:
            return self.resumed
        return None
