"""Samplers decide who is drawn."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import iota, peek
from jaxreplay._backend.numbers import count, flush, is_negative
from jaxreplay._base import checks, random
from jaxreplay._base.pytrees import description, is_traced
from jaxreplay._index.ring import Ring
from jaxreplay._index.table import Entries, SlotTable, TreeSpec, rank_of
from jaxreplay._index.tree import FLOAT_MAX, Draw, Nodes, SoftmaxTree, SumTree, WeightTree
from jaxreplay._parts.part import Part, Traits, name_of


class Order(Protocol):
    """Lists the slots that can be drawn: those at places 0 to `size - 1`."""

    @property
    def capacity(self) -> int: ...

    @property
    def size(self) -> Array: ...

    @property
    def by_age(self) -> bool: ...

    def at(self, place: Array) -> Array: ...


Cleared = tuple[Nodes, Array] | None  # A kept tree less the leaves that were drawn, and those.


class Pool(NamedTuple):
    """A sampler, and what it draws from."""

    sampler: "Sampler"
    table: SlotTable
    order: Order
    nodes: Nodes | None  # the sampler's tree, if the table keeps it

    def can_draw(self) -> Array:
        return self.sampler._can_draw(self)

    def total(self) -> Array:
        return self.sampler._total(self)

    def draw(self, key: Array, n: int) -> Draw:
        return self.sampler._draw(self, key, n)

    def draw_distinct(self, key: Array, n: int) -> tuple[Draw, SlotTable, dict[str, Array]]:
        """Also the table with the drawn leaves cleared from the sampler's tree, and those."""
        draw, cleared = self.sampler._draw_distinct(self, key, n)
        if cleared is None:
            return draw, self.table, {}
        (nodes, leaves), name = cleared, name_of(self.sampler)
        return draw, self.table.with_tree(name, nodes), {name: leaves}

    def remove(self, ring: Ring, slot: Array) -> Ring:
        return self.sampler._remove(ring, slot)


def accepts(sampler: "Sampler", priority: Array, capacity: int) -> Array:
    return sampler._accepts(priority, capacity)


def check_table(sampler: "Sampler", table: SlotTable) -> None:
    sampler._check(table)


_BY_WEIGHT = Traits(random=True, unshardable="it weighs each item against all the others")
_IN_ORDER = Traits(unshardable="shards share no strict order")


@dataclass(frozen=True)
class Sampler(Part, abc.ABC):
    def _accepts(self, priority: Array, capacity: int) -> Array:
        """Which priorities a buffer with this sampler may hold."""
        return jnp.isfinite(priority)

    def _check(self, table: SlotTable) -> None:
        """Raises if it can tell, on the host, that a draw from this table would be wrong."""
        return

    def _can_draw(self, pool: Pool) -> Array:
        return pool.order.size > 0

    def _total(self, pool: Pool) -> Array:
        raise ValueError(f"{self} has no total weight.")

    def _draw(self, pool: Pool, key: Array, n: int) -> Draw:
        """`n` slots, with replacement where the sampler leaves anything to chance."""
        return self._draw_distinct(pool, key, n)[0]

    @abc.abstractmethod
    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, Cleared]:
        """Up to `n` distinct slots, valid rows first."""

    def _remove(self, ring: Ring, slot: Array) -> Ring:
        """Frees the slots of such a draw."""
        return ring.remove(slot)


@description()
@dataclass(frozen=True)
class Uniform(Sampler):
    """Every stored item is equally likely."""

    _traits = Traits(random=True, uniform=True)

    def _total(self, pool: Pool) -> Array:
        return pool.order.size.astype(jnp.float32)

    def _draw(self, pool: Pool, key: Array, n: int) -> Draw:
        order = pool.order
        slot = order.at(random.integers(key, n, order.size))
        return Draw.where(order.size > 0, slot, 1 / order.size, order.capacity)

    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, None]:
        order = pool.order
        slot = order.at(random.distinct_integers(key, n, order.size))
        return Draw.where(iota(n) < order.size, slot, 1 / order.size, order.capacity), None


