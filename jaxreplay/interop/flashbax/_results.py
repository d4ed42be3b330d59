"""What the `make_*` functions and `sample` return, with the fields of flashbax's classes."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array
from typing_extensions import Self

import jaxreplay as jxr

PyTree = Any


class ExperiencePair(NamedTuple):
    """Consecutive steps of one environment. Each field is [sample_batch_size, ...]."""

    first: PyTree
    second: PyTree


class Sample(NamedTuple):
    experience: PyTree

    def replace(self, **fields: Any) -> "Sample":
        return self._replace(**fields)


class PrioritisedSample(NamedTuple):
    experience: PyTree
    indices: jxr.Ids  # [sample_batch_size], for `set_priorities`
    probabilities: Array  # float32[sample_batch_size]

    def replace(self, **fields: Any) -> "PrioritisedSample":
        return self._replace(**fields)


class SampleFunction(functools.partial):
    """A buffer's own `sample`. The mixer can tell by this type that it takes a `batch_size`."""


@dataclass(frozen=True)
class Functions:
    """A record of pure functions. Users swap them for compiled ones with `replace`."""

    def replace(self, **functions: Callable[..., Any]) -> Self:
        return dataclasses.replace(self, **functions)


@dataclass(frozen=True)
class TrajectoryBuffer(Functions):
    init: Callable[..., Any]  # (experience) -> state
    add: Callable[..., Any]  # (state, batch) -> state
    sample: Callable[..., Any]  # (state, rng_key) -> sample
    can_sample: Callable[..., Array]  # (state) -> bool[]


@dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer):
    set_priorities: Callable[..., Any]  # (state, indices, priorities) -> state


@dataclass(frozen=True)
class TrajectoryQueue(Functions):
    init: Callable[..., Any]  # (experience) -> state
    add: Callable[..., Any]  # (state, batch) -> state
    sample: Callable[..., Any]  # (state) -> (state, sample)
    can_sample: Callable[..., Array]  # (state) -> bool[]
    can_add: Callable[..., Array]  # (state) -> bool[]


@dataclass(frozen=True)
class Mixer(Functions):
    sample: Callable[..., Any]  # (states, key) -> sample
    can_sample: Callable[..., Array]  # (states) -> bool[]
