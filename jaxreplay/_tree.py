"""Segment trees in one flat array.

The array is cut into rows of `FAN` nodes. Row 0 holds the root's children, and row i + 1 those of
node i. The last level stops at the last leaf, so any capacity fits. A parent is always recomputed
from its children, in a fixed order: a tree depends on its leaves alone, and cannot drift.
"""

import abc
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import _random
from jaxreplay._jax import count, iota, peek, put, ranks, take

FAN_BITS = 3
FAN = 1 << FAN_BITS
FLOAT_MAX = float(np.finfo(np.float32).max)


class Draw(NamedTuple):
    """The rows of a draw. An invalid row has index `capacity` and probability 0."""

    indices: Array  # int32[n]
    valid: Array  # bool[n]
    probability: Array  # float32[n]

    @classmethod
    def where(cls, valid: Array, index: Array, probability: Array | float, capacity: int) -> "Draw":
        return cls(
            jnp.where(valid, index, capacity),
            jnp.broadcast_to(valid, index.shape),
            jnp.broadcast_to(jnp.where(valid, probability, 0), index.shape).astype(jnp.float32),
        )


class Nodes(NamedTuple):
    """The state of a tree.

    The root stands apart so that reading it is no read of the array. XLA copies an array if it
    cannot prove that all reads come before the next write.
    """

    array: Array  # [length, *node]
    root: Array  # [*node]


