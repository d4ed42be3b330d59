"""The mixer. Unlike `jxr.Mixed`, it gives each buffer a fixed range of the rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.interop.flashbax._arguments import check_sizes
from jaxreplay.interop.flashbax._results import Mixer, SampleFunction, TrajectoryBuffer


def make_mixer(
    buffers: Sequence[TrajectoryBuffer], sample_batch_size: int, proportions: Sequence[float]
) -> Mixer:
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
    total = sum(proportions)
    if min(proportions) < 0 or not 0 < total < float("inf"):
        raise ValueError(f"proportions must be 0 or more, and not all 0, but are {proportions}.")
    shares = [int(proportion / total * sample_batch_size) for proportion in proportions]
    shares[0] += sample_batch_size - sum(shares)

    def check(states: Sequence[Any]) -> None:
        if len(states) != len(buffers):
            raise ValueError(f"There are {len(buffers)} buffers, but {len(states)} states.")

    def sample(states: Sequence[Any], key: Array) -> Any:
        check(states)
        sources = zip(buffers, states, jax.random.split(key, len(buffers)), shares, strict=True)
        parts = [_rows(buffer, state, key, n) for buffer, state, key, n in sources if n]
        return jax.tree.map(lambda *fields: jnp.concatenate(fields), *parts)

    def can_sample(states: Sequence[Any]) -> Array:
        check(states)
        ready = [buffer.can_sample(state) for buffer, state in zip(buffers, states, strict=True)]
        return jnp.stack(ready).all(axis=0)

    return Mixer(sample, can_sample)


def _rows(buffer: TrajectoryBuffer, state: Any, key: Array, n: int) -> Any:
    if isinstance(buffer.sample, SampleFunction):
        return buffer.sample(state, key, batch_size=n)
    # The user has replaced the function, so its batch size is fixed.
    sample = buffer.sample(state, key)
    size = len(jax.tree.leaves(sample)[0])
    if size < n:
        raise ValueError(f"A buffer samples {size} rows, but its share of the mix is {n}.")
    return jax.tree.map(lambda field: field[:n], sample)
