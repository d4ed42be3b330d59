"""The three trees that samplers draw from: by sums, by a softmax, and by the fewest uses."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.numbers import zero_subnormals
from jaxreplay._base.checks import Values
from jaxreplay._index.entries import MAX_USES
from jaxreplay._index.tree import FAN, Nodes, Tree, children_of, reduce_pairwise
from jaxreplay._index.weight_tree import WeightTree, choose_child, running_sums

FLOAT_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class SumTree(WeightTree):
    """A tree in which a node is the sum of the weights below it. On a CPU, it has kernels."""

    @property
    def identity(self) -> np.ndarray:
        return np.zeros((), np.float32)

    @property
    def max_weight(self) -> float:
        """The largest weight that a leaf may have, so that no sum overflows."""
        return FLOAT_MAX / (2 * self.capacity)

    def can_hold(self, weights: Values) -> Values:
        """Returns which weights a leaf may have."""
        return (weights >= 0) & (weights <= self.max_weight)

    def parents(self, siblings: Array) -> Array:
        return reduce_pairwise(lax.add, siblings)

    def weights(self, siblings: Array) -> Array:
        return siblings

    def probability(self, leaves: Array, root: Array) -> Array:
        # A compiler may multiply by 1 / root instead, which must not be subnormal.
        scale = jnp.where(root > 2.0**100, jnp.float32(2.0**-8), 1)
        return leaves * scale / (root * scale)

    def can_draw(self, nodes: Nodes) -> Array:
        return nodes.root > 0

    def build_scaled(self, weights: Array) -> Nodes:
        """Returns a tree over any finite weights, scaled down if their sum could overflow."""
        scale = jnp.where(self.can_hold(weights.max()), 1, 2.0**-32)
        return self.build(weights * scale)

    def search(self, nodes: Nodes, targets: Array) -> Array:
        """Returns for each target >= 0 the first leaf at which the running sum passes it."""
        index = jnp.zeros(targets.shape, jnp.int32)
        for tiling, level in self._from_the_top(nodes):
            sums = running_sums(children_of(tiling, level, index))
            child = choose_child(sums, targets)
            skipped_weight = lax.select_n(child, jnp.zeros_like(targets), *sums[:-1])
            targets -= skipped_weight
            index = index * FAN + child
        return index

    def _as_stored(self, leaves: Array) -> Array:
        return zero_subnormals(leaves)

    def _write(self, nodes: Nodes, index: Array, leaves: Array, unique: bool) -> Nodes:
        def in_jax(nodes: Nodes, index: Array, leaves: Array) -> list[Nodes]:
            return [Tree._write(self, nodes, index, leaves, unique)]

        [nodes] = run_kernel(
            "set_leaves",
            in_jax,
            sizes=[self.capacity, len(self.tilings)],
            updated=[nodes],
            inputs=[index.astype(jnp.int32), leaves.astype(jnp.float32)],
        )
        return nodes

    def _descend(self, nodes: Nodes, salts: Array, n: int) -> tuple[Array, Array]:
        index, leaves = run_kernel(
            "descend",
            functools.partial(super()._descend, n=n),
            sizes=[len(self.tilings)],
            inputs=[nodes, salts],
            results=[array_spec((n,), jnp.int32), array_spec((n,), jnp.float32)],
        )
        return index, leaves


@dataclass(frozen=True)
class SoftmaxTree(WeightTree):
    """A tree in which a node is a pair: the top score below it, and its mass.

    The mass is the sum of `exp((score - top) / temperature)` over the leaves below. Scores are
    subtracted before they are divided, so large ones lose no precision.

    The state also has the temperature of its sums, which writes keep to until it is empty or built
    anew. A draw at any other temperature would have wrong probabilities, so it finds nothing.
    """

    temperature: Array

    @property
    def identity(self) -> np.ndarray:
        return np.array([-FLOAT_MAX, 0], np.float32)

    def parents(self, siblings: Array) -> Array:
        top = reduce_pairwise(lax.max, siblings[..., 0])
        mass = reduce_pairwise(lax.add, self._mass_relative_to(siblings, top[:, None]))
        return jnp.stack([top, mass], axis=-1)

    def weights(self, siblings: Array) -> Array:
        top = reduce_pairwise(lax.max, siblings[..., 0])
        return self._mass_relative_to(siblings, top[:, None])

    def probability(self, leaves: Array, root: Array) -> Array:
        return self._mass_relative_to(leaves, top=root[0]) / root[1]

    def can_draw(self, nodes: Nodes) -> Array:
        has_mass = nodes.root[1] > 0
        return has_mass & (nodes.temperature == self.temperature)

    def empty(self) -> Nodes:
        return super().empty()._replace(temperature=self.temperature)

    def build(self, leaves: Array) -> Nodes:
        return super().build(leaves)._replace(temperature=self.temperature)

    def without(self, nodes: Nodes, leaving: Array) -> Nodes:
        return Tree.without(self._at_temperature_of(nodes), nodes, leaving)

    def write(self, nodes: Nodes, index: Array, leaves: Array, *, unique: bool = False) -> Nodes:
        tree = self._at_temperature_of(nodes)
        nodes = Tree.write(tree, nodes, index, leaves, unique=unique)
        return nodes._replace(temperature=tree.temperature)

    def _at_temperature_of(self, nodes: Nodes) -> "SoftmaxTree":
        """Returns the tree that may write to these nodes. Empty ones take any temperature."""
        assert nodes.temperature is not None
        has_mass = nodes.root[1] > 0
        return SoftmaxTree(self.capacity, jnp.where(has_mass, nodes.temperature, self.temperature))

    def _mass_relative_to(self, nodes: Array, top: Array) -> Array:
        # Every program must round alike, so that a rebuilt tree has the same bits. XLA turns only a
        # constant divisor into a factor, and only sometimes fuses a product into the next sum.
        inverse_temperature = jnp.minimum(1 / self.temperature, FLOAT_MAX)
        gap = jnp.maximum(nodes[..., 0] - top, -FLOAT_MAX)
        return jnp.maximum(nodes[..., 1] * jnp.exp(gap * inverse_temperature), 0)


@dataclass(frozen=True)
class FewestUsesTree(WeightTree):
    """A tree in which a node is a pair: the fewest uses below it, and how many leaves have those.

    Only the leaves with the fewest uses of all are drawn.
    """

    @property
    def identity(self) -> np.ndarray:
        return np.array([MAX_USES + 1, 0], np.int32)

    def parents(self, siblings: Array) -> Array:
        fewest_uses, counts = self._count_least_used(siblings)
        return jnp.stack([fewest_uses, reduce_pairwise(lax.add, counts)], axis=-1)

    def weights(self, siblings: Array) -> Array:
        _, counts = self._count_least_used(siblings)
        return counts.astype(jnp.float32)

    def probability(self, leaves: Array, root: Array) -> Array:
        return 1 / root[1]

    def distinct_probability(self, leaves: Array, root_before: Array, root_after: Array) -> Array:
        """Returns one over the number of items that had as many uses as each row's."""
        uses = leaves[:, 0]  # They were drawn in ascending order.
        start = jnp.searchsorted(uses, uses, "left")
        stop = jnp.searchsorted(uses, uses, "right")
        num_drawn = stop - start
        num_left = jnp.where(uses == root_after[0], root_after[1], 0)
        return 1 / (num_drawn + num_left)

    def can_draw(self, nodes: Nodes) -> Array:
        return nodes.root[1] > 0

    def _count_least_used(self, siblings: Array) -> tuple[Array, Array]:
        """Returns each row's fewest uses, and how many leaves below each sibling have those."""
        fewest_uses = reduce_pairwise(lax.min, siblings[..., 0])
        has_fewest = siblings[..., 0] == fewest_uses[:, None]
        return fewest_uses, jnp.where(has_fewest, siblings[..., 1], 0)
