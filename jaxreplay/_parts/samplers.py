"""Samplers choose which items go into a batch."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._backend.numbers import count, is_negative, zero_subnormals
from jaxreplay._base import checks, random
from jaxreplay._common.pytrees import STATIC, is_traced, pytree_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._index.entries import Entries, priority_score
from jaxreplay._index.ring import Ring
from jaxreplay._index.sampling_trees import FLOAT_MAX, FewestUsesTree, SoftmaxTree, SumTree
from jaxreplay._index.table import SlotTable, TreeSpec
from jaxreplay._index.tree import Nodes
from jaxreplay._index.weight_tree import WeightTree
from jaxreplay._parts.part import Traits
from jaxreplay._parts.sampler_base import DistinctDraw, Pool, Sampler

_SURELY_NORMAL = 1e-30  # This is well above the float32 values that count as 0.
_BY_WEIGHT = Traits(random=True, why_unshardable="it weighs each item against all the others")
_IN_ORDER = Traits(why_unshardable="shards share no strict order")


@pytree_dataclass
@dataclass(frozen=True)
class Uniform(Sampler):
    """Every stored item is equally likely."""

    _traits = Traits(random=True, uniform=True)

    def _draw(self, pool: Pool, key: Array | None, n: int) -> Draw:
        assert key is not None
        order = pool.order
        slot = order.slot_at(random.integers(key, n, order.size))
        return Draw.where(order.size > 0, slot, 1 / order.size, order.no_slot)

    def _draw_distinct(self, pool: Pool, key: Array | None, n: int) -> DistinctDraw:
        assert key is not None
        order = pool.order
        slot = order.slot_at(random.distinct_integers(key, n, order.size))
        draw = Draw.where(iota(n) < order.size, slot, 1 / order.size, order.no_slot)
        return DistinctDraw(draw, pool.table, cleared={})

    def _total_weight(self, pool: Pool) -> Array:
        return pool.order.size.astype(jnp.float32)


@dataclass(frozen=True)
class TreeSampler(Sampler):
    """Draws by weight, from a tree. A subclass says which tree, and what its leaves are."""

    def _tree(self, capacity: int) -> WeightTree:
        return SumTree(capacity)

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        """Returns the leaves of the slots that have these entries."""
        return entries.drawable.astype(jnp.float32)

    def _tree_spec(self, capacity: int) -> TreeSpec:
        def leaves(entries: Entries, slot: Array) -> Array:
            return self._leaves(entries, capacity)

        return TreeSpec(self._tree(capacity), leaves, by_uses=self._traits.counts_uses)

    def _build(self, table: SlotTable) -> Nodes:
        """Returns the tree, built anew at O(capacity)."""
        return self._tree_spec(table.capacity).build(table)

    def _nodes(self, pool: Pool) -> Nodes:
        """Returns the tree that the table keeps, or else one that is built for this call."""
        return self._build(pool.table) if pool.nodes is None else pool.nodes

    def _draw(self, pool: Pool, key: Array | None, n: int) -> Draw:
        assert key is not None
        return self._tree(pool.table.capacity).draw(self._nodes(pool), key, n)

    def _draw_distinct(self, pool: Pool, key: Array | None, n: int) -> DistinctDraw:
        assert key is not None
        tree = self._tree(pool.table.capacity)
        nodes, draw, drawn_leaves = tree.draw_distinct(self._nodes(pool), key, n)
        if pool.nodes is None:
            return DistinctDraw(draw, pool.table, cleared={})
        table = pool.table.with_tree(self._name, nodes)
        return DistinctDraw(draw, table, cleared={self._name: drawn_leaves})

    def _can_draw(self, pool: Pool) -> Array:
        return self._tree(pool.table.capacity).can_draw(self._nodes(pool))

    def _total_weight(self, pool: Pool) -> Array:
        return self._nodes(pool).root


@pytree_dataclass
@dataclass(frozen=True)
class UniformByTree(TreeSampler):
    """Stands in for `Uniform` where numbering the drawable slots would cost O(capacity)."""

    _traits = Traits(random=True, uniform=True, keeps_tree=True)


@pytree_dataclass
@dataclass(frozen=True)
class Prioritized(TreeSampler):
    """Samples in proportion to `(priority + epsilon) ** alpha`, as in Schaul et al. 2016.

    An item's weight is computed when it is added or updated, with the `alpha` of that call.
    `reweigh` recomputes all weights.
    """

    alpha: float | Array = 0.6
    epsilon: float | Array = 1e-6

    _traits = Traits(random=True, signed=False, keeps_tree=True, saves_leaves=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.hyperparameter("alpha", self.alpha))
        object.__setattr__(self, "epsilon", checks.hyperparameter("epsilon", self.epsilon))

    def _weight(self, priority: Array) -> Array:
        return zero_subnormals(priority + jnp.float32(self.epsilon)) ** jnp.float32(self.alpha)

    def _weighs_every_item(self) -> bool:
        epsilon = min(float(self.epsilon), 1)
        return min(epsilon, epsilon ** float(self.alpha)) > _SURELY_NORMAL

    def _accepts(self, priority: Array, capacity: int) -> Array:
        # The limit on weights is turned into one on their bases, which takes one power for all.
        max_base = SumTree(capacity).max_weight ** (1 / jnp.abs(jnp.float32(self.alpha)))
        base = priority + jnp.float32(self.epsilon)
        return ~is_negative(priority) & (base <= jnp.minimum(max_base, FLOAT_MAX))

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        has_weight = entries.drawable & self._accepts(entries.priority, capacity)
        return jnp.where(has_weight, self._weight(entries.priority), 0)


@pytree_dataclass
@dataclass(frozen=True)
class Softmax(TreeSampler):
    """Samples in proportion to `exp(priority / temperature)`, for scores of any size and sign.

    A state's sums are for one temperature, so call `reweigh` after changing it. Otherwise sampling
    raises, or in traced code returns only invalid rows. To sample once at another temperature, pass
    `by=Softmax(other)`.
    """

    temperature: float | Array

    _traits = _BY_WEIGHT._replace(scored=True, keeps_tree=True)

    def __post_init__(self) -> None:
        temperature = checks.hyperparameter("temperature", self.temperature, positive=True)
        object.__setattr__(self, "temperature", temperature)

    def _check(self, table: SlotTable) -> None:
        nodes = table.trees[self._name]
        if is_traced((nodes, self)):
            return
        # A wrapper has a tree for each of its members.
        root_masses = np.asarray(nodes.crown)[..., -1, 1].flat
        temperatures = np.asarray(nodes.temperature).flat
        for mass, temperature in zip(root_masses, temperatures, strict=True):
            if mass > 0 and temperature != np.float32(self.temperature):
                raise ValueError(
                    f"state was filled at temperature {temperature!s}, not {self.temperature}. "
                    f"Call reweigh(state) first, or for one draw pass by={self}."
                )

    def _tree(self, capacity: int) -> SoftmaxTree:
        return SoftmaxTree(capacity, jnp.float32(self.temperature))

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        leaves = jnp.stack([entries.priority, jnp.ones_like(entries.priority)], axis=-1)
        return jnp.where(entries.drawable[:, None], leaves, self._tree(capacity).identity[None])

    def _total_weight(self, pool: Pool) -> Array:
        return Sampler._total_weight(self, pool)  # It raises, since the sum could overflow.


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

    _traits = _BY_WEIGHT._replace(keeps_tree=True, counts_uses=True)

    def _tree(self, capacity: int) -> FewestUsesTree:
        return FewestUsesTree(capacity)

    def _leaves(self, entries: Entries, capacity: int) -> Array:
        assert entries.uses is not None
        leaves = jnp.stack([entries.uses, jnp.ones_like(entries.uses)], axis=-1)
        return jnp.where(entries.drawable[:, None], leaves, self._tree(capacity).identity[None])

    def _total_weight(self, pool: Pool) -> Array:
        num_least_used = self._nodes(pool).root[1]
        return num_least_used.astype(jnp.float32)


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
        age = (table.counter("added") - entries.serial).astype(jnp.int32)
        age = jnp.where(entries.drawable, age, 0)
        weights = jnp.asarray(self.fn(entries.priority, age, entries.version, entries.drawable))
        if weights.shape != age.shape:
            raise ValueError(
                f"Weighted's fn returned shape {weights.shape}, but must return one weight for "
                f"each slot: {age.shape}."
            )
        weights = weights.astype(jnp.float32)
        return jnp.where(entries.drawable & jnp.isfinite(weights) & (weights > 0), weights, 0)

    def _build(self, table: SlotTable) -> Nodes:
        return SumTree(table.capacity).build_scaled(self._weights(table))

    def _total_weight(self, pool: Pool) -> Array:
        return self._weights(pool.table).sum()


@dataclass(frozen=True)
class Ordered(Sampler):
    """Returns distinct items in a fixed order, by sorting all slots."""

    @abc.abstractmethod
    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        """Returns the keys by which the slots come in ascending order."""

    def _draw_distinct(self, pool: Pool, key: Array | None, n: int) -> DistinctDraw:
        entries = pool.table.read()
        keys = (~entries.drawable, *self._sort_keys(entries))
        *_, sorted_slots = lax.sort((*keys, iota(pool.table.capacity)), num_keys=len(keys))
        valid = iota(n) < pool.order.size
        draw = Draw.where(valid, gather_clip(sorted_slots, iota(n)), 1, pool.order.no_slot)
        return DistinctDraw(draw, pool.table, cleared={})


@dataclass(frozen=True)
class ByAge(Ordered):
    """Draws from one end of the order, and sorts only if that is not in order of age."""

    _traits = _IN_ORDER._replace(by_age=True)
    _newest: ClassVar[bool]

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        serial = entries.serial
        return (~serial.high, ~serial.low) if self._newest else (serial.high, serial.low)

    def _draw_distinct(self, pool: Pool, key: Array | None, n: int) -> DistinctDraw:
        slot = pool.order.end_slots(pool.table, n, newest=self._newest)
        if slot is None:
            return super()._draw_distinct(pool, key, n)
        no_slot = pool.order.no_slot
        return DistinctDraw(Draw.where(slot < no_slot, slot, 1, no_slot), pool.table, cleared={})

    def _remove_all(self, ring: Ring, slot: Array) -> Ring:
        if not ring.by_age:
            return ring.remove(slot)
        n = count(slot < ring.no_slot)
        return ring.remove_ends(newest=n) if self._newest else ring.remove_ends(oldest=n)

    def _remove_some(self, ring: Ring, slot: Array, leaving: Array) -> Ring:
        if not ring.by_age:
            return super()._remove_some(ring, slot, leaving)
        return ring.remove_near_end(slot, leaving, newest=self._newest)


@pytree_dataclass
@dataclass(frozen=True)
class Oldest(ByAge):
    """Returns the oldest items first, as a queue does."""

    _newest = False


@pytree_dataclass
@dataclass(frozen=True)
class Newest(ByAge):
    """Returns the newest items first, as a stack does."""

    _newest = True


@pytree_dataclass
@dataclass(frozen=True)
class Highest(Ordered):
    """Returns the items of highest priority first. Ties go to the oldest."""

    _traits = _IN_ORDER._replace(scored=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return ~priority_score(entries.priority), entries.serial.high, entries.serial.low


@pytree_dataclass
@dataclass(frozen=True)
class Lowest(Ordered):
    """Returns the items of lowest priority first. Ties go to the oldest."""

    _traits = _IN_ORDER._replace(scored=True)

    def _sort_keys(self, entries: Entries) -> tuple[Array, ...]:
        return priority_score(entries.priority), entries.serial.high, entries.serial.low
