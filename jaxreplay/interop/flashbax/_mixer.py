"""The mixer. Unlike `jxr.Mixed`, it gives each buffer a fixed range of the rows."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.interop.flashbax._arguments import check_sizes
from jaxreplay.interop.flashbax._results import Mixer, SampleFunction, SampleT, TrajectoryBuffer
from jaxreplay.interop.flashbax._state import TrajectoryBufferState as State


def make_mixer(
    buffers: Sequence[TrajectoryBuffer[SampleT]],
    sample_batch_size: int,
    proportions: Sequence[float],
) -> Mixer[SampleT]:
    """Returns functions of a list of states, whose sample has the rows of one buffer after another.

    Each buffer's share is rounded down, and the first also gets the rows that this leaves over.
    """
    check_sizes(sample_batch_size=sample_batch_size)
    if len(buffers) != len(proportions):
        raise ValueError(f"There are {len(buffers)} buffers, but {len(proportions)} proportions.")
    if not all(isinstance(buffer, TrajectoryBuffer) for buffer in buffers):
        raise ValueError("A mixer takes only replay buffers from this module's make_* functions.")
    if len({type(buffer) for buffer in buffers}) != 1:
        raise ValueError("A mixer needs buffers that are all prioritised, or all uniform.")
    shares = _divide_rows(sample_batch_size, proportions)

    def check_states(states: Sequence[State]) -> None:
        if len(states) != len(buffers):
            raise ValueError(f"There are {len(buffers)} buffers, but {len(states)} states.")

    def sample(states: Sequence[State], key: Array) -> SampleT:
        check_states(states)
        keys = jax.random.split(key, len(buffers))
        samples = [
            _sample_rows(buffer, state, own_key, share)
            for buffer, state, own_key, share in zip(buffers, states, keys, shares, strict=True)
            if share
        ]
        return jax.tree.map(lambda *fields: jnp.concatenate(fields), *samples)

    def can_sample(states: Sequence[State]) -> Array:
        check_states(states)
        ready = [buffer.can_sample(state) for buffer, state in zip(buffers, states, strict=True)]
        return jnp.stack(ready).all(axis=0)

    return Mixer(sample, can_sample)


def _divide_rows(rows: int, proportions: Sequence[float]) -> list[int]:
    """Returns each buffer's share of the rows."""
    total = sum(proportions)
    if min(proportions) < 0 or not 0 < total < math.inf:
        raise ValueError(f"proportions must be 0 or more, and not all 0, but are {proportions}.")
    shares = [int(proportion / total * rows) for proportion in proportions]
    shares[0] += rows - sum(shares)
    return shares


def _sample_rows(buffer: TrajectoryBuffer[SampleT], state: State, key: Array, rows: int) -> SampleT:
    """Returns a sample of so many rows from one buffer."""
    if isinstance(buffer.sample, SampleFunction):
        return buffer.sample(state, key, batch_size=rows)
    # The user has replaced the function, so its batch size is fixed.
    sample = buffer.sample(state, key)
    size = len(jax.tree.leaves(sample)[0])
    if size < rows:
        raise ValueError(f"A buffer samples {size} rows, but its share of the mix is {rows}.")
    return jax.tree.map(lambda field: field[:rows], sample)
