"""Experience replay for JAX: buffers as immutable pytrees, with pure, compiled verbs."""

from jaxreplay import testing
from jaxreplay._batch import Batch, Ids, Receipt
from jaxreplay._buffer import Buffer
from jaxreplay._overflow import DropLowest, DropOldest, Reject, Reservoir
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
from jaxreplay._stats import Stats

__all__ = [
    "Batch",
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
    "SegmentTree",
    "Softmax",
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
    "testing",
    "top_k",
    "uniform",
    "versioned",
]
