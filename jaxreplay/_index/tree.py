"""Segment trees, with an array for each level.

A level is read in rows of `FAN` siblings, and row i holds the children of node i in the level
above. A parent is always recomputed from its children, in a fixed order: a tree depends on its
leaves alone, and cannot drift.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.cpu import pin, settle
from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.jit import largest_of_all, vary
from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.numbers import count, flush, ranks
from jaxreplay._backend.tiling import Tiling
from jaxreplay._backend.versions import while_loop
from jaxreplay._base import random

FLOAT_MAX = float(np.finfo(np.float32).max)
FAN_BITS = 4  # Each level is a sequential step, and those cost more than wider rows.
FAN = 1 << FAN_BITS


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

    The root stands apart from the large levels, so that reading it is no read of them: XLA copies
    an array if it cannot prove that all reads come before the next write. It lies beside its
    children, so that one kernel writes both.
    """

    lower: tuple[Array, ...]  # the levels from the leaves up, each tiled
    crown: Array  # [FAN + 1, *node]: the root's children, and then the root
    temperature: Array | None = None  # float32[]; see `SoftmaxTree`

    @classmethod
    def of(cls, levels: Sequence[Array], root: Array) -> "Nodes":
        return cls(tuple(levels[:-1]), jnp.concatenate([levels[-1], root[None]]))

    @property
    def levels(self) -> tuple[Array, ...]:
        return *self.lower, self.crown[:FAN]

    @property
    def root(self) -> Array:
        return self.crown[FAN]


