"""The rules by which a buffer refuses rows, and by which its items leave."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import count
from jaxreplay._buffers.state import Index
from jaxreplay._common.pytrees import STATIC, PyTree, register_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._parts.overflow import DropOldest, Overflow, Reject

Limit = int | Array | None


@register_dataclass
@dataclass(frozen=True)
class Rules:
    """The fields are arguments of `Buffer`. Trajectory and sequence buffers have the defaults."""

    overflow: Overflow = DropOldest()  # noqa: RUF009 (parts are frozen)
    unique: bool | Callable[[PyTree], PyTree] = field(default=False, metadata=STATIC)
    max_staleness: Limit = None
    max_uses: Limit = None

    @property
    def rejects(self) -> bool:
        """Whether a row that finds the buffer full is always refused."""
        return isinstance(self.overflow, Reject)

    @property
    def has_max_uses(self) -> bool:
        """Whether `take` removes items."""
        return self.max_uses is not None

    @property
    def expiry(self) -> tuple[Limit, Limit]:
        """The two hyperparameters by which items expire."""
        return self.max_staleness, self.max_uses

    def reached_max_uses(self, uses: Array | None) -> Array | bool:
        """Returns whether items with these uses must leave."""
        if self.max_uses is None or uses is None:
            return False
        return uses >= jnp.maximum(self.max_uses, 1)

    def is_stale(self, version: Array, current: Array) -> Array:
        """Returns whether items of these versions are too old for the current one."""
        if self.max_staleness is None:
            return jnp.zeros(version.shape, bool)
        # The lag is exact as a uint32, where `current - max_staleness` could overflow.
        lag = (current - version).astype(jnp.uint32)
        return (version < current) & (lag > jnp.asarray(self.max_staleness).astype(jnp.uint32))

    # A state holds stale items only if it was filled under a looser `max_staleness`.

    def mask_stale(self, index: Index, draw: Draw) -> Draw:
        """Returns the draw with any stale rows made invalid."""
        if self.max_staleness is None:
            return draw
        is_stale = self.is_stale(index.table.read(draw.indices).version, index.version)
        return draw.only(~is_stale, index.table.no_slot)

    @compiled()
    def count_stale(self, index: Index) -> Array:
        """Returns how many stale items an index holds, or a wrapper's stack of them."""

        def count_in_one(index: Index) -> Array:
            entries = index.table.read()
            return count(entries.stored & self.is_stale(entries.version, index.version))

        is_stack = index.version.ndim > 0
        return jax.vmap(count_in_one)(index).sum() if is_stack else count_in_one(index)
