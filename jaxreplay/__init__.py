"""Experience replay for JAX: buffers as immutable pytrees, with pure, compiled methods."""

from jaxreplay import datasets, plots, saving, tables, testing
from jaxreplay._backend.library import kernel_status
from jaxreplay._base.batch import Batch, Ids, Receipt
from jaxreplay._base.records import Chunk, Step, Transition, Window
from jaxreplay._base.stats import Stats
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.presets import (
    fifo,
    prioritized,
    reservoir,
    roulette,
    shuffle,
    top_k,
    uniform,
    versioned,
)
from jaxreplay._buffers.sequence import SequenceBuffer
from jaxreplay._buffers.state import BufferState, SequenceState, TrajectoryState
from jaxreplay._buffers.trajectory import TrajectoryBuffer
from jaxreplay._host.limit import RateLimit
from jaxreplay._host.stateful import Stateful
from jaxreplay._index.segment_tree import SegmentTree
from jaxreplay._parts.hindsight import Hindsight
from jaxreplay._parts.overflow import DropLowest, DropOldest, Reject, Reservoir
from jaxreplay._parts.samplers import (
    Highest,
    LeastUsed,
    Lowest,
    Newest,
    Oldest,
    Prioritized,
    Softmax,
    Uniform,
    Weighted,
)
from jaxreplay._parts.views import Chunks, NStep, Sequences
from jaxreplay._rollouts.packing import Packed, pack
from jaxreplay._rollouts.padding import stack_pad
from jaxreplay._rollouts.rollout import Rollout
from jaxreplay._service.server import Server, ServerStats, serve
from jaxreplay._storage.disk import DiskStorage
from jaxreplay._storage.host import HostStorage
from jaxreplay._wrappers.bucketed import Bucketed
from jaxreplay._wrappers.bucketed_engine import BucketedState
from jaxreplay._wrappers.grouped import Grouped
from jaxreplay._wrappers.grouped_engine import GroupedState
from jaxreplay._wrappers.mesh import ShardedState
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay._wrappers.mixed_engine import MixedBatch
from jaxreplay._wrappers.resize import resize
from jaxreplay._wrappers.sharded import Sharded
from jaxreplay.saving._checkpoint import load, save
from jaxreplay.saving._journal import Journal

__all__ = [
    "Batch",
    "Bucketed",
    "BucketedState",
    "Buffer",
    "BufferState",
    "Chunk",
    "Chunks",
    "DiskStorage",
    "DropLowest",
    "DropOldest",
    "Grouped",
    "GroupedState",
    "Highest",
    "Hindsight",
    "HostStorage",
    "Ids",
    "Journal",
    "LeastUsed",
    "Lowest",
    "Mixed",
    "MixedBatch",
    "NStep",
    "Newest",
    "Oldest",
    "Packed",
    "Prioritized",
    "RateLimit",
    "Receipt",
    "Reject",
    "Reservoir",
    "Rollout",
    "SegmentTree",
    "SequenceBuffer",
    "SequenceState",
    "Sequences",
    "Server",
    "ServerStats",
    "Sharded",
    "ShardedState",
    "Softmax",
    "Stateful",
    "Stats",
    "Step",
    "TrajectoryBuffer",
    "TrajectoryState",
    "Transition",
    "Uniform",
    "Weighted",
    "Window",
    "datasets",
    "fifo",
    "kernel_status",
    "load",
    "pack",
    "plots",
    "prioritized",
    "reservoir",
    "resize",
    "roulette",
    "save",
    "saving",
    "serve",
    "shuffle",
    "stack_pad",
    "tables",
    "testing",
    "top_k",
    "uniform",
    "versioned",
]