@dataclass(frozen=True)
class Tree(abc.ABC):
    """Keeps a summary of `capacity` leaves up to date. A node is a scalar or a short vector."""

    capacity: int

    @property
    @abc.abstractmethod
    def blank(self) -> np.ndarray:
        """The node that stands for nothing."""

    @abc.abstractmethod
    def parents(self, rows: Array) -> Array:
        """For each row of nodes, the one that stands for them all."""

    @property
    def tilings(self) -> list[Tiling]:
        """How the nodes of each level lie. Blank ones complete the last row of siblings."""
        sizes = [-(-self.capacity // FAN)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // FAN))
        # The small upper levels are cheap to copy, and quicker to trace as they are.
        kinds = [Tiling.of if i == 0 or rows > FAN**2 else Tiling for i, rows in enumerate(sizes)]
        return [kind(rows * FAN, self.blank.shape) for kind, rows in zip(kinds, sizes, strict=True)]

    def empty(self) -> Nodes:
        levels = (tiling.tile(self._blanks(tiling.rows)) for tiling in self.tilings)
        return Nodes.of(list(levels), jnp.asarray(self.blank))

    def build(self, leaves: Array) -> Nodes:
        """The tree over all `capacity` leaves."""
        levels, nodes = [], self._kept(leaves)
        for tiling in self.tilings:
            levels.append(self._level(tiling, nodes))
            nodes = self._all_parents(tiling, levels[-1])
        return Nodes.of(levels, nodes[0])

    def leaves(self, nodes: Nodes) -> Array:
        return self.tilings[0].untile(nodes.levels[0])[: self.capacity]

    def without(self, nodes: Nodes, leaving: Array) -> Nodes:
        """Blanks the leaves marked in bool[capacity], and leaves the others as they are."""
        return self.build(self.blanked(self.leaves(nodes), leaving))

    def blanked(self, leaves: Array, where: Array) -> Array:
        return jax.vmap(jnp.where)(where, self._blanks(len(leaves)), leaves)

    def write(self, nodes: Nodes, index: Array, leaves: Array, *, unique: bool = False) -> Nodes:
        """Sets the leaves whose index is in range, and recomputes all that lies above them."""
        if not len(index):
            return nodes
        return self._write(nodes, index, self._kept(leaves), unique)

    def _write(self, nodes: Nodes, index: Array, leaves: Array, unique: bool) -> Nodes:
        tilings = self.tilings
        target = jnp.where((index < self.capacity) & after(nodes.root), index, -1)
        if len(index) == 1:
            return self._write_one(nodes, target, leaves)
        levels = [tilings[0].put(nodes.levels[0], target, leaves, unique=unique)]
        # A dropped write goes on to recompute the nearest leaf's path, which does no harm.
        index = jnp.clip(index, 0, self.capacity - 1)
        for below, tiling, level in zip(tilings, tilings[1:], nodes.levels[1:], strict=False):
            index = index >> FAN_BITS
            if below.rows // FAN <= len(index):  # It is less work to recompute the whole level.
                levels.append(self._level(tiling, self._all_parents(below, levels[-1])))
            else:
                parents = self.parents(siblings(below, levels[-1], index))
                levels.append(tiling.put(level, index, parents))
        return Nodes.of(levels, settle(self._all_parents(tilings[-1], levels[-1])[0]))

    def _write_one(self, nodes: Nodes, index: Array, node: Array) -> Nodes:
        """Reads each row first, since XLA would repeat a one-row write inside a later read."""
        levels = []
        for tiling, level in zip(self.tilings, nodes.levels, strict=True):
            child, parent = index & (FAN - 1), index >> FAN_BITS
            here = (iota(FAN) == child) & (index >= 0)
            row = jax.vmap(jnp.where, (0, None, 1), 1)(here, node, siblings(tiling, level, parent))
            levels.append(tiling.put(level, index, peek(row[0], child), unique=True))
            index, node = parent, self.parents(row)
        return Nodes.of(levels, settle(node[0]))

    def _downwards(self, nodes: Nodes) -> list[tuple[Tiling, Array]]:
        return list(zip(self.tilings, nodes.levels, strict=True))[::-1]

    def _kept(self, leaves: Array) -> Array:
        """Leaves as the tree keeps them."""
        return leaves

    def _blanks(self, n: int) -> Array:
        return jnp.broadcast_to(self.blank, (n, *self.blank.shape))

    def _level(self, tiling: Tiling, nodes: Array) -> Array:
        return tiling.tile(jnp.concatenate([nodes, self._blanks(tiling.rows - len(nodes))]))

    def _all_parents(self, tiling: Tiling, level: Array) -> Array:
        return self.parents(tiling.untile(level).reshape(-1, FAN, *self.blank.shape))


def siblings(tiling: Tiling, level: Array, parent: Array) -> Array:
    """[n, FAN, *node]: the children of some nodes of the level above."""
    rows = tiling.runs(FAN).peek(level, parent)
    # XLA would read a single row anew for each use, also after a write, and so copy the level.
    return pin(rows) if len(parent) == 1 else rows


def pairwise(merge: Callable[[Array, Array], Array], rows: Array) -> Array:
    """Reduces [n, FAN] along its rows, in an order that XLA may not change."""
    nodes = [rows[:, child] for child in range(FAN)]
    while len(nodes) > 1:
        nodes = list(map(merge, nodes[::2], nodes[1::2]))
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

    def first_chances(self, leaves: Array, root: Array, rest: Array) -> Array:
        """What distinct draws report, given the root before them and after."""
        return self.share(leaves, root)

    def draw(self, nodes: Nodes, key: Array, n: int) -> Draw:
        """`n` independent draws."""
        index, leaves = self._descend(nodes, self._salts(key), n)
        probability = self.share(leaves, nodes.root)
        return Draw.where(self.can_draw(nodes), index, probability, self.capacity)

    def draw_distinct(self, nodes: Nodes, key: Array, n: int) -> tuple[Nodes, Draw, Array]:
        """Up to `n` draws, each from the leaves not yet drawn; the tree without those; and those.

        Independent draws with their repeats dropped are distributed so. They come in rounds,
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
            return largest_of_all((carry.drawn < n) & self.can_draw(carry.nodes))

        def one_round(carry: Carry) -> Carry:
            key, now = jax.random.split(carry.key)
            index, leaves = self._descend(carry.nodes, self._salts(now), width)
            repeat = jnp.any(earlier & (index[:, None] == index[None, :]), axis=1)
            new = ~repeat & self.can_draw(carry.nodes)
            row = jnp.where(new, carry.drawn + ranks(new), n)
            cleared = jnp.where(row < n, index, -1)
            return Carry(
                self.write(carry.nodes, cleared, self._blanks(width), unique=True),
                key,
                carry.drawn + count(new),
                put(carry.indices, row, index, unique=True),
                put(carry.leaves, row, leaves, unique=True),
            )

        start = Carry(nodes, key, jnp.int32(0), iota(n), self._blanks(n))
        end = while_loop(unfinished, one_round, vary(start, like=start))
        valid = iota(n) < end.drawn
        probability = self.first_chances(end.leaves, nodes.root, end.nodes.root)
        return end.nodes, Draw.where(valid, end.indices, probability, self.capacity), end.leaves

    def _salts(self, key: Array) -> Array:
        # Each level gets its own fraction: one float32 cannot tell 2^20 leaves apart fairly.
        return random.salts(key, len(self.tilings))

    def _descend(self, nodes: Nodes, salts: Array, n: int) -> tuple[Array, Array]:
        """`n` random leaves: their indexes, and their nodes."""
        fractions = settle(random.fractions(random.spread(salts, n)))
        index = jnp.zeros(n, jnp.int32)
        for (tiling, level), fraction in zip(self._downwards(nodes), fractions, strict=True):
            rows = siblings(tiling, level, index)
            sums = running_sums(self.weights(rows))
            index = settle(index * FAN + choose(sums, fraction * sums[-1]))
        return index, jax.vmap(peek)(rows, index & (FAN - 1))


def after(nodes: Array) -> Array:
    """True, in a way that XLA cannot foresee: no node holds this word, which as a float is a NaN.

    A write that uses it comes after the reads that gave `nodes`, so its array need not be copied.
    """
    return lax.bitcast_convert_type(nodes.ravel()[-1], jnp.uint32) != jnp.uint32(0xFFFFFFFE)


def running_sums(weights: Array) -> list[Array]:
    """The cumulative sums of [n, FAN] weights, as columns: XLA fuses these, but not `cumsum`."""
    return list(itertools.accumulate(weights[:, child] for child in range(weights.shape[1])))


def choose(sums: list[Array], target: Array) -> Array:
    """The first child whose running sum passes `target`, which is at least 0.

    However the sums and the target were rounded, this is never a child of weight 0, unless all are.
    """
    # The float before the total. A product could round back up to it, where subnormals are kept.
    below = lax.bitcast_convert_type(lax.bitcast_convert_type(sums[-1], jnp.int32) - 1, jnp.float32)
    target = jnp.where(target < below, target, below)
    passed = [(upto <= target).astype(jnp.int32) for upto in sums[:-1]]
    return sum(passed[1:], passed[0])


@dataclass(frozen=True)
class SumTree(WeightTree):
    """A node is the sum of the weights below it."""

    @property
    def blank(self) -> np.ndarray:
        return np.zeros((), np.float32)

    def parents(self, rows: Array) -> Array:
        return pairwise(lax.add, rows)

    def _kept(self, leaves: Array) -> Array:
        return flush(leaves)

    def _write(self, nodes: Nodes, index: Array, leaves: Array, unique: bool) -> Nodes:
        def in_jax(nodes: Nodes, index: Array, leaves: Array) -> list[Nodes]:
            return [Tree._write(self, nodes, index, leaves, unique)]

        inputs = index.astype(jnp.int32), leaves.astype(jnp.float32)
        sizes = self.capacity, len(self.tilings)
        return run_kernel("set_leaves", in_jax, sizes=sizes, updated=[nodes], inputs=inputs)[0]

    def _descend(self, nodes: Nodes, salts: Array, n: int) -> tuple[Array, Array]:
        index, leaves = run_kernel(
            "descend",
            functools.partial(super()._descend, n=n),
            sizes=[len(self.tilings)],
            inputs=[nodes, salts],
            results=[array_spec((n,), jnp.int32), array_spec((n,), jnp.float32)],
        )
        return index, leaves

    def weights(self, rows: Array) -> Array:
        return rows

    def share(self, leaves: Array, root: Array) -> Array:
        # A compiler may multiply by 1 / root instead, which must not be subnormal.
        scale = jnp.where(root > 2.0**100, jnp.float32(2.0**-8), 1)
        return leaves * scale / (root * scale)

    def can_draw(self, nodes: Nodes) -> Array:
        return nodes.root > 0

    @property
    def limit(self) -> float:
        """The largest weight that a leaf may have, so that no sum overflows."""
        return FLOAT_MAX / (2 * self.capacity)

    def holds(self, weights: Any) -> Any:
        return (weights >= 0) & (weights <= self.limit)

    def build_scaled(self, weights: Array) -> Nodes:
        """A tree over any finite weights, which are scaled down if their sum could overflow."""
        return self.build(weights * jnp.where(self.holds(weights.max()), 1, 2.0**-32))

    def search(self, nodes: Nodes, targets: Array) -> Array:
        """For each target >= 0, the leaf in whose stretch of the cumulative sum it falls."""
        index = jnp.zeros(targets.shape, jnp.int32)
        for tiling, level in self._downwards(nodes):
            sums = running_sums(siblings(tiling, level, index))
            chosen = choose(sums, targets)
            targets -= lax.select_n(chosen, jnp.zeros_like(targets), *sums[:-1])
            index = index * FAN + chosen
        return index


@dataclass(frozen=True)
class SoftmaxTree(WeightTree):
    """A node is (top score below it, sum of `exp((score - top) / temperature)` below it).

    Scores are subtracted before they are divided, so large ones lose no precision. The state also
    has the temperature of the sums, which writes keep to until it is empty or built anew. A draw at
    any other would have wrong probabilities, so it finds nothing.
    """

    temperature: Array

    @property
    def blank(self) -> np.ndarray:
        return np.array([-FLOAT_MAX, 0], np.float32)

    def parents(self, rows: Array) -> Array:
        top = pairwise(lax.max, rows[..., 0])
        return jnp.stack([top, pairwise(lax.add, self._mass(rows, top[:, None]))], axis=-1)

    def weights(self, rows: Array) -> Array:
        return self._mass(rows, pairwise(lax.max, rows[..., 0])[:, None])

    def share(self, leaves: Array, root: Array) -> Array:
        return self._mass(leaves, root[0]) / root[1]

    def can_draw(self, nodes: Nodes) -> Array:
        return (nodes.root[1] > 0) & (nodes.temperature == self.temperature)

    def empty(self) -> Nodes:
        return super().empty()._replace(temperature=self.temperature)

    def build(self, leaves: Array) -> Nodes:
        return super().build(leaves)._replace(temperature=self.temperature)

    def without(self, nodes: Nodes, leaving: Array) -> Nodes:
        return Tree.without(self._of(nodes), nodes, leaving)

    def write(self, nodes: Nodes, index: Array, leaves: Array, *, unique: bool = False) -> Nodes:
        own = self._of(nodes)
        return Tree.write(own, nodes, index, leaves, unique=unique)._replace(
            temperature=own.temperature
        )

    def _of(self, nodes: Nodes) -> "SoftmaxTree":
        assert nodes.temperature is not None
        return SoftmaxTree(
            self.capacity, jnp.where(nodes.root[1] > 0, nodes.temperature, self.temperature)
        )

    def _mass(self, nodes: Array, top: Array) -> Array:
        # Every program must round alike, so that a rebuilt tree has the same bits. XLA turns only a
        # constant divisor into a factor, and only sometimes fuses a product into the next sum.
        coldness = jnp.minimum(1 / self.temperature, FLOAT_MAX)
        gap = jnp.maximum(nodes[..., 0] - top, -FLOAT_MAX)
        return jnp.maximum(nodes[..., 1] * jnp.exp(gap * coldness), 0)
