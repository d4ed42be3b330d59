"""Samplers choose which items go into a batch."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.jit import largest_of_all
from jaxreplay._backend.numbers import count, flush, is_negative, ranks
from jaxreplay._backend.versions import fori_loop
from jaxreplay._base import checks, random
from jaxreplay._common.pytrees import STATIC, is_traced, pytree_dataclass
from jaxreplay._index.least import LevelTree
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

    def at(self, place: Array) -> Array: ...

    def end(self, table: SlotTable, n: int, *, newest: bool) -> Array | None:
        """The `n` oldest or newest, and then no slot; or None if it would have to sort them all."""


Cleared = tuple[Nodes, Array] | None  # A tree with its drawn leaves cleared, and those leaves.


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
        """Returns the draw, the table with the drawn leaves cleared, and those leaves."""
        draw, cleared = self.sampler._draw_distinct(self, key, n)
        if cleared is None:
            return draw, self.table, {}
        (nodes, leaves), name = cleared, name_of(self.sampler)
        return draw, self.table.with_tree(name, nodes), {name: leaves}

    def remove(self, ring: Ring, slot: Array) -> Ring:
        return self.sampler._remove(ring, slot)

    def remove_some(self, ring: Ring, slot: Array, leaving: Array) -> Ring:
        return self.sampler._remove_some(ring, slot, leaving)


def accepts(sampler: "Sampler", priority: Array, capacity: int) -> Array:
    return sampler._accepts(priority, capacity)


def check_table(sampler: "Sampler", table: SlotTable) -> None:
    sampler._check(table)


def weighs_every_item(sampler: "Sampler") -> bool:
    return sampler._weighs_every_item()


_SURELY_NORMAL = 1e-30  # Well above the float32 values that count as 0.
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

    def _weighs_every_item(self) -> bool:
        """Returns whether an item can be drawn whatever its priority. It cannot be traced."""
        return True

    def _can_draw(self, pool: Pool) -> Array:
        return pool.order.size > 0

    def _total(self, pool: Pool) -> Array:
        raise ValueError(f"{self} has no total weight.")

    def _draw(self, pool: Pool, key: Array, n: int) -> Draw:
        """`n` slots, with replacement if the sampler is random."""
        return self._draw_distinct(pool, key, n)[0]

    @abc.abstractmethod
    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, Cleared]:
        """Up to `n` distinct slots, valid rows first."""

    def _remove(self, ring: Ring, slot: Array) -> Ring:
        """Frees the slots of such a draw."""
        return ring.remove(slot)

    def _remove_some(self, ring: Ring, slot: Array, leaving: Array) -> Ring:
        row = jnp.where(leaving, ranks(leaving), -1)
        slot = put(jnp.full_like(slot, ring.capacity), row, slot, unique=True)
        if not ring.by_age:
            return ring.remove(slot)
        # That is a scan, so skip it if no item is removed. A loop avoids a branch's copy.
        rounds = largest_of_all(leaving.astype(jnp.int32))
        return fori_loop(rounds, lambda _, ring: ring.remove(slot), ring)


@pytree_dataclass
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
        tree, by_uses = self._tree(capacity), self._traits.counts_uses
        return TreeSpec(tree, lambda entries, _: self._leaves(entries, capacity), by_uses)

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


@pytree_dataclass
@dataclass(frozen=True)
class Evenly(TreeSampler):
    """Stands in for `Uniform` where listing the slots that can be drawn would take a scan."""

    _traits = Traits(random=True, uniform=True, indexed=True)


@pytree_dataclass
@dataclass(frozen=True)
class Prioritized(TreeSampler):
    """Samples in proportion to `(priority + epsilon) ** alpha`, as in Schaul et al. 2016.

    An item's weight is computed when it is added or updated, with the `alpha` of that call.
    `reweigh` recomputes all weights.
    """

    alpha: float | Array = 0.6
    epsilon: float | Array = 1e-6

    _traits = Traits(random=True, signed=False, indexed=True, saves_leaves=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.hyperparameter("alpha", self.alpha))
        object.__setattr__(self, "epsilon", checks.hyperparameter("epsilon", self.epsilon))

    def _weight(self, priority: Array) -> Array:
        return flush(priority + jnp.float32(self.epsilon)) ** jnp.float32(self.alpha)

    def _weighs_every_item(self) -> bool:
        epsilon = min(float(self.epsilon), 1)
        return min(epsilon, epsilon ** float(self.alpha)) > _SURELY_NORMAL

    def _accepts(self, priority: Array, capacity: int) -> Array:
        # The limit on weights, as one on priorities: one power instead of one per row.
        limit = SumTree(capacity).limit ** (1 / jnp.abs(jnp.float32(self.alpha)))
        base = priority + jnp.float32(self.epsilon)
        return ~is_negative(priority) & (base <= jnp.minimum(limit, FLOAT_MAX))

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        drawable = entries.live & self._accepts(entries.priority, capacity)
        return jnp.where(drawable, self._weight(entries.priority), 0)


@pytree_dataclass
@dataclass(frozen=True)
class Softmax(TreeSampler):
    """Samples in proportion to `exp(priority / temperature)`, for scores of any size and sign.

    A state's sums are for one temperature, so call `reweigh` after changing it. Otherwise sampling
    raises, or in traced code returns only invalid rows. To sample once at another temperature, pass
    `by=Softmax(other)`.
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