@dataclass(frozen=True)
class TreeSampler(Sampler):
    """Draws by weight."""

    def _tree(self, capacity: int) -> WeightTree:
        return SumTree(capacity)

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        return entries.live.astype(jnp.float32)

    def _spec(self, capacity: int) -> TreeSpec:
        return TreeSpec(self._tree(capacity), lambda entries, _: self._leaves(entries, capacity))

    def _build(self, table: SlotTable) -> Nodes:
        """The tree, from scratch."""
        return self._spec(table.capacity).build(table)

    def _total(self, pool: Pool) -> Array:
        return self._open(pool)[1].root

    def _open(self, pool: Pool) -> tuple[WeightTree, Nodes]:
        nodes = self._build(pool.table) if pool.nodes is None else pool.nodes
        return self._tree(pool.table.capacity), nodes

    def _can_draw(self, pool: Pool) -> Array:
        tree, nodes = self._open(pool)
        return tree.can_draw(nodes)

    def _draw(self, pool: Pool, key: Array, n: int) -> Draw:
        tree, nodes = self._open(pool)
        return tree.draw(nodes, key, n)

    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, Cleared]:
        tree, nodes = self._open(pool)
        nodes, draw, leaves = tree.draw_distinct(nodes, key, n)
        return draw, None if pool.nodes is None else (nodes, leaves)


@description()
@dataclass(frozen=True)
class Evenly(TreeSampler):
    """Stands in for `Uniform` where listing the slots that can be drawn would take a scan."""

    _traits = Traits(random=True, uniform=True, indexed=True)


@description()
@dataclass(frozen=True)
class Prioritized(TreeSampler):
    """Draws in proportion to `(priority + epsilon) ** alpha`, as in Schaul et al. 2016.

    An item's weight is computed when it is added or updated, with the `alpha` of that call.
    `reweigh` renews them all.
    """

    alpha: float | Array = 0.6
    epsilon: float | Array = 1e-6

    _traits = Traits(random=True, signed=False, indexed=True, saves_leaves=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.hyperparameter("alpha", self.alpha))
        object.__setattr__(self, "epsilon", checks.hyperparameter("epsilon", self.epsilon))

    def _weight(self, priority: Array) -> Array:
        return flush(priority + jnp.float32(self.epsilon)) ** jnp.float32(self.alpha)

    def _accepts(self, priority: Array, capacity: int) -> Array:
        # The limit on weights, as one on priorities: one power instead of one per row.
        limit = SumTree(capacity).limit ** (1 / jnp.abs(jnp.float32(self.alpha)))
        base = priority + jnp.float32(self.epsilon)
        return ~is_negative(priority) & (base <= jnp.minimum(limit, FLOAT_MAX))

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        drawable = entries.live & self._accepts(entries.priority, capacity)
        return jnp.where(drawable, self._weight(entries.priority), 0)


@description()
@dataclass(frozen=True)
class Softmax(TreeSampler):
    """Draws in proportion to `exp(priority / temperature)`, for scores of any size and sign.

    A state keeps sums at the temperature with which it was filled, until `reweigh`. A buffer of
    another temperature raises on a draw from it, or in traced code draws no valid row. For one draw
    at another, pass `by=Softmax(other)`.
    """

    temperature: float | Array

    _traits = _BY_WEIGHT._replace(scored=True, indexed=True)

    def __post_init__(self) -> None:
        temperature = checks.hyperparameter("temperature", self.temperature, positive=True)
        object.__setattr__(self, "temperature", temperature)

    def _check(self, table: SlotTable) -> None:
        nodes = table.trees[name_of(self)]
        if is_traced((nodes, self)):
            return
        masses = np.asarray(nodes.crown)[..., -1, 1]
        for mass, temperature in zip(masses.flat, np.asarray(nodes.temperature).flat, strict=True):
            if mass > 0 and temperature != np.float32(self.temperature):
                raise ValueError(
                    f"state was filled at temperature {temperature!s}, not {self.temperature}. "
                    f"Call reweigh(state) first, or for one draw pass by={self}."
                )

    def _tree(self, capacity: int) -> SoftmaxTree:
        return SoftmaxTree(capacity, jnp.float32(self.temperature))

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        leaves = jnp.stack([entries.priority, jnp.ones_like(entries.priority)], axis=-1)
        return jnp.where(entries.live[:, None], leaves, self._tree(capacity).blank[None])

    def _total(self, pool: Pool) -> Array:
        return Sampler._total(self, pool)