@dataclass(frozen=True)
class Tree(abc.ABC):
    """Keeps `merge` of `capacity` leaves up to date. A node is a scalar or a short vector."""

    capacity: int

    @property
    @abc.abstractmethod
    def blank(self) -> np.ndarray:
        """The node that stands for nothing."""

    @abc.abstractmethod
    def merge(self, left: Array, right: Array) -> Array:
        """The node that stands for both."""

    @property
    def depth(self) -> int:
        return max(1, -(-(self.capacity - 1).bit_length() // FAN_BITS))

    @property
    def first_leaf(self) -> int:
        return sum(FAN**level for level in range(1, self.depth))

    @property
    def length(self) -> int:
        return self.first_leaf + self.capacity + -self.capacity % FAN

    def empty(self) -> Nodes:
        return Nodes(self._blanks(self.length), jnp.asarray(self.blank))

    def build(self, leaves: Array) -> Nodes:
        """The tree over all `capacity` leaves."""
        levels = [jnp.concatenate([leaves, self._blanks(-self.capacity % FAN)])]
        for level in reversed(range(1, self.depth)):
            parents = self._parents(self._rows(levels[0]))
            levels.insert(0, jnp.concatenate([parents, self._blanks(FAN**level - len(parents))]))
        return Nodes(jnp.concatenate(levels), self._parents(self._rows(levels[0]))[0])

    def position(self, index: Array) -> Array:
        """Where leaves lie in the array; past its end for an index that is out of range."""
        in_range = (index >= 0) & (index < self.capacity)
        return jnp.where(in_range, self.first_leaf + index, self.length)

    def read(self, nodes: Nodes, index: Array) -> Array:
        return take(nodes.array, self.position(index))

    def write(self, nodes: Nodes, index: Array, leaves: Array) -> Nodes:
        """Sets the leaves whose index is in range, and recomputes all that lies above them."""
        if not len(index):
            return nodes

        def climb(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            array, position, values = carry
            array = put(array, position, values)
            # A dropped write goes on to recompute the last leaf's path, which does no harm.
            row = jnp.minimum(position, self.length - 1) >> FAN_BITS
            return array, row - 1, self._parents(peek(self._rows(array), row))

        start = (nodes.array, self.position(index), leaves)
        array, _, roots = lax.fori_loop(0, self.depth, climb, start)
        return Nodes(array, roots[0])

    def _blanks(self, n: int) -> Array:
        return jnp.broadcast_to(self.blank, (n, *self.blank.shape))

    def _rows(self, array: Array) -> Array:
        return array.reshape(-1, FAN, *self.blank.shape)

    def _parents(self, rows: Array) -> Array:
        nodes = [rows[:, child] for child in range(FAN)]
        while len(nodes) > 1:
            nodes = list(map(self.merge, nodes[::2], nodes[1::2]))
        return nodes[0]


@dataclass(frozen=True)
class WeightTree(Tree):
    """A tree whose leaves can be drawn in proportion to their weights."""

    @abc.abstractmethod
    def weights(self, rows: Array) -> Array:
        """float32[n, FAN]: the weights within each row of nodes, up to a factor for the row."""

    @abc.abstractmethod
    def share(self, leaves: Array, root: Array) -> Array:
        """The probability of each leaf."""

    @abc.abstractmethod
    def can_draw(self, nodes: Nodes) -> Array:
        """Whether any leaf has weight."""

    def draw(self, nodes: Nodes, key: Array, n: int) -> Draw:
        """`n` independent draws."""
        index = self._descend(nodes, key, n)
        probability = self.share(self.read(nodes, index), nodes.root)
        return Draw.where(self.can_draw(nodes), index, probability, self.capacity)

    def draw_distinct(self, nodes: Nodes, key: Array, n: int) -> tuple[Nodes, Draw]:
        """Up to `n` draws, each from the leaves not yet drawn, and the tree without those.

        Independent draws with their repeats dropped have just these odds. They come in rounds,
        and each round clears its leaves, so that a few heavy ones cannot stall the next.
        """
        width = min(n, 32)
        earlier = jnp.tri(width, k=-1, dtype=bool)

        class Carry(NamedTuple):
            nodes: Nodes
            key: Array
            drawn: Array
            indices: Array
            leaves: Array

        def unfinished(carry: Carry) -> Array:
            return (carry.drawn < n) & self.can_draw(carry.nodes)

        def one_round(carry: Carry) -> Carry:
            key, now = jax.random.split(carry.key)
            index = self._descend(carry.nodes, now, width)
            leaves = self.read(carry.nodes, index)
            new = ~jnp.any(earlier & (index[:, None] == index[None, :]), axis=1)
            row = jnp.where(new, carry.drawn + ranks(new), n)
            return Carry(
                self.write(carry.nodes, jnp.where(row < n, index, -1), self._blanks(width)),
                key,
                carry.drawn + count(new),
                put(carry.indices, row, index),
                put(carry.leaves, row, leaves),
            )

        start = Carry(nodes, key, jnp.int32(0), iota(n), self._blanks(n))
        end = lax.while_loop(unfinished, one_round, start)
        valid = iota(n) < end.drawn
        probability = self.share(end.leaves, nodes.root)
        return end.nodes, Draw.where(valid, end.indices, probability, self.capacity)

    def _descend(self, nodes: Nodes, key: Array, n: int) -> Array:
        # Each level gets its own fraction: one float32 cannot tell 2^20 leaves apart fairly.
        def down(row: Array, fraction: Array) -> tuple[Array, None]:
            sums = running_sums(self.weights(peek(self._rows(nodes.array), row)))
            return row * FAN + 1 + choose(sums, fraction * sums[-1]), None

        fractions = _random.fractions(_random.words(key, self.depth, n))
        row, _ = lax.scan(down, jnp.zeros(n, jnp.int32), fractions)
        return row - 1 - self.first_leaf


def running_sums(weights: Array) -> list[Array]:
    """The cumulative sums of [n, FAN] weights, as columns: XLA fuses these, but not `cumsum`."""
    return list(itertools.accumulate(weights[:, child] for child in range(FAN)))


def choose(sums: list[Array], target: Array) -> Array:
    """The first child whose running sum passes `target`, which is from 0 to below the last sum.

    However the sums were rounded, this is never a child of weight 0, unless all are.
    """
    passed = [(upto <= target).astype(jnp.int32) for upto in sums[:-1]]
    return sum(passed[1:], passed[0])


@dataclass(frozen=True)
class SumTree(WeightTree):
    """A node is the sum of the weights below it."""

    @property
    def blank(self) -> np.ndarray:
        return np.zeros((), np.float32)

    def merge(self, left: Array, right: Array) -> Array:
        return left + right

    def weights(self, rows: Array) -> Array:
        return rows

    def share(self, leaves: Array, root: Array) -> Array:
        return leaves / root

    def can_draw(self, nodes: Nodes) -> Array:
        return nodes.root > 0

    @property
    def limit(self) -> float:
        """The largest weight that a leaf may have, so that no sum overflows."""
        return FLOAT_MAX / (2 * self.capacity)

    def holds(self, weights: Any) -> Any:
        return (weights >= 0) & (weights <= self.limit)

    def search(self, nodes: Nodes, targets: Array) -> Array:
        """For each target >= 0, the leaf in whose stretch of the cumulative sum it falls."""

        def down(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, target = carry
            sums = running_sums(peek(self._rows(nodes.array), row))
            target = jnp.minimum(target, sums[-1] * (1 - 2.0**-24))
            child = choose(sums, target)
            before = lax.select_n(child, jnp.zeros_like(target), *sums[:-1])
            return row * FAN + 1 + child, target - before

        row, _ = lax.fori_loop(0, self.depth, down, (jnp.zeros_like(targets, jnp.int32), targets))
        return row - 1 - self.first_leaf


@dataclass(frozen=True)
class SoftmaxTree(WeightTree):
    """A node is (top score below it, sum of `exp((score - top) / temperature)` below it).

    Scores are subtracted before they are divided, so large ones lose no precision. The root has a
    third value: the temperature of the sums, or NaN if they mix several. A draw at any other would
    have wrong odds, so it finds nothing.
    """

    temperature: Array

    @property
    def blank(self) -> np.ndarray:
        return np.array([-FLOAT_MAX, 0], np.float32)

    def merge(self, left: Array, right: Array) -> Array:
        top = jnp.maximum(left[..., 0], right[..., 0])
        return jnp.stack([top, self._mass(left, top) + self._mass(right, top)], axis=-1)

    def weights(self, rows: Array) -> Array:
        return self._mass(rows, rows[..., 0].max(axis=1, keepdims=True))

    def share(self, leaves: Array, root: Array) -> Array:
        return self._mass(leaves, root[0]) / root[1]

    def can_draw(self, nodes: Nodes) -> Array:
        return (nodes.root[1] > 0) & (nodes.root[2] == self.temperature)

    def empty(self) -> Nodes:
        return self._stamp(super().empty(), True)

    def build(self, leaves: Array) -> Nodes:
        return self._stamp(super().build(leaves), True)

    def write(self, nodes: Nodes, index: Array, leaves: Array) -> Nodes:
        written = super().write(nodes._replace(root=nodes.root[:2]), index, leaves)
        return self._stamp(written, (nodes.root[1] == 0) | (nodes.root[2] == self.temperature))

    def _stamp(self, nodes: Nodes, pure: Array | bool) -> Nodes:
        stamp = jnp.where(pure, self.temperature, jnp.nan)
        return nodes._replace(root=jnp.append(nodes.root, stamp))

    def _mass(self, nodes: Array, top: Array) -> Array:
        return nodes[..., 1] * jnp.exp((nodes[..., 0] - top) / self.temperature)


@dataclass(frozen=True)
class LeastTree(Tree):
    """A node is the least of the uint32[4] below it, in lexicographic order."""

    @property
    def blank(self) -> np.ndarray:
        return np.full(4, 0xFFFFFFFF, np.uint32)

    def merge(self, left: Array, right: Array) -> Array:
        less = left[..., 3] < right[..., 3]
        for i in (2, 1, 0):
            less = (left[..., i] < right[..., i]) | ((left[..., i] == right[..., i]) & less)
        return jnp.where(less[..., None], left, right)
