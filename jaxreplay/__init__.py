"""Experience replay for JAX: buffers as immutable pytrees, with pure, compiled verbs."""

from jaxreplay import testing
from jaxreplay._batch import Batch, Ids, Receipt
from jaxreplay._bucketed import Bucketed, BucketedState
from jaxreplay._buffer import Buffer
from jaxreplay._overflow import DropLowest, DropOldest, Reject, Reservoir
from jaxreplay._padding import stack_pad
from jaxreplay._presets import (
    fifo,
    prioritized,
    reservoir,
    roulette,
    shuffle,
    top_k,
    uniform,
    versioned,
)
from jaxreplay._records import Step, Transition
from jaxreplay._rollout import Rollout
from jaxreplay._samplers import (
    Highest,
    Lowest,
    Newest,
    Oldest,
    Prioritized,
    Softmax,
    Uniform,
    Weighted,
)
from jaxreplay._segment_tree import SegmentTree
from jaxreplay._state import BufferState
from jaxreplay._stateful import Stateful
from jaxreplay._stats import Stats

__all__ = [
    "Batch",
    "Bucketed",
    "BucketedState",
    "Buffer",
    "BufferState",
    "DropLowest",
    "DropOldest",
    "Highest",
    "Ids",
    "Lowest",
    "Newest",
    "Oldest",
    "Prioritized",
    "Receipt",
    "Reject",
    "Reservoir",
    "Rollout",
    "SegmentTree",
    "Softmax",
    "Stateful",
    "Stats",
    "Step",
    "Transition",
    "Uniform",
    "Weighted",
    "fifo",
    "prioritized",
    "reservoir",
    "roulette",
    "shuffle",
    "stack_pad",
    "testing",
    "top_k",
    "uniform",
    "versioned",
]