@description("fn")
@dataclass(frozen=True)
class Weighted(TreeSampler):
    """Draws in proportion to `fn(priority, age, version, valid)`, at O(capacity) a draw.

    The arguments and the result have one value for each slot, in no set order. `age` is how many
    items were added after the slot's, and `valid` whether it holds one. An empty slot is never
    drawn, nor one whose weight is negative or not finite.
    """

    fn: Callable[[Array, Array, Array, Array], ArrayLike]

    _traits = _BY_WEIGHT

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(
                f"fn must be a function of (priority, age, version, valid), but is {self.fn!r}."
            )

    def _weights(self, table: SlotTable) -> Array:
        entries = table.read()
        age = jnp.where(entries.live, (table.added - entries.serial).astype(jnp.int32), 0)
        weights = jnp.asarray(self.fn(entries.priority, age, entries.version, entries.live))
        if weights.shape != age.shape:
            raise ValueError(
                f"Weighted's fn returned shape {weights.shape}, but must return one weight for "
                f"each slot: {age.shape}."
            )
        weights = weights.astype(jnp.float32)
        return jnp.where(entries.live & jnp.isfinite(weights) & (weights > 0), weights, 0)

    def _build(self, table: SlotTable) -> Nodes:
        return SumTree(table.capacity).build_scaled(self._weights(table))

    def _total(self, pool: Pool) -> Array:
        return self._weights(pool.table).sum()


@dataclass(frozen=True)
class Ordered(Sampler):
    """Gives distinct items in a set order, by sorting all slots unless the ring is in it."""

    @abc.abstractmethod
    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]: ...

    def _first(self, pool: Pool, n: int) -> Array:
        entries = pool.table.read()
        keys = (~entries.live, *self._sort_keys(entries))
        slot = lax.sort((*keys, iota(pool.table.capacity)), num_keys=len(keys))[-1]
        return peek(slot, iota(n))

    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, None]:
        valid = iota(n) < pool.order.size
        return Draw.where(valid, self._first(pool, n), 1, pool.order.capacity), None


@description()
@dataclass(frozen=True)
class Oldest(Ordered):
    """First in, first out."""

    _traits = _IN_ORDER._replace(by_age=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return entries.serial.high, entries.serial.low

    def _first(self, pool: Pool, n: int) -> Array:
        return pool.order.at(iota(n)) if pool.order.by_age else super()._first(pool, n)

    def _remove(self, ring: Ring, slot: Array) -> Ring:
        n = count(slot < ring.capacity)
        return ring.remove_ends(first=n) if ring.by_age else ring.remove(slot)


@description()
@dataclass(frozen=True)
class Newest(Ordered):
    """Last in, first out."""

    _traits = _IN_ORDER._replace(by_age=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return ~entries.serial.high, ~entries.serial.low

    def _first(self, pool: Pool, n: int) -> Array:
        order = pool.order
        return order.at(order.size - 1 - iota(n)) if order.by_age else super()._first(pool, n)

    def _remove(self, ring: Ring, slot: Array) -> Ring:
        n = count(slot < ring.capacity)
        return ring.remove_ends(last=n) if ring.by_age else ring.remove(slot)


@description()
@dataclass(frozen=True)
class Highest(Ordered):
    """The highest priority first; of equal ones, the oldest."""

    _traits = _IN_ORDER._replace(scored=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return ~rank_of(entries.priority), entries.serial.high, entries.serial.low


@description()
@dataclass(frozen=True)
class Lowest(Ordered):
    """The lowest priority first; of equal ones, the oldest."""

    _traits = _IN_ORDER._replace(scored=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return rank_of(entries.priority), entries.serial.high, entries.serial.low
