"""What the `make_*` functions and `sample` return, with the fields of flashbax's classes."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from jax import Array
from typing_extensions import Self

import jaxreplay as jxr
from jaxreplay.interop._types import PyTree
from jaxreplay.interop.flashbax._state import TrajectoryBufferState, TrajectoryQueueState


class ExperiencePair(NamedTuple):
    """Consecutive steps of one environment. Each field is [sample_batch_size, ...]."""

    first: PyTree
    second: PyTree


class Sample(NamedTuple):
    """What a uniform buffer or a queue samples."""

    experience: PyTree

    def replace(self, **fields: PyTree) -> "Sample":
        return self._replace(**fields)


class PrioritisedSample(NamedTuple):
    """What a prioritised buffer samples."""

    experience: PyTree
    indices: jxr.Ids  # [sample_batch_size], for `set_priorities`
    probabilities: Array  # float32[sample_batch_size]

    def replace(self, **fields: PyTree) -> "PrioritisedSample":
        return self._replace(**fields)


SampleT = TypeVar("SampleT", Sample, PrioritisedSample)


class SampleFunction(functools.partial):
    """A buffer's own `sample`. The mixer can tell by this type that it takes a `batch_size`."""


@dataclass(frozen=True)
class Functions:
    """A record of pure functions. Users swap them for compiled ones with `replace`.

    Their arguments may be passed by name, which `Callable` cannot express, so comments list them.
    """

    def replace(self, **functions: Callable[..., object]) -> Self:
        return dataclasses.replace(self, **functions)


@dataclass(frozen=True)
class TrajectoryBuffer(Functions, Generic[SampleT]):
    """The functions of any replay buffer, be it of items, pairs or windows."""

    init: Callable[..., TrajectoryBufferState]  # (experience)
    add: Callable[..., TrajectoryBufferState]  # (state, batch)
    sample: Callable[..., SampleT]  # (state, rng_key)
    can_sample: Callable[..., Array]  # (state)


@dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[PrioritisedSample]):
    """The functions of a replay buffer that has priorities."""

    set_priorities: Callable[..., TrajectoryBufferState]  # (state, indices, priorities)


@dataclass(frozen=True)
class TrajectoryQueue(Functions):
    """The functions of a queue."""

    init: Callable[..., TrajectoryQueueState]  # (experience)
    add: Callable[..., TrajectoryQueueState]  # (state, batch)
    sample: Callable[..., tuple[TrajectoryQueueState, Sample]]  # (state)
    can_sample: Callable[..., Array]  # (state)
    can_add: Callable[..., Array]  # (state)


@dataclass(frozen=True)
class Mixer(Functions, Generic[SampleT]):
    """The functions of a mixer, which take a state for each of its buffers."""

    sample: Callable[..., SampleT]  # (states, key)
    can_sample: Callable[..., Array]  # (states)