@pytree_dataclass
@dataclass(frozen=True)
class LeastUsed(TreeSampler):
    """Samples uniformly among the items that `take` has returned the fewest times.

    So every item is taken once before any is taken twice. If a `take` needs more rows, it continues
    with the next lowest count. A row's `probability` is one over the number of items with its
    count.

    >>> buffer = jxr.Buffer(8, sampler=jxr.LeastUsed())
    >>> state, first = buffer.take(buffer.add(buffer.init(0), jnp.arange(5)), jax.random.key(0), 4)
    >>> buffer.take(state, jax.random.key(1), 2)[1].probability.tolist()
    [1.0, 0.25]
    """

    _traits = _BY_WEIGHT._replace(indexed=True, counts_uses=True)

    def _tree(self, capacity: int) -> LevelTree:
        return LevelTree(capacity)

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        assert entries.uses is not None
        leaves = jnp.stack([entries.uses, jnp.ones_like(entries.uses)], axis=-1)
        return jnp.where(entries.live[:, None], leaves, self._tree(capacity).blank[None])

    def _total(self, pool: Pool) -> Array:
        return self._open(pool)[1].root[1].astype(jnp.float32)


@pytree_dataclass
@dataclass(frozen=True)
class Weighted(TreeSampler):
    """Samples in proportion to `fn(priority, age, version, valid)`, at O(capacity) per call.

    The arguments and the result are [capacity], in no particular order. `age` is the number of
    items added after this one, and `valid` is whether the slot holds an item. Empty slots are never
    sampled, nor are those whose weight is negative or not finite.
    """

    fn: Callable[[Array, Array, Array, Array], ArrayLike] = field(metadata=STATIC)

    _traits = _BY_WEIGHT

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(
                f"fn must be a function of (priority, age, version, valid), but is {self.fn!r}."
            )

    def _weighs_every_item(self) -> bool:
        return False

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
    """Returns distinct items in a fixed order, by sorting all slots."""

    @abc.abstractmethod
    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]: ...

    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, None]:
        entries = pool.table.read()
        keys = (~entries.live, *self._sort_keys(entries))
        slot = lax.sort((*keys, iota(pool.table.capacity)), num_keys=len(keys))[-1]
        valid = iota(n) < pool.order.size
        return Draw.where(valid, peek(slot, iota(n)), 1, pool.order.capacity), None


@dataclass(frozen=True)
class ByAge(Ordered):
    _traits = _IN_ORDER._replace(by_age=True)
    _newest: ClassVar[bool]

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        high, low = entries.serial.high, entries.serial.low
        return (~high, ~low) if self._newest else (high, low)

    def _draw_distinct(self, pool: Pool, key: Array, n: int) -> tuple[Draw, None]:
        slot, none = pool.order.end(pool.table, n, newest=self._newest), pool.order.capacity
        if slot is None:
            return super()._draw_distinct(pool, key, n)
        return Draw.where(slot < none, slot, 1, none), None

    def _remove(self, ring: Ring, slot: Array) -> Ring:
        if not ring.by_age:
            return ring.remove(slot)
        n = count(slot < ring.capacity)
        return ring.remove_ends(last=n) if self._newest else ring.remove_ends(first=n)

    def _remove_some(self, ring: Ring, slot: Array, leaving: Array) -> Ring:
        if not ring.by_age:
            return super()._remove_some(ring, slot, leaving)
        return ring.remove_near_end(slot, leaving, newest=self._newest)


@pytree_dataclass
@dataclass(frozen=True)
class Oldest(ByAge):
    """First in, first out."""

    _newest = False


@pytree_dataclass
@dataclass(frozen=True)
class Newest(ByAge):
    """Last in, first out."""

    _newest = True


@pytree_dataclass
@dataclass(frozen=True)
class Highest(Ordered):
    """The highest priority first. Ties go to the oldest."""

    _traits = _IN_ORDER._replace(scored=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return ~rank_of(entries.priority), entries.serial.high, entries.serial.low


@pytree_dataclass
@dataclass(frozen=True)
class Lowest(Ordered):
    """The lowest priority first. Ties go to the oldest."""

    _traits = _IN_ORDER._replace(scored=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return rank_of(entries.priority), entries.serial.high, entries.serial.low
