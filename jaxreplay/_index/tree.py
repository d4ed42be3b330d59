"""Segment trees, with an array for each level.

A level is read in rows of `FAN` siblings, and row i holds the children of node i in the level
above. A parent is always recomputed from its children, in a fixed order. So a tree depends on its
leaves alone, and cannot drift.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.barriers import materialize, materialize_on_cpu, true_after
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota
from jaxreplay._backend.tiling import Tiling
from jaxreplay._common.integers import ceil_div

FAN_BITS = 4  # Each level is a sequential step, and those cost more than wider rows.
FAN = 1 << FAN_BITS  # The children of each node.


class Nodes(NamedTuple):
    """The state of a tree. Users save that of a `SegmentTree` by these names, so they must stay.

    The root stands apart from the large levels, so that reading it is no read of them: XLA copies
    an array if it cannot prove that all reads come before the next write. It lies beside its
    children, so that one kernel writes both.
    """

    lower: tuple[Array, ...]  # The levels from the leaves up, each tiled.
    crown: Array  # [FAN + 1, *node]; the top level, and then the root.
    temperature: Array | None = None  # float32[]; see `SoftmaxTree`.

    @classmethod
    def of(cls, levels: Sequence[Array], root: Array) -> "Nodes":
        *lower, top = levels
        return cls(tuple(lower), jnp.concatenate([top, root[None]]))

    @property
    def levels(self) -> tuple[Array, ...]:
        """All levels from the leaves up to the root's children."""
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
    def identity(self) -> np.ndarray:
        """The node that stands for nothing, and so does not change its parent."""

    @abc.abstractmethod
    def parents(self, siblings: Array) -> Array:
        """Returns [n, *node]: the parent of each of [n, FAN, *node] rows of siblings."""

    @property
    def tilings(self) -> list[Tiling]:
        """How each level lies, from the leaves up. Identities fill its last row of siblings."""
        num_rows = ceil_div(self.capacity, FAN)
        tilings = [Tiling.of(num_rows * FAN, self.identity.shape)]
        while num_rows > 1:
            num_rows = ceil_div(num_rows, FAN)
            if num_rows > FAN**2:
                tilings.append(Tiling.of(num_rows * FAN, self.identity.shape))
            else:  # A small level is cheap to copy, and quicker to trace if it is not tiled.
                tilings.append(Tiling(num_rows * FAN, self.identity.shape))
        return tilings

    def empty(self) -> Nodes:
        """Returns the tree in which every leaf is the identity."""
        levels = [tiling.tile(self._identities(tiling.rows)) for tiling in self.tilings]
        return Nodes.of(levels, jnp.asarray(self.identity))

    def build(self, leaves: Array) -> Nodes:
        """Returns the tree over all `capacity` leaves."""
        levels = []
        nodes = self._as_stored(leaves)
        for tiling in self.tilings:
            level = self._as_level(tiling, nodes)
            levels.append(level)
            nodes = self._all_parents(tiling, level)
        return Nodes.of(levels, root=nodes[0])

    def leaves(self, nodes: Nodes) -> Array:
        """Returns all `capacity` leaves."""
        return self.tilings[0].untile(nodes.levels[0])[: self.capacity]

    def without(self, nodes: Nodes, leaving: Array) -> Nodes:
        """Returns the tree with the leaves cleared that bool[capacity] marks, at O(capacity)."""
        return self.build(self.cleared(self.leaves(nodes), leaving))

    def cleared(self, leaves: Array, where: Array) -> Array:
        """Returns some leaves, with the identity in place of the marked ones."""
        return jax.vmap(jnp.where)(where, self._identities(len(leaves)), leaves)

    def write(self, nodes: Nodes, index: Array, leaves: Array, *, unique: bool = False) -> Nodes:
        """Returns the tree with new leaves and all above them. An index out of range is dropped."""
        if len(index) == 0:
            return nodes
        return self._write(nodes, index, self._as_stored(leaves), unique)

    def _write(self, nodes: Nodes, index: Array, leaves: Array, unique: bool) -> Nodes:
        tilings = self.tilings
        target = jnp.where((index < self.capacity) & true_after(nodes.root), index, NO_INDEX)
        if len(index) == 1:
            return self._write_one(nodes, target, leaves)
        levels = [tilings[0].scatter_drop(nodes.levels[0], target, leaves, unique=unique)]

        # A dropped write goes on to recompute the nearest leaf's path, which does no harm.
        index = jnp.clip(index, 0, self.capacity - 1)
        for tiling_below, tiling, level in zip(
            tilings, tilings[1:], nodes.levels[1:], strict=False
        ):
            level_below = levels[-1]
            index = index >> FAN_BITS
            if tiling_below.rows // FAN <= len(index):  # It is less work to recompute every node.
                levels.append(self._as_level(tiling, self._all_parents(tiling_below, level_below)))
            else:
                parents = self.parents(children_of(tiling_below, level_below, index))
                levels.append(tiling.scatter_drop(level, index, parents))
        root = self._all_parents(tilings[-1], levels[-1])[0]
        return Nodes.of(levels, materialize_on_cpu(root))

    def _write_one(self, nodes: Nodes, index: Array, node: Array) -> Nodes:
        """Writes one leaf. It reads each level first, as XLA would repeat the write in a read."""
        replace_child = jax.vmap(jnp.where, in_axes=(0, None, 1), out_axes=1)
        levels = []
        for tiling, level in zip(self.tilings, nodes.levels, strict=True):
            child = index & (FAN - 1)
            parent = index >> FAN_BITS
            is_written = (iota(FAN) == child) & (index >= 0)
            siblings = replace_child(is_written, node, children_of(tiling, level, parent))
            written = gather_clip(siblings[0], child)
            levels.append(tiling.scatter_drop(level, index, written, unique=True))
            index = parent
            node = self.parents(siblings)
        return Nodes.of(levels, root=materialize_on_cpu(node[0]))

    def _from_the_top(self, nodes: Nodes) -> list[tuple[Tiling, Array]]:
        """Returns each level with its tiling, from the root's children down to the leaves."""
        return list(zip(self.tilings, nodes.levels, strict=True))[::-1]

    def _as_stored(self, leaves: Array) -> Array:
        """Returns leaves as the tree keeps them."""
        return leaves

    def _identities(self, n: int) -> Array:
        return jnp.broadcast_to(self.identity, (n, *self.identity.shape))

    def _as_level(self, tiling: Tiling, nodes: Array) -> Array:
        padding = self._identities(tiling.rows - len(nodes))
        return tiling.tile(jnp.concatenate([nodes, padding]))

    def _all_parents(self, tiling: Tiling, level: Array) -> Array:
        return self.parents(tiling.untile(level).reshape(-1, FAN, *self.identity.shape))


def children_of(tiling: Tiling, level: Array, parent: Array) -> Array:
    """Returns [n, FAN, *node]: the nodes of a level that lie below n nodes of the level above."""
    siblings = tiling.in_groups_of(FAN).gather_clip(level, parent)
    # XLA would read a single row anew for each use, also after a write, and so copy the level.
    return materialize(siblings) if len(parent) == 1 else siblings


def reduce_pairwise(merge: Callable[[Array, Array], Array], siblings: Array) -> Array:
    """Reduces each of [n, FAN] rows to one value, in an order that XLA may not change."""
    nodes = [siblings[:, child] for child in range(FAN)]
    while len(nodes) > 1:
        nodes = list(map(merge, nodes[::2], nodes[1::2]))
    return nodes[0]
