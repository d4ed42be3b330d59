"""A ring of slots for each environment, in order of time, and which of its steps can be drawn.

A step's *turn* counts from 0 at the oldest of its ring. Arrays end in an axis of environments.
"""

import abc
import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.indexing import iota, peek
from jaxreplay._common.pytrees import STATIC


@dataclass(frozen=True)
class Reach:
    """What a view needs around a step to draw it. A *run* is an episode, or all if `across`."""

    before: int = 0  # earlier steps, as far as the run has them
    after: int | None = 0  # later steps, unless the run ends first; None for all of the run
    period: int = 1  # only every period-th step of a run is drawn
    across: bool = False


class Listing(NamedTuple):
    """Each ring lists the steps that can be drawn, oldest first, at consecutive places."""

    stop: Array  # int32[envs]; the place after the last
    steps: Array  # int32[envs]; how many there are


@dataclass(frozen=True)
class EnvRings(abc.ABC):
    extent: Array  # int32[2 or more, envs]: `head` and `sizes`, which one kernel can so move
    reach: Reach = dataclasses.field(metadata=STATIC)
    capacity: int = dataclasses.field(metadata=STATIC)

    @property
    @abc.abstractmethod
    def listing(self) -> Listing: ...

    @abc.abstractmethod
    def listed(self, entry: Array) -> Array:
        """Returns the slots of entries of the listing, which are numbered as slots are."""

    @abc.abstractmethod
    def drawable(self, slot: Array) -> Array: ...

    @abc.abstractmethod
    def unsettled(self, time: int) -> Array:
        """The distinct turns that may stop or start being drawable when `time` steps are added."""

    @property
    def num_envs(self) -> int:
        return self.extent.shape[-1]

    @property
    def head(self) -> Array:
        """The place of each ring's oldest step."""
        return self.extent[..., 0, :]

    @property
    def sizes(self) -> Array:
        """How many steps each ring holds."""
        return self.extent[..., 1, :]

    @property
    def size(self) -> Array:
        return self.sizes.sum(-1, dtype=self.extent.dtype)

    @property
    def length(self) -> int:
        return self.capacity // self.num_envs

    def slot(self, place: Array, where: Array | bool = True) -> Array:
        """The slots of places in each ring. Places wrap around."""
        start = along(iota(self.num_envs) * self.length, place)
        return jnp.where(where, start + place % self.length, self.capacity)

    def at(self, turn: Array) -> Array:
        """The slots of steps, or no slot where a ring has no such step."""
        return self.slot(
            along(self.head, turn) + turn, (turn >= 0) & (turn < along(self.sizes, turn))
        )

    def turns(self, n: int) -> Array:
        """int32[n, envs]: 0 to n - 1, but no more than a ring can hold."""
        n = min(n, self.length)
        return jnp.broadcast_to(iota(n)[:, None], (n, self.num_envs))

    def turn_of(self, slot: Array) -> Array:
        """The turns of each ring's slots. A free slot's is `sizes` or more."""
        return (slot - along(self.head, slot)) % self.length


def along(per_env: Array, like: Array) -> Array:
    return jnp.broadcast_to(per_env, like.shape)


def running_sum(values: Array) -> Array:
    """int32[time + 1, envs]: the sum before each time, and after the last."""
    values = values.astype(jnp.int32)
    sums = values if len(values) == 1 else jnp.cumsum(values, axis=0, dtype=jnp.int32)
    return jnp.pad(sums, ((1, 0), (0, 0)))


def carry(flags: Array, start: Array, values: Array) -> Array:
    """[time + 1, envs, ...]: `start`, and after each time, the latest value that had a flag."""
    if len(flags) == 1:  # The usual case, with no gather.
        flag = jnp.expand_dims(flags[0], range(1, start.ndim))
        return jnp.stack([start, jnp.where(flag, values[0], start)])
    time = jnp.where(flags, iota(len(flags))[:, None] + 1, 0)
    latest = lax.cummax(jnp.pad(time, ((1, 0), (0, 0))))
    return peek(jnp.concatenate([start[None], values]), (latest, iota(len(start))[None]))
