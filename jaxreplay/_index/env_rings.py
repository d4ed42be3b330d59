"""A ring of slots for each environment, in order of time, and which of its steps can be drawn.

Environment e has the `length` slots from `e * length` on. Within them, a *ring index* counts from
the first slot, and an *offset* counts from the oldest step. Arrays end in an axis of environments.
"""

import abc
import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from typing_extensions import Self

from jaxreplay._backend.barriers import materialize
from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._common.pytrees import STATIC


@dataclass(frozen=True)
class WindowSpec:
    """The steps that must be stored around a step before it can be drawn.

    A *run* is an episode, or with `across` all steps of an environment. Checkpoints hold these
    fields by name. Every view has such a spec, even `NStep`. A core's `draws_windows` is about
    something else: whether a batch's rows have a time axis.
    """

    before: int = 0  # So many earlier steps, as far as the run has them.
    after: int | None = 0  # So many later steps, unless the run ends first. None for all of them.
    period: int = 1  # Only every period-th step of a run is drawn.
    across: bool = False


class Listing(NamedTuple):
    """Each ring lists the steps that can be drawn, oldest first, at consecutive ring indices."""

    stop: Array  # int32[envs]; the ring index after the last one, which may exceed the length.
    size: Array  # int32[envs]; how many there are.


@dataclass(frozen=True)
class EnvRings(abc.ABC):
    extent: Array  # int32[2 or more, envs]: `head` and `sizes`, so that one write moves both.
    window: WindowSpec = dataclasses.field(metadata=STATIC)
    capacity: int = dataclasses.field(metadata=STATIC)
    length: int = dataclasses.field(metadata=STATIC)  # The slots of each ring.
    # int32[envs]; which environments these are, if they come from `only`. None stands for all.
    envs: Array | None = dataclasses.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def listing(self) -> Listing:
        """Where each ring lists the steps that can be drawn."""

    @abc.abstractmethod
    def listed_slot(self, position: Array) -> Array:
        """Returns the slots at positions of the listing. Those are numbered as slots are."""

    @abc.abstractmethod
    def is_drawable(self, slot: Array) -> Array:
        """Returns whether the steps in some slots of each ring have the window that they need."""

    @abc.abstractmethod
    def offsets_to_revise(self, time: int) -> Array:
        """Returns the distinct offsets whose steps may change when `time` steps are added.

        Such a step may leave, or stop or start being drawable.
        """

    @property
    def num_envs(self) -> int:
        return self.extent.shape[-1]

    @property
    def no_slot(self) -> int:
        return self.capacity

    @property
    def head(self) -> Array:
        """The ring index of each ring's oldest step."""
        return self.extent[..., 0, :]

    @property
    def sizes(self) -> Array:
        """How many steps each ring holds."""
        return self.extent[..., 1, :]

    @property
    def size(self) -> Array:
        """How many steps all rings hold."""
        return self.sizes.sum(-1, dtype=self.extent.dtype)

    def only(self, envs: Array | None) -> Self:
        """Returns the rings of just these environments, whose slots keep their numbers.

        They can be read and appended to like all rings, at a cost that goes by their own number.
        """
        if envs is None:
            return self
        # Were it read anew for each use, XLA would copy the extent of all rings to write one's.
        extent = materialize(gather_clip(self.extent.T, envs).T)
        return dataclasses.replace(self, extent=extent, envs=envs)

    def updated_with(self, one: Self) -> Self:
        """Returns all rings, after an append to `only` one of them has given `one`."""
        assert one.envs is not None
        extent = lax.dynamic_update_slice_in_dim(self.extent, one.extent, one.envs[0], axis=1)
        return dataclasses.replace(one, extent=extent, envs=None)

    def by_time(self, rows: Array) -> Array:
        """Returns [time * envs, ...] rows as [time, envs, ...]."""
        return rows.reshape(len(rows) // self.num_envs, self.num_envs, *rows.shape[1:])

    def first_slot_of(self, ring_number: Array) -> Array:
        """Returns the first slots of some of these rings, which are numbered from 0."""
        env = ring_number if self.envs is None else gather_clip(self.envs, ring_number)
        return env * self.length

    def slot_of(self, ring_index: Array, where: Array | bool = True) -> Array:
        """Returns the slots at ring indices, which wrap around, or `no_slot` if not `where`."""
        first_slot = broadcast_like(self.first_slot_of(iota(self.num_envs)), ring_index)
        return jnp.where(where, first_slot + ring_index % self.length, self.no_slot)

    def in_ring_of(self, slot: Array, ring_index: Array) -> Array:
        """Returns the slots at ring indices, which wrap around, in the rings of any slots."""
        return slot - slot % self.length + ring_index % self.length

    def is_stored(self, slot: Array, shift: Array | int) -> Array:
        """Returns whether the rings of any slots hold a step `shift` later. `no_slot` has none."""
        env = slot // self.length
        num_older = (slot - gather_clip(self.head, env)) % self.length
        num_newer = gather_clip(self.sizes, env) - 1 - num_older
        return (slot < self.no_slot) & (shift >= -num_older) & (shift <= num_newer)

    def slot_at(self, offset: Array) -> Array:
        """Returns the slots of the steps at offsets, or `no_slot` where a ring has no such step."""
        ring_index = broadcast_like(self.head, offset) + offset
        is_stored = (offset >= 0) & (offset < broadcast_like(self.sizes, offset))
        return self.slot_of(ring_index, is_stored)

    def offset_of(self, slot: Array) -> Array:
        """Returns the offsets of some slots of each ring. A free slot's is `sizes` or more."""
        return (slot - broadcast_like(self.head, slot)) % self.length

    def first_offsets(self, n: int) -> Array:
        """Returns int32[n, envs]: 0 to n - 1 for each ring, but no more than a ring can hold."""
        n = min(n, self.length)
        return jnp.broadcast_to(iota(n)[:, None], (n, self.num_envs))

    def slots_by_age(self) -> Array:
        """Returns int32[length, envs]: the slots of all steps, oldest first, and then `no_slot`."""
        return self.slot_at(self.first_offsets(self.length))


def broadcast_like(per_env: Array, other: Array) -> Array:
    """Returns [envs] values in the [..., envs] shape of another array."""
    return jnp.broadcast_to(per_env, other.shape)


def running_sum(values: Array) -> Array:
    """Returns int32[time + 1, envs]: the sum of the values before each time, and of all."""
    values = values.astype(jnp.int32)
    sums = values if len(values) == 1 else jnp.cumsum(values, axis=0, dtype=jnp.int32)
    return jnp.pad(sums, ((1, 0), (0, 0)))


def forward_fill(flags: Array, start: Array, values: Array) -> Array:
    """Returns [time + 1, envs, ...]: `start`, and after each time the latest value with a flag.

    With flags F T F and values a b c, that is start, start, b, b.
    """
    if len(flags) == 1:  # The usual case needs no gather.
        flag = jnp.expand_dims(flags[0], range(1, start.ndim))
        return jnp.stack([start, jnp.where(flag, values[0], start)])
    position_if_flagged = jnp.where(flags, iota(len(flags))[:, None] + 1, 0)
    latest = lax.cummax(jnp.pad(position_if_flagged, ((1, 0), (0, 0))))
    candidates = jnp.concatenate([start[None], values])
    env = iota(len(start))[None]
    return gather_clip(candidates, (latest, env))
